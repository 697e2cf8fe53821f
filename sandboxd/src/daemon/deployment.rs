//! The little that the daemon's core knows of where its records are kept.

use serde::Serialize;

use super::refusal::{Kind, Result};
use crate::random;

/// A record must fit an entry of the ledger, beside the names of its files.
const MAX_STORED_RECORD_BYTES: usize = 240 << 10;

#[derive(Clone)]
pub(super) enum Deployment {
    /// One host, with no object store.
    Standalone,
    /// One host that keeps a backup in an object store.
    Backup,
    /// One node of a cluster.
    Cluster { node_id: String },
}

impl Deployment {
    pub(super) fn has_store(&self) -> bool {
        !matches!(self, Self::Standalone)
    }

    pub(super) fn is_cluster(&self) -> bool {
        matches!(self, Self::Cluster { .. })
    }

    /// In a cluster an id begins with this node's id, which tells every node where to find what the id names.
    pub(super) fn new_id(&self) -> String {
        let mut id = random::id();
        if let Self::Cluster { node_id } = self {
            id.replace_range(..node_id.len(), node_id);
        }
        id
    }

    /// Refuses at once a record that the object store could never take.
    pub(super) fn check_storable(&self, record: &impl Serialize) -> Result<()> {
        if !self.has_store() {
            return Ok(());
        }
        if serde_json::to_vec(record).is_ok_and(|json| json.len() <= MAX_STORED_RECORD_BYTES) {
            return Ok(());
        }
        Err(Kind::Invalid
            .because("with a store, metadata, rules and values may hold at most 240 KiB together"))
    }
}
