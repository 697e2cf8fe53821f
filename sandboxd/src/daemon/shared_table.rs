//! Tables whose records every node of a cluster has, and that a backup holds.

use std::path::Path;
use std::sync::{Arc, OnceLock, Weak};

use super::database::{Database, Record, Survive, Table};
use super::deployment::Deployment;
use super::refusal::Result;

/// Computes a record's next value from its current value. It may be called more than once.
pub(super) type Update<'a, T> = &'a dyn Fn(Option<T>) -> Result<T>;

/// Takes over the writes of a [`SharedTable`]. When a write returns, the local table shows it.
pub(super) trait Writer<T>: Send + Sync {
    fn put(&self, id: &str, update: Update<'_, T>) -> Result<Arc<T>>;

    fn remove(&self, id: &str) -> Result<()>;

    /// Makes `dir`, with the files of a record that another host wrote.
    fn fetch_files(&self, record: &T, dir: &Path) -> Result<()>;
}

pub(super) struct SharedTable<T> {
    /// This host's copy. Only a [`Writer`] changes it directly.
    pub local: Table<T>,
    deployment: Deployment,
    writer: OnceLock<Weak<dyn Writer<T>>>,
}

impl<T: Record> SharedTable<T> {
    pub(super) fn load(database: &Arc<Database>, deployment: &Deployment) -> Result<Self> {
        Ok(Self { local: Table::load(database)?, deployment: deployment.clone(), writer: OnceLock::new() })
    }

    /// The caller keeps `writer` alive.
    pub(super) fn set_writer<W: Writer<T> + 'static>(&self, writer: &Arc<W>) {
        let writer: Weak<W> = Arc::downgrade(writer);
        self.writer.get_or_init(|| writer);
    }

    fn writer(&self) -> Option<Arc<dyn Writer<T>>> {
        self.writer.get()?.upgrade()
    }

    /// Replaces the record `id` with what `update` makes of it.
    pub(super) fn put(&self, id: &str, update: impl Fn(Option<T>) -> Result<T>) -> Result<Arc<T>> {
        let checked_update = |old| {
            let new = update(old)?;
            self.deployment.check_storable(&new)?;
            Ok(new)
        };
        if let Some(writer) = self.writer() {
            return writer.put(id, &checked_update);
        }
        let old = self.local.get(id).as_deref().cloned();
        self.local.put(checked_update(old)?, Survive::HostCrash)
    }

    pub(super) fn remove(&self, id: &str) -> Result<()> {
        match self.writer() {
            Some(writer) => writer.remove(id),
            None => self.local.remove(id, Survive::HostCrash),
        }
    }

    /// Makes `dir` with the record's files, unless this host has them already.
    pub(super) fn fetch_files(&self, record: &T, dir: &Path) -> Result<()> {
        match self.writer() {
            Some(writer) if !dir.exists() => writer.fetch_files(record, dir),
            _ => Ok(()),
        }
    }
}
