//! The routes that create, list and describe sandboxes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use serde::Deserialize;
use serde_json::Value;

use super::errors::refuse_unknown;
use super::extract::{Caller, Json, Query, header, parse_timestamp, percent_decode};
use super::history::{describe_ended, explain_end};
use super::paging::{Page, is_ascending, page_size, parse_sort_key, sort_key};
use super::{Api, ApiState, network, ports};
use crate::MountMode;
use crate::daemon::{
    self, Daemon, EndedQuery, Idempotency, Key, Kind, MountRecord, MountSource, NewSandbox, Result,
    SandboxRecord, to_completion,
};
use crate::schema::history::Ended;
use crate::schema::sandboxes::{
    Connection, Create, Filter, Lifecycle, Mount, Port, Sandbox, State as SandboxState, VolumeMount,
};
use crate::schema::{Paging, UnknownFields, timestamp};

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

fn pause_mode(record: &SandboxRecord) -> Option<String> {
    let mode = if record.awaits_boot() { "filesystem" } else { "full" };
    (e2b_state(record) == SandboxState::Paused).then(|| mode.into())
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
    let mut mounts = Vec::new();
    let mut volume_mounts = Vec::new();
    let unknown = UnknownFields::default;
    for MountRecord { source, path, mode, .. } in record.mounts.iter().cloned() {
        if let MountSource::Volume(name) = &source {
            volume_mounts.push(VolumeMount { name: name.clone(), path: path.clone(), unknown: unknown() });
        }
        let (MountSource::Host(source) | MountSource::Volume(source)) = source;
        mounts.push(Mount { source, path, mode, unknown: unknown() });
    }
    let ports = record.ports.iter().map(|published| Port {
        host_address: Some(published.address.ip()),
        host_port: published.address.port(),
        port: published.port,
        unknown: unknown(),
    });
    Sandbox {
        connection: connection(record),
        tenant: Some(record.tenant.clone()),
        name: record.name.clone(),
        entrypoint: record.entrypoint.clone(),
        cmd: record.cmd.clone(),
        mounts,
        volume_mounts,
        hidden_dirs: daemon
            .mounts
            .hidden_in(&record.mounts)
            .iter()
            .map(|dir| dir.display().to_string())
            .collect(),
        ports: ports.collect(),
        state: e2b_state(record),
        status: exact_state(record),
        pause_mode: pause_mode(record),
        failure: record.failure.clone(),
        started_at: timestamp(record.started),
        end_at: timestamp(record.ends),
        ended_at: None,
        end_cause: None,
        end_message: None,
        disk_mib: record.disk_mib,
        metadata: record.metadata.clone(),
        network: network::describe(daemon, record),
        allow_internet_access: record.egress.internet,
        lifecycle: Lifecycle { on_timeout: on_timeout.into(), auto_resume: record.auto_resume },
        paused_retention_seconds: record.retention_seconds,
        expires_at: record.expires().map(timestamp),
        checkpoint_seconds: record.checkpoint_seconds,
        keep_checkpoints: record.keep_checkpoints,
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
    let auto_pause_drops_memory = request.auto_pause_memory == Some(false);
    let auto_resume = request.auto_resume.is_some_and(|switch| switch.enabled);
    if auto_pause_drops_memory && auto_resume {
        return Err(
            Kind::Invalid.because("traffic cannot resume a sandbox that was paused without its memory")
        );
    }
    let network = request.network.unwrap_or_default();
    network::check_ingress(&network)?;
    if request.image.is_some() && request.template.is_some() {
        return Err(Kind::Invalid.because("give image or templateID, not both"));
    }
    let mut mounts = to_mounts(request.mounts.unwrap_or_default())?;
    mounts.extend(existing_volumes(&api, &caller, request.volume_mounts.unwrap_or_default()).await?);

    let new = NewSandbox {
        image: request.image,
        pull: request.pull.unwrap_or(false),
        name: request.name,
        is_admin: caller.admin,
        mounts,
        ports: Vec::new(),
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
        https_ports: network.https_ports.unwrap_or_default(),
        hides_localhost: network.expose_localhost_ports == Some(false),
        auto_pause: request.auto_pause.unwrap_or(false),
        auto_pause_drops_memory,
        auto_resume,
        retention_seconds: request.paused_retention_seconds,
        checkpoint_seconds: request.checkpoint_seconds,
        keep_checkpoints: request.keep_checkpoints,
        idempotency,
    };
    api.daemon.vet_proxy(&new.egress).await?;
    let record = match request.ports.filter(|asked| !asked.is_empty()) {
        Some(asked) => to_completion(async move { ports::create(&api, &caller, new, asked).await }).await?,
        None => api.daemon.creator.create(&caller.tenant, new).await?,
    };
    Ok((StatusCode::CREATED, Json(connection(&record))))
}

fn to_mounts(asked: Vec<Mount>) -> Result<Vec<MountRecord>> {
    let mut mounts = Vec::new();
    for Mount { source, path, mode, unknown } in asked {
        refuse_unknown(&unknown)?;
        let source =
            if source.contains('/') { MountSource::Host(source) } else { MountSource::Volume(source) };
        mounts.push(MountRecord { source, path, mode, by_admin: false });
    }
    Ok(mounts)
}

/// In E2B's API, a mount makes no volume.
async fn existing_volumes(api: &Api, caller: &Key, asked: Vec<VolumeMount>) -> Result<Vec<MountRecord>> {
    let mut mounts = Vec::new();
    for VolumeMount { name, path, unknown } in asked {
        refuse_unknown(&unknown)?;
        let tenant = caller.tenant.clone();
        let volume = api
            .daemon
            .blocking(&caller.tenant, move |daemon| daemon.mounts.volumes.named(&tenant, &name))
            .await?;
        let source = MountSource::Volume(volume.name);
        mounts.push(MountRecord { source, path, mode: MountMode::ReadWrite, by_admin: false });
    }
    Ok(mounts)
}

pub(super) async fn get(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
) -> Result<Json<Sandbox>> {
    match api.daemon.sandboxes.find(&caller.tenant, &id) {
        Ok(record) => Ok(Json(describe(&api.daemon, &record))),
        Err(refusal) => Err(explain_end(&api, &caller, &id, refusal).await),
    }
}

/// The filters that apply to ended sandboxes as to the others.
struct Wanted {
    labels: Vec<(String, String)>,
    earliest: i64,
    /// The names and ids that stand for the template. `None` accepts any.
    templates: Option<Vec<String>>,
}

impl Wanted {
    fn new(api: &Api, caller: &Key, filter: &Filter) -> Result<Self> {
        // The filter may name a snapshot, which a sandbox's record knows only by its id.
        let with_snapshots = |name: &String| {
            let mut snapshots = api.daemon.catalog.snapshots.of_tenant(&caller.tenant);
            snapshots.retain(|snapshot| snapshot.is_called(name));
            snapshots.iter().map(|snapshot| snapshot.id.clone()).chain([name.clone()]).collect()
        };
        Ok(Self {
            labels: parse_labels(filter.metadata.as_deref().unwrap_or_default()),
            earliest: filter.started_after.as_deref().map(parse_timestamp).transpose()?.unwrap_or(i64::MIN),
            templates: filter.template.as_ref().map(with_snapshots),
        })
    }

    fn accepts(&self, started: i64, template: &str, metadata: &BTreeMap<String, String>) -> bool {
        let is_template = |name: &String| name.eq_ignore_ascii_case(template);
        started >= self.earliest
            && self.templates.as_ref().is_none_or(|names| names.iter().any(is_template))
            && self.labels.iter().all(|(key, value)| metadata.get(key) == Some(value))
    }
}

enum Listed {
    Existing(Arc<SandboxRecord>),
    Ended(Box<Ended>),
}

pub(super) async fn list(
    State(api): ApiState,
    caller: Caller,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Response> {
    let wanted = Wanted::new(&api, &caller, &filter)?;
    let states = parse_states(filter.state.as_deref().unwrap_or_default())?;
    let mut records = api.daemon.sandboxes.all();
    records.retain(|record| {
        caller.sees(&record.tenant)
            && states.contains(&e2b_state(record))
            && wanted.accepts(record.started, &record.template, &record.metadata)
            && filter.called.as_ref().is_none_or(|typed| {
                record.is_named(typed) || record.id.starts_with(&typed.to_ascii_lowercase())
            })
    });

    let mut listed = Vec::new();
    if states.contains(&SandboxState::Ended) {
        let ended = list_ended(&api, &caller, filter.called, wanted, &paging).await?;
        // A sandbox may have ended since its record was read.
        let ids: BTreeSet<_> = ended.iter().map(|ended| &ended.id).collect();
        records.retain(|record| !ids.contains(&record.id));
        listed.extend(ended.into_iter().map(|ended| Listed::Ended(Box::new(ended))));
    }
    listed.extend(records.into_iter().map(Listed::Existing));
    let page = Page::select(listed, &paging, |sandbox| match sandbox {
        Listed::Existing(record) => sort_key(record.started, &record.id),
        Listed::Ended(ended) => sort_key(ended.started, &ended.id),
    });
    Ok(page.respond(|sandbox| match sandbox {
        Listed::Existing(record) => describe(&api.daemon, &record),
        Listed::Ended(ended) => describe_ended(&api, *ended),
    }))
}

/// The ended sandboxes that could be on the page, and one more, which shows that another page follows.
async fn list_ended(
    api: &Api,
    caller: &Key,
    called: Option<String>,
    wanted: Wanted,
    paging: &Paging,
) -> Result<Vec<Ended>> {
    let Some(journal) = &api.daemon.journal else { return Ok(Vec::new()) };
    let token = paging.next_token.as_deref().filter(|token| !token.is_empty());
    let parse =
        |token| parse_sort_key(token).ok_or_else(|| Kind::Invalid.because("nextToken is no page's token"));
    let query = EndedQuery {
        tenant: caller.only_tenant(),
        called,
        after: token.map(parse).transpose()?,
        is_ascending: is_ascending(paging),
        limit: page_size(paging) + 1,
    };
    let is_wanted =
        move |ended: &Ended| wanted.accepts(ended.started, &ended.change.template, &ended.metadata);
    journal.ended(&caller.tenant, query, is_wanted).await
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
        "ended" => Ok(SandboxState::Ended),
        _ => Err(Kind::Invalid.because("state must be running, paused, lost or ended")),
    };
    list.split(',').map(parse).collect()
}
