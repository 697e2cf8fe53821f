//! The administrator's routes for API keys.

use axum::extract::{Path, State as App};
use axum::http::StatusCode;
use axum::response::Response;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::exchange::{Caller, Json, Paging, Query, timestamp};
use super::lifecycle::act;
use crate::daemon::{Key, Kind, Quotas, Result};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "NewKey")]
pub(super) struct Create {
    /// The caller's own by default. A new name makes a new tenant.
    tenant: Option<String>,
    #[serde(default)]
    admin: bool,
    /// These replace the tenant's.
    quotas: Option<Quotas>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Key")]
pub(super) struct Info {
    #[serde(rename = "keyID")]
    id: String,
    tenant: String,
    admin: bool,
    #[serde(rename = "createdAt")]
    created: String,
    /// Only when it has just been made.
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
}

fn describe(key: &Key) -> Info {
    Info {
        id: key.id.clone(),
        tenant: key.tenant.clone(),
        admin: key.admin,
        created: timestamp(key.created),
        key: None,
    }
}

pub(super) async fn create(
    App(api): super::App,
    caller: Caller,
    Json(asked): Json<Create>,
) -> Result<(StatusCode, Json<Info>)> {
    let tenant = asked.tenant.unwrap_or_else(|| caller.tenant.clone());
    let (key, record) =
        api.daemon.blocking(move |daemon| daemon.create_key(&tenant, asked.admin, asked.quotas)).await?;
    Ok((StatusCode::CREATED, Json(Info { key: Some(key), ..describe(&record) })))
}

pub(super) async fn list(App(api): super::App, Query(paging): Query<Paging>) -> Response {
    paging.page(api.daemon.keys.filter(|_| true), |key| (key.created, &key.id), describe)
}

pub(super) async fn revoke(app: super::App, caller: Caller, id: Path<String>) -> Result<StatusCode> {
    act(app, caller, id, |daemon, _, id| {
        Kind::NotFound.unless(daemon.revoke_keys(id)?, || format!("the key {id:?} was not found"))
    })
    .await
}
