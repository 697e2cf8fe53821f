//! Joins the timelines of related sandboxes, and the snapshots that were taken of them, into one tree.
//!
//! Nothing here is stored. A sandbox that has ended is in the tree for as long as another record names it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::catalog::SnapshotRecord;
use super::lifecycle::{Ancestor, Place, PointKind, SandboxRecord};

const MAX_NODES: usize = 2000;
/// The sandbox that the caller asks about, and its ancestors.
const MAX_GENERATIONS: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum NodeKind {
    Sandbox,
    Fork,
    Snapshot,
    Checkpoint,
    Suspend,
}

pub(crate) struct TreeNode {
    pub id: String,
    pub kind: NodeKind,
    /// The id of the node that this node comes after. `None` for the root.
    pub parent: Option<String>,
    /// The sandbox that this node is, or was taken of.
    pub sandbox: String,
    pub created: Option<i64>,
    pub name: Option<String>,
    /// Whether the node has files to roll back to.
    pub is_kept: bool,
    /// For a sandbox that is on this host.
    pub record: Option<Arc<SandboxRecord>>,
    /// For a sandbox that is on this host: the id of the node that its present state comes after.
    pub head: Option<String>,
}

pub(crate) struct Tree {
    /// Depth first, with the oldest sibling first.
    pub nodes: Vec<TreeNode>,
    pub is_truncated: bool,
}

/// What a tenant's records say of one sandbox.
#[derive(Default)]
struct Member {
    record: Option<Arc<SandboxRecord>>,
    parent: Option<Ancestor>,
    created: Option<i64>,
    snapshots: Vec<Arc<SnapshotRecord>>,
    children: Vec<String>,
}

/// A node whose parent depends on which other nodes the tree has.
struct Unlinked {
    node: TreeNode,
    /// `None` for a sandbox that came from a template.
    after: Option<Ancestor>,
}

/// The tree that the sandbox `id` is in, from one tenant's records. `None` if no record names that sandbox.
pub(super) fn build(
    id: &str,
    sandboxes: &[Arc<SandboxRecord>],
    snapshots: &[Arc<SnapshotRecord>],
) -> Option<Tree> {
    let members = Members::of(sandboxes, snapshots);
    members.0.get(id)?;
    // The nearest nodes come first, as the rest may be cut off.
    let line = members.line_of(id);
    let mut nodes: Vec<_> = line.iter().map(|id| members.sandbox_node(id)).collect();
    nodes.extend(line.iter().flat_map(|id| members.saved_states(id)));
    for relative in members.descendants_of(&line) {
        if nodes.len() > MAX_NODES {
            break;
        }
        nodes.push(members.sandbox_node(relative));
        nodes.extend(members.saved_states(relative));
    }
    let is_truncated = nodes.len() > MAX_NODES || members.0[*line.last()?].parent.is_some();
    nodes.truncate(MAX_NODES);
    Some(Tree { nodes: depth_first(link(nodes)), is_truncated })
}

/// Every sandbox that a record names, by its id.
#[derive(Default)]
struct Members(BTreeMap<String, Member>);

impl Members {
    fn of(sandboxes: &[Arc<SandboxRecord>], snapshots: &[Arc<SnapshotRecord>]) -> Self {
        let mut members = Self::default();
        let mut snapshots_by_id = BTreeMap::new();
        for snapshot in snapshots {
            snapshots_by_id.insert(&snapshot.id, snapshot);
            members.entry(&snapshot.sandbox).snapshots.push(Arc::clone(snapshot));
            members.add_ancestors(&snapshot.sandbox, &snapshot.ancestors);
        }
        for record in sandboxes {
            members.add_sandbox(record);
            // The first release recorded no ancestors, but it gave a snapshot's id as the template.
            if record.timeline.ancestors.is_empty()
                && let Some(snapshot) = snapshots_by_id.get(&record.template)
            {
                members.add_ancestors(&record.id, &[snapshot.as_ancestor()]);
            }
        }
        members.list_children();
        members
    }

    fn entry(&mut self, id: &str) -> &mut Member {
        self.0.entry(id.into()).or_default()
    }

    fn add_sandbox(&mut self, record: &Arc<SandboxRecord>) {
        let member = self.entry(&record.id);
        member.record = Some(Arc::clone(record));
        member.created = Some(record.started);
        self.add_ancestors(&record.id, &record.timeline.ancestors);
        for fork in record.timeline.points.iter().filter(|point| point.kind == PointKind::Fork) {
            let child = self.entry(&fork.id);
            child.created = Some(fork.created);
            child.parent =
                Some(Ancestor { sandbox: record.id.clone(), place: fork.parent.clone(), by_fork: true });
        }
    }

    fn add_ancestors(&mut self, id: &str, ancestors: &[Ancestor]) {
        let mut child = self.entry(id);
        for ancestor in ancestors {
            child.parent.get_or_insert_with(|| ancestor.clone());
            child = self.entry(&ancestor.sandbox);
        }
    }

