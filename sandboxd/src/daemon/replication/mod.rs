//! The daemon's share in an object store and a cluster. With a store alone, it is a cluster of one that keeps a backup.
//!
//! No other part of the daemon calls this one. It attaches itself: as the `Writer` of each shared table, and as the
//! lifecycle's `Listener` and `Fence`.

mod background;
mod connection;
mod entries;
mod give_up;
mod kinds;
mod membership;
mod node_file;
mod ownership;
mod queue;
mod records;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cluster::{PlacementRequest, Revision};

pub(crate) use self::connection::{ClusterSettings, Connection};
pub(crate) use self::membership::{CHANGES_PATH, Cluster, not_a_cluster};
pub(crate) use self::node_file::{AUTHORITY_DIR, NODE_FILE};
use self::ownership::SANDBOX;
pub(crate) use self::ownership::{Location, Ownership};
use self::queue::{Item, Queue};
use self::records::Records;
use super::admission::Admission;
use super::catalog::{Catalog, SnapshotRecord};
use super::database::{Database, Record};
use super::lifecycle::Sandboxes;
use super::refusal::Result;
use super::tasks::to_completion;
use super::tenants::Tenants;
use crate::error::Doing;

/// The parts of the daemon whose state is replicated.
#[derive(Clone)]
pub(super) struct Core {
    pub tenants: Arc<Tenants>,
    pub admission: Arc<Admission>,
    pub sandboxes: Sandboxes,
    pub catalog: Arc<Catalog>,
}

pub(crate) struct Replication {
    /// Which node owns each sandbox, and what the store has of this node's sandboxes.
    pub ownership: Arc<Ownership>,
    records: Arc<Records>,
    connection: Arc<Connection>,
    core: Core,
    queue: Arc<Queue>,
}

impl Replication {
    /// Brings the tables and the ledger into agreement. It blocks. Call it before the sandboxes are loaded.
    pub(super) fn attach(connection: Connection, core: Core, database: &Arc<Database>) -> Result<Arc<Self>> {
        let connection = Arc::new(connection);
        let queue = Arc::<Queue>::default();
        let records = Records::attach(Arc::clone(&connection), core.clone(), Arc::clone(&queue), database)?;
        let ownership =
            Ownership::attach(Arc::clone(&connection), core.clone(), Arc::clone(&queue), database)?;
        if let Some(cluster) = &connection.cluster {
            core.sandboxes.count_stored_records();
            connection.runtime.block_on(cluster.enter(&core.admission))?;
        }
        let replication = Arc::new(Self { ownership, records, connection, core, queue });
        replication.fill_new_ledger()?;
        replication.load_from_ledger()?;
        replication.core.catalog.templates.update_folders_from_table()?;
        Ok(replication)
    }

    fn fill_new_ledger(&self) -> Result<()> {
        if self.connection.node_file().unfilled.is_none() {
            return Ok(());
        }
        tracing::info!("copying this host's keys, secrets, snapshots and templates to the store");
        self.records.send_all()?;
        self.ownership.forget_epochs()?;
        self.connection.node_file().mark_filled()
    }

    fn load_from_ledger(&self) -> Result<()> {
        let is_backup = self.connection.cluster.is_none();
        // Once a single host has loaded its backup, its own records are the truth.
        if is_backup && self.connection.node_file().loaded {
            return Ok(());
        }
        self.connection.ledger().load()?;
        self.records.mirror_all()?;
        if is_backup {
            self.ownership.take_over_backup()?;
        }
        self.connection.node_file().mark_loaded()
    }

    /// `None` on a single host.
    pub(crate) fn cluster(&self) -> Option<&Cluster> {
        self.connection.cluster.as_deref()
    }

    /// Waits, for a few seconds at most, until this node's view of the ledger shows `revision`.
    pub(crate) async fn catch_up(&self, revision: &Revision) {
        self.connection.ledger().catch_up(revision).await;
    }

    /// Another node has changed the ledger. Returns once this node acts on the change.
    pub(crate) async fn apply_change(self: &Arc<Self>, revision: Revision) -> Result<()> {
        let replication = Arc::clone(self);
        to_completion(async move {
            replication.catch_up(&revision).await;
            if revision.kind == SANDBOX {
                return replication.ownership.reconcile_now(&revision.id).await;
            }
            replication.records.apply_change(&revision.kind, &revision.id, revision.removed).await
        })
        .await
    }

    /// What a create needs of its node. Does not block.
    pub(crate) fn placement(
        &self,
        tenant: &str,
        template: &str,
        memory_mib: Option<u32>,
    ) -> PlacementRequest {
        let catalog = &self.core.catalog;
        let snapshot = catalog.snapshots.find(tenant, template).ok();
        let entry =
            snapshot.and_then(|snapshot| self.connection.ledger().cached(SnapshotRecord::KIND, &snapshot.id));
        PlacementRequest {
            memory_mib: memory_mib.unwrap_or_else(|| catalog.memory_mib_of(tenant, template)).into(),
            cpu: entry.map(|entry| entry.cpu.clone()),
            ..PlacementRequest::default()
        }
    }

    /// The removals and the shared records that the ledger lacks. They outlast a restart.
    fn backlog(&self) -> Vec<Item> {
        let mut items = self.ownership.backlog();
        items.extend(self.records.backlog());
        items
    }

    pub(crate) fn backlog_len(&self) -> usize {
        self.backlog().len()
    }

    /// How many layers this process has uploaded.
    pub(crate) fn layers_uploaded(&self) -> u64 {
        self.connection.store.sent.load(Ordering::Relaxed)
    }

    /// Removes the layers that nothing uses, here and in the store. Returns how many of the store's it removed.
    pub(crate) async fn collect_garbage(&self) -> Result<usize> {
        self.prune_layer_cache().await?;
        let is_ledger_trusted = self.connection.cluster.is_none() || self.connection.is_ledger_intact();
        let Some(ledger_id) = self.connection.ledger_id().filter(|_| is_ledger_trusted) else { return Ok(0) };
        self.ownership.remove_abandoned_entries().await?;
        self.connection.run(move |connection| Ok(connection.store.collect(&ledger_id)?)).await
    }

    async fn prune_layer_cache(&self) -> Result<()> {
        let prune = |connection: &Connection| {
            Ok(connection.store.layer_cache().prune().doing("clear the folder of layers")?)
        };
        self.connection.run(prune).await
    }
}
