//! Where a sandbox is, by this node's view of the ledger. Nothing here asks another node or blocks.

use std::sync::Arc;
use std::time::Duration;

use cluster::{Entry, Node, PlacementRequest, Revision};

use super::{Ownership, SANDBOX, epoch_of};
use crate::daemon::replication::queue::Item;

const TAKEOVER_WAIT: Duration = Duration::from_secs(10);
const TAKEOVER_POLL: Duration = Duration::from_millis(25);

pub(crate) enum Location {
    /// On this node, or nowhere.
    Here,
    /// `revision` is the change that made the sandbox that node's, if a change did.
    There { node: Arc<Node>, revision: Option<Revision> },
    /// The sandbox may be this node's to take in, and that has not happened yet.
    Undecided,
}

impl Ownership {
    pub(crate) fn locate(&self, id: &str) -> Location {
        let Some(cluster) = &self.connection.cluster else { return Location::Here };
        if self.core.sandboxes.handle(id).is_some() || self.removals.get(id).is_some() {
            return Location::Here;
        }
        let is_other = |node: &Arc<Node>| node.id != self.connection.node_id;
        let Some(entry) = self.connection.ledger().cached(SANDBOX, id) else {
            return match cluster.members().creator_of(id).filter(is_other) {
                Some(node) => Location::There { node, revision: None },
                None => Location::Here,
            };
        };
        if self.is_orphan(&entry) && !self.can_be_taken_over(&entry) {
            return Location::Here;
        }
        let owner = entry.owner.as_ref().and_then(|owner| cluster.members().get(&owner.node));
        let can_run_here = entry.cpu == self.connection.cpu && !self.core.admission.is_draining();
        let node = match owner {
            Some(owner) => Some(owner),
            None if can_run_here => None,
            None => self.successor_of_dead_owner(&entry),
        };
        match node.filter(is_other) {
            Some(node) => Location::There { node, revision: Some(Revision::of_write(&entry)) },
            None => Location::Undecided,
        }
    }

    /// Like [`locate`](Self::locate), but gives this node some time to take the sandbox in. However many callers
    /// wait, the sandbox is queued once.
    pub(crate) async fn locate_or_take_in(&self, id: &str) -> Location {
        let deadline = tokio::time::Instant::now() + TAKEOVER_WAIT;
        let mut location = self.locate(id);
        if matches!(location, Location::Undecided) {
            self.queue.add_unless_known(Item::Sandbox(id.into()));
        }
        while matches!(location, Location::Undecided) && tokio::time::Instant::now() < deadline {
            tokio::time::sleep(TAKEOVER_POLL).await;
            location = self.locate(id);
        }
        location
    }

    /// Whether the entry's owner has left the cluster.
    pub(super) fn is_orphan(&self, entry: &Entry) -> bool {
        match (&self.connection.cluster, &entry.owner) {
            (Some(cluster), Some(owner)) => cluster.members().get(&owner.node).is_none(),
            _ => false,
        }
    }

    /// An entry with no files is left alone, as its owner may come back with the only copy.
    fn can_be_taken_over(&self, entry: &Entry) -> bool {
        self.is_orphan(entry) && !entry.cpu.is_empty()
    }

    /// The one node that should take over from an owner that has gone.
    fn successor_of_dead_owner(&self, entry: &Entry) -> Option<Arc<Node>> {
        let cluster = self.connection.cluster.as_ref()?;
        if !self.can_be_taken_over(entry) {
            return None;
        }
        let placement = PlacementRequest {
            cpu: Some(entry.cpu.clone()),
            key: Some(entry.id.clone()),
            ..PlacementRequest::default()
        };
        cluster.members().rank(&placement).into_iter().next()
    }

    /// Queues the sandbox if the view disagrees with this node about who should have the sandbox.
    pub(in crate::daemon::replication) fn check_owner(self: &Arc<Self>, id: &str) {
        let entry = self.connection.ledger().cached(SANDBOX, id);
        let disagrees = match (self.core.sandboxes.get(id), entry) {
            (Some(record), Some(entry)) => {
                // The view may lag, but an epoch never goes back. So this copy must stop now, not in its turn.
                if record.epoch.is_some() && record.epoch < epoch_of(&entry) {
                    let ownership = Arc::clone(self);
                    let record = Arc::clone(&record);
                    tokio::spawn(async move { ownership.evict(&record).await });
                }
                !self.is_our_copy(&entry, &record)
            }
            (Some(_), None) => true,
            (None, Some(entry)) => {
                let successor = self.successor_of_dead_owner(&entry);
                self.names_this_node(&entry)
                    || successor.is_some_and(|node| node.id == self.connection.node_id)
            }
            (None, None) => false,
        };
        if disagrees {
            self.enqueue(id);
        }
    }

    pub(in crate::daemon::replication) fn check_all_owners(self: &Arc<Self>) {
        if self.connection.cluster.is_some() {
            for entry in self.connection.ledger().all_cached(SANDBOX) {
                self.check_owner(&entry.id);
            }
        }
    }
}
