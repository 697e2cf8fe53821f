//! What KVM offers on several CPUs, for the tests of what we make of that. None was read from a host of ours.
//!
//! The feature words of Cascade Lake, Ice Lake and Granite Rapids are those that Firecracker's project has recorded on
//! such hosts. The bits and leaves that it hides from its guests, and the other tables, are made up in their likeness.

use kvm_bindings::kvm_cpuid_entry2 as Leaf;

/// A leaf of the host: its function, its index, and EAX to EDX.
pub(super) type Row = (u32, u32, [u32; 4]);

pub(super) fn leaves(host: &[Row]) -> Vec<Leaf> {
    let leaf = |&(function, index, [eax, ebx, ecx, edx]): &Row| Leaf {
        function,
        index,
        eax,
        ebx,
        ecx,
        edx,
        ..Leaf::default()
    };
    host.iter().map(leaf).collect()
}

pub(super) const INTEL: [&[Row]; 5] = [CASCADE_LAKE, ICE_LAKE, SAPPHIRE_RAPIDS, GRANITE_RAPIDS, ALDER_LAKE];

/// It has MPX, and only the older leaf of topology.
pub(super) const CASCADE_LAKE: &[Row] = &[
    (0, 0, [0x16, 0x756e_6547, 0x6c65_746e, 0x4965_6e69]),
    (1, 0, [0x0005_0657, 0x0b40_0800, 0x76fa_b223, 0x0f8b_fbff]),
    (4, 0, [0x7c00_4121, 0x01c0_003f, 0x3f, 0]),
    (4, 3, [0x7c0f_c163, 0x0280_003f, 0xcfff, 5]),
    (6, 0, [4, 0, 0, 0]),
    (7, 0, [0, 0xd19f_67eb, 0x80c, 0xac00_0400]),
    (0xa, 0, [0x0730_0402, 0, 0, 0x8603]),
    (0xb, 0, [0, 0, 0, 0x0b]),
    (0xd, 0, [0x2ff, 0xa88, 0xa88, 0]),
    (0xd, 1, [0xf, 0xa08, 0, 0]),
    (0x4000_0001, 0, [0x0100_7efb, 0, 0, 0]),
    (0x8000_0001, 0, [0, 0, 0x121, 0x2c10_0800]),
    (0x8000_0007, 0, [0, 0, 0, 0x100]),
    (0x8000_0008, 0, [0x302e, 0x0100_d000, 0, 0]),
];

pub(super) const ICE_LAKE: &[Row] = &[
    (0, 0, [0x1b, 0x756e_6547, 0x6c65_746e, 0x4965_6e69]),
    (1, 0, [0x0006_06a6, 0x1380_0800, 0x76fa_b227, 0x0fab_fbff]),
    (4, 0, [0xfc00_4121, 0x02c0_003f, 0x3f, 0]),
    (4, 3, [0xfc1f_c163, 0x02c0_003f, 0x1_1fff, 4]),
    (6, 0, [4, 0, 0, 0]),
    (7, 0, [2, 0xf1bf_27eb, 0x0041_5f4e, 0xac00_0410]),
    (7, 2, [0, 0, 0, 1]),
    (0xa, 0, [0x0830_0802, 0, 0, 0x8603]),
    (0xb, 0, [0, 0, 0, 0x13]),
    (0xd, 0, [0x2e7, 0xa88, 0xa88, 0]),
    (0xd, 1, [0xf, 0x988, 0, 0]),
    (0x4000_0001, 0, [0x0100_7efb, 0, 0, 0]),
    (0x8000_0001, 0, [0, 0, 0x121, 0x2c10_0800]),
    (0x8000_0007, 0, [0, 0, 0, 0x100]),
    (0x8000_0008, 0, [0x392e, 0x0100_d200, 0, 0]),
];

/// 56 cores with two threads each.
pub(super) const SAPPHIRE_RAPIDS: &[Row] = &[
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

/// Under Linux 6.18, which offers shadow stacks. Here it has AMX's complex numbers too.
pub(super) const GRANITE_RAPIDS: &[Row] = &[
    (0, 0, [0x24, 0x756e_6547, 0x6c65_746e, 0x4965_6e69]),
    (1, 0, [0x000a_06d1, 0x41ff_0800, 0x76fa_b227, 0x0fab_fbff]),
    (4, 0, [0xfc00_4121, 0x02c0_003f, 0x3f, 0]),
    (4, 3, [0xfc3f_c163, 0x03c0_003f, 0x7_7fff, 4]),
    (6, 0, [4, 0, 0, 0]),
    (7, 0, [2, 0xf1bf_27eb, 0x1b41_5fee, 0xbfd1_4410]),
    (7, 1, [0x0020_1c30, 0, 0, 0x8_4100]),
    (7, 2, [0, 0, 0, 0x3f]),
    (0xa, 0, [0x0830_0802, 0, 0, 0x8603]),
    (0xb, 0, [0, 0, 0, 0x41]),
    (0xd, 0, [0x6_02e7, 0x2b00, 0x2b00, 0]),
    (0xd, 1, [0x1f, 0x2a00, 0x1800, 0]),
    (0xd, 17, [0x40, 0xac0, 2, 0]),
    (0xd, 18, [0x2000, 0xb00, 6, 0]),
    (0x1d, 1, [0x0400_2000, 0x8_0040, 0x10, 0]),
    (0x1e, 0, [0, 0x4010, 0, 0]),
    (0x1f, 0, [0, 0, 0, 0x41]),
    (0x4000_0001, 0, [0x0100_7efb, 0, 0, 0]),
    (0x8000_0001, 0, [0, 0, 0x121, 0x2c10_0800]),
    (0x8000_0007, 0, [0, 0, 0, 0x100]),
    (0x8000_0008, 0, [0x34_3934, 0x4100_d200, 0, 0]),
];

/// A desktop's CPU with two kinds of core, as seen from a small core, four of which share a level 2 cache.
pub(super) const ALDER_LAKE: &[Row] = &[
    (0, 0, [0x20, 0x756e_6547, 0x6c65_746e, 0x4965_6e69]),
    (1, 0, [0x0009_0672, 0x4280_0800, 0x76fa_b223, 0x0f8b_fbff]),
    (4, 0, [0xfc00_0121, 0x01c0_003f, 0x3f, 0]),
    (4, 2, [0xfc01_c143, 0x03c0_003f, 0x7ff, 0]),
    (4, 3, [0xfc1f_c163, 0x02c0_003f, 0x9fff, 4]),
    (6, 0, [4, 0, 0, 0]),
    (7, 0, [1, 0x219c_07ab, 0x1840_072c, 0xac00_c410]),
    (0xa, 0, [0; 4]),
    (0xb, 0, [0, 0, 0, 0x42]),
    (0xd, 0, [0x207, 0xa88, 0xa88, 0]),
    (0x1a, 0, [0x2000_0001, 0, 0, 0]),
    (0x1f, 0, [0, 0, 0, 0x42]),
    (0x4000_0001, 0, [0x0100_7efb, 0, 0, 0]),
    (0x8000_0001, 0, [0, 0, 0x121, 0x2c10_0800]),
    (0x8000_0007, 0, [0, 0, 0, 0x100]),
    (0x8000_0008, 0, [0x302e, 0x0100_d000, 0, 0]),
];

/// An EPYC of 64 cores with two threads each.
pub(super) const MILAN: &[Row] = &[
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
