//! The daemon's side of adoption: lets a worker outlive this process, and takes over a worker that outlived another.

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use vmm::Protection;

use super::isolation::{Runner, limits_for};
use super::process::WorkerProcess;
use super::record::ProcessRecord;
use super::wire::{self, Reply, Request, Terms};
use super::{REPLY_TIMEOUT, VmSize, Worker};
use crate::error::Doing;
use crate::{Error, lock, text};

/// A worker answers at once, unless the host is very busy.
const ADOPTION_TIMEOUT: Duration = Duration::from_secs(120);

/// What became of an attempt to adopt. After an error, in contrast, the worker is as it was.
pub(crate) enum Adoption<T> {
    Adopted(T),
    /// The worker has ended, or cannot be used. This says why.
    Gone(String),
}

/// A worker that has outlived its daemon, with a connection that it has yet to accept.
pub(crate) struct Orphan {
    socket: UnixStream,
    process: WorkerProcess,
}

impl Worker {
    /// Fails for a worker that is a thread.
    pub(crate) fn process_record(&self) -> Result<ProcessRecord, Error> {
        match &*lock(&self.runner) {
            Some(Runner::Process(process)) => process.record().doing("identify the VM's worker"),
            Some(Runner::Thread(_)) | None => Err(Error::Vm("the VM has no process of its own".into())),
        }
    }

    /// From now on the VM runs on when this handle is dropped, or this process ends.
    pub(crate) fn outlive(&self, listener: &UnixListener, terms: Terms) -> Result<(), Error> {
        self.send(&Request::Outlive(terms), &[], &[listener.as_fd()])?;
        self.outlives_handle.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Replaces the descriptors that the worker keeps for the next daemon.
    pub(crate) fn hold(&self, fds: &[BorrowedFd<'_>]) -> Result<(), Error> {
        self.send(&Request::Hold, &[], fds)
    }
}

impl Orphan {
    /// Connects to the worker of `record`, whose listener is at `path`. `None` if that worker has ended.
    pub(crate) fn find(record: &ProcessRecord, path: &Path) -> Result<Option<Self>, Error> {
        // Only the worker has the listener. So if the connection is made, this earlier descriptor is the worker's.
        let Some(pidfd) = record.open_pid().doing("find the VM's worker")? else { return Ok(None) };
        let Some(socket) = connect(path).doing("connect to the VM's worker")? else { return Ok(None) };
        Ok(Some(Self { socket, process: WorkerProcess { pidfd, cgroup: None } }))
    }

    /// Kills the worker of `record` if it still runs, even if it has closed its listener.
    pub(crate) fn end(record: &ProcessRecord, path: &Path) -> Result<(), Error> {
        if let Some(pidfd) = record.open_pid().doing("find the VM's worker")?
            && (record.has_same_start() || connect(path).doing("connect to the VM's worker")?.is_some())
        {
            WorkerProcess { pidfd, cgroup: None }.kill();
        }
        record.remove_cgroup();
        Ok(())
    }

    /// Cuts the connection unless the result is dropped in time, since a worker could answer a byte at a time.
    pub(crate) fn start_deadline(&self) -> Result<mpsc::Sender<()>, Error> {
        let socket = self.socket.try_clone().doing("share a socket")?;
        let (deadline, dropped) = mpsc::channel();
        let watch = move || {
            if dropped.recv_timeout(ADOPTION_TIMEOUT) == Err(RecvTimeoutError::Timeout) {
                let _ = socket.shutdown(Shutdown::Both);
            }
        };
        thread::Builder::new().name("adoption".into()).spawn(watch).doing("start a thread")?;
        Ok(deadline)
    }

    /// Also returns the descriptors that the worker says it has kept, which the caller must check.
    pub(crate) fn adopt(
        self,
        record: &ProcessRecord,
        terms: Terms,
        size: VmSize,
        mut missing_protections: Vec<Protection>,
    ) -> Result<Adoption<(Worker, Vec<File>)>, Error> {
        let Self { socket, mut process } = self;
        let (exit_notifier, workers_notifier) =
            UnixStream::pair().doing("make a socket for the VM's worker")?;
        socket.set_read_timeout(Some(REPLY_TIMEOUT)).doing("set a timeout")?;
        socket.set_write_timeout(Some(REPLY_TIMEOUT)).doing("set a timeout")?;
        let mut buffer = Vec::new();
        // A worker that has just ended shows as a failed read. Any other failure to write is this host's.
        if let Err(error) = wire::send(&socket, &Request::Adopt(terms), &[], &[workers_notifier.as_fd()])
            && !matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
        {
            return Err(error).doing("write to the VM's worker");
        }
        let held = match wire::receive::<Reply>(&socket, &mut buffer) {
            Ok(wire::Message { head: Reply::Done, fds, .. }) => fds.into_iter().map(File::from).collect(),
            Ok(wire::Message { head: Reply::Failed(why), .. }) => {
                let why = text::last_lines(&why, 1);
                return Err(Error::Vm(format!("its worker cannot hand over its files: {why:.200}")));
            }
            Ok(_) => return Ok(Adoption::Gone("its worker answered out of turn".into())),
            Err(error) => return Ok(Adoption::Gone(format!("its worker does not answer: {error}"))),
        };
        // The kernel silently drops the descriptors that this process has no room for.
        socket.try_clone().doing("take the files of the VM's worker")?;

        process.cgroup = record.open_cgroup(limits_for(size));
        let runner = Runner::Process(process);
        missing_protections.extend(runner.missing_protections());
        missing_protections.sort();
        missing_protections.dedup();
        let worker = Worker::new(socket, exit_notifier, runner, missing_protections);
        worker.outlives_handle.store(true, Ordering::Relaxed);
        Ok(Adoption::Adopted((worker, held)))
    }
}

/// `None` if nobody listens at `path`.
fn connect(path: &Path) -> io::Result<Option<UnixStream>> {
    // A blocking socket would wait for ever on a full queue that its worker does not serve.
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    match rustix::net::connect(&socket, &SocketAddrUnix::new(path)?) {
        Err(rustix::io::Errno::NOENT | rustix::io::Errno::CONNREFUSED | rustix::io::Errno::AGAIN) => {
            return Ok(None);
        }
        connected => connected?,
    }
    // These are the credentials of the daemon that made the listener.
    if rustix::net::sockopt::socket_peercred(&socket)?.uid != rustix::process::geteuid() {
        let why = "a daemon of another user started it; run sandboxd as that user";
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
    }
    let socket = UnixStream::from(socket);
    socket.set_nonblocking(false)?;
    Ok(Some(socket))
}
