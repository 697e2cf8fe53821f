//! Membership: each node renews a Lease that holds its announcement, and removes the Leases of dead nodes.
//!
//! No node compares its clock with another's. A Lease has expired when we have not seen it change for its duration,
//! and our own renewals succeeded throughout that time. So an outage of the API server marks no node as dead.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::Request;
use futures_util::future::join_all;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use tokio::task::JoinHandle;

use crate::kubernetes::Change;
use crate::{Announcement, Error, Kubernetes, Members, Mesh, Node, Result, lock};

const ANNOTATION: &str = "sandboxd/announcement-1";
const RENEWALS_PER_LEASE: u32 = 4;

/// This node's Lease, and its watch of the other nodes' Leases.
pub struct Membership {
    api: Kubernetes,
    mesh: Arc<Mesh>,
    /// The duration of our own Lease.
    duration: Duration,
    /// Keyed by node id.
    observed: Arc<Mutex<HashMap<String, ObservedLease>>>,
    /// `None` until our first renewal.
    renewals: Mutex<Option<Renewals>>,
    /// Locked for the whole of a renewal.
    own: tokio::sync::Mutex<OwnLease>,
}

/// A Lease, as the watch last reported it.
#[derive(Clone)]
struct ObservedLease {
    version: String,
    duration: Duration,
}

#[derive(Clone, Copy)]
struct Renewals {
    /// Since when our renewals have succeeded without a gap.
    unbroken_since: Instant,
    /// When the last successful renewal began.
    last: Instant,
}

#[derive(Default)]
struct OwnLease {
    /// `None` until this process first writes the Lease.
    version: Option<String>,
    has_left: bool,
}

impl Membership {
    /// Fills the members of `mesh`, and keeps them current. This node becomes a member when it first renews.
    pub async fn watch(api: Kubernetes, mesh: Arc<Mesh>, duration: Duration) -> Result<Arc<Self>> {
        let observed = Arc::new(Mutex::default());
        let on_change = {
            let members = Arc::clone(&mesh.members);
            let observed = Arc::clone(&observed);
            move |change| apply_change(&members, &mut lock(&observed), change)
        };
        api.watch(on_change).await?;
        Ok(Arc::new(Self {
            api,
            mesh,
            duration,
            observed,
            renewals: Mutex::default(),
            own: Default::default(),
        }))
    }

    /// Asks the API server whether the node with the id `node` has a Lease. [`Members`] may lag behind this.
    pub async fn has_lease(api: &Kubernetes, node: &str) -> Result<bool> {
        Ok(api.get::<Lease>(node).await?.is_some())
    }

    /// Whether our Lease is recent enough that no other node can take this node for dead.
    pub fn is_current(&self) -> bool {
        lock(&self.renewals).is_some_and(|renewals| renewals.last.elapsed() < self.duration)
    }

    /// Creates or renews this node's Lease, with the announcement that `announce` returns.
    pub async fn renew(&self, announce: impl Fn() -> Announcement) -> Result<()> {
        let mut own = self.own.lock().await;
        if own.has_left {
            return Ok(());
        }
        let began = Instant::now();
        let announcement = announce();
        own.version = Some(self.write_lease(&announcement, own.version.clone()).await?);
        self.mesh.members.announce(self.mesh.members.me(), announcement);

        let mut renewals = lock(&self.renewals);
        let unbroken_since = match *renewals {
            Some(earlier) if earlier.last.elapsed() < self.duration * 3 / 4 => earlier.unbroken_since,
            _ => Instant::now(),
        };
        *renewals = Some(Renewals { unbroken_since, last: began });
        Ok(())
    }

    /// Returns the Lease's new version.
    async fn write_lease(&self, announcement: &Announcement, version: Option<String>) -> Result<String> {
        let me = self.mesh.members.me();
        let spec = LeaseSpec {
            holder_identity: Some(announcement.name.clone()),
            lease_duration_seconds: self.duration.as_secs().try_into().ok(),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        };
        let mut lease = Lease { metadata: self.api.metadata(me, version), spec: Some(spec) };
        let json = serde_json::to_string(announcement).unwrap_or_default();
        lease.metadata.annotations = Some(BTreeMap::from([(ANNOTATION.into(), json)]));
        match self.api.put(&lease).await {
            // An earlier process of this node left its Lease behind, or another node has removed ours.
            Err(Error::Conflict) => {
                let stored = self.api.get::<Lease>(me).await?;
                lease.metadata.resource_version = stored.and_then(|stored| stored.resource_version());
                self.api.put(&lease).await
            }
            written => written,
        }
    }

