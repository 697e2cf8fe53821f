//! The task that reads a guest's frames and sorts them.

use std::net::SocketAddrV4;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use smoltcp::wire::{IpProtocol, Ipv4Packet, TcpPacket, UdpPacket};
use tokio::time::sleep_until;

use super::packet::{self, Key};
use super::stack::Arrival;
use super::wire::{ARP, HEADER, IPV4};
use super::{GUEST_ADDRESS, Stack, Stream, dns};
use crate::link::Sandbox;
use crate::policy::{Query, Use};
use crate::rate::Rate;
use crate::{AuditKind, flow, lock};

const FRAMES_A_TURN: usize = 32;

/// Runs until the guest's end closes.
pub async fn drive(stack: Arc<Mutex<Stack>>, sandbox: Arc<Sandbox>) {
    let Some(socket) = lock(&stack).wire.socket.clone() else { return };
    let work = lock(&stack).work.clone();
    let mut frames = Rate::new(sandbox.gateway.settings().limits.frames_per_second, Duration::from_secs(1));
    let (mut frame, mut rest) = (Vec::new(), Duration::ZERO);
    'link: loop {
        if !rest.is_zero() {
            // The gateway's threads are outside the guest's cgroup, so this is what bounds a flood's cost.
            tokio::time::sleep(std::mem::take(&mut rest)).await;
        }
        let (timer, blocked, swamped) = {
            let mut stack = lock(&stack);
            let timer = stack.transmit();
            if stack.is_idle() {
                frame = Vec::new();
            }
            (timer, stack.wire.is_blocked(), stack.wire.is_swamped())
        };
        tokio::select! {
            ready = socket.readable(), if !swamped => {
                let Ok(mut ready) = ready else { break };
                for _ in 0..FRAMES_A_TURN {
                    frame.clear();
                    frame.reserve_exact(HEADER + usize::from(u16::MAX));
                    match recv(socket.as_fd(), rustix::buffer::spare_capacity(&mut frame), RecvFlags::DONTWAIT) {
                        Ok((0, _)) | Err(Errno::AGAIN) if ready.ready().is_read_closed() => break 'link,
                        Ok(_) | Err(Errno::INTR) => {
                            sort(&stack, &sandbox, &frame);
                            rest = frames.take(1, Instant::now());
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
            () = async { if let Some(timer) = timer { sleep_until(timer.into()).await } }, if timer.is_some() => {}
        }
        // A guest that never stops sending must not keep the thread.
        tokio::task::coop::consume_budget().await;
    }
    lock(&stack).close();
}

/// `None` for a frame that is dropped without a word.
fn sort(stack: &Arc<Mutex<Stack>>, sandbox: &Arc<Sandbox>, frame: &[u8]) -> Option<()> {
    let (header, payload) = frame.split_at_checked(HEADER)?;
    lock(stack).wire.guest_mac.copy_from_slice(&header[6..12]);
    if header[12..] == ARP {
        let reply = packet::arp_reply(payload)?;
        lock(stack).wire.send(ARP, reply.len(), |payload| payload.copy_from_slice(&reply));
        return Some(());
    }
    let ip = Ipv4Packet::new_checked(payload).ok().filter(|ip| header[12..] == IPV4 && ip.version() == 4)?;
    let to = ip.dst_addr();
    if ip.header_len() < 20 || to.is_multicast() || to.is_broadcast() || to.is_unspecified() {
        return None;
    }
    let query = |port| {
        let name = lock(&sandbox.names).name(to).map(str::to_owned);
        let address = name.is_none().then_some(to.into());
        Query { name, claimed: None, address, port, usage: Use::SomeRequests }
    };
    let refuse = |port, reason: &str| {
        sandbox.audit_with(&query(port), false, reason, |record| record.kind = AuditKind::Packet);
        Some(())
    };
    if ip.src_addr() != GUEST_ADDRESS {
        return refuse(0, "denied: the source address is not the guest's");
    }
    if ip.more_frags() || ip.frag_offset() != 0 {
        return refuse(0, "denied: fragments are not put together");
    }
    let port = match ip.next_header() {
        IpProtocol::Tcp => {
            let tcp = TcpPacket::new_checked(ip.payload())
                .ok()
                .filter(|tcp| tcp.src_port() != 0 && tcp.dst_port() != 0)?;
            let key = Key { guest_port: tcp.src_port(), remote: SocketAddrV4::new(to, tcp.dst_port()) };
            let arrival = lock(stack).receive(key, payload, &tcp);
            match arrival {
                Arrival::Handled => {}
                Arrival::New(id, gone) => {
                    flow::spawn(
                        sandbox.clone(),
                        query(tcp.dst_port()),
                        Stream::new(stack.clone(), key, id),
                        gone,
                    );
                }
                Arrival::OverLimit(limit) => {
                    sandbox.audit(
                        &query(tcp.dst_port()),
                        false,
                        format_args!("denied: the limit of {limit} is reached"),
                    );
                }
            }
            return Some(());
        }
        IpProtocol::Udp => {
            let udp = UdpPacket::new_checked(ip.payload()).ok()?;
            // Whichever server the guest asks, it is answered here.
            if udp.dst_port() == 53 {
                let key = Key { guest_port: udp.src_port(), remote: SocketAddrV4::new(to, 53) };
                let reply = packet::datagram(key, &dns::answer(sandbox, udp.payload())?);
                lock(stack).wire.send_ip(&reply);
                return Some(());
            }
            udp.dst_port()
        }
        // Only an echo request deserves an error; an error never does.
        IpProtocol::Icmp if ip.payload().first() != Some(&8) => return None,
        _ => 0,
    };
    lock(stack).wire.send_ip(&packet::prohibited(payload));
    refuse(port, "denied: only TCP and DNS are carried")
}
