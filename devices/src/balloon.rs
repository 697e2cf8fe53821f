//! The memory balloon (virtio 1.2, section 5.5), for free page reporting only.

use std::io;

use event_manager::EventOps;
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
use vm_memory::GuestMemoryBackend;

use crate::GuestRam;
use crate::device::{Device, Fault, Identity, Model, Turn, feature};
use crate::virtqueue::Virtqueue;

const VIRTIO_BALLOON_F_PAGE_REPORTING: u32 = 5;
const PAGE_SIZE: u64 = 4096;
/// Linux gives no number to the queues of features that are not offered, so this queue follows deflate.
const REPORTING_QUEUE: usize = 2;
const REQUESTS_PER_TURN: usize = 4;

/// Returns the guest's free pages to the host.
pub trait Reclaim: Send {
    /// The guest no longer needs the content of this range, which is page-aligned and within one region
    /// of RAM. It may use the pages again as soon as this returns. An error leaves the device running.
    fn reclaim(&mut self, guest_address: u64, len: u64) -> io::Result<()>;
}

/// Passes the guest's reports of free pages to a [`Reclaim`]. It never asks the guest for memory.
pub struct Balloon {
    reclaim: Box<dyn Reclaim>,
}

impl Balloon {
    /// A balloon whose target size is always zero.
    pub fn new(reclaim: Box<dyn Reclaim>) -> Self {
        Self { reclaim }
    }

    fn serve_reports(&mut self, reports: &mut Virtqueue, ram: &GuestRam) -> Result<Turn, Fault> {
        for _ in 0..REQUESTS_PER_TURN {
            // Nothing is reclaimed until the whole chain has been validated.
            let mut page_ranges = Vec::new();
            let head = reports.walk(ram, |descriptor| {
                if !descriptor.is_write_only() {
                    return Err(Fault::Driver("a free page report is read-only"));
                }
                let mut start = descriptor.addr().0;
                for slice in ram.get_slices(descriptor.addr(), descriptor.len() as usize) {
                    let end = start.saturating_add(slice?.len() as u64);
                    page_ranges.push(start.div_ceil(PAGE_SIZE)..end / PAGE_SIZE);
                    start = end;
                }
                Ok(())
            })?;
            let Some(head) = head else { return Ok(Turn::Idle) };
            for pages in page_ranges.into_iter().filter(|pages| !pages.is_empty()) {
                // A report is only a hint, so a failure to reclaim is harmless.
                let _ = self.reclaim.reclaim(pages.start * PAGE_SIZE, (pages.end - pages.start) * PAGE_SIZE);
            }
            reports.complete(ram, head, 0)?;
        }
        Ok(Turn::Unfinished)
    }
}

/// Completes the requests of the inflate or deflate queue without acting on them.
fn acknowledge(queue: &mut Virtqueue, ram: &GuestRam) -> Result<Turn, Fault> {
    for _ in 0..REQUESTS_PER_TURN {
        let Some((head, _)) = queue.pop_readable(ram)? else { return Ok(Turn::Idle) };
        queue.complete(ram, head, 0)?;
    }
    Ok(Turn::Unfinished)
}

impl From<Balloon> for Device {
    fn from(balloon: Balloon) -> Self {
        Self(Box::new(balloon))
    }
}

impl Model for Balloon {
    fn identity(&self) -> Identity {
        let features = feature(VIRTIO_BALLOON_F_PAGE_REPORTING);
        // Absent configuration reads as zero, which is the target size.
        Identity { device_type: VIRTIO_ID_BALLOON, features, queues: REPORTING_QUEUE + 1, config: Vec::new() }
    }

    fn serve(
        &mut self,
        queues: &mut [Virtqueue],
        ram: &GuestRam,
        _: &mut EventOps<'_>,
    ) -> Result<Turn, Fault> {
        let mut turn = self.serve_reports(&mut queues[REPORTING_QUEUE], ram)?;
        for queue in &mut queues[..REPORTING_QUEUE] {
            turn = turn.max(acknowledge(queue, ram)?);
        }
        Ok(turn)
    }
}
