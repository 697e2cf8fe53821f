//! The routes that change a sandbox's state.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

use super::errors::{refuse_unknown, report};
use super::extract::{Caller, Json, Query};
use super::sandboxes::{DEFAULT_TIMEOUT_SECONDS, connection};
use super::{Api, ApiState};
use crate::daemon::{Kind, Result, unsupported};
use crate::sandbox::Scope;
use crate::schema::lifecycle::{Connect, Fork, Forked, Lifetime, Pause, Refresh, Retention, Rollback};
use crate::schema::sandboxes::Connection;
use crate::schema::tree::{CHECKPOINT_HEADER, CheckpointQuery};

pub(super) async fn kill(State(api): ApiState, caller: Caller, Path(id): Path<String>) -> Result<StatusCode> {
    let killed = api.daemon.sandboxes.kill(&caller.tenant, &id).await;
    // Also when the sandbox was not found, as this may be the repeat of a kill that was not confirmed.
    if let Some(replication) = &api.daemon.replication {
        replication.ownership.confirm_removal(&caller.tenant, &id).await?;
    }
    killed?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn pause(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    api.daemon.sandboxes.pause(&caller.tenant, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn checkpoint(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
    Query(query): Query<CheckpointQuery>,
) -> Result<Response> {
    // This comes first, as it may free the room that the checkpoint needs.
    if let Some(count) = query.keep {
        api.daemon.sandboxes.keep_checkpoints(&caller.tenant, &id, count).await?;
    }
    let checkpoint = api.daemon.sandboxes.checkpoint(&caller.tenant, &id).await?;
    let header = checkpoint.map(|checkpoint| [(CHECKPOINT_HEADER, checkpoint)]);
    Ok((header, answer_after_upload(&api, &id).await).into_response())
}

pub(super) async fn suspend(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
    Json(request): Json<Pause>,
) -> Result<Response> {
    refuse_unknown(&request.unknown)?;
    let scope = match (request.memory, request.require_healthy_guest) {
        (Some(false), _) => Scope::DiskOnly,
        (_, Some(true)) => Scope::Strict,
        _ => Scope::Flushed,
    };
    api.daemon.sandboxes.suspend(&caller.tenant, &id, scope).await?;
    Ok(answer_after_upload(&api, &id).await)
}

/// If there is an object store, waits for the upload of the sandbox's snapshot, and says in a header whether
/// the upload finished.
async fn answer_after_upload(api: &Api, id: &str) -> Response {
    let Some(replication) = &api.daemon.replication else { return StatusCode::NO_CONTENT.into_response() };
    match replication.ownership.wait_for_upload(id).await {
        Some(stored) => (StatusCode::NO_CONTENT, [("sandboxd-stored", stored.to_string())]).into_response(),
        None => StatusCode::NO_CONTENT.into_response(),
    }
}

pub(super) async fn set_timeout(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
    Json(request): Json<Lifetime>,
) -> Result<StatusCode> {
    api.daemon.sandboxes.set_timeout(&caller.tenant, &id, request.timeout).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn refresh(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
    Json(request): Json<Refresh>,
) -> Result<StatusCode> {
    if !api.daemon.sandboxes.find(&caller.tenant, &id)?.state.is_running() {
        return Err(Kind::NotFound.because(format!("the sandbox {id} is paused")));
    }
    api.daemon
        .sandboxes
        .resume(&caller.tenant, &id, request.duration.unwrap_or(DEFAULT_TIMEOUT_SECONDS))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn set_retention(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
    Json(request): Json<Retention>,
) -> Result<StatusCode> {
    api.daemon.sandboxes.set_retention(&caller.tenant, &id, request.paused_retention_seconds).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn roll_back(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
    Json(request): Json<Rollback>,
) -> Result<Response> {
    api.daemon.roll_back(&caller.tenant, &id, request.snapshot).await?;
    Ok(answer_after_upload(&api, &id).await)
}

pub(super) async fn connect(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
    Json(request): Json<Connect>,
) -> Result<(StatusCode, Json<Connection>)> {
    refuse_unknown(&request.unknown)?;
    let sandboxes = &api.daemon.sandboxes;
    let record = sandboxes.find(&caller.tenant, &id)?;
    let is_resized = request.cpus.is_some_and(|cpus| cpus != record.cpus)
        || request.memory_mib.is_some_and(|mib| mib != record.memory_mib);
    if is_resized && !record.state.is_running() {
        return Err(unsupported("a resume with other sizes; a sandbox keeps those of its creation"));
    }
    let seconds = request.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
    let resumed = match request.memory {
        Some(false) => sandboxes.reboot(&caller.tenant, &id, seconds).await?,
        _ => sandboxes.resume(&caller.tenant, &id, seconds).await?,
    };
    let status = if resumed.was_running { StatusCode::OK } else { StatusCode::CREATED };
    Ok((status, Json(connection(&resumed.record))))
}

pub(super) async fn fork(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
    Json(request): Json<Fork>,
) -> Result<(StatusCode, Json<Vec<Forked>>)> {
    refuse_unknown(&request.unknown)?;
    let count = request.count.unwrap_or(1);
    let seconds = request.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
    let parent = api.daemon.sandboxes.find(&caller.tenant, &id)?;
    api.daemon.mounts.check_rights(&caller.tenant, caller.admin, &parent.mounts)?;
    let copies = api.daemon.sandboxes.fork(&caller.tenant, &id, count, seconds).await?;
    let answers = copies.into_iter().map(|copy| match copy {
        Ok(record) => Forked::Sandbox(connection(&record)),
        Err(refusal) => Forked::Error(report(refusal)),
    });
    Ok((StatusCode::CREATED, Json(answers.collect())))
}
