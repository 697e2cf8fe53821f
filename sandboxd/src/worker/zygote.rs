//! The small process that workers and file servers are forked from. The zygote is exec'd with no environment, so that
//! their memory holds nothing of its parent's.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;

use jailer::Nursery;
use rustix::io::Errno;
use rustix::process::WaitOptions;

use super::serve::serve;
use super::{file_server, wire};
use crate::error::Doing;
use crate::{Error, text};

/// The hidden subcommand that runs [`main`].
pub(crate) const ARGUMENT: &str = "zygote";
/// A zygote's forks share one address layout, so the zygote is replaced after this many.
const MAX_FORKS: u32 = 256;
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The zygote's reply. With `Ok`, the message holds a pidfd of the new worker.
type Reply = Result<(), String>;

/// The parent's handle to a zygote.
#[derive(Debug)]
pub(super) struct Zygote {
    socket: UnixStream,
    process: Option<Child>,
    forks: u32,
}

impl Zygote {
    pub(super) fn start(program: &Path) -> Result<Self, Error> {
        let (socket, theirs) = UnixStream::pair().doing("make a socket for the zygote")?;
        let mut command = Command::new(program);
        command.arg0("sandboxd").arg(ARGUMENT).env_clear().current_dir("/");
        // The zygote gets its own process group, so that Ctrl-C reaches only this process.
        command.process_group(0).stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        let process = command.spawn().on("run", program)?;
        Ok(Self { socket, process: Some(process), forks: 0 })
    }

    /// Whether the zygote has reached [`MAX_FORKS`], or has died.
    pub(super) fn needs_replacing(&mut self) -> bool {
        if self.forks >= MAX_FORKS {
            return true;
        }
        let is_running = self.process.as_mut().is_some_and(|process| matches!(process.try_wait(), Ok(None)));
        !is_running
    }

    /// Returns a pidfd of the new worker.
    pub(super) fn fork(
        &mut self,
        socket: &UnixStream,
        cgroup: Option<BorrowedFd<'_>>,
    ) -> Result<OwnedFd, Error> {
        let mut fds = vec![socket.as_fd()];
        fds.extend(cgroup);
        self.request_fork(&[], &fds).doing("start a process for the VM")
    }

    pub(super) fn fork_file_server(
        &mut self,
        settings: &file_server::Settings,
        fds: &[OwnedFd; 3],
    ) -> Result<(), Error> {
        let settings = postcard::to_stdvec(settings).expect("plain data always encodes");
        self.request_fork(&settings, &fds.each_ref().map(AsFd::as_fd))
            .doing("start a process for the file server")?;
        Ok(())
    }

    /// A request for a worker has no `settings`.
    fn request_fork(&mut self, settings: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<OwnedFd> {
        self.forks += 1;
        wire::send(&self.socket, &VERSION, settings, fds)?;
        let mut buffer = Vec::new();
        let mut reply = wire::receive::<Reply>(&self.socket, &mut buffer)?;
        reply.head.map_err(io::Error::other)?;
        // The kernel drops a descriptor that this process has no room for.
        reply.fds.pop().ok_or_else(|| Errno::MFILE.into())
    }
}

impl Drop for Zygote {
    fn drop(&mut self) {
        // The zygote ends after its last worker, which may be days from now.
        if let Some(mut process) = self.process.take() {
            let _ = thread::Builder::new().name("zygote-reaper".into()).spawn(move || process.wait());
        }
    }
}

/// The zygote's own side: forks a worker for each request on stdin, until stdin closes.
pub(crate) fn main() -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // Workers keep the standard streams, and must not be able to ask for siblings.
    rustix::stdio::dup2_stdin(io::stdout())?;
    // Workers inherit this. Should the kernel have to kill for memory, it then takes a VM before the daemon.
    let _ = std::fs::write("/proc/self/oom_score_adj", "500");
    // A worker cannot make a listener, so it can accept only on the listener that its daemon gives it.
    let allowed = vmm::worker::allow_list().call(libc::SYS_accept4);
    let nursery = Nursery::new(allowed).map_err(|error| text::explain(&error));
    let mut buffer = Vec::new();
    while let Ok(request) = wire::receive::<String>(&socket, &mut buffer) {
        let forked = match &nursery {
            _ if request.head != VERSION => Err(format!("the program is not sandboxd {}", request.head)),
            Err(why) => Err(why.clone()),
            Ok(nursery) if request.bytes.is_empty() => fork_worker(nursery, request.fds),
            Ok(nursery) => fork_file_server(nursery, request.bytes, request.fds),
        };
        match forked {
            Ok(pidfd) => wire::send(&socket, &Reply::Ok(()), &[], &[pidfd.as_fd()])?,
            Err(why) => wire::send(&socket, &Reply::Err(why), &[], &[])?,
        }
    }
    // The zygote outlasts its workers, so that they are not left to a PID 1 that may not reap them.
    while rustix::process::wait(WaitOptions::empty()).is_ok() {}
    Ok(())
}

/// `fds` are the worker's socket and, if it has one, its cgroup. Returns a pidfd of the worker.
fn fork_worker(nursery: &Nursery, fds: Vec<OwnedFd>) -> Result<OwnedFd, String> {
    let mut fds = fds.into_iter();
    let socket = fds.next().ok_or("no socket came")?;
    let cgroup = fds.next();
    let forked = nursery.fork(cgroup.as_ref().map(AsFd::as_fd), socket, |socket, pagemap, missing| {
        // A failure closes the socket, which is how the other end learns of it.
        let _ = serve(socket.into(), &pagemap, missing);
    });
    forked.map_err(|error| text::explain(&error))
}

fn fork_file_server(nursery: &Nursery, settings: &[u8], fds: Vec<OwnedFd>) -> Result<OwnedFd, String> {
    let settings = postcard::from_bytes(settings).map_err(|error| error.to_string())?;
    let fds = fds.try_into().map_err(|_| "too few descriptors came")?;
    let forked =
        nursery.fork_for_folder(fds, |fds, descriptors| file_server::serve(settings, fds, descriptors));
    forked.map_err(|error| text::explain(&error))
}
