//! Who owns a sandbox, and how it changes hands when its node dies.
//!
//! A sandbox gets an entry when it is first stored. Until then it belongs to the node that its id names. Every
//! write of an entry is a compare-and-swap on one that names the writer, which is the whole fence.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cluster::{Entry, Mark, Membership, Node, Owner, Wish};

use super::errands::Turn;
use super::{Remote, until_unopposed};
use crate::daemon::record::Live;
use crate::daemon::refusal::{Kind, Result};
use crate::daemon::store::{Record, Survive};
use crate::daemon::{Daemon, SandboxRecord};
use crate::lock;

pub(super) const KIND: &str = SandboxRecord::KIND;

const SETTLING_LOOKS: u32 = 400;
const SETTLING_PAUSE: std::time::Duration = std::time::Duration::from_millis(25);

pub(crate) enum Whereabouts {
    /// Or nowhere.
    Here,
    /// With the change that made it that node's, if any did.
    There(Arc<Node>, Option<Mark>),
    /// It may be ours to take.
    Unsettled,
}

impl Remote {
    pub(super) fn owns(&self, entry: &Entry) -> bool {
        entry.owner.as_ref().is_some_and(|owner| owner.node == self.node)
    }

    pub(super) fn holds(&self, entry: &Entry, record: &SandboxRecord) -> bool {
        self.owns(entry)
            && record.epoch.is_none_or(|epoch| entry.owner.as_ref().is_some_and(|it| it.epoch == epoch))
    }

    fn is_orphan(&self, entry: &Entry) -> bool {
        self.cluster
            .as_ref()
            .zip(entry.owner.as_ref())
            .is_some_and(|(it, owner)| it.members().get(&owner.node).is_none())
    }

    /// One with no files is left alone, as its owner may come back with the only copy.
    fn is_inheritable(&self, entry: &Entry) -> bool {
        self.is_orphan(entry) && !entry.cpu.is_empty()
    }

    /// The one node that should take over from an owner that has gone.
    fn heir(&self, entry: &Entry) -> Option<Arc<Node>> {
        let members = self.cluster.as_ref()?.members();
        let wish = Wish { cpu: Some(entry.cpu.clone()), key: Some(entry.id.clone()), ..Wish::default() };
        self.is_inheritable(entry).then(|| members.rank(&wish).into_iter().next())?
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
        if remote.is_orphan(&entry) && !remote.is_inheritable(&entry) {
            return Whereabouts::Here;
        }
        let is_fit = entry.cpu == remote.cpu && !cluster.draining.load(Ordering::SeqCst);
        let owner = entry.owner.as_ref().and_then(|owner| cluster.members().get(&owner.node));
        let keeper = owner.or_else(|| remote.heir(&entry).filter(|_| !is_fit));
        keeper
            .filter(other)
            .map_or(Whereabouts::Unsettled, |it| Whereabouts::There(it, Some(Mark::of(&entry, false))))
    }

    /// Brings this node and the sandbox's entry into agreement, now.
    pub(super) fn settle(&self, id: &str) -> Result<()> {
        self.remote.as_ref().map_or(Ok(()), |remote| self.reconcile(remote, &remote.errands.turn(id)))
    }

