//! Creating, listing and describing sandboxes.

use std::collections::BTreeMap;

use axum::extract::{Path, State as App};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::exchange::{Caller, Json, Paging, Query, Rest, header, only, parse_timestamp, timestamp};
use super::network::Network;
use crate::daemon::{Daemon, Kind, NewSandbox, Result, SandboxRecord, State};

/// The version of E2B's guest daemon that we behave as. The SDKs choose features by it.
pub(super) const ENVD_VERSION: &str = "0.6.13";
pub(super) const DEFAULT_TIMEOUT: u32 = 300;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Create {
    /// A template's name, or a snapshot's id or name.
    #[serde(rename = "templateID")]
    template: Option<String>,
    /// Seconds until it is killed, or suspended if `autoPause`: 300 by default.
    timeout: Option<u32>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    #[serde(rename = "diskSizeMB")]
    disk_mib: Option<u32>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<Switch>,
    paused_retention_seconds: Option<u32>,
    /// Has no effect: the guest API always needs its token.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    /// False denies all that `network.allowOut` does not list. True leaves it to the operator's default.
    #[serde(rename = "allow_internet_access")]
    internet: Option<bool>,
    network: Option<Network>,
    /// Boot the kernel, in place of restoring the template's snapshot.
    cold: Option<bool>,
    /// Take a checkpoint this often.
    checkpoint_seconds: Option<u32>,
    /// For commands and files that name no user.
    user: Option<String>,
    /// For commands that name no folder.
    workdir: Option<String>,
    #[serde(flatten)]
    rest: Rest,
}

#[derive(Deserialize, JsonSchema)]
struct Switch {
    enabled: bool,
}

/// What a client needs to use a sandbox.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Connection {
    #[serde(rename = "sandboxID")]
    id: String,
    #[serde(rename = "templateID")]
    template: String,
    alias: String,
    #[serde(rename = "clientID")]
    client: &'static str,
    envd_version: &'static str,
    envd_access_token: String,
    traffic_access_token: Option<String>,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mib: u32,
    user: Option<String>,
    workdir: Option<String>,
}

