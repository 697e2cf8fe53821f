//! The task that reads a guest's frames and dispatches them.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use smoltcp::wire::{IpProtocol, Ipv4Packet, TcpPacket, UdpPacket};
use tokio::time::sleep_until;

use super::packet::{self, Key};
use super::stack::Arrival;
use super::wire::{ARP, ETHERNET_HEADER, IPV4};
use super::{Connections, GUEST_ADDRESS, Stack, Stream, dns};
use crate::link::Sandbox;
use crate::policy::{Query, Use};
use crate::rate::Rate;
use crate::{AuditKind, flow, lock};

const FRAMES_PER_TURN: usize = 32;
const MIN_IP_HEADER: u8 = 20;
const ICMP_ECHO_REQUEST: u8 = 8;

/// Runs until the guest's end closes.
pub async fn drive(stack: Arc<Mutex<Stack>>, sandbox: Arc<Sandbox>) {
    let Some(socket) = lock(&stack).wire.socket.clone() else { return };
    let work = lock(&stack).work.clone();
    let mut frame_rate =
        Rate::new(sandbox.gateway.settings().limits.frames_per_second, Duration::from_secs(1));
    let mut frame = Vec::new();
    let mut pause = Duration::ZERO;
    'link: loop {
        if !pause.is_zero() {
            // The gateway's threads are outside the guest's cgroup, so this is what bounds a flood's cost.
            tokio::time::sleep(std::mem::take(&mut pause)).await;
        }
        let timer;
        let blocked;
        let backlog_full;
        {
            let mut stack = lock(&stack);
            timer = stack.transmit();
            if stack.is_idle() {
                frame = Vec::new();
            }
            blocked = stack.wire.is_blocked();
            backlog_full = stack.wire.is_backlog_full();
        }
        tokio::select! {
            ready = socket.readable(), if !backlog_full => {
                let Ok(mut ready) = ready else { break };
                for _ in 0..FRAMES_PER_TURN {
                    frame.clear();
                    frame.reserve_exact(ETHERNET_HEADER + usize::from(u16::MAX));
                    match recv(socket.as_fd(), rustix::buffer::spare_capacity(&mut frame), RecvFlags::DONTWAIT) {
                        Ok((0, _)) | Err(Errno::AGAIN) if ready.ready().is_read_closed() => break 'link,
                        Ok(_) | Err(Errno::INTR) => {
                            dispatch(&stack, &sandbox, &frame);
                            pause = frame_rate.take(1, Instant::now());
                        }
                        Err(Errno::AGAIN) => {
                            ready.clear_ready();
                            break;
                        }
                        Err(_) => break 'link,
                    }
                }
            }
            ready = socket.writable(), if blocked => {
                let Ok(mut ready) = ready else { break };
                let mut stack = lock(&stack);
                stack.wire.flush();
                if stack.wire.is_blocked() {
                    ready.clear_ready();
                }
            }
            () = work.notified() => {}
            () = wait_for(timer) => {}
        }
        // A guest that never stops sending must not keep the thread.
        tokio::task::coop::consume_budget().await;
    }
    lock(&stack).close();
}

