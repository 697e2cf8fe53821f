//! Tenants' snapshots, which outlive their sandboxes and serve as templates.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use snapshot::Draft;

use super::refusal::{Kind, Result};
use super::store::Record;
use super::{Daemon, now};
use crate::template::builtin::Builtin;
use crate::template::names::{DEFAULT_TAG, Name};
use crate::{Snapshot, lock, random};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SnapshotRecord {
    pub id: String,
    pub tenant: String,
    pub sandbox: String,
    /// `NAME:TAG`. Of several with one name, the newest is meant.
    pub name: Option<String>,
    /// vCPUs, and MiB of memory and of disk.
    pub sizes: [u32; 3],
    pub created: i64,
}

impl Record for SnapshotRecord {
    const KIND: &'static str = "snapshot";

    fn id(&self) -> &str {
        &self.id
    }
}

/// `[TEAM/]NAME[:TAG]` as it is stored.
fn full_name(typed: &str) -> Result<String> {
    let Name { name, tag } = Name::parse(typed)?;
    Ok(format!("{name}:{}", tag.as_deref().unwrap_or(DEFAULT_TAG)))
}

impl SnapshotRecord {
    pub(crate) fn is_called(&self, typed: &str) -> bool {
        let Ok(wanted) = full_name(typed) else { return false };
        self.name.as_ref() == Some(&wanted) || wanted.split_once(':') == Some((&self.id, DEFAULT_TAG))
    }
}

impl Daemon {
    pub(super) fn snapshot_record(&self, tenant: &str, wanted: &str) -> Result<Arc<SnapshotRecord>> {
        let found = self.snapshots.filter(|record| record.tenant == tenant && record.is_called(wanted));
        let missing = || Kind::NotFound.because(format!("the template or snapshot {wanted:?} was not found"));
        found.into_iter().max_by_key(|record| record.created).ok_or_else(missing)
    }

    pub(super) fn open_snapshot(&self, record: &SnapshotRecord) -> Result<Snapshot> {
        let dir = self.snapshot_dir(&record.id);
        self.fetch(SnapshotRecord::KIND, &record.id, &dir, |_| true)?;
        Ok(Snapshot::open(dir)?)
    }

    pub(super) fn snapshot_dir(&self, id: &str) -> PathBuf {
        self.dir.join("snapshots").join(id)
    }

    pub(crate) fn take_snapshot(
        &self,
        tenant: &str,
        id: &str,
        name: Option<&str>,
    ) -> Result<Arc<SnapshotRecord>> {
        let name = name.map(full_name).transpose()?;
        if let Some(name) = &name {
            let is_taken = Builtin::called(name).is_some() || self.template(tenant, name)?.is_some();
            Kind::Invalid.unless(!is_taken, || format!("{name} is the name of a template"))?;
        }
        let within_quota = || {
            let (held, most) =
                (self.snapshots.filter(|other| other.tenant == tenant).len(), self.quotas(tenant).snapshots);
            Kind::Quota.unless((held as u64) < most, || format!("the quota of {most} snapshots is used up"))
        };
        let (snapshot_id, _no_collecting) = (random::id(), self.collecting.read());
        let dir = self.snapshot_dir(&snapshot_id);
        let sizes = self.operate(tenant, id, |record, live| {
            within_quota().and(self.check_disk())?;
            match live.vm() {
                Some(vm) => vm.snapshot(&dir)?,
                None => {
                    let stored = self.open_stored(&record)?;
                    Draft::new(&dir, stored.contents().clone())?
                        .publish(stored.state().into(), stored.note().into())?
                }
            };
            Ok([record.cpus, record.memory_mib, record.disk_mib])
        })?;
        let new = SnapshotRecord {
            id: snapshot_id,
            tenant: tenant.into(),
            sandbox: id.into(),
            name,
            sizes,
            created: now(),
        };
        // A cluster first sends it to the store, which takes too long for others to wait.
        let _alone = self.cluster().is_none().then(|| lock(&self.naming));
        self.keep(&new.id, |_| within_quota().map(|()| new.clone()))
            .inspect_err(|_| drop(fs::remove_dir_all(&dir)))
    }

    /// Sandboxes made from it go on.
    pub(crate) fn remove_snapshot(&self, tenant: &str, wanted: &str) -> Result<()> {
        self.discard::<SnapshotRecord>(&self.snapshot_record(tenant, wanted)?.id)
    }
}
