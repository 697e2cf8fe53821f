//! The administrator's routes for API keys.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;

use super::ApiState;
use super::extract::{Caller, Json, Query};
use super::paging::{Page, sort_key};
use crate::daemon::{self, Kind, Result};
use crate::schema::keys::{Key, NewKey, Quotas};
use crate::schema::{Paging, timestamp};

fn describe(record: &daemon::Key) -> Key {
    Key {
        id: record.id.clone(),
        tenant: record.tenant.clone(),
        admin: record.admin,
        created_at: timestamp(record.created),
        key: None,
    }
}

pub(super) fn with_defaults(quotas: Quotas) -> daemon::Quotas {
    let defaults = daemon::Quotas::default();
    daemon::Quotas {
        sandboxes: quotas.sandboxes.unwrap_or(defaults.sandboxes),
        cpus: quotas.cpus.unwrap_or(defaults.cpus),
        memory_mib: quotas.memory_mib.unwrap_or(defaults.memory_mib),
        snapshots: quotas.snapshots.unwrap_or(defaults.snapshots),
        secrets: quotas.secrets.unwrap_or(defaults.secrets),
        storage_mib: quotas.storage_mib,
        rate: quotas.rate,
    }
}

pub(super) async fn create(
    State(api): ApiState,
    caller: Caller,
    Json(request): Json<NewKey>,
) -> Result<(StatusCode, Json<Key>)> {
    let tenant = request.tenant.unwrap_or_else(|| caller.tenant.clone());
    let quotas = request.quotas.map(with_defaults);
    let new = api
        .daemon
        .blocking(&caller.tenant, move |daemon| daemon.tenants.keys.create(&tenant, request.admin, quotas))
        .await?;
    Ok((StatusCode::CREATED, Json(Key { key: Some(new.text), ..describe(&new.record) })))
}

pub(super) async fn list(State(api): ApiState, Query(paging): Query<Paging>) -> Response {
    let keys = api.daemon.tenants.keys.all();
    let page = Page::select(keys, &paging, |key| sort_key(key.created, &key.id));
    page.respond(|key| describe(&key))
}

pub(super) async fn revoke(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    let key_id = id.clone();
    let revoke = move |daemon: &daemon::Daemon| {
        let existed = daemon.tenants.keys.revoke(&key_id)?;
        daemon.tenants.sessions.forget(&key_id)?;
        Ok(existed)
    };
    let existed = api.daemon.blocking(&caller.tenant, revoke).await?;
    if !existed {
        return Err(Kind::NotFound.because(format!("the key {id:?} was not found")));
    }
    Ok(StatusCode::NO_CONTENT)
}
