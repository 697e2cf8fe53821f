//! This node as a member of a cluster: what it announces to the other nodes, and what it learns from them.

use std::cmp::Reverse;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::http::Request;
use cluster::{Announcement, Kubernetes, Members, Membership, Mesh, Revision, TenantUsage};

use crate::daemon::admission::{Admission, Usage};
use crate::daemon::refusal::{Refusal, Result, unsupported};

/// Where one node tells another of a change in the ledger.
pub(crate) const CHANGES_PATH: &str = "/news";
const NOTIFY_TIMEOUT: Duration = Duration::from_secs(10);
/// An announcement goes to every node, so it names only the tenants with the most sandboxes.
const MAX_ANNOUNCED_TENANTS: usize = 256;

pub(crate) struct Cluster {
    pub mesh: Arc<Mesh>,
    /// This node's name, for people.
    pub node_name: String,
    pub(super) address: SocketAddr,
    pub(super) cpu: String,
    pub(super) api: Kubernetes,
    pub(super) membership: Arc<Membership>,
}

pub(crate) fn not_a_cluster() -> Refusal {
    unsupported("nodes on one host; see `serve --cluster`")
}

impl Cluster {
    pub(crate) fn members(&self) -> &Members {
        &self.mesh.members
    }

    /// Makes this node a member. It starts as draining, so that it is sent only requests for what it owns.
    pub(super) async fn enter(self: &Arc<Self>, admission: &Arc<Admission>) -> Result<()> {
        let members = Arc::clone(&self.mesh.members);
        admission.count_usage_elsewhere(move |tenant| usage_elsewhere(&members, tenant));
        self.set_draining(admission, true).await?;

        let cluster = Arc::clone(self);
        let admission = Arc::clone(admission);
        tokio::spawn(Arc::clone(&self.membership).keep_renewing(move || cluster.announcement(&admission)));
        Ok(())
    }

    /// Takes effect here even if the announcement fails. The next renewal of the lease then announces it.
    pub(super) async fn set_draining(&self, admission: &Admission, is_draining: bool) -> Result<()> {
        admission.set_draining(is_draining);
        Ok(self.membership.renew(|| self.announcement(admission)).await?)
    }

    fn announcement(&self, admission: &Admission) -> Announcement {
        let mut tenants = Vec::from_iter(admission.usage_by_tenant());
        let mut total = Usage::default();
        for (_, usage) in &tenants {
            total += *usage;
        }
        tenants.sort_by_key(|(_, usage)| Reverse(*usage));
        tenants.truncate(MAX_ANNOUNCED_TENANTS);
        let announce =
            |Usage { sandboxes, cpus, memory_mib, .. }| TenantUsage { sandboxes, cpus, memory_mib }.into();
        Announcement {
            name: self.node_name.clone(),
            address: self.address.to_string(),
            cpu: self.cpu.clone(),
            draining: admission.is_draining(),
            room_mib: admission.room_mib(total.memory_mib),
            used_mib: total.memory_mib,
            capacity_mib: admission.capacity_mib(),
            sandboxes: total.sandboxes,
            tenants: tenants.into_iter().map(|(tenant, usage)| (tenant, announce(usage))).collect(),
        }
    }

    /// Whether this node's id sorts first. That node does the work that only one node should.
    pub(super) fn is_first(&self) -> bool {
        self.members().others().iter().all(|other| other.id.as_str() > self.members().me())
    }

    /// Waits until `node` acts on `revision`, or turns out to be out of reach.
    pub(super) async fn notify(&self, node: &str, revision: &Revision) {
        let Ok(body) = serde_json::to_vec(revision) else { return };
        let Ok(request) = Request::post(CHANGES_PATH).body(body.into()) else { return };
        let _ = tokio::time::timeout(NOTIFY_TIMEOUT, self.mesh.send(node, request)).await;
    }
}

/// What the tenant uses on the other nodes, as they last announced it.
fn usage_elsewhere(members: &Members, tenant: &str) -> Usage {
    let mut total = Usage::default();
    for node in members.others() {
        let TenantUsage { sandboxes, cpus, memory_mib } = node.announcement().usage_of(tenant);
        total += Usage { sandboxes, cpus, memory_mib, disk_mib: 0 };
    }
    total
}
