//! The routes that change a sandbox's state.

use axum::extract::{Path, State as App};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::exchange::{Caller, Json, Problem, Rest, only};
use super::sandboxes::{Connection, DEFAULT_TIMEOUT};
use crate::daemon::{Daemon, Result, after};

type Id = Path<String>;

/// Does something to one of the caller's things, with nothing to answer.
pub(super) async fn act(
    App(api): super::App,
    caller: Caller,
    Path(id): Id,
    action: impl FnOnce(&Daemon, &str, &str) -> Result<()> + Send + 'static,
) -> Result<StatusCode> {
    api.daemon
        .blocking(move |daemon| action(daemon, &caller.tenant, &id))
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn kill(app: super::App, caller: Caller, id: Id) -> Result<StatusCode> {
    act(app, caller, id, Daemon::kill).await
}

pub(super) async fn pause(app: super::App, caller: Caller, id: Id) -> Result<StatusCode> {
    act(app, caller, id, Daemon::pause).await
}

pub(super) async fn checkpoint(app: super::App, caller: Caller, id: Id) -> Result<Response> {
    store(app, caller, id, Daemon::checkpoint).await
}

/// With a store, the answer says whether that has the snapshot yet.
async fn store(
    app: super::App,
    caller: Caller,
    Path(id): Id,
    action: fn(&Daemon, &str, &str) -> Result<()>,
) -> Result<Response> {
    let status = act(app.clone(), caller, Path(id.clone()), action).await?;
    let stored = app.daemon.await_delivery(&id).await;
    Ok((status, stored.map(|stored| [("sandboxd-stored", stored.to_string())]), ()).into_response())
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Pause {
    memory: Option<bool>,
    require_healthy_guest: Option<bool>,
    #[serde(flatten)]
    rest: Rest,
}

pub(super) async fn suspend(
    app: super::App,
    caller: Caller,
    id: Id,
    Json(asked): Json<Pause>,
) -> Result<Response> {
    asked.rest.refuse().and(only("memory", asked.memory, true))?;
    only("requireHealthyGuest", asked.require_healthy_guest, false)?;
    store(app, caller, id, Daemon::suspend).await
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Lifetime {
    /// In seconds from now.
    timeout: u32,
}

pub(super) async fn set_timeout(
    app: super::App,
    caller: Caller,
    id: Id,
    Json(asked): Json<Lifetime>,
) -> Result<StatusCode> {
    act(app, caller, id, move |daemon, tenant, id| {
        daemon.amend(tenant, id, |record| record.ends = after(asked.timeout))
    })
    .await
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Retention {
    /// Null keeps it until it is killed.
    paused_retention_seconds: Option<u32>,
}

pub(super) async fn retain(
    app: super::App,
    caller: Caller,
    id: Id,
    Json(asked): Json<Retention>,
) -> Result<StatusCode> {
    let seconds = asked.paused_retention_seconds;
    act(app, caller, id, move |daemon, tenant, id| {
        daemon.amend(tenant, id, |record| record.retention_seconds = seconds)
    })
    .await
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Rollback {
    #[serde(rename = "snapshotID")]
    snapshot: String,
}

pub(super) async fn roll_back(
    app: super::App,
    caller: Caller,
    id: Id,
    Json(asked): Json<Rollback>,
) -> Result<StatusCode> {
    act(app, caller, id, move |daemon, tenant, id| daemon.roll_back(tenant, id, &asked.snapshot)).await
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Connect {
    /// It runs for at least this many more seconds: 300 by default.
    timeout: Option<u32>,
    memory: Option<bool>,
    #[serde(flatten)]
    rest: Rest,
}

pub(super) async fn connect(
    App(api): super::App,
    caller: Caller,
    Path(id): Id,
    Json(asked): Json<Connect>,
) -> Result<(StatusCode, Json<Connection>)> {
    asked.rest.refuse().and(only("memory", asked.memory, true))?;
    let seconds = asked.timeout.unwrap_or(DEFAULT_TIMEOUT);
    let (record, woken) =
        api.daemon.blocking(move |daemon| daemon.resume(&caller.tenant, &id, seconds)).await?;
    Ok((if woken { StatusCode::CREATED } else { StatusCode::OK }, Json((&*record).into())))
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Fork {
    /// From 1 to 100.
    count: Option<u32>,
    /// Each copy's, in seconds: 300 by default.
    timeout: Option<u32>,
    #[serde(flatten)]
    rest: Rest,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Forked {
    Sandbox(Connection),
    Error(Problem),
}

pub(super) async fn fork(
    App(api): super::App,
    caller: Caller,
    Path(id): Id,
    Json(asked): Json<Fork>,
) -> Result<(StatusCode, Json<Vec<Forked>>)> {
    asked.rest.refuse()?;
    let (count, seconds) = (asked.count.unwrap_or(1), asked.timeout.unwrap_or(DEFAULT_TIMEOUT));
    let children =
        api.daemon.blocking(move |daemon| daemon.fork(&caller.tenant, &id, count, seconds)).await?;
    let told = children
        .into_iter()
        .map(|child| child.map_or_else(|e| Forked::Error(e.into()), |r| Forked::Sandbox((&*r).into())));
    Ok((StatusCode::CREATED, Json(told.collect())))
}
