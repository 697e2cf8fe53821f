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
