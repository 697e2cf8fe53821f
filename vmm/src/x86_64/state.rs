//! Saves and restores what KVM holds: vCPUs, interrupt controllers and the clock.

use std::io;

use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_MAX_CPUID_ENTRIES,
    KVM_MAX_MSR_ENTRIES, Msrs, kvm_clock_data, kvm_debugregs, kvm_irqchip, kvm_lapic_state, kvm_mp_state,
    kvm_msr_entry, kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use super::features::{self, ARCH_CAPABILITIES};
use super::{CpuModel, cpu};
use crate::Error;
use crate::config::VCPUS;
use crate::error::Doing;
use crate::state::corrupt;

const TSC_DEADLINE: u32 = 0x6e0;
/// KVM's list leaves out the default memory type, which we set as firmware would.
const MTRR_DEFAULT_TYPE: u32 = 0x2ff;
const TSC: u32 = 0x10;
/// KVM lists these, though our CPUID offers no performance counters, nested virtualisation or Hyper-V. On Intel it
/// reports a value for the first that it then refuses to take back.
const NOT_OFFERED: [std::ops::RangeInclusive<u32>; 3] =
    [0x345..=0x345, 0x480..=0x492, 0x4000_0000..=0x4000_01ff];
/// The microcode's revision, which is the host's to say.
const MICROCODE: u32 = 0x8b;

#[derive(Serialize, Deserialize)]
pub(crate) struct MachineState {
    cpu: CpuModel,
    tsc_khz: u32,
    clock: u64,
    interrupt_controllers: [kvm_irqchip; 3],
    vcpus: Vec<VcpuState>,
}

#[derive(Serialize, Deserialize)]
struct VcpuState {
    activity: kvm_mp_state,
    registers: kvm_regs,
    special: kvm_sregs,
    extended_control: kvm_xcrs,
    extended: Box<kvm_xsave>,
    debug: kvm_debugregs,
    msrs: Vec<(u32, u64)>,
    apic: Box<kvm_lapic_state>,
    events: kvm_vcpu_events,
}

impl MachineState {
    pub(crate) fn save<'a>(
        kvm: &Kvm,
        vm: &VmFd,
        cpu: &CpuModel,
        vcpus: impl Iterator<Item = &'a VcpuFd> + Clone,
    ) -> Result<Self, Error> {
        let listed = kvm.get_msr_index_list().doing("list KVM's MSRs")?;
        let wanted =
            |index: &u32| *index != MICROCODE && !NOT_OFFERED.iter().any(|range| range.contains(index));
        let msrs: Vec<_> =
            listed.as_slice().iter().copied().filter(wanted).chain([MTRR_DEFAULT_TYPE]).collect();
        let tsc_khz = vcpus.clone().next().map_or(Ok(0), VcpuFd::get_tsc_khz).doing("read the TSC's rate")?;
        let vcpus =
            vcpus.map(|vcpu| VcpuState::save(vcpu, &msrs)).collect::<Result<_, _>>().doing("save a vCPU")?;
        let mut interrupt_controllers = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC]
            .map(|chip_id| kvm_irqchip { chip_id, ..Default::default() });
        interrupt_controllers
            .iter_mut()
            .try_for_each(|chip| vm.get_irqchip(chip))
            .doing("save the interrupt controllers")?;
        let clock = vm.get_clock().doing("save the guest's clock")?.clock;
        Ok(Self { cpu: cpu.clone(), tsc_khz, clock, interrupt_controllers, vcpus })
    }

    pub(crate) fn vcpu_count(&self) -> Result<u32, Error> {
        let count = u32::try_from(self.vcpus.len()).ok().filter(|count| VCPUS.contains(count));
        count.filter(|_| self.cpu.0.len() < KVM_MAX_CPUID_ENTRIES).ok_or_else(|| corrupt(&"impossible vCPUs"))
    }

    /// The guest's clocks go on from where they stood.
    pub(crate) fn restore(&self, kvm: &Kvm, vm: &VmFd) -> Result<(CpuModel, Vec<VcpuFd>), Error> {
        let count = self.vcpu_count()?;
        self.cpu.check_against(&CpuModel::of_host(kvm)?)?;
        if let Some(&(_, believed)) = self.vcpus[0].msrs.iter().find(|(index, _)| *index == ARCH_CAPABILITIES)
        {
            features::check_immunities(believed, features::immunities(kvm)?)?;
        }
        let vcpus = cpu::create_blank_vcpus(vm, &self.cpu, count)?;
        // Before Linux 6.7, KVM ignores a TSC within a second of the last one written, which is a new vCPU's 0.
        write_msrs(&vcpus[0], &[(TSC, 1 << 62)])?;
        for (vcpu, saved) in vcpus.iter().zip(&self.vcpus) {
            let hosts_khz = vcpu.get_tsc_khz().doing("read the TSC's rate")?;
            if needs_scaling(self.tsc_khz, hosts_khz, || kvm.check_extension(Cap::TscControl))? {
                vcpu.set_tsc_khz(self.tsc_khz).doing("set the TSC's rate")?;
            }
            saved.restore(vcpu)?;
        }
        self.interrupt_controllers
            .iter()
            .try_for_each(|chip| vm.set_irqchip(chip))
            .doing("restore the interrupt controllers")?;
        vm.set_clock(&kvm_clock_data { clock: self.clock, ..Default::default() })
            .doing("restore the guest's clock")?;
        Ok((self.cpu.clone(), vcpus))
    }
}

