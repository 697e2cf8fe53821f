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
/// The EtherType of an 802.1Q tag, which makes the Ethernet header longer.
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
    /// Whether the back end's send buffer is full.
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

    /// Watches for writability only while the back end is full, or each read by the peer would wake us.
    fn interest(&self) -> Events {
        let mut set = EventSet::IN | EventSet::READ_HANG_UP | EventSet::EDGE_TRIGGERED;
        set.set(EventSet::OUT, self.awaiting_room);
        Events::new(&self.backend.fd(), set)
    }

    fn set_awaiting_room(&mut self, awaiting: bool, ops: &mut EventOps<'_>) -> Result<(), Fault> {
        if self.awaiting_room == awaiting {
            return Ok(());
        }
        self.awaiting_room = awaiting;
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
                self.set_awaiting_room(false, ops)?;
                return Ok(Turn::Idle);
            };
            if packet.len() < HEADER_LEN {
                return Err(Fault::Driver("a frame lacks its virtio header"));
            }
            // Only a full back end makes the frame wait. Any other failure drops the frame.
            if (MIN_PACKET_LEN..=MAX_PACKET_LEN).contains(&packet.len())
                && self.backend.send(&packet).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
            {
                queue.put_back(1);
                self.set_awaiting_room(true, ops)?;
                return Ok(Turn::Idle);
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

    /// Reads into `incoming`. Returns the packet's length, or `None` if there is nothing to deliver.
    fn read_packet(&mut self) -> Option<usize> {
        if self.incoming.is_empty() {
            // The spare byte distinguishes a truncated frame from a frame of the largest size.
            self.incoming = vec![0; MAX_PACKET_LEN + 1];
        }
        match self.backend.receive(&mut self.incoming) {
            Ok(len @ MIN_PACKET_LEN..=MAX_PACKET_LEN) => {
                return is_negotiated(&self.incoming[..len], self.features, self.mtu).then_some(len);
            }
            // Only the hang-up distinguishes the end of a socket from an empty message.
            Ok(..=HEADER_LEN) if self.hung_up => self.readable = false,
            // A peer's close is reported once, ahead of the frames that are still queued.
            Ok(_) | Err(Errno::CONNRESET | Errno::CONNREFUSED) => {}
            Err(_) => self.readable = false,
        }
        None
    }

    /// Returns false if the packet must wait for the driver to add buffers.
    fn deliver(&mut self, len: usize, queue: &mut Virtqueue, ram: &GuestRam) -> Result<bool, Fault> {
        let max_chains = if self.features & feature(VIRTIO_NET_F_MRG_RXBUF) != 0 { queue.size() } else { 1 };
        let mut chains = Vec::with_capacity(len.div_ceil(1500));
        let mut room = 0;
        let mut count = 0_u16;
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
            if room < len && chains.len() >= max_chains {
                // The frame can never fit, so it is dropped and does not hold up later frames.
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

/// Whether the negotiated features allow this packet. A TAP may still hold packets for an earlier driver.
fn is_negotiated(packet: &[u8], features: u64, mtu: Option<u16>) -> bool {
    let has = |bit| features & feature(bit) != 0;
    let tag = if packet[..MIN_PACKET_LEN].ends_with(&VLAN_TAG) { VLAN_TAG_LEN } else { 0 };
    let size_is_allowed = match packet[GSO_TYPE_AT].into() {
        VIRTIO_NET_HDR_GSO_NONE => match mtu {
            Some(mtu) if has(VIRTIO_NET_F_MTU) => packet.len() <= MIN_PACKET_LEN + tag + usize::from(mtu),
            _ => true,
        },
        VIRTIO_NET_HDR_GSO_TCPV4 => has(VIRTIO_NET_F_GUEST_TSO4),
        VIRTIO_NET_HDR_GSO_TCPV6 => has(VIRTIO_NET_F_GUEST_TSO6),
        _ => false,
    };
    let needs_checksum = u32::from(packet[FLAGS_AT]) & VIRTIO_NET_HDR_F_NEEDS_CSUM != 0;
    size_is_allowed && (!needs_checksum || has(VIRTIO_NET_F_GUEST_CSUM))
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

    fn on_event(&mut self, events: Events, _: &mut EventOps<'_>) {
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
        let received = self.receive(&mut queues[RECEIVE_QUEUE], ram)?;
        Ok(sent.max(received))
    }

    fn stop(&mut self, _: &mut EventOps<'_>) {
        self.incoming_len = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offloaded_packet_needs_its_feature_and_is_not_bound_by_the_mtu() {
        let packet = |flags, gso_type| [&[flags, gso_type][..], &[0; 9000]].concat();
        let checksums = feature(VIRTIO_NET_F_MTU) | feature(VIRTIO_NET_F_GUEST_CSUM);
        let segments = checksums | feature(VIRTIO_NET_F_GUEST_TSO4);
        assert!(is_negotiated(&packet(1, 0), checksums, None));
        assert!(!is_negotiated(&packet(1, 0), 0, None));
        assert!(is_negotiated(&packet(1, 1), segments, Some(1500)));
        assert!(!is_negotiated(&packet(1, 1), checksums, None));
        assert!(!is_negotiated(&packet(1, 4), segments, None));
    }
}
