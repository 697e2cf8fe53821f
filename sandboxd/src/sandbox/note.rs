//! What a sandbox keeps in its snapshots, beside its VM.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Error, Snapshot};

const VERSION: u32 = 1;

/// Stored as JSON. A field that is added needs a default.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Note {
    pub version: u32,
    pub cpus: u32,
    pub memory_mib: u32,
    /// A template leaves these two to each sandbox.
    pub disk_mib: Option<u32>,
    pub hostname: Option<String>,
    /// The gateway's authority that the guest trusts. `None` until its network is set up.
    pub authority: Option<String>,
    /// By the secret's name.
    pub placeholders: BTreeMap<String, String>,
    #[serde(flatten)]
    pub network: egressd::Saved,
    /// Whether its name goes in /etc/hosts, as an image has no other way to resolve that.
    #[serde(default)]
    pub lists_hostname: bool,
    /// What its template's build added to the image, which is no part of its quota.
    #[serde(default)]
    pub template_mib: u32,
    /// The runs of pages that a trial of its template wrote to, as it woke and ran a command.
    #[serde(default)]
    pub hot_pages: Vec<(u32, u16)>,
}

impl Note {
    pub(crate) fn new(cpus: u32, memory_mib: u32) -> Self {
        Self { version: VERSION, cpus, memory_mib, ..Self::default() }
    }

    pub(crate) fn of(snapshot: &Snapshot) -> Result<Self, Error> {
        match serde_json::from_slice::<Self>(snapshot.note()) {
            Ok(note) if note.version <= VERSION => Ok(note),
            Ok(note) => Err(Error::Incompatible(format!(
                "it has the newer format {}; upgrade to read it",
                note.version
            ))),
            Err(error) => {
                Err(Error::Incompatible(format!("it is not of a sandbox that this version knows: {error}")))
            }
        }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("plain data always encodes")
    }

    /// The host's own limit, for a guest that ignores its quota. It leaves room for the file system's tables.
    pub(crate) fn disk_limit_mib(&self) -> u32 {
        self.disk_mib
            .map_or(u32::MAX, |quota| quota.saturating_add(quota / 4 + 32).saturating_add(self.template_mib))
    }
}
