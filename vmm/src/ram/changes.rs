//! Records in which generation each page of RAM last changed. Nothing is tracked before a VM's first capture.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use devices::{GuestRam, Reclaim};
use rangemap::{RangeMap, RangeSet};
use rustix::mm::Advice;
use snapshot::{Sink, Space};
use vm_memory::{GuestAddress, GuestMemoryBackend};

use super::tracker::{self, Tracker};
use super::{huge, mappings, pagemap, slices, to_usize};
use crate::control::lock;
use crate::x86_64;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Change {
    generation: u64,
    /// A freed page reverts to the file that it was mapped from, and so the kernel shows no change.
    is_freed: bool,
}

#[derive(Default)]
struct Log {
    /// The generation that changes now belong to.
    generation: u64,
    /// The last change of each page, by RAM offset. A write is entered by the capture that finds it.
    changes: RangeMap<u64, Change>,
    /// The pages that captures have found written, and that the VM still has to itself.
    private: RangeSet<u64>,
    /// `None` on a host that cannot track writes. There, every private page counts as newly written.
    tracker: Option<Tracker>,
    /// Stands in for the tracker in [`Changes::keep_holes`].
    registrar: Option<Tracker>,
}

/// What has changed in a VM's RAM. Clones share the record.
#[derive(Clone)]
pub(crate) struct Changes {
    ram: GuestRam,
    log: Arc<Mutex<Log>>,
}

impl Changes {
    pub(crate) fn new(ram: GuestRam) -> Self {
        let log = match Tracker::new() {
            Ok(tracker) => Log { tracker: Some(tracker), ..Log::default() },
            Err(_) => Log { registrar: Tracker::for_registering_only().ok(), ..Log::default() },
        };
        Self { ram, log: Arc::new(Mutex::new(log)) }
    }

    /// The RAM that the VM shares with no other, as of its last capture.
    pub(super) fn private_pages(&self) -> RangeSet<u64> {
        lock(&self.log).private.clone()
    }

    pub(super) fn forget_private_pages(&self, range: Range<u64>) {
        lock(&self.log).private.remove(range);
    }

    /// Keeps the host's `khugepaged` from filling in the pages that the guest frees in this range of RAM offsets.
    /// It does not do that where a userfaultfd is registered.
    pub(super) fn keep_holes(&self, range: Range<u64>) {
        let log = lock(&self.log);
        let Some(tracker) = log.tracker.as_ref().or(log.registrar.as_ref()) else { return };
        for (_, slice) in slices(&self.ram, range) {
            let start = slice.ptr_guard().as_ptr() as u64;
            // A failure costs only memory.
            let _ = tracker.register(&(start..start + slice.len() as u64));
        }
    }

    pub(crate) fn begin_generation(&self, generation: u64) {
        lock(&self.log).generation = generation;
    }

    /// Gives `sink` every page that was written in generation `since` or later, and zeros for those that were freed.
    ///
    /// # Safety
    ///
    /// Neither the guest nor a device may run meanwhile.
    pub(crate) unsafe fn offer(&self, since: u64, pagemap: &File, sink: &mut dyn Sink) -> io::Result<()> {
        let mut log = lock(&self.log);
        log.enter_writes(&self.ram, pagemap)?;
        for (range, change) in log.changes.iter().filter(|(_, change)| change.generation >= since) {
            if change.is_freed {
                sink.zeros(Space::Memory, range.clone())?;
                continue;
            }
            for (offset, pages) in slices(&self.ram, range.clone()) {
                let guard = pages.ptr_guard();
                // SAFETY: the pages are mapped, and the caller ensures that nothing writes to them.
                let bytes = unsafe { std::slice::from_raw_parts(guard.as_ptr(), pages.len()) };
                sink.data(Space::Memory, offset, bytes)?;
            }
        }
        Ok(())
    }
}

