//! Tenants' snapshots, which outlive their sandboxes and serve as templates.

use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use tokio::sync::{RwLock, RwLockReadGuard};

use super::CatalogSetup;
use super::templates::e2b_lacks;
use crate::daemon::database::Record;
use crate::daemon::layout;
use crate::daemon::lifecycle::{Ancestor, Place};
use crate::daemon::mounts::MountRecord;
use crate::daemon::refusal::{Kind, Result};
use crate::daemon::shared_table::SharedTable;
use crate::daemon::sizes::Sizes;
use crate::daemon::tasks::blocking;
use crate::daemon::tenants::Tenants;
use crate::files::remove_all_but;
use crate::template::names::{DEFAULT_TAG, Name};
use crate::{Snapshot, lock};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SnapshotRecord {
    pub id: String,
    pub tenant: String,
    /// The id of the sandbox that the snapshot was taken of.
    pub sandbox: String,
    /// `NAME:TAG`. Of several snapshots with one name, the newest is meant.
    pub name: Option<String>,
    pub sizes: Sizes,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<MountRecord>,
    pub created: i64,
    /// Where in its sandbox's life the snapshot was taken.
    #[serde(default, skip_serializing_if = "Place::is_start")]
    pub parent: Place,
    /// The ancestors of that sandbox, whose own record the snapshot may outlive.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ancestors: Vec<Ancestor>,
}

impl Record for SnapshotRecord {
    const KIND: &'static str = "snapshot";

    fn id(&self) -> &str {
        &self.id
    }
}

/// Turns `[TEAM/]NAME[:TAG]` into the form that is stored.
pub(super) fn full_name(typed: &str) -> Result<String> {
    let Name { name, tag } = Name::parse(typed)?;
    Ok(format!("{name}:{}", tag.as_deref().unwrap_or(DEFAULT_TAG)))
}

impl SnapshotRecord {
    /// The parent of a sandbox that is started from this snapshot.
    pub(in crate::daemon) fn as_ancestor(&self) -> Ancestor {
        Ancestor { sandbox: self.sandbox.clone(), place: Place::of_snapshot(&self.id), by_fork: false }
    }

    /// Whether `typed` is the snapshot's name or its id.
    pub(crate) fn is_called(&self, typed: &str) -> bool {
        let Ok(wanted) = full_name(typed) else { return false };
        self.name.as_ref() == Some(&wanted) || wanted.split_once(':') == Some((&self.id, DEFAULT_TAG))
    }
}

pub(crate) struct Snapshots {
    pub(in crate::daemon) table: Arc<SharedTable<SnapshotRecord>>,
    /// Holds a folder for each snapshot that this host has taken or fetched.
    dir: PathBuf,
    tenants: Arc<Tenants>,
    /// Held from the check of the quota until the record is written. A cluster has none: there a write first uploads
    /// the snapshot, which takes too long for others to wait.
    writing: Option<Mutex<()>>,
    /// Read-locked while a snapshot has a folder but no record yet.
    collecting: RwLock<()>,
}

impl Snapshots {
    pub(super) fn load(setup: &CatalogSetup<'_>) -> Result<Self> {
        Ok(Self {
            table: Arc::new(SharedTable::load(setup.database, setup.deployment)?),
            dir: setup.data_dir.join(layout::SNAPSHOTS),
            tenants: Arc::clone(setup.tenants),
            writing: (!setup.deployment.is_cluster()).then(Mutex::default),
            collecting: RwLock::default(),
        })
    }

    /// Of all tenants.
    pub(crate) fn count(&self) -> usize {
        self.table.local.all().len()
    }

    pub(crate) fn of_tenant(&self, tenant: &str) -> Vec<Arc<SnapshotRecord>> {
        self.table.local.filter(|record| record.tenant == tenant)
    }

    pub(in crate::daemon) fn find(&self, tenant: &str, wanted: &str) -> Result<Arc<SnapshotRecord>> {
        let found = self.table.local.filter(|record| record.tenant == tenant && record.is_called(wanted));
        let newest = found.into_iter().max_by_key(|record| record.created);
        newest.ok_or_else(|| {
            Kind::NotFound
                .because(format!("the template or snapshot {wanted:?} was not found"))
                .in_e2b_words(e2b_lacks(wanted))
        })
    }

    pub(in crate::daemon) fn dir_of(&self, id: &str) -> PathBuf {
        self.dir.join(id)
    }

    pub(in crate::daemon) fn open(&self, record: &SnapshotRecord) -> Result<Snapshot> {
        let dir = self.dir_of(&record.id);
        self.table.fetch_files(record, &dir)?;
        Ok(Snapshot::open(dir)?)
    }

    pub(in crate::daemon) fn check_quota(&self, tenant: &str) -> Result<()> {
        let quota = self.tenants.quotas.of(tenant).snapshots;
        if self.of_tenant(tenant).len() as u64 >= quota {
            return Err(Kind::Quota.because(format!("the quota of {quota} snapshots is used up")));
        }
        Ok(())
    }

    /// While the guard lives, a folder that has no record yet is not taken for a stray.
    pub(in crate::daemon) async fn hold_off_collection(&self) -> RwLockReadGuard<'_, ()> {
        self.collecting.read().await
    }

    /// Records a snapshot whose folder is complete. If that fails, the folder is removed, unless a crash could still
    /// bring the record back.
    pub(in crate::daemon) fn add(&self, record: &SnapshotRecord) -> Result<Arc<SnapshotRecord>> {
        let _writing = self.writing.as_ref().map(lock);
        let added = self.table.put(&record.id, |_| {
            self.check_quota(&record.tenant)?;
            Ok(record.clone())
        });
        if added.is_err() && self.table.local.settle().is_ok() {
            self.remove_folder(&record.id);
        }
        added
    }

    pub(super) fn remove(&self, tenant: &str, wanted: &str) -> Result<()> {
        let record = self.find(tenant, wanted)?;
        self.table.remove(&record.id)?;
        self.remove_folder(&record.id);
        Ok(())
    }

    pub(in crate::daemon) fn remove_folder(&self, id: &str) {
        let _ = fs::remove_dir_all(self.dir_of(id));
    }

    /// Removes the folders that no record names. Returns how many there were.
    pub(in crate::daemon) async fn remove_stray_folders(&self) -> Result<usize> {
        let _collecting = self.collecting.write().await;
        let dir = self.dir.clone();
        let table = Arc::clone(&self.table);
        blocking(move || {
            // A write that failed may have named one of the folders.
            if table.local.settle().is_err() {
                return Ok(0);
            }
            Ok(remove_all_but(&dir, |id| table.local.get(id).is_some()))
        })
        .await
    }
}
