//! The settings of a new sandbox.

use std::path::PathBuf;

use crate::{Error, Isolation};

const DISK_MIB: std::ops::RangeInclusive<u32> = 16..=60 << 10;
const MAX_HOSTNAME: usize = 63;

/// The settings of a new sandbox. One that is restored keeps its snapshot's sizes.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) cpus: u32,
    pub(crate) memory_mib: u32,
    pub(crate) disk_mib: u32,
    pub(crate) hostname: Option<String>,
    pub(crate) cold: bool,
    pub(crate) isolation: Isolation,
    pub(crate) scratch_dir: PathBuf,
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl Options {
    /// 1 vCPU, 512 MiB of memory and 10 GiB of disk, on threads of this process.
    pub fn new() -> Self {
        // /tmp is often in RAM.
        let scratch_dir = std::env::var_os("TMPDIR").map_or("/var/tmp".into(), PathBuf::from);
        let isolation = Isolation::thread();
        Self {
            cpus: 1,
            memory_mib: 512,
            disk_mib: 10 << 10,
            hostname: None,
            cold: false,
            isolation,
            scratch_dir,
        }
    }

    /// From 1 to 32.
    pub fn cpus(mut self, count: u32) -> Self {
        self.cpus = count;
        self
    }

    /// From 64 MiB to 256 GiB.
    pub fn memory_mib(mut self, mib: u32) -> Self {
        self.memory_mib = mib;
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

    pub(crate) fn check(&self) -> Result<(), Error> {
        if !DISK_MIB.contains(&self.disk_mib) {
            let (least, most, given) = (DISK_MIB.start(), DISK_MIB.end(), self.disk_mib);
            return Err(Error::Invalid(format!(
                "the disk's size in MiB must be from {least} to {most}, not {given}"
            )));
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
