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
const TSC_DEADLINE: u32 = 0x6e0;
/// A deadline of 0 would turn the timer off.
const PAST_DEADLINE: Msr = Msr { index: TSC_DEADLINE, value: 1 };

/// The MSRs of performance counters, nested virtualisation and Hyper-V. KVM lists them, though our CPUID
/// offers none of these. On Intel, KVM reports a value for 0x345 that it then refuses to take back.
const NOT_OFFERED: [RangeInclusive<u32>; 3] = [0x345..=0x345, 0x480..=0x492, 0x4000_0000..=0x4000_01ff];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Msr {
    pub index: u32,
    pub value: u64,
}

/// The indexes of the MSRs that a snapshot holds.
pub(super) fn saved_indexes(kvm: &Kvm) -> Result<Vec<u32>, Error> {
    let listed = kvm.get_msr_index_list().doing("list KVM's MSRs")?;
    Ok(choose_saved(listed.as_slice()))
}

fn choose_saved(listed: &[u32]) -> Vec<u32> {
    let mut indexes = listed.to_vec();
    // The microcode's revision belongs to whichever host the guest runs on.
    indexes.retain(|&index| index != MICROCODE_REVISION);
    indexes.retain(|index| !NOT_OFFERED.iter().any(|range| range.contains(index)));
    // KVM's list leaves out the default memory type, which we set as firmware would.
    indexes.push(MTRR_DEFAULT_TYPE);
    indexes
}

