//! What has to happen between `fork` and `exec`. This is the crate's only `unsafe` code.
#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{self, Gid, Signal, Uid};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

use crate::wire::Identity;

/// Makes the child die with the calling thread, and inherit `fds`, which must stay open until the spawn.
///
/// It gets its own process group, as a Ctrl-C is meant for the command and not for QEMU or a tool.
pub(crate) fn tie_to_caller(command: &mut Command, fds: Vec<RawFd>) {
    let parent = process::getpid();
    command.process_group(0);
    let prepare = move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() != Some(parent) {
            return Err(Errno::SRCH.into());
        }
        for &fd in &fds {
            // SAFETY: the caller keeps the descriptor open until the child is spawned.
            fcntl_setfd(unsafe { BorrowedFd::borrow_raw(fd) }, FdFlags::empty())?;
        }
        Ok(())
    };
    // SAFETY: the closure makes only raw system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}

/// Makes the child lead a new session as `identity`; with `terminal`, its stdin controls that session.
pub(crate) fn log_in(command: &mut Command, identity: &Identity, terminal: bool) {
    let uid = Uid::from_raw(identity.uid);
    let gid = Gid::from_raw(identity.gid);
    let groups: Vec<_> = identity.groups.iter().copied().map(Gid::from_raw).collect();
    let prepare = move || {
        process::setsid()?;
        if terminal {
            process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        // After a fork, this thread is the whole process.
        set_thread_groups(&groups)?;
        set_thread_gid(gid)?;
        set_thread_uid(uid)?;
        Ok(())
    };
    // SAFETY: the closure makes only raw system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}