    /// Renews this node's Lease at intervals, and removes other nodes' Leases that expire. Never returns.
    pub async fn keep_renewing(self: Arc<Self>, announce: impl Fn() -> Announcement) {
        let mut was_failing = false;
        let mut reaper: Option<JoinHandle<()>> = None;
        loop {
            tokio::time::sleep(self.duration / RENEWALS_PER_LEASE).await;
            if let Err(error) = self.renew(&announce).await {
                if !was_failing {
                    tracing::warn!(%error, "cannot renew this node's lease");
                }
                was_failing = true;
                // Even the shortest failure counts as a gap.
                if let Some(renewals) = lock(&self.renewals).as_mut() {
                    renewals.unbroken_since = Instant::now();
                }
                continue;
            }
            if was_failing {
                tracing::info!("renewed this node's lease again");
            }
            was_failing = false;
            if reaper.as_ref().is_none_or(JoinHandle::is_finished) {
                reaper = Some(tokio::spawn(Arc::clone(&self).remove_dead_nodes()));
            }
        }
    }

    async fn remove_dead_nodes(self: Arc<Self>) {
        let others = self.mesh.members.others();
        join_all(others.iter().map(|node| self.remove_if_dead(node))).await;
    }

    /// The Lease of the node `id`, if that Lease has expired.
    fn expired_lease(&self, id: &str) -> Option<ObservedLease> {
        let lease = lock(&self.observed).get(id).cloned()?;
        // Read after the Lease, so that the silence is measured from this version or from a later version.
        let announced_at = self.mesh.members.get(id)?.announced_at;
        let renewals = (*lock(&self.renewals))?;
        let silence = announced_at.max(renewals.unbroken_since).elapsed();
        (silence > lease.duration).then_some(lease)
    }

    async fn remove_if_dead(&self, node: &Node) {
        let Some(lease) = self.expired_lease(&node.id) else { return };
        // A node that has lost only the API server still serves its sandboxes through us.
        let ping = self.mesh.send(&node.id, Request::new(Body::empty()));
        if let Ok(Ok(_)) = tokio::time::timeout(lease.duration / 2, ping).await {
            return;
        }
        let name = &node.announcement().name;
        match self.api.remove::<Lease>(&node.id, Some(lease.version)).await {
            Ok(()) => tracing::warn!(node = name, "a node has died"),
            // The node has renewed its Lease, or another node removed the Lease first.
            Err(Error::Conflict) => {}
            Err(error) => tracing::warn!(node = name, %error, "cannot remove a dead node's lease"),
        }
    }

    /// Gives up this node's Lease for good, so that no other node waits for it to expire.
    pub async fn leave(&self) -> Result<()> {
        self.own.lock().await.has_left = true;
        self.api.remove::<Lease>(self.mesh.members.me(), None).await
    }
}

fn apply_change(members: &Members, observed: &mut HashMap<String, ObservedLease>, change: Change<Lease>) {
    match change {
        Change::Put { name, object } => return observe(members, observed, name, &object),
        Change::Removed { name, .. } => {
            observed.remove(&name);
        }
        Change::Relisted { names } => observed.retain(|id, _| names.contains(id)),
    }
    members.retain(|id| observed.contains_key(id) || id == members.me());
}

fn observe(members: &Members, observed: &mut HashMap<String, ObservedLease>, id: String, lease: &Lease) {
    let version = lease.resource_version().unwrap_or_default();
    if observed.get(&id).is_some_and(|known| known.version == version) {
        return;
    }
    let parsed = lease.annotations().get(ANNOTATION).and_then(|json| serde_json::from_str(json).ok());
    // A node whose announcement we cannot parse is still alive, but gets no new sandboxes.
    let announcement = parsed.unwrap_or(Announcement { draining: true, ..Announcement::default() });
    members.announce(&id, announcement);

    let seconds = lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds).unwrap_or_default();
    let duration = Duration::from_secs(seconds.unsigned_abs().into());
    observed.insert(id, ObservedLease { version, duration });
}
