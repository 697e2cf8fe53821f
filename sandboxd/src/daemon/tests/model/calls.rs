//! Makes the model's calls on a real daemon.

use std::sync::Arc;

use super::spec::{Answer, Call};
use crate::daemon::tests::host::{FOREVER_SECONDS, SECRET, TENANT};
use crate::daemon::tests::stand_in::{INJECTED, StandIn, memory_of};
use crate::daemon::{Daemon, Kind, Refusal, Result};
use crate::sandbox::Scope;

/// A snapshot in the catalog.
#[derive(Clone)]
pub(super) struct Saved {
    pub id: String,
    pub memory: u64,
}

pub(super) struct Outcome {
    pub answer: Answer,
    /// The id of the fork or the snapshot that the call made.
    pub made: Option<String>,
}

pub(super) fn is_vm_failure(refusal: &Refusal) -> bool {
    refusal.message == INJECTED || refusal.kind == Kind::Unreachable
}

#[derive(Clone)]
pub(super) struct Caller {
    pub daemon: Arc<Daemon>,
    pub vms: Arc<StandIn>,
    /// What a rollback goes back to.
    pub saved: Saved,
}

impl Caller {
    pub(super) async fn make(self, call: Call, id: String) -> Outcome {
        match self.try_to_make(call, &id).await {
            Ok(outcome) => outcome,
            Err(refusal) if is_vm_failure(&refusal) => Outcome { answer: Answer::VmFailed, made: None },
            Err(refusal) => Outcome { answer: Answer::Refused(refusal.kind), made: None },
        }
    }

    async fn try_to_make(&self, call: Call, id: &str) -> Result<Outcome> {
        let sandboxes = &self.daemon.sandboxes;
        match call {
            Call::Pause => sandboxes.pause(TENANT, id).await?,
            Call::Resume => _ = sandboxes.resume(TENANT, id, FOREVER_SECONDS).await?,
            Call::Suspend => sandboxes.suspend(TENANT, id, Scope::Flushed).await?,
            Call::Checkpoint => _ = sandboxes.checkpoint(TENANT, id).await?,
            Call::RollBack(_) => self.daemon.roll_back(TENANT, id, self.saved.id.clone()).await?,
            Call::Kill => sandboxes.kill(TENANT, id).await?,
            Call::Expire => sandboxes.set_timeout(TENANT, id, 0).await?,
            Call::Crash => self.vms.crash(id),
            Call::Snapshot => {
                let record = self.daemon.take_snapshot(TENANT, id, None, Scope::Flushed).await?;
                let memory = memory_of(&self.daemon.catalog.snapshots.open(&record)?)?;
                return Ok(Outcome { answer: Answer::Copied(memory), made: Some(record.id.clone()) });
            }
            Call::Fork => {
                let child = sandboxes.fork(TENANT, id, 1, FOREVER_SECONDS).await?.remove(0)?;
                let memory = self.vms.guests(&child.id)[0].memory;
                return Ok(Outcome { answer: Answer::Copied(memory), made: Some(child.id.clone()) });
            }
        }
        Ok(Outcome { answer: Answer::Done, made: None })
    }
}

/// How a run removes the tenant's secret.
#[derive(Clone, Copy)]
pub(super) enum SecretRemoval {
    /// As the API does.
    Correct,
    /// With a race: a sandbox that is still starting is not listed, and so keeps the secret.
    MissesStartingSandboxes,
}

impl SecretRemoval {
    pub(super) async fn remove(self, daemon: Arc<Daemon>) -> Result<()> {
        if let Self::Correct = self {
            return daemon.remove_secret(TENANT, SECRET.into()).await;
        }
        daemon.blocking(TENANT, |daemon| daemon.tenants.secrets.remove(TENANT, SECRET)).await?;
        for record in daemon.sandboxes.all() {
            if let Some(handle) = daemon.sandboxes.handle(&record.id) {
                handle.call_unless_gone(|sandbox| sandbox.refresh_access()).await?;
            }
        }
        Ok(())
    }
}
