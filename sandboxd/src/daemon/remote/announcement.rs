//! What this node tells the others of itself, and what it makes of their word.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cluster::{Announcement, Wish};

use super::{Cluster, Remote};
use crate::daemon::admission::add;
use crate::daemon::refusal::{Result, unsupported};
use crate::daemon::store::Record;
use crate::daemon::{Daemon, SnapshotRecord};
use crate::template::names::{DEFAULT_TAG, Name};

/// An announcement goes to every node, so it names only the tenants with the most sandboxes.
const MAX_TENANTS: usize = 256;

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

    pub(super) fn set_draining(&self, draining: bool) -> Result<()> {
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
}
