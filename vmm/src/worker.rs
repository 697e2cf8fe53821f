//! What `sandboxd` needs to run a VM in another process. It is not part of the API.

use jailer::AllowList;

pub use crate::config::{MEMORY_MIB, VCPUS};
pub use crate::lineage::Lineage;
pub use crate::plan::Plan;
pub use crate::ram::{can_track_writes, on_huge_pages};
use crate::threads::Kind;
use crate::{Error, plan, ram, x86_64};

/// The type byte of every KVM ioctl request.
const KVM_IOCTL: u32 = 0xae00;

/// The KVM ioctls that a worker makes, by the low byte of the request.
const KVM_REQUESTS: &[u32] = &[
    0x01, // KVM_CREATE_VM
    0x02, // KVM_GET_MSR_INDEX_LIST
    0x03, // KVM_CHECK_EXTENSION
    0x04, // KVM_GET_VCPU_MMAP_SIZE
    0x05, // KVM_GET_SUPPORTED_CPUID
    0x41, // KVM_CREATE_VCPU
    0x46, // KVM_SET_USER_MEMORY_REGION
    0x47, // KVM_SET_TSS_ADDR
    0x60, // KVM_CREATE_IRQCHIP
    0x76, // KVM_IRQFD
    0x79, // KVM_IOEVENTFD
    0x8b, // KVM_SET_SIGNAL_MASK
    0x90, // KVM_SET_CPUID2
    0x62, 0x63, // KVM_GET_IRQCHIP, KVM_SET_IRQCHIP
    0x7b, 0x7c, // KVM_SET_CLOCK, KVM_GET_CLOCK
    0x81, 0x82, // KVM_GET_REGS, KVM_SET_REGS
    0x83, 0x84, // KVM_GET_SREGS, KVM_SET_SREGS
    0x88, 0x89, // KVM_GET_MSRS, KVM_SET_MSRS
    0x8e, 0x8f, // KVM_GET_LAPIC, KVM_SET_LAPIC
    0x98, 0x99, // KVM_GET_MP_STATE, KVM_SET_MP_STATE
    0x9f, 0xa0, // KVM_GET_VCPU_EVENTS, KVM_SET_VCPU_EVENTS
    0xa1, // KVM_GET_DEBUGREGS
    0xa2, // KVM_SET_DEBUGREGS and KVM_SET_TSC_KHZ
    0xa3, // KVM_GET_TSC_KHZ and KVM_ENABLE_CAP
    0xa4, 0xa5, // KVM_GET_XSAVE, KVM_SET_XSAVE
    0xa6, 0xa7, // KVM_GET_XCRS, KVM_SET_XCRS
    0xad, // KVM_KVMCLOCK_CTRL
];

/// The system calls of a process that starts, runs and captures one VM from a [`Plan`].
pub fn allow_list() -> AllowList {
    let mut list = Kind::Vcpu.allow_list().and(Kind::Devices.allow_list());
    list = ram::allow_tracking(list);
    for number in KVM_REQUESTS {
        // The mask leaves out the request's direction and size.
        list = list.call_with_bits(libc::SYS_ioctl, 1, 0xffff, KVM_IOCTL | number);
    }
    // The threads' own `tgkill` rule has the PID of the process that builds this list, not the worker's.
    list.call_with(libc::SYS_tgkill, &[(2, crate::kick::SIGNAL.cast_unsigned())])
        .calls(&[libc::SYS_epoll_create1, libc::SYS_eventfd2, libc::SYS_getsockopt])
        .calls(&[libc::SYS_fstat, libc::SYS_lseek, libc::SYS_newfstatat, libc::SYS_statx])
}

/// A string that is equal on hosts whose CPUs offer a guest the same features.
pub fn cpu_identity() -> Result<String, Error> {
    let kvm = ram::kvm_from(plan::open_kvm()?);
    let features = x86_64::CpuModel::of_host(&kvm)?.features();
    let arch_capabilities = x86_64::host_arch_capabilities(&kvm)?;
    // The text is part of cache keys, so its form must not change.
    Ok(format!("{:x?}", ((features.vendor, features.words), arch_capabilities)))
}
