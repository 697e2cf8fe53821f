//! Whether this host's CPU can run a guest that was started on another.

use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2 as Leaf};
use kvm_ioctls::Kvm;
use serde::{Deserialize, Serialize};

use self::Register::{Eax, Ebx, Ecx, Edx};
use super::cpuid;
use super::msr::{self, ARCH_CAPABILITIES, Msr};
use crate::Error;
use crate::error::Doing;

#[derive(Clone, Copy, Debug)]
enum Register {
    Eax,
    Ebx,
    Ecx,
    Edx,
}

/// One register of one CPUID leaf.
#[derive(Clone, Copy)]
struct Word {
    function: u32,
    index: u32,
    register: Register,
}

impl Word {
    const fn new(function: u32, index: u32, register: Register) -> Self {
        Self { function, index, register }
    }

    /// A leaf that `table` lacks reads as zero.
    fn read(self, table: &[Leaf]) -> u32 {
        let found = table.iter().find(|leaf| leaf.function == self.function && leaf.index == self.index);
        let Some(leaf) = found else { return 0 };
        match self.register {
            Eax => leaf.eax,
            Ebx => leaf.ebx,
            Ecx => leaf.ecx,
            Edx => leaf.edx,
        }
    }

    /// The usual name of a feature that often differs between hosts, or else the bit's place in CPUID.
    fn feature_name(self, bit: u32) -> String {
        let Self { function, index, register } = self;
        let name = match (function, index, register, bit) {
            (1, 0, Ecx, 12) => "fma",
            (1, 0, Ecx, 25) => "aes",
            (1, 0, Ecx, 28) => "avx",
            (7, 0, Ebx, 5) => "avx2",
            (7, 0, Ebx, 9) => "erms",
            (7, 0, Ebx, 11) => "rtm",
            (7, 0, Ebx, 14) => "mpx",
            (7, 0, Ebx, 16) => "avx512f",
            (7, 0, Ebx, 29) => "sha",
            (7, 0, Ecx, 3) => "pku",
            (7, 0, Ecx, 16) => "la57",
            (7, 0, Edx, 4) => "fsrm",
            (0xd, 1, Eax, 3) => "xsaves",
            _ => {
                let register = format!("{register:?}").to_uppercase();
                return format!("CPUID {function:#x}.{index} {register} bit {bit}");
            }
        };
        name.to_owned()
    }
}

/// The registers whose bits are features. Their order is part of `worker::cpu_identity`.
const FEATURE_WORDS: [Word; 16] = [
    Word::new(1, 0, Ecx),
    Word::new(1, 0, Edx),
    Word::new(7, 0, Ebx),
    Word::new(7, 0, Ecx),
    Word::new(7, 0, Edx),
    Word::new(7, 1, Eax),
    Word::new(7, 1, Edx),
    Word::new(0xd, 0, Eax),
    Word::new(0xd, 1, Eax),
    Word::new(0x4000_0001, 0, Eax),
    Word::new(0x8000_0001, 0, Ecx),
    Word::new(0x8000_0001, 0, Edx),
    Word::new(0x8000_0008, 0, Ebx),
    Word::new(0x8000_0021, 0, Eax),
    Word::new(0x8000_0021, 0, Ecx),
    Word::new(7, 2, Edx),
];

/// Most bits of `ARCH_CAPABILITIES` say that the CPU is immune to a vulnerability. RSBA and RRSBA say that
/// it is vulnerable.
const VULNERABLE_BITS: u64 = 1 << 2 | 1 << 19;

/// This host's value of the MSR `ARCH_CAPABILITIES`.
pub(crate) fn host_arch_capabilities(kvm: &Kvm) -> Result<u64, Error> {
    let wanted = Msr { index: ARCH_CAPABILITIES, value: 0 };
    let mut msrs = msr::batch(std::iter::once(wanted)).doing("list an MSR")?;
    kvm.get_msrs(&mut msrs).doing("read the CPU's immunities")?;
    Ok(msrs.as_slice()[0].data)
}

/// Refuses a host that lacks an immunity in the guest's saved `ARCH_CAPABILITIES`. KVM itself accepts any
/// value, and the guest would then run without mitigations that this host needs.
pub(super) fn check_immunities(guest: u64, host: u64) -> Result<(), Error> {
    let lost = (guest ^ VULNERABLE_BITS) & !(host ^ VULNERABLE_BITS);
    if lost != 0 {
        return Err(Error::Incompatible(format!(
            "this host's CPU lacks the immunities {lost:#x} of ARCH_CAPABILITIES"
        )));
    }
    Ok(())
}

