//! Membership: each node renews a Lease that holds its announcement, and removes the Leases of the dead.
//!
//! No clock is compared with another's. A Lease has expired when we have not seen it change for its duration,
//! during all of which our own renewals succeeded. So an API server that is down kills nobody.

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

use crate::kubernetes::Change;
use crate::{Announcement, Error, Kubernetes, Members, Mesh, Node, Result, lock};

const ANNOTATION: &str = "sandboxd/announcement-1";
const RENEWALS_PER_LEASE: u32 = 4;

/// This node's Lease, and its watch of the others.
pub struct Membership {
    api: Kubernetes,
    mesh: Arc<Mesh>,
    duration: Duration,
    /// Each Lease's version and duration.
    leases: Arc<Mutex<HashMap<String, (String, Duration)>>>,
    /// When our unbroken run of renewals began, and when the last of them did.
    renewed: Mutex<Option<(Instant, Instant)>>,
    /// Our Lease's version, or `None` once we have left.
    own: tokio::sync::Mutex<Option<Option<String>>>,
}

impl Membership {
    /// Fills the members of `mesh`, and keeps them current. This node is none of them until it renews.
    pub async fn watch(api: Kubernetes, mesh: Arc<Mesh>, duration: Duration) -> Result<Arc<Self>> {
        let leases = Arc::new(Mutex::default());
        let (members, known) = (Arc::clone(&mesh.members), Arc::clone(&leases));
        api.watch(move |change| follow(&members, &mut lock(&known), change)).await?;
        let (renewed, own) = (Mutex::default(), Some(None).into());
        Ok(Arc::new(Self { api, mesh, duration, leases, renewed, own }))
    }

    /// Whether a node has this id now. The members may lag.
    pub async fn has_lease(api: &Kubernetes, node: &str) -> Result<bool> {
        Ok(api.get::<Lease>(node).await?.is_some())
    }

    /// Whether other nodes must still take this one to be alive.
    pub fn is_current(&self) -> bool {
        lock(&self.renewed).is_some_and(|(_, last)| last.elapsed() < self.duration)
    }

    /// Makes or renews this node's Lease.
    pub async fn renew(&self, announce: impl Fn() -> Announcement) -> Result<()> {
        let (mut own, began, me) = (self.own.lock().await, Instant::now(), self.mesh.members.me());
        let Some(version) = own.as_mut() else { return Ok(()) };
        let said = announce();
        let spec = Some(LeaseSpec {
            holder_identity: Some(said.name.clone()),
            lease_duration_seconds: self.duration.as_secs().try_into().ok(),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        });
        let mut lease = Lease { metadata: self.api.metadata(me, version.clone()), spec };
        let text = serde_json::to_string(&said).unwrap_or_default();
        lease.metadata.annotations = Some(BTreeMap::from([(ANNOTATION.into(), text)]));
        *version = Some(match self.api.put(&lease).await {
            Err(Error::Conflict) => {
                lease.metadata.resource_version =
                    self.api.get::<Lease>(me).await?.and_then(|it| it.resource_version());
                self.api.put(&lease).await
            }
            written => written,
        }?);
        self.mesh.members.announce(me, said);
        let mut renewed = lock(&self.renewed);
        let unbroken = renewed.filter(|(_, last)| last.elapsed() < self.duration * 3 / 4);
        *renewed = Some((unbroken.map_or_else(Instant::now, |(since, _)| since), began));
        Ok(())
    }

    /// Renews this node's Lease with what `announce` says, and removes those that expire. It never returns.
    pub async fn keep(self: Arc<Self>, announce: impl Fn() -> Announcement) {
        let (mut was_failing, mut reaping) = (false, tokio::spawn(async {}));
        loop {
            tokio::time::sleep(self.duration / RENEWALS_PER_LEASE).await;
            let renewal = self.renew(&announce).await;
            match &renewal {
                Err(error) if !was_failing => tracing::warn!(%error, "cannot renew this node's lease"),
                Ok(()) if was_failing => tracing::info!("renewed this node's lease again"),
                _ => {}
            }
            was_failing = renewal.is_err();
            if was_failing {
                // The run is broken, however short the fault.
                lock(&self.renewed).iter_mut().for_each(|(since, _)| *since = Instant::now());
            } else if reaping.is_finished() {
                let this = Arc::clone(&self);
                reaping = tokio::spawn(async move {
                    join_all(this.mesh.members.others().iter().map(|node| this.remove_if_dead(node))).await;
                });
            }
        }
    }

    async fn remove_if_dead(&self, node: &Node) -> Option<()> {
        let (version, duration) = lock(&self.leases).get(&node.id).cloned()?;
        // Read after the version, so that the silence is that of this version or a later one.
        let heard = self.mesh.members.get(&node.id)?.heard;
        let steady_since = lock(&self.renewed).map(|(since, _)| since)?;
        (heard.max(steady_since).elapsed() > duration).then_some(())?;
        // One that has lost only the API server still serves its sandboxes through us.
        let ping = self.mesh.send(&node.id, Request::new(Body::empty()));
        (!matches!(tokio::time::timeout(duration / 2, ping).await, Ok(Ok(_)))).then_some(())?;
        match self.api.remove::<Lease>(&node.id, Some(version)).await {
            Ok(()) => tracing::warn!(node = node.said.name, "a node has died"),
            // It has spoken, or another node was quicker.
            Err(Error::Conflict) => {}
            Err(error) => tracing::warn!(node = node.said.name, %error, "cannot remove a dead node's lease"),
        }
        Some(())
    }

    /// Gives up the Lease for good, so that nobody waits for it to expire.
    pub async fn leave(&self) -> Result<()> {
        self.own.lock().await.take();
        self.api.remove::<Lease>(self.mesh.members.me(), None).await
    }
}

fn follow(members: &Members, leases: &mut HashMap<String, (String, Duration)>, change: Change<Lease>) {
    match change {
        Change::Put(id, lease) => {
            let said = lease.annotations().get(ANNOTATION).and_then(|text| serde_json::from_str(text).ok());
            let seconds =
                lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds).unwrap_or_default();
            let version = lease.resource_version().unwrap_or_default();
            if leases.get(&id).is_none_or(|(known, _)| *known != version) {
                // One that we cannot understand is alive all the same, but is sent nothing new.
                members.announce(
                    &id,
                    said.unwrap_or(Announcement { draining: true, ..Announcement::default() }),
                );
                leases.insert(id, (version, Duration::from_secs(seconds.unsigned_abs().into())));
            }
            return;
        }
        Change::Removed(id, _) => drop(leases.remove(&id)),
        Change::Only(ids) => leases.retain(|id, _| ids.contains(id)),
    }
    members.retain(|id| leases.contains_key(id) || id == members.me());
}
