//! The options of `serve` for a store and a cluster.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::time::Duration;

use cluster::{Bucket, SharedKey};

use super::Failure;
use crate::daemon::{ClusterSettings, NODE_FILE, Remote};
use crate::error::Doing;

const KEY_VARIABLE: &str = "SANDBOXD_SHARED_KEY";

#[derive(clap::Args)]
#[command(next_help_heading = "Backup and clusters")]
pub(super) struct SharingFlags {
    /// Keep templates, snapshots and suspended sandboxes in s3://BUCKET[/PREFIX] too; needs SANDBOXD_SHARED_KEY
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// The store's server, if it is not Amazon's
    #[arg(long, value_name = "URL", requires = "store")]
    store_endpoint: Option<String>,
    /// Be a node of the cluster of this name, in the Kubernetes namespace that kubectl or the pod has
    #[arg(long, value_name = "NAME", requires_all = ["store", "node_listen"])]
    cluster: Option<String>,
    /// Where other nodes reach this one; they must be able to connect to this very address
    #[arg(long, value_name = "ADDR", requires = "cluster")]
    node_listen: Option<SocketAddr>,
    /// What people call this node [default: the host's name]
    #[arg(long, value_name = "NAME", requires = "cluster")]
    node_name: Option<String>,
    /// How long this node may be silent before its sandboxes go to others
    #[arg(long, default_value_t = 20, value_name = "S", value_parser = clap::value_parser!(u64).range(4..=3600))]
    lease: u64,
}

impl SharingFlags {
    pub(super) fn has_store(&self) -> bool {
        self.store.is_some()
    }

    /// Also returns the listener for other nodes.
    pub(super) fn connect(&self, dir: &Path) -> Result<(Option<Remote>, Option<TcpListener>), Failure> {
        let Some(url) = &self.store else {
            let marker = dir.join(NODE_FILE);
            let advice = format!(
                "this data folder has a store; give --store, or remove {} to go on without it, and without what has \
                 not been fetched from it",
                marker.display()
            );
            return if marker.exists() { Err(advice.into()) } else { Ok((None, None)) };
        };
        let key = SharedKey::new(&std::env::var(KEY_VARIABLE).unwrap_or_default());
        let key = key.map_err(|error| {
            format!("--store needs {KEY_VARIABLE}, as from `openssl rand -hex 32`: {error}")
        })?;
        if self.node_listen.is_some_and(|address| address.ip().is_unspecified()) {
            return Err("--node-listen must be an address that other nodes can connect to".into());
        }
        let bind = |address| TcpListener::bind(address).doing(&format!("listen on {address}"));
        let listener = self.node_listen.map(bind).transpose()?;
        let host = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let node_name = self.node_name.clone().unwrap_or_else(host).trim().to_owned();
        let address = listener.as_ref().map(TcpListener::local_addr).transpose()?;
        let lease = Duration::from_secs(self.lease);
        let settings = self.cluster.clone().zip(address).map(|(cluster, address)| ClusterSettings {
            cluster,
            store: url.clone(),
            node_name,
            address,
            lease,
        });
        let bucket = Bucket::connect(url, self.store_endpoint.as_deref())?;
        Ok((Some(Remote::connect(dir, bucket, key, settings)?), listener))
    }
}
