//! Builds a guest's frames with right lengths and checksums, so that the gateway's parsers are reached.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;

use arbitrary::Arbitrary;
use egressd::{GATEWAY_ADDRESS, GUEST_ADDRESS};

const ETHERNET_ADDRESSES: [u8; 12] = [2; 12];
pub const ARP: [u8; 2] = [8, 6];
const IPV4: [u8; 2] = [8, 0];
const TCP: u8 = 6;
const UDP: u8 = 17;
const FIN: u8 = 1;
pub const SYN: u8 = 2;
pub const ACK: u8 = 16;

/// The sizes of headers without options.
const ETHERNET_HEADER: usize = 14;
const IP_HEADER: usize = 20;
const TCP_HEADER: usize = 20;
const UDP_HEADER: usize = 8;
const MAX_TCP_OPTIONS: usize = 40;

const CONNECTIONS: u8 = 4;
/// The high byte of each of the guest's ports. The low byte is the connection's number.
const PORT_HIGH_BYTE: u8 = 4;

/// A TCP segment to the echo server.
#[derive(Arbitrary)]
pub struct Segment<'a> {
    /// An even connection goes to the inspected name, and an odd one to the relayed name.
    connection: u8,
    flags: u8,
    offsets: Option<Offsets>,
    window: u16,
    options: &'a [u8],
    data: &'a [u8],
}

/// How far a segment's numbers are from those that come next.
#[derive(Arbitrary, Default)]
struct Offsets {
    sequence: Offset,
    acknowledgment: Offset,
}

#[derive(Arbitrary, Default)]
struct Offset {
    value: i8,
    shift: u8,
}

#[derive(Default)]
struct Connection {
    next_to_send: u32,
    next_expected: u32,
}

pub struct Guest {
    socket: UnixDatagram,
    server_port: u16,
    connections: [Connection; CONNECTIONS as usize],
}

impl<'a> Segment<'a> {
    pub fn in_order(connection: u8, flags: u8, data: &'a [u8]) -> Self {
        Self { connection, flags, offsets: None, window: u16::MAX, options: &[], data }
    }
}

impl Offset {
    fn get(&self) -> i32 {
        i32::from(self.value) << (self.shift % 25)
    }
}

impl Guest {
    pub fn new(socket: OwnedFd, server_port: u16) -> Self {
        let socket = UnixDatagram::from(socket);
        socket.set_nonblocking(true).unwrap();
        Self { socket, server_port, connections: Default::default() }
    }

    /// Sends a frame whose Ethernet addresses are followed by `rest`, lets the gateway run, and reads its answers.
    pub async fn send_frame(&mut self, rest: &[u8]) {
        // The socket may be full.
        let _ = self.socket.send(&[&ETHERNET_ADDRESSES, rest].concat());
        for _ in 0..4 {
            tokio::task::yield_now().await;
        }
        // Only the headers matter, and the socket discards the rest of a longer frame.
        let mut frame = [0; 128];
        while let Ok(length) = self.socket.recv(&mut frame) {
            self.receive(&frame[..length]);
        }
    }

    /// Notes which sequence number a connection must acknowledge next.
    fn receive(&mut self, frame: &[u8]) {
        if frame.len() < ETHERNET_HEADER + IP_HEADER + TCP_HEADER {
            return;
        }
        let ether_type = &frame[12..ETHERNET_HEADER];
        let ip = &frame[ETHERNET_HEADER..];
        let tcp = &ip[IP_HEADER..];
        let protocol = ip[9];
        let [port_high_byte, connection] = field(tcp, 2);
        if ether_type != IPV4 || protocol != TCP || port_high_byte != PORT_HIGH_BYTE {
            return;
        }
        let packet_length = usize::from(u16::from_be_bytes(field(ip, 2)));
        let sequence = u32::from_be_bytes(field(tcp, 4));
        let header_length = usize::from(tcp[12] >> 4) * 4;
        let flags = tcp[13];
        let used = sequence_space(flags, packet_length - IP_HEADER - header_length);
        self.connections[usize::from(connection % CONNECTIONS)].next_expected = sequence.wrapping_add(used);
    }

