//! The records that every node has. In a cluster they are written to the ledger first, and copied from there to
//! each node's tables. One host writes its tables first, and copies those to its backup.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cluster::Mark;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Remote, SharedTag, until_unopposed};
use crate::daemon::accounts::Tenant;
use crate::daemon::refusal::{Kind, Result};
use crate::daemon::store::{Record, Survive, Table};
use crate::daemon::{Daemon, Key, SnapshotRecord, StoredSecret};
use crate::error::Doing;
use crate::lock;

pub(in crate::daemon) trait Shared: Record {
    fn table(daemon: &Daemon) -> &Table<Self>;

    /// Where a node keeps its files, once it has needed them.
    fn folder(&self, _: &Daemon) -> Option<PathBuf> {
        None
    }

    /// Called once it has been put in the table, or taken out.
    fn take_effect(&self, _: &Daemon, _is_present: bool) -> Result<()> {
        Ok(())
    }
}

impl Shared for Tenant {
    fn table(daemon: &Daemon) -> &Table<Self> {
        &daemon.tenants
    }
}

impl Shared for Key {
    fn table(daemon: &Daemon) -> &Table<Self> {
        &daemon.keys
    }
}

impl Shared for StoredSecret {
    fn table(daemon: &Daemon) -> &Table<Self> {
        &daemon.secrets
    }

    fn take_effect(&self, daemon: &Daemon, _: bool) -> Result<()> {
        daemon.refresh_access(&self.tenant);
        Ok(())
    }
}

impl Shared for SnapshotRecord {
    fn table(daemon: &Daemon) -> &Table<Self> {
        &daemon.snapshots
    }

    fn folder(&self, daemon: &Daemon) -> Option<PathBuf> {
        Some(daemon.snapshot_dir(&self.id))
    }

    fn take_effect(&self, daemon: &Daemon, is_present: bool) -> Result<()> {
        let _ = (!is_present).then(|| fs::remove_dir_all(daemon.snapshot_dir(&self.id)));
        Ok(())
    }
}

/// A change that the backup lacks.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Unsent {
    /// `KIND/ID`.
    pub id: String,
}

impl Record for Unsent {
    const KIND: &'static str = "unsent";

    fn id(&self) -> &str {
        &self.id
    }
}

/// What is done alike for each kind.
struct Handling {
    kind: &'static str,
    ids: fn(&Daemon) -> Vec<String>,
    mirror: fn(&Daemon, &str, bool) -> Result<()>,
    share: fn(&Daemon, &str) -> Result<()>,
}

const fn handling<T: Shared>() -> Handling {
    Handling {
        kind: T::KIND,
        ids: |daemon| T::table(daemon).filter(|_| true).iter().map(|record| record.id().to_owned()).collect(),
        mirror: Daemon::mirror_one::<T>,
        share: Daemon::share_own::<T>,
    }
}

const KINDS: [Handling; 5] = [
    handling::<Tenant>(),
    handling::<Key>(),
    handling::<StoredSecret>(),
    handling::<SnapshotRecord>(),
    handling::<SharedTag>(),
];

pub(super) fn parse<T: DeserializeOwned>(body: &Value) -> Result<T> {
    // The parser's message could quote a secret.
    T::deserialize(body)
        .map_err(|_| Kind::Internal.because("a shared record is malformed, or from a later release"))
}

impl Daemon {
    fn ledger_first(&self) -> Option<&Remote> {
        self.remote.as_ref().filter(|remote| remote.cluster.is_some())
    }

    /// Replaces the record `id` with what `make` makes of it, on every node that can be reached.
    pub(in crate::daemon) fn keep<T: Shared>(
        &self,
        id: &str,
        make: impl Fn(Option<T>) -> Result<T>,
    ) -> Result<Arc<T>> {
        let make = |old| make(old).and_then(|new| self.check_storable(&new).map(|()| new));
        let Some(remote) = self.ledger_first() else {
            let new = make(T::table(self).get(id).as_deref().cloned())?;
            let record = self.with_backup(T::KIND, id, || T::table(self).put(new, Survive::HostCrash))?;
            return record.take_effect(self, true).map(|()| record);
        };
        let (record, mark) = self.publish(remote, id, make)?;
        self.spread(remote, &mark).map(|()| Arc::new(record))
    }

    /// Likewise removes it.
    pub(in crate::daemon) fn discard<T: Shared>(&self, id: &str) -> Result<()> {
        let Some(remote) = self.ledger_first() else {
            let old = T::table(self).get(id);
            self.with_backup(T::KIND, id, || T::table(self).remove(id, Survive::HostCrash))?;
            return old.map_or(Ok(()), |old| old.take_effect(self, false));
        };
        let ledger = &remote.depot.ledger;
        self.spread(remote, &ledger.change(T::KIND, id, |entry| ledger.remove(&entry))?)
    }

    /// Makes a change to a table, and has the backup follow, if there is one.
    fn with_backup<T>(&self, kind: &str, id: &str, change: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(remote) = &self.remote else { return change() };
        let _alone = lock(&remote.mirroring);
        let note = self.unsent.put(Unsent { id: format!("{kind}/{id}") }, Survive::HostCrash)?;
        remote.errands.add(&note.id);
        change()
    }

