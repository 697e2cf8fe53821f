//! Keeps the shared tables and the ledger in step.
//!
//! A cluster writes a record to the ledger first, and each node mirrors it from there to its table. A single host
//! writes its table first, and sends the record to its backup later.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Arc, Mutex};

use cluster::{Entry, Revision};
use serde::{Deserialize, Serialize};

use super::Core;
use super::connection::Connection;
use super::entries::{parse_body, retry_lost_races_blocking, to_body};
use super::kinds::{FollowUp, Shared};
use super::queue::{Item, Queue};
use crate::daemon::catalog::{SharedTag, SnapshotRecord};
use crate::daemon::database::{Database, Record, Survive, Table};
use crate::daemon::keyed_lock::KeyedLock;
use crate::daemon::refusal::{Kind, Refusal, Result};
use crate::daemon::shared_table::{Update, Writer};
use crate::daemon::tasks::blocking;
use crate::daemon::tenants::{Key, KeySessions, StoredSecret, Tenant};
use crate::error::Doing;
use crate::lock;

/// A change that the backup lacks.
#[derive(Clone, Serialize, Deserialize)]
struct Unsent {
    /// `KIND/ID` of the record that changed.
    id: String,
}

impl Record for Unsent {
    const KIND: &'static str = "unsent";

    fn id(&self) -> &str {
        &self.id
    }
}

/// The generic methods of [`Records`] for one kind, so that they can be chosen by the kind's name.
struct KindMethods {
    name: &'static str,
    attach: fn(&Arc<Records>),
    local_ids: fn(&Records) -> Vec<String>,
    mirror: fn(&Records, &str, bool) -> Result<FollowUp>,
    send: fn(&Records, &str) -> Result<()>,
}

const fn methods_of<T: Shared>() -> KindMethods {
    KindMethods {
        name: T::KIND,
        attach: |records| T::table(&records.core).set_writer(records),
        local_ids: Records::local_ids::<T>,
        mirror: Records::mirror::<T>,
        send: Records::send::<T>,
    }
}

static KINDS: [KindMethods; 6] = [
    methods_of::<Tenant>(),
    methods_of::<Key>(),
    methods_of::<KeySessions>(),
    methods_of::<StoredSecret>(),
    methods_of::<SnapshotRecord>(),
    methods_of::<SharedTag>(),
];

/// `None` for a kind that only a later release knows.
fn kind_named(name: &str) -> Option<&'static KindMethods> {
    KINDS.iter().find(|kind| kind.name == name)
}

/// A record that has been written to the ledger.
struct Published<T> {
    record: T,
    revision: Revision,
}

/// Every call that is not `async` blocks.
pub(super) struct Records {
    connection: Arc<Connection>,
    core: Core,
    queue: Arc<Queue>,
    unsent: Table<Unsent>,
    /// Held while a table is made to agree with the ledger, or gets ahead of the backup.
    mirroring: Mutex<()>,
    /// Locked by `KIND/ID` until a change has taken its whole effect, so that whoever hears of it second waits too.
    applying: KeyedLock,
}

impl<T: Shared> Writer<T> for Records {
    fn put(&self, id: &str, update: Update<'_, T>) -> Result<Arc<T>> {
        if self.connection.cluster.is_none() {
            let table = &T::table(&self.core).local;
            let new = update(table.get(id).as_deref().cloned())?;
            return self.change_then_back_up(T::KIND, id, || table.put(new, Survive::HostCrash));
        }
        let Published { record, revision } = self.publish(id, update)?;
        self.propagate::<T>(&revision)?;
        Ok(Arc::new(record))
    }

    fn remove(&self, id: &str) -> Result<()> {
        if self.connection.cluster.is_none() {
            let table = &T::table(&self.core).local;
            return self.change_then_back_up(T::KIND, id, || table.remove(id, Survive::HostCrash));
        }
        let revision = self.remove_entry::<T>(id)?;
        self.propagate::<T>(&revision)
    }

    fn fetch_files(&self, record: &T, dir: &Path) -> Result<()> {
        let entry = self.connection.ledger().get(T::KIND, record.id())?;
        let stored: Option<T> = parse_body(&entry.body)?;
        if !stored.is_some_and(|stored| stored.has_same_files(record)) {
            return Err(not_in_store(&entry));
        }
        fetch_files(&self.connection, &self.core, &entry, dir)
    }
}

