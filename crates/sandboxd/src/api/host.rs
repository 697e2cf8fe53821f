//! Health, metrics and housekeeping.

use std::fmt::Write;
use std::sync::atomic::Ordering;

use axum::extract::{Path, State as App};
use axum::response::IntoResponse;
use guest_kernel::wire::{Reply, Request, Usage};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::exchange::{Caller, Json, Query, timestamp};
use super::guest::Channel;
use crate::daemon::{Daemon, Result, State, now};
use crate::lock;

const MAX_SAMPLES: usize = 720;

pub(super) async fn health() -> impl IntoResponse {
    Json(json!({ "status": "ok", "version": env!("CARGO_PKG_VERSION") }))
}

pub(super) async fn metrics(App(api): super::App) -> impl IntoResponse {
    let (sandboxes, mut text) = (api.daemon.sandboxes.filter(|_| true), String::new());
    let mut family = |name: &str, kind: &str, help: &str, series: Vec<(String, u64)>| {
        let _ = writeln!(text, "# HELP sandboxd_{name} {help}\n# TYPE sandboxd_{name} {kind}");
        series.iter().for_each(|(labels, value)| _ = writeln!(text, "sandboxd_{name}{labels} {value}"));
    };
    let plain = |value: u64| vec![(String::new(), value)];
    let by_state = [State::Running, State::Paused, State::Suspended, State::Lost].map(|state| {
        (
            format!("{{state={}}}", json!(state)),
            sandboxes.iter().filter(|record| record.state == state).count() as u64,
        )
    });
    family("sandboxes", "gauge", "Sandboxes, by state.", by_state.into());
    let memory =
        sandboxes.iter().filter(|record| record.in_memory()).map(|record| u64::from(record.memory_mib) << 20);
    family("guest_memory_bytes", "gauge", "The memory that guests may use.", plain(memory.sum()));
    family(
        "snapshots",
        "gauge",
        "Tenants' snapshots.",
        plain(api.daemon.snapshots.filter(|_| true).len() as u64),
    );
    family(
        "creates_total",
        "counter",
        "Sandboxes created or forked.",
        plain(api.daemon.creates.load(Ordering::Relaxed)),
    );
    if let Some(remote) = &api.daemon.remote {
        let unstored = sandboxes
            .iter()
            .filter(|record| record.stored.is_some())
            .filter_map(|record| api.daemon.live(&record.id).ok());
        let unstored = unstored.filter(|live| !live.delivery.borrow().is_done()).count() as u64;
        family(
            "unstored_sandboxes",
            "gauge",
            "Sandboxes whose last snapshot the store lacks.",
            plain(unstored),
        );
        family(
            "layers_sent_total",
            "counter",
            "Layers sent to the store.",
            plain(remote.depot.sent.load(Ordering::Relaxed)),
        );
    }
    let responses = lock(&api.responses)
        .iter()
        .map(|(status, &count)| (format!("{{code=\"{status}\"}}"), count))
        .collect();
    family("http_responses_total", "counter", "HTTP responses, by status.", responses);
    ([("content-type", "text/plain; version=0.0.4")], text)
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Collected {
    lost_sandboxes: usize,
    stray_folders: usize,
    /// In the store.
    stray_layers: usize,
}

pub(super) async fn collect(App(api): super::App) -> Result<Json<Collected>> {
    let [lost_sandboxes, stray_folders, stray_layers] = api.daemon.blocking(Daemon::collect_garbage).await?;
    Ok(Json(Collected { lost_sandboxes, stray_folders, stray_layers }))
}

/// In seconds since 1970.
#[derive(Deserialize, JsonSchema)]
pub(super) struct Period {
    start: Option<i64>,
    end: Option<i64>,
}

/// As the guest reports it, in bytes.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Metric {
    timestamp: String,
    timestamp_unix: i64,
    cpu_count: u32,
    /// Since the sample before.
    cpu_used_pct: f64,
    mem_used: u64,
    mem_total: u64,
    mem_cache: u64,
    disk_used: u64,
    disk_total: u64,
}

/// Each call adds a sample.
pub(super) async fn usage(
    App(api): super::App,
    caller: Caller,
    Path(id): Path<String>,
    Query(period): Query<Period>,
) -> Result<Json<Vec<Metric>>> {
    let (record, live) = (api.daemon.find(&caller.tenant, &id)?, api.daemon.live(&id)?);
    if record.state == State::Running
        && let Reply::Usage(usage) = Channel::open(&api, &record).await?.ask(&Request::Usage).await?
    {
        let mut samples = lock(&live.samples);
        let excess = samples.len().saturating_sub(MAX_SAMPLES - 1);
        samples.drain(..excess);
        samples.push_back((now(), usage));
    }
    let mut before = Usage::default();
    let describe = |&(time, usage): &(i64, Usage)| {
        let last = std::mem::replace(&mut before, usage);
        let all = usage.uptime.saturating_sub(last.uptime).as_secs_f64() * f64::from(record.cpus);
        let busy = (all - usage.idle.saturating_sub(last.idle).as_secs_f64()).max(0.0);
        Metric {
            timestamp: timestamp(time),
            timestamp_unix: time / 1000,
            cpu_count: record.cpus,
            cpu_used_pct: (busy / all.max(0.01) * 1e4).round() / 100.0,
            mem_used: usage.memory_used,
            mem_total: usage.memory_total,
            mem_cache: usage.memory_cached,
            disk_used: usage.disk_used,
            disk_total: usage.disk_total,
        }
    };
    let wanted = period.start.unwrap_or(i64::MIN)..=period.end.unwrap_or(i64::MAX);
    Ok(Json(
        lock(&live.samples)
            .iter()
            .map(describe)
            .filter(|metric| wanted.contains(&metric.timestamp_unix))
            .collect(),
    ))
}
