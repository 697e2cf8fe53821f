//! Gives this node's sandboxes to other nodes.

use std::sync::Arc;
use std::time::Duration;

use cluster::{Node, PlacementRequest};

use super::{Ownership, SANDBOX, may_have_entry, set_owner};
use crate::daemon::lifecycle::{Managed, SandboxRecord};
use crate::daemon::refusal::{Kind, Result};
use crate::daemon::replication::entries::{retry_lost_races, to_body};
use crate::daemon::replication::give_up::GiveUp;
use crate::daemon::replication::membership::{Cluster, not_a_cluster};
use crate::daemon::replication::queue::{Item, Turn};
use crate::daemon::tasks::{for_each_sandbox, to_completion};

/// With the suspends and the last uploads after it, this must fit the time that a pod or a service is given to stop.
const DRAIN_BEFORE_STOP_TIMEOUT: Duration = Duration::from_secs(420);
/// Between checks of whether a create or a fork that was under way has ended.
const DRAIN_POLL: Duration = Duration::from_millis(10);

/// Why a node is drained.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// An administrator asked for the drain, and can call it off.
    Requested,
    Stop,
}

impl Ownership {
    fn cluster(&self) -> Result<&Cluster> {
        self.connection.cluster.as_deref().ok_or_else(not_a_cluster)
    }

    /// Lets the cluster place sandboxes on this node.
    pub(crate) async fn open(self: &Arc<Self>) -> Result<()> {
        self.cluster()?.set_draining(&self.core.admission, false).await?;
        self.check_all_owners();
        Ok(())
    }

    /// Takes no more sandboxes, and moves each to another node. A sandbox that cannot be moved goes on here.
    pub(crate) async fn drain(self: &Arc<Self>) -> Result<()> {
        to_completion(Arc::clone(self).drain_for(Purpose::Requested)).await
    }

    /// Like [`drain`](Self::drain), but within a time limit, and it cannot be called off.
    pub(crate) async fn drain_to_stop(self: &Arc<Self>) -> Result<()> {
        Arc::clone(self).drain_for(Purpose::Stop).await
    }

    async fn drain_for(self: Arc<Self>, purpose: Purpose) -> Result<()> {
        self.cluster()?.set_draining(&self.core.admission, true).await?;
        let timeout = (purpose == Purpose::Stop).then_some(DRAIN_BEFORE_STOP_TIMEOUT);
        let give_up = Arc::new(GiveUp::after(timeout));
        let move_one = |id: String| {
            let ownership = Arc::clone(&self);
            let give_up = Arc::clone(&give_up);
            async move { give_up.attempt(ownership.move_away(&id, purpose)).await }
        };
        loop {
            let records: Vec<_> =
                self.core.sandboxes.handles().iter().map(|handle| handle.record()).collect();
            let is_any_starting_or_ending = records.iter().any(|record| !record.state.is_listed());
            let movable = records.iter().filter(|record| record.state.is_usable());
            let ids: Vec<_> = movable.map(|record| record.id.clone()).collect();
            if ids.is_empty() && !is_any_starting_or_ending {
                return Ok(());
            }
            let failures = for_each_sandbox(ids, &move_one).await;
            if let Some(first) = failures.first() {
                let why = format!("{} sandboxes stay on this node: {first}", failures.len());
                return Err(Kind::Capacity.because(why));
            }
            tokio::time::sleep(DRAIN_POLL).await;
        }
    }

    async fn move_away(self: &Arc<Self>, id: &str, purpose: Purpose) -> Result<()> {
        if purpose == Purpose::Requested && !self.core.admission.is_draining() {
            return Err(Kind::Conflict.because("the node was opened again"));
        }
        let moved = retry_lost_races(|| self.try_to_move(id)).await;
        let Some(record) = self.core.sandboxes.get(id) else { return Ok(()) };
        if may_have_entry(&record) {
            // The move may have suspended the sandbox, which must then be revived.
            self.enqueue(id);
        }
        moved
    }

    async fn try_to_move(self: &Arc<Self>, id: &str) -> Result<()> {
        let Some(handle) = self.core.sandboxes.handle(id) else { return Ok(()) };
        self.choose_successor(&handle.record(), &self.connection.cpu)?;
        // Most of the sandbox travels while it still runs, and a sandbox that cannot travel is never stopped.
        match handle.call(Managed::checkpoint).await {
            // A suspend may use the disk's reserve, and a drain is how a full disk is relieved.
            Err(error) if error.kind != Kind::Capacity => return Err(error),
            _ => self.reconcile_now(id).await?,
        }
        let _moving = self.moving.lock(id).await;
        handle.call(|sandbox| sandbox.evacuate()).await?;
        let turn = self.queue.turn(Item::Sandbox(id.into())).await;
        self.hand_over(id, &turn).await
    }

