//! One sandbox, as its task sees it. Each operation acts on the VM, and then commits one transition.

mod checkpoints;
mod duties;
mod existence;
mod memory;
mod settings;

use std::path::PathBuf;
use std::sync::Arc;

use tokio::time::Instant;

pub(in crate::daemon) use self::checkpoints::Checkpoint;
use super::context::{Context, Services};
use super::handle::Handle;
use super::hooks::Event;
use super::record::{SandboxRecord, not_found};
use super::state::Cause;
use super::vm::Vm;
use crate::daemon::clock::now;
use crate::daemon::database::Survive;
use crate::daemon::refusal::Result;
use crate::daemon::tenants::Threads;

/// Only the sandbox's task has this, so no two operations overlap. Operations may block.
pub(in crate::daemon) struct Managed {
    context: Arc<Context>,
    handle: Handle,
    /// When the VM started, or when a checkpoint was last tried.
    last_checkpoint: i64,
    /// When the database last refused to remove the record of this sandbox, which has otherwise ended.
    removal_failed: Option<i64>,
    /// Set from an adoption until the daemon serves.
    is_timeout_held: bool,
    /// When the task may try again to act on a deadline or on the VM's end, after that failed.
    pub(super) retry_at: Option<Instant>,
}

impl Managed {
    pub(super) fn new(context: Arc<Context>, handle: Handle) -> Self {
        Self {
            context,
            handle,
            last_checkpoint: now(),
            removal_failed: None,
            is_timeout_held: false,
            retry_at: None,
        }
    }

    pub(in crate::daemon) fn record(&self) -> Arc<SandboxRecord> {
        self.handle.record()
    }

    pub(super) fn vm(&self) -> Option<Arc<dyn Vm>> {
        self.handle.vm()
    }

    /// For a state that has a VM. The VM is missing only if the sandbox has been halted.
    pub(super) fn require_vm(&self) -> Result<Arc<dyn Vm>> {
        self.vm().ok_or_else(|| not_found(&self.record().id))
    }

    fn services(&self) -> &Services {
        &self.context.services
    }

    pub(super) fn threads(&self) -> Arc<Threads> {
        Arc::clone(&self.services().threads)
    }

    pub(super) fn is_daemon_stopping(&self) -> bool {
        self.services().admission.is_stopping()
    }

    fn dir(&self) -> PathBuf {
        self.services().dir.join(&self.record().id)
    }

    pub(in crate::daemon) fn snapshot_dir(&self, number: u64) -> PathBuf {
        self.dir().join(number.to_string())
    }

    /// Stores `next`, which is the record after `cause`, and then announces it. If this fails, nothing has changed.
    fn commit(&self, cause: Cause, next: SandboxRecord, survive: Survive) -> Result<Arc<SandboxRecord>> {
        let table = &self.services().table;
        let next = if next.state.is_listed() {
            table.put(next, survive)?
        } else {
            table.remove(&next.id, survive)?;
            Arc::new(next)
        };
        self.announce(cause, Arc::clone(&next));
        Ok(next)
    }

    /// Every transition passes through here.
    fn announce(&self, cause: Cause, next: Arc<SandboxRecord>) {
        self.services().admission.settle(&next.id, next.claim());
        // Listeners hear first, so that nobody who reads the new state finds a listener behind.
        let before = self.record();
        self.context.emit(&Event { from: before.state, cause, before, record: Arc::clone(&next) });
        self.handle.publish(next);
    }
}
