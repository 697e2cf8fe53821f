//! Runs a VM behind a socket, on a thread or in a jailed process. A worker's replies are not trusted.

#[cfg(feature = "cli")]
mod adoption;
mod file_server;
mod isolation;
mod orphan;
mod process;
#[cfg(feature = "cli")]
mod record;
mod serve;
mod wire;
pub(crate) mod zygote;
#[cfg(feature = "cli")]
mod zygote_main;

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use snapshot::{Sink, Snapshot};
use vmm::worker::Plan;
use vmm::{Exit, Protection};

#[cfg(feature = "cli")]
pub(crate) use self::adoption::{Adoption, Orphan};
pub(crate) use self::file_server::{Allowance, FileServer};
pub use self::isolation::Isolation;
use self::isolation::Runner;
#[cfg(feature = "cli")]
pub(crate) use self::record::ProcessRecord;
#[cfg(feature = "cli")]
pub(crate) use self::wire::Terms;
use self::wire::{Change, Message, Reply, Request};
use crate::error::Doing;
use crate::{Error, lock, text};

/// The longest that a worker may be silent while it owes a reply.
const REPLY_TIMEOUT: Duration = Duration::from_secs(600);
/// How many of the console's last lines an error quotes.
const CONSOLE_LINES: usize = 30;

/// The vCPUs and memory of a VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct VmSize {
    pub cpus: u32,
    pub memory_mib: u32,
}

/// The handle to one worker. Dropping the handle ends the VM, unless the worker was told to outlive it.
#[derive(Debug)]
pub(crate) struct Worker {
    socket: UnixStream,
    /// Held while a request is written, so that two requests do not interleave.
    send_lock: Mutex<()>,
    /// Held from a request until its last reply.
    call_lock: Mutex<()>,
    /// Hangs up when the guest stops or the worker dies.
    pub(crate) exit_notifier: UnixStream,
    pub(crate) missing_protections: Vec<Protection>,
    /// `None` once the worker has been stopped.
    runner: Mutex<Option<Runner>>,
    outlives_handle: AtomicBool,
}

impl Worker {
    /// Starts a worker, and the VM of `plan` in it.
    pub(crate) fn start(isolation: &Isolation, plan: Plan, size: VmSize) -> Result<Self, Error> {
        let mut worker = Self::spawn(isolation, size)?;
        let (bytes, files) = plan.into_message().doing("describe the VM to its worker")?;
        let fds: Vec<_> = files.iter().map(AsFd::as_fd).collect();
        worker.send(&Request::Start, &bytes, &fds)?;
        // A worker reports first on its own jail, and then on the jail of its VM's threads.
        worker.receive_jail_report()?;
        worker.receive_jail_report()?;
        Ok(worker)
    }

    /// Starts a worker that has no VM yet.
    fn spawn(isolation: &Isolation, size: VmSize) -> Result<Self, Error> {
        let socket_pair = || UnixStream::pair().doing("make a socket for the VM's worker");
        let (socket, workers_socket) = socket_pair()?;
        let (exit_notifier, workers_notifier) = socket_pair()?;
        socket.set_read_timeout(Some(REPLY_TIMEOUT)).doing("set a timeout")?;
        socket.set_write_timeout(Some(REPLY_TIMEOUT)).doing("set a timeout")?;
        wire::send(&socket, &(), &[], &[workers_notifier.as_fd()]).doing("write to the VM's worker")?;
        let runner = isolation.run(workers_socket, size)?;
        let missing_protections = runner.missing_protections();
        Ok(Self::new(socket, exit_notifier, runner, missing_protections))
    }

    fn new(
        socket: UnixStream,
        exit_notifier: UnixStream,
        runner: Runner,
        missing_protections: Vec<Protection>,
    ) -> Self {
        Self {
            socket,
            send_lock: Mutex::default(),
            call_lock: Mutex::default(),
            exit_notifier,
            missing_protections,
            runner: Mutex::new(Some(runner)),
            outlives_handle: AtomicBool::new(false),
        }
    }

