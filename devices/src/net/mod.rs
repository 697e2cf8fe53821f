//! The network device (virtio 1.2, section 5.1).

mod backend;

use std::io::ErrorKind;
use std::os::fd::AsRawFd;

use event_manager::{EventOps, EventSet, Events};
use rustix::io::Errno;
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_TSO4, VIRTIO_NET_F_GUEST_TSO6, VIRTIO_NET_F_MAC,
    VIRTIO_NET_F_MRG_RXBUF, VIRTIO_NET_F_MTU, VIRTIO_NET_HDR_F_NEEDS_CSUM, VIRTIO_NET_HDR_GSO_NONE,
    VIRTIO_NET_HDR_GSO_TCPV4, VIRTIO_NET_HDR_GSO_TCPV6,
};

pub use self::backend::NetBackend;
use crate::GuestRam;
use crate::device::{Device, Fault, Identity, Model, Turn, epoll_error, feature};
use crate::virtqueue::Virtqueue;

const RECEIVE_QUEUE: usize = 0;
const TRANSMIT_QUEUE: usize = 1;

/// The virtio header before each frame, and some of its fields.
const HEADER_LEN: usize = 12;
const FLAGS_AT: usize = 0;
const GSO_TYPE_AT: usize = 1;
const NUM_BUFFERS_AT: usize = 10;
const CONFIG_MTU_AT: usize = 10;

const ETHERNET_HEADER_LEN: usize = 14;
/// Stands in place of the type that ends the Ethernet header, and lengthens it.
const VLAN_TAG: [u8; 2] = [0x81, 0];
const VLAN_TAG_LEN: usize = 4;
const MIN_PACKET_LEN: usize = HEADER_LEN + ETHERNET_HEADER_LEN;
const MAX_PACKET_LEN: usize = MIN_PACKET_LEN + 65535;
const FRAMES_PER_TURN: usize = 64;

/// An Ethernet interface with one pair of queues. Neither direction drops a frame for lack of room.
pub struct Net {
    backend: NetBackend,
    mac: [u8; 6],
    mtu: Option<u16>,
    features: u64,
    /// A frame's size is known only once it is read, so it waits here until the guest has room for it.
    incoming: Vec<u8>,
    incoming_len: Option<usize>,
    readable: bool,
    hung_up: bool,
    awaiting_room: bool,
}

impl Net {
    /// An interface with the address `mac`. Without `mtu` the guest chooses, usually 1500.
    pub fn new(backend: NetBackend, mac: [u8; 6], mtu: Option<u16>) -> Self {
        Self {
            backend,
            mac,
            mtu,
            features: 0,
            incoming: Vec::new(),
            incoming_len: None,
            readable: false,
            hung_up: false,
            awaiting_room: false,
        }
    }

    /// Room is watched for only while it is lacking, or each frame that the peer read would wake us.
    fn interest(&self) -> Events {
        let mut set = EventSet::IN | EventSet::READ_HANG_UP | EventSet::EDGE_TRIGGERED;
        set.set(EventSet::OUT, self.awaiting_room);
        Events::new(&self.backend.fd(), set)
    }

    fn await_room(&mut self, lacking: bool, ops: &mut EventOps<'_>) -> Result<(), Fault> {
        if std::mem::replace(&mut self.awaiting_room, lacking) == lacking {
            return Ok(());
        }
        ops.modify(self.interest()).map_err(|error| Fault::Host("watch the network", epoll_error(error)))
    }

    fn transmit(
        &mut self,
        queue: &mut Virtqueue,
        ram: &GuestRam,
        ops: &mut EventOps<'_>,
    ) -> Result<Turn, Fault> {
        for _ in 0..FRAMES_PER_TURN {
            let Some((head, packet)) = queue.pop_readable(ram)? else {
                return self.await_room(false, ops).map(|()| Turn::Idle);
            };
            if packet.len() < HEADER_LEN {
                return Err(Fault::Driver("a frame lacks its virtio header"));
            }
            // Any other failure loses this frame, as a wire would.
            if (MIN_PACKET_LEN..=MAX_PACKET_LEN).contains(&packet.len())
                && self.backend.send(&packet).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
            {
                queue.put_back(1);
                return self.await_room(true, ops).map(|()| Turn::Idle);
            }
            queue.complete(ram, head, 0)?;
        }
        Ok(Turn::Unfinished)
    }

    fn receive(&mut self, queue: &mut Virtqueue, ram: &GuestRam) -> Result<Turn, Fault> {
        for _ in 0..FRAMES_PER_TURN {
            if self.incoming_len.is_none() {
                if !self.readable {
                    return Ok(Turn::Idle);
                }
                self.incoming_len = self.read_packet();
            }
            if let Some(len) = self.incoming_len {
                if !self.deliver(len, queue, ram)? {
                    return Ok(Turn::Idle);
                }
                self.incoming_len = None;
            }
        }
        Ok(Turn::Unfinished)
    }

    fn read_packet(&mut self) -> Option<usize> {
        if self.incoming.is_empty() {
            // The spare byte tells a frame that was cut short from one of the largest size.
            self.incoming = vec![0; MAX_PACKET_LEN + 1];
        }
        match self.backend.receive(&mut self.incoming) {
            Ok(len @ MIN_PACKET_LEN..=MAX_PACKET_LEN) => {
                return is_agreed(&self.incoming[..len], self.features, self.mtu).then_some(len);
            }
            // Only the hang-up tells the end of a socket from an empty message.
            Ok(..=HEADER_LEN) if self.hung_up => self.readable = false,
            // A peer's departure is reported once, ahead of the frames that it left behind.
            Ok(_) | Err(Errno::CONNRESET | Errno::CONNREFUSED) => {}
            Err(_) => self.readable = false,
        }
        None
    }

