//! A sandbox's snapshots, checkpoints and forks, as a tree.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sandboxes::State;

/// The header with a checkpoint's id, in the answer to a request for a checkpoint.
pub(crate) const CHECKPOINT_HEADER: &str = "sandboxd-checkpoint";

/// The query parameters of a request for a checkpoint.
#[derive(Deserialize, JsonSchema)]
pub(crate) struct CheckpointQuery {
    /// How many of its last checkpoints the sandbox keeps from now on: at most 100. The older ones are removed first.
    pub keep: Option<u32>,
}

/// A sandbox's ancestors, and all that came from them.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct Tree {
    /// The sandbox that the request named.
    #[serde(rename = "sandboxID")]
    pub sandbox: String,
    /// Depth first, with the oldest sibling first. The first node is the root.
    pub nodes: Vec<TreeNode>,
    /// Whether distant relatives are left out, as a tree has at most 2000 nodes and 100 generations of ancestors.
    pub truncated: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum NodeKind {
    /// A sandbox that was created from a template, or started from its parent node.
    Sandbox,
    /// A sandbox that a fork made.
    Fork,
    Snapshot,
    Checkpoint,
    /// The checkpoint that a suspend stored.
    Suspend,
    /// A kind that only a newer daemon knows.
    #[serde(other)]
    Other,
}

/// A sandbox, or a state that was saved of a sandbox.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TreeNode {
    /// The id of a sandbox, a snapshot or a checkpoint. A checkpoint's id is `SANDBOX@NUMBER`.
    pub id: String,
    pub kind: NodeKind,
    /// The node that this node comes after. Null for the root.
    pub parent: Option<String>,
    /// The sandbox that this node is, or was taken of.
    #[serde(rename = "sandboxID")]
    pub sandbox: String,
    /// Null if the time has been forgotten with the sandbox.
    pub created_at: Option<String>,
    pub name: Option<String>,
    /// Whether the node's id serves as a rollback's `snapshotID`, and as a create's `templateID`.
    pub kept: bool,
    /// A sandbox's state. Null if the sandbox has ended, or is on another node of the cluster.
    pub status: Option<State>,
    /// The node that a sandbox's present state comes after, which may be the sandbox's own node.
    pub head: Option<String>,
}
