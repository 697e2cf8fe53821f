//! The administrator's routes for a cluster's nodes.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::StatusCode;

use super::ApiState;
use super::extract::Json;
use crate::daemon::{Cluster, Daemon, Kind, Result};
use crate::schema::host::Node;

fn describe(node: &cluster::Node) -> Node {
    let announcement = &node.said;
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
    let (_, cluster) = api.daemon.in_cluster()?;
    let nodes = cluster.members().all();
    Ok(Json(nodes.iter().map(|node| describe(node)).collect()))
}

pub(super) fn find(cluster: &Cluster, id_or_name: &str) -> Option<Arc<cluster::Node>> {
    let wanted = id_or_name.trim();
    let nodes = cluster.members().all();
    nodes
        .into_iter()
        .find(|node| node.id.eq_ignore_ascii_case(wanted) || node.said.name.eq_ignore_ascii_case(wanted))
}

/// A request about another node has been forwarded to that node, so any name but this node's is unknown.
fn check_is_this_node(daemon: &Daemon, id_or_name: &str) -> Result<()> {
    let (_, cluster) = daemon.in_cluster()?;
    let is_this_node = find(cluster, id_or_name).is_some_and(|node| node.id == cluster.members().me());
    if !is_this_node {
        return Err(Kind::NotFound.because(format!("the node {id_or_name:?} was not found")));
    }
    Ok(())
}

pub(super) async fn drain(State(api): ApiState, Path(node): Path<String>) -> Result<StatusCode> {
    check_is_this_node(&api.daemon, &node)?;
    api.daemon.blocking(|daemon| daemon.drain(false)).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn stop_draining(State(api): ApiState, Path(node): Path<String>) -> Result<StatusCode> {
    check_is_this_node(&api.daemon, &node)?;
    api.daemon.blocking(|daemon| daemon.open()).await?;
    Ok(StatusCode::NO_CONTENT)
}
