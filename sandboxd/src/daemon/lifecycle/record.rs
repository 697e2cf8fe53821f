//! What the daemon knows of a sandbox.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::egress::Egress;
use super::state::{Cause, State};
use super::timeline::{Ancestor, Place, Timeline};
use crate::daemon::admission::{Claim, Usage};
use crate::daemon::clock::{self, millis};
use crate::daemon::database::{Record, Survive};
use crate::daemon::labels::Labels;
use crate::daemon::mounts::MountRecord;
use crate::daemon::refusal::{Kind, Refusal, Result};
use crate::daemon::sizes::Sizes;
use crate::random;

/// The least time that a sandbox gets when traffic, a rollback or the recovery from a crash wakes it.
pub(super) const WAKE_SECONDS: u32 = 300;

/// A lost sandbox's record stays until its timeout, so that its owner can read the cause, but at least this long.
const MIN_LOST_SECONDS: u32 = 300;
/// A lost sandbox's record stays at most this long.
const MAX_LOST_SECONDS: u32 = 24 * 3600;

/// Times are in milliseconds since 1970.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SandboxRecord {
    pub id: String,
    /// Unique among the tenant's sandboxes on one host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub tenant: String,
    pub template: String,
    /// The template's ENTRYPOINT and CMD, which only a client ever runs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub entrypoint: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cmd: Vec<String>,
    pub cpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    pub metadata: Labels,
    /// The user for commands that name none.
    pub user: Option<String>,
    /// The working directory for commands that name none.
    pub workdir: Option<String>,

    pub access_token: String,
    pub egress: Egress,
    pub ingress: Ingress,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<PublishedPort>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<MountRecord>,
    /// The guest's command whose end kills the sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub main_pid: Option<u32>,

    /// Whether the timeout suspends the sandbox, rather than killing it.
    pub auto_pause: bool,
    /// Whether that suspend stores the disk alone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub auto_pause_drops_memory: bool,
    /// Whether traffic resumes the sandbox.
    pub auto_resume: bool,
    pub retention_seconds: Option<u32>,
    pub checkpoint_seconds: Option<u32>,
    /// How many of its last checkpoints the sandbox keeps. It always keeps the checkpoint that `state` names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keep_checkpoints: Option<u32>,
    pub idempotency: Option<Idempotency>,

    #[serde(flatten)]
    pub state: State,
    /// Whether the snapshot that `state` names lacks the memory.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_disk_only: bool,
    pub started: i64,
    /// When the timeout passes.
    pub ends: i64,
    /// Why the sandbox was lost, or went back to its checkpoint.
    #[serde(rename = "mishap")]
    pub failure: Option<String>,
    /// The fencing epoch of its entry in the ledger; `None` until the sandbox is first uploaded.
    pub epoch: Option<u64>,
    /// The name of its VM's worker, if that worker outlives the daemon.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worker: Option<String>,
    #[serde(default, skip_serializing_if = "Timeline::is_empty")]
    pub timeline: Timeline,
}

/// Who may reach a sandbox's ports.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Ingress {
    /// Without a token, the ports are open to anyone who knows the sandbox's id.
    pub token: Option<String>,
    /// The Host header that the sandbox's servers see.
    pub host: Option<String>,
    /// The ports whose servers speak TLS.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub https_ports: Vec<u16>,
    /// Whether a server that listens only on the guest's loopback is out of reach.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hides_localhost: bool,
}

/// An address of the host whose connections go to a port of the guest.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct PublishedPort {
    pub address: SocketAddr,
    pub port: u16,
}

/// Lets a caller repeat a create safely. Stored as an array of the two strings.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "[String; 2]", into = "[String; 2]")]
pub(crate) struct Idempotency {
    /// The hash of the caller's Idempotency-Key.
    pub key: String,
    pub request_hash: String,
}

impl From<[String; 2]> for Idempotency {
    fn from([key, request_hash]: [String; 2]) -> Self {
        Self { key, request_hash }
    }
}

impl From<Idempotency> for [String; 2] {
    fn from(idempotency: Idempotency) -> Self {
        [idempotency.key, idempotency.request_hash]
    }
}

impl Record for SandboxRecord {
    const KIND: &'static str = "sandbox";
    const IS_ENCRYPTED: bool = true;

    fn id(&self) -> &str {
        &self.id
    }
}

pub(crate) fn not_found(id: &str) -> Refusal {
    missing(id, "")
}

fn missing(id: &str, because: &str) -> Refusal {
    Kind::NotFound
        .because(format!("the sandbox {id:?} was not found{because}"))
        .in_e2b_words(format!("Sandbox {id:?} doesn't exist or you don't have access to it"))
}

