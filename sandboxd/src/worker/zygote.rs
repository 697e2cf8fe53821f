//! The small process that workers are forked from. It is exec'd with no environment, so that nothing of
//! its parent's is in their memory.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;

use jailer::Nursery;
use rustix::process::WaitOptions;

use super::serve::serve;
use super::wire;
use crate::error::Doing;
use crate::{Error, text};

/// The hidden subcommand.
pub(crate) const ARGUMENT: &str = "zygote";
/// Its forks share one address layout, so it is renewed after this many.
const MAX_FORKS: u32 = 256;

type Answer = Result<(), String>;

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
        // Its own group, so that Ctrl-C reaches only us.
        command.process_group(0).stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { socket, process: Some(command.spawn().on("run", program)?), forks: 0 })
    }

    pub(super) fn is_spent(&mut self) -> bool {
        self.forks >= MAX_FORKS
            || !self.process.as_mut().is_some_and(|process| matches!(process.try_wait(), Ok(None)))
    }

    /// Returns a pidfd of the new worker.
    pub(super) fn fork(
        &mut self,
        socket: &UnixStream,
        cgroup: Option<BorrowedFd<'_>>,
    ) -> Result<OwnedFd, Error> {
        self.forks += 1;
        let fds: Vec<_> = std::iter::once(socket.as_fd()).chain(cgroup).collect();
        let ask = || {
            wire::send(&self.socket, &env!("CARGO_PKG_VERSION"), &[], &fds)?;
            let (answer, _, mut fds) = wire::receive::<Answer>(&self.socket, &mut Vec::new())?;
            answer.map_err(io::Error::other)?;
            fds.pop().ok_or_else(|| io::Error::other("too many descriptors are open"))
        };
        ask().doing("start a process for the VM")
    }
}

impl Drop for Zygote {
    fn drop(&mut self) {
        // It ends after its last worker, which may be days from now.
        if let Some(mut process) = self.process.take() {
            let _ = thread::Builder::new().name("zygote-reaper".into()).spawn(move || process.wait());
        }
    }
}

/// The zygote's own side: forks a worker for each request on stdin, until that closes.
pub(crate) fn main() -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // Workers keep the standard streams, and must not be able to ask for siblings.
    rustix::stdio::dup2_stdin(io::stdout())?;
    let nursery = Nursery::new(vmm::worker::allow_list()).map_err(|error| text::explain(&error));
    while let Ok((version, mut fds)) =
        wire::receive::<String>(&socket, &mut Vec::new()).map(|(a, _, fds)| (a, fds.into_iter()))
    {
        let forked = match (&nursery, fds.next()) {
            _ if version != env!("CARGO_PKG_VERSION") => {
                Err(format!("the program is not sandboxd {version}"))
            }
            (Err(why), _) => Err(why.clone()),
            (_, None) => Err("no socket came".into()),
            (Ok(nursery), Some(theirs)) => nursery
                .fork(fds.next().as_ref().map(AsFd::as_fd), theirs, |socket, pagemap, missing| {
                    drop(serve(&socket.into(), &pagemap, missing));
                })
                .map_err(|error| text::explain(&error)),
        };
        let pidfd = forked.as_ref().ok().map(AsFd::as_fd);
        wire::send(&socket, &forked.as_ref().map(drop), &[], pidfd.as_slice())?;
    }
    // Staying keeps the workers from being left to a PID 1 that may not reap them.
    while rustix::process::wait(WaitOptions::empty()).is_ok() {}
    Ok(())
}
