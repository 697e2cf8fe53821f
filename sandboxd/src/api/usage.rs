//! The route for a sandbox's use of CPU, memory and disk.

use axum::extract::{Path, State};
use guest_kernel::wire::{Reply, Request, Usage};

use super::ApiState;
use super::extract::{Caller, Json, Query};
use super::guest::Channel;
use crate::daemon::{Result, UsageSample};
use crate::schema::timestamp;
use crate::schema::usage::{Metric, Period};

/// Takes a new sample if the sandbox runs, and answers with the samples of the period.
pub(super) async fn metrics(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
    Query(period): Query<Period>,
) -> Result<Json<Vec<Metric>>> {
    let record = api.daemon.sandboxes.find(&caller.tenant, &id)?;
    if record.state.is_running() {
        let mut channel = Channel::open(&api, &record).await?;
        if let Reply::Usage(usage) = channel.request(&Request::Usage).await? {
            api.daemon.history.add_usage_sample(&id, usage);
        }
    }

    let wanted_seconds = period.start.unwrap_or(i64::MIN)..=period.end.unwrap_or(i64::MAX);
    let mut metrics = Vec::new();
    let mut previous = Usage::default();
    for UsageSample { time, usage } in api.daemon.history.usage_samples(&id) {
        let seconds = time / 1000;
        if wanted_seconds.contains(&seconds) {
            metrics.push(Metric {
                timestamp: timestamp(time),
                timestamp_unix: seconds,
                cpu_count: record.cpus,
                cpu_used_pct: cpu_percent(&previous, &usage, record.cpus),
                mem_used: usage.memory_used,
                mem_total: usage.memory_total,
                mem_cache: usage.memory_cached,
                disk_used: usage.disk_used,
                disk_total: usage.disk_total,
            });
        }
        previous = usage;
    }
    Ok(Json(metrics))
}

/// How busy all CPUs were between two samples, rounded to two decimals.
fn cpu_percent(previous: &Usage, current: &Usage, cpus: u32) -> f64 {
    let total_seconds = current.uptime.saturating_sub(previous.uptime).as_secs_f64() * f64::from(cpus);
    let idle_seconds = current.idle.saturating_sub(previous.idle).as_secs_f64();
    let busy_share = (total_seconds - idle_seconds).max(0.0) / total_seconds.max(0.01);
    (busy_share * 10_000.0).round() / 100.0
}
