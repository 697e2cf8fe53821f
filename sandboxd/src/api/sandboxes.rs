//! The routes that create, list and describe sandboxes.

use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use serde::Deserialize;
use serde_json::Value;

use super::errors::{allow_only, refuse_unknown};
use super::extract::{Caller, Json, Query, header, parse_timestamp, percent_decode};
use super::paging::{Page, sort_key};
use super::{ApiState, network};
use crate::daemon::{self, Daemon, Idempotency, Kind, NewSandbox, Result, SandboxRecord};
use crate::schema::sandboxes::{Connection, Create, Filter, Lifecycle, Sandbox, State as SandboxState};
use crate::schema::{Paging, timestamp};

/// The version of E2B's guest daemon that the guest API behaves as. The SDKs choose features by this version.
pub(super) const ENVD_VERSION: &str = "0.6.13";
pub(super) const DEFAULT_TIMEOUT_SECONDS: u32 = 300;

pub(super) fn connection(record: &SandboxRecord) -> Connection {
    Connection {
        id: record.id.clone(),
        template: record.template.clone(),
        alias: record.template.clone(),
        client: "sandboxd".into(),
        envd_version: ENVD_VERSION.into(),
        envd_access_token: record.access_token.clone(),
        traffic_access_token: record.ingress.token.clone(),
        cpu_count: record.cpus,
        memory_mib: record.memory_mib,
        user: record.user.clone(),
        workdir: record.workdir.clone(),
    }
}

pub(super) fn exact_state(record: &SandboxRecord) -> SandboxState {
    match record.state {
        daemon::State::Running { .. } => SandboxState::Running,
        daemon::State::Paused { .. } => SandboxState::Paused,
        daemon::State::Suspended { .. } => SandboxState::Suspended,
        // Callers never see a sandbox that is starting or gone.
        daemon::State::Lost | daemon::State::Starting | daemon::State::Gone => SandboxState::Lost,
    }
}

/// E2B does not tell paused from suspended.
fn e2b_state(record: &SandboxRecord) -> SandboxState {
    match exact_state(record) {
        SandboxState::Suspended => SandboxState::Paused,
        state => state,
    }
}

fn describe(daemon: &Daemon, record: &SandboxRecord) -> Sandbox {
    let mut stored = None;
    let mut store_error = None;
    let mut node = None;
    if let Some(replication) = &daemon.replication {
        let upload = replication.ownership.upload_status(&record.id);
        stored = Some(upload.is_done() && record.state.snapshot().is_some());
        store_error = upload.failure;
        node = replication.cluster().map(|cluster| cluster.node_name.clone());
    }
    let on_timeout = if record.auto_pause { "pause" } else { "kill" };
    Sandbox {
        connection: connection(record),
        state: e2b_state(record),
        status: exact_state(record),
        failure: record.failure.clone(),
        started_at: timestamp(record.started),
        end_at: timestamp(record.ends),
        disk_mib: record.disk_mib,
        metadata: record.metadata.clone(),
        network: network::describe(daemon, record),
        allow_internet_access: record.egress.internet,
        lifecycle: Lifecycle { on_timeout: on_timeout.into(), auto_resume: record.auto_resume },
        paused_retention_seconds: record.retention_seconds,
        expires_at: record.expires().map(timestamp),
        checkpoint_seconds: record.checkpoint_seconds,
        node,
        stored,
        store_error,
    }
}

