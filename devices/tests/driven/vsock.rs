use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::TryRecvError;

use devices::{Vsock, VsockHandle};

use crate::driver::*;

const RX: usize = 0;
const TX: usize = 1;
const REQUEST: u16 = 1;
const RESPONSE: u16 = 2;
const RST: u16 = 3;
const SHUTDOWN: u16 = 4;
const RW: u16 = 5;
const CREDIT_UPDATE: u16 = 6;
const CREDIT_REQUEST: u16 = 7;
const NO_RECEIVE: u32 = 1;
const NO_SEND: u32 = 2;
const WINDOW: u32 = 256 << 10;
const HOST_CID: u32 = 2;
const GUEST_CID: u32 = 3;
const HEADER_LEN: usize = 44;

/// The guest's end of a connection.
#[derive(Clone, Copy)]
struct Socket {
    port: u32,
    host_port: u32,
    buf_alloc: u32,
    fwd_cnt: u32,
}

#[derive(Debug)]
struct Packet {
    host_port: u32,
    port: u32,
    op: u16,
    flags: u32,
    fwd_cnt: u32,
    data: Vec<u8>,
}

impl Packet {
    /// Parses a packet for the guest, and checks the fields that are the same in every packet.
    fn parse(bytes: &[u8]) -> Self {
        let (header, data) = bytes.split_at(HEADER_LEN);
        let word = |index: usize| u32::from_le_bytes(header[4 * index..][..4].try_into().unwrap());
        assert_eq!(word(0), HOST_CID, "src_cid");
        assert_eq!(word(2), GUEST_CID, "dst_cid");
        assert_eq!(word(6) as usize, data.len(), "len");
        assert_eq!(word(9), WINDOW, "buf_alloc");
        Self {
            host_port: word(4),
            port: word(5),
            op: (word(7) >> 16) as u16,
            flags: word(8),
            fwd_cnt: word(10),
            data: data.to_vec(),
        }
    }
}

/// All that the host could read from its socket.
#[derive(Debug, PartialEq)]
enum HostRead {
    /// The stream is still open after these bytes.
    Open(Vec<u8>),
    /// End of file followed these bytes.
    Ended(Vec<u8>),
}

struct Guest {
    driver: Driver,
    handle: VsockHandle,
}

impl Guest {
    fn new() -> Self {
        let (vsock, handle) = Vsock::new().unwrap();
        Self { driver: Driver::started(vsock), handle }
    }

    fn send(&mut self, socket: Socket, op: u16, flags: u32, data: &[u8]) {
        let len = data.len().try_into().unwrap();
        let stream_op = 1 | u32::from(op) << 16;
        // Each CID takes two words.
        let words = [
            GUEST_CID,
            0,
            HOST_CID,
            0,
            socket.port,
            socket.host_port,
            len,
            stream_op,
            flags,
            socket.buf_alloc,
            socket.fwd_cnt,
        ];
        let header = words.map(u32::to_le_bytes).concat();
        let chain: Vec<_> = std::iter::once(&header[..]).chain(data.chunks(4096)).collect();
        self.driver.call(TX, &chain, &[]);
    }

    /// Fills the receive queue once, and returns what arrives.
    fn receive(&mut self) -> Vec<Packet> {
        while self.driver.in_flight(RX) < QUEUE_LEN.into() {
            self.driver.submit(RX, &[], &[3776]);
        }
        self.driver.settle();
        self.driver.completed(RX).iter().map(|bytes| Packet::parse(bytes)).collect()
    }

    /// The operation and flags of each packet that arrives.
    fn ops(&mut self) -> Vec<(u16, u32)> {
        self.receive().iter().map(|packet| (packet.op, packet.flags)).collect()
    }

    fn data(&mut self) -> Vec<u8> {
        self.receive().into_iter().flat_map(|packet| packet.data).collect()
    }

    fn attach(&self, port: u32) -> UnixStream {
        let (host, device) = UnixStream::pair().unwrap();
        host.set_nonblocking(true).unwrap();
        self.handle.attach(port, device).unwrap();
        host
    }

