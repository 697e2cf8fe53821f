//! Whether this host's CPU can run a guest that was started on another.

use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2 as Leaf};
use kvm_ioctls::Kvm;
use serde::{Deserialize, Serialize};

use super::cpuid;
use crate::Error;
use crate::error::Doing;

/// The registers that list features, by leaf, subleaf and number from EAX.
const FEATURE_WORDS: [(u32, u32, usize); 16] = [
    (1, 0, 2),
    (1, 0, 3),
    (7, 0, 1),
    (7, 0, 2),
    (7, 0, 3),
    (7, 1, 0),
    (7, 1, 3),
    (0xd, 0, 0),
    (0xd, 1, 0),
    (0x4000_0001, 0, 0),
    (0x8000_0001, 0, 2),
    (0x8000_0001, 0, 3),
    (0x8000_0008, 0, 1),
    (0x8000_0021, 0, 0),
    (0x8000_0021, 0, 2),
    (7, 2, 3),
];

/// Those that most often set hosts apart, by their word above and their bit.
const NAMES: [(usize, u32, &str); 12] = [
    (0, 12, "fma"),
    (0, 25, "aes"),
    (0, 28, "avx"),
    (2, 5, "avx2"),
    (2, 9, "erms"),
    (2, 11, "rtm"),
    (2, 16, "avx512f"),
    (2, 29, "sha"),
    (3, 3, "pku"),
    (3, 16, "la57"),
    (4, 4, "fsrm"),
    (8, 3, "xsaves"),
];

/// The MSR that tells a guest which of the CPU's vulnerabilities it need not mitigate.
pub(super) const ARCH_CAPABILITIES: u32 = 0x10a;
/// Its bits RSBA and RRSBA, for which it is better to be clear.
const FLAWS: u64 = 1 << 2 | 1 << 19;

/// This host's value of that MSR.
pub(crate) fn immunities(kvm: &Kvm) -> Result<u64, Error> {
    let mut msrs = super::state::batch([(ARCH_CAPABILITIES, 0)].into_iter()).doing("list an MSR")?;
    kvm.get_msrs(&mut msrs).doing("read the CPU's immunities").map(|_| msrs.as_slice()[0].data)
}

/// KVM itself takes any value, and the guest would go on without mitigations that this host needs.
pub(super) fn check_immunities(believed: u64, hosts: u64) -> Result<(), Error> {
    match (believed ^ FLAWS) & !(hosts ^ FLAWS) {
        0 => Ok(()),
        lost => Err(Error::Incompatible(format!(
            "this host's CPU lacks the immunities {lost:#x} of ARCH_CAPABILITIES"
        ))),
    }
}

/// What KVM supported when the guest booted, from which each vCPU's CPUID follows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CpuModel(pub(super) Vec<Leaf>);

impl CpuModel {
    pub(crate) fn of_host(kvm: &Kvm) -> Result<Self, Error> {
        let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).doing("read KVM's CPU features")?;
        Ok(Self(supported.as_slice().to_vec()))
    }

    /// The vendor, and each feature word as a guest sees it.
    pub(crate) fn features(&self) -> (String, [u32; FEATURE_WORDS.len()]) {
        let table = cpuid::for_vcpu(&self.0, 0, 1);
        let registers = |function, index| {
            let leaf = table.iter().find(|leaf| (leaf.function, leaf.index) == (function, index));
            leaf.map_or([0; 4], |leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
        };
        let [_, first, third, second] = registers(0, 0).map(u32::to_le_bytes);
        let vendor = [first, second, third].concat().escape_ascii().to_string();
        (vendor, FEATURE_WORDS.map(|(function, index, register)| registers(function, index)[register]))
    }

    /// Refuses, by name, what a guest of this model may be using and `host` lacks.
    pub(super) fn check_against(&self, host: &Self) -> Result<(), Error> {
        let ((vendor, wanted), (hosts_vendor, offered)) = (self.features(), host.features());
        if vendor != hosts_vendor {
            return Err(Error::Incompatible(format!(
                "it was taken on a CPU by {vendor}, and this one is by {hosts_vendor}"
            )));
        }
        let bits = (0..wanted.len()).flat_map(|word| (0..32).map(move |bit| (word, bit)));
        let name = |(word, bit): (usize, u32)| match NAMES
            .iter()
            .find(|named| (named.0, named.1) == (word, bit))
        {
            Some(named) => named.2.to_owned(),
            None => {
                let (function, index, register) = FEATURE_WORDS[word];
                format!("CPUID {function:#x}.{index} {} bit {bit}", ["EAX", "EBX", "ECX", "EDX"][register])
            }
        };
        let lacking: Vec<_> =
            bits.filter(|&(word, bit)| (wanted[word] & !offered[word]) >> bit & 1 == 1).map(name).collect();
        if lacking.is_empty() {
            return Ok(());
        }
        Err(Error::Incompatible(format!("this host's CPU lacks {}", lacking.join(", "))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn model(vendor: &[u8; 4], leaf_7_ebx: u32) -> CpuModel {
        let vendor = Leaf { ebx: u32::from_le_bytes(*vendor), ..Leaf::default() };
        CpuModel(vec![vendor, Leaf { function: 7, ebx: leaf_7_ebx, ..Leaf::default() }])
    }

    #[test]
    fn a_guest_moves_only_to_a_cpu_that_is_no_more_vulnerable() {
        let (immune_to_gds, has_rsba) = (1 << 26, 1 << 2);
        check_immunities(has_rsba, immune_to_gds).unwrap();
        assert!(check_immunities(immune_to_gds, 0).unwrap_err().to_string().contains("0x4000000"));
        assert!(check_immunities(0, has_rsba).is_err());
    }

    #[test]
    fn a_guest_moves_only_to_a_cpu_of_its_vendor_with_all_its_features() {
        let (old, new) = (model(b"Auth", 1 << 5), model(b"Auth", 1 << 5 | 1 << 16 | 1 << 17));
        old.check_against(&new).unwrap();
        let refusal = new.check_against(&old).unwrap_err().to_string();
        assert!(refusal.ends_with("lacks avx512f, CPUID 0x7.0 EBX bit 17"), "{refusal}");
        assert!(old.check_against(&model(b"Genu", !0)).unwrap_err().to_string().contains("by Genu"));
    }
}
