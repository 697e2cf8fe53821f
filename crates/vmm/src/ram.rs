//! Guest RAM: its mappings in this process, and their registration with KVM.
#![allow(unsafe_code)]

use std::io;

use devices::GuestRam;
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Kvm, VmFd};
use rustix::mm::Advice;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use crate::error::Doing;
use crate::{Error, x86_64};

/// Lossless, as the crate builds for 64-bit hosts only.
#[expect(clippy::cast_possible_truncation)]
pub(crate) const fn to_usize(value: u64) -> usize {
    value as usize
}

/// A KVM VM with its RAM.
pub(crate) struct Machine {
    /// Declared first, so that KVM lets go of the mappings before they are unmapped.
    pub(crate) fd: VmFd,
    pub(crate) ram: GuestRam,
}

impl Machine {
    pub(crate) fn new(kvm: &Kvm, size: u64) -> Result<Self, Error> {
        let ranges: Vec<_> = x86_64::ram_ranges(size)
            .map(|range| (GuestAddress(range.start), to_usize(range.end - range.start)))
            .collect();
        let ram = GuestRam::from_ranges(&ranges).map_err(io::Error::other).doing("map the guest's memory")?;
        let fd = create_vm(kvm).doing("create a KVM VM")?;
        for (slot, region) in (0..).zip(ram.iter()) {
            let advise = |advice| {
                // SAFETY: the range is one whole mapping of ours, and no advice given here changes its content.
                unsafe { rustix::mm::madvise(region.as_ptr().cast(), region.size(), advice) }
            };
            advise(Advice::LinuxDontFork).doing("keep the guest's memory from forks")?;
            advise(Advice::LinuxDontDump).doing("keep the guest's memory from core dumps")?;
            // Only faster: it fails on hosts without transparent huge pages.
            let _ = advise(Advice::LinuxHugepage);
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

/// A signal to the embedder can interrupt the creation.
fn create_vm(kvm: &Kvm) -> Result<VmFd, kvm_ioctls::Error> {
    loop {
        match kvm.create_vm() {
            Err(error) if error.errno() == libc::EINTR => {}
            result => return result,
        }
    }
}
