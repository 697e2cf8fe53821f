//! How large a sandbox is.

use serde::{Deserialize, Serialize};

use crate::Options;

/// Stored as an array of the three numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "[u32; 3]", into = "[u32; 3]")]
pub(crate) struct Sizes {
    pub cpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

impl Sizes {
    /// `options`, with these sizes.
    pub(crate) fn apply_to(self, options: Options) -> Options {
        options.cpus(self.cpus).memory_mib(self.memory_mib).disk_mib(self.disk_mib)
    }
}

impl From<[u32; 3]> for Sizes {
    fn from([cpus, memory_mib, disk_mib]: [u32; 3]) -> Self {
        Self { cpus, memory_mib, disk_mib }
    }
}

impl From<Sizes> for [u32; 3] {
    fn from(sizes: Sizes) -> Self {
        [sizes.cpus, sizes.memory_mib, sizes.disk_mib]
    }
}

/// The sizes that a template sets for its sandboxes. Stored as an array of the two values.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(from = "[Option<u32>; 2]", into = "[Option<u32>; 2]")]
pub(crate) struct TemplateSizes {
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
}

impl TemplateSizes {
    /// Takes from `defaults` each size that the template leaves open.
    pub(super) fn or(self, defaults: Sizes) -> Sizes {
        Sizes {
            cpus: self.cpus.unwrap_or(defaults.cpus),
            memory_mib: self.memory_mib.unwrap_or(defaults.memory_mib),
            disk_mib: defaults.disk_mib,
        }
    }
}

impl From<[Option<u32>; 2]> for TemplateSizes {
    fn from([cpus, memory_mib]: [Option<u32>; 2]) -> Self {
        Self { cpus, memory_mib }
    }
}

impl From<TemplateSizes> for [Option<u32>; 2] {
    fn from(sizes: TemplateSizes) -> Self {
        [sizes.cpus, sizes.memory_mib]
    }
}
