//! Makes entries of the lifecycle's events.

use super::queue::Pending;
use crate::daemon::labels::Labels;
use crate::daemon::lifecycle::{self, Event, SandboxRecord};
use crate::schema::history::{Cause, Details, Ended, StateChange};
use crate::schema::sandboxes::State;
use crate::schema::timestamp;

const MAX_DETAIL_BYTES: usize = 4096;
/// The labels of an ended sandbox are kept, in the order of their keys, while they fit in this.
const MAX_METADATA_BYTES: usize = 2048;

/// `None` for an event that callers cannot see.
pub(super) fn entry_of(event: &Event) -> Option<Pending> {
    let record = &event.record;
    let cause = cause_of(event)?;
    let change = change_of(record, cause);
    let end = (change.state == State::Ended).then(|| change.clone());
    let mut entry = Pending::new(&record.tenant, &record.id, Details::State(change));
    if let Some(change) = end {
        entry.ended = Some(Box::new(Ended {
            id: record.id.clone(),
            tenant: record.tenant.clone(),
            started: record.started,
            ended: entry.time,
            disk_mib: record.disk_mib,
            metadata: first_labels(&record.metadata),
            change,
        }));
    }
    Some(entry)
}

/// A snapshot changes no state, and so has no event.
pub(super) fn entry_of_snapshot(record: &SandboxRecord, snapshot: &str) -> Pending {
    let change = StateChange { point: Some(snapshot.into()), ..change_of(record, Cause::Snapshot) };
    Pending::new(&record.tenant, &record.id, Details::State(change))
}

/// `record` is the record after the change.
fn change_of(record: &SandboxRecord, cause: Cause) -> StateChange {
    let is_failure = matches!(
        cause,
        Cause::VmExited | Cause::DaemonCrashed | Cause::HostMemory | Cause::RemovalFailed | Cause::Lost
    );
    let head = &record.timeline.head;
    let point = head.checkpoint.as_ref().or(head.snapshot.as_ref());
    let parent = record.timeline.ancestors.first().filter(|parent| parent.by_fork && cause == Cause::Created);
    StateChange {
        state: state_after(record, cause),
        cause,
        detail: record.failure.as_deref().filter(|_| is_failure).map(shorten),
        point: point.filter(|_| matches!(cause, Cause::Checkpoint | Cause::RolledBack)).cloned(),
        fork_of: parent.map(|parent| parent.sandbox.clone()),
        name: record.name.clone(),
        template: record.template.clone(),
        cpu_count: record.cpus,
        memory_mib: record.memory_mib,
        started_at: timestamp(record.started),
        end_at: timestamp(record.ends),
    }
}

fn cause_of(event: &Event) -> Option<Cause> {
    use lifecycle::Cause::*;

    Some(match event.cause {
        Create | StartFailed | Load => return None,
        Kill | RetentionExpired if event.from.is_lost() => Cause::Lost,
        Started => Cause::Created,
        Pause => Cause::Paused,
        // A client that connects to a running sandbox at most extends its timeout.
        Resume if event.from.is_running() => return amendment(&event.before, &event.record),
        Resume => Cause::Resumed,
        Suspend => Cause::Suspended,
        Evacuate => Cause::DaemonStopped,
        Shed => Cause::HostMemory,
        Checkpoint => Cause::Checkpoint,
        RollBack => Cause::RolledBack,
        Amend => return amendment(&event.before, &event.record),
        Kill => Cause::Killed,
        TimeoutSuspend | TimeoutKill => Cause::Timeout,
        RetentionExpired => Cause::Retention,
        VmExited => Cause::VmExited,
        LoadAfterCrash => Cause::DaemonCrashed,
        Adopt => Cause::Adopted,
        Moved => Cause::Moved,
        RemovalFailed => Cause::RemovalFailed,
    })
}

/// What has been amended. `None` for the daemon's own bookkeeping.
fn amendment(before: &SandboxRecord, after: &SandboxRecord) -> Option<Cause> {
    if before.ends != after.ends || before.retention_seconds != after.retention_seconds {
        return Some(Cause::Settings);
    }
    // Rules have no `==`, but they have a stored form.
    let stored = |record: &SandboxRecord| serde_json::to_vec(&record.egress).ok();
    (stored(before) != stored(after)).then_some(Cause::NetworkRules)
}

fn state_after(record: &SandboxRecord, cause: Cause) -> State {
    match record.state {
        lifecycle::State::Starting | lifecycle::State::Running { .. } => State::Running,
        lifecycle::State::Paused { .. } => State::Paused,
        lifecycle::State::Suspended { .. } => State::Suspended,
        lifecycle::State::Lost => State::Lost,
        // A sandbox moves as files, and has not ended.
        lifecycle::State::Gone if cause == Cause::Moved => State::Suspended,
        lifecycle::State::Gone => State::Ended,
    }
}

/// Cuts out the middle of a long failure. Its start names the cause, and its end has the kernel's last words.
fn shorten(failure: &str) -> String {
    if failure.len() <= MAX_DETAIL_BYTES {
        return failure.into();
    }
    let half = MAX_DETAIL_BYTES / 2;
    let start = &failure[..failure.floor_char_boundary(half)];
    let end = &failure[failure.floor_char_boundary(failure.len() - half)..];
    format!("{start}…{end}")
}

fn first_labels(labels: &Labels) -> Labels {
    let mut kept = Labels::new();
    let mut room = MAX_METADATA_BYTES;
    for (key, value) in labels {
        if let Some(left) = room.checked_sub(key.len() + value.len() + 1) {
            room = left;
            kept.insert(key.clone(), value.clone());
        }
    }
    kept
}