    fn incoming(&mut self, buf_alloc: u32) -> Socket {
        let [Packet { op: REQUEST, port, host_port, .. }] = self.receive()[..] else { panic!("no request") };
        Socket { port, host_port, buf_alloc, fwd_cnt: 0 }
    }

    fn connection(&mut self, buf_alloc: u32) -> (UnixStream, Socket) {
        let host = self.attach(52);
        let socket = self.incoming(buf_alloc);
        self.send(socket, RESPONSE, 0, &[]);
        (host, socket)
    }

    fn host_reads(&mut self, mut host: &UnixStream) -> HostRead {
        let mut bytes = Vec::new();
        loop {
            self.driver.settle();
            let before = bytes.len();
            match host.read_to_end(&mut bytes) {
                Ok(_) => return HostRead::Ended(bytes),
                Err(error) => assert_eq!(error.kind(), ErrorKind::WouldBlock),
            }
            if bytes.len() == before {
                return HostRead::Open(bytes);
            }
        }
    }
}

fn guest_socket(port: u32, host_port: u32) -> Socket {
    Socket { port, host_port, buf_alloc: WINDOW, fwd_cnt: 0 }
}

#[test]
fn a_connection_waits_for_the_driver_and_keeps_what_the_host_wrote_early() {
    let (vsock, handle) = Vsock::new().unwrap();
    let mut guest = Guest { driver: Driver::new(vsock), handle };
    let mut host = guest.attach(52);
    host.write_all(b"ping").unwrap();
    guest.driver.settle();
    guest.driver.start();
    assert_eq!(u64::from_le_bytes(guest.driver.config(0)), 3);
    let socket = guest.incoming(WINDOW);
    guest.send(socket, RESPONSE, 0, &[]);
    assert_eq!(socket.port, 52);
    assert_eq!(guest.data(), b"ping");
    guest.send(socket, RW, 0, &pattern(65_536));
    assert!(guest.host_reads(&host) == HostRead::Open(pattern(65_536)));
    guest.driver.assert_sleeps();
}

#[test]
fn a_refused_connection_ends_the_hosts_stream() {
    let mut guest = Guest::new();
    let mut host = guest.attach(52);
    host.write_all(b"unread").unwrap();
    let socket = guest.incoming(WINDOW);
    guest.send(socket, RST, 0, &[]);
    assert_eq!(guest.host_reads(&host), HostRead::Ended(Vec::new()));
    assert!(guest.ops().is_empty());
}

#[test]
fn the_guest_reaches_a_listener_until_it_is_full_or_gone() {
    let mut guest = Guest::new();
    let listener = guest.handle.listen(9).unwrap();
    for port in 0..65 {
        guest.send(guest_socket(port, 9), REQUEST, 0, &[]);
        assert_eq!(guest.ops(), [(if port < 64 { RESPONSE } else { RST }, 0)]);
    }
    listener.recv().unwrap().write_all(b"hello").unwrap();
    assert_eq!(guest.data(), b"hello");
    drop(listener);
    while !guest.receive().is_empty() {}
    for (host_port, op) in [(9, REQUEST), (10, REQUEST), (10, RW)] {
        guest.send(guest_socket(100, host_port), op, 0, &[]);
        assert_eq!(guest.ops(), [(RST, 0)]);
    }
}

#[test]
fn the_host_sends_no_more_than_the_guests_credit() {
    let mut guest = Guest::new();
    let (mut host, mut socket) = guest.connection(10_000);
    host.write_all(&pattern(100_000)).unwrap();
    guest.driver.assert_sleeps();
    for expected in pattern(100_000).chunks(10_000) {
        assert!(guest.data() == expected);
        socket.fwd_cnt += 10_000;
        guest.send(socket, CREDIT_UPDATE, 0, &[]);
    }
}

