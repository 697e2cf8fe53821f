//! Snapshots of sandboxes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::UnknownFields;

/// A request to take a snapshot.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Take")]
#[serde(expecting = "struct Take")]
pub(crate) struct NewSnapshot {
    /// `NAME` or `NAME:TAG`, which from now on means this snapshot.
    pub name: Option<String>,
    /// False stores the disk alone, so that sandboxes made from the snapshot boot.
    pub memory: Option<bool>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// A snapshot of a sandbox's memory and disk.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Snapshot {
    /// Serves as a `templateID`.
    #[serde(rename = "snapshotID")]
    pub id: String,
    /// The snapshot's name behind its tenant's, if it has a name.
    pub names: Vec<String>,
    /// The sandbox that the snapshot was taken of.
    #[serde(rename = "sandboxID")]
    pub sandbox: String,
    pub created_at: String,
}

/// The query parameters that filter a list of snapshots.
#[derive(Deserialize, JsonSchema)]
pub(crate) struct Filter {
    /// The sandbox that the snapshots were taken of.
    #[serde(rename = "sandboxID")]
    pub sandbox: Option<String>,
    /// The snapshot's name.
    pub name: Option<String>,
}
