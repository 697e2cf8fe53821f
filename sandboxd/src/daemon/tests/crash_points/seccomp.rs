//! Holds a thread's system calls until another thread answers them: seccomp's user notification.

#![expect(unsafe_code, reason = "no crate of ours wraps user notification")]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, sock_filter};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

/// `SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP`: the two threads take turns on one CPU.
const SYNC_WAKE_UP: u64 = 1;

/// A system call whose thread waits for an answer.
pub(super) struct Request {
    id: u64,
    pub number: c_long,
    pub arguments: [u64; 6],
}

#[derive(Clone, Copy)]
pub(super) enum Answer {
    /// The kernel carries out the call.
    Continue,
    /// The call returns 0, and does nothing.
    Succeed,
    Fail(Errno),
}

pub(super) struct Listener(OwnedFd);

fn instruction(code: u32, operand: u32, skip_if_false: u8) -> sock_filter {
    sock_filter { code: code.try_into().unwrap(), jt: 0, jf: skip_if_false, k: operand }
}

impl Listener {
    /// Holds these calls of the current thread, and of the threads that it starts, for as long as they live.
    pub(super) fn install(numbers: impl Iterator<Item = c_long>) -> io::Result<Self> {
        // The call's number is the first word of `seccomp_data`.
        let mut filter = vec![instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
        for number in numbers {
            filter.push(instruction(BPF_JMP | BPF_JEQ | BPF_K, number.try_into().unwrap(), 1));
            filter.push(instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_USER_NOTIF, 0));
        }
        filter.push(instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0));
        let program = libc::sock_fprog { len: filter.len().try_into().unwrap(), filter: filter.as_mut_ptr() };

        // This lets a user other than root install a filter. It applies to this thread alone.
        rustix::thread::set_no_new_privs(true)?;
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        // SAFETY: `program` and `filter` outlive the call, which only reads them.
        let fd = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: The kernel has just made this descriptor, and nothing else owns it.
        let fd = unsafe { OwnedFd::from_raw_fd(fd.try_into().unwrap()) };
        // This only saves time, and Linux before 6.6 refuses it.
        // SAFETY: This request takes an integer, and touches no memory.
        unsafe { libc::ioctl(fd.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
        Ok(Self(fd))
    }

    /// Waits for the next call. Returns `None` once every thread under the filter has ended.
    pub(super) fn receive(&self) -> Option<Request> {
        loop {
            let mut poll = [PollFd::new(&self.0, PollFlags::IN)];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut poll, None)).unwrap();
            if poll[0].revents().contains(PollFlags::HUP) {
                return None;
            }
            if !poll[0].revents().contains(PollFlags::IN) {
                continue;
            }
            // SAFETY: The struct holds only integers. The kernel requires zeros in it.
            let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
            // SAFETY: This request writes one `seccomp_notif`.
            let status =
                unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) };
            if was_delivered(status) {
                return Some(Request { id: call.id, number: call.data.nr.into(), arguments: call.data.args });
            }
        }
    }

    pub(super) fn answer(&self, request: &Request, answer: Answer) {
        let mut response = libc::seccomp_notif_resp { id: request.id, val: 0, error: 0, flags: 0 };
        match answer {
            Answer::Continue => response.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE.try_into().unwrap(),
            Answer::Succeed => {}
            Answer::Fail(errno) => response.error = -errno.raw_os_error(),
        }
        // SAFETY: This request reads one `seccomp_notif_resp`.
        let send = || unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &response) };
        while !was_delivered(send()) && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted {}
    }
}

/// False if a signal has interrupted either thread. The caller's thread then makes its call again.
fn was_delivered(status: i32) -> bool {
    if status == 0 {
        return true;
    }
    let error = io::Error::last_os_error();
    assert!(matches!(error.raw_os_error(), Some(libc::EINTR | libc::ENOENT)), "seccomp failed: {error}");
    false
}
