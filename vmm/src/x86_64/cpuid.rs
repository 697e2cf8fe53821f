//! What CPUID tells a vCPU: the host's features, in one package of single-threaded cores.

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2 as Leaf};

const TOPOLOGY_LEAVES: [u32; 2] = [0xb, 0x1f];

// Leaf 1.
const MONITOR: u32 = 1 << 3;
const VMX: u32 = 1 << 5;
const PDCM: u32 = 1 << 15;
const TSC_DEADLINE: u32 = 1 << 24;
const HYPERVISOR: u32 = 1 << 31;
const HTT: u32 = 1 << 28;
// Leaf 6.
const ARAT: u32 = 1 << 2;
// Leaf 7. AMX's registers would outgrow the 4 KiB of XSAVE state that KVM gives by default.
const WAITPKG: u32 = 1 << 5;
const HYBRID: u32 = 1 << 15;
const AMX: u32 = 1 << 22 | 1 << 24 | 1 << 25;
const AMX_FP16: u32 = 1 << 21;
const AMX_COMPLEX: u32 = 1 << 8;
// The shadow stack's pointer is in none of the registers that a snapshot holds.
const SHADOW_STACK: u32 = 1 << 7;
// Leaf 0xd.
const AMX_STATE: u32 = 1 << 17 | 1 << 18;
// Leaf 0x4000_0001. With these, a guest could be waiting for a page at the moment of a snapshot.
const ASYNC_PAGE_FAULTS: u32 = 1 << 4 | 1 << 10 | 1 << 14;
// Leaf 0x8000_0001.
const CMP_LEGACY: u32 = 1 << 1;
const SVM: u32 = 1 << 2;
const PERFCTR_CORE: u32 = 1 << 23;
// Leaf 0x8000_0007. With it Linux prefers the raw TSC to kvmclock, and drifts on a host with another rate.
const INVARIANT_TSC: u32 = 1 << 8;

/// Turns what KVM supports into the table for vCPU `index` of `count`.
/// Nested virtualisation and performance counters are hidden, as they only widen what a guest can attack.
pub(super) fn for_vcpu(supported: &[Leaf], index: u32, count: u32) -> Vec<Leaf> {
    let names_amd =
        |leaf: &Leaf| leaf.function == 0 && [*b"Auth", *b"Hygo"].contains(&leaf.ebx.to_le_bytes());
    let amd = supported.iter().any(names_amd);
    // The number of APIC IDs that the package reserves.
    let ids = count.next_power_of_two();
    let several = count > 1;

    let mut table: Vec<Leaf> =
        supported.iter().filter(|leaf| !TOPOLOGY_LEAVES.contains(&leaf.function)).copied().collect();
    for leaf in &mut table {
        match (leaf.function, leaf.index) {
            (1, _) => {
                let logical_cpus = if amd { count } else { ids };
                leaf.ebx = index << 24 | logical_cpus << 16 | leaf.ebx & 0xffff;
                leaf.ecx = leaf.ecx & !(MONITOR | VMX | PDCM) | TSC_DEADLINE | HYPERVISOR;
                leaf.edx = leaf.edx & !HTT | if several { HTT } else { 0 };
            }
            (4, _) if is_cache(leaf) => leaf.eax = (ids - 1) << 26 | cache_sharing(leaf, ids),
            (6, _) => set_registers(leaf, [ARAT, 0, 0, 0]),
            (7, 0) => {
                leaf.ecx &= !(WAITPKG | SHADOW_STACK);
                leaf.edx &= !(HYBRID | AMX);
            }
            (7, 1) => {
                leaf.eax &= !AMX_FP16;
                leaf.edx &= !AMX_COMPLEX;
            }
            (0xd, 0) => leaf.eax &= !AMX_STATE,
            // Performance counters, hybrid cores, AMX and SVM.
            (0xa | 0x1a | 0x1d | 0x1e | 0x8000_000a | 0x8000_0022, _) | (0xd, 17 | 18) => {
                set_registers(leaf, [0; 4])
            }
            (0x4000_0001, _) => leaf.eax &= !ASYNC_PAGE_FAULTS,
            (0x8000_0001, _) => {
                leaf.ecx = leaf.ecx & !(CMP_LEGACY | SVM | PERFCTR_CORE)
                    | if amd && several { CMP_LEGACY } else { 0 };
            }
            (0x8000_0007, _) => leaf.edx &= !INVARIANT_TSC,
            (0x8000_0008, _) if amd => leaf.ecx = ids.ilog2() << 12 | (count - 1),
            (0x8000_001d, _) if is_cache(leaf) => leaf.eax = cache_sharing(leaf, count),
            (0x8000_001e, _) => set_registers(leaf, [index, index, 0, 0]),
            _ => {}
        }
    }
    for function in TOPOLOGY_LEAVES {
        if supported.iter().any(|leaf| leaf.function == function) {
            table.extend(topology(function, index, count));
        }
    }
    table
}

