//! Runs a VM behind a socket, on a thread or in a jailed process. A worker's answers are not trusted.

mod isolation;
mod serve;
mod wire;
pub(crate) mod zygote;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use snapshot::Sink;
use vmm::worker::Plan;
use vmm::{Exit, Protection};

pub use self::isolation::Isolation;
use self::isolation::Runner;
use self::wire::{Change, Reply, Request};
use crate::error::Doing;
use crate::{Error, lock, text};

/// The longest that a worker may be silent while it owes an answer.
const PATIENCE: Duration = Duration::from_secs(600);
const CONSOLE_LINES: usize = 30;

/// Dropping it ends the VM.
#[derive(Debug)]
pub(crate) struct Worker {
    socket: UnixStream,
    sending: Mutex<()>,
    /// Held from a request until its last reply.
    calling: Mutex<()>,
    /// Hangs up when the guest stops or the worker dies.
    pub(crate) bell: UnixStream,
    pub(crate) missing: Vec<Protection>,
    runner: Mutex<Option<Runner>>,
}

impl Worker {
    pub(crate) fn start(
        isolation: &Isolation,
        plan: Plan,
        cpus: u32,
        memory_mib: u32,
    ) -> Result<Self, Error> {
        let worker = Self::spawn(isolation, cpus, memory_mib)?;
        let (bytes, files) = plan.into_message().doing("describe the VM to its worker")?;
        worker.send(&Request::Start, &bytes, &files.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
        worker.greeted()?.greeted()
    }

    fn spawn(isolation: &Isolation, cpus: u32, memory_mib: u32) -> Result<Self, Error> {
        let pair = || UnixStream::pair().doing("make a socket for the VM's worker");
        let ((socket, theirs), (bell, their_bell)) = (pair()?, pair()?);
        let limit = Some(PATIENCE);
        socket.set_read_timeout(limit).and(socket.set_write_timeout(limit)).doing("set a time-out")?;
        wire::send(&socket, &(), &[], &[their_bell.as_fd()]).doing("write to the VM's worker")?;
        let (runner, missing) = isolation.run(theirs, cpus, memory_mib)?;
        let runner = Mutex::new(Some(runner));
        Ok(Self { socket, sending: Mutex::default(), calling: Mutex::default(), bell, missing, runner })
    }

    /// A worker reports on its own jail, and again on its VM's.
    fn greeted(mut self) -> Result<Self, Error> {
        let Reply::Jailed(missing) = self.receive(&mut Vec::new())?.0 else { return Err(out_of_turn()) };
        self.missing.extend(missing);
        self.missing.sort();
        self.missing.dedup();
        Ok(self)
    }

    fn send(&self, request: &Request, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> Result<(), Error> {
        let _sending = lock(&self.sending);
        wire::send(&self.socket, request, bytes, fds).map_err(|error| self.give_up(&error))
    }

    fn receive<'a>(&self, buffer: &'a mut Vec<u8>) -> Result<(Reply, &'a [u8], Vec<OwnedFd>), Error> {
        match wire::receive(&self.socket, buffer).map_err(|error| self.give_up(&error))? {
            (Reply::Failed(why), ..) => Err(Error::Vm(text::last_lines(&why, 1))),
            (Reply::Incompatible(why), ..) => Err(Error::Incompatible(text::last_lines(&why, 1))),
            answer => Ok(answer),
        }
    }

    /// Once a message is cut short, no later one can be told from noise.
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

    fn call(&self, request: &Request) -> Result<(Reply, Vec<OwnedFd>), Error> {
        let _calling = lock(&self.calling);
        self.send(request, &[], &[])?;
        self.receive(&mut Vec::new()).map(|(reply, _, fds)| (reply, fds))
    }

    pub(crate) fn accept(&self, port: u32, timeout: Duration) -> Result<UnixStream, Error> {
        self.call(&Request::Accept { port, timeout })?.1.pop().map(UnixStream::from).ok_or_else(out_of_turn)
    }

    pub(crate) fn connect(&self, port: u32) -> Result<UnixStream, Error> {
        let (ours, theirs) = UnixStream::pair().doing("make a socket to the guest")?;
        self.send(&Request::Attach { port }, &[], &[theirs.as_fd()]).map(|()| ours)
    }

    pub(crate) fn pause(&self) -> Result<(), Error> {
        self.call(&Request::Pause).map(drop)
    }

    pub(crate) fn resume(&self) -> Result<(), Error> {
        self.call(&Request::Resume).map(drop)
    }

    /// Returns the machine's state. If `sink` fails the rest is thrown away, and the VM is none the worse.
    pub(crate) fn capture(&self, generations: (u64, u64), sink: &mut dyn Sink) -> Result<Vec<u8>, Error> {
        let _calling = lock(&self.calling);
        self.send(&Request::Capture { generations, with_memory: sink.wants_memory() }, &[], &[])?;
        let (mut buffer, mut stored) = (Vec::new(), Ok(()));
        loop {
            match self.receive(&mut buffer)? {
                (Reply::Changes(changes), bytes, _) => {
                    stored = stored.and_then(|()| store(changes, bytes, sink))
                }
                (Reply::Done, state, _) => {
                    return stored.map(|()| state.to_vec()).doing("store the snapshot");
                }
                _ => return Err(out_of_turn()),
            }
        }
    }

    /// Why the guest has stopped, if it does within `timeout`.
    pub(crate) fn end(&self, timeout: Duration) -> Option<Error> {
        let (mut bell, timeout) =
            ([PollFd::new(&self.bell, PollFlags::IN)], Timespec::try_from(timeout).ok());
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut bell, timeout.as_ref()))
            .ok()
            .filter(|&ready| ready > 0)?;
        Some(match self.call(&Request::Status) {
            Ok((Reply::Status { exit: Some(exit @ (Exit::Shutdown | Exit::Reboot)), .. }, _)) => {
                Error::Stopped { exit, console: String::new() }
            }
            Ok((Reply::Status { exit: Some(exit), console }, _)) => {
                Error::Stopped { exit, console: text::last_lines(&console, CONSOLE_LINES) }
            }
            Ok(_) => out_of_turn(),
            Err(error) => error,
        })
    }

    /// Returns once all that the VM held is released.
    pub(crate) fn stop(&self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        *lock(&self.runner) = None;
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}

fn store(changes: Vec<Change>, mut bytes: &[u8], sink: &mut dyn Sink) -> io::Result<()> {
    changes.into_iter().try_for_each(|Change { space, range, has_data }| {
        if !has_data {
            return sink.zeros(space, range);
        }
        let length = range.end.checked_sub(range.start).and_then(|length| usize::try_from(length).ok());
        let data = length.and_then(|length| bytes.split_off(..length));
        sink.data(space, range.start, data.ok_or_else(|| io::Error::other("the worker sent too little"))?)
    })
}

fn out_of_turn() -> Error {
    Error::Vm("the VM's worker answered out of turn".into())
}
