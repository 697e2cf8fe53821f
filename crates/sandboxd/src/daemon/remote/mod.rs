//! The daemon's share in a store and a cluster. With a store alone, it is a cluster of one that keeps a backup.

mod drain;
mod errands;
mod joining;
mod ownership;
mod shared;
mod tags;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cluster::{Depot, Kubernetes, Mark, Members, Membership, Mesh};
use futures_util::future::join_all;

use self::errands::Errands;
pub(crate) use self::joining::{ClusterSettings, NODE_FILE};
pub(super) use self::ownership::Removal;
pub(crate) use self::ownership::{Delivery, Whereabouts};
pub(super) use self::shared::Shared;
pub(super) use self::tags::SharedTag;
use super::Daemon;
use super::refusal::{Kind, Result};
use crate::random;

/// Where one node tells another of a change.
pub(crate) const NEWS_PATH: &str = "/news";
const NEWS_PATIENCE: Duration = Duration::from_secs(10);
/// Between looks for sandboxes without an owner and files without a use.
const ROUND: Duration = Duration::from_secs(60);
const ROUNDS_PER_COLLECTION: u32 = 60;
const COURIERS: usize = 6;
const ATTEMPTS: usize = 8;

pub(crate) struct Remote {
    pub depot: Depot,
    pub cluster: Option<Cluster>,
    /// This node's id.
    node: String,
    cpu: String,
    joining: Mutex<joining::Joining>,
    errands: Errands,
    /// Held from a look at the view until the table agrees with it.
    mirroring: Mutex<()>,
}

pub(crate) struct Cluster {
    pub mesh: Arc<Mesh>,
    /// For people.
    pub name: String,
    pub draining: AtomicBool,
    address: String,
    api: Kubernetes,
    membership: Arc<Membership>,
}

impl Cluster {
    pub(crate) fn members(&self) -> &Members {
        &self.mesh.members
    }
}

/// Tries again what lost a race for an entry.
fn until_unopposed<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let is_opposed =
        |outcome: &Result<T>| outcome.as_ref().is_err_and(|refusal| refusal.kind == Kind::Opposed);
    (1..ATTEMPTS).map(|_| attempt()).find(|outcome| !is_opposed(outcome)).unwrap_or_else(attempt)
}

impl Daemon {
    pub(crate) fn cluster(&self) -> Option<&Cluster> {
        self.remote.as_ref()?.cluster.as_ref()
    }

    /// In a cluster it begins with this node's id, which tells every node where to find what it names.
    pub(super) fn new_id(&self) -> String {
        let node = self.cluster().map_or("", |cluster| cluster.members().me());
        [node, &random::id()[node.len()..]].concat()
    }

    /// Starts what keeps the store and the cluster in step with this node. Call it once the sandboxes are loaded.
    pub(super) fn keep_in_step(self: &Arc<Self>) {
        let Some(remote) = &self.remote else { return };
        let in_thread = |work: Box<dyn FnOnce(&Self) + Send>| {
            let daemon = Arc::clone(self);
            std::thread::spawn(move || {
                let _context = daemon.runtime.enter();
                work(&daemon);
            });
        };
        (0..COURIERS).for_each(|_| in_thread(Box::new(Self::run_errands)));
        self.sandboxes.filter(|_| true).iter().for_each(|record| self.touch(&record.id));
        self.removals.each(|removal| remote.errands.add(&removal.id));
        if let Some(changes) = crate::lock(&remote.joining).changes.take() {
            in_thread(Box::new(|daemon| {
                changes.into_iter().for_each(|(kind, id)| daemon.notice(&kind, &id))
            }));
        }
        self.runtime.spawn(Arc::clone(self).make_rounds());
    }

    async fn make_rounds(self: Arc<Self>) {
        let mut departures = self.cluster().map(|cluster| cluster.members().departures());
        for round in 1_u32.. {
            let is_first = self
                .cluster()
                .is_none_or(|it| it.members().others().iter().all(|other| *other.id > *it.members().me()));
            let look = move |daemon: &Self| {
                daemon.look_for_orphans();
                daemon.tidy_store(is_first && round % ROUNDS_PER_COLLECTION == 0)
            };
            self.blocking(look)
                .await
                .map_or_else(|error| tracing::warn!(%error, "cannot tidy the store"), drop);
            match &mut departures {
                Some(departures) => drop(tokio::time::timeout(ROUND, departures.changed()).await),
                None => tokio::time::sleep(ROUND).await,
            }
        }
    }

    /// Lets go of local copies that nothing uses, and if `collect` of the store's too. Returns how many of those.
    pub(super) fn tidy_store(&self, collect: bool) -> Result<usize> {
        let Some(remote) = &self.remote else { return Ok(0) };
        crate::error::Doing::doing(remote.depot.shelf.prune(), "clear the folder of layers")?;
        Ok(if collect { remote.depot.collect()? } else { 0 })
    }

    /// The view of an entry has changed.
    fn notice(&self, kind: &str, id: &str) {
        if kind == ownership::KIND {
            self.notice_owner(id);
        } else if let Err(error) = self.mirror(kind, id) {
            tracing::error!(kind, %error, "cannot take in a shared record");
        }
    }

    /// Returns once this node acts on the change.
    pub(crate) async fn hear(self: &Arc<Self>, mark: Mark) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        remote.depot.ledger.catch_up(&mark).await;
        self.blocking(move |daemon| match &*mark.kind {
            ownership::KIND => daemon.settle(&mark.id),
            kind => daemon.mirror(kind, &mark.id),
        })
        .await
    }

    /// Waits until our view has a change, and these nodes act on it. One that is out of reach learns by its watch.
    fn tell(&self, remote: &Remote, mark: &Mark, nodes: &[String]) {
        let tell = async |node: &String| {
            let body = serde_json::to_vec(mark).ok()?;
            let request = axum::http::Request::post(NEWS_PATH).body(body.into()).ok()?;
            tokio::time::timeout(NEWS_PATIENCE, self.cluster()?.mesh.send(node, request)).await.ok()
        };
        self.runtime.block_on(async {
            tokio::join!(remote.depot.ledger.catch_up(mark), join_all(nodes.iter().map(tell)))
        });
    }
}