impl From<&SandboxRecord> for Connection {
    fn from(record: &SandboxRecord) -> Self {
        Self {
            id: record.id.clone(),
            template: record.template.clone(),
            alias: record.template.clone(),
            client: "sandboxd",
            envd_version: ENVD_VERSION,
            envd_access_token: record.access_token.clone(),
            traffic_access_token: record.ingress.token.clone(),
            cpu_count: record.cpus,
            memory_mib: record.memory_mib,
            user: record.user.clone(),
            workdir: record.workdir.clone(),
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Sandbox")]
pub(super) struct Info {
    #[serde(flatten)]
    connection: Connection,
    /// As E2B has it: `running` or `paused`. Only a list that asks for them has `lost` ones.
    state: &'static str,
    /// Tells paused in memory from suspended.
    status: State,
    /// Why it was lost, or last went back to its checkpoint.
    mishap: Option<String>,
    started_at: String,
    end_at: String,
    #[serde(rename = "diskSizeMB")]
    disk_mib: u32,
    metadata: BTreeMap<String, String>,
    network: Value,
    allow_internet_access: Option<bool>,
    lifecycle: Value,
    paused_retention_seconds: Option<u32>,
    expires_at: Option<String>,
    checkpoint_seconds: Option<u32>,
    /// In a cluster, its owner's name.
    node: Option<String>,
    /// With a store, whether that has its last suspend or checkpoint.
    stored: Option<bool>,
    /// Why it has not.
    store_error: Option<String>,
}

fn e2b_state(record: &SandboxRecord) -> &'static str {
    match record.state {
        State::Running => "running",
        State::Paused | State::Suspended => "paused",
        State::Lost => "lost",
    }
}

fn describe(daemon: &Daemon, record: &SandboxRecord) -> Info {
    let live = daemon.remote.as_ref().and_then(|_| daemon.live(&record.id).ok());
    let delivery = live.map(|live| live.delivery.borrow().clone());
    Info {
        node: daemon.cluster().map(|cluster| cluster.name.clone()),
        stored: delivery.as_ref().map(|delivery| delivery.is_done() && record.stored.is_some()),
        store_error: delivery.and_then(|delivery| delivery.obstacle),
        connection: record.into(),
        state: e2b_state(record),
        status: record.state,
        mishap: record.mishap.clone(),
        started_at: timestamp(record.started),
        end_at: timestamp(record.ends),
        disk_mib: record.disk_mib,
        metadata: record.metadata.clone(),
        allow_internet_access: record.egress.internet,
        network: super::network::describe(record),
        lifecycle: json!({ "onTimeout": if record.auto_pause { "pause" } else { "kill" }, "autoResume": record.auto_resume }),
        paused_retention_seconds: record.retention_seconds,
        expires_at: record.expires().map(timestamp),
        checkpoint_seconds: record.checkpoint_seconds,
    }
}

pub(super) async fn create(
    App(api): super::App,
    caller: Caller,
    headers: HeaderMap,
    Json(body): Json<Value>,
) -> Result<(StatusCode, Json<Connection>)> {
    let fingerprint = || blake3::hash(body.to_string().as_bytes()).to_string();
    let idempotency = header(&headers, "idempotency-key")
        .map(|key| (blake3::hash(key.as_bytes()).to_string(), fingerprint()));
    let asked = Create::deserialize(body)
        .map_err(|error| Kind::Invalid.because(format!("cannot read the request: {error}")))?;
    asked.rest.refuse().and(only("autoPauseMemory", asked.auto_pause_memory, true))?;
    let (egress, public_ports, ingress_host) =
        asked.network.unwrap_or_default().into_parts(asked.internet)?;
    let new = NewSandbox {
        template: asked.template.unwrap_or_else(|| "base".into()),
        sizes: [asked.cpu_count, asked.memory_mib, asked.disk_mib],
        cold: asked.cold.unwrap_or(false),
        timeout_seconds: asked.timeout.unwrap_or(DEFAULT_TIMEOUT),
        metadata: asked.metadata.unwrap_or_default(),
        env: asked.env_vars.unwrap_or_default(),
        user: asked.user,
        workdir: asked.workdir,
        egress,
        public_ports,
        ingress_host,
        auto_pause: asked.auto_pause.unwrap_or(false),
        auto_resume: asked.auto_resume.is_some_and(|switch| switch.enabled),
        retention_seconds: asked.paused_retention_seconds,
        checkpoint_seconds: asked.checkpoint_seconds,
        idempotency,
    };
    let record = api.daemon.blocking(move |daemon| daemon.create(&caller.tenant, new)).await?;
    Ok((StatusCode::CREATED, Json((&*record).into())))
}

pub(super) async fn info(App(api): super::App, caller: Caller, Path(id): Path<String>) -> Result<Json<Info>> {
    Ok(Json(describe(&api.daemon, &*api.daemon.find(&caller.tenant, &id)?)))
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Filter {
    /// A query string of its own, of the keys and values that must all be there.
    metadata: Option<String>,
    /// Any of `running`, `paused` and `lost`, joined by commas.
    state: Option<String>,
    template: Option<String>,
    started_after: Option<String>,
}

pub(super) async fn list(
    App(api): super::App,
    caller: Caller,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Response> {
    // The SDKs encode each key and value once more than a query string needs.
    let decode = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    let labels = form_urlencoded::parse(filter.metadata.as_deref().unwrap_or_default().as_bytes());
    let labels: Vec<_> = labels.map(|(key, value)| (decode(&key), decode(&value))).collect();
    let states = filter
        .state
        .filter(|states| !states.is_empty())
        .unwrap_or_else(|| "running,paused".into())
        .to_ascii_lowercase();
    let states: Vec<_> = states.split(',').map(str::trim).collect();
    let known = states.iter().all(|state| ["running", "paused", "lost"].contains(state));
    Kind::Invalid.unless(known, || "state must be running, paused or lost".into())?;
    let earliest = filter.started_after.as_deref().map_or(Ok(i64::MIN), parse_timestamp)?;
    let named =
        |wanted: &String| api.daemon.snapshots.filter(|s| s.tenant == caller.tenant && s.is_called(wanted));
    let snapshots: Vec<_> = filter.template.iter().flat_map(named).collect();
    let found = api.daemon.sandboxes.filter(|record| {
        let of_template = |wanted: &String| {
            wanted.eq_ignore_ascii_case(&record.template) || snapshots.iter().any(|s| s.id == record.template)
        };
        record.tenant == caller.tenant
            && states.contains(&e2b_state(record))
            && record.started >= earliest
            && filter.template.as_ref().is_none_or(of_template)
            && labels.iter().all(|(key, value)| record.metadata.get(key) == Some(value))
    });
    Ok(paging.page(found, |record| (record.started, &record.id), |record| describe(&api.daemon, record)))
}
