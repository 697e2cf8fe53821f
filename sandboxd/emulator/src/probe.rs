//! Whether this machine's own KVM can run Linux.

use std::{fs, io};

/// The state of this machine's `/dev/kvm`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kvm {
    /// The device opens, and the CPU has hardware virtualization.
    Usable,
    /// There is no such device.
    Missing,
    /// The device is good, but this user may not open it.
    NoPermission,
    /// The device cannot run Linux, for this reason.
    Unusable(String),
}

/// Looks at `/dev/kvm` and the CPU's flags, without booting anything.
pub fn probe_kvm() -> Kvm {
    let opened = fs::File::options().read(true).write(true).open("/dev/kvm").map(drop);
    match fs::read_to_string("/proc/cpuinfo") {
        Ok(cpuinfo) => classify(opened, &cpuinfo),
        Err(error) => Kvm::Unusable(format!("cannot read /proc/cpuinfo: {error}")),
    }
}

fn classify(opened: io::Result<()>, cpuinfo: &str) -> Kvm {
    let flags = cpuinfo.lines().find(|line| line.starts_with("flags")).unwrap_or_default();
    let hardware = flags.split_whitespace().any(|flag| flag == "vmx" || flag == "svm");
    match opened {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Kvm::Missing,
        // Software back ends open and answer every ioctl, yet cannot boot a stock kernel.
        _ if !hardware => Kvm::Unusable("the CPU has neither VT-x (vmx) nor AMD-V (svm)".into()),
        Ok(()) => Kvm::Usable,
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Kvm::NoPermission,
        Err(error) => Kvm::Unusable(format!("cannot open /dev/kvm: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::io::Errno;

    const INTEL: &str = "processor\t: 0\nflags\t\t: fpu vmx sse\nvmx flags\t: ept\n";
    const AMD: &str = "flags\t\t: fpu svm\n";
    const NEITHER: &str = "model name\t: svm\nflags\t\t: fpu svm_lock hypervisor\n";

    #[test]
    fn a_device_that_opens_is_usable_only_with_hardware_support() {
        assert_eq!(classify(Ok(()), INTEL), Kvm::Usable);
        assert_eq!(classify(Ok(()), AMD), Kvm::Usable);
        assert!(matches!(classify(Ok(()), NEITHER), Kvm::Unusable(_)));
    }

    #[test]
    fn permission_is_blamed_only_on_a_good_device() {
        assert_eq!(classify(Err(Errno::ACCESS.into()), AMD), Kvm::NoPermission);
        assert!(matches!(classify(Err(Errno::ACCESS.into()), NEITHER), Kvm::Unusable(_)));
    }

    #[test]
    fn an_absent_device_is_missing_on_any_cpu() {
        assert_eq!(classify(Err(Errno::NOENT.into()), AMD), Kvm::Missing);
        assert_eq!(classify(Err(Errno::NOENT.into()), NEITHER), Kvm::Missing);
    }

    #[test]
    fn a_device_without_a_driver_is_unusable() {
        assert!(matches!(classify(Err(Errno::NODEV.into()), INTEL), Kvm::Unusable(_)));
    }
}
