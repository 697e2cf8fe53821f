//! The two ways in which other parts of the daemon follow a sandbox's life.

use std::path::Path;
use std::sync::Arc;

use super::record::SandboxRecord;
use super::state::{Cause, State};
use crate::daemon::refusal::Result;

/// One transition. The database already shows it.
pub(crate) struct Event {
    pub from: State,
    pub cause: Cause,
    /// The sandbox's record before the transition.
    pub before: Arc<SandboxRecord>,
    /// The sandbox's record, in its new state.
    pub record: Arc<SandboxRecord>,
}

impl Event {
    /// Whether the transition stored a snapshot of the sandbox.
    pub(in crate::daemon) fn has_new_snapshot(&self) -> bool {
        self.record.state.snapshot().is_some_and(|number| Some(number) != self.from.snapshot())
    }
}

pub(crate) trait Listener: Send + Sync {
    /// Called in the sandbox's task, so one sandbox's events come in order. It must not wait for anything.
    fn on_event(&self, event: &Event);
}

/// Keeps a sandbox that other hosts know of from running twice, and from coming back after its end.
///
/// The calls are made in the sandbox's task, and may block.
pub(in crate::daemon) trait Fence: Send + Sync {
    /// Called before a VM is restored. Fails unless the sandbox is certainly this host's.
    fn confirm_ownership(&self, record: &SandboxRecord) -> Result<()>;

    /// Makes `dir` with the sandbox's snapshot, which this host does not have.
    fn fetch_snapshot(&self, record: &SandboxRecord, dir: &Path) -> Result<()>;

    /// Called before a sandbox ends for `cause`, so that no copy of it outlives it.
    fn release(&self, record: &SandboxRecord, cause: Cause) -> Result<()>;
}
