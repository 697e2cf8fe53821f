//! One TCP connection. Each has a smoltcp interface to itself, so no packet costs a search of them all.

use std::task::Waker;

use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{HardwareAddress, Ipv4Packet, TcpPacket, TcpSeqNumber};
use tokio::sync::oneshot;

use super::packet::Key;
use super::wire::{IPV4, Wire};
use super::{GUEST_ADDRESS, MTU};

const BUFFER: usize = 256 << 10;
/// A whole buffer at the usual MTU. A guest that asks for tiny segments must not keep the thread.
const SEGMENTS_PER_TURN: usize = 256;
/// How long the guest may keep its half open once nothing reads it.
const LINGER: Duration = Duration::from_secs(10);

pub struct Connection {
    pub id: u64,
    pub syn_sequence: TcpSeqNumber,
    /// The SYN, which is not answered until the upstream connection is made.
    pub syn: Vec<u8>,
    /// `None` until the SYN is answered.
    pub tcp: Option<Tcp>,
    /// Whether the connection's `Stream` has been dropped.
    pub orphaned: bool,
    pub reader: Option<Waker>,
    pub writer: Option<Waker>,
    /// Dropping this ends the connection's tasks.
    pub _alive: oneshot::Sender<()>,
}

impl Connection {
    pub fn wake(&mut self) {
        let Some(socket) = self.tcp.as_mut().map(Tcp::socket) else { return };
        if socket.can_recv() || !socket.may_recv() {
            wake(&mut self.reader);
        }
        if socket.can_send() {
            wake(&mut self.writer);
        }
    }
}

fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        wake(&mut self.reader);
        wake(&mut self.writer);
    }
}

pub struct Tcp {
    interface: Interface,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    /// The last acknowledgement that was sent.
    acknowledged: TcpSeqNumber,
    linger_until: Option<Instant>,
    finished: bool,
}

/// What to do with a connection after it has transmitted.
pub enum Next {
    /// Poll it again at this time, if nothing happens to it before.
    Wait(Option<Instant>),
    /// Remove it from the table.
    Forget,
}

impl Tcp {
    pub fn accept(
        key: Key,
        syn: &[u8],
        syn_sequence: TcpSeqNumber,
        wire: &mut Wire,
        now: Instant,
    ) -> Option<Self> {
        let mut socket = Socket::new(SocketBuffer::new(vec![0; BUFFER]), SocketBuffer::new(vec![0; BUFFER]));
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        socket.listen(key.remote.port()).ok()?;
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = u64::from_ne_bytes(crate::random().ok()?);
        let mut acknowledged = syn_sequence;
        let mut interface = Interface::new(config, &mut Device::new(wire, &mut acknowledged), now);
        interface.set_any_ip(true);
        let mut sockets = SocketSet::new(Vec::new());
        let handle = sockets.add(socket);
        let mut tcp = Self { interface, sockets, handle, acknowledged, linger_until: None, finished: false };
        tcp.receive(syn, syn_sequence, wire, now);
        (tcp.socket().state() == State::SynReceived).then_some(tcp)
    }

    pub fn socket(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }

    pub fn receive(&mut self, packet: &[u8], sequence: TcpSeqNumber, wire: &mut Wire, now: Instant) {
        // smoltcp's sequence arithmetic holds only for numbers that are near each other.
        if sequence.0.wrapping_sub(self.acknowledged.0).unsigned_abs() < 1 << 30 {
            let mut device = Device { incoming: Some(packet), ..Device::new(wire, &mut self.acknowledged) };
            self.interface.poll_ingress_single(now, &mut device, &mut self.sockets);
        }
    }

    pub fn abort(&mut self, wire: &mut Wire, now: Instant) {
        if self.socket().is_open() {
            self.socket().abort();
            let mut device = Device { urgent: true, ..Device::new(wire, &mut self.acknowledged) };
            self.interface.poll_egress(now, &mut device, &mut self.sockets);
        }
    }

    /// Sends what there is to send, until the wire is blocked.
    pub fn transmit(&mut self, orphaned: bool, wire: &mut Wire, now: Instant) -> Next {
        if orphaned {
            self.discard_unread();
        }
        let mut device = Device::new(wire, &mut self.acknowledged);
        for _ in 0..SEGMENTS_PER_TURN {
            if self.finished
                || self.interface.poll_egress(now, &mut device, &mut self.sockets) == PollResult::None
            {
                break;
            }
        }
        if wire.is_blocked() {
            return Next::Wait(None);
        }
        // Polling on would let TIME-WAIT run out, which discards what the stream has yet to read.
        self.finished = !self.socket().is_open();
        if self.finished {
            return if orphaned { Next::Forget } else { Next::Wait(None) };
        }
        if orphaned && self.socket().send_queue() == 0 {
            // Without a shutdown the stream was cut short, and must not seem to have ended well.
            let closing =
                !matches!(self.socket().state(), State::SynReceived | State::Established | State::CloseWait);
            if !closing || now >= *self.linger_until.get_or_insert(now + LINGER) {
                self.abort(wire, now);
                return Next::Forget;
            }
        }
        let poll_at = self.interface.poll_at(now, &self.sockets);
        Next::Wait([poll_at, self.linger_until].into_iter().flatten().min())
    }

    fn discard_unread(&mut self) {
        while let Ok(1..) = self.socket().recv(|unread| (unread.len(), unread.len())) {}
    }
}

/// The wire, as smoltcp sees it for one call.
struct Device<'a> {
    wire: &'a mut Wire,
    acknowledged: &'a mut TcpSeqNumber,
    incoming: Option<&'a [u8]>,
    /// Whether to send even though the wire is blocked.
    urgent: bool,
}

impl<'a> Device<'a> {
    fn new(wire: &'a mut Wire, acknowledged: &'a mut TcpSeqNumber) -> Self {
        Self { wire, acknowledged, incoming: None, urgent: false }
    }
}

struct Incoming<'a>(&'a [u8]);
struct Outgoing<'a> {
    wire: &'a mut Wire,
    acknowledged: &'a mut TcpSeqNumber,
}

impl phy::Device for Device<'_> {
    type RxToken<'a>
        = Incoming<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Outgoing<'a>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Incoming<'_>, Outgoing<'_>)> {
        Some((Incoming(self.incoming.take()?), Outgoing { wire: self.wire, acknowledged: self.acknowledged }))
    }

    fn transmit(&mut self, _: Instant) -> Option<Outgoing<'_>> {
        (self.urgent || !self.wire.is_blocked())
            .then_some(Outgoing { wire: self.wire, acknowledged: self.acknowledged })
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU.into();
        // A Unix socket damages nothing, and a hostile guest can compute checksums. `Outgoing` fills in the gateway's.
        capabilities.checksum.tcp = Checksum::None;
        capabilities
    }
}

impl phy::RxToken for Incoming<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for Outgoing<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        self.wire.send(IPV4, length, |packet| {
            let result = write(packet);
            let source = Ipv4Packet::new_unchecked(&*packet).src_addr();
            if let Some(Ok(mut tcp)) = packet.get_mut(20..).map(TcpPacket::new_checked) {
                if tcp.ack() {
                    *self.acknowledged = tcp.ack_number();
                }
                // smoltcp rounds a scaled window down, which can pull its edge back and cut off data that
                // is on its way. Offering one unit less keeps the guest inside every later edge.
                tcp.set_window_len(tcp.window_len().saturating_sub(1));
                tcp.fill_checksum(&source.into(), &GUEST_ADDRESS.into());
            }
            result
        })
    }
}
