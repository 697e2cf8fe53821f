//! The kinds of record that every node has, and what a change of each kind means for a node.

use std::path::PathBuf;

use super::Core;
use crate::daemon::catalog::{SharedTag, SnapshotRecord};
use crate::daemon::database::Record;
use crate::daemon::refusal::Result;
use crate::daemon::shared_table::SharedTable;
use crate::daemon::tenants::{Key, KeySessions, StoredSecret, Tenant};

/// What is left to do after another node's change has been copied to this node's table.
#[must_use]
pub(super) enum FollowUp {
    Nothing,
    /// This tenant's VMs must get the tenant's new secrets.
    RefreshAccess(String),
}

pub(super) trait Shared: Record {
    fn table(core: &Core) -> &SharedTable<Self>;

    /// Where a node keeps the record's files, once it has needed them. `None` for a kind that has no files.
    fn folder(&self, _: &Core) -> Result<Option<PathBuf>> {
        Ok(None)
    }

    /// Whether `other`, which has the same id, stands for the same files.
    fn has_same_files(&self, _other: &Self) -> bool {
        true
    }

    /// Called once another node's change has put the record in the table, or taken it out.
    fn take_effect(&self, _: &Core) -> Result<FollowUp> {
        Ok(FollowUp::Nothing)
    }
}

impl Shared for Tenant {
    fn table(core: &Core) -> &SharedTable<Self> {
        &core.tenants.quotas.table
    }
}

impl Shared for Key {
    fn table(core: &Core) -> &SharedTable<Self> {
        &core.tenants.keys.table
    }
}

impl Shared for KeySessions {
    fn table(core: &Core) -> &SharedTable<Self> {
        &core.tenants.sessions.table
    }
}

impl Shared for StoredSecret {
    fn table(core: &Core) -> &SharedTable<Self> {
        &core.tenants.secrets.table
    }

    fn take_effect(&self, _: &Core) -> Result<FollowUp> {
        Ok(FollowUp::RefreshAccess(self.tenant.clone()))
    }
}

impl Shared for SnapshotRecord {
    fn table(core: &Core) -> &SharedTable<Self> {
        &core.catalog.snapshots.table
    }

    fn folder(&self, core: &Core) -> Result<Option<PathBuf>> {
        Ok(Some(core.catalog.snapshots.dir_of(&self.id)))
    }

    fn take_effect(&self, core: &Core) -> Result<FollowUp> {
        if Self::table(core).local.get(&self.id).is_none() {
            core.catalog.snapshots.remove_folder(&self.id);
        }
        Ok(FollowUp::Nothing)
    }
}

impl Shared for SharedTag {
    fn table(core: &Core) -> &SharedTable<Self> {
        &core.catalog.templates.tags
    }

    fn folder(&self, core: &Core) -> Result<Option<PathBuf>> {
        core.catalog.templates.build_dir(self).map(Some)
    }

    fn has_same_files(&self, other: &Self) -> bool {
        self.build == other.build
    }

    fn take_effect(&self, core: &Core) -> Result<FollowUp> {
        core.catalog.templates.follow_table(self)?;
        Ok(FollowUp::Nothing)
    }
}
