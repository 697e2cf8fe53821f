//! Finds the RAM that may differ from what the VM started with. Nothing is tracked while the guest runs.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use devices::{GuestRam, Reclaim};
use rangemap::RangeSet;
use rustix::mm::Advice;
use snapshot::{BLOCK, Sink, Space};
use vm_memory::{GuestAddress, GuestMemoryBackend};

use super::{slices, to_usize};
use crate::control::lock;
use crate::x86_64;

// Bits of an entry in /proc/self/pagemap.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;

/// How many pagemap entries are read at a time.
const WINDOW: usize = 1024;
const PAGE_SIZE: usize = to_usize(BLOCK);

/// The pages that the guest has freed through the balloon. A freed page reverts to the file that it was
/// mapped from, so pagemap no longer shows that it has changed.
#[derive(Clone)]
pub(crate) struct Freed {
    ram: GuestRam,
    ranges: Arc<Mutex<RangeSet<u64>>>,
}

impl Freed {
    pub(crate) fn new(ram: GuestRam) -> Self {
        Self { ram, ranges: Arc::default() }
    }
}

impl Reclaim for Freed {
    fn reclaim(&mut self, guest_address: u64, len: u64) -> io::Result<()> {
        let slice =
            self.ram.get_slice(GuestAddress(guest_address), to_usize(len)).map_err(io::Error::other)?;
        let start = x86_64::ram_offset(guest_address);
        lock(&self.ranges).insert(start..start + len);
        // SAFETY: the range lies in guest RAM, which stays mapped and whose content may change at any time.
        unsafe {
            rustix::mm::madvise(slice.ptr_guard_mut().as_ptr().cast(), slice.len(), Advice::LinuxDontNeed)
        }?;
        Ok(())
    }
}

/// Gives `sink` every page that is private to this process, whether the guest or a device wrote it, and
/// zeros for the pages that were freed and not written since.
///
/// # Safety
///
/// Neither the guest nor a device may run meanwhile.
pub(crate) unsafe fn offer_changes(freed: &Freed, pagemap: &File, sink: &mut dyn Sink) -> io::Result<()> {
    let freed_ranges = lock(&freed.ranges);
    let mut entries = vec![[0; 8]; WINDOW];
    let untouched = vec![[0; 8]; WINDOW];
    // Everything below this offset has been given to the sink.
    let mut offered = 0;
    for (region_offset, region) in slices(&freed.ram, 0..u64::MAX) {
        let guard = region.ptr_guard();
        // SAFETY: the region is mapped, and the caller ensures that nothing writes to it.
        let bytes = unsafe { std::slice::from_raw_parts(guard.as_ptr(), region.len()) };
        for (index, mut window) in bytes.chunks(WINDOW * PAGE_SIZE).enumerate() {
            let entries = &mut entries[..window.len() / PAGE_SIZE];
            pagemap.read_exact_at(entries.as_flattened_mut(), window.as_ptr() as u64 / BLOCK * 8)?;
            // One comparison skips a window that was never touched, as most are.
            if *entries == untouched {
                continue;
            }
            let mut offset = region_offset + (index * WINDOW * PAGE_SIZE) as u64;
            for run in entries.chunk_by(|a, b| is_private(a) == is_private(b)) {
                let (pages, rest) = window.split_at(run.len() * PAGE_SIZE);
                let end = offset + pages.len() as u64;
                if is_private(&run[0]) {
                    offer_freed(&freed_ranges, offered..offset, sink)?;
                    sink.data(Space::Memory, offset, pages)?;
                    offered = end;
                }
                offset = end;
                window = rest;
            }
        }
    }
    offer_freed(&freed_ranges, offered..u64::MAX, sink)
}

/// Whether a pagemap entry is for a page that no longer comes from a file.
fn is_private(entry: &[u8; 8]) -> bool {
    let entry = u64::from_ne_bytes(*entry);
    entry & SWAPPED != 0 || entry & (PRESENT | FILE_BACKED) == PRESENT
}

/// Gives `sink` zeros for the freed pages within `gap`.
fn offer_freed(freed: &RangeSet<u64>, gap: Range<u64>, sink: &mut dyn Sink) -> io::Result<()> {
    for range in freed.overlapping(&gap) {
        sink.zeros(Space::Memory, range.start.max(gap.start)..range.end.min(gap.end))?;
    }
    Ok(())
}
