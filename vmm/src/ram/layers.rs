//! Fills fresh RAM from a snapshot's layers, by mapping them copy-on-write.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io;

use devices::GuestRam;
use rustix::mm::{MapFlags, ProtFlags};
use snapshot::Stack;

use super::slices;

/// Each can split another in two. Mappings cost time, and their number is limited for the whole process.
const MAX_MAPPED_EXTENTS: usize = 250;

/// Maps the largest extents, oldest first, and copies what shows of the others.
pub(super) fn map(ram: &GuestRam, stack: &Stack) -> io::Result<()> {
    let pieces = || stack.pieces(0..u64::MAX);
    let extent = |(layer, index): (usize, usize)| &stack.layers()[layer].extents()[index];
    let mut visible = Vec::from_iter(pieces().map(|piece| piece.extent).collect::<BTreeSet<_>>());
    visible.sort_by_key(|&key| Reverse(extent(key).range.end - extent(key).range.start));
    let mapped: BTreeSet<_> = visible.into_iter().take(MAX_MAPPED_EXTENTS).collect();

    for &key in &mapped {
        let (file, extent) = (stack.layers()[key.0].file(), extent(key));
        for (start, slice) in slices(ram, extent.range.clone()) {
            let (address, access) =
                (slice.ptr_guard_mut().as_ptr().cast(), ProtFlags::READ | ProtFlags::WRITE);
            let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
            // SAFETY: this replaces whole pages within the guest's RAM, which nothing refers to or runs on yet.
            unsafe {
                match extent.offset.map(|offset| offset + (start - extent.range.start)) {
                    Some(offset) => rustix::mm::mmap(address, slice.len(), access, flags, file, offset),
                    None => rustix::mm::mmap_anonymous(address, slice.len(), access, flags),
                }?;
            }
        }
    }
    for piece in pieces().filter(|piece| !mapped.contains(&piece.extent)) {
        for (start, slice) in slices(ram, piece.range.clone()) {
            match piece.data {
                Some((file, offset)) => {
                    devices::read_exact_at(file, offset + (start - piece.range.start), &[slice])?
                }
                // SAFETY: as above, nothing else uses these pages yet.
                None => unsafe { slice.ptr_guard_mut().as_ptr().write_bytes(0, slice.len()) },
            }
        }
    }
    Ok(())
}
