//! Keeps the emulated host's kernel from patching its own code while guests run.
//!
//! Linux rewrites itself whenever the first or the last user of some features comes or goes, and with
//! several CPUs QEMU now and then runs a stale copy of that code. So each such feature gets a lasting user.

use std::{fs, io, mem};

use kvm_ioctls::Kvm;

const APIC_ENABLED: u64 = 1 << 11;

pub(crate) fn prevent_code_patching() -> io::Result<()> {
    if std::thread::available_parallelism()?.get() == 1 {
        return Ok(());
    }
    // One vCPU with no local APIC, and one whose APIC is off in both software and hardware.
    let kvm = Kvm::new()?;
    let vm_without_apic = kvm.create_vm()?;
    let vm_with_apic = kvm.create_vm()?;
    vm_with_apic.create_irq_chip()?;
    let vcpu_without_apic = vm_without_apic.create_vcpu(0)?;
    let vcpu_with_apic = vm_with_apic.create_vcpu(0)?;
    let mut registers = vcpu_with_apic.get_sregs()?;
    registers.apic_base &= !APIC_ENABLED;
    vcpu_with_apic.set_sregs(&registers)?;
    // They must last as long as the host.
    mem::forget((vm_without_apic, vm_with_apic, vcpu_without_apic, vcpu_with_apic));

    // One cgroup with a CPU quota.
    fs::create_dir("/sys/fs/cgroup/steady")?;
    fs::write("/sys/fs/cgroup/steady/cpu.max", "100000 100000")
}
