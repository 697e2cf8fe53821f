//! The routes that take and list snapshots. `templates` has the route that removes a snapshot.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;

use super::ApiState;
use super::errors::refuse_unknown;
use super::extract::{Caller, Json, Query};
use super::paging::{Page, sort_key};
use crate::daemon::{Result, SnapshotRecord};
use crate::sandbox::Scope;
use crate::schema::snapshots::{Filter, NewSnapshot, Snapshot};
use crate::schema::{Paging, timestamp};

fn describe(record: &SnapshotRecord) -> Snapshot {
    let mut names = Vec::new();
    if let Some(name) = &record.name {
        names.push(format!("{}/{name}", record.tenant));
    }
    Snapshot {
        id: record.id.clone(),
        names,
        sandbox: record.sandbox.clone(),
        created_at: timestamp(record.created),
    }
}

pub(super) async fn create(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
    Json(request): Json<NewSnapshot>,
) -> Result<(StatusCode, Json<Snapshot>)> {
    refuse_unknown(&request.unknown)?;
    let scope = if request.memory == Some(false) { Scope::DiskOnly } else { Scope::Flushed };
    let record = api.daemon.take_snapshot(&caller.tenant, &id, request.name, scope).await?;
    Ok((StatusCode::CREATED, Json(describe(&record))))
}

pub(super) async fn list(
    State(api): ApiState,
    caller: Caller,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Response {
    let mut records = api.daemon.catalog.snapshots.of_tenant(&caller.tenant);
    records.retain(|record| {
        filter.sandbox.as_ref().is_none_or(|id| *id == record.sandbox)
            && filter.name.as_ref().is_none_or(|name| record.is_called(name))
    });
    let page = Page::select(records, &paging, |record| sort_key(record.created, &record.id));
    page.respond(|record| describe(&record))
}
