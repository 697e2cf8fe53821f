//! What this node tells the others of itself, and giving its sandboxes to them.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use cluster::{Announcement, Node, Wish};

use super::errands::Turn;
use super::ownership::{KIND, pass};
use super::{Cluster, Remote, until_unopposed};
use crate::daemon::admission::add;
use crate::daemon::refusal::{Kind, Result, unsupported};
use crate::daemon::restart::in_parallel;
use crate::daemon::store::Record;
use crate::daemon::{Daemon, SandboxRecord, SnapshotRecord, State};
use crate::lock;
use crate::template::shelf::{DEFAULT_TAG, Name};

/// An announcement goes to every node, so it names only the tenants with the most sandboxes.
const MAX_TENANTS: usize = 256;
/// For the store to take what a stopping daemon has suspended.
const FLUSH_PATIENCE: Duration = Duration::from_secs(600);

impl Daemon {
    pub(crate) fn in_cluster(&self) -> Result<(&Remote, &Cluster)> {
        self.remote
            .as_ref()
            .zip(self.cluster())
            .ok_or_else(|| unsupported("nodes on one host; see `serve --cluster`"))
    }

    fn announcement(&self, remote: &Remote, cluster: &Cluster) -> Announcement {
        let mut tenants = Vec::from_iter(self.use_by_tenant());
        let [sandboxes, used_mib] = [0, 2].map(|index| tenants.iter().map(|(_, used)| used[index]).sum());
        tenants.sort_by_key(|(_, used)| Reverse(*used));
        let (room_mib, capacity_mib) = self.room_and_capacity_mib(used_mib);
        Announcement {
            name: cluster.name.clone(),
            address: cluster.address.clone(),
            cpu: remote.cpu.clone(),
            draining: cluster.draining.load(Ordering::SeqCst),
            room_mib,
            used_mib,
            capacity_mib,
            sandboxes,
            tenants: tenants.into_iter().take(MAX_TENANTS).collect(),
        }
    }

    /// Makes this node a member. Until it [`opens`](Self::open), it is sent only requests for what it owns.
    pub(in crate::daemon) fn enlist(self: &Arc<Self>) -> Result<()> {
        let Ok((remote, cluster)) = self.in_cluster() else { return Ok(()) };
        cluster.draining.store(true, Ordering::SeqCst);
        self.runtime.block_on(cluster.membership.renew(|| self.announcement(remote, cluster)))?;
        let daemon = Arc::clone(self);
        let announce = move || {
            daemon.in_cluster().map(|(remote, it)| daemon.announcement(remote, it)).unwrap_or_default()
        };
        self.runtime.spawn(Arc::clone(&cluster.membership).keep(announce));
        Ok(())
    }

    /// Lets the cluster place sandboxes here.
    pub(crate) fn open(&self) -> Result<()> {
        self.set_draining(false).inspect(|()| self.look_for_orphans())
    }

    fn set_draining(&self, draining: bool) -> Result<()> {
        let (remote, cluster) = self.in_cluster()?;
        cluster.draining.store(draining, Ordering::SeqCst);
        Ok(self.runtime.block_on(cluster.membership.renew(|| self.announcement(remote, cluster)))?)
    }

    /// What the tenant has on the other nodes, as they last said.
    pub(in crate::daemon) fn use_elsewhere(&self, tenant: &str) -> [u64; 3] {
        let others = self.cluster().into_iter().flat_map(|cluster| cluster.members().others());
        let mut sum = [0; 3];
        others.filter_map(|node| node.said.tenants.get(tenant).copied()).for_each(|used| add(&mut sum, used));
        sum
    }

