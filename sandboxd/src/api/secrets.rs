//! The routes of secrets. None of them returns a value.

use std::collections::BTreeMap;

use axum::extract::{Path, State as App};
use axum::http::StatusCode;
use axum::response::Response;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::exchange::{Caller, Json, Paging, Query, Rest, only, timestamp};
use super::lifecycle::act;
use crate::daemon::{Daemon, Result, StoredSecret};

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "NewSecret")]
pub(super) struct Create {
    name: String,
    randomized_placeholder: Option<bool>,
    #[serde(flatten)]
    content: Update,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "SecretUpdate")]
pub(super) struct Update {
    value: String,
    metadata: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    rest: Rest,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Secret")]
pub(super) struct Info {
    #[serde(rename = "secretID")]
    id: String,
    name: String,
    current_version: u64,
    metadata: BTreeMap<String, String>,
    created_at: String,
    updated_at: String,
    /// What stands for it in a network rule's header.
    placeholder: String,
    randomized_placeholder: bool,
}

fn describe(secret: &StoredSecret) -> Info {
    Info {
        id: secret.id.clone(),
        name: secret.name.clone(),
        current_version: secret.version,
        metadata: secret.metadata.clone(),
        created_at: timestamp(secret.created),
        updated_at: timestamp(secret.updated),
        placeholder: format!("${{e2b.secrets.{}}}", secret.name),
        randomized_placeholder: false,
    }
}

pub(super) async fn create(
    App(api): super::App,
    caller: Caller,
    Json(asked): Json<Create>,
) -> Result<(StatusCode, Json<Info>)> {
    let Create { name, randomized_placeholder, content: Update { value, metadata, rest } } = asked;
    rest.refuse().and(only("randomizedPlaceholder", randomized_placeholder, false))?;
    let stored = api.daemon.blocking(move |daemon| {
        daemon.create_secret(&caller.tenant, &name, value, metadata.unwrap_or_default())
    });
    Ok((StatusCode::CREATED, Json(describe(&*stored.await?))))
}

pub(super) async fn update(
    App(api): super::App,
    caller: Caller,
    Path(id): Path<String>,
    Json(asked): Json<Update>,
) -> Result<Json<Info>> {
    asked.rest.refuse()?;
    let stored = api
        .daemon
        .blocking(move |daemon| daemon.update_secret(&caller.tenant, &id, asked.value, asked.metadata));
    Ok(Json(describe(&*stored.await?)))
}

pub(super) async fn info(App(api): super::App, caller: Caller, Path(id): Path<String>) -> Result<Json<Info>> {
    Ok(Json(describe(&*api.daemon.secret(&caller.tenant, &id)?)))
}

pub(super) async fn list(App(api): super::App, caller: Caller, Query(paging): Query<Paging>) -> Response {
    paging.page(
        api.daemon.secrets.filter(|secret| secret.tenant == caller.tenant),
        |secret| (secret.created, &secret.id),
        describe,
    )
}

pub(super) async fn remove(app: super::App, caller: Caller, id: Path<String>) -> Result<StatusCode> {
    act(app, caller, id, Daemon::remove_secret).await
}