/// A CPU as a guest sees it.
pub(crate) struct Features {
    pub vendor: String,
    /// The value of each register in `FEATURE_WORDS`.
    pub words: [u32; FEATURE_WORDS.len()],
}

/// The CPUID leaves that KVM supported when the guest booted. Each vCPU's CPUID is derived from them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CpuModel(pub(super) Vec<Leaf>);

impl CpuModel {
    pub(crate) fn of_host(kvm: &Kvm) -> Result<Self, Error> {
        let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).doing("read KVM's CPU features")?;
        Ok(Self(supported.as_slice().to_vec()))
    }

    pub(crate) fn features(&self) -> Features {
        let table = cpuid::for_vcpu(&self.0, 0, 1);
        let vendor = [Ebx, Edx, Ecx].map(|register| Word::new(0, 0, register).read(&table).to_le_bytes());
        Features {
            vendor: vendor.as_flattened().escape_ascii().to_string(),
            words: FEATURE_WORDS.map(|word| word.read(&table)),
        }
    }

    /// Fails, and names the features, if a guest of this model may be using any that `host` lacks.
    pub(super) fn check_against(&self, host: &Self) -> Result<(), Error> {
        let wanted = self.features();
        let offered = host.features();
        if wanted.vendor != offered.vendor {
            return Err(Error::Incompatible(format!(
                "it was taken on a CPU by {}, and this one is by {}",
                wanted.vendor, offered.vendor
            )));
        }
        let mut lacking = Vec::new();
        for (position, word) in FEATURE_WORDS.iter().enumerate() {
            let missing = wanted.words[position] & !offered.words[position];
            for bit in 0..u32::BITS {
                if missing & (1 << bit) != 0 {
                    lacking.push(word.feature_name(bit));
                }
            }
        }
        if !lacking.is_empty() {
            return Err(Error::Incompatible(format!("this host's CPU lacks {}", lacking.join(", "))));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::x86_64::test_hosts::{CASCADE_LAKE, GRANITE_RAPIDS, ICE_LAKE, INTEL, MILAN, Row, leaves};

    fn model(vendor: &[u8; 4], leaf_7_ebx: u32) -> CpuModel {
        let vendor = Leaf { ebx: u32::from_le_bytes(*vendor), ..Leaf::default() };
        CpuModel(vec![vendor, Leaf { function: 7, ebx: leaf_7_ebx, ..Leaf::default() }])
    }

    #[test]
    fn a_guest_moves_only_to_a_cpu_that_is_no_more_vulnerable() {
        let immune_to_gds = 1 << 26;
        let has_rsba = 1 << 2;
        check_immunities(has_rsba, immune_to_gds).unwrap();
        assert!(check_immunities(immune_to_gds, 0).unwrap_err().to_string().contains("0x4000000"));
        assert!(check_immunities(0, has_rsba).is_err());
    }

    #[test]
    fn between_intels_generations_a_refusal_names_what_is_lacking() {
        let check = |from: &[Row], to: &[Row]| CpuModel(leaves(from)).check_against(&CpuModel(leaves(to)));
        let refusal = |from: &[Row], to: &[Row]| check(from, to).unwrap_err().to_string();
        for host in INTEL {
            check(host, host).unwrap();
            assert!(refusal(host, MILAN).contains("by GenuineIntel, and this one is by AuthenticAMD"));
        }
        check(ICE_LAKE, GRANITE_RAPIDS).unwrap();
        assert!(refusal(ICE_LAKE, CASCADE_LAKE).contains("sha"));
        // A newer CPU may have dropped a feature.
        assert!(refusal(CASCADE_LAKE, ICE_LAKE).contains("lacks mpx"));

        let cascade_lake = 0x0c0a_a0eb;
        let ice_lake = 0x0c02_a0eb;
        check_immunities(cascade_lake, ice_lake).unwrap();
        assert!(check_immunities(ice_lake, cascade_lake).unwrap_err().to_string().contains("0x80000 "));
    }

    #[test]
    fn a_guest_moves_only_to_a_cpu_of_its_vendor_with_all_its_features() {
        let old = model(b"Auth", 1 << 5);
        let new = model(b"Auth", 1 << 5 | 1 << 16 | 1 << 17);
        old.check_against(&new).unwrap();
        let refusal = new.check_against(&old).unwrap_err().to_string();
        assert!(refusal.ends_with("lacks avx512f, CPUID 0x7.0 EBX bit 17"), "{refusal}");
        assert!(old.check_against(&model(b"Genu", !0)).unwrap_err().to_string().contains("by Genu"));
    }
}
