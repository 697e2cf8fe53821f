//! Chooses between this host's KVM and the emulated host.

use std::sync::OnceLock;

use clap::ValueEnum;
use egressd::exit::{self, Exit};
use emulator::{Host, Kvm};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{Failure, Progress, say};
use crate::Cache;
use crate::error::Doing;
use crate::template::builtin::{Builtin, packages};

/// The memory that the emulated host needs in addition to its guest's.
const HOST_MEMORY_MIB: u32 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(super) enum Accel {
    /// This host's KVM if it works, else the emulated host
    Auto,
    /// This host's KVM; fail if it does not work
    Kvm,
    /// A slow emulated KVM host, which works anywhere
    Emulated,
}

/// What this process's command line has asked for, once it has looked for an emulated host.
static REQUESTED: OnceLock<Accel> = OnceLock::new();

/// The choice of the command line, or else of the environment.
pub(super) fn requested() -> Result<Accel, String> {
    if let Some(&accel) = REQUESTED.get() {
        return Ok(accel);
    }
    match std::env::var("SANDBOXD_ACCEL") {
        Ok(name) => Accel::from_str(name.trim(), true)
            .map_err(|_| format!("SANDBOXD_ACCEL is {name:?}, but must be auto, kvm or emulated")),
        Err(_) => Ok(Accel::Auto),
    }
}

/// Fails if no sandbox can run with this choice.
pub(super) fn check(accel: Accel) -> Result<(), String> {
    choose(accel, emulator::probe_kvm()).map(drop)
}

pub(super) const NO_PERMISSION: &str =
    "this user may not open /dev/kvm; run `sudo usermod -aG kvm $USER` and log in again";

/// Why KVM cannot be used; `None` if it can.
pub(super) fn obstacle(kvm: Kvm) -> Option<String> {
    match kvm {
        Kvm::Usable => None,
        Kvm::Missing => Some("there is no /dev/kvm".into()),
        Kvm::NoPermission => Some(NO_PERMISSION.into()),
        Kvm::Unusable(why) => Some(why),
    }
}

#[derive(Debug, PartialEq)]
enum Choice {
    Here,
    Emulate { because: Option<String> },
}

fn choose(accel: Accel, kvm: Kvm) -> Result<Choice, String> {
    if accel == Accel::Emulated {
        return Ok(Choice::Emulate { because: None });
    }
    // This is easy to fix, so it is no reason to emulate.
    if kvm == Kvm::NoPermission {
        return Err(NO_PERMISSION.into());
    }
    match obstacle(kvm) {
        None => Ok(Choice::Here),
        Some(why) if accel == Accel::Auto => Ok(Choice::Emulate { because: Some(why) }),
        Some(why) => Err(format!("KVM is unusable here: {why}; `--accel emulated` works without it")),
    }
}

/// Gives `host` enough memory for one guest with these options.
pub(super) fn for_guest(host: Host, options: &crate::Options) -> Host {
    host.memory_mib(options.memory_mib + HOST_MEMORY_MIB)
}

/// The emulated host, ready to run this program again; `None` if this host's KVM is to be used.
///
/// Before it fetches that host's kernel, it checks for the packages that the host and `templates` need.
pub(super) fn emulated_host(accel: Accel, templates: &[&str]) -> Result<Option<Host>, Failure> {
    // An emulated host never starts another inside itself.
    let accel = if crate::is_emulated() { Accel::Kvm } else { accel };
    REQUESTED.get_or_init(|| accel);
    let Choice::Emulate { because } = choose(accel, emulator::probe_kvm())? else {
        return Ok(None);
    };
    if let Some(why) = because {
        say(&format!("using a slow emulated host, as KVM is unusable here: {why}"));
    }
    let builtins: Vec<_> = templates.iter().copied().filter_map(Builtin::reserving).collect();
    packages::check(&Cache::default(), &Vec::from_iter(&builtins), true)?;
    let progress = Progress::new();
    let host = Host::new(emulator::default_cache_dir()).on_progress(progress.reporter());
    host.prepare()?;
    Ok(Some(host))
}

/// Runs this process's command line on `host`, and returns the exit code. Its gateway gets this machine's network.
pub(super) fn run_again(host: &Host) -> Result<u8, Failure> {
    // Each of a guest's connections takes four descriptors here.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })
        .doing("raise the limit on open files")?;
    let exit = Exit::start().doing("lend the network to the emulated host")?;
    let host = host.clone().reach(exit.port).env(exit::VARIABLE, exit.to_string());
    Ok(host.run(std::env::current_exe()?, std::env::args_os().skip(1))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_falls_back_with_a_reason_but_never_hides_a_missing_permission() {
        assert_eq!(choose(Accel::Auto, Kvm::Usable), Ok(Choice::Here));
        assert!(matches!(choose(Accel::Auto, Kvm::Missing), Ok(Choice::Emulate { because: Some(_) })));
        assert!(choose(Accel::Auto, Kvm::NoPermission).unwrap_err().contains("usermod"));
    }

    #[test]
    fn an_explicit_choice_is_kept() {
        assert!(choose(Accel::Kvm, Kvm::Unusable("x".into())).unwrap_err().contains("--accel emulated"));
        assert_eq!(choose(Accel::Emulated, Kvm::Usable), Ok(Choice::Emulate { because: None }));
    }
}
