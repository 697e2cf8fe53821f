//! A data folder's place in a store or a cluster: how it first joins, and how it starts again.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use cluster::{Bucket, Depot, Kubernetes, Ledger, Members, Membership, Mesh, NODE_ID_LENGTH, SharedKey};
use parcel::Shelf;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::runtime::Handle;

use super::{Cluster, Remote, until_unopposed};
use crate::daemon::refusal::{Kind, Result};
use crate::daemon::store::{DATABASE_FILE, Survive};
use crate::daemon::{AUTHORITY_DIR, Daemon};
use crate::error::Doing;
use crate::files::write_private;
use crate::{Error, lock, random};

pub(crate) const NODE_FILE: &str = "node.json";
const VERSION: u32 = 1;
const CHARTER: &str = "charter";

pub(crate) struct ClusterSettings {
    pub cluster: String,
    /// The URL of its store.
    pub store: String,
    pub node_name: String,
    pub address: SocketAddr,
    pub lease: Duration,
}

#[derive(Serialize, Deserialize)]
struct NodeFile {
    version: u32,
    id: String,
    /// The charter of the ledger that has all of this folder's records.
    ledger: Option<String>,
    /// Whether this folder has all of that ledger's.
    loaded: bool,
    /// A charter that it has begun to write, and whose ledger may lack its records.
    founding: Option<String>,
    /// The name and the store of the cluster that it was last a node of.
    cluster: Option<String>,
}

impl NodeFile {
    /// Whether its records, administrators' keys among them, may go into a ledger that lacks them. When a
    /// cluster's entries have been lost, its first node founds it again and the others follow.
    fn may_fill(&self, charter: &str, cluster: Option<&str>) -> bool {
        self.founding.as_deref() == Some(charter) || cluster.is_some() && self.cluster.as_deref() == cluster
    }
}

/// A ledger's first entry.
#[derive(Serialize, Deserialize)]
struct Charter {
    id: String,
    /// The gateway's, as guests that move must go on trusting it.
    authority: String,
}

pub(super) struct Joining {
    path: PathBuf,
    file: NodeFile,
    /// The ledger that lacks this folder's records.
    unfilled: Option<String>,
    pub changes: Option<mpsc::Receiver<(String, String)>>,
}

impl Joining {
    fn read(dir: &Path, api: Option<&Kubernetes>) -> Result<Self> {
        let path = dir.join(NODE_FILE);
        let file = if path.exists() {
            let file = serde_json::from_slice::<NodeFile>(&std::fs::read(&path).on("read", &path)?).ok();
            let unknown =
                || Kind::Internal.because(format!("{} is damaged, or from a later release", path.display()));
            file.filter(|file| file.version <= VERSION).ok_or_else(unknown)?
        } else {
            let is_taken =
                |id: &str| api.map(|api| Handle::current().block_on(Membership::has_lease(api, id)));
            let id = loop {
                let id = random::id()[..NODE_ID_LENGTH].to_owned();
                if is_taken(&id).transpose()? != Some(true) {
                    break id;
                }
            };
            NodeFile { version: VERSION, id, ledger: None, loaded: false, founding: None, cluster: None }
        };
        Ok(Self { path, file, unfilled: None, changes: None })
    }

    fn write(&self) -> Result<()> {
        Ok(write_private(&self.path, format!("{}\n", json!(self.file)).as_bytes())?)
    }

    /// Founds the ledger, or takes on its authority.
    fn sign(&mut self, ledger: &Ledger, dir: &Path, cluster: Option<String>) -> Result<()> {
        let path = dir.join(AUTHORITY_DIR).join(egressd::Authority::FILE);
        egressd::Authority::open(dir.join(AUTHORITY_DIR))?;
        let ours = Charter { id: random::id(), authority: std::fs::read_to_string(&path).on("read", &path)? };
        let charter = until_unopposed(|| {
            let mut entry = ledger.get(CHARTER, "")?;
            if !entry.exists() {
                (entry.body, self.file.founding) = (json!(ours), Some(ours.id.clone()));
                self.write().and_then(|()| Ok(ledger.put(&mut entry)?))?;
            }
            super::shared::parse::<Charter>(&entry.body)
        })?;
        if self.file.ledger.as_ref() != Some(&charter.id) {
            let has_records = dir.join(DATABASE_FILE).exists();
            let may_fill = self.file.may_fill(&charter.id, cluster.as_deref());
            Kind::Invalid.unless(!has_records || may_fill, || {
                format!(
                    "{} has records of its own, and so has the store or the cluster; start one of them empty",
                    dir.display()
                )
            })?;
            self.file.loaded = has_records;
            *(if has_records { &mut self.unfilled } else { &mut self.file.ledger }) = Some(charter.id);
        }
        self.file.cluster = cluster;
        self.file.founding.take_if(|_| self.unfilled.is_none());
        if charter.authority != ours.authority {
            write_private(&path, charter.authority.as_bytes())?;
        }
        self.write()
    }
}

