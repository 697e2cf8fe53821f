//! Finds the RAM that may differ from what the VM started with. Nothing is tracked while the guest runs.

use std::fs::File;
use std::io;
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

/// The pages whose entries are read at a time.
const WINDOW: usize = 1024;

/// What the guest has given back. Such a page shows its file again, so its history is kept here.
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
        Ok(unsafe {
            rustix::mm::madvise(slice.ptr_guard_mut().as_ptr().cast(), slice.len(), Advice::LinuxDontNeed)
        }?)
    }
}

/// Gives `sink` every page that is private to this process, whoever wrote it, and zeros for those freed
/// and not written since.
///
/// # Safety
///
/// Neither the guest nor a device may run meanwhile.
pub(crate) unsafe fn offer_changes(freed: &Freed, pagemap: &File, sink: &mut dyn Sink) -> io::Result<()> {
    let ranges = lock(&freed.ranges);
    let zeros_between = |sink: &mut dyn Sink, start: u64, end: u64| {
        let gap = start..end;
        let mut parts = ranges.overlapping(&gap).map(|range| range.start.max(start)..range.end.min(end));
        parts.try_for_each(|part| sink.zeros(Space::Memory, part))
    };
    let is_private = |entry: &[u8; 8]| {
        let entry = u64::from_ne_bytes(*entry);
        entry & SWAPPED != 0 || entry & (PRESENT | FILE_BACKED) == PRESENT
    };
    let (mut entries, untouched) = (vec![[0; 8]; WINDOW], vec![[0; 8]; WINDOW]);
    let (page_size, mut offered) = (to_usize(BLOCK), 0);
    for (offset, region) in slices(&freed.ram, 0..u64::MAX) {
        let guard = region.ptr_guard();
        // SAFETY: the region is mapped, and the caller keeps all that write to it still.
        let bytes = unsafe { std::slice::from_raw_parts(guard.as_ptr(), region.len()) };
        for (mut offset, mut window) in
            (offset..).step_by(WINDOW * page_size).zip(bytes.chunks(WINDOW * page_size))
        {
            let entries = &mut entries[..window.len() / page_size];
            pagemap.read_exact_at(entries.as_flattened_mut(), window.as_ptr() as u64 / BLOCK * 8)?;
            if *entries == untouched {
                continue;
            }
            for run in entries.chunk_by(|a, b| is_private(a) == is_private(b)) {
                let (pages, rest) = window.split_at(run.len() * page_size);
                if is_private(&run[0]) {
                    zeros_between(sink, offered, offset)?;
                    sink.data(Space::Memory, offset, pages)?;
                    offered = offset + pages.len() as u64;
                }
                (offset, window) = (offset + pages.len() as u64, rest);
            }
        }
    }
    zeros_between(sink, offered, u64::MAX)
}