    fn receive_jail_report(&mut self) -> Result<(), Error> {
        let Reply::Jailed(missing) = self.receive(&mut Vec::new())?.head else {
            return Err(unexpected_reply());
        };
        self.missing_protections.extend(missing);
        self.missing_protections.sort();
        self.missing_protections.dedup();
        Ok(())
    }

    fn send(&self, request: &Request, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> Result<(), Error> {
        let _send_guard = lock(&self.send_lock);
        wire::send(&self.socket, request, bytes, fds).map_err(|error| self.give_up(&error))
    }

    fn receive<'a>(&self, buffer: &'a mut Vec<u8>) -> Result<Message<'a, Reply>, Error> {
        let message = wire::receive(&self.socket, buffer).map_err(|error| self.give_up(&error))?;
        match &message.head {
            Reply::Failed(why) => Err(Error::Vm(text::last_lines(why, 1))),
            Reply::Incompatible(why) => Err(Error::Incompatible(text::last_lines(why, 1))),
            _ => Ok(message),
        }
    }

    /// Stops the worker, since nobody can tell where the next message starts once one is cut short.
    fn give_up(&self, error: &io::Error) -> Error {
        self.stop();
        let why = match error.kind() {
            io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset | io::ErrorKind::UnexpectedEof => {
                "its worker has died, or was killed for going over its limits".into()
            }
            _ => format!("its worker does not answer: {error}"),
        };
        Error::Stopped { exit: Exit::VmmError(why), console: String::new() }
    }

    /// Sends a request that has one reply. Returns the reply and the descriptors that came with it.
    fn call(&self, request: &Request) -> Result<(Reply, Vec<OwnedFd>), Error> {
        self.call_with(request, &[])
    }

    fn call_with(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<(Reply, Vec<OwnedFd>), Error> {
        let _call_guard = lock(&self.call_lock);
        self.send(request, &[], fds)?;
        let mut buffer = Vec::new();
        let message = self.receive(&mut buffer)?;
        Ok((message.head, message.fds))
    }

    /// Waits for the guest to connect to a vsock port of the host.
    pub(crate) fn accept(&self, port: u32, timeout: Duration) -> Result<UnixStream, Error> {
        let (_, mut fds) = self.call(&Request::Accept { port, timeout })?;
        fds.pop().map(UnixStream::from).ok_or_else(unexpected_reply)
    }

    /// Connects to a vsock port of the guest, without waiting for the guest to accept.
    pub(crate) fn connect(&self, port: u32) -> Result<UnixStream, Error> {
        let (ours, theirs) = UnixStream::pair().doing("make a socket to the guest")?;
        self.send(&Request::Attach { port }, &[], &[theirs.as_fd()])?;
        Ok(ours)
    }

    /// Makes the guest's writes wait, rather than leave less than this free on the host's disk.
    pub(crate) fn reserve_disk(&self, bytes: u64) -> Result<(), Error> {
        self.send(&Request::ReserveDisk { bytes }, &[], &[])
    }

    /// The memory that the host gets back when the VM ends. `None` if that cannot be measured.
    #[cfg(feature = "cli")]
    pub(crate) fn private_mib(&self) -> Option<u64> {
        match lock(&self.runner).as_ref()? {
            Runner::Process(process) => process.private_mib(),
            Runner::Thread(_) => None,
        }
    }

    /// `None` for a worker that is a thread, or has ended.
    #[cfg(feature = "cli")]
    pub(crate) fn process_usage(&self) -> Option<record::ProcessUsage> {
        // A stop holds the lock until the worker has ended, which this must not wait for.
        match self.runner.try_lock().ok()?.as_ref()? {
            Runner::Process(process) => process.usage(),
            Runner::Thread(_) => None,
        }
    }

    pub(crate) fn pause(&self) -> Result<(), Error> {
        self.call(&Request::Pause)?;
        Ok(())
    }

    pub(crate) fn resume(&self) -> Result<(), Error> {
        self.call(&Request::Resume)?;
        Ok(())
    }

    /// Writes the VM's changed memory and disk blocks to `sink`, and returns the state of its vCPUs and devices.
    ///
    /// If `sink` fails, the remaining changes are read and discarded, so that the VM stays usable.
    pub(crate) fn capture(&self, generations: (u64, u64), sink: &mut dyn Sink) -> Result<Vec<u8>, Error> {
        let _call_guard = lock(&self.call_lock);
        self.send(&Request::Capture { generations, with_memory: sink.wants_memory() }, &[], &[])?;
        let mut buffer = Vec::new();
        let mut stored = Ok(());
        loop {
            let message = self.receive(&mut buffer)?;
            match message.head {
                Reply::Changes(changes) => {
                    if stored.is_ok() {
                        stored = store_changes(changes, message.bytes, sink);
                    }
                }
                Reply::Done => {
                    stored.doing("store the snapshot")?;
                    return Ok(message.bytes.to_vec());
                }
                _ => return Err(unexpected_reply()),
            }
        }
    }

    /// Has the VM give up its own pages for those of `snapshot`, if that frees enough. The VM must have been paused
    /// since its capture for that snapshot.
    pub(crate) fn share_memory(&self, snapshot: &Snapshot) -> Result<(), Error> {
        let fds: Vec<_> = snapshot.files().into_iter().map(AsFd::as_fd).collect();
        self.call_with(&Request::ShareMemory, &fds)?;
        Ok(())
    }

    /// Waits up to `timeout` for the guest to stop, and returns why it did. `None` if the guest still runs.
    pub(crate) fn wait_for_exit(&self, timeout: Duration) -> Option<Error> {
        let mut polled = [PollFd::new(&self.exit_notifier, PollFlags::IN)];
        let timeout = Timespec::try_from(timeout).ok();
        let ready = rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, timeout.as_ref()));
        if !ready.is_ok_and(|count| count > 0) {
            return None;
        }
        let reason = match self.call(&Request::Status) {
            Ok((Reply::Status { exit: Some(exit), console }, _)) => {
                let is_orderly = matches!(exit, Exit::Shutdown | Exit::Reboot);
                let console =
                    if is_orderly { String::new() } else { text::last_lines(&console, CONSOLE_LINES) };
                Error::Stopped { exit, console }
            }
            Ok(_) => unexpected_reply(),
            Err(error) => error,
        };
        Some(reason)
    }

    /// Ends the VM, and returns once all that the VM held is released.
    pub(crate) fn stop(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        // Held until the end, so that a second caller waits for the end too.
        let mut runner = lock(&self.runner);
        if let Some(runner) = runner.take() {
            runner.end();
        }
    }

    /// Ends the VM, and leaves the wait to another thread. No later call of [`stop`](Self::stop) waits.
    #[cfg(feature = "cli")]
    pub(crate) fn stop_without_waiting(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        let Some(runner) = lock(&self.runner).take() else { return };
        if let Runner::Process(process) = &runner {
            process.send_kill();
        }
        // Without a thread the worker ends all the same, and leaves only an empty cgroup.
        let _ = std::thread::Builder::new().name("reaper".into()).spawn(move || runner.end());
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if !self.outlives_handle.load(Ordering::Relaxed) {
            self.stop();
        }
    }
}

/// `bytes` holds the data of the changes that have any, one after another.
fn store_changes(changes: Vec<Change>, mut bytes: &[u8], sink: &mut dyn Sink) -> io::Result<()> {
    for Change { space, range, has_data } in changes {
        if !has_data {
            sink.zeros(space, range)?;
            continue;
        }
        let length = range.end.checked_sub(range.start).and_then(|length| usize::try_from(length).ok());
        let Some(data) = length.and_then(|length| bytes.split_off(..length)) else {
            return Err(io::Error::other("the worker sent too little"));
        };
        sink.data(space, range.start, data)?;
    }
    Ok(())
}

fn unexpected_reply() -> Error {
    Error::Vm("the VM's worker answered out of turn".into())
}
