//! Finds all that a first build lacks before any of it starts, so that one command installs everything.

use std::collections::BTreeSet;

use super::Builtin;
use crate::{Cache, Error};

/// The packages that this host lacks for the kernel, for `builtins` and, if it `emulates`, for the emulated host.
/// What is built already needs none.
pub(crate) fn missing(cache: &Cache, builtins: &[&Builtin], emulates: bool) -> Vec<&'static str> {
    let mut missing = BTreeSet::new();
    if emulates {
        missing.extend(emulator::missing_packages());
    }
    if !guest_kernel::kernel_path(&cache.kernel_cache()).exists() {
        missing.extend(guest_kernel::missing_packages());
    }
    for builtin in builtins {
        if !builtin.path(cache).exists() {
            missing.extend(builtin.missing_packages());
        }
    }
    Vec::from_iter(missing)
}

/// Fails if any package is [`missing`].
pub(crate) fn check(cache: &Cache, builtins: &[&Builtin], emulates: bool) -> Result<(), Error> {
    let missing = missing(cache, builtins, emulates);
    if missing.is_empty() { Ok(()) } else { Err(Error::MissingPackages(missing)) }
}

/// The commands that install these packages, which have Debian's names.
pub(crate) fn install_commands(packages: &[&str]) -> String {
    let for_dnf: Vec<_> =
        packages.iter().copied().map(guest_kernel::dnf_name).map(emulator::dnf_name).collect();
    format!("`sudo apt-get install {}` or `sudo dnf install {}`", packages.join(" "), for_dnf.join(" "))
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_package_is_named_for_apt_and_for_dnf() {
        assert_eq!(
            super::install_commands(&["bison", "busybox-static", "libelf-dev", "xz-utils"]),
            "`sudo apt-get install bison busybox-static libelf-dev xz-utils` or \
             `sudo dnf install bison busybox elfutils-libelf-devel xz`"
        );
    }
}
