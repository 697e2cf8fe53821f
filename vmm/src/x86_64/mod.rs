//! All that is particular to x86-64: the machine's layout, Linux's boot protocol and the vCPUs' state.

mod boot;
mod cpu;
mod cpuid;
mod features;
mod mp_table;
mod msr;
mod state;
#[cfg(test)]
mod test_hosts;

use std::ops::Range;

pub(crate) use boot::{Kernel, cmdline, load, reset_reason};
pub(crate) use cpu::create_vcpus;
pub(crate) use features::{CpuModel, host_arch_capabilities};
pub(crate) use state::MachineState;

pub(crate) const SERIAL_PORTS: Range<u16> = 0x3f8..0x400;
pub(crate) const SERIAL_IRQ: u32 = 4;
pub(crate) const RESET_PORT: u16 = 0x64;
pub(crate) const RESET_COMMAND: u8 = 0xfe;

// Where the VMM puts things in the first megabyte.
const GDT: u64 = 0x1000;
const PAGE_TABLES: u64 = 0x2000;
const ZERO_PAGE: u64 = 0x7000;
const CMDLINE: u64 = 0x8000;
/// The last KiB of base memory, one of the three places that Linux searches.
const MP_TABLE: u32 = 0x9_fc00;
const HIGH_MEMORY: u64 = 1 << 20;

/// Guest addresses that are left free of RAM, for devices, the APICs and KVM's own pages.
pub(crate) const HOLE: Range<u64> = 3 << 30..4 << 30;
const KVM_TSS: usize = 0xfffb_d000;

/// The guest-physical ranges that `size` bytes of RAM occupy.
pub(crate) fn ram_ranges(size: u64) -> impl Iterator<Item = Range<u64>> {
    let low = size.min(HOLE.start);
    [0..low, HOLE.end..HOLE.end + (size - low)].into_iter().filter(|range| !range.is_empty())
}

/// How much RAM lies below this guest-physical address.
pub(crate) fn ram_offset(address: u64) -> u64 {
    if address < HOLE.end { address } else { address - (HOLE.end - HOLE.start) }
}

/// A virtio device's MMIO address and interrupt line.
pub(crate) struct Slot {
    pub(crate) address: u64,
    pub(crate) irq: u32,
}

/// The slots in the order that devices take them: one for each of the ISA interrupt lines 5 to 15.
pub(crate) fn virtio_slots() -> impl Iterator<Item = Slot> {
    (0..).zip(5..16).map(|(index, irq)| Slot { address: HOLE.start + index * devices::MMIO_SIZE, irq })
}