    pub(super) fn reconcile(&self, remote: &Remote, Turn { id, .. }: &Turn<'_>) -> Result<()> {
        let outcome = until_unopposed(|| {
            let entry = remote.depot.ledger.get(KIND, id)?;
            if let Some(removal) = self.removals.get(id) {
                return self
                    .remove_entry(remote, &entry, removal.tenant.is_some())
                    .and_then(|()| self.removals.remove(id, Survive::DaemonCrash));
            }
            if let Some(record) = self.sandboxes.get(id) {
                if remote.cluster.is_none() {
                    // Nothing that a backup says can end a sandbox here.
                    let taken =
                        || "another host has taken this backup over, so it is no longer kept up".into();
                    return Kind::Outage
                        .unless(!entry.exists() || remote.owns(&entry), taken)
                        .and_then(|()| self.deliver(remote, entry));
                }
                // Its entry may be gone because its next owner has killed it.
                let was_removed = record.epoch.is_some() && remote.is_intact();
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

    /// Takes in a sandbox that was handed to us, or whose owner has died.
    fn claim(&self, remote: &Remote, mut entry: Entry) -> Result<()> {
        if let Some(owner) = entry.owner.as_ref().filter(|_| !remote.owns(&entry)) {
            let Some(cluster) = remote
                .cluster
                .as_ref()
                .filter(|it| !it.draining.load(Ordering::SeqCst) && !entry.cpu.is_empty())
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
        if entry.files.is_empty() {
            return Ok(());
        }
        pass(&mut entry, &remote.node);
        remote.depot.ledger.put(&mut entry)?;
        self.record_of(&entry, Survive::HostCrash).map(drop)
    }

    fn record_of(&self, entry: &Entry, survive: Survive) -> Result<Arc<SandboxRecord>> {
        let mut record: SandboxRecord = super::shared::parse(&entry.body)?;
        record.epoch = entry.owner.as_ref().map(|owner| owner.epoch);
        record.stored = (!entry.files.is_empty()).then_some(0);
        if record.in_memory() || !entry.pending.is_empty() || record.stored.is_none() {
            record.outlive_crash("its node died before all of it was stored");
        }
        record.skip_downtime();
        let _ = std::fs::remove_dir_all(self.sandbox_dir(&record.id));
        self.sandboxes.put(record, survive)
    }

    fn take_in(&self, remote: &Remote, entry: &Entry) -> Result<()> {
        let (record, live) = (self.record_of(entry, Survive::DaemonCrash)?, Live::default());
        live.delivery.send_modify(super::Delivery::skip);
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
        Kind::Outage.unless(cluster.membership.is_current(), || {
            "this node cannot renew its lease at the Kubernetes API server, so the sandbox may be another's".into()
        })?;
        let is_ours =
            remote.depot.ledger.change(KIND, &record.id, |mut entry| match remote.holds(&entry, record) {
                true => remote.depot.ledger.put(&mut entry).map(|_| true),
                false => Ok(!entry.exists() && !remote.is_intact()),
            })?;
        Kind::Conflict.unless(is_ours, || "the sandbox has moved to another node; try again".into())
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

    fn entries_seen(&self) -> impl Iterator<Item = (&Remote, Arc<Entry>)> {
        let in_cluster = self.remote.iter().filter(|remote| remote.cluster.is_some());
        in_cluster.flat_map(|remote| {
            remote.depot.ledger.all_seen(KIND).into_iter().map(move |entry| (remote, entry))
        })
    }

    pub(super) fn look_for_orphans(&self) {
        self.entries_seen().for_each(|(_, entry)| self.notice_owner(&entry.id));
    }

    /// Removes the entries that have no files, and whose owner has not come back for them.
    pub(super) fn bury_orphans(&self) -> Result<()> {
        let is_dead = |(remote, entry): &(&Remote, Arc<Entry>)| {
            remote.is_orphan(entry) && entry.cpu.is_empty() && entry.is_abandoned()
        };
        self.entries_seen()
            .filter(is_dead)
            .try_for_each(|(remote, entry)| Ok(remote.depot.ledger.remove(&entry).map(drop)?))
    }

    /// Waits a while for an errand to take the sandbox in. However many callers wait, there is one errand.
    pub(crate) async fn await_settling(&self, id: &str) {
        self.remote.iter().for_each(|remote| remote.errands.add_unless_known(id));
        for _ in 0..SETTLING_LOOKS {
            if !matches!(self.whereabouts(id), Whereabouts::Unsettled) {
                return;
            }
            tokio::time::sleep(SETTLING_PAUSE).await;
        }
    }
}
