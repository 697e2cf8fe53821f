//! The tasks that keep the store and the cluster in step with this node, and their last work before a stop.

use std::sync::Arc;
use std::time::Duration;

use cluster::EntryKey;
use tokio::sync::mpsc;

use super::Replication;
use super::give_up::GiveUp;
use super::ownership::SANDBOX;
use super::queue::{Item, Turn};
use crate::daemon::database::Record;
use crate::daemon::refusal::Result;
use crate::daemon::tasks::{blocking, for_each_sandbox};
use crate::daemon::tenants::StoredSecret;

const WORKERS: usize = 6;
/// Between searches for sandboxes without an owner and files without a use.
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
const SWEEPS_PER_COLLECTION: u32 = 60;
/// With the drain before it and the suspends, this must fit the time that a pod or a service is given to stop.
const LAST_UPLOADS_TIMEOUT: Duration = Duration::from_secs(120);

impl Replication {
    /// Call it once the sandboxes are loaded.
    pub(in crate::daemon) fn start_background_work(self: &Arc<Self>) {
        for item in self.backlog() {
            self.queue.add(item);
        }
        for _ in 0..WORKERS {
            tokio::spawn(Arc::clone(self).work_off_queue());
        }
        if let Some(changes) = self.connection.take_changes() {
            tokio::spawn(Arc::clone(self).follow_ledger(changes));
        }
        tokio::spawn(Arc::clone(self).check_bucket());
        tokio::spawn(Arc::clone(self).sweep());
    }

    async fn work_off_queue(self: Arc<Self>) {
        loop {
            let turn = self.queue.next().await;
            if let Err(error) = self.work_on(&turn).await {
                tracing::warn!(entry = %turn.item, %error, "will try again");
                turn.retry_later();
            }
        }
    }

    async fn work_on(&self, turn: &Turn<'_>) -> Result<()> {
        match &turn.item {
            Item::Record(key) => {
                let records = Arc::clone(&self.records);
                let key = key.clone();
                blocking(move || records.back_up(&key)).await
            }
            Item::Sandbox(id) => {
                let reconciled = self.ownership.reconcile(id, turn).await;
                // A store that is down must not keep a sandbox from running whose files are here.
                let revived = self.ownership.revive(id, turn).await;
                reconciled.and(revived)
            }
        }
    }

    async fn follow_ledger(self: Arc<Self>, mut changes: mpsc::UnboundedReceiver<EntryKey>) {
        while let Some(EntryKey { kind, id }) = changes.recv().await {
            if kind == SANDBOX {
                self.ownership.check_owner(&id);
                continue;
            }
            let is_secret = kind == StoredSecret::KIND;
            let records = Arc::clone(&self.records);
            let apply = async move {
                if let Err(error) = records.apply_change(&kind, &id, false).await {
                    tracing::error!(kind, %error, "cannot take in a shared record");
                }
            };
            // A secret's change waits for each sandbox that uses the secret, and no other change may wait for that.
            if is_secret {
                tokio::spawn(apply);
            } else {
                apply.await;
            }
        }
    }

    /// Marks the bucket as this ledger's from the start, so that a cluster which is pointed at the same prefix by
    /// mistake collects nothing.
    async fn check_bucket(self: Arc<Self>) {
        let Some(ledger_id) = self.connection.ledger_id() else { return };
        let checked =
            self.connection.run(move |connection| Ok(connection.store.check_bucket(&ledger_id)?)).await;
        if let Err(error) = checked {
            tracing::warn!(%error, "cannot check the store");
        }
    }

    /// Runs at intervals, and whenever a node has gone.
    async fn sweep(self: Arc<Self>) {
        let mut departures = self.cluster().map(|cluster| cluster.members().departures());
        for sweep in 1_u32.. {
            self.ownership.check_all_owners();
            let is_collector = self.cluster().is_none_or(|cluster| cluster.is_first());
            let tidied = if is_collector && sweep % SWEEPS_PER_COLLECTION == 0 {
                self.collect_garbage().await.map(|_| ())
            } else {
                self.prune_layer_cache().await
            };
            if let Err(error) = tidied {
                tracing::warn!(%error, "cannot tidy the store");
            }
            match &mut departures {
                Some(departures) => _ = tokio::time::timeout(SWEEP_INTERVAL, departures.changed()).await,
                None => tokio::time::sleep(SWEEP_INTERVAL).await,
            }
        }
    }

    /// The last step of a stop: finishes the uploads, and leaves the cluster unless this node still owns something.
    pub(in crate::daemon) async fn leave(self: &Arc<Self>) {
        let mut stored = self.core.sandboxes.all();
        stored.retain(|record| record.state.snapshot().is_some());
        let not_uploaded = stored.iter().filter(|record| !self.ownership.upload_status(&record.id).is_done());
        let mut items: Vec<_> = not_uploaded.map(|record| Item::Sandbox(record.id.clone())).collect();
        items.extend(self.backlog());

        let give_up = Arc::new(GiveUp::after(Some(LAST_UPLOADS_TIMEOUT)));
        let finish = |item| {
            let replication = Arc::clone(self);
            let give_up = Arc::clone(&give_up);
            let work = async move {
                let turn = replication.queue.turn(item).await;
                replication.work_on(&turn).await
            };
            async move { give_up.attempt(work).await }
        };
        for_each_sandbox(items, finish).await;

        if let Some(cluster) = self.cluster()
            && stored.is_empty()
        {
            let _ = cluster.membership.leave().await;
        }
    }
}
