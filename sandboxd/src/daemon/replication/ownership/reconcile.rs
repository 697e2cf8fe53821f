//! Brings this node and a sandbox's entry into agreement: by an upload, an eviction or a takeover.

use std::sync::Arc;

use cluster::{Entry, Membership};

use super::{Ownership, SANDBOX, epoch_of, set_owner};
use crate::daemon::database::Survive;
use crate::daemon::lifecycle::SandboxRecord;
use crate::daemon::refusal::{Kind, Result};
use crate::daemon::replication::entries::{parse_body, retry_lost_races};
use crate::daemon::replication::queue::{Item, Turn};
use crate::daemon::tasks::blocking;

impl Ownership {
    /// Waits for the sandbox's turn, but not for its place in the queue.
    pub(in crate::daemon::replication) async fn reconcile_now(self: &Arc<Self>, id: &str) -> Result<()> {
        let turn = self.queue.turn(Item::Sandbox(id.into())).await;
        self.reconcile(id, &turn).await
    }

    pub(in crate::daemon::replication) async fn reconcile(
        self: &Arc<Self>,
        id: &str,
        _: &Turn<'_>,
    ) -> Result<()> {
        let outcome = retry_lost_races(|| self.try_to_reconcile(id)).await;
        if let Err(error) = &outcome {
            self.uploads.report_failure(id, &error.message);
        }
        outcome
    }

    async fn try_to_reconcile(self: &Arc<Self>, id: &str) -> Result<()> {
        let entry = self.connection.read(SANDBOX, id).await?;
        // Read in this order, as a kill notes its removal before the sandbox goes.
        let record = self.core.sandboxes.get(id);
        if let Some(removal) = self.removals.get(id) {
            return self.finish_removal(removal, entry).await;
        }
        if let Some(record) = record {
            if self.is_still_ours(&entry, &record)? {
                return self.upload(entry).await;
            }
            self.evict(&record).await?;
        }
        self.claim(entry).await
    }

    fn is_still_ours(&self, entry: &Entry, record: &SandboxRecord) -> Result<bool> {
        if self.connection.cluster.is_none() {
            // Nothing that a backup says can end a sandbox here.
            if entry.exists() && !self.names_this_node(entry) {
                let why = "another host has taken this backup over, so it is no longer kept up";
                return Err(Kind::Outage.because(why));
            }
            return Ok(true);
        }
        if entry.exists() {
            return Ok(self.is_our_copy(entry, record));
        }
        // An entry that the sandbox once had is gone because the next owner has killed the sandbox.
        let was_removed = record.epoch.is_some() && self.connection.is_ledger_intact();
        Ok(!was_removed)
    }

    /// Ends our copy of a sandbox that is no longer ours, unless we have a newer copy than `record` by now.
    pub(super) async fn evict(&self, record: &SandboxRecord) -> Result<()> {
        let Some(handle) = self.core.sandboxes.handle(&record.id) else { return Ok(()) };
        if handle.record().epoch != record.epoch {
            return Ok(());
        }
        let halted = handle.clone();
        blocking(move || {
            halted.halt();
            Ok(())
        })
        .await?;
        handle.call_unless_gone(|sandbox| sandbox.forget_moved()).await?;
        Ok(())
    }

    /// Takes in a sandbox that was handed to this node, or whose owner has died.
    async fn claim(self: &Arc<Self>, mut entry: Entry) -> Result<()> {
        if !entry.exists() {
            return Ok(());
        }
        if let Some(owner) = &entry.owner
            && !self.names_this_node(&entry)
        {
            let Some(cluster) = &self.connection.cluster else { return Ok(()) };
            if self.core.admission.is_draining() || entry.cpu.is_empty() {
                return Ok(());
            }
            // Asked after the entry was read. An owner that comes back makes its lease, and then writes the entry.
            if Membership::has_lease(&cluster.api, &owner.node).await? {
                return Ok(());
            }
            set_owner(&mut entry, &self.connection.node_id);
            entry = self.connection.write(entry).await?;
        }
        let id = entry.id.clone();
        let ownership = Arc::clone(self);
        blocking(move || ownership.load(&entry, Survive::DaemonCrash)).await?;
        tracing::info!(sandbox = id, "taken in from another node");
        Ok(())
    }

    /// For a new host that starts from another host's backup. It blocks.
    pub(in crate::daemon::replication) fn take_over_backup(&self) -> Result<()> {
        let ledger = self.connection.ledger();
        for cached in ledger.all_cached(SANDBOX) {
            if self.core.sandboxes.stored_records().get(&cached.id).is_some() {
                continue;
            }
            let mut entry = ledger.get(SANDBOX, &cached.id)?;
            if !entry.files.is_empty() {
                set_owner(&mut entry, &self.connection.node_id);
                ledger.put(&mut entry)?;
                self.load(&entry, Survive::HostCrash)?;
            }
        }
        Ok(())
    }

    /// Gives this node the sandbox of an entry that names this node. Its files stay in the store for now. It blocks.
    fn load(&self, entry: &Entry, survive: Survive) -> Result<()> {
        let mut record: SandboxRecord = parse_body(&entry.body)?;
        let was_stored_whole = !record.state.has_vm() && entry.pending.is_empty() && !entry.files.is_empty();
        let crash = (!was_stored_whole).then_some("its node died before all of it was stored");
        record.epoch = epoch_of(entry);
        // The store holds only the current checkpoint, and with an upload pending, an older one than the record names.
        let has_current = entry.pending.is_empty() && !entry.files.is_empty();
        record.timeline.arrive_with(record.state.snapshot().filter(|_| has_current));
        record.state = record.state.with_snapshot((!entry.files.is_empty()).then_some(0));
        if !record.state.is_usable() {
            record.failure = record.failure.or(crash.map(String::from));
        }

        self.core.sandboxes.clear_for_arrival(&entry.id)?;
        self.uploads.expect_from_store(&entry.id);
        let loaded = self.core.sandboxes.load(record, crash, survive);
        if loaded.is_err() {
            self.uploads.forget(&entry.id);
        }
        loaded
    }

    /// For a ledger that is new to this folder, and so has no entry of its sandboxes. Call it before they are loaded.
    pub(in crate::daemon::replication) fn forget_epochs(&self) -> Result<()> {
        let table = self.core.sandboxes.stored_records();
        for record in table.filter(|record| record.epoch.is_some()) {
            table.put(SandboxRecord { epoch: None, ..SandboxRecord::clone(&record) }, Survive::HostCrash)?;
        }
        Ok(())
    }
}
