//! The address space that guest RAM lies in.

use std::io;

use devices::GuestRam;
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{GuestAddress, GuestRegionMmap, MmapRegion};

use super::{HUGE_PAGE, length, to_usize};
use crate::x86_64;

/// Dropping this unmaps the RAM.
pub(super) struct Allocation {
    _reserved: MmapRegion,
}

/// Maps `size` bytes of RAM at a multiple of 2 MiB, as KVM uses no huge pages otherwise. Linux aligns a mapping by
/// itself only from 6.7 on, and only if its size is such a multiple.
///
/// # Safety
///
/// The RAM, and every clone of it, must not be used once the allocation is dropped.
pub(super) unsafe fn allocate(size: u64) -> io::Result<(GuestRam, Allocation)> {
    let reserved = MmapRegion::new(to_usize(size + HUGE_PAGE)).map_err(io::Error::other)?;
    let mut address = reserved.as_ptr().wrapping_add(reserved.as_ptr().align_offset(to_usize(HUGE_PAGE)));
    let mut regions = Vec::new();
    for range in x86_64::ram_ranges(size) {
        let len = to_usize(length(&range));
        let builder =
            MmapRegionBuilder::new(len).with_mmap_prot(reserved.prot()).with_mmap_flags(reserved.flags());
        // SAFETY: the regions lie one after another within `reserved`, which the caller keeps.
        let mapping = unsafe { builder.with_raw_mmap_pointer(address) }.build().map_err(io::Error::other)?;
        regions.push(
            GuestRegionMmap::new(mapping, GuestAddress(range.start)).ok_or(io::ErrorKind::InvalidInput)?,
        );
        address = address.wrapping_add(len);
    }
    let ram = GuestRam::from_regions(regions).map_err(io::Error::other)?;
    Ok((ram, Allocation { _reserved: reserved }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ram::mappings;

    #[test]
    fn ram_of_any_size_is_aligned_for_huge_pages() {
        for mib in [64, 65, 127, 3073] {
            // SAFETY: the RAM is only asked for its addresses.
            let (ram, _allocation) = unsafe { allocate(mib << 20) }.unwrap();
            assert!(mappings(&ram).all(|addresses| addresses.start.is_multiple_of(HUGE_PAGE)), "{mib} MiB");
            assert_eq!(mappings(&ram).map(|addresses| length(&addresses)).sum::<u64>(), mib << 20);
        }
    }
}
