//! The settings of a new sandbox.

use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;

use egressd::{Access, Gateway};
use snapshot::CheckedLayers;
use vmm::worker::{MEMORY_MIB, VCPUS};

use super::mount::{self, Mount};
use crate::worker::VmSize;
use crate::{Error, Isolation};

const DISK_MIB: RangeInclusive<u32> = 16..=60 << 10;
const MAX_HOSTNAME: usize = 63;

/// The settings of a new sandbox. A restored sandbox keeps its snapshot's sizes.
#[derive(Clone)]
#[must_use]
pub struct Options {
    pub(crate) cpus: u32,
    pub(crate) memory_mib: u32,
    /// The vCPUs, if the caller set them. Otherwise a template's own number comes before the default.
    pub(crate) chosen_cpus: Option<u32>,
    /// The memory, if the caller set it. Otherwise a template's own size comes before the default.
    pub(crate) chosen_memory_mib: Option<u32>,
    pub(crate) disk_mib: u32,
    /// The disk's rate limit, in bytes a second.
    pub(crate) disk_rate: Option<NonZeroU64>,
    /// The guest's writes wait, rather than leave less than this many bytes free on the scratch directory's disk.
    pub(crate) disk_reserve: Option<u64>,
    /// With this, each layer's data is checked before its first use.
    pub(crate) checked_layers: Option<Arc<CheckedLayers>>,
    pub(crate) hostname: Option<String>,
    pub(crate) cold: bool,
    pub(crate) isolation: Isolation,
    pub(crate) scratch_dir: PathBuf,
    pub(crate) access: Access,
    pub(crate) env: Vec<(String, String)>,
    pub(crate) mounts: Vec<Mount>,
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
    /// The defaults: the template's vCPUs and memory, or else 1 and 512 MiB, and 10 GiB of disk. The VM runs on
    /// threads of this process, and can reach nothing over the network.
    pub fn new() -> Self {
        // /tmp is often in RAM.
        let scratch_dir = std::env::var_os("TMPDIR").map_or("/var/tmp".into(), PathBuf::from);
        Self {
            cpus: 1,
            memory_mib: 512,
            chosen_cpus: None,
            chosen_memory_mib: None,
            disk_mib: 10 << 10,
            disk_rate: None,
            disk_reserve: None,
            checked_layers: None,
            hostname: None,
            cold: false,
            isolation: Isolation::thread(),
            scratch_dir,
            access: Access::default(),
            env: Vec::new(),
            mounts: Vec::new(),
            gateway: None,
        }
    }

    /// The number of vCPUs, from 1 to 32.
    pub fn cpus(mut self, count: u32) -> Self {
        self.cpus = count;
        self.chosen_cpus = Some(count);
        self
    }

    /// The guest's memory, from 64 MiB to 256 GiB.
    pub fn memory_mib(mut self, mib: u32) -> Self {
        self.memory_mib = mib;
        self.chosen_memory_mib = Some(mib);
        self
    }

    /// How much the sandbox may add to its template's disk: from 16 MiB to 60 GiB.
    pub fn disk_mib(mut self, mib: u32) -> Self {
        self.disk_mib = mib;
        self
    }

    /// The guest's hostname: up to 63 letters, digits and hyphens. By default a new sandbox gets a random
    /// hostname, and a restored sandbox keeps its snapshot's.
    pub fn hostname(mut self, name: impl Into<String>) -> Self {
        self.hostname = Some(name.into());
        self
    }

    /// Boots the kernel, in place of restoring the template's snapshot.
    pub fn cold(mut self, cold: bool) -> Self {
        self.cold = cold;
        self
    }

    /// Where the sandbox's VM runs.
    pub fn isolation(mut self, isolation: Isolation) -> Self {
        self.isolation = isolation;
        self
    }

    /// The directory of the nameless file that holds the disk's writes: `$TMPDIR` or `/var/tmp` by default.
    pub fn scratch_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.scratch_dir = dir.into();
        self
    }

    /// Sets an environment variable for every command that starts from now on.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// What the sandbox may reach, and its secrets. Commands get the secrets' placeholders as variables.
    ///
    /// Snapshots hold neither rules nor secrets, so pass them again to a restore. Use secrets with
    /// [`Isolation::process`].
    pub fn access(mut self, access: Access) -> Self {
        self.access = access;
        self
    }

    /// Shows the sandbox a folder or a file of the host's. A sandbox has up to 32 mounts.
    ///
    /// Snapshots hold no source, so pass each mount again to a restore. Use mounts with [`Isolation::process`].
    pub fn mount(mut self, mount: Mount) -> Self {
        self.mounts.push(mount);
        self
    }

    /// The egress gateway to use. The default gateway has default settings and the default cache's authority.
    pub fn gateway(mut self, gateway: Gateway) -> Self {
        self.gateway = Some(gateway);
        self
    }

    pub(crate) fn chosen_gateway(&self) -> Result<Gateway, Error> {
        match &self.gateway {
            Some(gateway) => Ok(gateway.clone()),
            None => super::network::default_gateway(),
        }
    }

    pub(crate) fn size(&self) -> VmSize {
        VmSize { cpus: self.cpus, memory_mib: self.memory_mib }
    }

    /// These options without what belongs to one sandbox: its access, variables, hostname and mounts.
    pub(crate) fn for_template(&self) -> Self {
        Self {
            access: Access::default(),
            env: Vec::new(),
            hostname: None,
            mounts: Vec::new(),
            ..self.clone()
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        check_range("the number of vCPUs", self.cpus, VCPUS)?;
        check_range("the memory size in MiB", self.memory_mib, MEMORY_MIB)?;
        check_range("the disk's size in MiB", self.disk_mib, DISK_MIB)?;
        if let Some(name) = &self.hostname {
            check_hostname(name)?;
        }
        mount::check_paths(self.mounts.iter().map(|mount| mount.path.as_str()))
    }
}

fn check_range(what: &str, given: u32, range: RangeInclusive<u32>) -> Result<(), Error> {
    if !range.contains(&given) {
        let message = format!("{what} must be from {} to {}, not {given}", range.start(), range.end());
        return Err(Error::Invalid(message));
    }
    Ok(())
}

fn check_hostname(name: &str) -> Result<(), Error> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
    if !(1..=MAX_HOSTNAME).contains(&name.len()) || !name.bytes().all(is_allowed) {
        let message = format!("the hostname {name:?} must be 1 to {MAX_HOSTNAME} letters, digits or hyphens");
        return Err(Error::Invalid(message));
    }
    Ok(())
}
