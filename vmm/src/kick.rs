//! Gets a vCPU thread out of `KVM_RUN` without a signal handler.
//!
//! The thread blocks every signal, and KVM unblocks the kick only while the guest runs. A kick therefore
//! stays pending until it is cleared, and can never be missed.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::{io, ptr};

use kvm_bindings::{KVMIO, kvm_signal_mask};
use kvm_ioctls::VcpuFd;
use rustix::thread::Pid;
use vmm_sys_util::ioctl::{_IOC_WRITE, ioctl_expr, ioctl_with_ref};

/// Ignored by default, so a stray kick is harmless.
pub(crate) const SIGNAL: i32 = libc::SIGURG;
/// glibc's two private signals, which `setuid` and thread cancellation wait on.
const GLIBC_SIGNALS: u64 = bit(32) | bit(33);

const fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// Keeps the embedder's signal handlers off the calling thread, where the jail would break them.
pub(crate) fn block_all_signals() {
    let mut all = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initialises the set. Neither call can fail with these arguments.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), ptr::null_mut());
    }
}

/// Lets the kick interrupt this vCPU.
pub(crate) fn arm(vcpu: &VcpuFd) -> io::Result<()> {
    #[repr(C)]
    struct Mask {
        len: u32,
        blocked: [u8; 8],
    }
    let mask = Mask { len: 8, blocked: (!(bit(SIGNAL) | GLIBC_SIGNALS)).to_ne_bytes() };
    let header_size = u32::try_from(size_of::<kvm_signal_mask>()).map_err(io::Error::other)?;
    // KVM_SET_SIGNAL_MASK, which kvm-ioctls does not wrap.
    let set_signal_mask = ioctl_expr(_IOC_WRITE, KVMIO, 0x8b, header_size);
    // SAFETY: KVM reads the header and the `len` bytes after it, all of which lie in `mask`.
    match unsafe { ioctl_with_ref(vcpu, set_signal_mask, &mask) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Kicks a vCPU thread of this process.
pub(crate) fn send(thread: Pid) {
    // SAFETY: the call takes no pointers. It fails only if the thread has ended, which needs no kick.
    unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread.as_raw_pid(), SIGNAL) };
}

/// Clears a pending kick of the calling thread.
pub(crate) fn clear_pending() {
    let no_wait = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    let wanted = bit(SIGNAL);
    // SAFETY: both pointers are to live values, and the kernel's signal set is 8 bytes long.
    unsafe {
        libc::syscall(libc::SYS_rt_sigtimedwait, &raw const wanted, ptr::null::<u8>(), &raw const no_wait, 8)
    };
}
