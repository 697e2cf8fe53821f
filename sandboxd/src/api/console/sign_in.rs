//! The routes that open and end the console's sessions, and that tell callers who they are.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header::CACHE_CONTROL;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use super::origin::own_origin;
use crate::api::credential::{Holder, credential, holder_of};
use crate::api::extract::Json;
use crate::api::{Api, ApiState};
use crate::daemon::{Issued, Key, Kind, Result};
use crate::schema::console::{Identity, Redemption, Session, Ticket};
use crate::schema::timestamp;

/// A session that could open another would never have to end.
fn key_itself(api: &Api, headers: &HeaderMap) -> Result<Arc<Key>> {
    match holder_of(api, credential(headers))? {
        Holder::Key(key) => Ok(key),
        Holder::Session(_) => Err(Kind::Forbidden.because("this needs an API key, and not a session")),
    }
}

fn created(secret: impl Serialize) -> Response {
    (StatusCode::CREATED, [(CACHE_CONTROL, "no-store")], Json(secret)).into_response()
}

fn new_session(Issued { token, expires }: Issued) -> Response {
    created(Session { token, expires_at: timestamp(expires) })
}

pub(in crate::api) async fn with_key(State(api): ApiState, headers: HeaderMap) -> Result<Response> {
    let origin = own_origin(&headers)?.map(String::from);
    let key = key_itself(&api, &headers)?;
    let tenant = key.tenant.clone();
    let opened =
        api.daemon.blocking(&tenant, move |daemon| daemon.tenants.sessions.open(&key, origin.as_deref()));
    Ok(new_session(opened.await?))
}

pub(in crate::api) async fn issue_ticket(State(api): ApiState, headers: HeaderMap) -> Result<Response> {
    own_origin(&headers)?;
    let key = key_itself(&api, &headers)?;
    let tenant = key.tenant.clone();
    let issued =
        api.daemon.blocking(&tenant, move |daemon| daemon.tenants.sessions.issue_ticket(&key)).await?;
    Ok(created(Ticket { ticket: issued.token, expires_at: timestamp(issued.expires) }))
}

pub(in crate::api) async fn with_ticket(
    State(api): ApiState,
    headers: HeaderMap,
    Json(Redemption { ticket }): Json<Redemption>,
) -> Result<Response> {
    let origin = own_origin(&headers)?.map(String::from);
    let tenants = &api.daemon.tenants;
    let key = tenants.sessions.key_of_ticket(&tenants.keys, ticket.trim())?;
    let tenant = key.tenant.clone();
    let redeemed = api.daemon.blocking(&tenant, move |daemon| {
        daemon.tenants.sessions.redeem(&key, ticket.trim(), origin.as_deref())
    });
    Ok(new_session(redeemed.await?))
}

pub(in crate::api) async fn sign_out(State(api): ApiState, headers: HeaderMap) -> Result<StatusCode> {
    let token = credential(&headers).to_owned();
    let Holder::Session(session) = holder_of(&api, &token)? else {
        return Err(Kind::Invalid.because("this needs a session's token, and not an API key"));
    };
    let tenant = session.key.tenant.clone();
    api.daemon.blocking(&tenant, move |daemon| daemon.tenants.sessions.end(&session.key, &token)).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(in crate::api) async fn whoami(State(api): ApiState, headers: HeaderMap) -> Result<Json<Identity>> {
    let holder = holder_of(&api, credential(&headers))?;
    let session_expires_at = match &holder {
        Holder::Session(session) => Some(timestamp(session.expires)),
        Holder::Key(_) => None,
    };
    let key = holder.into_key();
    Ok(Json(Identity {
        tenant: key.tenant.clone(),
        admin: key.admin,
        key_id: key.id.clone(),
        session_expires_at,
        cluster: api.cluster().is_some(),
        version: env!("CARGO_PKG_VERSION").into(),
    }))
}