/// The subleaves of a topology leaf: the thread level, the core level, and the end of the list.
fn topology(function: u32, apic_id: u32, count: u32) -> [Leaf; 3] {
    const THREAD_LEVEL: u32 = 1 << 8;
    const CORE_LEVEL: u32 = 2 << 8;
    let base = Leaf { function, flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX, edx: apic_id, ..Leaf::default() };
    // EAX is the APIC ID's shift to the next level, EBX the number of CPUs, and ECX the type and index.
    [
        Leaf { index: 0, eax: 0, ebx: 1, ecx: THREAD_LEVEL, ..base },
        Leaf { index: 1, eax: count.next_power_of_two().ilog2(), ebx: count, ecx: CORE_LEVEL | 1, ..base },
        Leaf { index: 2, eax: 0, ebx: 0, ecx: 2, ..base },
    ]
}

fn set_registers(leaf: &mut Leaf, registers: [u32; 4]) {
    [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] = registers;
}

fn is_cache(leaf: &Leaf) -> bool {
    leaf.eax & 0x1f != 0
}

/// A cache leaf's EAX, changed so that `cpus` CPUs share the level 3 cache and none share a lower level.
fn cache_sharing(leaf: &Leaf, cpus: u32) -> u32 {
    let level = leaf.eax >> 5 & 7;
    let others = if level >= 3 { cpus - 1 } else { 0 };
    others << 14 | leaf.eax & 0x3fff
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::x86_64::test_hosts::*;

    /// CPUID as the guest would run it.
    fn guest(host: &[Row], vcpu: u32, count: u32) -> impl Fn(u32, u32) -> Leaf {
        let table = for_vcpu(&leaves(host), vcpu, count);
        move |function, index| {
            let found: Vec<_> =
                table.iter().filter(|leaf| (leaf.function, leaf.index) == (function, index)).collect();
            assert_eq!(found.len(), 1, "leaf {function:#x}.{index}");
            *found[0]
        }
    }

    #[test]
    fn every_vcpu_is_its_own_core_of_one_package() {
        for host in INTEL.into_iter().chain([MILAN]) {
            for (vcpu, count) in (1..=32).flat_map(|count| (0..count).map(move |vcpu| (vcpu, count))) {
                let cpuid = guest(host, vcpu, count);
                assert_eq!(cpuid(1, 0).ebx >> 24, vcpu);
                assert_eq!(cpuid(1, 0).edx & HTT != 0, count > 1);
                let [threads, cores, end] = [0, 1, 2].map(|level| cpuid(0xb, level));
                assert_eq!(threads.eax, 0);
                assert_eq!(threads.ebx, 1);
                assert_eq!(threads.ecx, 0x100);
                assert_eq!(threads.edx, vcpu);
                assert_eq!(vcpu >> cores.eax, 0);
                assert_eq!(cores.ebx, count);
                assert_eq!(cores.ecx, 0x201);
                assert_eq!(end.ebx, 0);
                assert_eq!(end.ecx, 2);
            }
        }
    }

    #[test]
    fn intel_cores_share_only_the_last_cache() {
        let cpuid = guest(SAPPHIRE_RAPIDS, 2, 6);
        assert_eq!([0, 2, 3, 4].map(|index| cpuid(4, index).eax), [0x1c00_0121, 0x1c00_0143, 0x1c01_c163, 0]);
        assert_eq!(cpuid(1, 0).ebx, 0x0208_0800);
        assert_eq!(cpuid(0x1f, 1).eax, 3);
        assert_eq!(cpuid(0x1f, 1).ebx, 6);
        assert_eq!(cpuid(0x8000_0008, 0).ecx, 0);
    }

    #[test]
    fn a_guest_is_offered_no_state_that_a_snapshot_lacks() {
        let cpuid = guest(GRANITE_RAPIDS, 0, 1);
        // Without WAITPKG and shadow stacks, and without each part of AMX.
        assert_eq!(cpuid(7, 0).ecx, 0x1b41_5f4e);
        assert_eq!(cpuid(7, 0).edx, 0xbc91_4410);
        assert_eq!(cpuid(7, 1).eax, 0x1c30);
        assert_eq!(cpuid(7, 1).edx, 0x8_4000);
        assert_eq!(cpuid(0xd, 0).eax, 0x2e7);
        for (function, index) in [(0xd, 17), (0xd, 18), (0x1d, 1), (0x1e, 0)] {
            let leaf = cpuid(function, index);
            assert_eq!(leaf.eax | leaf.ebx | leaf.ecx | leaf.edx, 0, "leaf {function:#x}.{index}");
        }
    }

    #[test]
    fn on_a_hybrid_cpu_all_cores_look_alike() {
        let cpuid = guest(ALDER_LAKE, 3, 4);
        assert_eq!(cpuid(7, 0).edx, 0xac00_4410);
        assert_eq!(cpuid(0x1a, 0).eax, 0);
        assert_eq!(cpuid(4, 2).eax, 0x0c00_0143);
    }

    #[test]
    fn a_cpu_without_the_newer_leaf_of_topology_is_given_none() {
        assert!(for_vcpu(&leaves(CASCADE_LAKE), 0, 2).iter().all(|leaf| leaf.function != 0x1f));
    }

    #[test]
    fn amd_leaves_agree_with_the_topology() {
        let cpuid = guest(MILAN, 2, 6);
        assert_eq!([0, 2, 3, 4].map(|index| cpuid(0x8000_001d, index).eax), [0x121, 0x143, 0x1_4163, 0]);
        assert_eq!(cpuid(1, 0).ebx, 0x0206_0800);
        assert_eq!(cpuid(0x8000_0008, 0).ecx, 0x3005);
        let identity = cpuid(0x8000_001e, 0);
        assert_eq!(identity.eax, 2);
        assert_eq!(identity.ebx, 2);
        assert_eq!(identity.ecx, 0);
    }

    #[test]
    fn nesting_counters_amx_and_async_page_faults_are_hidden() {
        for host in INTEL {
            let intel = guest(host, 0, 1);
            assert_eq!(intel(1, 0).ecx & (VMX | PDCM), 0);
            assert_eq!(intel(0x8000_0007, 0).edx, 0);
            assert_eq!(intel(0xa, 0).eax, 0);
            assert_eq!(intel(7, 0).edx & AMX, 0);
            assert_eq!(intel(0x4000_0001, 0).eax, 0x0100_3aeb);
        }
        assert_eq!(guest(SAPPHIRE_RAPIDS, 0, 1)(0xd, 0).eax, 0x2e7);
        let amd = guest(MILAN, 0, 1);
        assert_eq!(amd(0x8000_0001, 0).ecx & (SVM | PERFCTR_CORE), 0);
        assert_eq!(amd(0x8000_000a, 0).edx, 0);
        assert_eq!(amd(0x4000_0001, 0).eax, 0x0100_3aeb);
    }

    #[test]
    fn the_timer_needs_no_calibration_and_mitigation_bits_pass_through() {
        for host in INTEL.into_iter().chain([MILAN]) {
            let cpuid = guest(host, 0, 1);
            assert_eq!(cpuid(1, 0).ecx & (TSC_DEADLINE | HYPERVISOR), TSC_DEADLINE | HYPERVISOR);
            assert_eq!(cpuid(6, 0).eax, ARAT);
            assert_eq!(cpuid(7, 0).edx & 0xac00_0000, 0xac00_0000);
        }
    }
}
