//! What a sandbox keeps in its snapshots, beside its VM.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::MountMode;
use crate::worker::VmSize;
use crate::{Error, Snapshot};

const FIRST_VERSION: u32 = 1;
/// Only a sandbox with mounts has this version, as a release that ignored them would leave its guest waiting.
const VERSION: u32 = 2;

/// The number of a page, and how many pages from there on. It is stored as this pair.
pub(crate) type PageRun = (u32, u16);

/// Stored as JSON, in [`Snapshot::note`]. A field that is added needs a default.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Metadata {
    pub version: u32,
    pub cpus: u32,
    pub memory_mib: u32,
    /// The disk quota. `None` in a template's snapshot, since each sandbox sets its own.
    pub disk_mib: Option<u32>,
    /// `None` in a template's snapshot, since each sandbox sets its own.
    pub hostname: Option<String>,
    /// The id of the certificate authority that the guest trusts. `None` until the guest's network is set up.
    pub authority: Option<String>,
    /// Each secret's placeholder, by the secret's name.
    pub placeholders: BTreeMap<String, String>,
    #[serde(flatten)]
    pub network: egressd::Saved,
    /// Whether the hostname goes in /etc/hosts. A container image has no other way to resolve its hostname.
    #[serde(default)]
    pub lists_hostname: bool,
    /// What the template's build added to the image. It does not count against the disk quota.
    #[serde(default)]
    pub template_mib: u32,
    /// The pages that a trial sandbox of the template wrote to, as it was restored and ran a command.
    #[serde(default)]
    pub hot_pages: Vec<PageRun>,
    #[serde(default)]
    pub startup: Startup,
    /// The variables that the sandbox was given, for a reboot.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Whether the guest had written all its files to the disk when this snapshot was taken.
    #[serde(default)]
    pub is_flushed: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<MountPoint>,
}

/// What a reboot needs of the sandbox's template, which may have been removed by then. `Spec` describes the fields.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Startup {
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub start: Vec<String>,
    pub ready: Vec<String>,
}

/// A mount that the guest has. Its source is not stored, as a snapshot must not choose what a host shows it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct MountPoint {
    pub path: String,
    pub mode: MountMode,
    pub is_file: bool,
}

impl Metadata {
    pub(crate) fn new(size: VmSize) -> Self {
        Self { version: FIRST_VERSION, cpus: size.cpus, memory_mib: size.memory_mib, ..Self::default() }
    }

    pub(crate) fn of(snapshot: &Snapshot) -> Result<Self, Error> {
        let metadata: Self = serde_json::from_slice(snapshot.note()).map_err(|error| {
            Error::Incompatible(format!("it is not of a sandbox that this version knows: {error}"))
        })?;
        let version = metadata.version;
        if version > VERSION {
            return Err(Error::Incompatible(format!(
                "it has the newer format {version}; upgrade to read it"
            )));
        }
        Ok(metadata)
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("plain data always encodes")
    }

    /// Whether a path of the guest's is in a mount, where we must not write.
    pub(super) fn is_mounted(&self, path: &str) -> bool {
        self.mounts.iter().any(|mount| std::path::Path::new(path).starts_with(&mount.path))
    }

    pub(super) fn add_mount(&mut self, mount: MountPoint) {
        self.version = VERSION;
        self.mounts.push(mount);
    }

    pub(super) fn size(&self) -> VmSize {
        VmSize { cpus: self.cpus, memory_mib: self.memory_mib }
    }

    /// The limit that the host enforces, for a guest that ignores its quota.
    pub(super) fn disk_limit_mib(&self) -> u32 {
        let Some(quota) = self.disk_mib else {
            return u32::MAX;
        };
        let file_system_tables = quota / 4 + 32;
        quota.saturating_add(file_system_tables).saturating_add(self.template_mib)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sandbox_with_a_mount_has_version_2_whose_form_is_fixed() {
        let mut metadata = Metadata::new(VmSize { cpus: 1, memory_mib: 64 });
        assert!(metadata.encode().starts_with(br#"{"version":1,"#));
        metadata.add_mount(MountPoint { path: "/work".into(), mode: MountMode::CopyOnWrite, is_file: false });
        assert!(metadata.encode().starts_with(br#"{"version":2,"#));
        assert!(metadata.encode().ends_with(br#""mounts":[{"path":"/work","mode":"cow","is_file":false}]}"#));
    }
}
