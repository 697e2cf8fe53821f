//! A node's copy of the ledger, which routing reads without asking anyone.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::entry::{Entry, name_of};
use crate::lock;

const LONGEST_LAG: Duration = Duration::from_secs(5);

/// Names a change, for another node to wait until it has seen it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mark {
    /// Of the entry.
    pub kind: String,
    /// Likewise.
    pub id: String,
    version: u64,
    /// Whether the change was its removal.
    pub removed: bool,
}

/// Kubernetes's versions of one resource are rising numbers.
fn number(version: Option<&str>) -> u64 {
    version.and_then(|text| text.parse().ok()).unwrap_or(0)
}

impl Mark {
    /// Of the write that made `entry`, or of its removal.
    pub fn of(entry: &Entry, removed: bool) -> Self {
        Self {
            kind: entry.kind.clone(),
            id: entry.id.clone(),
            version: number(entry.version.as_deref()),
            removed,
        }
    }
}

pub(super) struct View {
    /// By their names.
    entries: Mutex<HashMap<String, Arc<Entry>>>,
    latest: watch::Sender<u64>,
    changes: mpsc::Sender<(String, String)>,
}

impl View {
    pub(super) fn new() -> (Arc<Self>, mpsc::Receiver<(String, String)>) {
        let (changes, receiver) = mpsc::channel();
        (Arc::new(Self { entries: Mutex::default(), latest: watch::Sender::new(0), changes }), receiver)
    }

    pub(super) fn get(&self, name: &str) -> Option<Arc<Entry>> {
        lock(&self.entries).get(name).cloned()
    }

    pub(super) fn of_kind(&self, kind: &str) -> Vec<Arc<Entry>> {
        lock(&self.entries).values().filter(|entry| entry.kind == kind).cloned().collect()
    }

    pub(super) fn put(&self, mut entry: Entry) {
        if entry.owner.is_some() {
            (entry.body, entry.files, entry.pending) = Default::default();
        }
        let entry = Arc::new(entry);
        let old = lock(&self.entries).insert(entry.name(), Arc::clone(&entry));
        if old.is_none_or(|old| old.version != entry.version) {
            self.tell(&entry, entry.version.as_deref());
        }
    }

    pub(super) fn remove(&self, name: &str, version: Option<&str>) {
        let old = lock(&self.entries).remove(name);
        old.inspect(|old| self.tell(old, version));
    }

    pub(super) fn retain(&self, names: &BTreeSet<String>) {
        let gone = Vec::from_iter(lock(&self.entries).extract_if(|name, _| !names.contains(name)));
        gone.iter().for_each(|(_, old)| self.tell(old, None));
    }

    fn tell(&self, entry: &Entry, version: Option<&str>) {
        self.latest.send_modify(|latest| *latest = number(version).max(*latest));
        let _ = self.changes.send((entry.kind.clone(), entry.id.clone()));
    }

    pub(super) async fn reach(&self, mark: &Mark) {
        let (name, mut latest) = (name_of(&mark.kind, &mark.id), self.latest.subscribe());
        let shows = |&latest: &u64| match self.get(&name).map(|entry| number(entry.version.as_deref())) {
            Some(version) => version >= mark.version + u64::from(mark.removed),
            None => latest >= mark.version,
        };
        let is_late = tokio::time::timeout(LONGEST_LAG, latest.wait_for(shows)).await.is_err();
        // A revocation must hold even on a node that has lost the API server.
        if is_late
            && mark.removed
            && self.get(&name).is_some_and(|it| number(it.version.as_deref()) <= mark.version)
        {
            self.remove(&name, None);
        }
    }
}
