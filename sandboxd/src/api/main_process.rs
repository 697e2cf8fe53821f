//! Kills a sandbox once its main process has ended, as `run -d --rm` asks.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use axum::extract::{Path, State};
use axum::http::StatusCode;
use guest_kernel::wire::{Reply, Request};
use tokio::task::JoinSet;

use super::extract::{Caller, Json};
use super::guest::{Channel, Frame};
use super::{Api, ApiState};
use crate::daemon::{Kind, Result, SandboxRecord};
use crate::lock;
use crate::schema::sandboxes::MainProcess;

pub(super) async fn set(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
    Json(request): Json<MainProcess>,
) -> Result<StatusCode> {
    api.daemon.sandboxes.set_main_pid(&caller.tenant, &id, request.pid).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// The task that waits for each running sandbox's main process. Dropping a set ends its task.
#[derive(Default)]
pub(super) struct MainProcesses(Mutex<BTreeMap<String, JoinSet<()>>>);

impl MainProcesses {
    /// Call it after each change of a sandbox, as the last wait may have been on another VM.
    pub(super) fn follow(&self, api: &Arc<Api>, record: &Arc<SandboxRecord>) {
        let Some(pid) = record.main_pid else { return };
        let mut waits = lock(&self.0);
        waits.remove(&record.id);
        if record.state.is_running() {
            let wait = waits.entry(record.id.clone()).or_default();
            wait.spawn_on(kill_after_exit(Arc::clone(api), Arc::clone(record), pid), &api.runtime);
        }
    }
}

async fn kill_after_exit(api: Arc<Api>, record: Arc<SandboxRecord>, pid: u32) {
    match wait_for_exit(&api, &record, pid).await {
        // The connection is lost when the sandbox leaves memory.
        Err(refusal) if refusal.kind != Kind::NotFound => {}
        // A failure means that the sandbox has ended already.
        _ => _ = api.daemon.sandboxes.kill(&record.tenant, &record.id).await,
    }
}

async fn wait_for_exit(api: &Api, record: &Arc<SandboxRecord>, pid: u32) -> Result<()> {
    let mut channel = Channel::open(api, record).await?;
    channel.request(&Request::Attach { pid }).await?;
    while !matches!(channel.next_frame().await?, Frame::Reply(Reply::Exited(_))) {}
    Ok(())
}
