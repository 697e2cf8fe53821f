//! The nodes that are alive, each with its latest announcement.

mod placement;

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

pub use self::placement::PlacementRequest;
use crate::lock;

/// The length of a node's id. The ids that a node generates begin with its own, so finding the node needs no lookup.
pub const NODE_ID_LENGTH: usize = 5;

/// What a node tells the others about itself. A new field needs a default, as nodes may run different releases.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Announcement {
    /// The node's name, for display.
    pub name: String,
    /// The IP address and port at which other nodes reach the node.
    pub address: String,
    /// The CPU type. Hosts of the same type can run one another's snapshots.
    pub cpu: String,
    /// Whether the node refuses new sandboxes.
    pub draining: bool,
    /// The most memory that one more sandbox may have.
    pub room_mib: u64,
    /// The memory that the node's sandboxes have been given.
    pub used_mib: u64,
    /// The memory that `used_mib` is measured against.
    pub capacity_mib: u64,
    /// The number of sandboxes, in any state.
    pub sandboxes: u64,
    /// What each tenant uses on the node. Each array converts to and from a [`TenantUsage`].
    pub tenants: BTreeMap<String, [u64; 3]>,
}

impl Announcement {
    /// What `tenant` uses on the node. Zero if the announcement does not list the tenant.
    pub fn usage_of(&self, tenant: &str) -> TenantUsage {
        self.tenants.get(tenant).copied().unwrap_or_default().into()
    }
}

/// What one tenant uses on one node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TenantUsage {
    /// The number of sandboxes.
    pub sandboxes: u64,
    /// The sandboxes' vCPUs.
    pub cpus: u64,
    /// The sandboxes' memory.
    pub memory_mib: u64,
}

impl From<[u64; 3]> for TenantUsage {
    fn from([sandboxes, cpus, memory_mib]: [u64; 3]) -> Self {
        Self { sandboxes, cpus, memory_mib }
    }
}

impl From<TenantUsage> for [u64; 3] {
    fn from(usage: TenantUsage) -> Self {
        [usage.sandboxes, usage.cpus, usage.memory_mib]
    }
}

/// One node, as of one announcement.
#[derive(Debug)]
pub struct Node {
    /// The node's id, which is kept in its data directory.
    pub id: String,
    /// The node's announcement, which [`announcement`](Self::announcement) also returns.
    pub said: Announcement,
    /// The memory of the sandboxes that we have sent to the node since the announcement.
    reserved_mib: AtomicU64,
    /// When we received the announcement.
    pub(crate) announced_at: Instant,
}

impl Node {
    /// What the node last said about itself.
    pub fn announcement(&self) -> &Announcement {
        &self.said
    }
}

/// The nodes that are alive, including this node.
pub struct Members {
    me: String,
    nodes: Mutex<BTreeMap<String, Arc<Node>>>,
    departures: watch::Sender<()>,
}

impl Members {
    /// An empty set of members. `me` is this node's id.
    pub fn new(me: &str) -> Arc<Self> {
        Arc::new(Self { me: me.into(), nodes: Mutex::default(), departures: watch::Sender::new(()) })
    }

    /// This node's id.
    pub fn me(&self) -> &str {
        &self.me
    }

    /// Records a node's latest announcement.
    pub fn announce(&self, id: &str, announcement: Announcement) {
        let node = Node {
            id: id.into(),
            said: announcement,
            reserved_mib: AtomicU64::new(0),
            announced_at: Instant::now(),
        };
        lock(&self.nodes).insert(id.into(), Arc::new(node));
    }

    /// Forgets each node for whose id `is_alive` returns false.
    pub fn retain(&self, is_alive: impl Fn(&str) -> bool) {
        let departed = lock(&self.nodes).extract_if(.., |id, _| !is_alive(id)).count();
        if departed > 0 {
            self.departures.send_replace(());
        }
    }

    /// The node with this id.
    pub fn get(&self, id: &str) -> Option<Arc<Node>> {
        lock(&self.nodes).get(id).cloned()
    }

    /// Every node, sorted by id.
    pub fn all(&self) -> Vec<Arc<Node>> {
        lock(&self.nodes).values().cloned().collect()
    }

    /// Every node but this node, sorted by id.
    pub fn others(&self) -> Vec<Arc<Node>> {
        self.all().into_iter().filter(|node| node.id != self.me).collect()
    }

    /// The node that created the sandbox or the token `id`.
    pub fn creator_of(&self, id: &str) -> Option<Arc<Node>> {
        self.get(id.get(..NODE_ID_LENGTH)?)
    }

    /// A receiver that is notified whenever a node has gone.
    pub fn departures(&self) -> watch::Receiver<()> {
        self.departures.subscribe()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenants_usage_is_announced_as_an_array() {
        let announcement: Announcement = serde_json::from_str(r#"{"tenants":{"a":[1,2,3]}}"#).unwrap();
        let usage = TenantUsage { sandboxes: 1, cpus: 2, memory_mib: 3 };
        assert_eq!(announcement.usage_of("a"), usage);
        assert_eq!(announcement.usage_of("b"), TenantUsage::default());
        assert_eq!(announcement.tenants["a"], <[u64; 3]>::from(usage));
    }
}
