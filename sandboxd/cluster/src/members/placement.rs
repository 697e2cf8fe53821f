//! Chooses the nodes to offer a new sandbox to.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Members, Node};

/// A create fails once this many nodes have refused it.
const MAX_CANDIDATES: usize = 4;

/// What a sandbox needs of a node.
#[derive(Clone, Debug, Default)]
pub struct PlacementRequest {
    /// The sandbox's memory.
    pub memory_mib: u64,
    /// The CPU type of the host that the sandbox comes from. Another type is chosen only if no node has this type.
    pub cpu: Option<String>,
    /// Requests with the same key get the same node, whichever node places them.
    pub key: Option<String>,
    /// Whether to exclude this node.
    pub elsewhere: bool,
}

impl Node {
    /// The memory that is used or reserved, in millionths of the node's capacity.
    fn load(&self) -> u64 {
        let used = self.announcement().used_mib.saturating_add(self.reserved_mib.load(Ordering::Relaxed));
        used.saturating_mul(1_000_000) / self.announcement().capacity_mib.max(1)
    }

    /// Adds `memory_mib` to the node's load until its next announcement.
    pub fn reserve(&self, memory_mib: u64) {
        self.reserved_mib.fetch_add(memory_mib, Ordering::Relaxed);
    }
}

impl Members {
    /// A few nodes that have room, the best first.
    ///
    /// Each is the less loaded of two nodes that are drawn at random. Always taking the least loaded node would send
    /// every node's creates to it until its next announcement.
    pub fn rank(&self, request: &PlacementRequest) -> Vec<Arc<Node>> {
        let mut nodes = if request.elsewhere { self.others() } else { self.all() };
        nodes.retain(|node| !node.announcement().draining);
        let has_same_cpu = |node: &Arc<Node>| request.cpu.as_ref() == Some(&node.announcement().cpu);
        if nodes.iter().any(has_same_cpu) {
            nodes.retain(has_same_cpu);
        }

        if let Some(key) = &request.key {
            // Rendezvous hashing. Full nodes count too, as one may hold what an earlier request with this key created.
            nodes
                .sort_by_cached_key(|node| *blake3::hash(format!("{key}/{}", node.id).as_bytes()).as_bytes());
            nodes.truncate(MAX_CANDIDATES);
            return nodes;
        }

        nodes.retain(|node| node.announcement().room_mib >= request.memory_mib);
        let mut ranked = Vec::new();
        while ranked.len() < MAX_CANDIDATES && !nodes.is_empty() {
            let index = less_loaded_of_two(&nodes);
            ranked.push(nodes.swap_remove(index));
        }
        ranked
    }
}

/// Draws two different nodes, and returns the index of the less loaded. `nodes` must not be empty.
fn less_loaded_of_two(nodes: &[Arc<Node>]) -> usize {
    if nodes.len() == 1 {
        return 0;
    }
    let first = random_below(nodes.len());
    let second = (first + 1 + random_below(nodes.len() - 1)) % nodes.len();
    if nodes[second].load() < nodes[first].load() { second } else { first }
}

fn random_below(limit: usize) -> usize {
    usize::from_le_bytes(crate::random()) % limit
}

#[cfg(test)]
mod tests {
    use crate::{Announcement, Members, PlacementRequest};

    fn ranked_ids(members: &Members, request: &PlacementRequest) -> Vec<String> {
        members.rank(request).iter().map(|node| node.id.clone()).collect()
    }

    #[test]
    fn nodes_that_are_full_draining_or_of_another_cpu_are_skipped_and_the_less_loaded_comes_first() {
        let members = Members::new("idle");
        let free = Announcement { room_mib: 900, capacity_mib: 1000, ..Announcement::default() };
        members.announce("idle", free.clone());
        members.announce("busy", Announcement { used_mib: 100, cpu: "other".into(), ..free.clone() });
        members.announce("full", Announcement { room_mib: 511, ..free.clone() });
        members.announce("draining", Announcement { draining: true, ..free });

        let request = PlacementRequest { memory_mib: 512, ..PlacementRequest::default() };
        assert_eq!(ranked_ids(&members, &request), ["idle", "busy"]);
        let other_cpu = PlacementRequest { cpu: Some("other".into()), ..request.clone() };
        assert_eq!(ranked_ids(&members, &other_cpu), ["busy"]);
        let elsewhere = PlacementRequest { cpu: Some("unknown".into()), elsewhere: true, ..request.clone() };
        assert_eq!(ranked_ids(&members, &elsewhere), ["busy"]);

        members.get("idle").unwrap().reserve(512);
        assert_eq!(ranked_ids(&members, &request), ["busy", "idle"]);
    }

    #[test]
    fn a_key_keeps_its_node_when_another_node_goes() {
        let members = Members::new("0");
        for id in 0..20 {
            members.announce(&id.to_string(), Announcement::default());
        }
        let node_of = |key: u32| {
            let request = PlacementRequest { key: Some(key.to_string()), ..PlacementRequest::default() };
            ranked_ids(&members, &request).remove(0)
        };
        let before: Vec<_> = (0..200).map(node_of).collect();
        members.retain(|id| id != "7");
        let after: Vec<_> = (0..200).map(node_of).collect();

        assert!(before.contains(&"7".into()));
        for (before, after) in before.iter().zip(&after) {
            let has_moved = before != after;
            assert_eq!(has_moved, before == "7");
        }
    }
}
