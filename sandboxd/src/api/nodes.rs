//! The administrator's routes for a cluster's nodes.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::StatusCode;

use super::extract::Json;
use super::{Api, ApiState};
use crate::daemon::{Cluster, Kind, Replication, Result, not_a_cluster};
use crate::schema::host::Node;

fn describe(node: &cluster::Node) -> Node {
    let announcement = node.announcement();
    Node {
        id: node.id.clone(),
        name: announcement.name.clone(),
        address: announcement.address.clone(),
        cpu: announcement.cpu.clone(),
        draining: announcement.draining,
        sandboxes: announcement.sandboxes,
        used_mib: announcement.used_mib,
        capacity_mib: announcement.capacity_mib,
    }
}

pub(super) async fn list(State(api): ApiState) -> Result<Json<Vec<Node>>> {
    let cluster = api.cluster().ok_or_else(not_a_cluster)?;
    let nodes = cluster.members().all();
    Ok(Json(nodes.iter().map(|node| describe(node)).collect()))
}

pub(super) fn find(cluster: &Cluster, id_or_name: &str) -> Option<Arc<cluster::Node>> {
    let wanted = id_or_name.trim();
    let nodes = cluster.members().all();
    nodes.into_iter().find(|node| {
        node.id.eq_ignore_ascii_case(wanted) || node.announcement().name.eq_ignore_ascii_case(wanted)
    })
}

/// A request about another node has been forwarded to that node, so any name but this node's is unknown.
fn this_node<'a>(api: &'a Api, id_or_name: &str) -> Result<&'a Replication> {
    let replication = api.daemon.replication.as_deref().ok_or_else(not_a_cluster)?;
    let cluster = replication.cluster().ok_or_else(not_a_cluster)?;
    let is_this_node = find(cluster, id_or_name).is_some_and(|node| node.id == cluster.members().me());
    if !is_this_node {
        return Err(Kind::NotFound.because(format!("the node {id_or_name:?} was not found")));
    }
    Ok(replication)
}

pub(super) async fn drain(State(api): ApiState, Path(node): Path<String>) -> Result<StatusCode> {
    this_node(&api, &node)?.ownership.drain().await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn stop_draining(State(api): ApiState, Path(node): Path<String>) -> Result<StatusCode> {
    this_node(&api, &node)?.ownership.open().await?;
    Ok(StatusCode::NO_CONTENT)
}