impl Log {
    fn enter_writes(&mut self, ram: &GuestRam, pagemap: &File) -> io::Result<()> {
        let change = Change { generation: self.generation, is_freed: false };
        let mut mapping_offset = 0;
        for mapping in mappings(ram) {
            let to_offsets = |run: &Range<u64>| {
                mapping_offset + (run.start - mapping.start)..mapping_offset + (run.end - mapping.start)
            };
            // Not before a capture, as the kernel then maps a file's pages one at a time.
            let tracker = self.tracker.as_ref().filter(|tracker| tracker.register(&mapping).is_ok());
            let runs = match tracker {
                Some(_) => tracker::written_pages(pagemap, mapping.clone())?,
                None => pagemap::private_pages(pagemap, mapping.clone())?,
            };
            for run in runs {
                // In this order, so that a failure forgets no write.
                self.changes.insert(to_offsets(&run), change);
                self.private.insert(to_offsets(&run));
                if let Some(tracker) = tracker {
                    tracker.protect(&run)?;
                }
            }
            mapping_offset += mapping.end - mapping.start;
        }
        Ok(())
    }
}

impl Reclaim for Changes {
    fn reclaim(&mut self, guest_address: u64, len: u64) -> io::Result<()> {
        let slice =
            self.ram.get_slice(GuestAddress(guest_address), to_usize(len)).map_err(io::Error::other)?;
        let start = x86_64::ram_offset(guest_address);
        huge::split_at_edges(&self.ram, start..start + len);
        // SAFETY: the range lies in guest RAM, which stays mapped and whose content may change at any time.
        unsafe {
            rustix::mm::madvise(slice.ptr_guard_mut().as_ptr().cast(), slice.len(), Advice::LinuxDontNeed)
        }?;
        let mut log = lock(&self.log);
        let change = Change { generation: log.generation, is_freed: true };
        log.changes.insert(start..start + len, change);
        log.private.remove(start..start + len);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use snapshot::BLOCK;
    use vm_memory::Bytes;

    use super::*;

    const PAGES: u64 = 24;

    /// A copy of RAM that is kept up to date only by what captures offer.
    #[derive(Clone)]
    struct Replica(Vec<u8>);

    impl Sink for Replica {
        fn data(&mut self, _: Space, offset: u64, bytes: &[u8]) -> io::Result<()> {
            self.0[to_usize(offset)..][..bytes.len()].copy_from_slice(bytes);
            Ok(())
        }

        fn zeros(&mut self, _: Space, range: Range<u64>) -> io::Result<()> {
            self.0[to_usize(range.start)..to_usize(range.end)].fill(0);
            Ok(())
        }
    }

    #[derive(Clone, Debug)]
    enum Step {
        Write {
            page: u64,
            byte: u8,
        },
        Free {
            page: u64,
        },
        /// One that is not kept stands for a fork, or for a snapshot that failed.
        Capture {
            is_kept: bool,
        },
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            (0..PAGES, 0..3_u8).prop_map(|(page, byte)| Step::Write { page, byte }),
            (0..PAGES).prop_map(|page| Step::Free { page }),
            any::<bool>().prop_map(|is_kept| Step::Capture { is_kept }),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]
        #[test]
        fn captures_offer_every_change_with_or_without_tracking(
            steps in prop::collection::vec(step(), 1..80),
            may_track: bool,
        ) {
            let size = to_usize(PAGES * BLOCK);
            let ram = GuestRam::from_ranges(&[(GuestAddress(0), size)]).unwrap();
            let pagemap = File::open("/proc/self/pagemap").unwrap();
            let mut changes = Changes::new(ram.clone());
            if !may_track {
                lock(&changes.log).tracker = None;
            }
            let mut expected = vec![0; size];
            let mut parent = Replica(expected.clone());
            let mut since = 0;
            for (next, step) in (1..).zip(steps) {
                match step {
                    Step::Write { page, byte } => {
                        ram.write_obj(byte, GuestAddress(page * BLOCK)).unwrap();
                        expected[to_usize(page * BLOCK)] = byte;
                    }
                    Step::Free { page } => {
                        changes.reclaim(page * BLOCK, BLOCK).unwrap();
                        expected[to_usize(page * BLOCK)] = 0;
                    }
                    Step::Capture { is_kept } => {
                        let mut replica = parent.clone();
                        // SAFETY: there is no guest.
                        unsafe { changes.offer(since, &pagemap, &mut replica) }.unwrap();
                        changes.begin_generation(next);
                        prop_assert!(replica.0 == expected);
                        if is_kept {
                            parent = replica;
                            since = next;
                        }
                    }
                }
            }
        }
    }
}
