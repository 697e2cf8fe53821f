//! Puts what restored guests only read, their kernel's code above all, on huge pages that they share.

use std::collections::BTreeSet;
use std::io;

use rustix::mm::{MapFlags, ProtFlags};
use snapshot::{BLOCK, Snapshot};

use super::to_usize;
use crate::Error;
use crate::error::Doing;

const HUGE: u64 = 2 << 20;
/// The lowest are taken, as the kernel lies there.
const MAX_PAGES: usize = 6;

/// The same snapshot, of which a guest maps up to 12 MiB with one fault for each 2 MiB. `hot_pages` are
/// those that it is known to write to, which would split a huge page. It fails before Linux 6.1.
pub fn on_huge_pages(snapshot: &Snapshot, hot_pages: &[(u32, u16)]) -> Result<Snapshot, Error> {
    let memory = &snapshot.contents().memory;
    let pages =
        hot_pages.iter().flat_map(|&(first, count)| u64::from(first)..u64::from(first) + u64::from(count));
    let written: BTreeSet<_> = pages.map(|page| page * BLOCK / HUGE).collect();
    let clean = (0..memory.size() / HUGE).filter(|index| !written.contains(index));
    let worthwhile = clean.map(|index| index * HUGE..(index + 1) * HUGE).filter(|range| {
        let held = memory.pieces(range.clone()).filter(|piece| piece.data.is_some());
        held.map(|piece| piece.range.end - piece.range.start).sum::<u64>() >= HUGE / 4
    });
    let ranges: Vec<_> = worthwhile.take(MAX_PAGES).collect();
    let resident = snapshot.with_resident(&ranges)?;
    let collapse = |file| {
        let length = ranges.len() * to_usize(HUGE);
        // SAFETY: this maps a sealed file where nothing was, keeps its content, and unmaps just that again.
        unsafe {
            let (room, anonymous) = (length + to_usize(HUGE), MapFlags::PRIVATE | MapFlags::NORESERVE);
            let area = rustix::mm::mmap_anonymous(std::ptr::null_mut(), room, ProtFlags::empty(), anonymous)?;
            let (start, flags) =
                (area.add(area.align_offset(to_usize(HUGE))), MapFlags::PRIVATE | MapFlags::FIXED);
            let mapped =
                rustix::mm::mmap(start, length, ProtFlags::READ, flags, file, 0).map_err(io::Error::from);
            let collapsed =
                mapped.and_then(|start| match libc::madvise(start, length, libc::MADV_COLLAPSE) {
                    0 => Ok(()),
                    _ => Err(io::Error::last_os_error()),
                });
            rustix::mm::munmap(area, room)?;
            collapsed
        }
    };
    let copy = resident.contents().memory.layers().last();
    copy.map_or(Ok(()), |layer| collapse(layer.file())).doing("make huge pages").map(|()| resident)
}