    /// Returns once the sandbox is not on its way to another node.
    pub(crate) async fn wait_for_move(&self, id: &str) {
        self.moving.wait_until_unlocked(id).await;
    }

    fn choose_successor(&self, record: &SandboxRecord, cpu: &str) -> Result<Arc<Node>> {
        let placement = PlacementRequest {
            memory_mib: record.memory_mib.into(),
            cpu: Some(cpu.into()),
            key: None,
            elsewhere: true,
        };
        let ranked = self.cluster()?.members().rank(&placement);
        let found = ranked.into_iter().find(|node| node.announcement().cpu == cpu);
        found.ok_or_else(|| Kind::Capacity.because("no other node with the same kind of CPU has room"))
    }

    /// Gives another node a suspended sandbox that this node could not resume.
    pub(crate) async fn pass_on(self: &Arc<Self>, id: &str) -> Result<()> {
        let ownership = Arc::clone(self);
        let id = id.to_owned();
        to_completion(async move {
            let turn = ownership.queue.turn(Item::Sandbox(id.clone())).await;
            ownership.hand_over(&id, &turn).await
        })
        .await
    }

    /// Makes a suspended sandbox another node's.
    async fn hand_over(self: &Arc<Self>, id: &str, turn: &Turn<'_>) -> Result<()> {
        self.cluster()?;
        let attempt = || async {
            self.reconcile(id, turn).await?;
            if let Some(handle) = self.core.sandboxes.handle(id) {
                let ownership = Arc::clone(self);
                handle.call_unless_gone(move |sandbox| ownership.give_to_successor(sandbox)).await?;
            }
            Ok(())
        };
        retry_lost_races(attempt).await
    }

    /// One job of the sandbox's task, so that nothing resumes the sandbox between the checks and the change of owner.
    fn give_to_successor(&self, sandbox: &mut Managed) -> Result<()> {
        let record = sandbox.record();
        if record.state.suspended_since().is_none() {
            return Err(Kind::LostRace.because("the sandbox has just been resumed"));
        }
        let store = &self.connection.store;
        let mut entry = store.ledger.get(SANDBOX, &record.id)?;
        if !self.upload_status(&record.id).is_done() || !self.is_our_copy(&entry, &record) {
            return Err(Kind::LostRace.because("the sandbox has just changed"));
        }
        let node = self.choose_successor(&record, &entry.cpu)?;
        let has_files = record.state.snapshot().is_some_and(|number| sandbox.snapshot_dir(number).exists());
        if has_files && !store.has(&entry.files)? {
            // Our files are about to go, so the next attempt uploads them again.
            entry.files.clear();
            store.ledger.put(&mut entry)?;
            return Err(Kind::LostRace.because("the store has lost some of the sandbox's layers"));
        }
        if record.state.resume_as().is_some() {
            node.reserve(record.memory_mib.into());
        }
        entry.body = to_body(&*record)?;
        set_owner(&mut entry, &node.id);
        let revision = store.ledger.put(&mut entry)?;
        // The sandbox stays in this node's lists until it is in the successor's.
        self.connection.propagate(&revision, std::slice::from_ref(&node.id));
        tracing::info!(sandbox = record.id, node = node.announcement().name, "handed over");
        sandbox.forget_moved()
    }

    /// Resumes a sandbox that was running when it came here, or passes the sandbox on if this node has no room.
    pub(in crate::daemon::replication) async fn revive(
        self: &Arc<Self>,
        id: &str,
        turn: &Turn<'_>,
    ) -> Result<()> {
        let Some(handle) = self.core.sandboxes.handle(id) else { return Ok(()) };
        let is_due = handle.record().state.resume_as().is_some();
        if !is_due || self.core.admission.is_stopping() || self.moving.is_locked(id) {
            return Ok(());
        }
        match handle.call_unless_gone(Managed::revive).await {
            Ok(_) => Ok(()),
            Err(error) if error.kind == Kind::Capacity => self.hand_over(id, turn).await.or(Err(error)),
            Err(error) => Err(error),
        }
    }
}
