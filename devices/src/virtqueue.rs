//! A split virtqueue that reports all malformed input as an error, and publishes completions in batches.

use std::sync::atomic::{Ordering, fence};

use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

use crate::GuestRam;
use crate::buffers::Buffers;
use crate::device::Fault;
use crate::state::QueueLayout;
use crate::sys::IOV_MAX;

/// The most entries in a queue, and so the most descriptors in a chain.
pub(crate) const QUEUE_SIZE: u16 = 256;

/// Both rings open with 16 bits of flags and a 16-bit index, and close with a 16-bit event index.
const RING_INDEX: u64 = 2;
const RING_ENTRIES: u64 = 4;
const RING_OVERHEAD: usize = 6;

/// One request, checked to lie in RAM.
pub(crate) struct Chain<'a> {
    pub head: u16,
    pub readable: Buffers<'a>,
    pub writable: Buffers<'a>,
}

#[derive(Default)]
pub(crate) struct Virtqueue {
    ring: Queue,
    /// The used index that the driver can see.
    published: u16,
}

impl Virtqueue {
    /// A queue that continues from entry `position`. A queue that is not ready is always empty.
    pub fn new(layout: &QueueLayout, position: u16, event_idx: bool, ram: &GuestRam) -> Result<Self, Fault> {
        if !layout.ready {
            return Ok(Self::default());
        }
        let ring = Queue::try_from(virtio_queue::QueueState {
            max_size: QUEUE_SIZE,
            next_avail: position,
            next_used: position,
            event_idx_enabled: event_idx,
            size: u16::try_from(layout.size).map_err(|_| virtio_queue::Error::InvalidSize)?,
            ready: true,
            desc_table: layout.descriptors,
            avail_ring: layout.available,
            used_ring: layout.used,
        })?;
        // `Queue::is_valid` would log, which a vCPU thread may not do.
        let size = usize::from(ring.size());
        let in_ram = |address, len| ram.get_slice(GuestAddress(address), len).is_ok();
        if !in_ram(layout.descriptors, 16 * size)
            || !in_ram(layout.available, RING_OVERHEAD + 2 * size)
            || !in_ram(layout.used, RING_OVERHEAD + 8 * size)
        {
            return Err(Fault::Driver("a virtqueue lies outside RAM"));
        }
        Ok(Self { ring, published: position })
    }

    pub fn position(&self) -> u16 {
        self.published
    }

    pub fn size(&self) -> usize {
        self.ring.size().into()
    }

    /// Takes the next chain, passes each descriptor to `visit`, and returns the head's index. If the queue is
    /// empty, enables the driver's notifications and returns `None`.
    pub fn walk(
        &mut self,
        ram: &GuestRam,
        mut visit: impl FnMut(Descriptor) -> Result<(), Fault>,
    ) -> Result<Option<u16>, Fault> {
        if !self.ring.ready() {
            return Ok(None);
        }
        let mut chain = self.ring.iter(ram)?.next();
        if chain.is_none() && self.ring.enable_notification(ram)? {
            chain = self.ring.iter(ram)?.next();
        }
        let Some(chain) = chain else { return Ok(None) };
        let head = chain.head_index();
        // The iterator just ends at malformed input, so only a descriptor without NEXT completes a chain.
        for descriptor in chain.take(QUEUE_SIZE.into()) {
            visit(descriptor)?;
            if !descriptor.has_next() {
                return Ok(Some(head));
            }
        }
        Err(Fault::Driver("a descriptor chain loops, is too long or leaves its table"))
    }

    /// Takes the next chain, whose readable buffers must come before its writable buffers.
    pub fn pop<'a>(&mut self, ram: &'a GuestRam) -> Result<Option<Chain<'a>>, Fault> {
        let mut readable = Buffers::default();
        let mut writable = Buffers::default();
        let head = self.walk(ram, |descriptor| {
            let buffers = if descriptor.is_write_only() {
                &mut writable
            } else if writable.len() == 0 {
                &mut readable
            } else {
                return Err(Fault::Driver("a readable descriptor follows a writable one"));
            };
            let address = descriptor.addr();
            let length = descriptor.len() as usize;
            match ram.get_slice(address, length) {
                Ok(slice) if length > 0 => buffers.push(slice),
                // The slower path, for a buffer that spans two regions of RAM.
                _ => {
                    for slice in ram.get_slices(address, length) {
                        buffers.push(slice?);
                    }
                }
            }
            if buffers.slices().len() > IOV_MAX {
                return Err(Fault::Driver("a descriptor chain has too many pieces"));
            }
            Ok(())
        })?;
        Ok(head.map(|head| Chain { head, readable, writable }))
    }

    /// Takes the next chain of a queue that carries data to the device.
    pub fn pop_readable<'a>(&mut self, ram: &'a GuestRam) -> Result<Option<(u16, Buffers<'a>)>, Fault> {
        let Some(chain) = self.pop(ram)? else { return Ok(None) };
        if chain.writable.len() > 0 {
            return Err(Fault::Driver("an output buffer is writable"));
        }
        Ok(Some((chain.head, chain.readable)))
    }

    /// Takes the next chain of a queue that carries data to the driver.
    pub fn pop_writable<'a>(&mut self, ram: &'a GuestRam) -> Result<Option<(u16, Buffers<'a>)>, Fault> {
        let Some(chain) = self.pop(ram)? else { return Ok(None) };
        if chain.readable.len() > 0 {
            return Err(Fault::Driver("an input buffer is read-only"));
        }
        Ok(Some((chain.head, chain.writable)))
    }

    /// Returns the last `count` chains to the queue, for a later turn.
    pub fn put_back(&mut self, count: usize) {
        for _ in 0..count {
            self.ring.go_to_previous_position();
        }
    }

    /// Records a completion for `publish`. `Queue::add_used` would publish it at once, and the
    /// driver must never see only some of the buffers of a merged frame.
    pub fn complete(&mut self, ram: &GuestRam, head: u16, written: usize) -> Result<(), Fault> {
        let next = self.ring.next_used();
        let slot = self.ring.used_ring() + RING_ENTRIES + 8 * u64::from(next % self.ring.size());
        let element = [u32::from(head).to_le(), u32::try_from(written).unwrap_or(u32::MAX).to_le()];
        ram.write_obj(element, GuestAddress(slot))?;
        self.ring.set_next_used(next.wrapping_add(1));
        Ok(())
    }

    /// Makes all completions visible to the driver. Returns whether the driver wants an interrupt for them.
    pub fn publish(&mut self, ram: &GuestRam) -> Result<bool, Fault> {
        let old = self.published;
        let new = self.ring.next_used();
        if old == new {
            return Ok(false);
        }
        self.published = new;
        ram.store(new.to_le(), GuestAddress(self.ring.used_ring() + RING_INDEX), Ordering::Release)?;
        // The driver writes its interrupt suppression and then reads the used index. We do the reverse, so
        // with this fence at least one side sees the other's write.
        fence(Ordering::SeqCst);
        let load = |offset| {
            ram.load(GuestAddress(self.ring.avail_ring() + offset), Ordering::Relaxed).map(u16::from_le)
        };
        if self.ring.event_idx_enabled() {
            let used_event = load(RING_ENTRIES + 2 * u64::from(self.ring.size()))?;
            Ok(used_event.wrapping_sub(old) < new.wrapping_sub(old))
        } else {
            Ok(u32::from(load(0)?) & VRING_AVAIL_F_NO_INTERRUPT == 0)
        }
    }
}
