//! The routes of snapshots.

use axum::extract::{Path, State as App};
use axum::http::StatusCode;
use axum::response::Response;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::exchange::{Caller, Json, Paging, Query, Rest, only, timestamp};
use crate::daemon::{Result, SnapshotRecord};

#[derive(Deserialize, JsonSchema)]
pub(super) struct Take {
    /// `NAME` or `NAME:TAG`, which then means this snapshot.
    name: Option<String>,
    memory: Option<bool>,
    #[serde(flatten)]
    rest: Rest,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Snapshot")]
pub(super) struct Info {
    /// Serves as a `templateID`.
    #[serde(rename = "snapshotID")]
    id: String,
    names: Vec<String>,
    #[serde(rename = "sandboxID")]
    sandbox: String,
    #[serde(rename = "createdAt")]
    created: String,
}

fn describe(record: &SnapshotRecord) -> Info {
    let names = record.name.iter().map(|name| format!("{}/{name}", record.tenant)).collect();
    Info { id: record.id.clone(), names, sandbox: record.sandbox.clone(), created: timestamp(record.created) }
}

pub(super) async fn take(
    App(api): super::App,
    caller: Caller,
    Path(id): Path<String>,
    Json(asked): Json<Take>,
) -> Result<(StatusCode, Json<Info>)> {
    asked.rest.refuse().and(only("memory", asked.memory, true))?;
    let record = api
        .daemon
        .blocking(move |daemon| daemon.take_snapshot(&caller.tenant, &id, asked.name.as_deref()))
        .await?;
    Ok((StatusCode::CREATED, Json(describe(&record))))
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
}

pub(super) async fn list(
    App(api): super::App,
    caller: Caller,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Response {
    let found = api.daemon.snapshots.filter(|record| {
        record.tenant == caller.tenant
            && filter.sandbox.as_ref().is_none_or(|id| *id == record.sandbox)
            && filter.name.as_ref().is_none_or(|name| record.is_called(name))
    });
    paging.page(found, |record| (record.created, &record.id), describe)
}
