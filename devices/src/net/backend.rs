//! The host's end of a network device: a TAP, or a socket that carries plain frames.

use std::fs::OpenOptions;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use rustix::io::retry_on_intr;
use rustix::net::{RecvFlags, SocketType, recv, sockopt};
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_TSO4, VIRTIO_NET_F_GUEST_TSO6,
    VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6,
};

use super::HEADER_LEN;
use crate::buffers::Buffers;
use crate::device::feature;
use crate::sys;

const TAP_FEATURES: u64 = feature(VIRTIO_NET_F_CSUM)
    | feature(VIRTIO_NET_F_HOST_TSO4)
    | feature(VIRTIO_NET_F_HOST_TSO6)
    | feature(VIRTIO_NET_F_GUEST_CSUM)
    | feature(VIRTIO_NET_F_GUEST_TSO4)
    | feature(VIRTIO_NET_F_GUEST_TSO6);

/// Where a [`Net`](crate::Net) device's frames go to and come from.
#[derive(Debug)]
pub struct NetBackend {
    fd: OwnedFd,
    kind: Kind,
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Tap,
    Frames,
}

impl NetBackend {
    /// Opens the TAP interface `name`, with checksum and segmentation offloads in both directions.
    /// A missing interface is created, which needs `CAP_NET_ADMIN`.
    pub fn tap(name: &str) -> io::Result<Self> {
        if name.is_empty() || name.len() >= libc::IFNAMSIZ || name.contains('\0') {
            let message = format!("{name:?} is not an interface name: use 1 to 15 bytes");
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        let tun = OpenOptions::new()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open("/dev/net/tun")
            .map_err(|error| io::Error::new(error.kind(), format!("cannot open /dev/net/tun: {error}")))?;
        sys::attach_tap(tun.as_fd(), name, HEADER_LEN).map_err(|error| {
            let advice = format!("`sudo ip tuntap add {name} mode tap user $USER` makes one for you");
            io::Error::new(error.kind(), format!("cannot attach to the TAP {name}: {error}; {advice}"))
        })?;
        Ok(Self { fd: tun.into(), kind: Kind::Tap })
    }

    /// Uses a connected `SOCK_SEQPACKET` or `SOCK_DGRAM` Unix socket that carries one Ethernet frame per
    /// message, with no virtio header and no offloads. Once the peer has closed, frames are dropped.
    pub fn frames(socket: OwnedFd) -> io::Result<Self> {
        if !matches!(sockopt::socket_type(&socket), Ok(SocketType::SEQPACKET | SocketType::DGRAM)) {
            let message =
                "a frame socket must be SOCK_SEQPACKET or SOCK_DGRAM: a stream loses frame boundaries";
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(Self { fd: socket, kind: Kind::Frames })
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    pub(super) fn features(&self) -> u64 {
        match self.kind {
            Kind::Tap => TAP_FEATURES,
            Kind::Frames => 0,
        }
    }

    /// Tells a TAP which offloads the guest accepts.
    pub(super) fn set_offloads(&self, features: u64) -> io::Result<()> {
        let Kind::Tap = self.kind else { return Ok(()) };
        let offload = |bit, flag| if features & feature(bit) != 0 { flag } else { 0 };
        let segments = offload(VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4)
            | offload(VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6);
        // Segmentation offload means nothing without checksum offload, and the kernel refuses it.
        sys::set_tap_offloads(self.fd(), offload(VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM | segments))
    }

    /// Reads a virtio header and one frame into `packet`, and returns their length.
    pub(super) fn receive(&self, packet: &mut [u8]) -> rustix::io::Result<usize> {
        retry_on_intr(|| match self.kind {
            Kind::Tap => rustix::io::read(&self.fd, &mut *packet),
            Kind::Frames => {
                let (header, frame) = packet.split_at_mut(HEADER_LEN);
                header.fill(0);
                let (len, _) = recv(&self.fd, frame, RecvFlags::DONTWAIT)?;
                Ok(HEADER_LEN + len)
            }
        })
    }

    /// Sends `packet`, which is a virtio header and one frame.
    pub(super) fn send(&self, packet: &Buffers<'_>) -> io::Result<usize> {
        match self.kind {
            Kind::Tap => sys::write(self.fd(), packet.slices()),
            Kind::Frames => sys::send(self.fd(), &packet.range(HEADER_LEN, usize::MAX).collect::<Vec<_>>()),
        }
    }
}
