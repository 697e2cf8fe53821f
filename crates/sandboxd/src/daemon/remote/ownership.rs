//! Who owns a sandbox, and keeping its entry in step with its owner.
//!
//! A sandbox gets an entry when it is first stored. Until then it belongs to the node that its id names. Every
//! write of an entry is a compare-and-swap on one that names the writer, which is the whole fence.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cluster::{Entry, Mark, Membership, Node, Owner, Wish};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::errands::Turn;
use super::{Remote, until_unopposed};
use crate::daemon::record::Live;
use crate::daemon::refusal::{Kind, Result};
use crate::daemon::store::{Record, Survive};
use crate::daemon::{Daemon, SandboxRecord, State};
use crate::error::Doing;
use crate::lock;

pub(super) const KIND: &str = SandboxRecord::KIND;
/// How long a suspend waits for the store. E2B's SDKs wait 60 s for its answer.
const DELIVERY_PATIENCE: Duration = Duration::from_secs(20);

/// A sandbox that was killed, and may still have an entry.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::daemon) struct Removal {
    pub id: String,
}

impl Record for Removal {
    const KIND: &'static str = "removal";

    fn id(&self) -> &str {
        &self.id
    }
}

/// How far a sandbox's snapshots have got.
#[derive(Clone, Default)]
pub(crate) struct Delivery {
    /// Counts them.
    taken: u64,
    /// Which of them the store has.
    sent: Option<u64>,
    /// Why the last try failed.
    pub obstacle: Option<String>,
}

impl Delivery {
    pub(in crate::daemon) fn begin(&mut self) {
        (self.taken, self.obstacle) = (self.taken + 1, None);
    }

    pub(crate) fn is_done(&self) -> bool {
        self.sent == Some(self.taken)
    }
}

pub(crate) enum Whereabouts {
    /// Or nowhere.
    Here,
    /// With the change that made it that node's, if any did.
    There(Arc<Node>, Option<Mark>),
    /// It may be ours to take.
    Unsettled,
}

impl Remote {
    fn owns(&self, entry: &Entry) -> bool {
        entry.owner.as_ref().is_some_and(|owner| owner.node == self.node)
    }

    pub(super) fn holds(&self, entry: &Entry, record: &SandboxRecord) -> bool {
        self.owns(entry)
            && record.epoch.is_none_or(|epoch| entry.owner.as_ref().is_some_and(|it| it.epoch == epoch))
    }

    /// The one node that should take over from an owner that has gone.
    fn heir(&self, entry: &Entry) -> Option<Arc<Node>> {
        let members = self.cluster.as_ref()?.members();
        let wish = Wish { cpu: Some(entry.cpu.clone()), key: Some(entry.id.clone()), ..Wish::default() };
        members.get(&entry.owner.as_ref()?.node).is_none().then(|| members.rank(&wish).into_iter().next())?
    }
}

pub(super) fn pass(entry: &mut Entry, node: &str) {
    entry.owner =
        Some(Owner { node: node.into(), epoch: entry.owner.as_ref().map_or(1, |old| old.epoch + 1) });
}

impl Daemon {
    /// Asks nobody.
    pub(crate) fn whereabouts(&self, id: &str) -> Whereabouts {
        let Some((remote, cluster)) = self.remote.as_ref().zip(self.cluster()) else {
            return Whereabouts::Here;
        };
        if self.live(id).is_ok() || self.removals.get(id).is_some() {
            return Whereabouts::Here;
        }
        let other = |node: &Arc<Node>| node.id != remote.node;
        let Some(entry) = remote.depot.ledger.seen(KIND, id) else {
            return cluster
                .members()
                .maker_of(id)
                .filter(other)
                .map_or(Whereabouts::Here, |it| Whereabouts::There(it, None));
        };
        let is_fit = entry.cpu == remote.cpu && !cluster.draining.load(Ordering::SeqCst);
        let owner = entry.owner.as_ref().and_then(|owner| cluster.members().get(&owner.node));
        let keeper = owner.or_else(|| remote.heir(&entry).filter(|_| !is_fit));
        keeper
            .filter(other)
            .map_or(Whereabouts::Unsettled, |it| Whereabouts::There(it, Some(Mark::of(&entry, false))))
    }

    /// Has its entry looked at soon, if it has or needs one.
    pub(in crate::daemon) fn touch(&self, id: &str) {
        if let Some(remote) = &self.remote
            && self.sandboxes.get(id).is_some_and(|record| record.stored.is_some() || record.epoch.is_some())
        {
            remote.errands.add(id);
        }
    }

    /// Waits a while for the store to have its last snapshot, and returns whether it does. `None` without a store.
    pub(crate) async fn await_delivery(&self, id: &str) -> Option<bool> {
        let mut delivery = self.remote.as_ref().and(self.live(id).ok())?.delivery.subscribe();
        let ended = delivery.wait_for(|it| it.is_done() || it.obstacle.is_some());
        Some(
            tokio::time::timeout(DELIVERY_PATIENCE, ended)
                .await
                .is_ok_and(|it| it.is_ok_and(|it| it.is_done())),
        )
    }

