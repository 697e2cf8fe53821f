//! Sandboxes that have been killed, until their entries are gone too.

use std::sync::Arc;

use cluster::Entry;
use serde::{Deserialize, Serialize};

use super::{Ownership, SANDBOX};
use crate::daemon::database::{Record, Survive};
use crate::daemon::lifecycle::{Cause, SandboxRecord};
use crate::daemon::refusal::{Kind, Result};
use crate::daemon::replication::connection::Connection;
use crate::daemon::replication::entries::retry_lost_races;
use crate::daemon::replication::queue::Item;
use crate::daemon::tasks::blocking;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Removal {
    id: String,
    /// The tenant that asked for the kill; `None` if the sandbox's time ran out.
    tenant: Option<String>,
}

impl Record for Removal {
    const KIND: &'static str = "removal";

    fn id(&self) -> &str {
        &self.id
    }
}

/// Which entry a removal applies to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Whose {
    /// A timeout on this node says nothing of a copy that another node has taken over.
    OnlyOurs,
    /// A caller's kill holds whoever owns the sandbox by now.
    AnyNodes,
}

impl Ownership {
    /// Notes, ahead of a kill, that the sandbox's entry must go too.
    pub(super) fn note_removal(&self, record: &SandboxRecord, cause: Cause) -> Result<()> {
        let tenant = (cause == Cause::Kill).then(|| record.tenant.clone());
        self.removals.put(Removal { id: record.id.clone(), tenant }, Survive::HostCrash)?;
        self.enqueue(&record.id);
        Ok(())
    }

    /// A crash may have come between the note of a removal and the removal of the sandbox's record.
    pub(super) fn finish_interrupted_kills(&self) -> Result<()> {
        for removal in self.removals.all() {
            self.core.sandboxes.stored_records().remove(&removal.id, Survive::DaemonCrash)?;
        }
        Ok(())
    }

    pub(in crate::daemon::replication) fn backlog(&self) -> Vec<Item> {
        self.removals.all().iter().map(|removal| Item::Sandbox(removal.id.clone())).collect()
    }

    pub(super) async fn finish_removal(self: &Arc<Self>, removal: Arc<Removal>, entry: Entry) -> Result<()> {
        let whose = if removal.tenant.is_some() { Whose::AnyNodes } else { Whose::OnlyOurs };
        self.remove_entry(entry, whose).await?;
        let ownership = Arc::clone(self);
        blocking(move || ownership.removals.remove(&removal.id, Survive::DaemonCrash)).await
    }

    /// A caller must hear that a sandbox is gone only once this node's death can no longer bring the sandbox back.
    pub(crate) async fn confirm_removal(&self, tenant: &str, id: &str) -> Result<()> {
        let is_pending =
            self.removals.get(id).is_some_and(|removal| removal.tenant.as_deref() == Some(tenant));
        if !is_pending || self.connection.cluster.is_none() {
            return Ok(());
        }
        // This does not wait for the sandbox's turn in the queue, which a long upload may have.
        let attempt = || async {
            let entry = self.connection.read(SANDBOX, id).await?;
            self.remove_entry(entry, Whose::AnyNodes).await
        };
        retry_lost_races(attempt).await.map_err(|why| {
            Kind::Outage
                .because(format!("the sandbox has ended, but its stored copy is not yet removed: {why}"))
        })
    }

    pub(super) async fn remove_entry(&self, entry: Entry, whose: Whose) -> Result<()> {
        // A backup that another host has taken over is no longer ours to change.
        let may_remove_anothers = whose == Whose::AnyNodes && self.connection.cluster.is_some();
        if !entry.exists() || !(self.names_this_node(&entry) || may_remove_anothers) {
            return Ok(());
        }
        let remove = move |connection: &Connection| {
            let revision = connection.ledger().remove(&entry)?;
            connection.propagate(&revision, &[]);
            Ok(())
        };
        self.connection.run(remove).await
    }

    /// Removes the entries that have no files, and whose owner has not come back for them.
    pub(in crate::daemon::replication) async fn remove_abandoned_entries(&self) -> Result<()> {
        for entry in self.connection.ledger().all_cached(SANDBOX) {
            if self.is_orphan(&entry) && entry.cpu.is_empty() && entry.is_abandoned() {
                self.connection.run(move |connection| Ok(connection.ledger().remove(&entry)?)).await?;
            }
        }
        Ok(())
    }
}
