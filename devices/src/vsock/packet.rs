//! Vsock packets as they lie in the queues.
//!
//! `virtio-vsock` lays out the header, but its chain parser takes a payload from one descriptor only and
//! Linux spreads large ones over many. So the chains are walked here.

use virtio_vsock::packet::PKT_HEADER_SIZE;

use crate::GuestRam;
use crate::buffers::Buffers;
use crate::device::Fault;
use crate::state::Ports;
use crate::sys;
use crate::virtqueue::Virtqueue;

pub(super) const HEADER_LEN: usize = PKT_HEADER_SIZE;
pub(super) const MAX_PAYLOAD: u32 = 64 << 10;
/// How much a guest may send on a connection beyond what the host's socket has taken.
pub(super) const BUFFER_SIZE: u32 = 256 << 10;

const HOST_CID: u64 = 2;
pub(super) const GUEST_CID: u64 = 3;
const TYPE_STREAM: u16 = 1;

pub(super) mod op {
    pub const INVALID: u16 = 0;
    pub const REQUEST: u16 = 1;
    pub const RESPONSE: u16 = 2;
    pub const RST: u16 = 3;
    pub const SHUTDOWN: u16 = 4;
    pub const RW: u16 = 5;
    pub const CREDIT_UPDATE: u16 = 6;
    pub const CREDIT_REQUEST: u16 = 7;
}

/// The flags of a shutdown: what its sender will no longer do.
pub(super) const NO_RECEIVE: u32 = 1;
pub(super) const NO_SEND: u32 = 2;
pub(super) const CLOSED: u32 = NO_RECEIVE | NO_SEND;

#[derive(Clone, Copy)]
pub(super) struct Header {
    pub ports: Ports,
    pub op: u16,
    pub flags: u32,
    pub len: u32,
    pub buf_alloc: u32,
    pub fwd_cnt: u32,
}

impl Header {
    pub fn new(ports: Ports, op: u16) -> Self {
        Self { ports, op, flags: 0, len: 0, buf_alloc: BUFFER_SIZE, fwd_cnt: 0 }
    }

    /// The header of a packet from the guest, or `None` if it is not between the guest and the host.
    pub fn parse(buffers: &Buffers<'_>) -> Result<Option<Self>, Fault> {
        let mut scratch = [0; HEADER_LEN];
        let mut packet = sys::vsock_packet(&mut scratch);
        if buffers.array::<HEADER_LEN>(0).is_none_or(|bytes| packet.set_header_from_raw(&bytes).is_err()) {
            return Err(Fault::Driver("a vsock packet lacks its header"));
        }
        if packet.len() > MAX_PAYLOAD || packet.len() as usize > buffers.len() - HEADER_LEN {
            return Err(Fault::Driver("a vsock packet is longer than its buffers or than 64 KiB"));
        }
        if packet.src_cid() != GUEST_CID || packet.dst_cid() != HOST_CID {
            return Ok(None);
        }
        Ok(Some(Self {
            ports: Ports { host: packet.dst_port(), guest: packet.src_port() },
            op: if packet.type_() == TYPE_STREAM { packet.op() } else { op::INVALID },
            flags: packet.flags(),
            len: packet.len(),
            buf_alloc: packet.buf_alloc(),
            fwd_cnt: packet.fwd_cnt(),
        }))
    }

    fn encode(&self) -> [u8; HEADER_LEN] {
        let mut bytes = [0; HEADER_LEN];
        sys::vsock_packet(&mut bytes)
            .set_src_cid(HOST_CID)
            .set_dst_cid(GUEST_CID)
            .set_src_port(self.ports.host)
            .set_dst_port(self.ports.guest)
            .set_type(TYPE_STREAM)
            .set_op(self.op)
            .set_flags(self.flags)
            .set_len(self.len)
            .set_buf_alloc(self.buf_alloc)
            .set_fwd_cnt(self.fwd_cnt);
        bytes
    }
}

/// The receive queue, as a source of empty packets.
pub(super) struct ToGuest<'q, 'a> {
    pub queue: &'q mut Virtqueue,
    pub ram: &'a GuestRam,
}

pub(super) struct EmptyPacket<'a> {
    head: u16,
    pub buffers: Buffers<'a>,
    /// The most payload that it can carry; never zero.
    pub room: u32,
}

impl<'a> ToGuest<'_, 'a> {
    pub fn take(&mut self) -> Result<Option<EmptyPacket<'a>>, Fault> {
        let Some((head, buffers)) = self.queue.pop_writable(self.ram)? else { return Ok(None) };
        let room = u32::try_from(buffers.len().saturating_sub(HEADER_LEN)).unwrap_or(u32::MAX);
        if room == 0 {
            return Err(Fault::Driver("a vsock receive buffer has no room for data"));
        }
        Ok(Some(EmptyPacket { head, buffers, room: room.min(MAX_PAYLOAD) }))
    }

    /// Hands over a packet whose payload is already in place.
    pub fn finish(&mut self, packet: &EmptyPacket<'_>, header: Header) -> Result<(), Fault> {
        packet.buffers.write(0, &header.encode());
        self.queue.complete(self.ram, packet.head, HEADER_LEN + header.len as usize)
    }

    /// Sends a packet without payload. Returns false if the guest has no buffer for it.
    pub fn send(&mut self, header: Header) -> Result<bool, Fault> {
        let Some(packet) = self.take()? else { return Ok(false) };
        self.finish(&packet, header)?;
        Ok(true)
    }
}
