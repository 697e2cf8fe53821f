//! Guest RAM: its mappings in this process, and their registration with KVM.
#![allow(unsafe_code)]

mod changes;
mod huge;
mod layers;

use std::io;
use std::ops::Range;

use devices::GuestRam;
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Kvm, VmFd};
use rustix::mm::Advice;
use snapshot::{BLOCK, Stack};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion, VolatileSlice};

pub(crate) use self::changes::{Freed, offer_changes};
pub use self::huge::on_huge_pages;
use crate::error::Doing;
use crate::{Error, x86_64};

/// Lossless, as the crate builds for 64-bit hosts only.
#[expect(clippy::cast_possible_truncation)]
pub(crate) const fn to_usize(value: u64) -> usize {
    value as usize
}

/// Snapshots number RAM without its holes. These are the parts of such a range, each with its offset.
fn slices(ram: &GuestRam, range: Range<u64>) -> impl Iterator<Item = (u64, VolatileSlice<'_>)> {
    let mut end = 0;
    ram.iter().filter_map(move |region| {
        let start = end;
        end += region.len();
        let part = range.start.max(start)..range.end.min(end);
        let length = part.end.checked_sub(part.start).filter(|&length| length > 0)?;
        Some((
            part.start,
            region.as_volatile_slice().ok()?.subslice(to_usize(part.start - start), to_usize(length)).ok()?,
        ))
    })
}

/// A KVM VM with its RAM.
pub(crate) struct Machine {
    /// Declared first, so that KVM lets go of the mappings before they are unmapped.
    pub(crate) fd: VmFd,
    pub(crate) ram: GuestRam,
}

impl Machine {
    /// The RAM starts as a private view of `contents`.
    pub(crate) fn new(kvm: &Kvm, contents: &Stack, hot_pages: &[(u32, u16)]) -> Result<Self, Error> {
        let ranges: Vec<_> = x86_64::ram_ranges(contents.size())
            .map(|range| (GuestAddress(range.start), to_usize(range.end - range.start)))
            .collect();
        let ram = GuestRam::from_ranges(&ranges).map_err(io::Error::other).doing("map the guest's memory")?;
        let advise = |advice| {
            // SAFETY: each range is mapped by us, and no advice given here changes its content.
            ram.iter().try_for_each(|region| unsafe {
                rustix::mm::madvise(region.as_ptr().cast(), region.size(), advice)
            })
        };
        // A boot fills whole huge pages, but a restored guest touches a few small ones here and there.
        // This fails on hosts without transparent huge pages.
        let _ = advise(if contents.layers().is_empty() {
            Advice::LinuxHugepage
        } else {
            Advice::LinuxNoHugepage
        });
        layers::map(&ram, contents).doing("map the snapshot's memory")?;
        advise(Advice::LinuxDontFork).doing("keep the guest's memory from forks")?;
        advise(Advice::LinuxDontDump).doing("keep the guest's memory from core dumps")?;
        // Before KVM watches these mappings, as it would be told of each page.
        for &(first, count) in hot_pages {
            let start = u64::from(first) * BLOCK;
            for (_, pages) in slices(&ram, start..start + u64::from(count) * BLOCK) {
                let address = pages.ptr_guard_mut().as_ptr().cast();
                // SAFETY: the pages are guest RAM, and keep their content. Linux before 5.14 refuses.
                let _ = unsafe { rustix::mm::madvise(address, pages.len(), Advice::LinuxPopulateWrite) };
            }
        }
        let fd = create_vm(kvm).doing("create a KVM VM")?;
        for (slot, region) in (0..).zip(ram.iter()) {
            let slot = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: region.start_addr().0,
                memory_size: region.len(),
                userspace_addr: region.as_ptr() as u64,
            };
            // SAFETY: regions do not overlap, and whoever runs a vCPU holds a clone of `ram`, which keeps them mapped.
            unsafe { fd.set_user_memory_region(slot) }.doing("give the guest its memory")?;
        }
        Ok(Self { fd, ram })
    }
}

/// KVM's system descriptor, from an open `/dev/kvm`.
pub(crate) fn kvm_from(device: std::fs::File) -> Kvm {
    use std::os::fd::{FromRawFd, IntoRawFd};
    // SAFETY: the descriptor is ours alone. If it is not KVM's, each ioctl fails.
    unsafe { Kvm::from_raw_fd(device.into_raw_fd()) }
}

/// A signal to the embedder can interrupt the creation.
fn create_vm(kvm: &Kvm) -> Result<VmFd, kvm_ioctls::Error> {
    loop {
        match kvm.create_vm() {
            Err(error) if error.errno() == libc::EINTR => {}
            result => return result,
        }
    }
}