    pub async fn send_packet(&mut self, protocol: u8, to: [u8; 4], payload: &[u8]) {
        // Version 4, a header of 5 words, and no type of service.
        let mut header = vec![0x45, 0];
        header.extend(length_field(IP_HEADER + payload.len()));
        // No identification, no fragments, a time to live of 64, and room for the checksum.
        header.extend([0, 0, 0, 0, 64, protocol, 0, 0]);
        header.extend(GUEST_ADDRESS.octets());
        header.extend(to);
        let sum = internet_checksum(&header);
        header[10..12].copy_from_slice(&sum);
        self.send_frame(&[&IPV4[..], &header, payload].concat()).await;
    }

    pub async fn send_dns(&mut self, query: &[u8]) {
        let mut datagram = vec![PORT_HIGH_BYTE, 0];
        datagram.extend(53_u16.to_be_bytes());
        datagram.extend(length_field(UDP_HEADER + query.len()));
        // UDP's checksum is optional.
        datagram.extend([0, 0]);
        datagram.extend(query);
        self.send_packet(UDP, GATEWAY_ADDRESS.octets(), &datagram).await;
    }

    /// Asks for a record of `LABEL.test`.
    pub async fn look_up(&mut self, label: &[u8], record_type: u8) {
        // The id 7, a request for recursion, and one question.
        let mut query = vec![0, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
        let [_high_byte, label_length] = length_field(label.len());
        query.push(label_length);
        query.extend(label);
        query.extend(b"\x04test\0");
        // The type, and the class IN.
        query.extend([0, record_type, 0, 1]);
        self.send_dns(&query).await;
    }

    pub async fn send_segment(&mut self, segment: Segment<'_>) {
        let number = segment.connection % CONNECTIONS;
        let connection = &mut self.connections[usize::from(number)];
        let offsets = segment.offsets.unwrap_or_default();
        let sequence = connection.next_to_send.wrapping_add_signed(offsets.sequence.get());
        let acknowledgment = connection.next_expected.wrapping_add_signed(offsets.acknowledgment.get());
        if offsets.sequence.get() == 0 {
            connection.next_to_send =
                sequence.wrapping_add(sequence_space(segment.flags, segment.data.len()));
        }
        let option_words = segment.options.len().min(MAX_TCP_OPTIONS) / 4;
        let header_words = u8::try_from(TCP_HEADER / 4 + option_words).unwrap();

        let mut tcp = vec![PORT_HIGH_BYTE, number];
        tcp.extend(self.server_port.to_be_bytes());
        tcp.extend(sequence.to_be_bytes());
        tcp.extend(acknowledgment.to_be_bytes());
        tcp.extend([header_words << 4, segment.flags]);
        tcp.extend(segment.window.to_be_bytes());
        // Room for the checksum, and no urgent pointer.
        tcp.extend([0; 4]);
        tcp.extend(&segment.options[..option_words * 4]);
        tcp.extend(segment.data);

        // The addresses that the gateway gives to a sandbox's first two names.
        let to = [198, 18, 0, 1 + number % 2];
        let pseudo_header = [&GUEST_ADDRESS.octets()[..], &to, &[0, TCP], &length_field(tcp.len())].concat();
        let sum = internet_checksum(&[&pseudo_header[..], &tcp].concat());
        tcp[16..18].copy_from_slice(&sum);
        self.send_packet(TCP, to, &tcp).await;
    }
}

fn field<const N: usize>(header: &[u8], offset: usize) -> [u8; N] {
    *header[offset..].first_chunk().unwrap()
}

fn length_field(length: usize) -> [u8; 2] {
    u16::try_from(length).unwrap_or(u16::MAX).to_be_bytes()
}

/// How many sequence numbers a segment uses.
fn sequence_space(flags: u8, data_length: usize) -> u32 {
    u32::try_from(data_length).unwrap() + u32::from(flags & (SYN | FIN) != 0)
}

fn internet_checksum(bytes: &[u8]) -> [u8; 2] {
    let mut sum = 0_u16;
    for pair in bytes.chunks(2) {
        let word = u16::from_be_bytes([pair[0], pair.get(1).copied().unwrap_or(0)]);
        let (total, carry) = sum.overflowing_add(word);
        sum = total + u16::from(carry);
    }
    (!sum).to_be_bytes()
}