fn not_in_store(entry: &Entry) -> Refusal {
    Kind::NotFound.because(format!("the {} {} was not found in the store", entry.kind, entry.id))
}

/// Makes `dir` with the entry's files.
pub(super) fn fetch_files(connection: &Connection, core: &Core, entry: &Entry, dir: &Path) -> Result<()> {
    if entry.files.is_empty() {
        return Err(not_in_store(entry));
    }
    core.admission.check_disk()?;
    Ok(connection.store.fetch(&entry.files, dir)?)
}

impl Records {
    /// Takes over the writes of every shared table.
    pub(super) fn attach(
        connection: Arc<Connection>,
        core: Core,
        queue: Arc<Queue>,
        database: &Arc<Database>,
    ) -> Result<Arc<Self>> {
        let unsent = Table::load(database)?;
        let records = Arc::new(Self {
            connection,
            core,
            queue,
            unsent,
            mirroring: Mutex::default(),
            applying: KeyedLock::default(),
        });
        for kind in &KINDS {
            (kind.attach)(&records);
        }
        Ok(records)
    }

    fn local_ids<T: Shared>(&self) -> Vec<String> {
        T::table(&self.core).local.all().iter().map(|record| record.id().to_owned()).collect()
    }
}

/// From the table to the ledger.
impl Records {
    fn publish<T: Shared>(&self, id: &str, update: Update<'_, T>) -> Result<Published<T>> {
        let store = &self.connection.store;
        retry_lost_races_blocking(|| {
            let mut entry = store.ledger.get(T::KIND, id)?;
            let record = update(parse_body(&entry.body)?)?;
            let body = to_body(&record)?;
            let files = match record.folder(&self.core)? {
                Some(dir) => parcel::open_folder(&dir)
                    .and_then(|sources| store.layer_cache().hash_files(sources))
                    .doing("read what is to be stored")?,
                None => Vec::new(),
            };
            let published = store.publish(&mut entry, &files, |entry| {
                entry.body = body;
                entry.cpu.clone_from(&self.connection.cpu);
            });
            if published.is_err() && entry.body.is_null() {
                // The entry was written only to announce the uploads.
                let _ = store.ledger.remove(&entry);
            }
            Ok(Published { record, revision: published? })
        })
    }

    fn remove_entry<T: Shared>(&self, id: &str) -> Result<Revision> {
        let ledger = self.connection.ledger();
        Ok(ledger.change(T::KIND, id, |entry| ledger.remove(&entry))?)
    }

    /// Returns once our own table, and that of every node in reach, shows a change that we made in the ledger.
    fn propagate<T: Shared>(&self, revision: &Revision) -> Result<()> {
        let others = self.connection.cluster.iter().flat_map(|cluster| cluster.members().others());
        let other_ids: Vec<_> = others.map(|node| node.id.clone()).collect();
        self.connection.propagate(revision, &other_ids);
        // On this node, whoever asked for the change follows it up.
        let _ = self.mirror::<T>(&revision.id, revision.removed)?;
        Ok(())
    }

    /// Makes the ledger agree with the table about one record.
    fn send<T: Shared>(&self, id: &str) -> Result<()> {
        let revision = match T::table(&self.core).local.get(id) {
            None => self.remove_entry::<T>(id)?,
            // Its files came from the store, and have not been fetched.
            Some(own) if own.folder(&self.core)?.is_some_and(|dir| !dir.exists()) => return Ok(()),
            Some(own) => self.publish(id, &|_| Ok(T::clone(&own)))?.revision,
        };
        self.connection.propagate(&revision, &[]);
        Ok(())
    }

    /// Gives a new ledger all of our records. A backup gets them in the background.
    pub(super) fn send_all(&self) -> Result<()> {
        self.core.catalog.templates.update_table_from_folders()?;
        for kind in &KINDS {
            for id in (kind.local_ids)(self) {
                if self.connection.cluster.is_none() {
                    self.change_then_back_up(kind.name, &id, || Ok(()))?;
                    continue;
                }
                // Another node may have brought the record, and changed it since.
                if self.connection.ledger().get(kind.name, &id)?.body.is_null() {
                    (kind.send)(self, &id)?;
                }
            }
        }
        Ok(())
    }