async fn wait_for(timer: Option<Instant>) {
    match timer {
        Some(deadline) => sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}

/// Handles one frame. What is malformed, or neither ARP nor IPv4, is dropped silently.
fn dispatch(stack: &Arc<Mutex<Stack>>, sandbox: &Arc<Sandbox>, frame: &[u8]) {
    let Some((header, payload)) = frame.split_at_checked(ETHERNET_HEADER) else { return };
    let source_mac = &header[6..12];
    let ether_type = &header[12..];
    {
        let wire = &mut lock(stack).wire;
        wire.guest_mac.copy_from_slice(source_mac);
        wire.traffic.from_guest += frame.len() as u64;
    }
    if ether_type == IPV4 {
        dispatch_ip(stack, sandbox, payload);
    } else if ether_type == ARP
        && let Some(reply) = packet::arp_reply(payload)
    {
        lock(stack).wire.send(ARP, reply.len(), |payload| payload.copy_from_slice(&reply));
    }
}

fn dispatch_ip(stack: &Arc<Mutex<Stack>>, sandbox: &Arc<Sandbox>, bytes: &[u8]) {
    let Ok(ip) = Ipv4Packet::new_checked(bytes) else { return };
    let destination = ip.dst_addr();
    if ip.version() != 4 || ip.header_len() < MIN_IP_HEADER {
        return;
    }
    if destination.is_multicast() || destination.is_broadcast() || destination.is_unspecified() {
        return;
    }
    let audit_denial = |port, reason: &str| {
        let query = query_for(sandbox, destination, port);
        sandbox.audit_with(&query, false, reason, |record| record.kind = AuditKind::Packet);
    };
    let prohibit = |port| {
        lock(stack).wire.send_ip(&packet::prohibited(bytes));
        audit_denial(port, "denied: only TCP and DNS are carried");
    };
    if ip.src_addr() != GUEST_ADDRESS {
        audit_denial(0, "denied: the source address is not the guest's");
        return;
    }
    if ip.more_frags() || ip.frag_offset() != 0 {
        audit_denial(0, "denied: fragments are not put together");
        return;
    }
    match ip.next_header() {
        IpProtocol::Tcp => dispatch_tcp(stack, sandbox, &ip, bytes),
        IpProtocol::Udp => {
            let Ok(udp) = UdpPacket::new_checked(ip.payload()) else { return };
            if udp.dst_port() != dns::PORT {
                prohibit(udp.dst_port());
                return;
            }
            // Whichever server the guest asks, the gateway answers.
            if let Some(answer) = dns::answer(sandbox, udp.payload()) {
                let key =
                    Key { guest_port: udp.src_port(), remote: SocketAddrV4::new(destination, dns::PORT) };
                let reply = packet::datagram(key, &answer);
                lock(stack).wire.send_ip(&reply);
            }
        }
        // An ICMP error must never be answered with another.
        IpProtocol::Icmp if ip.payload().first() != Some(&ICMP_ECHO_REQUEST) => {}
        _ => prohibit(0),
    }
}

/// `bytes` is the whole of the packet `ip`.
fn dispatch_tcp(stack: &Arc<Mutex<Stack>>, sandbox: &Arc<Sandbox>, ip: &Ipv4Packet<&[u8]>, bytes: &[u8]) {
    let Ok(tcp) = TcpPacket::new_checked(ip.payload()) else { return };
    if tcp.src_port() == 0 || tcp.dst_port() == 0 {
        return;
    }
    let key = Key { guest_port: tcp.src_port(), remote: SocketAddrV4::new(ip.dst_addr(), tcp.dst_port()) };
    let query = || query_for(sandbox, ip.dst_addr(), tcp.dst_port());
    let arrival = lock(stack).receive(key, bytes, &tcp);
    match arrival {
        Arrival::Handled => {}
        Arrival::New { id, gone } => {
            let opened = Connections::one(lock(stack).wire.guest_mac, key);
            // At worst, a guest that waits on this connection would not hear of the gateway's end.
            let _ = sandbox.journal_connection(opened);
            flow::spawn(sandbox.clone(), query(), Stream::new(stack.clone(), key, id), gone)
        }
        Arrival::OverLimit(limit) => {
            sandbox.audit(&query(), false, format_args!("denied: the limit of {limit} is reached"));
        }
    }
}

/// An address that the gateway's DNS gave out stands for its name. Any other is a bare address.
fn query_for(sandbox: &Sandbox, destination: Ipv4Addr, port: u16) -> Query {
    let name = lock(&sandbox.names).name(destination).map(str::to_owned);
    let address = if name.is_some() { None } else { Some(destination.into()) };
    Query { name, claimed: None, address, port, usage: Use::SomeRequests }
}
