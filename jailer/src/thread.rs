//! The jail of one thread.

use landlock::{ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetError, RulesetStatus};
use rustix::thread::{CapabilitySet, CapabilitySets};
use seccompiler::{BpfProgram, SeccompAction};

use crate::{AllowList, Error, Protection};

/// A compiled jail that any number of threads can enter.
#[derive(Clone, Debug)]
pub struct ThreadJail {
    pub(crate) filter: BpfProgram,
}

impl ThreadJail {
    /// Compiles a jail in which every call that is not `allowed` fails with `EPERM`.
    pub fn new(allowed: AllowList) -> Result<Self, Error> {
        let refusal = SeccompAction::Errno(libc::EPERM.cast_unsigned());
        let filter = allowed.compile(refusal).map_err(Error::during("compile the seccomp filter"))?;
        Ok(Self { filter })
    }

    /// Confines the calling thread alone, permanently. Returns the protections that this host lacks.
    pub fn enter(&self) -> Result<Vec<Protection>, Error> {
        self.enter_with(deny_paths_and_tcp)
    }

    pub(crate) fn enter_with(
        &self,
        apply_landlock: impl FnOnce() -> Result<RulesetStatus, RulesetError>,
    ) -> Result<Vec<Protection>, Error> {
        rustix::thread::set_no_new_privs(true).map_err(Error::during("set no_new_privs"))?;
        let none = CapabilitySet::empty();
        let no_capabilities = CapabilitySets { effective: none, permitted: none, inheritable: none };
        rustix::thread::set_capabilities(None, no_capabilities)
            .map_err(Error::during("drop capabilities"))?;
        let landlock = apply_landlock().map_err(Error::during("apply Landlock"))?;
        // Last, since it forbids the calls above.
        seccompiler::apply_filter(&self.filter).map_err(Error::during("install the seccomp filter"))?;
        Ok(if landlock == RulesetStatus::NotEnforced { vec![Protection::Landlock] } else { Vec::new() })
    }
}

/// A ruleset with no rules: everything that this kernel's Landlock knows of is denied.
fn deny_paths_and_tcp() -> Result<RulesetStatus, RulesetError> {
    let ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(ABI::V5))?
        .handle_access(AccessNet::from_all(ABI::V5))?;
    Ok(ruleset.create()?.restrict_self()?.ruleset)
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;
    use std::os::unix::net::UnixStream;

    use rustix::io::Errno;

    use super::*;

    fn jailed<T: Send>(allowed: AllowList, body: impl FnOnce(Vec<Protection>) -> T + Send) -> T {
        let jail = ThreadJail::new(allowed).unwrap();
        std::thread::scope(|scope| scope.spawn(|| body(jail.enter().unwrap())).join().unwrap())
    }

    #[test]
    fn a_forbidden_call_fails_and_other_threads_stay_free() {
        let error = jailed(AllowList::new(), |_| UnixStream::pair().unwrap_err());
        assert_eq!(error.kind(), ErrorKind::PermissionDenied);
        UnixStream::pair().unwrap();
    }

    #[test]
    fn only_listed_ioctls_pass() {
        let (socket, _peer) = UnixStream::pair().unwrap();
        let allowed = AllowList::new().ioctl(libc::FIONREAD.try_into().unwrap());
        jailed(allowed, |_| {
            assert_eq!(rustix::io::ioctl_fionread(&socket), Ok(0));
            assert_eq!(rustix::io::ioctl_fionbio(&socket, true), Err(Errno::PERM));
        });
    }

    #[test]
    fn landlock_denies_a_path_that_seccomp_lets_through_or_is_named_as_missing() {
        jailed(AllowList::new().call(libc::SYS_openat), |missing| {
            let opened = std::fs::File::open("/etc/passwd").is_ok();
            assert_eq!(opened, missing.contains(&Protection::Landlock));
        });
    }

    #[test]
    fn a_jailed_thread_has_no_capabilities() {
        let sets =
            jailed(AllowList::new().call(libc::SYS_capget), |_| rustix::thread::capabilities(None).unwrap());
        assert!(sets.effective.is_empty());
        assert!(sets.permitted.is_empty());
    }
}
