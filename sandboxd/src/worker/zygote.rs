//! The small process that workers and file servers are forked from. The zygote is exec'd with no environment, so that
//! their memory holds nothing of its parent's.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;

use rustix::io::Errno;

#[cfg(feature = "cli")]
pub(crate) use super::zygote_main::main;
use super::{file_server, wire};
use crate::Error;
use crate::error::Doing;

/// The hidden subcommand that runs the zygote.
pub(crate) const ARGUMENT: &str = "zygote";
/// A zygote's forks share one address layout, so the zygote is replaced after this many.
const MAX_FORKS: u32 = 256;
pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The zygote's reply. With `Ok`, the message holds a pidfd of the new worker.
pub(super) type Reply = Result<(), String>;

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
