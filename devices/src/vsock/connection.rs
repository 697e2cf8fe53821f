//! One stream between a guest's socket and a host's.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use event_manager::{EventSet, Events};
use rustix::net::{RecvFlags, recv};
use vm_memory::VolatileSlice;

use super::credit::Credit;
use super::packet::{BUFFER_SIZE, CLOSED, HEADER_LEN, Header, MAX_PAYLOAD, NO_RECEIVE, NO_SEND, ToGuest, op};
use crate::buffers::Buffers;
use crate::device::Fault;
use crate::state::Ports;
use crate::sys;

/// The size of a read from the host, unless the last read filled its buffers. Linux offers buffers of under
/// 4 KiB, so a larger read must gather several, and only a busy connection pays for that.
const FIRST_READ: u32 = 2 << 10;
const MAX_PACKETS_PER_READ: usize = 32;
/// Bounds the reads that empty a socket before it is closed.
const MAX_DISCARDING_READS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    /// The host is connecting, and the request has not been sent to the guest.
    Connecting,
    /// The guest has the host's request, and has not responded.
    AwaitingResponse,
    /// The guest is connecting, and the host's response has not been sent.
    Accepting,
    Open,
    /// The guest's socket is gone; what it sent is still on its way to the host.
    Draining,
}

/// What a packet from the guest did to a connection.
pub(super) enum Verdict {
    Continue,
    /// The guest has ended the connection, and expects no reply.
    Forget,
    /// The connection is over, and the guest is owed a reset.
    Reset,
}

/// The result of a connection's attempt to send to the guest.
pub(super) enum Sent {
    Progress,
    Nothing,
    NoBuffers,
}

pub(super) struct Connection {
    pub ports: Ports,
    socket: UnixStream,
    phase: Phase,

    credit: Credit,
    readable: bool,
    next_read: u32,

    /// What the guest sent and the socket has not taken. Allocated only while there is some.
    backlog: VecDeque<u8>,
    /// The running total of bytes received from the guest.
    received: u32,
    /// The `fwd_cnt` last sent to the guest: how many of its bytes had left the backlog.
    reported: u32,
    credit_requested: bool,

    /// The shutdown flags that the guest has sent.
    guest_shutdown: u32,
    /// The shutdown flags that describe the host's socket.
    host_shutdown: u32,
    /// The part of `host_shutdown` that has been sent to the guest.
    sent_shutdown: u32,
}

impl Connection {
    pub fn new(ports: Ports, socket: UnixStream, phase: Phase) -> Self {
        Self {
            ports,
            socket,
            phase,
            credit: Credit::default(),
            readable: false,
            next_read: FIRST_READ,
            backlog: VecDeque::new(),
            received: 0,
            reported: 0,
            credit_requested: false,
            guest_shutdown: 0,
            host_shutdown: 0,
            sent_shutdown: 0,
        }
    }

    /// Watches for writability only while there is a backlog, or each read by the host would wake us.
    pub fn interest(&self) -> Events {
        let mut set = EventSet::IN | EventSet::EDGE_TRIGGERED;
        set.set(EventSet::OUT, !self.backlog.is_empty());
        Events::new(&self.socket, set)
    }

    pub fn is_finished(&self) -> bool {
        self.sent_shutdown == CLOSED || (self.phase == Phase::Draining && self.backlog.is_empty())
    }

    pub fn on_host_event(&mut self, events: EventSet) {
        self.readable |= events.contains(EventSet::IN);
        if events.intersects(EventSet::HANG_UP | EventSet::ERROR) {
            self.host_stopped_receiving();
        }
        self.flush_backlog();
    }

