//! The settings of a new sandbox.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use egressd::{Access, Gateway};
use vmm::worker::{MEMORY_MIB, VCPUS};

use crate::{Error, Isolation};

const DISK_MIB: RangeInclusive<u32> = 16..=60 << 10;
const MAX_HOSTNAME: usize = 63;

/// The settings of a new sandbox. One that is restored keeps its snapshot's sizes.
#[derive(Clone)]
#[must_use]
pub struct Options {
    pub(crate) cpus: u32,
    pub(crate) memory_mib: u32,
    /// Whether those two were chosen. Otherwise a template's own come first.
    pub(crate) chosen: (bool, bool),
    pub(crate) disk_mib: u32,
    /// In bytes a second.
    pub(crate) disk_rate: Option<std::num::NonZeroU64>,
    pub(crate) hostname: Option<String>,
    pub(crate) cold: bool,
    pub(crate) isolation: Isolation,
    pub(crate) scratch_dir: PathBuf,
    pub(crate) access: Access,
    pub(crate) env: Vec<(String, String)>,
    gateway: Option<Gateway>,
}

impl std::fmt::Debug for Options {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Options")
            .field("cpus", &self.cpus)
            .field("memory_mib", &self.memory_mib)
            .finish_non_exhaustive()
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl Options {
    /// The template's vCPUs and memory, or else 1 and 512 MiB; 10 GiB of disk; on threads of this process; and
    /// able to reach nothing.
    pub fn new() -> Self {
        // /tmp is often in RAM.
        let scratch_dir = std::env::var_os("TMPDIR").map_or("/var/tmp".into(), PathBuf::from);
        let isolation = Isolation::thread();
        Self {
            cpus: 1,
            memory_mib: 512,
            chosen: (false, false),
            disk_mib: 10 << 10,
            disk_rate: None,
            hostname: None,
            cold: false,
            isolation,
            scratch_dir,
            access: Access::default(),
            env: Vec::new(),
            gateway: None,
        }
    }

    /// From 1 to 32.
    pub fn cpus(mut self, count: u32) -> Self {
        (self.cpus, self.chosen.0) = (count, true);
        self
    }

    /// From 64 MiB to 256 GiB.
    pub fn memory_mib(mut self, mib: u32) -> Self {
        (self.memory_mib, self.chosen.1) = (mib, true);
        self
    }

    /// How much it may add to its template's disk: from 16 MiB to 60 GiB.
    pub fn disk_mib(mut self, mib: u32) -> Self {
        self.disk_mib = mib;
        self
    }

    /// Up to 63 letters, digits and hyphens. By default a new sandbox gets a random one, and a restored one
    /// keeps its own.
    pub fn hostname(mut self, name: impl Into<String>) -> Self {
        self.hostname = Some(name.into());
        self
    }

    /// Boots the kernel, in place of restoring the template's snapshot.
    pub fn cold(mut self, cold: bool) -> Self {
        self.cold = cold;
        self
    }

    /// Where its VM runs.
    pub fn isolation(mut self, isolation: Isolation) -> Self {
        self.isolation = isolation;
        self
    }

    /// Where its disk writes go, in a nameless file: `$TMPDIR` or `/var/tmp` by default.
    pub fn scratch_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.scratch_dir = dir.into();
        self
    }

    /// Sets a variable for every command that starts from now on.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// What it may reach, and its secrets, whose placeholders its commands get as variables. Snapshots hold
    /// neither, so give this again to a restore. Use secrets with [`Isolation::process`].
    pub fn access(mut self, access: Access) -> Self {
        self.access = access;
        self
    }

    /// The gateway to use, in place of one with default settings and the default cache's authority. It runs on
    /// the caller's tokio runtime, or else on threads of its own.
    pub fn gateway(mut self, gateway: Gateway) -> Self {
        self.gateway = Some(gateway);
        self
    }

    pub(crate) fn chosen_gateway(&self) -> Result<Gateway, Error> {
        self.gateway.clone().map_or_else(super::network::default_gateway, Ok)
    }

    /// These options without what is one sandbox's own.
    pub(crate) fn for_template(&self) -> Self {
        Self { access: Access::default(), env: Vec::new(), hostname: None, ..self.clone() }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        for (what, given, range) in [
            ("the number of vCPUs", self.cpus, VCPUS),
            ("the memory size in MiB", self.memory_mib, MEMORY_MIB),
            ("the disk's size in MiB", self.disk_mib, DISK_MIB),
        ] {
            if !range.contains(&given) {
                return Err(Error::Invalid(format!(
                    "{what} must be from {} to {}, not {given}",
                    range.start(),
                    range.end()
                )));
            }
        }
        let valid = |name: &str| {
            (1..=MAX_HOSTNAME).contains(&name.len())
                && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
        };
        match &self.hostname {
            Some(name) if !valid(name) => Err(Error::Invalid(format!(
                "the hostname {name:?} must be 1 to {MAX_HOSTNAME} letters, digits or hyphens"
            ))),
            _ => Ok(()),
        }
    }
}
