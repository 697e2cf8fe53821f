//! The routes for the daemon's health, its Prometheus metrics, and garbage collection.

use axum::extract::State;
use axum::response::IntoResponse;

use super::ApiState;
use super::extract::Json;
use super::sandboxes::exact_state;
use crate::daemon::Result;
use crate::lock;
use crate::schema::host::{Collected, Health};
use crate::schema::sandboxes::State as SandboxState;

pub(super) async fn health() -> Json<Health> {
    Json(Health { status: "ok".into(), version: env!("CARGO_PKG_VERSION").into() })
}

pub(super) async fn collect_garbage(State(api): ApiState) -> Result<Json<Collected>> {
    let local = api.daemon.collect_garbage().await?;
    let stray_layers = match &api.daemon.replication {
        Some(replication) => replication.collect_garbage().await?,
        None => 0,
    };
    Ok(Json(Collected { lost_sandboxes: local.lost_sandboxes, stray_folders: local.folders, stray_layers }))
}

pub(super) async fn metrics(State(api): ApiState) -> impl IntoResponse {
    let daemon = &api.daemon;
    let sandboxes = daemon.sandboxes.all();
    let mut metrics = Metrics::default();

    metrics.family("sandboxes", "gauge", "Sandboxes, by state.");
    for state in [SandboxState::Running, SandboxState::Paused, SandboxState::Suspended, SandboxState::Lost] {
        let count = sandboxes.iter().filter(|record| exact_state(record) == state).count();
        metrics.sample(&format!("sandboxes{{state=\"{state}\"}}"), count as u64);
    }

    let in_memory = sandboxes.iter().filter(|record| record.state.has_vm());
    let memory_bytes = in_memory.map(|record| u64::from(record.memory_mib) << 20).sum();
    metrics.gauge("guest_memory_bytes", "The memory that guests may use.", memory_bytes);

    let snapshots = daemon.catalog.snapshots.count();
    metrics.gauge("snapshots", "Tenants' snapshots.", snapshots as u64);

    let creates = daemon.history.creates();
    metrics.counter("creates_total", "Sandboxes created or forked.", creates);

    if let Some(replication) = &daemon.replication {
        let mut unstored = 0;
        for record in &sandboxes {
            if record.state.snapshot().is_some() && !replication.ownership.upload_status(&record.id).is_done()
            {
                unstored += 1;
            }
        }
        metrics.gauge("unstored_sandboxes", "Sandboxes whose last snapshot the store lacks.", unstored);

        let queued = replication.backlog_len() as u64;
        metrics.gauge(
            "unstored_changes",
            "Kills, and changes to other records, that the store lacks.",
            queued,
        );

        let layers_sent = replication.layers_uploaded();
        metrics.counter("layers_sent_total", "Layers sent to the store.", layers_sent);
    }

    metrics.family("http_responses_total", "counter", "HTTP responses, by status.");
    for (status, count) in lock(&api.response_counts).iter() {
        metrics.sample(&format!("http_responses_total{{code=\"{status}\"}}"), *count);
    }
    ([("content-type", "text/plain; version=0.0.4")], metrics.text)
}

/// Writes Prometheus's text format. Every name gets the prefix `sandboxd_`.
#[derive(Default)]
struct Metrics {
    text: String,
}

impl Metrics {
    fn family(&mut self, name: &str, kind: &str, help: &str) {
        self.text += &format!("# HELP sandboxd_{name} {help}\n# TYPE sandboxd_{name} {kind}\n");
    }

    fn sample(&mut self, name_and_labels: &str, value: u64) {
        self.text += &format!("sandboxd_{name_and_labels} {value}\n");
    }

    fn gauge(&mut self, name: &str, help: &str, value: u64) {
        self.family(name, "gauge", help);
        self.sample(name, value);
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.family(name, "counter", help);
        self.sample(name, value);
    }
}
