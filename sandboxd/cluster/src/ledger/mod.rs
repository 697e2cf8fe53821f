//! The ledger: small shared records that change by compare-and-swap, and this node's cached view of them.

mod backend;
mod entry;
mod view;

use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use tokio::runtime::Handle;

use self::backend::{Backend, RawEntry};
use self::entry::name_of;
pub use self::entry::{Entry, EntryKey, Owner};
pub use self::view::Revision;
use self::view::View;
use crate::kubernetes::Change;
use crate::{Bucket, Error, Kubernetes, Result, SharedKey};

const MAX_UPDATE_ATTEMPTS: usize = 8;

/// The shared records.
pub struct Ledger {
    backend: Backend,
    key: SharedKey,
    view: Arc<View>,
    runtime: Handle,
}

impl Ledger {
    /// Opens a cluster's ledger. `on_change` gets the key of each entry that changes in the view, beginning with the
    /// entries that exist. It runs on the watch's task, so it must not block.
    pub async fn watch(
        api: Kubernetes,
        key: SharedKey,
        on_change: impl Fn(EntryKey) + Send + Sync + 'static,
    ) -> Result<Self> {
        let view = Arc::new(View::new(on_change));
        let update_view = {
            let view = Arc::clone(&view);
            let key = key.clone();
            move |change| apply_change(&view, &key, change)
        };
        api.watch(update_view).await?;
        Ok(Self { backend: Backend::Kubernetes(api), key, view, runtime: Handle::current() })
    }

    /// Opens a single host's ledger. Its view has only what the host has written or [`load`](Self::load)ed.
    pub fn in_bucket(bucket: Bucket, key: SharedKey) -> Self {
        let runtime = bucket.runtime.clone();
        Self { backend: Backend::Bucket(bucket), key, view: Arc::new(View::new(|_| {})), runtime }
    }

    /// Whether a watch updates the view. If not, each of our own writes does.
    fn is_watched(&self) -> bool {
        match self.backend {
            Backend::Kubernetes(_) => true,
            Backend::Bucket(_) => false,
        }
    }

    /// Reads an entry, bypassing the view. An entry that does not [exist](Entry::exists) is returned empty, ready to
    /// be filled in and put.
    pub fn get(&self, kind: &str, id: &str) -> Result<Entry> {
        match self.runtime.block_on(self.backend.get(&name_of(kind, id)))? {
            Some(raw) => Entry::decode(&self.key, raw),
            None => Ok(Entry::new(kind, id)),
        }
    }

    /// Writes an entry. Fails with [`Error::Conflict`] if the stored entry has changed since `entry` was read or
    /// last put.
    pub fn put(&self, entry: &mut Entry) -> Result<Revision> {
        entry.written = crate::now();
        let raw = entry.encode(&self.key)?;
        entry.version = Some(self.runtime.block_on(self.backend.put(raw))?);
        if !self.is_watched() {
            self.view.put(entry.clone());
        }
        Ok(Revision::of_write(entry))
    }

    /// Removes an entry, on the same condition as [`put`](Self::put).
    pub fn remove(&self, entry: &Entry) -> Result<Revision> {
        if entry.exists() {
            self.runtime.block_on(self.backend.remove(&entry.name(), entry.version.clone()))?;
        }
        if !self.is_watched() {
            self.view.remove(&entry.name(), None);
        }
        Ok(Revision::of_removal(entry))
    }

    /// Reads an entry and passes it to `write`. Tries again, a few times, if `write` meets a conflict.
    pub fn change<T>(&self, kind: &str, id: &str, mut write: impl FnMut(Entry) -> Result<T>) -> Result<T> {
        for _ in 0..MAX_UPDATE_ATTEMPTS {
            match self.get(kind, id).and_then(&mut write) {
                Err(Error::Conflict) => continue,
                outcome => return outcome,
            }
        }
        Err(Error::Conflict)
    }

    /// Reads every entry, bypassing the view. Fails if any entry is unreadable.
    pub fn list(&self) -> Result<Vec<Entry>> {
        let stored = self.runtime.block_on(self.backend.list())?;
        stored.into_iter().map(|raw| Entry::decode(&self.key, raw)).collect()
    }

    /// Fills the view of a ledger that has no watch.
    pub fn load(&self) -> Result<()> {
        if !self.is_watched() {
            for entry in self.list()? {
                self.view.put(entry);
            }
        }
        Ok(())
    }

    /// An entry from the view, which may lag. The view omits the body and the files of an entry that has an owner.
    pub fn cached(&self, kind: &str, id: &str) -> Option<Arc<Entry>> {
        self.view.get(&name_of(kind, id))
    }

    /// Every entry of one kind, as [`cached`](Self::cached) would return it.
    pub fn all_cached(&self, kind: &str) -> Vec<Arc<Entry>> {
        self.view.of_kind(kind)
    }

    /// Waits, for a few seconds at most, until the view shows `revision`.
    pub async fn catch_up(&self, revision: &Revision) {
        if self.is_watched() {
            self.view.wait_for(revision).await;
        }
    }
}

fn apply_change(view: &View, key: &SharedKey, change: Change<ConfigMap>) {
    match change {
        Change::Put { object, .. } => match Entry::decode(key, RawEntry::from(object)) {
            Ok(entry) => view.put(entry),
            Err(error) => tracing::error!(%error, "a change is ignored"),
        },
        Change::Removed { name, object } => view.remove(&name, object.resource_version().as_deref()),
        Change::Relisted { names } => view.retain(&names),
    }
}
