//! A node's cached copy of the ledger, so that routing a request needs no network call.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::watch;

use super::entry::{Entry, EntryKey, name_of};
use crate::lock;

const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(5);

/// Identifies one change of one entry, so that another node can wait until its view shows the change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Revision {
    /// The entry's kind.
    pub kind: String,
    /// The entry's id.
    pub id: String,
    /// The version that was written, or that was removed.
    version: u64,
    /// Whether the change removed the entry.
    pub removed: bool,
}

impl Revision {
    /// The write that produced `entry`.
    pub fn of_write(entry: &Entry) -> Self {
        let version = version_number(entry.version.as_deref());
        Self { kind: entry.kind.clone(), id: entry.id.clone(), version, removed: false }
    }

    /// The removal of `entry`.
    pub fn of_removal(entry: &Entry) -> Self {
        Self { removed: true, ..Self::of_write(entry) }
    }
}

/// Kubernetes's versions of one type of resource are increasing numbers.
fn version_number(version: Option<&str>) -> u64 {
    version.and_then(|text| text.parse().ok()).unwrap_or(0)
}

pub(super) struct View {
    /// Keyed by [`name_of`].
    entries: Mutex<HashMap<String, Arc<Entry>>>,
    /// The highest version seen, of any entry.
    latest_version: watch::Sender<u64>,
    on_change: Box<dyn Fn(EntryKey) + Send + Sync>,
}

impl View {
    pub(super) fn new(on_change: impl Fn(EntryKey) + Send + Sync + 'static) -> Self {
        Self {
            entries: Mutex::default(),
            latest_version: watch::Sender::new(0),
            on_change: Box::new(on_change),
        }
    }

    pub(super) fn get(&self, name: &str) -> Option<Arc<Entry>> {
        lock(&self.entries).get(name).cloned()
    }

    pub(super) fn of_kind(&self, kind: &str) -> Vec<Arc<Entry>> {
        lock(&self.entries).values().filter(|entry| entry.kind == kind).cloned().collect()
    }

    pub(super) fn put(&self, mut entry: Entry) {
        // Owned entries are many, and routing needs only their owners.
        if entry.owner.is_some() {
            entry.body = Value::Null;
            entry.files = Vec::new();
            entry.pending = Vec::new();
        }
        let entry = Arc::new(entry);
        let old = lock(&self.entries).insert(entry.name(), Arc::clone(&entry));
        if old.is_none_or(|old| old.version != entry.version) {
            self.notify(&entry, entry.version.as_deref());
        }
    }

    pub(super) fn remove(&self, name: &str, version: Option<&str>) {
        let removed = lock(&self.entries).remove(name);
        if let Some(entry) = removed {
            self.notify(&entry, version);
        }
    }

    pub(super) fn retain(&self, names: &BTreeSet<String>) {
        let removed: Vec<_> = lock(&self.entries).extract_if(|name, _| !names.contains(name)).collect();
        for (_, entry) in removed {
            self.notify(&entry, None);
        }
    }

    fn notify(&self, entry: &Entry, version: Option<&str>) {
        self.latest_version.send_modify(|latest| *latest = version_number(version).max(*latest));
        (self.on_change)(EntryKey { kind: entry.kind.clone(), id: entry.id.clone() });
    }

    fn version_of(&self, name: &str) -> Option<u64> {
        let entry = self.get(name)?;
        Some(version_number(entry.version.as_deref()))
    }

    pub(super) async fn wait_for(&self, revision: &Revision) {
        let name = name_of(&revision.kind, &revision.id);
        let mut latest_version = self.latest_version.subscribe();
        let is_visible = |&latest: &u64| match self.version_of(&name) {
            // The entry was created again after the removal.
            Some(version) if revision.removed => version > revision.version,
            Some(version) => version >= revision.version,
            None => latest >= revision.version,
        };
        let timed_out =
            tokio::time::timeout(CATCH_UP_TIMEOUT, latest_version.wait_for(is_visible)).await.is_err();
        // A revocation must take effect even on a node that has lost the API server.
        if timed_out
            && revision.removed
            && self.version_of(&name).is_some_and(|version| version <= revision.version)
        {
            self.remove(&name, None);
        }
    }
}
