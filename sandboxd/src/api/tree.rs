//! The route for a sandbox's snapshots, checkpoints and forks.

use axum::extract::{Path, State};

use super::ApiState;
use super::extract::{Caller, Json};
use super::sandboxes::exact_state;
use crate::daemon::{self, Result};
use crate::schema::timestamp;
use crate::schema::tree::{NodeKind, Tree, TreeNode};

pub(super) async fn get(State(api): ApiState, caller: Caller, Path(id): Path<String>) -> Result<Json<Tree>> {
    let tenant = caller.tenant.clone();
    let sandbox = id.clone();
    let tree = api.daemon.blocking(&caller.tenant, move |daemon| daemon.tree(&tenant, &id)).await?;
    let nodes = tree.nodes.into_iter().map(describe).collect();
    Ok(Json(Tree { sandbox, nodes, truncated: tree.is_truncated }))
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
