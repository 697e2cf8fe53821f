//! The administrator's routes for a cluster's nodes.

use std::sync::Arc;

use axum::extract::{Path, State as App};
use axum::http::StatusCode;
use cluster::Node;
use schemars::JsonSchema;
use serde::Serialize;

use super::exchange::{Caller, Json};
use super::lifecycle::act;
use crate::daemon::{Cluster, Daemon, Kind, Result};

/// As the node last announced itself.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Node")]
pub(super) struct Info {
    #[serde(rename = "nodeID")]
    id: String,
    name: String,
    address: String,
    /// Sandboxes move only between nodes for which this is equal.
    cpu: String,
    draining: bool,
    sandboxes: u64,
    /// What its sandboxes have been given.
    #[serde(rename = "usedMB")]
    used_mib: u64,
    #[serde(rename = "capacityMB")]
    capacity_mib: u64,
}

pub(super) async fn list(App(api): super::App) -> Result<Json<Vec<Info>>> {
    let describe = |node: Arc<Node>| {
        let cluster::Announcement { name, address, cpu, draining, sandboxes, used_mib, capacity_mib, .. } =
            node.said.clone();
        Info { id: node.id.clone(), name, address, cpu, draining, sandboxes, used_mib, capacity_mib }
    };
    Ok(Json(api.daemon.in_cluster()?.1.members().all().into_iter().map(describe).collect()))
}

/// By its id or its name.
pub(super) fn called(cluster: &Cluster, typed: &str) -> Option<Arc<Node>> {
    let is_it =
        |node: &Arc<Node>| [&node.id, &node.said.name].iter().any(|it| it.eq_ignore_ascii_case(typed.trim()));
    cluster.members().all().into_iter().find(is_it)
}

/// A request for another node has gone there instead.
fn here<'a>(daemon: &'a Daemon, typed: &str) -> Result<&'a Daemon> {
    let (_, cluster) = daemon.in_cluster()?;
    let is_us = called(cluster, typed).is_some_and(|node| node.id == cluster.members().me());
    Kind::NotFound.unless(is_us, || format!("the node {typed:?} was not found")).map(|()| daemon)
}

pub(super) async fn drain(app: super::App, caller: Caller, node: Path<String>) -> Result<StatusCode> {
    act(app, caller, node, |daemon, _, node| here(daemon, node)?.drain(false)).await
}

pub(super) async fn open(app: super::App, caller: Caller, node: Path<String>) -> Result<StatusCode> {
    act(app, caller, node, |daemon, _, node| here(daemon, node)?.open()).await
}
