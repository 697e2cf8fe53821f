//! Health, metrics and housekeeping.

use std::fmt::Write;
use std::sync::atomic::Ordering;

use axum::extract::State as App;
use axum::response::IntoResponse;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use super::exchange::Json;
use crate::daemon::{Daemon, Result, State};
use crate::lock;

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
        let behind = plain(api.daemon.unfinished_errands().len() as u64);
        family(
            "unstored_changes",
            "gauge",
            "Kills, and changes to other records, that the store lacks.",
            behind,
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
