//! Fills fresh RAM from a snapshot's layers, by mapping them copy-on-write.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fs::File;
use std::io;

use devices::GuestRam;
use rustix::mm::{MapFlags, ProtFlags};
use snapshot::{Extent, Piece, Stack};

use super::slices;

/// Mappings cost time, each can split an earlier mapping in two, and a process can have only so many.
const MAX_MAPPED_EXTENTS: usize = 250;

/// Maps the largest extents, and copies the visible parts of the other extents.
pub(super) fn map(ram: &GuestRam, stack: &Stack) -> io::Result<()> {
    let pieces = || stack.pieces(0..u64::MAX);
    let visible: BTreeSet<_> = pieces().map(|piece| piece.extent).collect();
    let mut largest_first = Vec::from_iter(visible);
    largest_first.sort_by_key(|&(layer, index)| {
        let range = &stack.layers()[layer].extents()[index].range;
        Reverse(range.end - range.start)
    });
    // The set is ordered by layer, so a newer extent is mapped over an older extent.
    let mapped: BTreeSet<_> = largest_first.into_iter().take(MAX_MAPPED_EXTENTS).collect();
    for &(layer, index) in &mapped {
        let layer = &stack.layers()[layer];
        map_extent(ram, layer.file(), &layer.extents()[index])?;
    }
    for piece in pieces().filter(|piece| !mapped.contains(&piece.extent)) {
        copy_piece(ram, &piece)?;
    }
    Ok(())
}

fn map_extent(ram: &GuestRam, file: &File, extent: &Extent) -> io::Result<()> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
    for (start, slice) in slices(ram, extent.range.clone()) {
        let address = slice.ptr_guard_mut().as_ptr().cast();
        let file_offset = extent.offset.map(|offset| offset + (start - extent.range.start));
        // SAFETY: this replaces whole pages within the guest's RAM, which nothing refers to or runs on yet.
        unsafe {
            match file_offset {
                Some(offset) => rustix::mm::mmap(address, slice.len(), access, flags, file, offset)?,
                None => rustix::mm::mmap_anonymous(address, slice.len(), access, flags)?,
            };
        }
    }
    Ok(())
}

fn copy_piece(ram: &GuestRam, piece: &Piece<'_>) -> io::Result<()> {
    for (start, slice) in slices(ram, piece.range.clone()) {
        match piece.data {
            Some((file, offset)) => {
                devices::read_exact_at(file, offset + (start - piece.range.start), &[slice])?
            }
            // SAFETY: the slice lies within the guest's RAM, which nothing refers to or runs on yet.
            None => unsafe { slice.ptr_guard_mut().as_ptr().write_bytes(0, slice.len()) },
        }
    }
    Ok(())
}