    pub fn on_guest_packet(&mut self, header: &Header, packet: &Buffers<'_>) -> Verdict {
        self.credit.update(header);
        match (self.phase, header.op) {
            (_, op::RST) => return Verdict::Forget,
            (Phase::AwaitingResponse, op::RESPONSE) => self.phase = Phase::Open,
            (Phase::Open, op::RW) if self.guest_shutdown & NO_SEND == 0 => {
                if self.backlog.len() + header.len as usize > BUFFER_SIZE as usize {
                    return Verdict::Reset;
                }
                self.forward(packet, header.len);
            }
            (Phase::Open, op::SHUTDOWN) if (self.guest_shutdown | header.flags) & CLOSED != CLOSED => {
                self.shut_down(header.flags);
            }
            (Phase::Open, op::CREDIT_REQUEST) => self.credit_requested = true,
            // Linux sends a credit update whenever a socket's buffer size is set, in any state.
            (_, op::CREDIT_UPDATE) | (Phase::Accepting, op::REQUEST) => {}
            _ => return Verdict::Reset,
        }
        Verdict::Continue
    }

    pub fn on_guest_closed(&mut self) {
        self.phase = Phase::Draining;
        self.shut_down(CLOSED);
    }

    /// Closes the socket. Unread bytes in it would turn the host's end of file into `ECONNRESET`.
    pub fn close(self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        let mut unread = [0; 16 << 10];
        for _ in 0..MAX_DISCARDING_READS {
            if !matches!(recv(&self.socket, &mut unread[..], RecvFlags::DONTWAIT), Ok((1.., _))) {
                break;
            }
        }
    }

    fn shut_down(&mut self, flags: u32) {
        let new = flags & CLOSED & !self.guest_shutdown;
        self.guest_shutdown |= new;
        if new & NO_RECEIVE != 0 {
            // Fails the host's writes, which would otherwise block for ever.
            let _ = self.socket.shutdown(Shutdown::Read);
            self.host_shutdown |= NO_SEND;
        }
        if new & NO_SEND != 0 {
            self.pass_on_end_of_file();
        }
    }

    fn pass_on_end_of_file(&self) {
        if self.phase == Phase::Open && self.guest_shutdown & NO_SEND != 0 && self.backlog.is_empty() {
            let _ = self.socket.shutdown(Shutdown::Write);
        }
    }

    fn host_stopped_receiving(&mut self) {
        self.host_shutdown |= NO_RECEIVE;
        self.backlog = VecDeque::new();
    }

    /// How many bytes the socket took, or `None` if it will never take more.
    fn bytes_taken(result: io::Result<usize>) -> Option<usize> {
        match result {
            Ok(taken) => Some(taken),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Some(0),
            Err(_) => None,
        }
    }

    /// Sends a packet's payload to the host's socket, and adds the part that does not fit to the backlog.
    fn forward(&mut self, packet: &Buffers<'_>, len: u32) {
        self.received = self.received.wrapping_add(len);
        let len = len as usize;
        let mut taken = 0;
        if self.backlog.is_empty() {
            let payload: Vec<_> = packet.range(HEADER_LEN, len).collect();
            let Some(count) = Self::bytes_taken(sys::send(self.socket.as_fd(), &payload)) else {
                self.host_stopped_receiving();
                return;
            };
            taken = count;
        }
        if taken < len {
            let mut rest = vec![0; len - taken];
            packet.read(HEADER_LEN + taken, &mut rest);
            // Growth by powers of two ends exactly at the limit.
            let capacity = (self.backlog.len() + rest.len()).next_power_of_two();
            self.backlog.reserve_exact(capacity - self.backlog.len());
            self.backlog.extend(rest);
        }
    }

    fn flush_backlog(&mut self) {
        if self.backlog.is_empty() {
            return;
        }
        let (front, back) = self.backlog.as_mut_slices();
        let pieces = [VolatileSlice::from(front), VolatileSlice::from(back)];
        match Self::bytes_taken(sys::send(self.socket.as_fd(), &pieces)) {
            Some(taken) if taken < self.backlog.len() => {
                self.backlog.drain(..taken);
            }
            Some(_) => {
                self.backlog = VecDeque::new();
                self.pass_on_end_of_file();
            }
            None => self.host_stopped_receiving(),
        }
    }

    fn forwarded(&self) -> u32 {
        self.received.wrapping_sub(u32::try_from(self.backlog.len()).unwrap_or(BUFFER_SIZE))
    }

