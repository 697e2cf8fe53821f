//! What the daemon remembers of each sandbox in memory only, and the log lines of its transitions.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use egressd::AuditRecord;
use guest_kernel::wire::Usage;

use super::clock::now;
use super::lifecycle::{Cause, Event, Listener};
use crate::lock;

// Both limits are for each sandbox.
pub(crate) const MAX_AUDIT_RECORDS: usize = 1000;
const MAX_USAGE_SAMPLES: usize = 720;

/// What a guest reported of its CPU, memory and disk.
#[derive(Clone, Copy)]
pub(crate) struct UsageSample {
    pub time: i64,
    pub usage: Usage,
}

/// Both lists have the oldest item first.
#[derive(Default)]
struct Recent {
    /// The gateway's decisions.
    audit: VecDeque<AuditRecord>,
    /// Taken only when a caller asks, so that an idle guest stays asleep.
    usage: VecDeque<UsageSample>,
}

#[derive(Default)]
pub(crate) struct History {
    /// Has an entry for each sandbox on this host, by its id.
    sandboxes: Mutex<BTreeMap<String, Recent>>,
    creates: AtomicU64,
}

pub(super) fn push_within<T>(limit: usize, list: &mut VecDeque<T>, item: T) {
    if list.len() >= limit {
        list.pop_front();
    }
    list.push_back(item);
}

impl History {
    pub(crate) fn add_audit_record(&self, record: &AuditRecord) {
        let mut record = record.clone();
        // A guest chooses the path, and a thousand long paths would add up.
        record.path = record.path.map(|path| path.chars().take(512).collect());
        record.reason = record.reason.chars().take(1024).collect();
        if let Some(recent) = lock(&self.sandboxes).get_mut(&record.sandbox) {
            push_within(MAX_AUDIT_RECORDS, &mut recent.audit, record);
        }
    }

    pub(crate) fn audit_records(&self, id: &str) -> Vec<AuditRecord> {
        lock(&self.sandboxes).get(id).map(|recent| recent.audit.clone().into()).unwrap_or_default()
    }

    pub(crate) fn add_usage_sample(&self, id: &str, usage: Usage) {
        if let Some(recent) = lock(&self.sandboxes).get_mut(id) {
            push_within(MAX_USAGE_SAMPLES, &mut recent.usage, UsageSample { time: now(), usage });
        }
    }

    pub(crate) fn usage_samples(&self, id: &str) -> Vec<UsageSample> {
        lock(&self.sandboxes).get(id).map(|recent| recent.usage.clone().into()).unwrap_or_default()
    }

    /// How many sandboxes this process has created, forks included.
    pub(crate) fn creates(&self) -> u64 {
        self.creates.load(Ordering::Relaxed)
    }
}

impl Listener for History {
    fn on_event(&self, event: &Event) {
        let id = &event.record.id;
        // A sandbox that is starting has an entry too, as its guest may use the network at once.
        if event.record.state.is_listed() || event.cause == Cause::Create {
            lock(&self.sandboxes).entry(id.clone()).or_default();
        } else {
            lock(&self.sandboxes).remove(id);
        }
        if event.cause == Cause::Started {
            self.creates.fetch_add(1, Ordering::Relaxed);
        }
        log(event);
    }
}

fn log(Event { from, cause, record, .. }: &Event) {
    let sandbox = &record.id;
    match cause {
        Cause::Started => {
            tracing::info!(sandbox, tenant = record.tenant, template = record.template, "created")
        }
        Cause::Suspend => tracing::info!(sandbox, cause = "a caller asked for it", "suspended"),
        Cause::TimeoutSuspend => tracing::info!(sandbox, cause = "its timeout passed", "suspended"),
        Cause::Evacuate => tracing::info!(sandbox, cause = "the daemon stops or is drained", "suspended"),
        Cause::Resume if !from.has_vm() => tracing::info!(sandbox, "restored"),
        Cause::RollBack => tracing::info!(sandbox, "restored"),
        Cause::Kill | Cause::RetentionExpired if from.is_lost() => {
            tracing::info!(sandbox, cause = "it had been lost", "killed")
        }
        Cause::Kill => tracing::info!(sandbox, cause = "a caller asked for it", "killed"),
        Cause::TimeoutKill => tracing::info!(sandbox, cause = "its timeout passed", "killed"),
        Cause::RetentionExpired => tracing::info!(sandbox, cause = "its retention ran out", "killed"),
        Cause::Moved => tracing::info!(sandbox, "now belongs to another node"),
        Cause::VmExited => tracing::warn!(sandbox, why = record.failure, "its VM has ended"),
        Cause::LoadAfterCrash if from.has_vm() => {
            tracing::warn!(sandbox, why = record.failure, "its VM ended while no daemon ran")
        }
        Cause::Adopt => tracing::info!(sandbox, "adopted"),
        Cause::Shed => tracing::warn!(sandbox, "suspended, as the host is short of memory"),
        Cause::Create
        | Cause::StartFailed
        | Cause::Pause
        | Cause::Resume
        | Cause::Checkpoint
        | Cause::Amend
        | Cause::Load
        | Cause::LoadAfterCrash
        | Cause::RemovalFailed => tracing::debug!(sandbox, ?cause, ?from, to = ?record.state, "changed"),
    }
}
