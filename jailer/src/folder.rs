//! The jail of a file server, which reaches one folder.

use std::os::fd::BorrowedFd;

use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError, RulesetStatus,
};
use rustix::fs::Mode;

use crate::{AllowList, Error, Protection, ThreadJail};

/// A [`ThreadJail`] whose Landlock rules allow one folder, and whose root is that folder where the host allows.
#[derive(Clone, Debug)]
pub struct FolderJail {
    jail: ThreadJail,
    is_writable: bool,
}

impl FolderJail {
    /// Compiles a jail in which every call that is not `allowed` fails with `EPERM`.
    pub fn new(allowed: AllowList, is_writable: bool) -> Result<Self, Error> {
        Ok(Self { jail: ThreadJail::new(allowed)?, is_writable })
    }

    /// Confines the calling thread alone, permanently, and clears its umask. Returns the protections that this host lacks.
    pub fn enter(&self, folder: BorrowedFd<'_>) -> Result<Vec<Protection>, Error> {
        let mut has_own_root = false;
        // Otherwise the root and the umask are those of the whole process.
        if crate::process::unshare(libc::CLONE_FS).is_ok() {
            rustix::process::umask(Mode::empty());
            has_own_root =
                rustix::process::fchdir(folder).and_then(|()| rustix::process::chroot(".")).is_ok();
        }
        let mut missing = self.jail.enter_with(|| self.allow_only(folder))?;
        if !has_own_root {
            missing.push(Protection::Namespaces);
        }
        Ok(missing)
    }

    fn allow_only(&self, folder: BorrowedFd<'_>) -> Result<RulesetStatus, RulesetError> {
        let mut allowed = AccessFs::ReadFile | AccessFs::ReadDir;
        let mut ruleset = Ruleset::default();
        if self.is_writable {
            allowed |= AccessFs::from_write(ABI::V3) & !(AccessFs::MakeChar | AccessFs::MakeBlock);
            // Before Linux 5.19, Landlock would refuse every rename from one directory to another.
            ruleset =
                ruleset.set_compatibility(CompatLevel::SoftRequirement).handle_access(AccessFs::Refer)?;
        }
        let ruleset = ruleset
            .set_compatibility(CompatLevel::BestEffort)
            .handle_access(AccessFs::from_all(ABI::V5))?
            .handle_access(AccessNet::from_all(ABI::V5))?;
        Ok(ruleset.create()?.add_rule(PathBeneath::new(folder, allowed))?.restrict_self()?.ruleset)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::fd::AsFd;

    use rustix::fs::OFlags;

    use super::*;

    #[test]
    fn a_jailed_thread_reads_its_folder_and_nothing_beside_it() {
        let folder = File::open(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap();
        let jail =
            FolderJail::new(AllowList::new().calls(&[libc::SYS_openat, libc::SYS_openat2]), false).unwrap();
        let open = |path| rustix::fs::openat(&folder, path, OFlags::RDONLY, Mode::empty()).is_ok();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let missing = jail.enter(folder.as_fd()).unwrap();
                assert!(open("lib.rs"));
                assert_eq!(open("../Cargo.toml"), missing == [Protection::Landlock, Protection::Namespaces]);
            });
        });
        assert!(open("../Cargo.toml"));
    }
}
