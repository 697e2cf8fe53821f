//! The routes for the daemon's health, its Prometheus metrics, and garbage collection.

use axum::extract::State;
use axum::response::IntoResponse;

use super::ApiState;
use super::extract::Json;
use crate::daemon::{Result, blocking, scrape};
use crate::schema::host::{Collected, Health};

pub(super) async fn health() -> Json<Health> {
    Json(Health { status: "ok".into(), version: env!("CARGO_PKG_VERSION").into() })
}

pub(super) async fn collect_garbage(State(api): ApiState) -> Result<Json<Collected>> {
    let local = api.daemon.collect_garbage().await?;
    let stray_layers = match &api.daemon.replication {
        Some(replication) => replication.collect_garbage().await?,
        None => 0,
    };
    Ok(Json(Collected { lost_sandboxes: local.lost_sandboxes, stray_folders: local.folders, stray_layers }))
}

pub(super) async fn metrics(State(api): ApiState) -> Result<impl IntoResponse> {
    // Not on the tenant's own threads, where slow creates would hold a scrape up.
    let text = blocking(move || scrape(&api.daemon)).await?;
    Ok(([("content-type", "text/plain; version=0.0.4")], text))
}
