use std::os::fd::OwnedFd;

use devices::{Net, NetBackend};
use rustix::net::{RecvFlags, SendFlags, SocketType, recv, send};
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;

use crate::driver::*;

const RX: usize = 0;
const TX: usize = 1;
const KINDS: [SocketType; 2] = [SocketType::SEQPACKET, SocketType::DGRAM];

fn connected(kind: SocketType) -> (Driver, OwnedFd) {
    let (ours, peer) = socket_pair(kind);
    let net = Net::new(NetBackend::frames(ours).unwrap(), MAC, Some(u16::MAX));
    (Driver::started(net), peer)
}

fn waiting_frames(peer: &OwnedFd) -> Vec<Vec<u8>> {
    let mut frame = vec![0; 70_000];
    let mut frames = Vec::new();
    while let Ok((len, _)) = recv(peer, &mut frame[..], RecvFlags::DONTWAIT) {
        frames.push(frame[..len].to_vec());
    }
    frames
}

fn inject(peer: &OwnedFd, frame: &[u8]) {
    send(peer, frame, SendFlags::DONTWAIT).unwrap();
}

/// `frame` behind a virtio header whose `num_buffers` is `buffers`.
fn packet(buffers: u8, frame: &[u8]) -> Vec<u8> {
    [&[0; 10][..], &[buffers, 0], frame].concat()
}

#[test]
fn frames_cross_the_socket_without_a_virtio_header() {
    for kind in KINDS {
        let (mut driver, peer) = connected(kind);
        assert_eq!(driver.config(0), MAC);
        assert_eq!(u16::from_le_bytes(driver.config(10)), u16::MAX);
        driver.call(TX, &[&[0; 12], &pattern(60)], &[]);
        assert_eq!(waiting_frames(&peer), [pattern(60)]);
        inject(&peer, &pattern(100));
        assert_eq!(driver.call(RX, &[], &[112]), packet(1, &pattern(100)));
    }
}

#[test]
fn the_largest_frame_waits_for_enough_buffers_and_is_merged() {
    let (mut driver, peer) = connected(SocketType::SEQPACKET);
    inject(&peer, &pattern(65_549));
    for _ in 0..17 {
        assert!(driver.completed(RX).is_empty());
        driver.submit(RX, &[], &[4096]);
        driver.settle();
    }
    assert_eq!(driver.completed(RX).concat(), packet(17, &pattern(65_549)));
}

#[test]
fn frames_that_can_never_be_delivered_do_not_hold_up_the_rest() {
    let (mut driver, peer) = connected(SocketType::SEQPACKET);
    driver.start_with(driver.offered() & !(1 << VIRTIO_NET_F_MRG_RXBUF));
    for len in [0, 5, 2000, 65_550, 60] {
        inject(&peer, &pattern(len));
    }
    assert_eq!(driver.call(RX, &[], &[72]), packet(1, &pattern(60)));
}

#[test]
fn a_frame_over_the_agreed_mtu_is_dropped_and_a_vlan_tag_does_not_count() {
    let (ours, peer) = socket_pair(SocketType::SEQPACKET);
    let mut driver = Driver::started(Net::new(NetBackend::frames(ours).unwrap(), MAC, Some(1500)));
    let tagged = [&[0; 12][..], &[0x81], &[0; 1505]].concat();
    for frame in [&pattern(1515), &pattern(1514), &tagged] {
        inject(&peer, frame);
    }
    for _ in 0..3 {
        driver.submit(RX, &[], &[2048]);
    }
    driver.settle();
    assert_eq!(driver.completed(RX), [packet(1, &pattern(1514)), packet(1, &tagged)]);
}

#[test]
fn a_slow_peer_holds_the_guest_back_and_loses_nothing() {
    for kind in KINDS {
        let (mut driver, peer) = connected(kind);
        let frames: Vec<_> = (0..60).map(|index| vec![index; 60_000]).collect();
        for frame in &frames {
            driver.submit(TX, &[&[0; 12], frame], &[]);
        }
        driver.assert_sleeps();
        assert!(driver.completed(TX).len() < 60);
        let mut received = Vec::new();
        for _ in 0..60 {
            received.extend(waiting_frames(&peer));
            driver.round();
        }
        assert!(received == frames);
    }
}

#[test]
fn a_slow_guest_holds_the_peer_back_and_loses_nothing() {
    let (mut driver, peer) = connected(SocketType::SEQPACKET);
    let mut sent = 0;
    while send(&peer, &[sent; 30_000], SendFlags::DONTWAIT).is_ok() {
        sent += 1;
        driver.round();
    }
    driver.assert_sleeps();
    for index in 0..sent {
        assert!(driver.call(RX, &[], &[30_012]) == packet(1, &[index; 30_000]));
    }
}

#[test]
fn once_the_peer_has_closed_frames_are_dropped_and_the_device_sleeps() {
    for kind in KINDS {
        let (mut driver, peer) = connected(kind);
        for _ in 0..60 {
            driver.submit(TX, &[&[0; 60_000]], &[]);
        }
        for _ in 0..4 {
            driver.submit(RX, &[], &[2048]);
        }
        driver.settle();
        drop(peer);
        driver.assert_sleeps();
        assert_eq!(driver.completed(TX).len(), 60);
        assert_eq!(driver.completed(RX).len(), 0);
        assert_eq!(driver.mmio.fault(), None);
    }
}

#[test]
fn a_stream_socket_is_refused() {
    let (socket, _peer) = socket_pair(SocketType::STREAM);
    let error = NetBackend::frames(socket).unwrap_err();
    assert!(error.to_string().contains("SOCK_SEQPACKET"));
}