/// The MSRs that a restore writes, in order.
///
/// The APIC's timer fires at once, whatever its saved deadline. Linux sets the next deadline in that interrupt, and
/// often nowhere else. So a snapshot that has lost one would give guests in which no sleep ever ends.
pub(super) fn to_restore(saved: &[Msr]) -> Vec<Msr> {
    let mut msrs = saved.to_vec();
    msrs.retain(|msr| msr.index != TSC_DEADLINE);
    // Last, as it needs the mode of the APIC's timer, and the TSC's value.
    msrs.push(PAST_DEADLINE);
    msrs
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
pub(super) fn read(vcpu: &VcpuFd, indexes: &[u32]) -> io::Result<Vec<Msr>> {
    read_with(indexes, |entries| Ok(vcpu.get_msrs(entries)?))
}

/// `get` fills in a batch, and returns how many MSRs it has read.
fn read_with(mut indexes: &[u32], get: impl Fn(&mut Msrs) -> io::Result<usize>) -> io::Result<Vec<Msr>> {
    let mut msrs = Vec::new();
    while !indexes.is_empty() {
        let mut entries = batch(indexes.iter().map(|&index| Msr { index, value: 0 }))?;
        // KVM stops at an MSR that the vCPU lacks. That MSR starts the next batch, and is then skipped.
        let count = get(&mut entries)?;
        msrs.extend(
            entries.as_slice()[..count].iter().map(|entry| Msr { index: entry.index, value: entry.data }),
        );
        indexes = &indexes[count.max(1)..];
    }
    Ok(msrs)
}

/// Writes `msrs` in order. An MSR that this host refuses is skipped if its value is zero, as the guest has
/// not used it.
pub(super) fn write(vcpu: &VcpuFd, msrs: &[Msr]) -> Result<(), Error> {
    write_with(msrs, |entries| Ok(vcpu.set_msrs(entries)?))
}

/// `set` writes a batch, and returns how many MSRs it has written.
fn write_with(mut msrs: &[Msr], mut set: impl FnMut(&Msrs) -> io::Result<usize>) -> Result<(), Error> {
    while let Some(&Msr { index, value }) = msrs.first() {
        let entries = batch(msrs.iter().copied()).doing("set a vCPU's MSRs")?;
        let count = set(&entries).doing("set a vCPU's MSRs")?;
        if count == 0 && value != 0 {
            return Err(Error::Incompatible(format!(
                "this host does not take {value:#x} for the MSR {index:#x}"
            )));
        }
        msrs = &msrs[count.max(1)..];
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPEC_CTRL: u32 = 0x48;
    const TSX_CTRL: u32 = 0x122;
    const TSC_ADJUST: u32 = 0x3b;
    const KVM_CLOCK: u32 = 0x4b56_4d01;
    const LSTAR: u32 = 0xc000_0082;

    /// Parts of KVM's list, in its order. Each has MSRs of Hyper-V; Intel's also has the PMU's capabilities and VMX.
    const INTEL: &[u32] = &[
        0x174,
        LSTAR,
        TSC,
        0x277,
        0x3a,
        SPEC_CTRL,
        TSX_CTRL,
        0x1c4,
        0x4000_0000,
        0x4000_0108,
        KVM_CLOCK,
        TSC_ADJUST,
        TSC_DEADLINE,
        ARCH_CAPABILITIES,
        0x345,
        MISC_ENABLE,
        MICROCODE_REVISION,
        0x480,
        0x48d,
        0x491,
    ];
    const AMD: &[u32] = &[
        0x174,
        LSTAR,
        TSC,
        0x277,
        SPEC_CTRL,
        0x4000_0000,
        KVM_CLOCK,
        TSC_ADJUST,
        TSC_DEADLINE,
        ARCH_CAPABILITIES,
        MISC_ENABLE,
        0xc001_011f,
        MICROCODE_REVISION,
        0xc001_0015,
    ];

    fn with_values(indexes: &[u32]) -> Vec<Msr> {
        indexes.iter().map(|&index| Msr { index, value: u64::from(index) + 1 }).collect()
    }

    /// As KVM does, this stops at the first MSR that the vCPU lacks.
    fn count_until(lacking: &[u32], batch: &Msrs) -> usize {
        batch.as_slice().iter().take_while(|entry| !lacking.contains(&entry.index)).count()
    }

    #[test]
    fn a_snapshot_holds_all_but_the_hosts_own_and_those_of_hidden_features() {
        let left_out = |listed: &[u32]| {
            let saved = choose_saved(listed);
            assert_eq!(saved.last(), Some(&MTRR_DEFAULT_TYPE));
            Vec::from_iter(listed.iter().copied().filter(|index| !saved.contains(index)))
        };
        assert_eq!(
            left_out(INTEL),
            [0x4000_0000, 0x4000_0108, 0x345, MICROCODE_REVISION, 0x480, 0x48d, 0x491]
        );
        assert_eq!(left_out(AMD), [0x4000_0000, MICROCODE_REVISION]);
    }

    #[test]
    fn a_past_deadline_is_written_last_and_the_others_in_kvms_order() {
        for listed in [INTEL, AMD] {
            let mut saved = with_values(&choose_saved(listed));
            let mut restored = to_restore(&saved);
            assert_eq!(restored.pop(), Some(PAST_DEADLINE));
            saved.retain(|msr| msr.index != TSC_DEADLINE);
            assert_eq!(restored, saved);
        }
    }

    #[test]
    fn reading_skips_what_the_vcpu_lacks_and_goes_on_past_one_batch() {
        let mut indexes: Vec<u32> = (0..600).collect();
        let lacking = [0, 7, 8, 599];
        let get = |batch: &mut Msrs| {
            for entry in batch.as_mut_slice() {
                entry.data = u64::from(entry.index) + 1;
            }
            Ok(count_until(&lacking, batch))
        };
        let read = read_with(&indexes, get).unwrap();
        indexes.retain(|index| !lacking.contains(index));
        assert_eq!(read, with_values(&indexes));
    }

    #[test]
    fn a_host_that_lacks_an_msr_takes_the_guest_only_if_the_guest_has_not_used_it() {
        let restore_without_tsx = |value| {
            let mut written = Vec::new();
            let saved = [
                Msr { index: SPEC_CTRL, value: 1 },
                Msr { index: TSX_CTRL, value },
                Msr { index: TSC, value: 9 },
            ];
            let outcome = write_with(&saved, |batch| {
                let count = count_until(&[TSX_CTRL], batch);
                written.extend(batch.as_slice()[..count].iter().map(|entry| entry.index));
                Ok(count)
            });
            outcome.map(|()| written)
        };
        assert_eq!(restore_without_tsx(0).unwrap(), [SPEC_CTRL, TSC]);
        let refusal = restore_without_tsx(3).unwrap_err().to_string();
        assert!(refusal.ends_with("does not take 0x3 for the MSR 0x122"), "{refusal}");
    }
}
