//! All of the crate's `unsafe`: vectored I/O on memory that the guest may change meanwhile, which rules
//! out Rust slices, the TAP ioctls, and a view of a vsock header.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use virtio_vsock::packet::{PKT_HEADER_SIZE, VsockPacket};
use vm_memory::VolatileSlice;

/// The kernel's limit on the pieces of one call. Pieces beyond it are left for the next call.
pub(crate) const IOV_MAX: usize = 1024;

/// Makes a call on `slices`, which stay mapped while it runs, and retries it after `EINTR`.
fn vectored(
    slices: &[VolatileSlice<'_>],
    mut call: impl FnMut(*mut libc::iovec, u16) -> isize,
) -> io::Result<usize> {
    let mut iovecs: Vec<_> = slices
        .iter()
        .take(IOV_MAX)
        .map(|slice| libc::iovec { iov_base: slice.ptr_guard_mut().as_ptr().cast(), iov_len: slice.len() })
        .collect();
    let count = u16::try_from(iovecs.len()).map_err(io::Error::other)?;
    loop {
        if let Ok(done) = usize::try_from(call(iovecs.as_mut_ptr(), count)) {
            return Ok(done);
        }
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
}

fn file_offset(offset: u64) -> io::Result<i64> {
    i64::try_from(offset).map_err(|_| io::ErrorKind::InvalidInput.into())
}

fn message(iovecs: *mut libc::iovec, count: u16) -> libc::msghdr {
    // SAFETY: `msghdr` holds only integers and raw pointers, for which zero is valid.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = iovecs;
    message.msg_iovlen = count.into();
    message
}

pub(crate) fn read_at(file: &File, offset: u64, into: &[VolatileSlice<'_>]) -> io::Result<usize> {
    let offset = file_offset(offset)?;
    // SAFETY: the iovecs describe live volatile slices, which anyone may write at any time.
    vectored(into, |iovecs, count| unsafe { libc::preadv(file.as_raw_fd(), iovecs, count.into(), offset) })
}

pub(crate) fn write_at(file: &File, offset: u64, from: &[VolatileSlice<'_>]) -> io::Result<usize> {
    let offset = file_offset(offset)?;
    // SAFETY: the iovecs describe live volatile slices, which the kernel only reads.
    vectored(from, |iovecs, count| unsafe { libc::pwritev(file.as_raw_fd(), iovecs, count.into(), offset) })
}

pub(crate) fn write(fd: BorrowedFd<'_>, from: &[VolatileSlice<'_>]) -> io::Result<usize> {
    // SAFETY: the iovecs describe live volatile slices, which the kernel only reads.
    vectored(from, |iovecs, count| unsafe { libc::writev(fd.as_raw_fd(), iovecs, count.into()) })
}

/// Never blocks, whatever the socket's mode.
pub(crate) fn receive(socket: BorrowedFd<'_>, into: &[VolatileSlice<'_>]) -> io::Result<usize> {
    vectored(into, |iovecs, count| {
        // SAFETY: the message names only live volatile slices, which anyone may write at any time.
        unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message(iovecs, count), libc::MSG_DONTWAIT) }
    })
}

/// Never blocks, whatever the socket's mode, and never raises SIGPIPE.
pub(crate) fn send(socket: BorrowedFd<'_>, from: &[VolatileSlice<'_>]) -> io::Result<usize> {
    let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
    // SAFETY: the message names only live volatile slices, which the kernel only reads.
    vectored(from, |iovecs, count| unsafe {
        libc::sendmsg(socket.as_raw_fd(), &message(iovecs, count), flags)
    })
}

fn ioctl_result(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Binds an open `/dev/net/tun` to the TAP `name`, with a virtio header before each frame.
pub(crate) fn attach_tap(tun: BorrowedFd<'_>, name: &str, header_len: usize) -> io::Result<()> {
    // SAFETY: `ifreq` holds only integers and raw pointers, for which zero is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name.iter_mut().zip(name.bytes().take(libc::IFNAMSIZ - 1)) {
        *to = libc::c_char::from_ne_bytes([from]);
    }
    let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
    request.ifr_ifru.ifru_flags = flags.try_into().map_err(io::Error::other)?;
    // SAFETY: TUNSETIFF reads and writes one `ifreq`.
    ioctl_result(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
    let header_len = libc::c_int::try_from(header_len).map_err(io::Error::other)?;
    // SAFETY: TUNSETVNETHDRSZ reads one `int`.
    ioctl_result(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETVNETHDRSZ, &raw const header_len) })
}

pub(crate) fn set_tap_offloads(tap: BorrowedFd<'_>, offloads: libc::c_uint) -> io::Result<()> {
    // SAFETY: TUNSETOFFLOAD takes its argument by value and touches no memory.
    ioctl_result(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETOFFLOAD, libc::c_ulong::from(offloads)) })
}

pub(crate) fn vsock_packet(header: &mut [u8; PKT_HEADER_SIZE]) -> VsockPacket<'_, ()> {
    // SAFETY: the signature keeps `header` borrowed for as long as the packet lives.
    unsafe { VsockPacket::new(header, None) }.expect("the array has a header's size")
}
