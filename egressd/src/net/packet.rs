//! The packets that the gateway writes without a TCP connection.

use std::net::{Ipv4Addr, SocketAddrV4};

use serde::{Deserialize, Serialize};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{Icmpv4Packet, IpProtocol, Ipv4Packet, Ipv4Repr, TcpPacket, TcpSeqNumber, UdpPacket};

use super::wire::GATEWAY_MAC;
use super::{GATEWAY_ADDRESS, GUEST_ADDRESS};

const TCP_HEADER: u8 = 20;
const UDP_HEADER: usize = 8;
const ICMP_HEADER: usize = 8;
/// How much of a refused packet an ICMP error quotes: the longest IP header, and 8 bytes more.
const ICMP_QUOTE: usize = 68;
/// The ICMP type "destination unreachable", and its code "administratively prohibited".
const ICMP_PROHIBITED: [u8; 2] = [3, 13];
/// The start of an ARP packet: Ethernet, IPv4, the lengths of their addresses, and the operation.
const ARP_REQUEST: [u8; 8] = [0, 1, 8, 0, 6, 4, 0, 1];
const ARP_REPLY: [u8; 8] = [0, 1, 8, 0, 6, 4, 0, 2];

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
    to_guest(*key.remote.ip(), IpProtocol::Tcp, TCP_HEADER.into(), |bytes| {
        let mut tcp = TcpPacket::new_unchecked(bytes);
        tcp.set_src_port(key.remote.port());
        tcp.set_dst_port(key.guest_port);
        tcp.set_header_len(TCP_HEADER);
        fill(&mut tcp);
        tcp.fill_checksum(&(*key.remote.ip()).into(), &GUEST_ADDRESS.into());
    })
}

/// The reset that answers a SYN.
pub fn refusal(key: Key, syn_sequence: TcpSeqNumber) -> Vec<u8> {
    segment(key, |tcp| {
        tcp.set_rst(true);
        tcp.set_ack(true);
        tcp.set_ack_number(syn_sequence + 1);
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
    to_guest(*key.remote.ip(), IpProtocol::Udp, UDP_HEADER + payload.len(), |bytes| {
        bytes[UDP_HEADER..].copy_from_slice(payload);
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
    let quote = &packet[..packet.len().min(ICMP_QUOTE)];
    to_guest(GATEWAY_ADDRESS, IpProtocol::Icmp, ICMP_HEADER + quote.len(), |bytes| {
        bytes[..2].copy_from_slice(&ICMP_PROHIBITED);
        bytes[ICMP_HEADER..].copy_from_slice(quote);
        Icmpv4Packet::new_unchecked(bytes).fill_checksum();
    })
}

/// The answer to an ARP request for the gateway.
pub fn arp_reply(request: &[u8]) -> Option<Vec<u8>> {
    // The sender and the target are each a MAC address and an IPv4 address.
    let (sender, target) = request.strip_prefix(&ARP_REQUEST)?.split_at_checked(10)?;
    let address = GATEWAY_ADDRESS.octets();
    if target.get(6..10)? != address {
        return None;
    }
    Some([&ARP_REPLY[..], &GATEWAY_MAC, &address, sender].concat())
}
