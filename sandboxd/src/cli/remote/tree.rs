//! `tree` and `checkpoint`.

use std::collections::BTreeMap;

use serde::Serialize;

use super::client::{Client, WithJson, sandbox_path};
use crate::cli::output::{Printer, printable};
use crate::cli::{Failure, Progress, say};
use crate::schema::tree::{CHECKPOINT_HEADER, NodeKind, Tree, TreeNode};

#[derive(Serialize)]
struct NewCheckpoint {
    /// `None` for a suspended sandbox whose checkpoint an earlier release stored.
    #[serde(rename = "checkpointID")]
    id: Option<String>,
}

pub(super) fn checkpoint(client: &Client, out: &Printer, id: &str, keep: Option<u32>) -> Result<(), Failure> {
    let query = keep.map(|count| format!("?keep={count}")).unwrap_or_default();
    let progress = Progress::spinning("storing");
    let id = client.post_for_header(&format!("{}/checkpoint{query}", sandbox_path(id)), CHECKPOINT_HEADER)?;
    drop(progress);
    let for_people = printable(id.as_deref().unwrap_or_default());
    Ok(out.either(&NewCheckpoint { id }, for_people)?)
}

pub(super) fn show(client: &Client, out: &Printer, id: &str) -> Result<(), Failure> {
    let tree: WithJson<Tree> = client.get(&format!("{}/tree", sandbox_path(id)))?;
    out.either(&tree, draw(&tree.nodes))?;
    if tree.truncated {
        say("the tree is too large, so distant relatives are left out");
    }
    Ok(())
}

/// One line of the drawing.
#[derive(Clone, Copy)]
enum Row<'a> {
    Node(&'a TreeNode),
    /// The present state of this sandbox.
    Now(&'a TreeNode),
}

impl Row<'_> {
    /// Whether the row is a later state of the sandbox of `parent`.
    fn continues(self, parent: &TreeNode) -> bool {
        let (Self::Node(node) | Self::Now(node)) = self;
        node.sandbox == parent.sandbox
    }
}

/// A row that waits to be drawn.
struct Pending<'a> {
    row: Row<'a>,
    /// What comes before the row itself.
    lead: String,
    /// What comes before the rows below it.
    indent: String,
}

/// A sandbox's newest line runs straight down, and all else branches off to the right.
fn draw(nodes: &[TreeNode]) -> String {
    let mut children = BTreeMap::<Option<&String>, Vec<Row<'_>>>::new();
    for node in nodes {
        children.entry(node.parent.as_ref()).or_default().push(Row::Node(node));
    }
    for node in nodes.iter().filter(|node| node.head.is_some()) {
        children.entry(node.head.as_ref()).or_default().push(Row::Now(node));
    }

    let roots = children.remove(&None).unwrap_or_default().into_iter();
    let mut stack: Vec<_> =
        roots.map(|row| Pending { row, lead: String::new(), indent: String::new() }).collect();
    let mut lines = Vec::new();
    while let Some(Pending { row, lead, indent }) = stack.pop() {
        lines.push(format!("{lead}{}", printable(&describe(row))));
        let Row::Node(node) = row else { continue };
        let mut branches = children.remove(&Some(&node.id)).unwrap_or_default();
        let mut has_more_below = false;
        if let Some(index) = branches.iter().rposition(|child| child.continues(node)) {
            stack.push(Pending { row: branches.remove(index), lead: indent.clone(), indent: indent.clone() });
            has_more_below = true;
        }
        for row in branches.into_iter().rev() {
            let lead = format!("{indent}{}", if has_more_below { "├─" } else { "└─" });
            let indent = format!("{indent}{}", if has_more_below { "│ " } else { "  " });
            stack.push(Pending { row, lead, indent });
            has_more_below = true;
        }
    }
    lines.join("\n")
}

fn describe(row: Row<'_>) -> String {
    let node = match row {
        Row::Node(node) => node,
        Row::Now(sandbox) => {
            let status = sandbox.status.as_ref().map(ToString::to_string).unwrap_or_default();
            return format!("> now {}  {status}", sandbox.id);
        }
    };
    let kind = match node.kind {
        NodeKind::Sandbox => "sandbox",
        NodeKind::Fork => "fork",
        NodeKind::Snapshot => "snapshot",
        NodeKind::Checkpoint => "checkpoint",
        NodeKind::Suspend => "suspend",
        NodeKind::Other => "node",
    };
    let mark = if node.kept || node.status.is_some() { '●' } else { '○' };
    let mut words = vec![format!("{mark} {kind} {}", node.id)];
    words.extend(node.name.clone());
    words.extend(node.created_at.clone());
    if node.kept {
        words.push("kept".into());
    }
    words.join("  ")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn a_sandboxs_newest_line_runs_straight_down_and_the_rest_branches_off() {
        let nodes = json!([
            {"id": "a", "kind": "sandbox", "sandboxID": "a", "kept": false, "status": "running", "head": "a@2"},
            {"id": "s", "kind": "snapshot", "parent": "a", "sandboxID": "a", "kept": true, "name": "x\u{1b}[2J"},
            {"id": "a@1", "kind": "checkpoint", "parent": "s", "sandboxID": "a", "kept": false},
            {"id": "b", "kind": "fork", "parent": "a@1", "sandboxID": "b", "kept": false, "status": "paused", "head": "b"},
            {"id": "a@2", "kind": "checkpoint", "parent": "s", "sandboxID": "a", "kept": true},
        ]);
        let drawn = super::draw(&serde_json::from_value::<Vec<_>>(nodes).unwrap());
        let lines: Vec<_> = drawn.lines().collect();
        assert_eq!(lines[0], "● sandbox a");
        assert!(lines[1].starts_with("● snapshot s  x") && !lines[1].contains('\u{1b}'), "{drawn}");
        let rest = [
            "├─○ checkpoint a@1",
            "│ └─● fork b",
            "│   > now b  paused",
            "● checkpoint a@2  kept",
            "> now a  running",
        ];
        assert_eq!(lines[2..], rest);
    }
}
