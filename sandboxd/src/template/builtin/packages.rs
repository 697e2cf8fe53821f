//! Finds all that a first build lacks before any of it starts, so that one command installs everything.

use std::collections::BTreeSet;
use std::path::Path;

use super::Builtin;
use crate::{Cache, Error};

/// Room for the kernel's source tree, beside the files of `base` and its disk.
const FIRST_BUILD_GIB: u64 = 6;

/// The packages that this host lacks for the kernel, for `builtins` and, if it `emulates`, for the emulated host.
/// What is built already needs none.
pub(crate) fn missing(cache: &Cache, builtins: &[&Builtin], emulates: bool) -> Vec<&'static str> {
    let mut missing = BTreeSet::new();
    if emulates {
        missing.extend(for_emulated_host());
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

pub(super) fn for_emulated_host() -> Vec<&'static str> {
    emulator::Host::new(emulator::default_cache_dir()).missing_packages()
}

/// A warning, if a first build may not fit in the cache at `dir`.
pub(crate) fn lack_of_room(dir: &Path) -> Option<String> {
    let disk = dir.ancestors().find_map(|dir| rustix::fs::statvfs(dir).ok())?;
    let free_gib = disk.f_bavail.saturating_mul(disk.f_frsize) >> 30;
    (free_gib < FIRST_BUILD_GIB).then(|| {
        format!(
            "{} has under {FIRST_BUILD_GIB} GiB free, which the first build may fill; make room, or set SANDBOXD_CACHE_DIR",
            dir.display()
        )
    })
}