impl Remote {
    /// Call it before the gateway's authority is read, which it may replace.
    pub(crate) fn connect(
        dir: &Path,
        bucket: Bucket,
        key: SharedKey,
        settings: Option<ClusterSettings>,
    ) -> Result<Self> {
        let runtime = Handle::current();
        let api =
            settings.as_ref().map(|it| runtime.block_on(Kubernetes::connect(&it.cluster))).transpose()?;
        let mut joining = Joining::read(dir, api.as_ref())?;
        let home = settings.as_ref().map(|it| {
            format!("{} in {}", it.cluster.trim(), it.store.trim().trim_end_matches('/')).to_lowercase()
        });
        let (ledger, cluster) = match api.zip(settings) {
            None => (Ledger::in_bucket(bucket.clone(), key), None),
            Some((api, ClusterSettings { node_name: name, address, lease, .. })) => {
                let mesh = Arc::new(Mesh::new(&key, Members::new(&joining.file.id))?);
                let membership =
                    runtime.block_on(Membership::watch(api.clone(), Arc::clone(&mesh), lease))?;
                let (ledger, changes) = runtime.block_on(Ledger::in_kubernetes(api.clone(), key))?;
                joining.changes = Some(changes);
                let (address, draining) = (address.to_string(), false.into());
                (ledger, Some(Cluster { mesh, name, draining, address, api, membership }))
            }
        };
        match joining.sign(&ledger, dir, home) {
            // One host needs nothing from its backup.
            Err(error) if error.kind == Kind::Outage && cluster.is_none() && joining.file.loaded => {
                tracing::warn!(%error, "starting without the store");
            }
            signed => signed?,
        }
        let shelf = Shelf::open(dir.join("layers")).on("use the folder of layers in", dir)?;
        Ok(Self {
            depot: Depot::new(ledger, bucket, shelf),
            cluster,
            node: joining.file.id.clone(),
            cpu: crate::text::hash(vmm::worker::cpu_identity().map_err(Error::from)?),
            joining: Mutex::new(joining),
            errands: super::Errands::default(),
            mirroring: Mutex::default(),
        })
    }

    pub(super) fn ledger_id(&self) -> Option<String> {
        lock(&self.joining).file.ledger.clone()
    }

    /// A ledger that has been emptied says nothing of who owns what.
    pub(super) fn is_intact(&self) -> bool {
        let charter = self.depot.ledger.seen(CHARTER, "");
        charter.is_some_and(|charter| charter.body["id"].as_str() == self.ledger_id().as_deref())
    }
}

impl Daemon {
    /// Gives a new ledger this folder's records, and takes in those of the ledger.
    pub(in crate::daemon) fn join(&self) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        let unfilled = lock(&remote.joining).unfilled.take();
        if unfilled.is_some() {
            tracing::info!("copying this host's keys, secrets, snapshots and templates to the store");
            self.share_all()?;
            for record in self.sandboxes.filter(|record| record.epoch.is_some()) {
                self.sandboxes.update(&record.id, Survive::HostCrash, |record| record.epoch = None)?;
            }
            let mut joining = lock(&remote.joining);
            (joining.file.ledger, joining.file.founding) = (unfilled, None);
            joining.write()?;
        }
        // Once one host has loaded its backup, its own records are the truth.
        let is_loaded = lock(&remote.joining).file.loaded;
        if remote.cluster.is_some() || !is_loaded {
            remote.depot.ledger.load()?;
            self.mirror_all()?;
            if remote.cluster.is_none() {
                remote
                    .depot
                    .ledger
                    .all_seen(super::ownership::KIND)
                    .iter()
                    .try_for_each(|it| self.take_over(&it.id))?;
            }
            let mut joining = lock(&remote.joining);
            joining.file.loaded = true;
            joining.write()?;
        }
        self.align_tags()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_go_only_into_a_ledger_that_the_folder_founded_or_that_of_its_own_cluster() {
        let stored = r#"{"version":1,"id":"a","ledger":"old","loaded":true,"founding":null,"cluster":"staging in s3://b"}"#;
        let mut file: NodeFile = serde_json::from_str(stored).unwrap();
        assert!(file.may_fill("new", Some("staging in s3://b")));
        assert!(!file.may_fill("new", Some("production in s3://b")) && !file.may_fill("new", None));
        file.cluster = None;
        assert!(!file.may_fill("new", Some("staging in s3://b")) && !file.may_fill("new", None));
        file.founding = Some("new".into());
        assert!(file.may_fill("new", None));
    }
}
