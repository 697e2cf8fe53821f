//! Chooses where a guest gets the host's huge pages, each of which it maps with one fault.

use std::cmp::Reverse;
use std::fs::File;
use std::io;
use std::ops::Range;

use devices::GuestRam;
use rangemap::RangeSet;
use rustix::mm::{Advice, MapFlags, ProtFlags};
use snapshot::{BLOCK, Snapshot, Stack};

use super::{Changes, HUGE_PAGE, advise, length, to_usize};
use crate::Error;
use crate::error::Doing;

/// Each range of fresh RAM on huge pages is a mapping of its own.
const MAX_FRESH_RANGES: usize = 64;

/// Puts `empty` RAM on huge pages, and returns in how many ranges. The surroundings of `hot_pages` stay on small
/// pages: every guest writes a little there, and an idle guest should stay small.
pub(super) fn use_for_fresh_ram(
    ram: &GuestRam,
    changes: &Changes,
    empty: RangeSet<u64>,
    hot_pages: &[(u32, u16)],
) -> usize {
    let ranges = choose_fresh_ranges(empty, hot_pages);
    for range in &ranges {
        // This fails on hosts without transparent huge pages.
        if advise(ram, range.clone(), Advice::LinuxHugepage).is_ok() {
            changes.keep_holes(range.clone());
        }
    }
    ranges.len()
}

fn choose_fresh_ranges(mut empty: RangeSet<u64>, hot_pages: &[(u32, u16)]) -> Vec<Range<u64>> {
    for range in huge_pages_around(hot_pages) {
        empty.remove(range);
    }
    let whole_pages =
        |range: Range<u64>| range.start.next_multiple_of(HUGE_PAGE)..range.end / HUGE_PAGE * HUGE_PAGE;
    let mut ranges: Vec<_> = empty.into_iter().map(whole_pages).filter(|range| !range.is_empty()).collect();
    ranges.sort_by_key(|range| Reverse(length(range)));
    ranges.truncate(MAX_FRESH_RANGES);
    ranges
}

/// Splits the huge pages that `range` covers in part. Otherwise, giving that part back would free nothing until the
/// host is short of memory.
pub(super) fn split_at_edges(ram: &GuestRam, range: Range<u64>) {
    // The kernel splits a huge page if this advice is for a part of it. It is for pages that are about to be dropped.
    if !range.start.is_multiple_of(HUGE_PAGE) {
        let _ = advise(ram, range.start..range.start + BLOCK, Advice::LinuxCold);
    }
    if !range.end.is_multiple_of(HUGE_PAGE) {
        let _ = advise(ram, range.end - BLOCK..range.end, Advice::LinuxCold);
    }
}

fn huge_pages_around(pages: &[(u32, u16)]) -> RangeSet<u64> {
    let around = pages.iter().map(|&(first, count)| {
        let start = u64::from(first) * BLOCK;
        let end = start + u64::from(count) * BLOCK;
        start / HUGE_PAGE * HUGE_PAGE..end.next_multiple_of(HUGE_PAGE)
    });
    around.filter(|range| !range.is_empty()).collect()
}

/// Returns the same snapshot with up to `max_bytes` that guests only read, such as their kernel's code and their page
/// cache, on huge pages that they share. `hot_pages` are the pages that the guest is known to write to; a write would
/// split a huge page. Fails before Linux 6.1.
pub fn on_huge_pages(
    snapshot: &Snapshot,
    hot_pages: &[(u32, u16)],
    max_bytes: u64,
) -> Result<Snapshot, Error> {
    let ranges = choose_shared_ranges(&snapshot.contents().memory, hot_pages, max_bytes);
    let resident = snapshot.with_resident(&ranges)?;
    if let Some(copy) = resident.contents().memory.layers().last() {
        collapse(copy.file(), ranges.len() * to_usize(HUGE_PAGE)).doing("make huge pages")?;
    }
    Ok(resident)
}

/// Chooses huge pages that the guest does not write to and that are at least a quarter data.
/// The lowest addresses come first, as the kernel lies there.
fn choose_shared_ranges(memory: &Stack, hot_pages: &[(u32, u16)], max_bytes: u64) -> Vec<Range<u64>> {
    let written = huge_pages_around(hot_pages);
    let data_bytes = |range: &Range<u64>| -> u64 {
        let with_data = memory.pieces(range.clone()).filter(|piece| piece.data.is_some());
        with_data.map(|piece| length(&piece.range)).sum()
    };
    (0..memory.size() / HUGE_PAGE)
        .map(|index| index * HUGE_PAGE..(index + 1) * HUGE_PAGE)
        .filter(|range| !written.overlaps(range) && data_bytes(range) >= HUGE_PAGE / 4)
        .take(to_usize(max_bytes / HUGE_PAGE))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fresh_ram_is_whole_huge_pages_away_from_data_and_hot_pages() {
        let mib = |range: Range<u64>| range.start << 20..range.end << 20;
        let empty = [mib(1..9), mib(11..13), mib(16..64)].into_iter().collect();
        let hot_pages = [(21 << 8, 3), (0, 0), (u32::MAX, u16::MAX)];
        assert_eq!(choose_fresh_ranges(empty, &hot_pages), [mib(22..64), mib(2..8), mib(16..20)]);
    }
}
