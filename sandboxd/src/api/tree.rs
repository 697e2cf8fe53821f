//! The route for a sandbox's snapshots, checkpoints and forks.

use axum::extract::{Path, State};

use super::ApiState;
use super::extract::{Caller, Json};
use super::sandboxes::exact_state;
use crate::daemon::{self, Kind, Result};
use crate::schema::history::Ended;
use crate::schema::timestamp;
use crate::schema::tree::{NodeKind, Tree, TreeNode};

pub(super) async fn get(State(api): ApiState, caller: Caller, Path(id): Path<String>) -> Result<Json<Tree>> {
    let tenant = caller.tenant.clone();
    let sandbox = id.clone();
    let found = api.daemon.blocking(&caller.tenant, move |daemon| daemon.tree(&tenant, &id)).await;
    if found.as_ref().is_err_and(|refusal| refusal.kind == Kind::NotFound)
        && let Some(journal) = &api.daemon.journal
        && let Some(ended) = journal.end_of(&caller.tenant, &sandbox).await?
    {
        return Ok(Json(Tree { sandbox, nodes: vec![describe_ended(ended)], truncated: false }));
    }
    let tree = found?;
    let nodes = tree.nodes.into_iter().map(describe).collect();
    Ok(Json(Tree { sandbox, nodes, truncated: tree.is_truncated }))
}

/// A sandbox that only the history remembers, as it has left no snapshot and no relative names it.
fn describe_ended(ended: Ended) -> TreeNode {
    TreeNode {
        id: ended.id.clone(),
        kind: NodeKind::Sandbox,
        parent: None,
        sandbox: ended.id,
        created_at: Some(timestamp(ended.started)),
        name: ended.change.name,
        kept: false,
        status: None,
        head: None,
    }
}

fn describe(node: daemon::TreeNode) -> TreeNode {
    let kind = match node.kind {
        daemon::NodeKind::Sandbox => NodeKind::Sandbox,
        daemon::NodeKind::Fork => NodeKind::Fork,
        daemon::NodeKind::Snapshot => NodeKind::Snapshot,
        daemon::NodeKind::Checkpoint => NodeKind::Checkpoint,
        daemon::NodeKind::Suspend => NodeKind::Suspend,
    };
    TreeNode {
        id: node.id,
        kind,
        parent: node.parent,
        sandbox: node.sandbox,
        created_at: node.created.map(timestamp),
        name: node.name,
        kept: node.is_kept,
        status: node.record.as_deref().map(exact_state),
        head: node.head,
    }
}
