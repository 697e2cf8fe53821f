//! What the daemon knows of a sandbox: stored, and live.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::sync::{Arc, Mutex};

use guest_kernel::wire::Usage;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, RwLock, watch};

use super::lifecycle::WOKEN_SECONDS;
use super::remote::Delivery;
use super::store::Record;
use super::{Egress, after, now};
use crate::{Sandbox, lock};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    Running,
    /// In memory, with its CPUs stopped.
    Paused,
    /// In files.
    Suspended,
    /// Its VM ended with no checkpoint to go back to.
    Lost,
}

/// Times are in milliseconds since 1970.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SandboxRecord {
    pub id: String,
    pub tenant: String,
    pub template: String,
    pub cpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    pub metadata: BTreeMap<String, String>,
    /// For commands that name none.
    pub user: Option<String>,
    pub workdir: Option<String>,

    pub access_token: String,
    pub egress: Egress,
    pub ingress: Ingress,

    pub auto_pause: bool,
    pub auto_resume: bool,
    pub retention_seconds: Option<u32>,
    pub checkpoint_seconds: Option<u32>,
    /// The caller's key for the create, and a hash of what it asked for.
    pub idempotency: Option<(String, String)>,

    pub state: State,
    pub started: i64,
    pub ends: i64,
    /// When it was last suspended.
    pub suspended: i64,
    /// The number of its snapshot: where it goes on from, or goes back to.
    pub stored: Option<u64>,
    /// Suspended by the daemon's own stop, with the state to come back in.
    pub resume_as: Option<State>,
    /// Why it was lost, or went back to its checkpoint.
    pub mishap: Option<String>,
    /// That of its entry in the ledger, once it has one.
    pub epoch: Option<u64>,
}

/// Who may reach its ports.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Ingress {
    /// Without one, anyone who knows the sandbox's id.
    pub token: Option<String>,
    /// The Host header that its servers see.
    pub host: Option<String>,
}

impl Record for SandboxRecord {
    const KIND: &'static str = "sandbox";
    const SEALED: bool = true;

    fn id(&self) -> &str {
        &self.id
    }
}

/// Its id.
impl std::fmt::Display for SandboxRecord {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.id)
    }
}

impl SandboxRecord {
    pub(crate) fn in_memory(&self) -> bool {
        matches!(self.state, State::Running | State::Paused)
    }

    /// For at least this many seconds more.
    pub(super) fn run_for(&mut self, seconds: u32) {
        (self.state, self.resume_as, self.ends) = (State::Running, None, self.ends.max(after(seconds)));
    }

    pub(super) fn may_have_entry(&self) -> bool {
        self.stored.is_some() || self.epoch.is_some()
    }

    /// Its VM is gone, so it is suspended at its checkpoint, or else lost.
    pub(super) fn lose_vm(&mut self, why: String) {
        self.state = if self.stored.is_some() { State::Suspended } else { State::Lost };
        (self.suspended, self.mishap) = (now(), Some(why));
    }

    /// Likewise, but it is to go on from there by itself.
    pub(super) fn outlive_crash(&mut self, why: &str) {
        let resume_as = Some(self.state).filter(|_| self.in_memory()).or(self.resume_as);
        if self.state != State::Lost {
            self.lose_vm(why.into());
        }
        self.resume_as = resume_as.filter(|_| self.state == State::Suspended);
        self.ends = self.ends.max(after(WOKEN_SECONDS));
    }

    /// The time for which we kept it from running does not count against it.
    pub(super) fn skip_downtime(&mut self) {
        if self.resume_as.is_some() {
            (self.ends, self.suspended) = (self.ends + (now() - self.suspended).max(0), now());
        }
    }

    /// When a suspended sandbox is removed.
    pub(crate) fn expires(&self) -> Option<i64> {
        let retention = self.retention_seconds.filter(|_| self.state == State::Suspended)?;
        Some(self.suspended + i64::from(retention) * 1000)
    }
}

#[derive(Default)]
pub(crate) struct Live {
    /// Held through each change of state, which puts racing ones in order.
    pub(super) operation: Mutex<()>,
    pub(super) vm: Mutex<Option<Arc<Sandbox>>>,
    /// Tells its supervisor to look again.
    pub(super) changed: Notify,
    pub(super) last_checkpoint: AtomicI64,
    /// Set once this node has no such sandbox. Should it come back, it gets another `Live`.
    pub(super) retired: AtomicBool,
    pub delivery: watch::Sender<Delivery>,
    /// Held while it moves to another node. Requests wait for that, and then follow it.
    pub moving: RwLock<()>,
    /// Taken when asked for, so that an idle guest stays asleep.
    pub samples: Mutex<VecDeque<(i64, Usage)>>,
}

impl Live {
    pub(super) fn is_retired(&self) -> bool {
        self.retired.load(Ordering::SeqCst)
    }

    pub(super) fn vm(&self) -> Option<Arc<Sandbox>> {
        lock(&self.vm).clone()
    }

    /// Ends the VM that it had, whoever else still refers to that.
    pub(super) fn replace_vm(&self, new: Option<Sandbox>) {
        let old = std::mem::replace(&mut *lock(&self.vm), new.map(Arc::new));
        old.inspect(|vm| vm.end());
    }
}