    fn header(&self, op: u16) -> Header {
        Header { fwd_cnt: self.forwarded(), ..Header::new(self.ports, op) }
    }

    /// Call after sending any packet, as every header carries our credit.
    fn credit_reported(&mut self) {
        self.reported = self.forwarded();
        self.credit_requested = false;
    }

    fn owes_credit(&self) -> bool {
        // Linux sends no more than its own buffer size ahead, if that is the smaller.
        let window = BUFFER_SIZE.min(self.credit.buffer_size());
        self.credit_requested || self.forwarded().wrapping_sub(self.reported) > window / 4
    }

    /// Sends the guest one control packet, or one read's worth of data.
    pub fn send_to_guest(&mut self, guest: &mut ToGuest<'_, '_>) -> Result<Sent, Fault> {
        let (header, next_phase) = match self.phase {
            Phase::Connecting => (self.header(op::REQUEST), Phase::AwaitingResponse),
            Phase::Accepting => (self.header(op::RESPONSE), Phase::Open),
            Phase::AwaitingResponse | Phase::Draining => return Ok(Sent::Nothing),
            Phase::Open => match self.send_data(guest)? {
                Sent::Nothing if self.host_shutdown != self.sent_shutdown => {
                    (Header { flags: self.host_shutdown, ..self.header(op::SHUTDOWN) }, Phase::Open)
                }
                Sent::Nothing if self.owes_credit() => (self.header(op::CREDIT_UPDATE), Phase::Open),
                sent => return Ok(sent),
            },
        };
        if !guest.send(header)? {
            return Ok(Sent::NoBuffers);
        }
        self.phase = next_phase;
        self.sent_shutdown |= header.flags;
        self.credit_reported();
        Ok(Sent::Progress)
    }

    fn send_data(&mut self, guest: &mut ToGuest<'_, '_>) -> Result<Sent, Fault> {
        if !self.readable || self.host_shutdown & NO_SEND != 0 {
            return Ok(Sent::Nothing);
        }
        let wanted = self.credit.bytes().min(self.next_read);
        let max_packets = self.credit.packets().min(MAX_PACKETS_PER_READ);
        if wanted == 0 || max_packets == 0 {
            // The end of the stream needs no credit.
            if let Ok((0, _)) = recv(&self.socket, &mut [0; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
                self.host_shutdown |= NO_SEND;
            }
            return Ok(Sent::Nothing);
        }

        let mut packets = Vec::new();
        let mut payloads = Vec::new();
        let mut room = 0;
        while room < wanted && packets.len() < max_packets {
            let Some(mut packet) = guest.take()? else { break };
            packet.room = packet.room.min(self.credit.bytes().min(MAX_PAYLOAD) - room);
            room += packet.room;
            payloads.extend(packet.buffers.range(HEADER_LEN, packet.room as usize));
            packets.push(packet);
        }
        if packets.is_empty() {
            return Ok(Sent::NoBuffers);
        }

        let mut left = self.read_host(&payloads);
        self.next_read = if left == room { MAX_PAYLOAD } else { FIRST_READ };
        let mut used = 0;
        while left > 0 {
            let len = left.min(packets[used].room);
            guest.finish(&packets[used], Header { len, ..self.header(op::RW) })?;
            self.credit.spend(len);
            self.credit_reported();
            left -= len;
            used += 1;
        }
        guest.queue.put_back(packets.len() - used);
        Ok(if used == 0 { Sent::Nothing } else { Sent::Progress })
    }

    /// Returns the number of bytes read, which is 0 if the socket is empty, at its end or broken.
    fn read_host(&mut self, into: &[VolatileSlice<'_>]) -> u32 {
        match sys::receive(self.socket.as_fd(), into) {
            Ok(0) => self.host_shutdown |= NO_SEND,
            Ok(len) => return u32::try_from(len).expect("a read is at most 64 KiB"),
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
            Err(_) => {
                self.host_shutdown |= NO_SEND;
                self.host_stopped_receiving();
            }
        }
        0
    }
}
