//! The packets that the gateway writes without a TCP connection.

use std::net::{Ipv4Addr, SocketAddrV4};

use serde::{Deserialize, Serialize};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{Icmpv4Packet, IpProtocol, Ipv4Packet, Ipv4Repr, TcpPacket, TcpSeqNumber, UdpPacket};

use super::wire::GATEWAY_MAC;
use super::{GATEWAY_ADDRESS, GUEST_ADDRESS};

/// Tells a link's connections apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key {
    pub guest_port: u16,
    pub remote: SocketAddrV4,
}

fn to_guest(source: Ipv4Addr, protocol: IpProtocol, length: usize, fill: impl FnOnce(&mut [u8])) -> Vec<u8> {
    let header = Ipv4Repr {
        src_addr: source,
        dst_addr: GUEST_ADDRESS,
        next_header: protocol,
        payload_len: length,
        hop_limit: 64,
    };
    let mut bytes = vec![0; header.buffer_len() + length];
    header.emit(&mut Ipv4Packet::new_unchecked(&mut bytes), &ChecksumCapabilities::default());
    fill(&mut bytes[header.buffer_len()..]);
    bytes
}

fn segment(key: Key, fill: impl FnOnce(&mut TcpPacket<&mut [u8]>)) -> Vec<u8> {
    to_guest(*key.remote.ip(), IpProtocol::Tcp, 20, |bytes| {
        let mut tcp = TcpPacket::new_unchecked(bytes);
        tcp.set_src_port(key.remote.port());
        tcp.set_dst_port(key.guest_port);
        tcp.set_header_len(20);
        fill(&mut tcp);
        tcp.fill_checksum(&(*key.remote.ip()).into(), &GUEST_ADDRESS.into());
    })
}

/// The reset that answers a SYN.
pub fn refusal(key: Key, first: TcpSeqNumber) -> Vec<u8> {
    segment(key, |tcp| {
        tcp.set_rst(true);
        tcp.set_ack(true);
        tcp.set_ack_number(first + 1);
    })
}

pub fn reset(key: Key, expected: TcpSeqNumber) -> Vec<u8> {
    segment(key, |tcp| {
        tcp.set_rst(true);
        tcp.set_seq_number(expected);
    })
}

/// A stray SYN. The guest answers with the sequence number that a reset must carry (RFC 5961).
pub fn challenge(key: Key) -> Vec<u8> {
    segment(key, |tcp| tcp.set_syn(true))
}

pub fn datagram(key: Key, payload: &[u8]) -> Vec<u8> {
    to_guest(*key.remote.ip(), IpProtocol::Udp, 8 + payload.len(), |bytes| {
        bytes[8..].copy_from_slice(payload);
        let length = u16::try_from(bytes.len()).unwrap_or(8);
        let mut udp = UdpPacket::new_unchecked(bytes);
        udp.set_src_port(key.remote.port());
        udp.set_dst_port(key.guest_port);
        udp.set_len(length);
        udp.fill_checksum(&(*key.remote.ip()).into(), &GUEST_ADDRESS.into());
    })
}

/// "Administratively prohibited", so that the sender need not wait for a timeout.
pub fn prohibited(packet: &[u8]) -> Vec<u8> {
    let quote = &packet[..packet.len().min(68)];
    to_guest(GATEWAY_ADDRESS, IpProtocol::Icmp, 8 + quote.len(), |bytes| {
        bytes[..2].copy_from_slice(&[3, 13]);
        bytes[8..].copy_from_slice(quote);
        Icmpv4Packet::new_unchecked(bytes).fill_checksum();
    })
}

/// The answer to an ARP request for the gateway.
pub fn arp_reply(request: &[u8]) -> Option<Vec<u8>> {
    let (asker, target) = request.strip_prefix(&[0, 1, 8, 0, 6, 4, 0, 1])?.split_at_checked(10)?;
    let address = GATEWAY_ADDRESS.octets();
    (target.get(6..10)? == address)
        .then(|| [&[0, 1, 8, 0, 6, 4, 0, 2], &GATEWAY_MAC[..], &address, asker].concat())
}
