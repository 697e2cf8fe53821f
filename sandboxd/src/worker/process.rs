//! A worker's process.

use std::os::fd::OwnedFd;

use jailer::Cgroup;
use rustix::event::{PollFd, PollFlags};
use rustix::process::Signal;

/// Dropping this leaves the process running.
#[derive(Debug)]
pub(super) struct WorkerProcess {
    pub pidfd: OwnedFd,
    pub cgroup: Option<Cgroup>,
}

impl WorkerProcess {
    pub(super) fn send_kill(&self) {
        // The process may have ended already.
        let _ = rustix::process::pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    /// Returns once the process has ended.
    pub(super) fn kill(self) {
        self.send_kill();
        let mut polled = [PollFd::new(&self.pidfd, PollFlags::IN)];
        let _ = rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, None));
    }
}