    fn list_children(&mut self) {
        let mut children = BTreeMap::<String, Vec<String>>::new();
        for (id, member) in &self.0 {
            if let Some(parent) = &member.parent {
                children.entry(parent.sandbox.clone()).or_default().push(id.clone());
            }
        }
        for (id, own) in children {
            self.entry(&id).children = own;
        }
    }

    /// `id`, its parent, and so on.
    fn line_of<'a>(&'a self, id: &'a str) -> Vec<&'a str> {
        let parent_of = |id: &&str| Some(self.0[*id].parent.as_ref()?.sandbox.as_str());
        std::iter::successors(Some(id), parent_of).take(MAX_GENERATIONS).collect()
    }

    /// The descendants of each sandbox in turn, nearest first. The sandboxes of `line` are left out.
    fn descendants_of(&self, line: &[&str]) -> Vec<&str> {
        let mut descendants = Vec::new();
        for &ancestor in line {
            let mut parents = VecDeque::from([ancestor]);
            while let Some(parent) = parents.pop_front() {
                for child in &self.0[parent].children {
                    if !line.contains(&child.as_str()) {
                        descendants.push(child.as_str());
                        parents.push_back(child);
                    }
                }
            }
        }
        descendants
    }

    fn sandbox_node(&self, id: &str) -> Unlinked {
        let Member { record, parent, created, .. } = &self.0[id];
        let is_fork = parent.as_ref().is_some_and(|parent| parent.by_fork);
        let node = TreeNode {
            id: id.into(),
            kind: if is_fork { NodeKind::Fork } else { NodeKind::Sandbox },
            parent: None,
            sandbox: id.into(),
            created: *created,
            name: record.as_ref().and_then(|record| record.name.clone()),
            is_kept: false,
            record: record.clone(),
            head: None,
        };
        Unlinked { node, after: parent.clone() }
    }

    /// A sandbox's checkpoints and snapshots, newest first.
    fn saved_states(&self, sandbox: &str) -> Vec<Unlinked> {
        let member = &self.0[sandbox];
        let marker = |id: &str, kind, created, place: &Place| Unlinked {
            node: TreeNode {
                id: id.into(),
                kind,
                parent: None,
                sandbox: sandbox.into(),
                created: Some(created),
                name: None,
                is_kept: false,
                record: None,
                head: None,
            },
            after: Some(Ancestor { sandbox: sandbox.into(), place: place.clone(), by_fork: false }),
        };
        let mut by_id = BTreeMap::new();
        for point in member.record.iter().flat_map(|record| &record.timeline.points) {
            let kind = match point.kind {
                PointKind::Checkpoint => NodeKind::Checkpoint,
                PointKind::Suspend => NodeKind::Suspend,
                PointKind::Snapshot => NodeKind::Snapshot,
                PointKind::Fork => continue,
            };
            let mut state = marker(&point.id, kind, point.created, &point.parent);
            state.node.is_kept = point.folder.is_some();
            by_id.insert(&point.id, state);
        }
        for snapshot in &member.snapshots {
            let unmarked = || marker(&snapshot.id, NodeKind::Snapshot, snapshot.created, &snapshot.parent);
            let state = by_id.entry(&snapshot.id).or_insert_with(unmarked);
            state.node.is_kept = true;
            state.node.name = snapshot.name.clone();
        }
        let mut states: Vec<_> = by_id.into_values().collect();
        states.sort_by_key(|state| std::cmp::Reverse(state.node.created));
        states
    }
}

/// Gives each node the nearest parent that is among the nodes.
fn link(nodes: Vec<Unlinked>) -> Vec<TreeNode> {
    let ids: BTreeSet<_> = nodes.iter().map(|unlinked| unlinked.node.id.clone()).collect();
    let nearest = |sandbox: &String, place: &Place| {
        let mut candidates = place.checkpoint.iter().chain(&place.snapshot).chain([sandbox]);
        candidates.find(|id| ids.contains(*id)).cloned()
    };
    let mut linked = Vec::new();
    for Unlinked { mut node, after } in nodes {
        node.parent = after.and_then(|after| nearest(&after.sandbox, &after.place));
        node.head = node.record.as_ref().and_then(|record| nearest(&record.id, &record.timeline.head));
        linked.push(node);
    }
    linked
}

fn depth_first(mut nodes: Vec<TreeNode>) -> Vec<TreeNode> {
    // Newest first, as the stack turns the order round.
    nodes.sort_by_key(|node| std::cmp::Reverse(node.created));
    let mut children = BTreeMap::<Option<String>, Vec<TreeNode>>::new();
    for node in nodes {
        children.entry(node.parent.clone()).or_default().push(node);
    }
    let mut ordered = Vec::new();
    let mut stack = children.remove(&None).unwrap_or_default();
    while let Some(node) = stack.pop() {
        stack.extend(children.remove(&Some(node.id.clone())).unwrap_or_default());
        ordered.push(node);
    }
    ordered
}
