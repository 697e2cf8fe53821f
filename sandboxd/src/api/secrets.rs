//! The routes for stored secrets. No route returns a secret's value.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;

use super::ApiState;
use super::errors::refuse_unknown;
use super::extract::{Caller, Json, Query};
use super::paging::{Page, sort_key};
use crate::daemon::{self, Result, StoredSecret};
use crate::schema::secrets::{NewSecret, Secret, SecretUpdate};
use crate::schema::{Paging, timestamp};

fn describe(secret: &StoredSecret) -> Secret {
    Secret {
        id: secret.id.clone(),
        name: secret.name.clone(),
        current_version: secret.version,
        metadata: secret.metadata.clone(),
        created_at: timestamp(secret.created),
        updated_at: timestamp(secret.updated),
        placeholder: format!("${{e2b.secrets.{}}}", secret.reference()),
        randomized_placeholder: secret.random_reference.is_some(),
    }
}

pub(super) async fn create(
    State(api): ApiState,
    caller: Caller,
    Json(request): Json<NewSecret>,
) -> Result<(StatusCode, Json<Secret>)> {
    refuse_unknown(&request.content.unknown)?;
    let new = daemon::NewSecret {
        name: request.name,
        value: request.content.value,
        metadata: request.content.metadata.unwrap_or_default(),
        has_random_reference: request.randomized_placeholder.unwrap_or(false),
    };
    let secret = api.daemon.create_secret(&caller.tenant, new).await?;
    Ok((StatusCode::CREATED, Json(describe(&secret))))
}

pub(super) async fn update(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
    Json(request): Json<SecretUpdate>,
) -> Result<Json<Secret>> {
    let SecretUpdate { value, metadata, unknown } = request;
    refuse_unknown(&unknown)?;
    let secret = api.daemon.update_secret(&caller.tenant, id, value, metadata).await?;
    Ok(Json(describe(&secret)))
}

pub(super) async fn get(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
) -> Result<Json<Secret>> {
    let secret = api.daemon.tenants.secrets.find(&caller.tenant, &id)?;
    Ok(Json(describe(&secret)))
}

pub(super) async fn list(State(api): ApiState, caller: Caller, Query(paging): Query<Paging>) -> Response {
    let secrets = api.daemon.tenants.secrets.of_tenant(&caller.tenant);
    let page = Page::select(secrets, &paging, |secret| sort_key(secret.created, &secret.id));
    page.respond(|secret| describe(&secret))
}

pub(super) async fn remove(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    api.daemon.remove_secret(&caller.tenant, id).await?;
    Ok(StatusCode::NO_CONTENT)
}
