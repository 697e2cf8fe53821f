//! Chooses a node for a new sandbox, and takes the request there.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use bytes::Bytes;

use crate::{Members, Mesh, Node, Undelivered};

/// A create that this many nodes have refused is refused.
const ATTEMPTS: usize = 4;

/// What a sandbox needs of a node.
#[derive(Clone, Debug, Default)]
pub struct Wish {
    /// Its memory.
    pub memory_mib: u64,
    /// The kind of host that it comes from. Any other is chosen only if there is none of this kind.
    pub cpu: Option<String>,
    /// Wishes with the same key get the same node, from whichever node asks.
    pub key: Option<String>,
    /// Whether it must be another node than this one.
    pub elsewhere: bool,
}

impl Node {
    /// In millionths of its capacity.
    fn load(&self) -> u64 {
        let used = self.said.used_mib.saturating_add(self.placed_mib.load(Ordering::Relaxed));
        used.saturating_mul(1_000_000) / self.said.capacity_mib.max(1)
    }

    /// Counts this much more against it until its next announcement.
    pub fn expect(&self, memory_mib: u64) {
        self.placed_mib.fetch_add(memory_mib, Ordering::Relaxed);
    }
}

impl Members {
    /// A few nodes that have room, the best first.
    ///
    /// Each is the less loaded of two that are drawn at random. Always taking the least loaded would send
    /// every node's creates to the same one, until it next announced itself.
    pub fn rank(&self, wish: &Wish) -> Vec<Arc<Node>> {
        let mut nodes = if wish.elsewhere { self.others() } else { self.all() };
        nodes.retain(|node| !node.said.draining);
        let is_alike = |node: &Arc<Node>| wish.cpu.as_ref() == Some(&node.said.cpu);
        if nodes.iter().any(is_alike) {
            nodes.retain(is_alike);
        }
        if let Some(key) = &wish.key {
            // A node that has filled up may hold what an earlier request with this key made.
            nodes.sort_by_cached_key(|node| {
                *blake3::hash([key, "/", &node.id].concat().as_bytes()).as_bytes()
            });
            nodes.truncate(ATTEMPTS);
            return nodes;
        }
        nodes.retain(|node| node.said.room_mib >= wish.memory_mib);
        let draw = |_| {
            let count = Some(nodes.len()).filter(|&count| count > 0)?;
            let [first, step] = [(); 2].map(|()| usize::from_le_bytes(crate::random()));
            let pair = [first % count, (first % count + 1 + step % (count - 1).max(1)) % count];
            pair.into_iter().min_by_key(|&index| nodes[index].load()).map(|index| nodes.swap_remove(index))
        };
        (0..ATTEMPTS).map_while(draw).collect()
    }
}

impl Mesh {
    /// Offers a create to nodes until one does not answer 503. `here` answers for this node, also when no node
    /// seems to have room.
    pub async fn place<F: Future<Output = Response>>(
        &self,
        wish: &Wish,
        (head, body): (Parts, Bytes),
        here: impl Fn(Request) -> F,
    ) -> Result<Response, Undelivered> {
        let (request, mut last) = (|| Request::from_parts(head.clone(), Body::from(body.clone())), None);
        for node in self.members.rank(wish) {
            node.expect(wish.memory_mib);
            let is_here = node.id == self.members.me();
            match if is_here { Ok(here(request()).await) } else { self.send(&node.id, request()).await } {
                Ok(response) if response.status() != StatusCode::SERVICE_UNAVAILABLE => return Ok(response),
                // It may have been carried out.
                Err(failure) if failure.was_sent => return Err(failure),
                refusal => last = Some(refusal),
            }
            node.expect(node.said.capacity_mib);
        }
        match last {
            Some(refusal) => refusal,
            None => Ok(here(request()).await),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{Announcement, Members, Wish};

    fn ids(members: &Members, wish: Wish) -> Vec<String> {
        members.rank(&wish).iter().map(|node| node.id.clone()).collect()
    }

    #[test]
    fn full_draining_and_unlike_nodes_are_passed_over_and_the_less_loaded_comes_first() {
        let (members, free) = (
            Members::new("idle"),
            Announcement { room_mib: 900, capacity_mib: 1000, ..Announcement::default() },
        );
        members.announce("idle", free.clone());
        members.announce("busy", Announcement { used_mib: 100, cpu: "other".into(), ..free.clone() });
        members.announce("full", Announcement { room_mib: 511, ..free.clone() });
        members.announce("draining", Announcement { draining: true, ..free });
        let wish = Wish { memory_mib: 512, ..Wish::default() };
        assert_eq!(ids(&members, wish.clone()), ["idle", "busy"]);
        assert_eq!(ids(&members, Wish { cpu: Some("other".into()), ..wish.clone() }), ["busy"]);
        assert_eq!(
            ids(&members, Wish { cpu: Some("unknown".into()), elsewhere: true, ..wish.clone() }),
            ["busy"]
        );
        members.get("idle").unwrap().expect(512);
        assert_eq!(ids(&members, wish), ["busy", "idle"]);
    }

    #[test]
    fn a_key_keeps_its_node_when_another_goes() {
        let members = Members::new("0");
        (0..20).for_each(|id| members.announce(&id.to_string(), Announcement::default()));
        let homes =
            || {
                Vec::from_iter((0..200).map(|key| {
                    ids(&members, Wish { key: Some(key.to_string()), ..Wish::default() }).remove(0)
                }))
            };
        let before = homes();
        members.retain(|id| id != "7");
        assert!(before.contains(&"7".into()));
        assert!(before.iter().zip(homes()).all(|(before, after)| (*before == after) != (before == "7")));
    }
}
