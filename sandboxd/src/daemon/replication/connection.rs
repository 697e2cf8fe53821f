//! This node's connection to the object store, and in a cluster to the ledger and the other nodes.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use cluster::{
    Bucket, Entry, EntryKey, Kubernetes, Ledger, Members, Membership, Mesh, NODE_ID_LENGTH, Revision,
    SharedKey, SharedStore,
};
use futures_util::future::join_all;
use parcel::LayerCache;
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use super::entries::parse_body;
use super::membership::Cluster;
use super::node_file::{CHARTER, Charter, NodeFile};
use crate::daemon::deployment::Deployment;
use crate::daemon::refusal::{Kind, Result};
use crate::daemon::tasks::blocking;
use crate::error::Doing;
use crate::{Error, lock, random, text};

pub(crate) struct ClusterSettings {
    pub api: Kubernetes,
    /// The cluster's name.
    pub name: String,
    pub store_url: String,
    pub node_name: String,
    /// Where other nodes reach this node.
    pub address: SocketAddr,
    pub lease: Duration,
}

pub(crate) struct Connection {
    pub(super) store: SharedStore,
    /// `None` on a single host, whose store is a backup.
    pub(super) cluster: Option<Arc<Cluster>>,
    pub(super) node_id: String,
    /// Hosts with the same value can run one another's snapshots.
    pub(super) cpu: String,
    pub(super) runtime: Handle,
    node_file: Mutex<NodeFile>,
    /// The entries that change in a cluster's ledger, until the background work takes the receiver.
    changes: Mutex<Option<mpsc::UnboundedReceiver<EntryKey>>>,
}

impl Connection {
    /// Joins the store's or the cluster's ledger. It blocks, and needs the context of a tokio runtime.
    ///
    /// Call it before the gateway's certificate authority is read, as it may replace the authority.
    pub(crate) fn open(
        data_dir: &Path,
        bucket: Bucket,
        key: SharedKey,
        settings: Option<ClusterSettings>,
    ) -> Result<Self> {
        let runtime = Handle::current();
        let mut node_file = match NodeFile::read(data_dir)? {
            Some(file) => file,
            None => NodeFile::new(data_dir, runtime.block_on(unused_node_id(settings.as_ref()))?),
        };
        let cpu = text::hash(vmm::worker::cpu_identity().map_err(Error::from)?);
        let cluster_identity = settings.as_ref().map(ClusterSettings::identity);

        let (sender, changes) = mpsc::unbounded_channel();
        let mut cluster = None;
        let ledger = match settings {
            None => Ledger::in_bucket(bucket.clone(), key),
            Some(ClusterSettings { api, node_name, address, lease, .. }) => {
                let mesh = Arc::new(Mesh::new(&key, Members::new(&node_file.id))?);
                let membership =
                    runtime.block_on(Membership::watch(api.clone(), Arc::clone(&mesh), lease))?;
                let ledger =
                    runtime.block_on(Ledger::watch(api.clone(), key, move |key| _ = sender.send(key)))?;
                cluster =
                    Some(Arc::new(Cluster { mesh, node_name, address, cpu: cpu.clone(), api, membership }));
                ledger
            }
        };
        match node_file.join(&ledger, cluster_identity) {
            // A single host needs nothing from its backup.
            Err(error) if error.kind == Kind::Outage && cluster.is_none() && node_file.loaded => {
                tracing::warn!(%error, "starting without the store");
            }
            joined => joined?,
        }
        let layers = LayerCache::open(data_dir.join("layers")).on("use the folder of layers in", data_dir)?;
        Ok(Self {
            store: SharedStore::new(ledger, bucket, layers),
            cluster,
            node_id: node_file.id.clone(),
            cpu,
            runtime,
            node_file: Mutex::new(node_file),
            changes: Mutex::new(Some(changes)),
        })
    }

    pub(in crate::daemon) fn deployment(&self) -> Deployment {
        match self.cluster {
            Some(_) => Deployment::Cluster { node_id: self.node_id.clone() },
            None => Deployment::Backup,
        }
    }

    /// The ledger's own calls block. Asynchronous code uses `read`, `write` and `run`.
    pub(super) fn ledger(&self) -> &Ledger {
        &self.store.ledger
    }

    pub(super) fn node_file(&self) -> MutexGuard<'_, NodeFile> {
        lock(&self.node_file)
    }

    pub(super) fn take_changes(&self) -> Option<mpsc::UnboundedReceiver<EntryKey>> {
        lock(&self.changes).take()
    }

    /// The id of the ledger that has all of this folder's records.
    pub(super) fn ledger_id(&self) -> Option<String> {
        self.node_file().ledger.clone()
    }

    /// Whether the ledger is still the one that we joined. A ledger that has been emptied says nothing of who owns what.
    pub(super) fn is_ledger_intact(&self) -> bool {
        let Some(entry) = self.ledger().cached(CHARTER, "") else { return false };
        parse_body::<Charter>(&entry.body).is_ok_and(|charter| Some(charter.id) == self.ledger_id())
    }

    /// Runs a call that blocks on the ledger or on the object store.
    pub(super) async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        call: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let connection = Arc::clone(self);
        blocking(move || call(&connection)).await
    }

    pub(super) async fn read(self: &Arc<Self>, kind: &'static str, id: &str) -> Result<Entry> {
        let id = id.to_owned();
        self.run(move |connection| Ok(connection.ledger().get(kind, &id)?)).await
    }

    /// Returns the entry with its new version. Fails with `LostRace` if the entry has changed since it was read.
    pub(super) async fn write(self: &Arc<Self>, mut entry: Entry) -> Result<Entry> {
        self.run(move |connection| {
            connection.ledger().put(&mut entry)?;
            Ok(entry)
        })
        .await
    }

    /// Blocks until our view shows `revision`, and `nodes` act on it. A node that is out of reach learns by its watch.
    pub(super) fn propagate(&self, revision: &Revision, nodes: &[String]) {
        let notify = async |node: &String| {
            if let Some(cluster) = &self.cluster {
                cluster.notify(node, revision).await;
            }
        };
        self.runtime.block_on(async {
            tokio::join!(self.ledger().catch_up(revision), join_all(nodes.iter().map(notify)));
        });
    }
}

impl ClusterSettings {
    /// The same for every way to type the cluster's name and its store.
    fn identity(&self) -> String {
        format!("{} in {}", self.name.trim(), self.store_url.trim().trim_end_matches('/')).to_lowercase()
    }
}

async fn unused_node_id(settings: Option<&ClusterSettings>) -> Result<String> {
    loop {
        let id = random::id()[..NODE_ID_LENGTH].to_owned();
        match settings {
            Some(settings) if Membership::has_lease(&settings.api, &id).await? => {}
            _ => return Ok(id),
        }
    }
}
