//! What `sandboxd` needs to run a VM in another process. It is no part of the API.

use jailer::AllowList;

pub use crate::capture::Lineage;
pub use crate::config::{MEMORY_MIB, VCPUS};
pub use crate::plan::Plan;
pub use crate::ram::on_huge_pages;
use crate::threads::Kind;
use crate::{Error, plan, ram, x86_64};

const KVM_IOCTL: u32 = 0xae00;

/// By their numbers in KVM's API.
const KVM_REQUESTS: &[u32] = &[
    0x01, 0x02, 0x03, 0x04, 0x05, // A VM, and what KVM supports
    0x41, 0x46, 0x47, 0x60, 0x76, 0x79, // vCPUs, memory, interrupts and doorbells
    0x8b, 0x90, // A vCPU's signal mask and CPUID
    0x62, 0x63, 0x7b, 0x7c, // The interrupt controllers' and the clock's state
    0x81, 0x82, 0x83, 0x84, 0x88, 0x89, 0x8e, 0x8f, 0x98, 0x99, // A vCPU's state
    0x9f, 0xa0, 0xa1, 0xa2, 0xa3, 0xa4, 0xa5, 0xa6, 0xa7, 0xad, // Telling a guest that it was paused
];

/// The calls of a process that starts, runs and captures one VM from a [`Plan`].
pub fn allow_list() -> AllowList {
    let threads = Kind::Vcpu.allow_list().and(Kind::Devices.allow_list());
    let kvm =
        |list: AllowList, number: &u32| list.call_with_bits(libc::SYS_ioctl, 1, 0xffff, KVM_IOCTL | number);
    (KVM_REQUESTS.iter().fold(threads, kvm))
        // The threads' own rule names the process that compiles it, which is not the one that will run.
        .call_with(libc::SYS_tgkill, &[(2, crate::kick::SIGNAL.cast_unsigned())])
        .calls(&[libc::SYS_epoll_create1, libc::SYS_eventfd2, libc::SYS_getsockopt])
        .calls(&[libc::SYS_fstat, libc::SYS_lseek, libc::SYS_newfstatat, libc::SYS_statx])
}

/// Equal on hosts whose CPUs offer a guest the same features.
pub fn cpu_identity() -> Result<String, Error> {
    let kvm = ram::kvm_from(plan::open_kvm()?);
    Ok(format!("{:x?}", (x86_64::CpuModel::of_host(&kvm)?.features(), x86_64::immunities(&kvm)?)))
}
