//! The routes for what sandboxes use of the host. `usage` has E2B's route, which asks the guest.

use axum::extract::{Path, State};
use axum::response::Response;

use super::ApiState;
use super::extract::{Caller, Json, Query};
use super::paging::{Page, sort_key};
use super::sandboxes::exact_state;
use crate::daemon::{Daemon, Result, Sample, SandboxRecord};
use crate::schema::stats::{Stats, Usage};
use crate::schema::{Paging, timestamp};

pub(super) async fn list(
    State(api): ApiState,
    caller: Caller,
    Query(paging): Query<Paging>,
) -> Result<Response> {
    let mut records = api.daemon.sandboxes.all();
    records.retain(|record| caller.sees(&record.tenant) && record.state.has_vm());
    let page = Page::select(records, &paging, |record| sort_key(record.started, &record.id));
    api.daemon
        .blocking(&caller.tenant, move |daemon| Ok(page.respond(|record| measure(daemon, &record))))
        .await
}

pub(super) async fn get(State(api): ApiState, caller: Caller, Path(id): Path<String>) -> Result<Json<Stats>> {
    let record = api.daemon.sandboxes.find_even_if_lost(&caller.tenant, &id)?;
    let samples = api.daemon.meter.samples(&id).into_iter().map(describe).collect();
    Ok(Json(Stats { samples: Some(samples), ..measure(&api.daemon, &record) }))
}

fn measure(daemon: &Daemon, record: &SandboxRecord) -> Stats {
    Stats {
        id: record.id.clone(),
        name: record.name.clone(),
        tenant: record.tenant.clone(),
        status: exact_state(record),
        started_at: timestamp(record.started),
        cpu_count: record.cpus,
        memory_mib: record.memory_mib,
        disk_mib: record.disk_mib,
        usage: daemon.meter.read(record).map(describe),
        samples: None,
    }
}

fn describe(Sample { time, consumption, rates }: Sample) -> Usage {
    Usage {
        timestamp: timestamp(time),
        cpu_percent: rates.cpu_percent.map(|percent| (percent * 10.0).round() / 10.0),
        cpu_seconds: consumption.cpu_time.map(|time| time.as_secs_f64()),
        memory_bytes: consumption.memory_bytes,
        disk_bytes: consumption.disk_bytes,
        received_bytes: consumption.received_bytes,
        sent_bytes: consumption.sent_bytes,
        received_bytes_per_second: rates.received_bytes_per_second.round(),
        sent_bytes_per_second: rates.sent_bytes_per_second.round(),
    }
}
