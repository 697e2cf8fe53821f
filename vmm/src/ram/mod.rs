//! Guest RAM: its mappings in this process, and their registration with KVM.
#![allow(unsafe_code)]

mod changes;
mod huge;
mod layers;
mod pagemap;
mod tracker;

use std::io;
use std::ops::Range;

use devices::GuestRam;
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Kvm, VmFd};
use rustix::mm::Advice;
use snapshot::{BLOCK, Stack};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion, VolatileSlice};

pub(crate) use self::changes::Changes;
pub use self::huge::on_huge_pages;
pub(crate) use self::tracker::allow_tracking;
pub use self::tracker::can_track_writes;
use crate::error::Doing;
use crate::{Error, x86_64};

/// Lossless, as the crate builds for 64-bit hosts only.
#[expect(clippy::cast_possible_truncation)]
pub(crate) const fn to_usize(value: u64) -> usize {
    value as usize
}

/// Splits a range of RAM offsets into one slice for each region, with the offset at which the slice starts.
/// A RAM offset, which snapshots use, is a guest address with the hole below 4 GiB left out.
fn slices(ram: &GuestRam, range: Range<u64>) -> impl Iterator<Item = (u64, VolatileSlice<'_>)> {
    let mut end = 0;
    ram.iter().filter_map(move |region| {
        let start = end;
        end += region.len();
        let part = range.start.max(start)..range.end.min(end);
        if part.is_empty() {
            return None;
        }
        // Neither call can fail, as `part` lies within a mapped region.
        let whole = region.as_volatile_slice().ok()?;
        let slice = whole.subslice(to_usize(part.start - start), to_usize(part.end - part.start)).ok()?;
        Some((part.start, slice))
    })
}

/// The addresses of each region in this process, in the order of their RAM offsets.
pub(crate) fn mappings(ram: &GuestRam) -> impl Iterator<Item = Range<u64>> {
    ram.iter().map(|region| {
        let start = region.as_ptr() as u64;
        start..start + region.len()
    })
}

/// A KVM VM with its RAM.
pub(crate) struct Machine {
    /// Declared first, so that KVM lets go of the mappings before they are unmapped.
    pub(crate) fd: VmFd,
    pub(crate) ram: GuestRam,
}

impl Machine {
    /// Creates a VM whose RAM is a copy-on-write mapping of `contents`.
    pub(crate) fn new(kvm: &Kvm, contents: &Stack, hot_pages: &[(u32, u16)]) -> Result<Self, Error> {
        let ranges: Vec<_> = x86_64::ram_ranges(contents.size())
            .map(|range| (GuestAddress(range.start), to_usize(range.end - range.start)))
            .collect();
        let ram = GuestRam::from_ranges(&ranges).map_err(io::Error::other).doing("map the guest's memory")?;
        // A boot fills whole huge pages, but a restored guest touches a few scattered small pages.
        let is_boot = contents.layers().is_empty();
        let page_size = if is_boot { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage };
        // This fails on hosts without transparent huge pages.
        let _ = advise(&ram, page_size);
        layers::map(&ram, contents).doing("map the snapshot's memory")?;
        advise(&ram, Advice::LinuxDontFork).doing("keep the guest's memory from forks")?;
        advise(&ram, Advice::LinuxDontDump).doing("keep the guest's memory from core dumps")?;
        // Before the VM exists, or KVM's MMU notifier would be called for each page.
        prefault(&ram, hot_pages);
        let fd = create_vm(kvm).doing("create a KVM VM")?;
        for (slot, region) in (0..).zip(ram.iter()) {
            let slot = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: region.start_addr().0,
                memory_size: region.len(),
                userspace_addr: region.as_ptr() as u64,
            };
            // SAFETY: regions do not overlap. Each vCPU thread holds a clone of `ram`, so they stay mapped.
            unsafe { fd.set_user_memory_region(slot) }.doing("give the guest its memory")?;
        }
        Ok(Self { fd, ram })
    }
}

/// Applies `advice`, which must not change the memory's content, to all of RAM.
fn advise(ram: &GuestRam, advice: Advice) -> rustix::io::Result<()> {
    for region in ram.iter() {
        // SAFETY: each region is mapped by us, and no advice given in this module changes its content.
        unsafe { rustix::mm::madvise(region.as_ptr().cast(), region.size(), advice) }?;
    }
    Ok(())
}

/// Makes private copies now of the pages that the guest will soon write to.
fn prefault(ram: &GuestRam, hot_pages: &[(u32, u16)]) {
    for &(first, count) in hot_pages {
        let start = u64::from(first) * BLOCK;
        for (_, pages) in slices(ram, start..start + u64::from(count) * BLOCK) {
            let address = pages.ptr_guard_mut().as_ptr().cast();
            // SAFETY: the pages are guest RAM, and keep their content. Linux before 5.14 refuses the call.
            let _ = unsafe { rustix::mm::madvise(address, pages.len(), Advice::LinuxPopulateWrite) };
        }
    }
}

/// KVM's system descriptor, from an open `/dev/kvm`.
pub(crate) fn kvm_from(device: std::fs::File) -> Kvm {
    use std::os::fd::{FromRawFd, IntoRawFd};
    // SAFETY: the descriptor is ours alone. If it is not KVM's, each ioctl fails.
    unsafe { Kvm::from_raw_fd(device.into_raw_fd()) }
}

/// Retries `KVM_CREATE_VM`, which a signal to the embedder's process can interrupt.
fn create_vm(kvm: &Kvm) -> Result<VmFd, kvm_ioctls::Error> {
    loop {
        match kvm.create_vm() {
            Err(error) if error.errno() == libc::EINTR => {}
            result => return result,
        }
    }
}