#[test]
fn small_writes_do_not_overrun_the_guests_allowance_of_packets() {
    let mut guest = Guest::new();
    let (mut host, mut socket) = guest.connection(8192);
    let mut packets = 0;
    for _ in 0..20 {
        host.write_all(&[1; 200]).unwrap();
        packets += guest.receive().len();
    }
    assert_eq!(packets, 8);
    socket.fwd_cnt = 8 * 200;
    guest.send(socket, CREDIT_UPDATE, 0, &[]);
    assert_eq!(guest.data().len(), 12 * 200);
}

/// Sends until the guest's credit is used up, which is long after the host's socket is full.
fn exhaust_credit(guest: &mut Guest, socket: Socket) -> Vec<u8> {
    let stream = pattern(16 << 20);
    let mut sent = 0;
    let mut forwarded = 0;
    while sent < forwarded + WINDOW as usize {
        let len = (forwarded + WINDOW as usize - sent).min(50_000);
        guest.send(socket, RW, 0, &stream[sent..][..len]);
        sent += len;
        guest.send(socket, CREDIT_REQUEST, 0, &[]);
        forwarded = guest.receive().last().unwrap().fwd_cnt as usize;
    }
    stream[..sent].to_vec()
}

#[test]
fn the_guest_regains_credit_as_the_host_reads() {
    let mut guest = Guest::new();
    let (host, socket) = guest.connection(WINDOW);
    let sent = exhaust_credit(&mut guest, socket);
    guest.driver.assert_sleeps();
    assert!(guest.host_reads(&host) == HostRead::Open(sent.clone()));
    assert!(sent.len() - guest.receive().last().unwrap().fwd_cnt as usize <= WINDOW as usize / 4);
}

#[test]
fn what_the_guest_sent_reaches_the_host_however_the_connection_ends() {
    let endings: [fn(&mut Guest, Socket); 5] = [
        |guest, socket| guest.send(socket, SHUTDOWN, NO_SEND, &[]),
        |guest, socket| guest.send(socket, SHUTDOWN, NO_SEND | NO_RECEIVE, &[]),
        |guest, socket| guest.send(socket, RST, 0, &[]),
        |guest, _| guest.driver.set(VIRTIO_MMIO_STATUS, 0),
        |guest, socket| {
            guest.send(socket, RW, 0, b"beyond its credit");
            assert_eq!(guest.ops(), [(RST, 0)]);
        },
    ];
    for end in endings {
        let mut guest = Guest::new();
        let (host, socket) = guest.connection(WINDOW);
        let sent = exhaust_credit(&mut guest, socket);
        end(&mut guest, socket);
        assert!(guest.host_reads(&host) == HostRead::Ended(sent));
    }
}

#[test]
fn either_side_can_half_close_and_still_receive() {
    let mut guest = Guest::new();
    let (host, socket) = guest.connection(WINDOW);
    host.shutdown(Shutdown::Write).unwrap();
    assert_eq!(guest.ops(), [(SHUTDOWN, NO_SEND)]);
    guest.send(socket, RW, 0, b"reply");
    assert_eq!(guest.host_reads(&host), HostRead::Open(b"reply".to_vec()));
    drop(host);
    assert_eq!(guest.ops(), [(SHUTDOWN, NO_SEND | NO_RECEIVE)]);

    let (mut host, socket) = guest.connection(WINDOW);
    guest.send(socket, SHUTDOWN, NO_SEND, &[]);
    assert_eq!(guest.host_reads(&host), HostRead::Ended(Vec::new()));
    host.write_all(b"reply").unwrap();
    assert_eq!(guest.data(), b"reply");
    guest.send(socket, SHUTDOWN, NO_RECEIVE, &[]);
    assert_eq!(guest.ops(), [(RST, 0)]);
}

#[test]
fn the_hosts_close_follows_its_data_and_needs_no_credit() {
    let mut guest = Guest::new();
    let (mut host, _) = guest.connection(4);
    host.write_all(b"last").unwrap();
    drop(host);
    assert_eq!(guest.ops(), [(RW, 0), (SHUTDOWN, NO_SEND | NO_RECEIVE)]);
    guest.driver.assert_sleeps();
}

