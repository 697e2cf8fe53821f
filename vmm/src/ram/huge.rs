//! Puts memory that restored guests only read, mainly their kernel's code, on huge pages that they share.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::mm::{MapFlags, ProtFlags};
use snapshot::{BLOCK, Snapshot, Stack};

use super::to_usize;
use crate::Error;
use crate::error::Doing;

const HUGE_PAGE: u64 = 2 << 20;
const MAX_HUGE_PAGES: usize = 6;

/// Returns the same snapshot with up to 12 MiB on huge pages, which a guest maps with one fault for each
/// 2 MiB. `hot_pages` are the pages that the guest is known to write to; a write would split a huge page.
/// Fails before Linux 6.1.
pub fn on_huge_pages(snapshot: &Snapshot, hot_pages: &[(u32, u16)]) -> Result<Snapshot, Error> {
    let ranges = choose_ranges(&snapshot.contents().memory, hot_pages);
    let resident = snapshot.with_resident(&ranges)?;
    if let Some(copy) = resident.contents().memory.layers().last() {
        collapse(copy.file(), ranges.len() * to_usize(HUGE_PAGE)).doing("make huge pages")?;
    }
    Ok(resident)
}

/// Chooses huge pages that the guest does not write to and that are at least a quarter data.
/// The lowest addresses come first, as the kernel lies there.
fn choose_ranges(memory: &Stack, hot_pages: &[(u32, u16)]) -> Vec<Range<u64>> {
    let mut written = BTreeSet::new();
    for &(first, count) in hot_pages {
        let first = u64::from(first);
        for page in first..first + u64::from(count) {
            written.insert(page * BLOCK / HUGE_PAGE);
        }
    }
    let data_bytes = |range: &Range<u64>| -> u64 {
        let with_data = memory.pieces(range.clone()).filter(|piece| piece.data.is_some());
        with_data.map(|piece| piece.range.end - piece.range.start).sum()
    };
    (0..memory.size() / HUGE_PAGE)
        .filter(|index| !written.contains(index))
        .map(|index| index * HUGE_PAGE..(index + 1) * HUGE_PAGE)
        .filter(|range| data_bytes(range) >= HUGE_PAGE / 4)
        .take(MAX_HUGE_PAGES)
        .collect()
}

/// Asks the kernel to move the first `length` bytes of a sealed memfd onto huge pages.
fn collapse(file: &File, length: usize) -> io::Result<()> {
    // `MADV_COLLAPSE` needs an aligned mapping, so reserve enough address space to align within.
    let reserved_len = length + to_usize(HUGE_PAGE);
    let reserve = MapFlags::PRIVATE | MapFlags::NORESERVE;
    let replace = MapFlags::PRIVATE | MapFlags::FIXED;
    // SAFETY: this maps a sealed file where nothing was, keeps its content, and unmaps just that again.
    unsafe {
        let reserved =
            rustix::mm::mmap_anonymous(std::ptr::null_mut(), reserved_len, ProtFlags::empty(), reserve)?;
        let aligned = reserved.add(reserved.align_offset(to_usize(HUGE_PAGE)));
        let result = match rustix::mm::mmap(aligned, length, ProtFlags::READ, replace, file, 0) {
            Ok(mapped) => match libc::madvise(mapped, length, libc::MADV_COLLAPSE) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            },
            Err(errno) => Err(errno.into()),
        };
        rustix::mm::munmap(reserved, reserved_len)?;
        result
    }
}
