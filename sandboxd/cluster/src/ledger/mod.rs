//! Small shared records that change by compare-and-swap, and this node's view of them.

mod entry;
mod medium;
mod view;

use std::sync::{Arc, mpsc};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use tokio::runtime::Handle;

use self::entry::name_of;
pub use self::entry::{Entry, Owner};
use self::medium::Medium;
pub use self::view::Mark;
use self::view::View;
use crate::kubernetes::Change;
use crate::{Bucket, Error, Kubernetes, Result, SharedKey};

const ATTEMPTS: usize = 8;

/// The shared records.
pub struct Ledger {
    medium: Medium,
    key: SharedKey,
    view: Arc<View>,
    runtime: Handle,
}

impl Ledger {
    /// A cluster's. Also returns the kind and id of each entry as the view of it changes.
    pub async fn in_kubernetes(
        api: Kubernetes,
        key: SharedKey,
    ) -> Result<(Self, mpsc::Receiver<(String, String)>)> {
        let (view, changes) = View::new();
        let (watched, opener) = (Arc::clone(&view), key.clone());
        let follow = move |change: Change<ConfigMap>| match change {
            Change::Put(name, map) => {
                let (bytes, version) = medium::contents(map);
                match Entry::decode(&opener, &name, &bytes, version) {
                    Ok(entry) => watched.put(entry),
                    Err(error) => tracing::error!(%error, "a change is ignored"),
                }
            }
            Change::Removed(name, map) => watched.remove(&name, map.resource_version().as_deref()),
            Change::Only(names) => watched.retain(&names),
        };
        api.watch(follow).await?;
        Ok((Self { medium: Medium::Kubernetes(api), key, view, runtime: Handle::current() }, changes))
    }

    /// One host's. Its view has only what it has written or [`load`](Self::load)ed.
    pub fn in_bucket(bucket: Bucket, key: SharedKey) -> Self {
        Self { runtime: bucket.runtime.clone(), medium: Medium::Bucket(bucket), key, view: View::new().0 }
    }

    fn unwatched_view(&self) -> Option<&View> {
        matches!(self.medium, Medium::Bucket(_)).then_some(&self.view)
    }

    /// As it is now. One that does not [exist](Entry::exists) is ready to be filled in and put.
    pub fn get(&self, kind: &str, id: &str) -> Result<Entry> {
        let name = name_of(kind, id);
        let found = self.runtime.block_on(self.medium.get(&name))?;
        found.map_or(Ok(Entry::new(kind, id)), |(bytes, version)| {
            Entry::decode(&self.key, &name, &bytes, version)
        })
    }

    /// Fails with [`Error::Conflict`] unless the ledger's is as it was when `entry` was read or last put.
    pub fn put(&self, entry: &mut Entry) -> Result<Mark> {
        entry.written = crate::now();
        let stored = (entry.encode(&self.key)?, entry.version.clone());
        entry.version = Some(self.runtime.block_on(self.medium.put(&entry.name(), stored))?);
        self.unwatched_view().inspect(|view| view.put(entry.clone()));
        Ok(Mark::of(entry, false))
    }

    /// On the same condition as [`put`](Self::put).
    pub fn remove(&self, entry: &Entry) -> Result<Mark> {
        if entry.exists() {
            self.runtime.block_on(self.medium.remove(&entry.name(), entry.version.clone()))?;
        }
        self.unwatched_view().inspect(|view| view.remove(&entry.name(), None));
        Ok(Mark::of(entry, true))
    }

    /// Calls `write` with the entry as it is now, and again if it meets a conflict.
    pub fn change<T>(&self, kind: &str, id: &str, mut write: impl FnMut(Entry) -> Result<T>) -> Result<T> {
        let mut attempts = (0..ATTEMPTS).map(|_| write(self.get(kind, id)?));
        attempts.find(|outcome| !matches!(outcome, Err(Error::Conflict))).unwrap_or(Err(Error::Conflict))
    }

    /// Every entry, as it is now. It fails if any cannot be read.
    pub fn list(&self) -> Result<Vec<Entry>> {
        let decode = |(name, (bytes, version)): (String, medium::Versioned)| {
            Entry::decode(&self.key, &name, &bytes, version)
        };
        self.runtime.block_on(self.medium.list())?.into_iter().map(decode).collect()
    }

    /// Fills the view of a ledger that has no watch.
    pub fn load(&self) -> Result<()> {
        let Some(view) = self.unwatched_view() else { return Ok(()) };
        self.list().map(|all| all.into_iter().for_each(|entry| view.put(entry)))
    }

    /// As the view has it, which may lag. An entry that has an owner is there without its body and files.
    pub fn seen(&self, kind: &str, id: &str) -> Option<Arc<Entry>> {
        self.view.get(&name_of(kind, id))
    }

    /// Likewise all of one kind.
    pub fn all_seen(&self, kind: &str) -> Vec<Arc<Entry>> {
        self.view.of_kind(kind)
    }

    /// Waits, for a few seconds at most, until the view shows this change.
    pub async fn catch_up(&self, mark: &Mark) {
        if self.unwatched_view().is_none() {
            self.view.reach(mark).await;
        }
    }
}