#[test]
fn a_bulk_stream_does_not_starve_another() {
    let mut guest = Guest::new();
    let (mut bulk, _) = guest.connection(u32::MAX);
    let (mut quiet, socket) = guest.connection(WINDOW);
    let mut flood = |guest: &mut Guest| {
        while bulk.write(&[0; 65_536]).is_ok() {}
        guest.driver.settle();
    };
    for _ in 0..3 {
        flood(&mut guest);
    }
    guest.receive();
    quiet.write_all(b"me too").unwrap();
    flood(&mut guest);
    assert!(guest.receive().iter().take(32).any(|packet| packet.host_port == socket.host_port));
}

#[test]
fn the_table_is_bounded_and_closing_frees_a_place() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();

    let mut guest = Guest::new();
    let (_host, socket) = guest.connection(WINDOW);
    for _ in 1..1024 {
        guest.attach(52);
    }
    let (one_too_many, _peer) = UnixStream::pair().unwrap();
    let error = guest.handle.attach(52, one_too_many).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::QuotaExceeded);
    guest.send(socket, RST, 0, &[]);
    guest.attach(52);
}

#[test]
fn a_guest_that_takes_no_replies_is_made_to_wait() {
    let mut guest = Guest::new();
    for port in 0..1024 {
        guest.send(guest_socket(port, 9), REQUEST, 0, &[]);
    }
    guest.driver.submit(TX, &[&[0; HEADER_LEN]], &[]);
    guest.driver.assert_sleeps();
    assert!(guest.driver.completed(TX).is_empty());
    guest.receive();
    assert_eq!(guest.driver.completed(TX).len(), 1);
}

#[test]
fn dropping_the_device_closes_everything_though_handles_live() {
    let mut guest = Guest::new();
    let (open, _) = guest.connection(WINDOW);
    let queued = guest.attach(52);
    let listener = guest.handle.listen(9).unwrap();
    drop(guest.driver);
    for mut host in [open, queued] {
        assert_eq!(host.read(&mut [0]).unwrap(), 0);
    }
    assert_eq!(listener.try_recv().unwrap_err(), TryRecvError::Disconnected);
    assert_eq!(guest.handle.listen(9).unwrap_err().kind(), ErrorKind::NotConnected);
}

#[test]
fn a_restore_resets_old_connections_and_avoids_their_ports() {
    let mut original = Guest::new();
    let (mut host, old) = original.connection(WINDOW);
    let (vsock, handle) = Vsock::new().unwrap();
    let mut clone = Guest { driver: original.driver.cloned_onto(vsock), handle };
    let _early_connection = clone.attach(52);
    clone.driver.mmio.restore(&original.driver.mmio.save()).unwrap();
    let packets = clone.receive();
    assert_eq!(packets.iter().map(|packet| packet.op).collect::<Vec<_>>(), [RST, REQUEST]);
    assert_eq!(packets[0].host_port, old.host_port);
    assert_ne!(packets[1].host_port, old.host_port);
    host.write_all(b"unharmed").unwrap();
    assert_eq!(original.data(), b"unharmed");
}

proptest::proptest! {
    #![proptest_config(crate::malformed::seeded(48))]

    #[test]
    fn packets_in_any_order_harm_only_their_connections(
        steps in proptest::collection::vec((0..3_u32, 0..9_u16, 0..5_u32, 0..200_usize, 0..=u32::MAX), 1..40),
    ) {
        let mut guest = Guest::new();
        let listener = guest.handle.listen(9).unwrap();
        let mut hosts = Vec::new();
        for (port, op, flags, len, credit) in steps {
            let fwd_cnt = credit.rotate_left(9);
            let socket = Socket { buf_alloc: credit, fwd_cnt, ..guest_socket(port, 9) };
            guest.send(socket, op, flags, &pattern(len));
            for mut host in listener.try_iter() {
                // The connection may already be closed.
                let _ = host.write(&pattern(len));
                hosts.push(host);
            }
            guest.receive();
        }
        let (mut host, _) = guest.connection(WINDOW);
        host.write_all(b"fine").unwrap();
        assert_eq!(guest.data(), b"fine");
    }
}