/// What traffic for a sandbox that does not run is told. E2B's SDKs look for these words.
pub(crate) const NOT_RUNNING: &str = "The sandbox was not found";

impl SandboxRecord {
    /// A token begins with the sandbox's id, as older SDKs send nothing else to find the sandbox by.
    pub(in crate::daemon) fn new_access_token(id: &str) -> String {
        format!("{id}{}", random::token())
    }

    pub(crate) fn is_named(&self, name: &str) -> bool {
        self.name.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(name))
    }

    /// A copy in the state that `cause` leads to.
    pub(super) fn after(&self, cause: Cause) -> Result<Self> {
        let state = self.state.after(cause, clock::now()).ok_or_else(|| self.refusal())?;
        let mut next = Self { state, ..self.clone() };
        if !state.has_vm() {
            next.worker = None;
        }
        if self.state.has_vm() && matches!(cause, Cause::VmExited | Cause::LoadAfterCrash) {
            next.timeline.fall_back();
        }
        if state.is_lost() {
            next.extend_timeout(MIN_LOST_SECONDS);
            next.ends = next.ends.min(clock::after(MAX_LOST_SECONDS));
        }
        Ok(next)
    }

    /// What a caller hears who asks for something that the sandbox's state does not allow.
    pub(super) fn refusal(&self) -> Refusal {
        let id = &self.id;
        match self.state {
            State::Starting | State::Gone => not_found(id),
            State::Running { .. } => Kind::Conflict.because(format!("the sandbox {id} is running")),
            State::Paused { .. } | State::Suspended { .. } => {
                Kind::Conflict.because(format!("the sandbox {id} is already paused"))
            }
            State::Lost => {
                let why = self.failure.as_deref().unwrap_or_default();
                missing(id, &format!(", as it was lost: {why}"))
            }
        }
    }

    /// Moves the timeout so that at least `seconds` are left.
    pub(super) fn extend_timeout(&mut self, seconds: u32) {
        self.ends = self.ends.max(clock::after(seconds));
    }

    /// What a write of this record must survive. A sandbox that has no snapshot ends with its host anyway.
    pub(super) fn durability(&self) -> Survive {
        match self.state.snapshot() {
            Some(_) => Survive::HostCrash,
            None => Survive::DaemonCrash,
        }
    }

    pub(in crate::daemon) fn sizes(&self) -> Sizes {
        Sizes { cpus: self.cpus, memory_mib: self.memory_mib, disk_mib: self.disk_mib }
    }

    /// The numbers of the sandbox's folders: its current checkpoint's, and those of the checkpoints that it keeps.
    pub(in crate::daemon) fn folders(&self) -> BTreeSet<u64> {
        self.timeline.points.iter().filter_map(|point| point.folder).chain(self.state.snapshot()).collect()
    }

    /// Call it when `state` has a new snapshot.
    pub(super) fn let_go_of_old_checkpoints(&mut self) {
        self.timeline.keep_last(self.keep_checkpoints.unwrap_or(0), self.state.snapshot());
    }

    /// The timeline of a sandbox that begins at `place` in this sandbox's life.
    pub(in crate::daemon) fn timeline_of_child(&self, place: Place, by_fork: bool) -> Timeline {
        Timeline::descending_from(
            Ancestor { sandbox: self.id.clone(), place, by_fork },
            &self.timeline.ancestors,
        )
    }

    pub(super) fn set_disk_only(&mut self, is_disk_only: bool) {
        self.is_disk_only = is_disk_only;
        // A boot has no such process, which would otherwise count as its end.
        if is_disk_only {
            self.main_pid = None;
        }
    }

    /// Whether the sandbox is suspended, and will boot when it is resumed.
    pub(crate) fn awaits_boot(&self) -> bool {
        self.is_disk_only && self.state.suspended_since().is_some()
    }

    /// When a suspended sandbox is removed.
    pub(crate) fn expires(&self) -> Option<i64> {
        Some(self.state.suspended_since()? + millis(self.retention_seconds?))
    }

    /// What the sandbox counts for against the quotas while it has a VM.
    pub(super) fn claim_with_vm(&self) -> Claim {
        Claim { tenant: self.tenant.clone(), usage: Usage::of_one_vm(self.sizes()) }
    }

    /// What the sandbox counts for in its present state.
    pub(super) fn claim(&self) -> Claim {
        let usage = match self.state {
            State::Running { .. } | State::Paused { .. } => Usage::of_one_vm(self.sizes()),
            State::Suspended { .. } | State::Lost => Usage { sandboxes: 1, ..Usage::default() },
            // While a sandbox starts, its ticket counts for it.
            State::Starting | State::Gone => Usage::default(),
        };
        Claim { tenant: self.tenant.clone(), usage }
    }
}
