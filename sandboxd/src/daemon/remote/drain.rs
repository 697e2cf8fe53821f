//! Gives this node's sandboxes to the others.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use cluster::{Node, Wish};

use super::errands::Turn;
use super::ownership::{KIND, pass};
use super::{Cluster, until_unopposed};
use crate::daemon::refusal::{Kind, Refusal, Result};
use crate::daemon::restart::in_parallel;
use crate::daemon::{Daemon, SandboxRecord, State};
use crate::lock;

/// These two must fit the time that a pod or a service is given to stop, with the suspends between them.
const STOPPING_DRAIN: Duration = Duration::from_secs(420);
const LAST_DELIVERIES: Duration = Duration::from_secs(120);

/// Begins no more of the work after the deadline, or once a service that all of it needs has failed.
fn while_there_is_hope<T: Sync>(
    deadline: Option<Instant>,
    work: impl Fn(&T) -> Result<()> + Sync,
) -> impl Fn(&T) -> Result<()> + Sync {
    let outage = OnceLock::<Refusal>::new();
    move |item| {
        outage.get().map_or(Ok(()), |first| Err(first.clone()))?;
        Kind::Outage
            .unless(deadline.is_none_or(|it| Instant::now() < it), || "there was no time for it".into())?;
        work(item).inspect_err(|error| _ = (error.kind == Kind::Outage).then(|| outage.set(error.clone())))
    }
}

impl Daemon {
    /// Takes no more sandboxes, and moves each to another node. One that cannot be moved goes on here.
    pub(crate) fn drain(&self, to_stop: bool) -> Result<()> {
        self.set_draining(true)?;
        let deadline = to_stop.then(|| Instant::now() + STOPPING_DRAIN);
        let draining = &self.in_cluster()?.1.draining;
        let move_away = while_there_is_hope(deadline, |record| {
            Kind::Conflict
                .unless(to_stop || draining.load(Ordering::SeqCst), || "it was opened again".into())?;
            self.move_away(record)
        });
        let left = || self.sandboxes.filter(|record| record.state != State::Lost);
        // A create or a fork may have been under way.
        while !left().is_empty() || lock(&self.starting).values().any(|claim| !claim.is_build) {
            if let failures @ [first, ..] = &in_parallel(left(), &move_away)[..] {
                return Err(Kind::Capacity
                    .because(format!("{} sandboxes stay on this node: {first}", failures.len())));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    fn move_away(&self, record: &SandboxRecord) -> Result<()> {
        let ((remote, cluster), SandboxRecord { id, tenant, .. }) = (self.in_cluster()?, record);
        let attempt = || {
            self.successor(cluster, record, &remote.cpu)?;
            // Most of it travels while it still runs, and one that cannot travel is never stopped.
            match self.checkpoint(tenant, id) {
                // A suspend may use the disk's reserve, and a drain is how a full disk is relieved.
                Err(error) if error.kind != Kind::Capacity => return Err(error),
                _ => self.settle(id)?,
            }
            let live = self.live(id)?;
            let _moving = live.moving.blocking_write();
            self.suspend_for_now(tenant, id).and_then(|()| self.hand_over(&remote.errands.turn(id)))
        };
        let moved = until_unopposed(attempt);
        self.touch(id);
        moved.or_else(|error| self.sandboxes.get(id).map_or(Ok(()), |_| Err(error)))
    }

    fn successor(&self, cluster: &Cluster, record: &SandboxRecord, cpu: &str) -> Result<Arc<Node>> {
        let wish =
            Wish { memory_mib: record.memory_mib.into(), cpu: Some(cpu.into()), key: None, elsewhere: true };
        let found = cluster.members().rank(&wish).into_iter().find(|node| node.said.cpu == cpu);
        found.ok_or_else(|| Kind::Capacity.because("no other node with the same kind of CPU has room"))
    }

    /// For a suspended sandbox that this node could not resume.
    pub(crate) fn pass_on(&self, id: &str) -> Result<()> {
        self.hand_over(&self.in_cluster()?.0.errands.turn(id))
    }

    /// Makes a suspended sandbox another node's.
    pub(super) fn hand_over(&self, turn: &Turn<'_>) -> Result<()> {
        let (remote, cluster) = self.in_cluster()?;
        until_unopposed(|| {
            self.reconcile(remote, turn)?;
            let Ok(live) = self.live(&turn.id) else { return Ok(()) };
            let _alone = lock(&live.operation);
            let Some(record) = self.sandboxes.get(&turn.id) else { return Ok(()) };
            Kind::Opposed
                .unless(record.state == State::Suspended, || "the sandbox has just been resumed".into())?;
            let mut entry = remote.depot.ledger.get(KIND, &turn.id)?;
            let is_stored = live.delivery.borrow().is_done() && remote.holds(&entry, &record);
            Kind::Opposed.unless(is_stored, || "the sandbox has just changed".into())?;
            let node = self.successor(cluster, &record, &entry.cpu)?;
            let has_files = record.stored.is_some_and(|number| self.stored_dir(&record.id, number).exists());
            if has_files && !remote.depot.has(&entry.files)? {
                // Ours are about to go, so the next try sends them again.
                entry.files.clear();
                remote.depot.ledger.put(&mut entry)?;
                return Err(Kind::Opposed.because("the store has lost some of the sandbox's layers"));
            }
            node.expect(record.resume_as.map_or(0, |_| record.memory_mib.into()));
            entry.body = serde_json::json!(*record);
            pass(&mut entry, &node.id);
            let mark = remote.depot.ledger.put(&mut entry)?;
            // Under the lock, so that it stays in our lists until it is in theirs.
            self.tell(remote, &mark, std::slice::from_ref(&node.id));
            tracing::info!(sandbox = record.id, node = node.said.name, "handed over");
            self.forget_locked(&record, &live)
        })
    }

    /// Resumes one that was running when it came here, or passes it on if this node has no room.
    pub(super) fn revive(&self, turn: &Turn<'_>) -> Result<()> {
        let is_due =
            |record: &Arc<SandboxRecord>| record.resume_as.is_some() && record.state == State::Suspended;
        let (Some(record), Ok(live)) = (self.sandboxes.get(&turn.id).filter(is_due), self.live(&turn.id))
        else {
            return Ok(());
        };
        if self.stopping.load(Ordering::SeqCst) || live.moving.try_read().is_err() {
            return Ok(());
        }
        self.bring_back(&record).or_else(|error| match error.kind {
            Kind::Capacity => self.hand_over(turn).or(Err(error)),
            _ => Err(error),
        })
    }

    /// The last step of a stop: gives the store its time, and leaves the cluster unless we still own something.
    pub(crate) fn take_leave(&self) {
        let Some(remote) = &self.remote else { return };
        let stored = self.sandboxes.filter(|it| it.stored.is_some());
        let is_unsent = |record: &&Arc<SandboxRecord>| {
            self.live(&record.id).is_ok_and(|it| !it.delivery.borrow().is_done())
        };
        let mut left =
            Vec::from_iter(stored.iter().filter(is_unsent).map(|record| Arc::new(record.id.clone())));
        left.extend(self.unfinished_errands().into_iter().map(Arc::new));
        let run = |id: &String| self.run_errand(remote, &remote.errands.turn(id));
        in_parallel(left, while_there_is_hope(Some(Instant::now() + LAST_DELIVERIES), run));
        if let Some(cluster) = self.cluster().filter(|_| stored.is_empty()) {
            let _ = self.runtime.block_on(cluster.membership.leave());
        }
    }
}