    /// Returns false if the packet must wait for the driver to add buffers.
    fn deliver(&mut self, len: usize, queue: &mut Virtqueue, ram: &GuestRam) -> Result<bool, Fault> {
        let most = if self.features & feature(VIRTIO_NET_F_MRG_RXBUF) != 0 { queue.size() } else { 1 };
        let mut chains = Vec::with_capacity(len.div_ceil(1500));
        let (mut room, mut count) = (0, 0_u16);
        while room < len {
            let Some((head, buffers)) = queue.pop_writable(ram)? else {
                queue.put_back(chains.len());
                return Ok(false);
            };
            if buffers.len() < HEADER_LEN {
                return Err(Fault::Driver("a receive buffer is smaller than a virtio header"));
            }
            room += buffers.len();
            count += 1;
            chains.push((head, buffers));
            if room < len && chains.len() >= most {
                // No wait could make it fit, and it must not hold up the frames behind it.
                queue.put_back(chains.len());
                return Ok(true);
            }
        }
        if self.features & feature(VIRTIO_NET_F_GUEST_CSUM) == 0 {
            self.incoming[FLAGS_AT] = 0;
        }
        self.incoming[NUM_BUFFERS_AT..HEADER_LEN].copy_from_slice(&count.to_le_bytes());
        let mut rest = &self.incoming[..len];
        for (head, buffers) in chains {
            let written = buffers.write(0, rest);
            rest = &rest[written..];
            queue.complete(ram, head, written)?;
        }
        Ok(true)
    }
}

/// Whether the driver has agreed to such a packet. A TAP may still hold some that were made for an earlier one.
fn is_agreed(packet: &[u8], features: u64, mtu: Option<u16>) -> bool {
    let has = |bit| features & feature(bit) != 0;
    let tag = if packet[..MIN_PACKET_LEN].ends_with(&VLAN_TAG) { VLAN_TAG_LEN } else { 0 };
    let size_is_agreed = match packet[GSO_TYPE_AT].into() {
        VIRTIO_NET_HDR_GSO_NONE => (mtu.filter(|_| has(VIRTIO_NET_F_MTU)))
            .is_none_or(|mtu| packet.len() <= MIN_PACKET_LEN + tag + usize::from(mtu)),
        VIRTIO_NET_HDR_GSO_TCPV4 => has(VIRTIO_NET_F_GUEST_TSO4),
        VIRTIO_NET_HDR_GSO_TCPV6 => has(VIRTIO_NET_F_GUEST_TSO6),
        _ => false,
    };
    let needs_checksum = u32::from(packet[FLAGS_AT]) & VIRTIO_NET_HDR_F_NEEDS_CSUM != 0;
    size_is_agreed && (!needs_checksum || has(VIRTIO_NET_F_GUEST_CSUM))
}

impl From<Net> for Device {
    fn from(net: Net) -> Self {
        Self(Box::new(net))
    }
}

impl Model for Net {
    fn identity(&self) -> Identity {
        let mut features =
            self.backend.features() | feature(VIRTIO_NET_F_MAC) | feature(VIRTIO_NET_F_MRG_RXBUF);
        let mut config = self.mac.to_vec();
        if let Some(mtu) = self.mtu {
            features |= feature(VIRTIO_NET_F_MTU);
            config.resize(CONFIG_MTU_AT, 0);
            config.extend(mtu.to_le_bytes());
        }
        Identity { device_type: VIRTIO_ID_NET, features, queues: 2, config }
    }

    fn source(&self) -> Option<Events> {
        Some(self.interest())
    }

    fn notice(&mut self, events: Events, _: &mut EventOps<'_>) {
        if events.fd() == self.backend.fd().as_raw_fd() {
            self.readable |= events.event_set() != EventSet::OUT;
            self.hung_up |= events.event_set().intersects(EventSet::HANG_UP | EventSet::READ_HANG_UP);
        }
    }

    fn start(&mut self, features: u64) -> Result<(), Fault> {
        self.features = features;
        self.backend.set_offloads(features).map_err(|error| Fault::Host("set the TAP's offloads", error))
    }

    fn serve(
        &mut self,
        queues: &mut [Virtqueue],
        ram: &GuestRam,
        ops: &mut EventOps<'_>,
    ) -> Result<Turn, Fault> {
        let sent = self.transmit(&mut queues[TRANSMIT_QUEUE], ram, ops)?;
        Ok(sent.max(self.receive(&mut queues[RECEIVE_QUEUE], ram)?))
    }

    fn stop(&mut self, _: &mut EventOps<'_>) {
        self.incoming_len = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unfinished_work_needs_its_feature_and_is_not_bound_by_the_mtu() {
        let packet = |flags, gso_type| [&[flags, gso_type][..], &[0; 9000]].concat();
        let checksums = feature(VIRTIO_NET_F_MTU) | feature(VIRTIO_NET_F_GUEST_CSUM);
        let segments = checksums | feature(VIRTIO_NET_F_GUEST_TSO4);
        assert!(is_agreed(&packet(1, 0), checksums, None) && !is_agreed(&packet(1, 0), 0, None));
        assert!(is_agreed(&packet(1, 1), segments, Some(1500)));
        assert!(!is_agreed(&packet(1, 1), checksums, None) && !is_agreed(&packet(1, 4), segments, None));
    }
}
