//! Guest RAM: its mappings in this process, and their registration with KVM.
#![allow(unsafe_code)]

mod allocation;
mod changes;
mod huge;
mod layers;
mod pagemap;
mod sharing;
mod tracker;

use std::ops::Range;
use std::sync::Mutex;

use devices::GuestRam;
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Kvm, VmFd};
use rustix::mm::Advice;
use snapshot::{BLOCK, Stack};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion, VolatileSlice};

use self::allocation::{Allocation, allocate};
pub(crate) use self::changes::Changes;
pub use self::huge::on_huge_pages;
use self::layers::Layout;
use self::sharing::Sharing;
pub(crate) use self::tracker::allow_tracking;
pub use self::tracker::can_track_writes;
use crate::Error;
use crate::control::lock;
use crate::error::Doing;

const HUGE_PAGE: u64 = 2 << 20;
/// Every RAM offset.
const ALL: Range<u64> = 0..u64::MAX;

/// Lossless, as the crate builds for 64-bit hosts only.
#[expect(clippy::cast_possible_truncation)]
pub(crate) const fn to_usize(value: u64) -> usize {
    value as usize
}

pub(crate) fn length(range: &Range<u64>) -> u64 {
    range.end - range.start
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

/// A KVM VM with its RAM. The VM's threads must have ended before this is dropped.
pub(crate) struct Machine {
    /// Declared first, so that KVM lets go of the mappings before they are unmapped.
    pub(crate) fd: VmFd,
    pub(crate) ram: GuestRam,
    pub(crate) changes: Changes,
    sharing: Mutex<Sharing>,
    _allocation: Allocation,
}

impl Machine {
    /// Creates a VM whose RAM is a copy-on-write mapping of `contents`.
    pub(crate) fn new(kvm: &Kvm, contents: &Stack, hot_pages: &[(u32, u16)]) -> Result<Self, Error> {
        // SAFETY: the machine keeps the allocation. Only the VM's threads use clones of the RAM, and they end first.
        let (ram, allocation) = unsafe { allocate(contents.size()) }.doing("map the guest's memory")?;
        // This fails on hosts without transparent huge pages.
        let _ = advise(&ram, ALL, Advice::LinuxNoHugepage);
        let layout = Layout::of(contents);
        layout.fill(&ram).doing("map the snapshot's memory")?;
        keep_to_this_process(&ram)?;
        // Before the VM exists, or KVM's MMU notifier would be called for each page.
        prefault(&ram, hot_pages);
        let changes = Changes::new(ram.clone());
        huge::use_for_fresh_ram(&ram, &changes, layout.empty_ranges(), hot_pages);
        let fd = create_vm(kvm).doing("create a KVM VM")?;
        for (slot, region) in (0..).zip(ram.iter()) {
            let slot = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: region.start_addr().0,
                memory_size: region.len(),
                userspace_addr: region.as_ptr() as u64,
            };
            // SAFETY: regions do not overlap, and stay mapped until the VM's threads have ended.
            unsafe { fd.set_user_memory_region(slot) }.doing("give the guest its memory")?;
        }
        Ok(Self { fd, ram, changes, sharing: Mutex::default(), _allocation: allocation })
    }

    /// Maps `contents` in place of the RAM, which must equal it, if that frees enough. The VM then shares its pages
    /// with the VMs that are restored from `contents`. If the mapping fails, the VM keeps some of its own pages.
    ///
    /// An error means that the RAM is no longer whole, and the guest must not run again.
    ///
    /// # Safety
    ///
    /// Neither the guest nor a device may run meanwhile.
    pub(crate) unsafe fn share(&self, contents: &Stack) -> Result<(), Error> {
        // SAFETY: the caller ensures it.
        let _ = unsafe { lock(&self.sharing).share(&self.ram, &self.changes, contents) };
        // This also finds the hole that a kernel which is out of memory leaves.
        keep_to_this_process(&self.ram)
    }
}

fn keep_to_this_process(ram: &GuestRam) -> Result<(), Error> {
    advise(ram, ALL, Advice::LinuxDontFork).doing("keep the guest's memory from forks")?;
    advise(ram, ALL, Advice::LinuxDontDump).doing("keep the guest's memory from core dumps")
}

/// Applies `advice`, which must not change the memory's content, to a range of RAM offsets.
fn advise(ram: &GuestRam, range: Range<u64>, advice: Advice) -> rustix::io::Result<()> {
    for (_, slice) in slices(ram, range) {
        // SAFETY: the slice is guest RAM, and no advice given in this module changes its content.
        unsafe { rustix::mm::madvise(slice.ptr_guard_mut().as_ptr().cast(), slice.len(), advice) }?;
    }
    Ok(())
}

/// Makes private copies now of the pages that the guest will soon write to.
fn prefault(ram: &GuestRam, hot_pages: &[(u32, u16)]) {
    for &(first, count) in hot_pages {
        let start = u64::from(first) * BLOCK;
        // Linux before 5.14 refuses the call.
        let _ = advise(ram, start..start + u64::from(count) * BLOCK, Advice::LinuxPopulateWrite);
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