/// One CPU's rate is measured a little differently at each boot of its host, and more so when emulated.
fn needs_scaling(saved_khz: u32, hosts_khz: u32, can_scale: impl FnOnce() -> bool) -> Result<bool, Error> {
    match u64::from(saved_khz.abs_diff(hosts_khz)) * 1_000_000 / u64::from(hosts_khz.max(1)) {
        0..=250 => Ok(false),
        _ if can_scale() => Ok(true),
        251..=5000 => Ok(false),
        _ => Err(Error::Incompatible(format!(
            "its TSC ran at {saved_khz} kHz, and this host's runs at {hosts_khz} kHz and cannot be scaled"
        ))),
    }
}

impl VcpuState {
    fn save(vcpu: &VcpuFd, msrs: &[u32]) -> io::Result<Self> {
        Ok(Self {
            // First, as it takes in a pending INIT or start-up, which changes the registers.
            activity: vcpu.get_mp_state()?,
            registers: vcpu.get_regs()?,
            special: vcpu.get_sregs()?,
            extended_control: vcpu.get_xcrs()?,
            extended: Box::new(vcpu.get_xsave()?),
            debug: vcpu.get_debug_regs()?,
            // Before the APIC: a timer that fires between the two then shows in one or the other.
            msrs: read_msrs(vcpu, msrs)?,
            apic: Box::new(vcpu.get_lapic()?),
            events: vcpu.get_vcpu_events()?,
        })
    }

    fn restore(&self, vcpu: &VcpuFd) -> Result<(), Error> {
        let (deadline, others): (Vec<_>, Vec<_>) =
            self.msrs.iter().partition(|(index, _)| *index == TSC_DEADLINE);
        let registers = || {
            // These hold the APIC's mode, which decides how its state is read.
            vcpu.set_sregs(&self.special)?;
            vcpu.set_regs(&self.registers)?;
            vcpu.set_xcrs(&self.extended_control)?;
            #[allow(unsafe_code)]
            // SAFETY: KVM reads more than these 4 KiB only for a guest with AMX, which our CPUID never offers.
            unsafe { vcpu.set_xsave(&self.extended) }?;
            vcpu.set_debug_regs(&self.debug)?;
            vcpu.set_mp_state(self.activity)?;
            vcpu.set_lapic(&self.apic)
        };
        registers().doing("restore a vCPU")?;
        // The deadline means nothing until the APIC's timer has its mode and the TSC its value.
        write_msrs(vcpu, &[others, deadline].concat())?;
        // Last, as setting the registers clears a pending exception.
        vcpu.set_vcpu_events(&self.events).doing("restore a vCPU's pending events")
    }
}

pub(super) fn batch(msrs: impl Iterator<Item = (u32, u64)>) -> io::Result<Msrs> {
    let entries = msrs.take(KVM_MAX_MSR_ENTRIES - 1).map(|(index, data)| kvm_msr_entry {
        index,
        data,
        ..Default::default()
    });
    Msrs::from_entries(&entries.collect::<Vec<_>>()).map_err(io::Error::other)
}

/// KVM stops at an MSR that this vCPU lacks, which is then left out.
fn read_msrs(vcpu: &VcpuFd, mut indexes: &[u32]) -> io::Result<Vec<(u32, u64)>> {
    let mut values = Vec::new();
    while !indexes.is_empty() {
        let mut msrs = batch(indexes.iter().map(|&index| (index, 0)))?;
        let read = vcpu.get_msrs(&mut msrs)?;
        values.extend(msrs.as_slice()[..read].iter().map(|entry| (entry.index, entry.data)));
        indexes = &indexes[read.max(1)..];
    }
    Ok(values)
}

/// An MSR that this host lacks matters only if the guest had used it.
pub(super) fn write_msrs(vcpu: &VcpuFd, mut msrs: &[(u32, u64)]) -> Result<(), Error> {
    while let Some(&(index, value)) = msrs.first() {
        let written = batch(msrs.iter().copied())
            .and_then(|msrs| Ok(vcpu.set_msrs(&msrs)?))
            .doing("set a vCPU's MSRs")?;
        if written == 0 && value != 0 {
            return Err(Error::Incompatible(format!(
                "this host does not take {value:#x} for the MSR {index:#x}"
            )));
        }
        msrs = &msrs[written.max(1)..];
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_tsc_rate_is_scaled_or_refused_by_number() {
        assert!(!needs_scaling(2_500_100, 2_500_000, || true).unwrap());
        assert!(needs_scaling(2_000_000, 2_500_000, || true).unwrap());
        assert!(
            needs_scaling(2_000_000, 2_500_000, || false).unwrap_err().to_string().contains("2000000 kHz")
        );
    }
}
