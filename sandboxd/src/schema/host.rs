//! The daemon's health, its garbage collection, and a cluster's nodes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The answer of a daemon that serves.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct Health {
    /// Always `ok`.
    pub status: String,
    /// The version of sandboxd.
    pub version: String,
}

/// What a client needs in order to use the HTTPS of `--auto-tls`.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct TlsAuthority {
    /// This name and all below it have certificates.
    pub domain: String,
    /// The authority's certificate, in PEM.
    pub certificate: String,
}

/// What a garbage collection removed.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Collected {
    /// Records of lost sandboxes.
    pub lost_sandboxes: usize,
    /// Directories on the host that nothing referred to.
    pub stray_folders: usize,
    /// Layers in the object store that nothing referred to.
    pub stray_layers: usize,
}

/// A node of the cluster, as it last announced itself.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Node {
    #[serde(rename = "nodeID")]
    pub id: String,
    pub name: String,
    /// Where other nodes reach this node.
    pub address: String,
    /// The kind of CPU. Sandboxes move only between nodes of the same kind.
    pub cpu: String,
    /// Whether the node takes no more sandboxes.
    pub draining: bool,
    /// How many sandboxes the node has.
    pub sandboxes: u64,
    /// Memory given to the node's sandboxes, in MiB.
    #[serde(rename = "usedMB")]
    pub used_mib: u64,
    /// Memory that the node can give to sandboxes, in MiB.
    #[serde(rename = "capacityMB")]
    pub capacity_mib: u64,
}
