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
                leaf.ecx &= !WAITPKG;
                leaf.edx &= !(HYBRID | AMX);
            }
            (7, 1) => leaf.eax &= !AMX_FP16,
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

    /// A leaf of the host: its function, its index, and EAX to EDX.
    type Row = (u32, u32, [u32; 4]);

    /// Shaped after a 56-core Sapphire Rapids Xeon with two threads per core.
    const INTEL: &[Row] = &[
        (0, 0, [0x20, 0x756e_6547, 0x6c65_746e, 0x4965_6e69]),
        (1, 0, [0x0008_06f8, 0x2a80_0800, 0x76fa_b223, 0x1f8b_fbff]),
        (4, 0, [0xfc00_4121, 0x02c0_003f, 0x3f, 0]),
        (4, 1, [0xfc00_4122, 0x01c0_003f, 0x3f, 0]),
        (4, 2, [0xfc00_4143, 0x03c0_003f, 0x7ff, 0]),
        (4, 3, [0xfc1f_c163, 0x0380_003f, 0x1_bfff, 4]),
        (4, 4, [0; 4]),
        (6, 0, [4, 0, 0, 0]),
        (7, 0, [2, 0xf1bf_07ab, 0x1a41_5f6e, 0xafc1_4410]),
        (0xa, 0, [0x0830_0802, 0, 0, 0x8603]),
        (0xb, 0, [0, 0, 0, 0x2a]),
        (0xd, 0, [0x6_02e7, 0x2b00, 0x2b00, 0]),
        (0xd, 18, [0x2000, 0xb00, 6, 0]),
        (0x1f, 0, [0, 0, 0, 0x2a]),
        (0x4000_0001, 0, [0x0100_7efb, 0, 0, 0]),
        (0x8000_0001, 0, [0, 0, 0x121, 0x2c10_0800]),
        (0x8000_0007, 0, [0, 0, 0, 0x100]),
        (0x8000_0008, 0, [0x392e, 0x0100_d200, 0, 0]),
    ];

    /// Shaped after a 64-core Milan EPYC with two threads per core.
    const AMD: &[Row] = &[
        (0, 0, [0x10, 0x6874_7541, 0x444d_4163, 0x6974_6e65]),
        (1, 0, [0x00a0_0f11, 0x1180_0800, 0x76fa_3203, 0x078b_fbff]),
        (4, 0, [0; 4]),
        (6, 0, [4, 0, 0, 0]),
        (7, 0, [0, 0x219c_07ab, 0x0040_060c, 0xac00_0010]),
        (0xb, 0, [0, 0, 0, 0x11]),
        (0x4000_0001, 0, [0x0100_7efb, 0, 0, 0]),
        (0x8000_0001, 0, [0x00a0_0f11, 0x4000_0000, 0x00c0_03f7, 0x2fd3_fbff]),
        (0x8000_0008, 0, [0x3030, 0x1302_d205, 0x707f, 0]),
        (0x8000_000a, 0, [1, 8, 0, 0x1001_94bb]),
        (0x8000_001d, 0, [0x4121, 0x01c0_003f, 0x3f, 0]),
        (0x8000_001d, 2, [0x4143, 0x01c0_003f, 0x3ff, 2]),
        (0x8000_001d, 3, [0x3_c163, 0x03c0_003f, 0x7fff, 1]),
        (0x8000_001d, 4, [0; 4]),
        (0x8000_001e, 0, [0x11, 0x108, 0x100, 0]),
    ];

    /// CPUID as the guest would run it.
    fn guest(host: &[Row], vcpu: u32, count: u32) -> impl Fn(u32, u32) -> Leaf {
        let leaf = |&(function, index, [eax, ebx, ecx, edx]): &Row| Leaf {
            function,
            index,
            eax,
            ebx,
            ecx,
            edx,
            ..Leaf::default()
        };
        let table = for_vcpu(&host.iter().map(leaf).collect::<Vec<_>>(), vcpu, count);
        move |function, index| {
            let found: Vec<_> =
                table.iter().filter(|leaf| (leaf.function, leaf.index) == (function, index)).collect();
            assert_eq!(found.len(), 1, "leaf {function:#x}.{index}");
            *found[0]
        }
    }

    #[test]
    fn every_vcpu_is_its_own_core_of_one_package() {
        for host in [INTEL, AMD] {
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
        let cpuid = guest(INTEL, 2, 6);
        assert_eq!([0, 2, 3, 4].map(|index| cpuid(4, index).eax), [0x1c00_0121, 0x1c00_0143, 0x1c01_c163, 0]);
        assert_eq!(cpuid(1, 0).ebx, 0x0208_0800);
        assert_eq!(cpuid(0x1f, 1).eax, 3);
        assert_eq!(cpuid(0x1f, 1).ebx, 6);
        assert_eq!(cpuid(0x8000_0008, 0).ecx, 0);
    }

    #[test]
    fn amd_leaves_agree_with_the_topology() {
        let cpuid = guest(AMD, 2, 6);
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
        let intel = guest(INTEL, 0, 1);
        assert_eq!(intel(1, 0).ecx & (VMX | PDCM), 0);
        assert_eq!(intel(0x8000_0007, 0).edx, 0);
        assert_eq!(intel(0xa, 0).eax, 0);
        assert_eq!(intel(7, 0).edx & AMX, 0);
        assert_eq!(intel(0xd, 0).eax, 0x2e7);
        assert_eq!(intel(0x4000_0001, 0).eax, 0x0100_3aeb);
        let amd = guest(AMD, 0, 1);
        assert_eq!(amd(0x8000_0001, 0).ecx & (SVM | PERFCTR_CORE), 0);
        assert_eq!(amd(0x8000_000a, 0).edx, 0);
        assert_eq!(amd(0x4000_0001, 0).eax, 0x0100_3aeb);
    }

    #[test]
    fn the_timer_needs_no_calibration_and_mitigation_bits_pass_through() {
        for cpuid in [guest(INTEL, 0, 1), guest(AMD, 0, 1)] {
            assert_eq!(cpuid(1, 0).ecx & (TSC_DEADLINE | HYPERVISOR), TSC_DEADLINE | HYPERVISOR);
            assert_eq!(cpuid(6, 0).eax, ARAT);
            assert_eq!(cpuid(7, 0).edx & 0xac00_0000, 0xac00_0000);
        }
    }
}
