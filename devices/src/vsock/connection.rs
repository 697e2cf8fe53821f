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

/// Linux offers buffers of under 4 KiB, so one read fills several. Gathering them has a cost, which only
/// a connection that has just filled its last read pays.
const FIRST_READ: u32 = 2 << 10;
const MAX_PACKETS_PER_READ: usize = 32;
/// Bounds the reads that empty a socket before it is closed.
const MAX_DISCARDING_READS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    /// The host is calling, and the guest has not been told.
    Calling,
    AwaitingAnswer,
    /// The guest called, and has not been told that the host accepts.
    Answering,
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

/// What came of a connection's chance to send to the guest.
pub(super) enum Offer {
    Progress,
    NothingToSay,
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
    /// Bytes received from the guest, and the part of them that it knows to have left the backlog.
    received: u32,
    reported: u32,
    credit_requested: bool,

    /// Shutdown flags: the guest's, the host's, and those of the host's that the guest has been told.
    guest_shutdown: u32,
    host_shutdown: u32,
    told_shutdown: u32,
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
            told_shutdown: 0,
        }
    }

    /// Room is watched for only while it is lacking, or each read by the host would wake us.
    pub fn interest(&self) -> Events {
        let mut set = EventSet::IN | EventSet::EDGE_TRIGGERED;
        set.set(EventSet::OUT, !self.backlog.is_empty());
        Events::new(&self.socket, set)
    }

    pub fn is_finished(&self) -> bool {
        self.told_shutdown == CLOSED || self.phase == Phase::Draining && self.backlog.is_empty()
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
            (Phase::AwaitingAnswer, op::RESPONSE) => self.phase = Phase::Open,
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
            // Linux sends one whenever a socket's buffer size is set, in any state.
            (_, op::CREDIT_UPDATE) | (Phase::Answering, op::REQUEST) => {}
            _ => return Verdict::Reset,
        }
        Verdict::Continue
    }

    pub fn guest_left(&mut self) {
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
    fn taken(result: io::Result<usize>) -> Option<usize> {
        match result {
            Ok(taken) => Some(taken),
            Err(error) => (error.kind() == ErrorKind::WouldBlock).then_some(0),
        }
    }

    fn forward(&mut self, packet: &Buffers<'_>, len: u32) {
        self.received = self.received.wrapping_add(len);
        let len = len as usize;
        let mut taken = 0;
        if self.backlog.is_empty() {
            let payload: Vec<_> = packet.range(HEADER_LEN, len).collect();
            match Self::taken(sys::send(self.socket.as_fd(), &payload)) {
                Some(count) => taken = count,
                None => return self.host_stopped_receiving(),
            }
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
        let pieces = <[&mut [u8]; 2]>::from(self.backlog.as_mut_slices()).map(VolatileSlice::from);
        match Self::taken(sys::send(self.socket.as_fd(), &pieces)) {
            Some(taken) if taken < self.backlog.len() => drop(self.backlog.drain(..taken)),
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

    /// Every packet carries our credit.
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
    pub fn offer(&mut self, guest: &mut ToGuest<'_, '_>) -> Result<Offer, Fault> {
        let (header, next_phase) = match self.phase {
            Phase::Calling => (self.header(op::REQUEST), Phase::AwaitingAnswer),
            Phase::Answering => (self.header(op::RESPONSE), Phase::Open),
            Phase::AwaitingAnswer | Phase::Draining => return Ok(Offer::NothingToSay),
            Phase::Open => match self.offer_data(guest)? {
                Offer::NothingToSay if self.host_shutdown != self.told_shutdown => {
                    (Header { flags: self.host_shutdown, ..self.header(op::SHUTDOWN) }, Phase::Open)
                }
                Offer::NothingToSay if self.owes_credit() => (self.header(op::CREDIT_UPDATE), Phase::Open),
                offer => return Ok(offer),
            },
        };
        if !guest.send(header)? {
            return Ok(Offer::NoBuffers);
        }
        self.phase = next_phase;
        self.told_shutdown |= header.flags;
        self.credit_reported();
        Ok(Offer::Progress)
    }

    fn offer_data(&mut self, guest: &mut ToGuest<'_, '_>) -> Result<Offer, Fault> {
        if !self.readable || self.host_shutdown & NO_SEND != 0 {
            return Ok(Offer::NothingToSay);
        }
        let wanted = self.credit.bytes().min(self.next_read);
        let most_packets = self.credit.packets().min(MAX_PACKETS_PER_READ);
        if wanted == 0 || most_packets == 0 {
            // The end of the stream needs no credit.
            if let Ok((0, _)) = recv(&self.socket, &mut [0; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
                self.host_shutdown |= NO_SEND;
            }
            return Ok(Offer::NothingToSay);
        }

        let (mut packets, mut payloads, mut room) = (Vec::new(), Vec::new(), 0);
        while room < wanted && packets.len() < most_packets {
            let Some(mut packet) = guest.take()? else { break };
            packet.room = packet.room.min(self.credit.bytes().min(MAX_PAYLOAD) - room);
            room += packet.room;
            payloads.extend(packet.buffers.range(HEADER_LEN, packet.room as usize));
            packets.push(packet);
        }
        if packets.is_empty() {
            return Ok(Offer::NoBuffers);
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
        Ok(if used == 0 { Offer::NothingToSay } else { Offer::Progress })
    }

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
