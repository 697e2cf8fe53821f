//! Creates the interrupt controller and the vCPUs, with the first one in long mode at the kernel's entry.

use std::io;

use devices::GuestRam;
use kvm_bindings::{
    CpuId, KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE, kvm_dtable, kvm_enable_cap, kvm_regs, kvm_segment,
};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use vm_memory::{Bytes, GuestAddress, GuestMemoryError};

use super::msr::{self, MISC_ENABLE, MTRR_DEFAULT_TYPE, Msr};
use super::{CpuModel, GDT, KVM_TSS, PAGE_TABLES, ZERO_PAGE, cpuid};
use crate::Error;
use crate::error::Doing;

/// How much the boot page tables map: one directory of 2 MiB pages.
pub(super) const IDENTITY_MAPPED: u64 = 1 << 30;

const PRESENT_WRITABLE: u64 = 0b11;
const LARGE_PAGE: u64 = 1 << 7;
const CR0_PE_ET_NE_PG: u64 = 1 | 1 << 4 | 1 << 5 | 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const EFER_LME_LMA: u64 = 1 << 8 | 1 << 10;

/// Flat code at selector 0x10 and data at 0x18, as the boot protocol demands.
const DESCRIPTORS: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];

/// What firmware would have set: fast string instructions, and write-back caching by default.
const FIRMWARE_MSRS: [Msr; 2] =
    [Msr { index: MISC_ENABLE, value: 1 }, Msr { index: MTRR_DEFAULT_TYPE, value: 1 << 11 | 6 }];

/// Writes the GDT, and page tables that identity-map the first GiB.
pub(super) fn write_tables(ram: &GuestRam) -> Result<(), GuestMemoryError> {
    ram.write_obj(DESCRIPTORS, GuestAddress(GDT))?;
    let top = PAGE_TABLES;
    let middle = top + 4096;
    let directory = middle + 4096;
    ram.write_obj(middle | PRESENT_WRITABLE, GuestAddress(top))?;
    ram.write_obj(directory | PRESENT_WRITABLE, GuestAddress(middle))?;
    let pages = (0..IDENTITY_MAPPED).step_by(2 << 20);
    let entries: Vec<u8> =
        pages.flat_map(|page| (page | LARGE_PAGE | PRESENT_WRITABLE).to_le_bytes()).collect();
    ram.write_slice(&entries, GuestAddress(directory))
}

/// Creates the interrupt controller, and vCPUs that have their CPUID but no other state.
///
/// There is no PIT: the guest has kvmclock and the TSC-deadline timer, so it calibrates nothing.
pub(super) fn create_blank_vcpus(vm: &VmFd, cpu: &CpuModel, count: u32) -> Result<Vec<VcpuFd>, Error> {
    // Hiding the PMU in CPUID still leaves an AMD guest four counters. Disabling it fails if KVM has no PMU
    // or is too old.
    let args = [KVM_PMU_CAP_DISABLE.into(), 0, 0, 0];
    let _ = vm.enable_cap(&kvm_enable_cap { cap: KVM_CAP_PMU_CAPABILITY, args, ..Default::default() });
    vm.set_tss_address(KVM_TSS).doing("place KVM's task state segment")?;
    vm.create_irq_chip().doing("create the interrupt controller")?;
    let mut vcpus = Vec::new();
    for index in 0..count {
        let vcpu = vm.create_vcpu(index.into()).doing("create a vCPU")?;
        let leaves = cpuid::for_vcpu(&cpu.0, index, count);
        let table = CpuId::from_entries(&leaves).map_err(io::Error::other).doing("list the CPU features")?;
        vcpu.set_cpuid2(&table).doing("set a vCPU's features")?;
        vcpus.push(vcpu);
    }
    Ok(vcpus)
}

/// Creates the vCPUs for a boot that starts at the guest address `entry`.
pub(crate) fn create_vcpus(
    kvm: &Kvm,
    vm: &VmFd,
    count: u32,
    entry: u64,
) -> Result<(CpuModel, Vec<VcpuFd>), Error> {
    let cpu = CpuModel::of_host(kvm)?;
    let vcpus = create_blank_vcpus(vm, &cpu, count)?;
    for vcpu in &vcpus {
        msr::write(vcpu, &FIRMWARE_MSRS)?;
    }
    // The other vCPUs wait for the first vCPU to start them.
    enter_long_mode(&vcpus[0], entry).doing("set the first vCPU's registers")?;
    Ok((cpu, vcpus))
}

fn enter_long_mode(vcpu: &VcpuFd, entry: u64) -> Result<(), kvm_ioctls::Error> {
    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x18, type_: 0b0011, db: 1, ..flat };
    let mut special = vcpu.get_sregs()?;
    special.cs = kvm_segment { selector: 0x10, type_: 0b1011, l: 1, ..flat };
    special.ds = data;
    special.es = data;
    special.fs = data;
    special.gs = data;
    special.ss = data;
    // Intel enters long mode only with a busy 64-bit TSS.
    special.tr = kvm_segment { limit: 0xffff, type_: 0b1011, present: 1, ..Default::default() };
    special.gdt = kvm_dtable { base: GDT, limit: 31, ..Default::default() };
    special.idt = kvm_dtable::default();
    special.cr0 = CR0_PE_ET_NE_PG;
    special.cr3 = PAGE_TABLES;
    special.cr4 = CR4_PAE;
    special.efer = EFER_LME_LMA;
    vcpu.set_sregs(&special)?;
    vcpu.set_regs(&kvm_regs { rip: entry, rsi: ZERO_PAGE, rsp: ZERO_PAGE, rflags: 2, ..Default::default() })
}