/// The body comes as a `Value` because its hash is stored, and must not depend on spacing or on `Create`'s fields.
pub(super) async fn create(
    State(api): ApiState,
    caller: Caller,
    headers: HeaderMap,
    Json(body): Json<Value>,
) -> Result<(StatusCode, Json<Connection>)> {
    let idempotency = header(&headers, "idempotency-key").map(|key| Idempotency {
        key: blake3::hash(key.as_bytes()).to_string(),
        request_hash: blake3::hash(body.to_string().as_bytes()).to_string(),
    });
    let request = Create::deserialize(body)
        .map_err(|error| Kind::Invalid.because(format!("cannot read the request: {error}")))?;
    refuse_unknown(&request.unknown)?;
    allow_only("autoPauseMemory", request.auto_pause_memory, true)?;
    let network = request.network.unwrap_or_default();
    network::check_ingress(&network)?;

    let new = NewSandbox {
        template: request.template.unwrap_or_else(|| "base".into()),
        cpus: request.cpu_count,
        memory_mib: request.memory_mib,
        disk_mib: request.disk_mib,
        cold: request.cold.unwrap_or(false),
        timeout_seconds: request.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS),
        metadata: request.metadata.unwrap_or_default(),
        env: request.env_vars.unwrap_or_default(),
        user: request.user,
        workdir: request.workdir,
        egress: network::to_egress(network.egress, request.allow_internet_access)?,
        public_ports: network.allow_public_traffic.unwrap_or(true),
        ingress_host: network.mask_request_host,
        auto_pause: request.auto_pause.unwrap_or(false),
        auto_resume: request.auto_resume.is_some_and(|switch| switch.enabled),
        retention_seconds: request.paused_retention_seconds,
        checkpoint_seconds: request.checkpoint_seconds,
        idempotency,
    };
    let record = api.daemon.creator.create(&caller.tenant, new).await?;
    Ok((StatusCode::CREATED, Json(connection(&record))))
}

pub(super) async fn get(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
) -> Result<Json<Sandbox>> {
    let record = api.daemon.sandboxes.find(&caller.tenant, &id)?;
    Ok(Json(describe(&api.daemon, &record)))
}

pub(super) async fn list(
    State(api): ApiState,
    caller: Caller,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Response> {
    let labels = parse_labels(filter.metadata.as_deref().unwrap_or_default());
    let states = parse_states(filter.state.as_deref().unwrap_or_default())?;
    let earliest = match &filter.started_after {
        Some(time) => parse_timestamp(time)?,
        None => i64::MIN,
    };
    // The filter may name a snapshot, which a sandbox's record knows only by its id.
    let mut snapshots = Vec::new();
    if let Some(name) = &filter.template {
        snapshots = api.daemon.catalog.snapshots.of_tenant(&caller.tenant);
        snapshots.retain(|snapshot| snapshot.is_called(name));
    }
    let has_wanted_template = |record: &SandboxRecord| match &filter.template {
        Some(name) => {
            name.eq_ignore_ascii_case(&record.template)
                || snapshots.iter().any(|snapshot| snapshot.id == record.template)
        }
        None => true,
    };

    let mut records = api.daemon.sandboxes.all();
    records.retain(|record| {
        record.tenant == caller.tenant
            && states.contains(&e2b_state(record))
            && record.started >= earliest
            && has_wanted_template(record)
            && labels.iter().all(|(key, value)| record.metadata.get(key) == Some(value))
    });
    let page = Page::select(records, &paging, |record| sort_key(record.started, &record.id));
    Ok(page.respond(|record| describe(&api.daemon, &record)))
}

/// Parses a query string into keys and values. The SDKs encode each of them once more than a query string needs.
fn parse_labels(query: &str) -> Vec<(String, String)> {
    let pairs = form_urlencoded::parse(query.as_bytes());
    pairs.map(|(key, value)| (percent_decode(&key), percent_decode(&value))).collect()
}

fn parse_states(list: &str) -> Result<Vec<SandboxState>> {
    if list.is_empty() {
        return Ok(vec![SandboxState::Running, SandboxState::Paused]);
    }
    let parse = |name: &str| match name.trim().to_ascii_lowercase().as_str() {
        "running" => Ok(SandboxState::Running),
        "paused" => Ok(SandboxState::Paused),
        "lost" => Ok(SandboxState::Lost),
        _ => Err(Kind::Invalid.because("state must be running, paused or lost")),
    };
    list.split(',').map(parse).collect()
}
