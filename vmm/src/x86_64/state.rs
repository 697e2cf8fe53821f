//! Saves and restores what KVM holds: vCPUs, interrupt controllers and the clock.

use std::io;

use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_MAX_CPUID_ENTRIES, kvm_clock_data,
    kvm_debugregs, kvm_irqchip, kvm_lapic_state, kvm_mp_state, kvm_regs, kvm_sregs, kvm_vcpu_events,
    kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use super::msr::{self, ARCH_CAPABILITIES, Msr, TSC};
use super::{CpuModel, cpu, features};
use crate::Error;
use crate::config::VCPUS;
use crate::error::Doing;
use crate::state::corrupt;

/// A host's TSC rate measures a little differently at each boot, so a difference this small is ignored.
const SAME_RATE_PPM: u64 = 250;
/// The largest difference in TSC rate that is accepted without scaling. An emulated host varies this much.
const MAX_UNSCALED_PPM: u64 = 5000;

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
    mp_state: kvm_mp_state,
    registers: kvm_regs,
    special: kvm_sregs,
    extended_control: kvm_xcrs,
    extended: Box<kvm_xsave>,
    debug: kvm_debugregs,
    msrs: Vec<Msr>,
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
        let msrs = msr::saved_indexes(kvm)?;
        let tsc_khz = match vcpus.clone().next() {
            Some(first) => first.get_tsc_khz().doing("read the TSC's rate")?,
            None => 0,
        };
        let vcpus =
            vcpus.map(|vcpu| VcpuState::save(vcpu, &msrs)).collect::<Result<_, _>>().doing("save a vCPU")?;
        let mut interrupt_controllers = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC]
            .map(|chip_id| kvm_irqchip { chip_id, ..Default::default() });
        for chip in &mut interrupt_controllers {
            vm.get_irqchip(chip).doing("save the interrupt controllers")?;
        }
        let clock = vm.get_clock().doing("save the guest's clock")?.clock;
        Ok(Self { cpu: cpu.clone(), tsc_khz, clock, interrupt_controllers, vcpus })
    }

    /// Fails if no VM could have had this many vCPUs or CPUID leaves.
    pub(crate) fn vcpu_count(&self) -> Result<u32, Error> {
        match u32::try_from(self.vcpus.len()) {
            Ok(count) if VCPUS.contains(&count) && self.cpu.0.len() < KVM_MAX_CPUID_ENTRIES => Ok(count),
            _ => Err(corrupt(&"impossible vCPUs")),
        }
    }

    /// Creates the vCPUs in their saved state. The guest's clocks continue from their saved values.
    pub(crate) fn restore(&self, kvm: &Kvm, vm: &VmFd) -> Result<(CpuModel, Vec<VcpuFd>), Error> {
        let count = self.vcpu_count()?;
        self.cpu.check_against(&CpuModel::of_host(kvm)?)?;
        if let Some(saved) = self.vcpus[0].msrs.iter().find(|msr| msr.index == ARCH_CAPABILITIES) {
            features::check_immunities(saved.value, features::host_arch_capabilities(kvm)?)?;
        }
        let vcpus = cpu::create_blank_vcpus(vm, &self.cpu, count)?;
        // Before Linux 6.7, KVM ignores a TSC value within a second of the last value written, and a new
        // vCPU counts as a write of 0. So write a distant value first.
        msr::write(&vcpus[0], &[Msr { index: TSC, value: 1 << 62 }])?;
        for (vcpu, saved) in vcpus.iter().zip(&self.vcpus) {
            let host_khz = vcpu.get_tsc_khz().doing("read the TSC's rate")?;
            if needs_scaling(self.tsc_khz, host_khz, || kvm.check_extension(Cap::TscControl))? {
                vcpu.set_tsc_khz(self.tsc_khz).doing("set the TSC's rate")?;
            }
            saved.restore(vcpu)?;
        }
        for chip in &self.interrupt_controllers {
            vm.set_irqchip(chip).doing("restore the interrupt controllers")?;
        }
        vm.set_clock(&kvm_clock_data { clock: self.clock, ..Default::default() })
            .doing("restore the guest's clock")?;
        Ok((self.cpu.clone(), vcpus))
    }
}

/// Whether KVM must scale the guest's TSC. Fails if the rates are far apart and KVM cannot scale.
fn needs_scaling(saved_khz: u32, host_khz: u32, can_scale: impl FnOnce() -> bool) -> Result<bool, Error> {
    let difference_ppm = u64::from(saved_khz.abs_diff(host_khz)) * 1_000_000 / u64::from(host_khz.max(1));
    if difference_ppm <= SAME_RATE_PPM {
        return Ok(false);
    }
    if can_scale() {
        return Ok(true);
    }
    if difference_ppm <= MAX_UNSCALED_PPM {
        return Ok(false);
    }
    Err(Error::Incompatible(format!(
        "its TSC ran at {saved_khz} kHz, and this host's runs at {host_khz} kHz and cannot be scaled"
    )))
}

impl VcpuState {
    fn save(vcpu: &VcpuFd, msrs: &[u32]) -> io::Result<Self> {
        Ok(Self {
            // First, as KVM then handles a pending INIT or start-up IPI, which changes the registers.
            mp_state: vcpu.get_mp_state()?,
            registers: vcpu.get_regs()?,
            special: vcpu.get_sregs()?,
            extended_control: vcpu.get_xcrs()?,
            extended: Box::new(vcpu.get_xsave()?),
            debug: vcpu.get_debug_regs()?,
            // Before the APIC: a timer that fires between the two then shows in one or the other.
            msrs: msr::read(vcpu, msrs)?,
            apic: Box::new(vcpu.get_lapic()?),
            events: vcpu.get_vcpu_events()?,
        })
    }

    fn restore(&self, vcpu: &VcpuFd) -> Result<(), Error> {
        self.restore_registers(vcpu).doing("restore a vCPU")?;
        msr::write(vcpu, &msr::to_restore(&self.msrs))?;
        // Last, as setting the registers clears a pending exception.
        vcpu.set_vcpu_events(&self.events).doing("restore a vCPU's pending events")
    }

    fn restore_registers(&self, vcpu: &VcpuFd) -> Result<(), kvm_ioctls::Error> {
        // The special registers hold the APIC's mode, which decides how KVM reads the APIC's state.
        vcpu.set_sregs(&self.special)?;
        vcpu.set_regs(&self.registers)?;
        vcpu.set_xcrs(&self.extended_control)?;
        #[allow(unsafe_code)]
        // SAFETY: KVM reads more than these 4 KiB only for a guest with AMX, which our CPUID never offers.
        unsafe { vcpu.set_xsave(&self.extended) }?;
        vcpu.set_debug_regs(&self.debug)?;
        vcpu.set_mp_state(self.mp_state)?;
        vcpu.set_lapic(&self.apic)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_tsc_rate_is_scaled_or_refused_by_number() {
        assert!(!needs_scaling(2_500_100, 2_500_000, || true).unwrap());
        assert!(needs_scaling(2_000_000, 2_500_000, || true).unwrap());
        let refusal = needs_scaling(2_000_000, 2_500_000, || false).unwrap_err();
        assert!(refusal.to_string().contains("2000000 kHz"));
    }
}
