//! The nodes that are alive, as each last announced itself.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::lock;

/// What a node makes begins with its id, so finding that needs no lookup.
pub const NODE_ID_LENGTH: usize = 5;

/// What a node says of itself. A field that is added needs a default.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Announcement {
    /// For people.
    pub name: String,
    /// Where other nodes reach it: an IP address and a port.
    pub address: String,
    /// Equal for hosts that can run one another's snapshots.
    pub cpu: String,
    /// Whether it wants no more sandboxes.
    pub draining: bool,
    /// The most memory that one more sandbox may have.
    pub room_mib: u64,
    /// What its sandboxes have been given.
    pub used_mib: u64,
    /// What `used_mib` is measured against.
    pub capacity_mib: u64,
    /// In any state.
    pub sandboxes: u64,
    /// Each tenant's sandboxes, vCPUs and MiB of memory.
    pub tenants: BTreeMap<String, [u64; 3]>,
}

/// One node, as of one announcement.
#[derive(Debug)]
pub struct Node {
    /// Stays with its data folder.
    pub id: String,
    /// Its own word.
    pub said: Announcement,
    /// What we have sent its way since.
    pub(crate) placed_mib: AtomicU64,
    pub(crate) heard: Instant,
}

/// The nodes that are alive, this one among them.
pub struct Members {
    me: String,
    nodes: Mutex<BTreeMap<String, Arc<Node>>>,
    departures: watch::Sender<()>,
}

impl Members {
    /// Knows of none yet. `me` is this node's id.
    pub fn new(me: &str) -> Arc<Self> {
        Arc::new(Self { me: me.into(), nodes: Mutex::default(), departures: watch::Sender::new(()) })
    }

    /// This node's id.
    pub fn me(&self) -> &str {
        &self.me
    }

    /// Takes in a node's latest word.
    pub fn announce(&self, id: &str, said: Announcement) {
        let node = Node { id: id.into(), said, placed_mib: AtomicU64::new(0), heard: Instant::now() };
        lock(&self.nodes).insert(id.into(), Arc::new(node));
    }

    /// Forgets the nodes that are not `alive`.
    pub fn retain(&self, alive: impl Fn(&str) -> bool) {
        if lock(&self.nodes).extract_if(.., |id, _| !alive(id)).count() > 0 {
            self.departures.send_replace(());
        }
    }

    /// By its id.
    pub fn get(&self, id: &str) -> Option<Arc<Node>> {
        lock(&self.nodes).get(id).cloned()
    }

    /// In the order of their ids.
    pub fn all(&self) -> Vec<Arc<Node>> {
        lock(&self.nodes).values().cloned().collect()
    }

    /// All but this one.
    pub fn others(&self) -> Vec<Arc<Node>> {
        self.all().into_iter().filter(|node| node.id != self.me).collect()
    }

    /// The node that made the sandbox or the token called `id`.
    pub fn maker_of(&self, id: &str) -> Option<Arc<Node>> {
        self.get(id.get(..NODE_ID_LENGTH)?)
    }

    /// Changes whenever a node has gone.
    pub fn departures(&self) -> watch::Receiver<()> {
        self.departures.subscribe()
    }
}