    pub(super) fn run_errands(&self) {
        let Some(remote) = &self.remote else { return };
        loop {
            let turn = remote.errands.next();
            if let Err(error) = self.reconcile(remote, &turn).and_then(|()| self.revive(&turn)) {
                tracing::warn!(sandbox = turn.id, %error, "will try again");
                turn.try_again();
            }
        }
    }

    /// Brings this node and the sandbox's entry into agreement, now.
    pub(crate) fn settle(&self, id: &str) -> Result<()> {
        self.remote.as_ref().map_or(Ok(()), |remote| self.reconcile(remote, &remote.errands.turn(id)))
    }

    pub(super) fn reconcile(&self, remote: &Remote, Turn { id, .. }: &Turn<'_>) -> Result<()> {
        let outcome = until_unopposed(|| {
            let entry = remote.depot.ledger.get(KIND, id)?;
            if self.removals.get(id).is_some() {
                self.remove_entry(remote, &entry)?;
                return self.removals.remove(id, Survive::DaemonCrash);
            }
            if let Some(record) = self.sandboxes.get(id) {
                // Its entry may be gone because its next owner has killed it.
                let was_removed = record.epoch.is_some() && remote.cluster.is_some() && remote.is_intact();
                if if entry.exists() { remote.holds(&entry, &record) } else { !was_removed } {
                    return self.deliver(remote, entry);
                }
                self.evict(id, record.epoch)?;
            }
            self.claim(remote, entry)
        });
        if let (Err(error), Ok(live)) = (&outcome, self.live(id)) {
            live.delivery.send_modify(|delivery| delivery.obstacle = Some(error.message.clone()));
        }
        outcome
    }

    fn remove_entry(&self, remote: &Remote, entry: &Entry) -> Result<()> {
        if remote.owns(entry) {
            self.tell(remote, &remote.depot.ledger.remove(entry)?, &[]);
        }
        Ok(())
    }

    /// Makes the entry say what we hold of the sandbox.
    fn deliver(&self, remote: &Remote, mut entry: Entry) -> Result<()> {
        let Ok(live) = self.live(&entry.id) else { return Ok(()) };
        let (record, sources, taken) = {
            let _alone = lock(&live.operation);
            let Some(record) = self.sandboxes.get(&entry.id) else { return Ok(()) };
            // One that has not run here yet has its files in the store alone.
            let dir = record.stored.map(|number| self.stored_dir(&record.id, number));
            let sources =
                dir.map_or(Some(Ok(Vec::new())), |dir| dir.exists().then(|| parcel::open_folder(&dir)));
            (record, sources.transpose().doing("read the snapshot")?, live.delivery.borrow().taken)
        };
        let body = json!(SandboxRecord { epoch: None, ..SandboxRecord::clone(&record) });
        let is_changed = std::mem::replace(&mut entry.body, body) != entry.body;
        if !entry.exists() {
            if record.stored.is_none() {
                return Ok(());
            }
            pass(&mut entry, &remote.node);
            remote.depot.ledger.put(&mut entry)?;
        }
        let epoch = entry.owner.as_ref().map(|owner| owner.epoch);
        if record.epoch != epoch {
            let _alone = lock(&live.operation);
            if live.is_retired() {
                return self.remove_entry(remote, &entry);
            }
            self.sandboxes.update(&record.id, Survive::HostCrash, |record| record.epoch = epoch)?;
        }
        let parcels =
            sources.map(|it| remote.depot.shelf.label(it)).transpose().doing("read the snapshot")?;
        match parcels.filter(|parcels| !parcels.iter().map(|it| &it.label).eq(&entry.files)) {
            Some(parcels) => {
                drop(remote.depot.publish(&mut entry, &parcels, |entry| entry.cpu = remote.cpu.clone())?)
            }
            None if is_changed => drop(remote.depot.ledger.put(&mut entry)?),
            None => {}
        }
        live.delivery.send_modify(|delivery| (delivery.sent, delivery.obstacle) = (Some(taken), None));
        Ok(())
    }

    /// Takes in a sandbox that was handed to us, or whose owner has died.
    fn claim(&self, remote: &Remote, mut entry: Entry) -> Result<()> {
        if let Some(owner) = entry.owner.as_ref().filter(|_| !remote.owns(&entry)) {
            let Some(cluster) = remote.cluster.as_ref().filter(|it| !it.draining.load(Ordering::SeqCst))
            else {
                return Ok(());
            };
            // Asked after the entry was read. An owner that comes back makes its lease, and then writes the entry.
            if self.runtime.block_on(Membership::has_lease(&cluster.api, &owner.node))? {
                return Ok(());
            }
            pass(&mut entry, &remote.node);
            remote.depot.ledger.put(&mut entry)?;
        }
        if entry.exists() { self.take_in(remote, &entry) } else { Ok(()) }
    }

    /// For a new host that starts from another's backup.
    pub(super) fn take_over(&self, id: &str) -> Result<()> {
        let Some(remote) = self.remote.as_ref().filter(|_| self.sandboxes.get(id).is_none()) else {
            return Ok(());
        };
        let mut entry = remote.depot.ledger.get(KIND, id)?;
        pass(&mut entry, &remote.node);
        remote.depot.ledger.put(&mut entry)?;
        self.record_of(&entry).map(drop)
    }

