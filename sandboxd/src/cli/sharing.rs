//! The options of `serve` for an object store and a cluster.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::time::Duration;

use cluster::{Bucket, Kubernetes, SharedKey};

use super::Failure;
use crate::daemon::{ClusterSettings, Connection, NODE_FILE};
use crate::error::Doing;

const KEY_VARIABLE: &str = "SANDBOXD_SHARED_KEY";

#[derive(clap::Args)]
#[command(next_help_heading = "Backup and clusters")]
pub(super) struct SharingFlags {
    /// Keep templates, snapshots and suspended sandboxes in s3://BUCKET[/PREFIX] too; needs SANDBOXD_SHARED_KEY
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// The object store's server, if it is not Amazon S3
    #[arg(long, value_name = "URL", requires = "store")]
    store_endpoint: Option<String>,
    /// Join the cluster of this name, in the Kubernetes namespace of the pod or of kubectl
    #[arg(long, value_name = "NAME", requires_all = ["store", "node_listen"])]
    cluster: Option<String>,
    /// The address to listen on for other nodes, which connect to exactly this address
    #[arg(long, value_name = "ADDR", requires = "cluster")]
    node_listen: Option<SocketAddr>,
    /// This node's name in lists and commands [default: the host's name]
    #[arg(long, value_name = "NAME", requires = "cluster")]
    node_name: Option<String>,
    /// Seconds that this node may be silent before other nodes take over its sandboxes
    #[arg(long, default_value_t = 20, value_name = "S", value_parser = clap::value_parser!(u64).range(4..=3600))]
    lease: u64,
}

#[derive(Default)]
pub(super) struct Sharing {
    /// `None` without `--store`.
    pub connection: Option<Connection>,
    /// Where other nodes connect; `None` without `--cluster`.
    pub node_listener: Option<TcpListener>,
}

impl SharingFlags {
    pub(super) fn has_store(&self) -> bool {
        self.store.is_some()
    }

    pub(super) fn connect(&self, dir: &Path) -> Result<Sharing, Failure> {
        let Some(url) = &self.store else {
            check_never_had_store(dir)?;
            return Ok(Sharing::default());
        };
        let key = SharedKey::new(&std::env::var(KEY_VARIABLE).unwrap_or_default()).map_err(|error| {
            format!("--store needs {KEY_VARIABLE}, as from `openssl rand -hex 32`: {error}")
        })?;
        let node_listener = self.node_listen.map(listen_for_nodes).transpose()?;
        let bucket = Bucket::connect(url, self.store_endpoint.as_deref())?;
        let settings = match (&self.cluster, &node_listener) {
            (Some(cluster), Some(listener)) => Some(ClusterSettings {
                api: tokio::runtime::Handle::current().block_on(Kubernetes::connect(cluster))?,
                name: cluster.clone(),
                store_url: url.clone(),
                node_name: self.node_name(),
                address: listener.local_addr()?,
                lease: Duration::from_secs(self.lease),
            }),
            _ => None,
        };
        let connection = Connection::open(dir, bucket, key, settings)?;
        Ok(Sharing { connection: Some(connection), node_listener })
    }

    fn node_name(&self) -> String {
        match &self.node_name {
            Some(name) => name.trim().to_owned(),
            None => rustix::system::uname().nodename().to_string_lossy().trim().to_owned(),
        }
    }
}

/// A data directory that had a store may refer to files that only the store holds.
fn check_never_had_store(dir: &Path) -> Result<(), Failure> {
    let marker = dir.join(NODE_FILE);
    if marker.exists() {
        let advice = format!(
            "this data directory has a store; give --store, or remove {} to go on without it, and without what has \
             not been fetched from it",
            marker.display()
        );
        return Err(advice.into());
    }
    Ok(())
}

fn listen_for_nodes(address: SocketAddr) -> Result<TcpListener, Failure> {
    if address.ip().is_unspecified() {
        return Err("--node-listen must be an address that other nodes can connect to".into());
    }
    Ok(TcpListener::bind(address).doing(&format!("listen on {address}"))?)
}
