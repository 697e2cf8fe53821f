//! A sandbox's use of CPU, memory and disk.

use axum::extract::{Path, State as App};
use guest_kernel::wire::{Reply, Request, Usage};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::exchange::{Caller, Json, Query, timestamp};
use super::guest::Channel;
use crate::daemon::{Result, State, now};
use crate::lock;

const MAX_SAMPLES: usize = 720;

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
