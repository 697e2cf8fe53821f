//! Keeps the emulated host's kernel from patching its own code while guests run.
//!
//! Linux rewrites itself whenever the first or the last user of some features comes or goes, and with
//! several CPUs QEMU now and then runs a stale copy of that code. So each such feature gets a lasting user.

use std::{fs, io, mem};

use kvm_ioctls::Kvm;

const APIC_ENABLED: u64 = 1 << 11;

pub(crate) fn hold_code_still() -> io::Result<()> {
    if std::thread::available_parallelism()?.get() == 1 {
        return Ok(());
    }
    // One vCPU with no local APIC, and one whose APIC is off in both software and hardware.
    let kvm = Kvm::new()?;
    let (without, with) = (kvm.create_vm()?, kvm.create_vm()?);
    with.create_irq_chip()?;
    let vcpus = [without.create_vcpu(0)?, with.create_vcpu(0)?];
    let mut registers = vcpus[1].get_sregs()?;
    registers.apic_base &= !APIC_ENABLED;
    vcpus[1].set_sregs(&registers)?;
    mem::forget((without, with, vcpus));

    fs::create_dir("/sys/fs/cgroup/steady")?;
    fs::write("/sys/fs/cgroup/steady/cpu.max", "100000 100000")
}
