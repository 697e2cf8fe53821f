//! Reads and writes a vCPU's model-specific registers (MSRs), and chooses those that a snapshot holds.

use std::io;
use std::ops::RangeInclusive;

use kvm_bindings::{KVM_MAX_MSR_ENTRIES, Msrs, kvm_msr_entry};
use kvm_ioctls::{Kvm, VcpuFd};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::error::Doing;

pub(super) const TSC: u32 = 0x10;
const MICROCODE_REVISION: u32 = 0x8b;
/// Tells a guest which of the CPU's vulnerabilities it need not mitigate.
pub(super) const ARCH_CAPABILITIES: u32 = 0x10a;
pub(super) const MISC_ENABLE: u32 = 0x1a0;
pub(super) const MTRR_DEFAULT_TYPE: u32 = 0x2ff;
pub(super) const TSC_DEADLINE: u32 = 0x6e0;

/// The MSRs of performance counters, nested virtualisation and Hyper-V. KVM lists them, though our CPUID
/// offers none of these. On Intel, KVM reports a value for 0x345 that it then refuses to take back.
const NOT_OFFERED: [RangeInclusive<u32>; 3] = [0x345..=0x345, 0x480..=0x492, 0x4000_0000..=0x4000_01ff];

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Msr {
    pub index: u32,
    pub value: u64,
}

/// The indexes of the MSRs that a snapshot holds.
pub(super) fn saved_indexes(kvm: &Kvm) -> Result<Vec<u32>, Error> {
    let listed = kvm.get_msr_index_list().doing("list KVM's MSRs")?;
    let mut indexes = listed.as_slice().to_vec();
    // The microcode's revision belongs to whichever host the guest runs on.
    indexes.retain(|&index| index != MICROCODE_REVISION);
    indexes.retain(|index| !NOT_OFFERED.iter().any(|range| range.contains(index)));
    // KVM's list leaves out the default memory type, which we set as firmware would.
    indexes.push(MTRR_DEFAULT_TYPE);
    Ok(indexes)
}

/// As many of `msrs` as fit in one ioctl.
pub(super) fn batch(msrs: impl Iterator<Item = Msr>) -> io::Result<Msrs> {
    let entries: Vec<_> = msrs
        .take(KVM_MAX_MSR_ENTRIES - 1)
        .map(|msr| kvm_msr_entry { index: msr.index, data: msr.value, ..Default::default() })
        .collect();
    Msrs::from_entries(&entries).map_err(io::Error::other)
}

/// Reads the MSRs at `indexes`, and leaves out those that this vCPU lacks.
pub(super) fn read(vcpu: &VcpuFd, mut indexes: &[u32]) -> io::Result<Vec<Msr>> {
    let mut msrs = Vec::new();
    while !indexes.is_empty() {
        let mut entries = batch(indexes.iter().map(|&index| Msr { index, value: 0 }))?;
        // KVM stops at an MSR that the vCPU lacks. That MSR starts the next batch, and is then skipped.
        let count = vcpu.get_msrs(&mut entries)?;
        msrs.extend(
            entries.as_slice()[..count].iter().map(|entry| Msr { index: entry.index, value: entry.data }),
        );
        indexes = &indexes[count.max(1)..];
    }
    Ok(msrs)
}

/// Writes `msrs` in order. An MSR that this host refuses is skipped if its value is zero, as the guest has
/// not used it.
pub(super) fn write(vcpu: &VcpuFd, mut msrs: &[Msr]) -> Result<(), Error> {
    while let Some(&Msr { index, value }) = msrs.first() {
        let entries = batch(msrs.iter().copied()).doing("set a vCPU's MSRs")?;
        let count = vcpu.set_msrs(&entries).doing("set a vCPU's MSRs")?;
        if count == 0 && value != 0 {
            return Err(Error::Incompatible(format!(
                "this host does not take {value:#x} for the MSR {index:#x}"
            )));
        }
        msrs = &msrs[count.max(1)..];
    }
    Ok(())
}