    /// Notes that the backup lacks a record's change, and then makes the change.
    fn change_then_back_up<T>(&self, kind: &str, id: &str, change: impl FnOnce() -> Result<T>) -> Result<T> {
        let _mirroring = lock(&self.mirroring);
        let unsent = self.unsent.put(Unsent { id: format!("{kind}/{id}") }, Survive::HostCrash)?;
        self.queue.add(Item::Record(unsent.id.clone()));
        change()
    }

    /// The records that the backup lacks. Does not block.
    pub(super) fn backlog(&self) -> Vec<Item> {
        self.unsent.all().iter().map(|unsent| Item::Record(unsent.id.clone())).collect()
    }

    /// Makes the backup agree with the table about the record `KIND/ID`.
    pub(super) fn back_up(&self, key: &str) -> Result<()> {
        let unsent_before = {
            // Waits until the change that queued the record has been made.
            let _mirroring = lock(&self.mirroring);
            self.unsent.get(key)
        };
        if let Some((kind, id)) = key.split_once('/')
            && let Some(kind) = kind_named(kind)
        {
            (kind.send)(self, id)?;
        }
        let _mirroring = lock(&self.mirroring);
        match (unsent_before, self.unsent.get(key)) {
            (Some(before), Some(now)) if Arc::ptr_eq(&before, &now) => {
                self.unsent.remove(key, Survive::DaemonCrash)
            }
            // The record has changed again, and is in the queue again.
            _ => Ok(()),
        }
    }
}

/// From the ledger to the table.
impl Records {
    /// Returns once this node acts on the record as the view shows it. `was_removed` is another node's word that the
    /// entry is gone on purpose.
    pub(super) async fn apply_change(
        self: &Arc<Self>,
        kind: &str,
        id: &str,
        was_removed: bool,
    ) -> Result<()> {
        let Some(kind) = kind_named(kind) else { return Ok(()) };
        let _applying = self.applying.lock(&format!("{}/{id}", kind.name)).await;
        let records = Arc::clone(self);
        let id = id.to_owned();
        match blocking(move || (kind.mirror)(&records, &id, was_removed)).await? {
            FollowUp::Nothing => {}
            FollowUp::RefreshAccess(tenant) => self.core.sandboxes.refresh_access(&tenant).await,
        }
        Ok(())
    }

    /// For the daemon's start, when there is no VM to follow up on.
    pub(super) fn mirror_all(&self) -> Result<()> {
        for kind in &KINDS {
            let mut ids = BTreeSet::from_iter((kind.local_ids)(self));
            ids.extend(self.connection.ledger().all_cached(kind.name).iter().map(|entry| entry.id.clone()));
            for id in ids {
                let _ = (kind.mirror)(self, &id, false)?;
            }
        }
        Ok(())
    }

    /// Makes the table agree with the view of the ledger about one record.
    fn mirror<T: Shared>(&self, id: &str, was_removed: bool) -> Result<FollowUp> {
        let mirroring = lock(&self.mirroring);
        let table = &T::table(&self.core).local;
        let old = table.get(id);
        let new: Option<T> = match self.connection.ledger().cached(T::KIND, id) {
            Some(entry) => parse_body(&entry.body)?,
            None => None,
        };
        let changed = match (old, new) {
            (Some(old), Some(new)) if to_body(&*old)? == to_body(&new)? => return Ok(FollowUp::Nothing),
            // A node of a cluster mirrors everything again when it starts.
            (_, Some(new)) if self.connection.cluster.is_some() => table.put(new, Survive::DaemonCrash)?,
            (_, Some(new)) => table.put(new, Survive::HostCrash)?,
            (Some(old), None) if was_removed || self.connection.is_ledger_intact() => {
                table.remove(id, Survive::HostCrash)?;
                old
            }
            (_, None) => return Ok(FollowUp::Nothing),
        };
        drop(mirroring);
        changed.take_effect(&self.core)
    }
}
