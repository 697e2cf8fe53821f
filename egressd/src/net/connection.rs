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
const SEGMENTS_A_TURN: usize = 256;
/// How long the guest may keep its half open once nothing reads it.
const LINGER: Duration = Duration::from_secs(10);

pub struct Connection {
    pub id: u64,
    pub first: TcpSeqNumber,
    /// The SYN, which is not answered until the upstream has.
    pub syn: Vec<u8>,
    pub tcp: Option<Tcp>,
    /// Whether its stream has been dropped.
    pub orphaned: bool,
    pub reader: Option<Waker>,
    pub writer: Option<Waker>,
    /// Dropping this ends the connection's tasks.
    pub _alive: oneshot::Sender<()>,
}

impl Connection {
    pub fn wake(&mut self) {
        let Some(socket) = self.tcp.as_mut().map(Tcp::socket) else { return };
        let reader = self.reader.take_if(|_| socket.can_recv() || !socket.may_recv());
        reader.into_iter().chain(self.writer.take_if(|_| socket.can_send())).for_each(Waker::wake);
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.reader.take().into_iter().chain(self.writer.take()).for_each(Waker::wake);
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

pub enum Next {
    Wait(Option<Instant>),
    Forget,
}

impl Tcp {
    pub fn accept(key: Key, syn: &[u8], first: TcpSeqNumber, wire: &mut Wire, now: Instant) -> Option<Self> {
        let mut socket = Socket::new(SocketBuffer::new(vec![0; BUFFER]), SocketBuffer::new(vec![0; BUFFER]));
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        socket.listen(key.remote.port()).ok()?;
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = u64::from_ne_bytes(crate::random().ok()?);
        let mut acknowledged = first;
        let mut interface = Interface::new(config, &mut Port::new(wire, &mut acknowledged), now);
        interface.set_any_ip(true);
        let mut sockets = SocketSet::new(Vec::new());
        let handle = sockets.add(socket);
        let mut tcp = Self { interface, sockets, handle, acknowledged, linger_until: None, finished: false };
        tcp.receive(syn, first, wire, now);
        (tcp.socket().state() == State::SynReceived).then_some(tcp)
    }

    pub fn socket(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }

    pub fn receive(&mut self, packet: &[u8], sequence: TcpSeqNumber, wire: &mut Wire, now: Instant) {
        // smoltcp's sequence arithmetic holds only for numbers that are near each other.
        if sequence.0.wrapping_sub(self.acknowledged.0).unsigned_abs() < 1 << 30 {
            let mut port = Port { incoming: Some(packet), ..Port::new(wire, &mut self.acknowledged) };
            self.interface.poll_ingress_single(now, &mut port, &mut self.sockets);
        }
    }

    pub fn abort(&mut self, wire: &mut Wire, now: Instant) {
        if self.socket().is_open() {
            self.socket().abort();
            let mut port = Port { urgent: true, ..Port::new(wire, &mut self.acknowledged) };
            self.interface.poll_egress(now, &mut port, &mut self.sockets);
        }
    }

    /// Sends what there is to send, until the wire is blocked.
    pub fn transmit(&mut self, orphaned: bool, wire: &mut Wire, now: Instant) -> Next {
        while orphaned
            && self.socket().recv(|unread| (unread.len(), unread.len())).is_ok_and(|count| count > 0)
        {
        }
        let mut port = Port::new(wire, &mut self.acknowledged);
        for _ in 0..SEGMENTS_A_TURN {
            if self.finished
                || self.interface.poll_egress(now, &mut port, &mut self.sockets) == PollResult::None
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
        Next::Wait(self.interface.poll_at(now, &self.sockets).into_iter().chain(self.linger_until).min())
    }
}

/// The wire, as smoltcp sees it for one call.
struct Port<'a> {
    wire: &'a mut Wire,
    acknowledged: &'a mut TcpSeqNumber,
    incoming: Option<&'a [u8]>,
    urgent: bool,
}

impl<'a> Port<'a> {
    fn new(wire: &'a mut Wire, acknowledged: &'a mut TcpSeqNumber) -> Self {
        Self { wire, acknowledged, incoming: None, urgent: false }
    }
}

struct Incoming<'a>(&'a [u8]);
struct Outgoing<'a>(&'a mut Wire, &'a mut TcpSeqNumber);

impl phy::Device for Port<'_> {
    type RxToken<'a>
        = Incoming<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Outgoing<'a>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Incoming<'_>, Outgoing<'_>)> {
        Some((Incoming(self.incoming.take()?), Outgoing(self.wire, self.acknowledged)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Outgoing<'_>> {
        (self.urgent || !self.wire.is_blocked()).then_some(Outgoing(self.wire, self.acknowledged))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU.into();
        // A Unix socket damages nothing, and a hostile guest can compute checksums. `Outgoing` fills ours.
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
        self.0.send(IPV4, length, |packet| {
            let result = write(packet);
            let source = Ipv4Packet::new_unchecked(&*packet).src_addr();
            if let Some(Ok(mut tcp)) = packet.get_mut(20..).map(TcpPacket::new_checked) {
                if tcp.ack() {
                    *self.1 = tcp.ack_number();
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