    /// What a create needs of its node. It reads no file.
    pub(crate) fn wish(&self, tenant: &str, template: &str, memory_mib: Option<u32>) -> Wish {
        let tag = Name::parse(template)
            .ok()
            .and_then(|it| self.shared_tag(tenant, &it.name, it.tag.as_deref().unwrap_or(DEFAULT_TAG)));
        let snapshot = self.snapshot_record(tenant, template).ok();
        let own = tag.map_or(snapshot.as_ref().map(|it| it.sizes[1]), |tag| tag.sizes.1);
        let entry = self
            .remote
            .as_ref()
            .zip(snapshot)
            .and_then(|(remote, it)| remote.depot.ledger.seen(SnapshotRecord::KIND, &it.id));
        let memory_mib = memory_mib.or(own).unwrap_or(self.settings.default_sizes[1]).into();
        Wish { memory_mib, cpu: entry.map(|entry| entry.cpu.clone()), ..Wish::default() }
    }

    /// Takes no more sandboxes, and moves each to another node. One that cannot be moved goes on here.
    pub(crate) fn drain(&self) -> Result<()> {
        self.set_draining(true)?;
        let left = || self.sandboxes.filter(|record| record.state != State::Lost);
        // A create or a fork may have been under way.
        while !left().is_empty() || lock(&self.starting).values().any(|claim| !claim.is_build) {
            if let failures @ [first, ..] = &in_parallel(left(), |record| self.move_away(record))[..] {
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
            self.checkpoint(tenant, id).and_then(|()| self.settle(id))?;
            let live = self.live(id)?;
            let _moving = live.moving.blocking_write();
            self.suspend_for_now(tenant, id).and_then(|()| self.hand_over(&remote.errands.turn(id)))
        };
        let moved = attempt();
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
        let handed = until_unopposed(|| {
            self.reconcile(remote, turn)?;
            let Ok(live) = self.live(&turn.id) else { return Ok(None) };
            let _alone = lock(&live.operation);
            let Some(record) = self.sandboxes.get(&turn.id) else { return Ok(None) };
            Kind::Conflict
                .unless(record.state == State::Suspended, || "the sandbox has just been resumed".into())?;
            let mut entry = remote.depot.ledger.get(KIND, &turn.id)?;
            let is_stored = live.delivery.borrow().is_done() && remote.holds(&entry, &record);
            Kind::Opposed.unless(is_stored, || "the sandbox has just changed".into())?;
            let node = self.successor(cluster, &record, &entry.cpu)?;
            node.expect(record.resume_as.map_or(0, |_| record.memory_mib.into()));
            entry.body = serde_json::json!(*record);
            pass(&mut entry, &node.id);
            let mark = remote.depot.ledger.put(&mut entry)?;
            // Under the lock, so that it stays in our lists until it is in theirs.
            self.tell(remote, &mark, std::slice::from_ref(&node.id));
            tracing::info!(sandbox = record.id, node = node.said.name, "handed over");
            self.forget_locked(&record, &live).map(Some)
        });
        handed.map(drop)
    }

    /// The last step of a stop: gives the store its time, and leaves the cluster unless we still own something.
    pub(crate) fn take_leave(&self) {
        if self.remote.is_none() {
            return;
        }
        let (deadline, stored) =
            (Instant::now() + FLUSH_PATIENCE, self.sandboxes.filter(|it| it.stored.is_some()));
        let is_unsent = |record: &Arc<SandboxRecord>| {
            self.live(&record.id).is_ok_and(|it| !it.delivery.borrow().is_done())
        };
        let unsent = Vec::from_iter(stored.iter().filter(|record| is_unsent(record)).cloned());
        let failed = std::sync::atomic::AtomicBool::new(false);
        in_parallel(unsent, |record| {
            let is_hopeless = failed.load(Ordering::Relaxed) || Instant::now() > deadline;
            Kind::Capacity.unless(!is_hopeless, || "it is suspended on this host, but not stored".into())?;
            self.settle(&record.id).inspect_err(|_| failed.store(true, Ordering::Relaxed))
        });
        if let Some(cluster) = self.cluster().filter(|_| stored.is_empty()) {
            let _ = self.runtime.block_on(cluster.membership.leave());
        }
    }
}
