//! The frame socket. When it is full, frames wait; none is dropped.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, send, socketpair, sockopt};
use tokio::io::unix::AsyncFd;

pub const ETHERNET_HEADER: usize = 14;
pub const IPV4: [u8; 2] = [8, 0];
pub const ARP: [u8; 2] = [8, 6];
pub const GATEWAY_MAC: [u8; 6] = [0x02, 0x73, 0x62, 0x78, 0x00, 0x01];
const SEND_BUFFER: usize = 1 << 20;
/// With this many replies waiting, the guest's frames are not read.
const MAX_BACKLOG: usize = 256;

/// The two ends of a link: one for [`Gateway::attach`](crate::Gateway::attach), one for the VM.
pub fn socket_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let (one, other) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    for end in [&one, &other] {
        sockopt::set_socket_send_buffer_size(end, SEND_BUFFER)?;
    }
    Ok((one, other))
}

/// The bytes of the frames that a link has carried.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Traffic {
    /// What the guest has sent.
    pub from_guest: u64,
    /// What the gateway has sent.
    pub to_guest: u64,
}

pub struct Wire {
    /// `None` once the link has ended.
    pub socket: Option<Arc<AsyncFd<OwnedFd>>>,
    pub guest_mac: [u8; 6],
    pub traffic: Traffic,
    frame: Vec<u8>,
    backlog: VecDeque<Vec<u8>>,
}

impl Wire {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        if !matches!(sockopt::socket_type(&socket), Ok(SocketType::SEQPACKET | SocketType::DGRAM)) {
            let message =
                "cannot attach a guest to this descriptor; use a SOCK_SEQPACKET or SOCK_DGRAM socket";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        sockopt::set_socket_send_buffer_size(&socket, SEND_BUFFER)?;
        #[allow(deprecated, reason = "it is sound for an `OwnedFd`, and its successor is unsafe")]
        let socket = Some(Arc::new(AsyncFd::new(socket)?));
        let traffic = Traffic::default();
        Ok(Self { socket, guest_mac: [0xff; 6], traffic, frame: Vec::new(), backlog: VecDeque::new() })
    }

    pub fn is_blocked(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn is_backlog_full(&self) -> bool {
        self.backlog.len() >= MAX_BACKLOG
    }

    /// Sends a frame whose payload `fill` writes.
    pub fn send<R>(&mut self, ether_type: [u8; 2], length: usize, fill: impl FnOnce(&mut [u8]) -> R) -> R {
        let length = ETHERNET_HEADER + length;
        self.traffic.to_guest += length as u64;
        if self.frame.len() < length {
            self.frame.resize(length, 0);
        }
        self.frame[..6].copy_from_slice(&self.guest_mac);
        self.frame[6..12].copy_from_slice(&GATEWAY_MAC);
        self.frame[12..ETHERNET_HEADER].copy_from_slice(&ether_type);
        let result = fill(&mut self.frame[ETHERNET_HEADER..length]);
        if self.is_blocked() || !self.try_send(&self.frame[..length]) {
            self.backlog.push_back(self.frame[..length].to_vec());
        }
        result
    }

    pub fn send_ip(&mut self, packet: &[u8]) {
        self.send(IPV4, packet.len(), |payload| payload.copy_from_slice(packet));
    }

    pub fn release_buffer(&mut self) {
        self.frame = Vec::new();
    }

    pub fn flush(&mut self) {
        while self.backlog.front().is_some_and(|frame| self.try_send(frame)) {
            self.backlog.pop_front();
        }
    }

    /// False if the frame must wait. A peer that has gone shows on the reading side.
    fn try_send(&self, frame: &[u8]) -> bool {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let Some(socket) = &self.socket else { return true };
        retry_on_intr(|| send(socket.as_fd(), frame, flags)) != Err(Errno::AGAIN)
    }
}
