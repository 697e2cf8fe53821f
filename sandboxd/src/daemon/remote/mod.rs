//! The daemon's share in a store and a cluster. With a store alone, it is a cluster of one that keeps a backup.

mod announcement;
mod delivery;
mod drain;
mod errands;
mod joining;
mod ownership;
mod removals;
mod shared;
mod tags;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cluster::{Depot, Kubernetes, Mark, Members, Membership, Mesh};
use futures_util::future::join_all;

pub(crate) use self::delivery::Delivery;
use self::errands::{Errands, Turn};
pub(crate) use self::joining::{ClusterSettings, NODE_FILE};
pub(crate) use self::ownership::Whereabouts;
pub(super) use self::removals::Removal;
pub(super) use self::shared::{Shared, Unsent};
pub(super) use self::tags::SharedTag;
use super::refusal::{Kind, Result};
use super::store::Record;
use super::{Daemon, StoredSecret};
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
    /// Held while a table is brought into agreement with the ledger, or gets ahead of the backup.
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
        self.unfinished_errands().iter().for_each(|id| remote.errands.add(id));
        if let Some(changes) = crate::lock(&remote.joining).changes.take() {
            in_thread(Box::new(|daemon| changes.into_iter().for_each(|(kind, id)| daemon.notice(kind, id))));
        }
        self.runtime.spawn(Arc::clone(self).make_rounds());
    }

    /// Those that outlast a restart, beside the sandboxes' own.
    pub(crate) fn unfinished_errands(&self) -> Vec<String> {
        let removals = self.removals.filter(|_| true).into_iter().map(|removal| removal.id.clone());
        removals.chain(self.unsent.filter(|_| true).iter().map(|note| note.id.clone())).collect()
    }

    fn run_errands(&self) {
        let Some(remote) = &self.remote else { return };
        loop {
            let turn = remote.errands.next();
            if let Err(error) = self.run_errand(remote, &turn) {
                tracing::warn!(entry = turn.id, %error, "will try again");
                turn.try_again();
            }
        }
    }

    fn run_errand(&self, remote: &Remote, turn: &Turn<'_>) -> Result<()> {
        if turn.id.contains('/') {
            return self.back_up(remote, &turn.id);
        }
        // A store that is down must not keep one from running whose files are here.
        self.reconcile(remote, turn).and(self.revive(turn))
    }

    async fn make_rounds(self: Arc<Self>) {
        // From the start, so that a cluster which is pointed at this prefix by mistake collects nothing.
        let claim = |daemon: &Self| {
            let remote = daemon.remote.as_ref().and_then(|remote| Some((remote, remote.ledger_id()?)));
            Ok(remote.map_or(Ok(()), |(remote, ledger)| remote.depot.check_bucket(&ledger))?)
        };
        let daemon = Arc::clone(&self);
        tokio::spawn(async move {
            daemon.blocking(claim).await.inspect_err(|error| tracing::warn!(%error, "cannot check the store"))
        });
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
        match remote.ledger_id().filter(|_| collect && (remote.cluster.is_none() || remote.is_intact())) {
            Some(ledger) => self.bury_orphans().and_then(|()| Ok(remote.depot.collect(&ledger)?)),
            None => Ok(0),
        }
    }

    /// The view of an entry has changed.
    fn notice(&self, kind: String, id: String) {
        let Some(daemon) = self.myself.upgrade().filter(|_| kind != ownership::KIND) else {
            return self.notice_owner(&id);
        };
        // A secret's change waits for each sandbox that uses it, and no other change may wait for that.
        let is_slow = kind == StoredSecret::KIND;
        let mirror = move || {
            let mirrored = daemon.mirror(&kind, &id, false);
            mirrored.unwrap_or_else(|error| tracing::error!(kind, %error, "cannot take in a shared record"));
        };
        if is_slow { drop(self.runtime.spawn_blocking(mirror)) } else { mirror() }
    }

    /// Returns once this node acts on the change.
    pub(crate) async fn hear(self: &Arc<Self>, mark: Mark) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        remote.depot.ledger.catch_up(&mark).await;
        self.blocking(move |daemon| match &*mark.kind {
            ownership::KIND => daemon.settle(&mark.id),
            kind => daemon.mirror(kind, &mark.id, mark.removed),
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