    /// Makes the backup say of the record `KIND/ID` what the table does.
    pub(super) fn back_up(&self, remote: &Remote, errand: &str) -> Result<()> {
        // Once the change that wrote this note has been made.
        let noted = (lock(&remote.mirroring), self.unsent.get(errand)).1;
        let (kind, id) = errand.split_once('/').unwrap_or_default();
        KINDS.iter().filter(|it| it.kind == kind).try_for_each(|it| (it.share)(self, id))?;
        let _alone = lock(&remote.mirroring);
        let is_current =
            noted.zip(self.unsent.get(errand)).is_some_and(|(then, now)| Arc::ptr_eq(&then, &now));
        if is_current { self.unsent.remove(errand, Survive::DaemonCrash) } else { Ok(()) }
    }

    fn publish<T: Shared>(
        &self,
        remote: &Remote,
        id: &str,
        make: impl Fn(Option<T>) -> Result<T>,
    ) -> Result<(T, Mark)> {
        until_unopposed(|| {
            let mut entry = remote.depot.ledger.get(T::KIND, id)?;
            let record = make(parse(&entry.body)?)?;
            let sources = record.folder(self).map_or(Ok(Vec::new()), |dir| parcel::open_folder(&dir));
            let parcels =
                sources.and_then(|it| remote.depot.shelf.label(it)).doing("read what is to be stored")?;
            let published = remote.depot.publish(&mut entry, &parcels, |entry| {
                (entry.body, entry.cpu) = (json!(record), remote.cpu.clone());
            });
            if published.is_err() && entry.body.is_null() {
                let _ = remote.depot.ledger.remove(&entry);
            }
            Ok((record, published?))
        })
    }

    fn spread(&self, remote: &Remote, mark: &Mark) -> Result<()> {
        let others = remote.cluster.iter().flat_map(|cluster| cluster.members().others());
        self.tell(remote, mark, &Vec::from_iter(others.map(|node| node.id.clone())));
        self.mirror(&mark.kind, &mark.id, mark.removed)
    }

    /// Makes the folder of a record that came from elsewhere, if `is_it` holds of its entry's body.
    pub(in crate::daemon) fn fetch(
        &self,
        kind: &str,
        id: &str,
        dir: &Path,
        is_it: impl Fn(&Value) -> bool,
    ) -> Result<()> {
        let Some(remote) = self.remote.as_ref().filter(|_| !dir.exists()) else { return Ok(()) };
        let entry = remote.depot.ledger.get(kind, id)?;
        let is_stored = !entry.files.is_empty() && is_it(&entry.body);
        Kind::NotFound.unless(is_stored, || format!("the {kind} {id} was not found in the store"))?;
        self.check_disk().and_then(|()| Ok(remote.depot.fetch(&entry.files, dir)?))
    }

    /// `was_removed` is someone's word that its entry is gone on purpose. A kind that we do not know is a later
    /// release's own.
    pub(super) fn mirror(&self, kind: &str, id: &str, was_removed: bool) -> Result<()> {
        KINDS.iter().find(|it| it.kind == kind).map_or(Ok(()), |it| (it.mirror)(self, id, was_removed))
    }

    pub(super) fn mirror_all(&self) -> Result<()> {
        KINDS.iter().try_for_each(|Handling { kind, ids, mirror, .. }| {
            let seen = self.remote.iter().flat_map(|remote| remote.depot.ledger.all_seen(kind));
            let all = BTreeSet::from_iter(seen.map(|entry| entry.id.clone()).chain(ids(self)));
            all.iter().try_for_each(|id| mirror(self, id, false))
        })
    }

    fn mirror_one<T: Shared>(&self, id: &str, was_removed: bool) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        let (alone, table) = (lock(&remote.mirroring), T::table(self));
        let new: Option<T> =
            remote.depot.ledger.seen(T::KIND, id).map_or(Ok(None), |entry| parse(&entry.body))?;
        // A cluster's node copies everything again when it starts.
        let survive =
            if remote.cluster.is_some() && new.is_some() { Survive::DaemonCrash } else { Survive::HostCrash };
        let (record, is_present) = match (table.get(id), new) {
            (old, Some(new)) if json!(old.as_deref()) != json!(new) => (table.put(new, survive)?, true),
            (Some(old), None) if was_removed || remote.is_intact() => {
                table.remove(id, survive).map(|()| (old, false))?
            }
            _ => return Ok(()),
        };
        // That may wait for a sandbox's long operation.
        drop(alone);
        record.take_effect(self, is_present)
    }

    /// Gives a new ledger our records. A backup gets them in the background.
    pub(super) fn share_all(&self) -> Result<()> {
        self.record_tags()?;
        for (handling, id) in KINDS.iter().flat_map(|it| (it.ids)(self).into_iter().map(move |id| (it, id))) {
            match self.ledger_first() {
                None => self.with_backup(handling.kind, &id, || Ok(()))?,
                // Another node may have brought it, and changed it since.
                Some(remote) if remote.depot.ledger.get(handling.kind, &id)?.body.is_null() => {
                    (handling.share)(self, &id)?
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    /// Makes the ledger say of it what the table does.
    fn share_own<T: Shared>(&self, id: &str) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        let mark = match T::table(self).get(id) {
            None => remote.depot.ledger.change(T::KIND, id, |entry| remote.depot.ledger.remove(&entry))?,
            Some(own) if own.folder(self).is_some_and(|dir| !dir.exists()) => return Ok(()),
            Some(own) => self.publish(remote, id, |_| Ok(T::clone(&own)))?.1,
        };
        self.tell(remote, &mark, &[]);
        Ok(())
    }
}