    fn record_of(&self, entry: &Entry) -> Result<Arc<SandboxRecord>> {
        let mut record: SandboxRecord = super::shared::parse(&entry.body)?;
        record.epoch = entry.owner.as_ref().map(|owner| owner.epoch);
        record.stored = (!entry.files.is_empty()).then_some(0);
        if record.in_memory() || !entry.pending.is_empty() || record.stored.is_none() {
            record.outlive_crash("its node died before all of it was stored");
        }
        record.skip_downtime();
        let _ = std::fs::remove_dir_all(self.sandbox_dir(&record.id));
        self.sandboxes.put(record, Survive::DaemonCrash)
    }

    fn take_in(&self, remote: &Remote, entry: &Entry) -> Result<()> {
        let (record, live) = (self.record_of(entry)?, Live::default());
        live.delivery.send_modify(|delivery| delivery.sent = Some(delivery.taken));
        self.audit.open(&record.id);
        self.supervise(&record.id, Arc::new(live));
        tracing::info!(sandbox = record.id, "taken in from another node");
        remote.errands.add(&record.id);
        Ok(())
    }

    /// Ends our copy of a sandbox that is no longer ours.
    pub(super) fn evict(&self, id: &str, epoch: Option<u64>) -> Result<()> {
        let (Ok(live), Some(record)) = (self.live(id), self.sandboxes.get(id)) else { return Ok(()) };
        if record.epoch != epoch {
            return Ok(());
        }
        // At once, as a long operation may hold the lock.
        live.replace_vm(None);
        let _alone = lock(&live.operation);
        if !live.is_retired() {
            self.forget_locked(&record, &live)?;
            tracing::info!(sandbox = id, "now belongs to another node");
        }
        Ok(())
    }

    /// Before a VM is made for it. The write makes a node fail that is taking it over from an older reading.
    pub(in crate::daemon) fn confirm_ownership(&self, record: &SandboxRecord) -> Result<()> {
        let Some((remote, cluster)) =
            self.remote.as_ref().zip(self.cluster()).filter(|_| record.epoch.is_some())
        else {
            return Ok(());
        };
        Kind::Capacity.unless(cluster.membership.is_current(), || {
            "this node cannot renew its lease at the Kubernetes API server, so the sandbox may be another's".into()
        })?;
        let is_ours =
            remote.depot.ledger.change(KIND, &record.id, |mut entry| match remote.holds(&entry, record) {
                true => remote.depot.ledger.put(&mut entry).map(|_| true),
                false => Ok(!entry.exists() && !remote.is_intact()),
            })?;
        Kind::Conflict.unless(is_ours, || "the sandbox has moved to another node; try again".into())
    }

    /// Notes, ahead of a kill, that its entry must go too.
    pub(in crate::daemon) fn note_removal(&self, record: &SandboxRecord) -> Result<()> {
        if let Some(remote) =
            self.remote.as_ref().filter(|_| record.epoch.is_some() || record.stored.is_some())
        {
            self.removals.put(Removal { id: record.id.clone() }, Survive::HostCrash)?;
            remote.errands.add(&record.id);
        }
        Ok(())
    }

    /// So that this node's death cannot bring back what a caller was told is gone. An errand does it otherwise.
    pub(in crate::daemon) fn hurry_removal(&self, id: &str) {
        let is_reachable = self.cluster().is_none_or(|cluster| cluster.membership.is_current());
        if let Some(remote) = self.remote.as_ref().filter(|_| is_reachable && self.removals.get(id).is_some())
        {
            let _ = until_unopposed(|| self.remove_entry(remote, &remote.depot.ledger.get(KIND, id)?));
        }
    }

    pub(super) fn notice_owner(&self, id: &str) {
        let Some(remote) = &self.remote else { return };
        let (record, entry) = (self.sandboxes.get(id), remote.depot.ledger.seen(KIND, id));
        let matters = match (&record, &entry) {
            (Some(record), Some(entry)) => {
                // The view may lag, but an epoch never goes back.
                if record.epoch.zip(entry.owner.as_ref()).is_some_and(|(ours, owner)| ours < owner.epoch) {
                    let _ = self.evict(id, record.epoch);
                }
                !remote.holds(entry, record)
            }
            (Some(_), None) => true,
            (None, Some(entry)) => {
                remote.owns(entry) || remote.heir(entry).is_some_and(|it| it.id == remote.node)
            }
            (None, None) => false,
        };
        if matters {
            remote.errands.add(id);
        }
    }

    pub(super) fn look_for_orphans(&self) {
        let entries = self
            .remote
            .iter()
            .filter(|it| it.cluster.is_some())
            .flat_map(|it| it.depot.ledger.all_seen(KIND));
        entries.for_each(|entry| self.notice_owner(&entry.id));
    }

    /// Resumes one that was running when it came here, or passes it on if this node cannot.
    fn revive(&self, turn: &Turn<'_>) -> Result<()> {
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
}
