//! The few calls that neither the standard library nor rustix offers safely.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr;

use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::account::Account;

/// What a spawn fails with when its user may not enter its directory. `execve` never gives this errno.
pub const CANNOT_ENTER: Errno = Errno::NOTEMPTY;

const ADDRESS_LENGTH: libc::socklen_t = 16;
const _: () = assert!(size_of::<libc::sockaddr_vm>() == ADDRESS_LENGTH as usize);

fn check(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Writes a file system to its disk while no thread can change it, so that the disk is whole even with no journal.
pub fn quiesce(dir: &File) -> io::Result<()> {
    const FIFREEZE: libc::Ioctl = libc::_IOWR::<i32>(b'X' as u32, 119);
    const FITHAW: libc::Ioctl = libc::_IOWR::<i32>(b'X' as u32, 120);
    for request in [FIFREEZE, FITHAW] {
        // SAFETY: neither request reads or writes its argument.
        check(unsafe { libc::ioctl(dir.as_raw_fd(), request, 0) })?;
    }
    Ok(())
}

fn vsock() -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?)
}

fn address(cid: u32, port: u32) -> libc::sockaddr_vm {
    let svm_family = AddressFamily::VSOCK.as_raw();
    libc::sockaddr_vm { svm_family, svm_reserved1: 0, svm_port: port, svm_cid: cid, svm_zero: [0; 4] }
}

pub fn listen_on_vsock(port: u32) -> io::Result<OwnedFd> {
    let socket = vsock()?;
    let address = address(libc::VMADDR_CID_ANY, port);
    // SAFETY: the address is live and of the length given.
    check(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), ADDRESS_LENGTH) })?;
    rustix::net::listen(&socket, 1024)?;
    Ok(socket)
}

pub fn connect_to_host(port: u32) -> io::Result<OwnedFd> {
    let socket = vsock()?;
    let address = address(libc::VMADDR_CID_HOST, port);
    // SAFETY: the address is live and of the length given.
    check(unsafe { libc::connect(socket.as_raw_fd(), (&raw const address).cast(), ADDRESS_LENGTH) })?;
    Ok(socket)
}

/// `None` for a peer in the guest, which could otherwise make itself root.
pub fn accept_from_host(listener: &OwnedFd) -> io::Result<Option<File>> {
    let mut peer = address(0, 0);
    let mut length = ADDRESS_LENGTH;
    // SAFETY: the kernel writes at most `length` bytes to `peer`, and the new descriptor is ours alone.
    let connection = unsafe {
        let fd =
            libc::accept4(listener.as_raw_fd(), (&raw mut peer).cast(), &raw mut length, libc::SOCK_CLOEXEC);
        File::from_raw_fd(check(fd)?)
    };
    Ok((peer.svm_cid == libc::VMADDR_CID_HOST).then_some(connection))
}

/// Credits the seed, and has every generator of the kernel start afresh from it.
pub fn reseed(seed: [u8; 32]) -> io::Result<()> {
    const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
    const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
    let device = File::open("/dev/urandom")?;
    let pool = [&256_i32.to_ne_bytes()[..], &32_i32.to_ne_bytes(), &seed].concat();
    // SAFETY: the first call reads a count of bits, a length and that many bytes. The second takes nothing.
    unsafe {
        check(libc::ioctl(device.as_raw_fd(), RNDADDENTROPY, pool.as_ptr()))?;
        check(libc::ioctl(device.as_raw_fd(), RNDRESEEDCRNG, 0))?;
    }
    Ok(())
}

/// Lets the calling thread alone make files with exactly the modes that it asks for.
pub fn clear_own_umask() -> io::Result<()> {
    // SAFETY: the flag touches neither memory nor the table of descriptors.
    check(unsafe { libc::unshare(libc::CLONE_FS) })?;
    rustix::process::umask(Mode::empty());
    Ok(())
}

fn child_signal() -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), libc::SIGCHLD);
        set.assume_init()
    }
}

fn mask_child_signal(how: i32) {
    // SAFETY: the set is live, and the old one is not asked for.
    unsafe { libc::pthread_sigmask(how, &child_signal(), ptr::null_mut()) };
}

/// Call before the first thread, so that every thread inherits the mask.
pub fn block_child_signal() {
    mask_child_signal(libc::SIG_BLOCK);
}

pub fn wait_for_child_signal() {
    // SAFETY: the set is live, and the signal's details are not asked for.
    unsafe { libc::sigwaitinfo(&child_signal(), ptr::null_mut()) };
}

/// Gives the child this `oom_score_adj`, which its descendants inherit.
pub fn adjust_oom_score(command: &mut Command, adjustment: &'static str) {
    let in_child = move || {
        let flags = OFlags::WRONLY | OFlags::CLOEXEC;
        let file = rustix::fs::open(c"/proc/self/oom_score_adj", flags, Mode::empty())?;
        rustix::io::write(file, adjustment.as_bytes())?;
        Ok(())
    };
    // SAFETY: the closure only makes system calls: it neither allocates nor locks.
    unsafe { command.pre_exec(in_child) };
}

/// Gives the child its cgroup, its own session and its user.
pub fn before_exec(command: &mut Command, account: &Account, cgroup: Option<File>, on_terminal: bool) {
    let uid = Uid::from_raw(account.uid);
    let gid = Gid::from_raw(account.gid);
    let groups: Vec<_> = account.groups.iter().copied().map(Gid::from_raw).collect();
    let dir = command.get_current_dir().and_then(|dir| CString::new(dir.as_os_str().as_bytes()).ok());
    let in_child = move || {
        mask_child_signal(libc::SIG_UNBLOCK);
        if let Some(mut procs) = cgroup.as_ref() {
            // Root may have changed the cgroup so that the kernel refuses this. The command still runs.
            let _ = procs.write(b"0");
        }
        rustix::process::setsid()?;
        if on_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        rustix::thread::set_thread_groups(&groups)?;
        rustix::thread::set_thread_gid(gid)?;
        rustix::thread::set_thread_uid(uid)?;
        // The directory was entered as root. Entering it again checks that the user may.
        if let Some(dir) = &dir {
            rustix::process::chdir(dir).map_err(|_| CANNOT_ENTER)?;
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls: it neither allocates nor locks.
    unsafe { command.pre_exec(in_child) };
}
