//! Puts an entry in words. This is done when the entry is read, so the words are not stored.

use crate::schema::history::{Cause, Details, Level, Outcome, Run, StateChange};
use crate::schema::network::AuditEntry;
use crate::schema::sandboxes::State;

pub(super) fn level(details: &Details) -> Level {
    match details {
        Details::State(change) => match change.cause {
            Cause::VmExited | Cause::DaemonCrashed | Cause::RemovalFailed => Level::Error,
            Cause::HostMemory | Cause::Lost => Level::Warn,
            _ => Level::Info,
        },
        Details::Command(run) | Details::Cell(run) => match run.outcome {
            None | Some(Outcome::Ok | Outcome::Disconnected) => Level::Info,
            Some(Outcome::Exited) if run.exit_code == Some(0) => Level::Info,
            Some(Outcome::OutOfMemory) => Level::Error,
            Some(Outcome::Exited | Outcome::Signalled | Outcome::TimedOut | Outcome::Error) => Level::Warn,
        },
        Details::Network { decision } if decision.allowed => Level::Info,
        Details::Network { .. } | Details::Omitted { .. } => Level::Warn,
    }
}

pub(super) fn message(details: &Details) -> String {
    match details {
        Details::State(change) => describe_change(change),
        Details::Command(run) => match run.pid {
            Some(pid) => describe_run(&format!("command {pid}"), run),
            None => describe_run("command", run),
        },
        Details::Cell(run) => describe_run("cell", run),
        Details::Network { decision } => describe_decision(decision),
        Details::Omitted { count } => format!("{count} entries came too fast, and were left out"),
    }
}

/// Why a sandbox changed, in one line that can follow "as".
pub(crate) fn describe_cause(change: &StateChange) -> String {
    let cause = cause_alone(change.cause);
    match change.detail.as_deref().and_then(|detail| detail.lines().next()) {
        Some(detail) => format!("{cause}: {}", detail.trim_end_matches("; its last words:")),
        None => cause.into(),
    }
}

fn cause_alone(cause: Cause) -> &'static str {
    match cause {
        Cause::Killed => "it was killed",
        Cause::Timeout => "its timeout passed",
        Cause::Retention => "its retention ran out",
        Cause::Lost => "it had been lost",
        Cause::VmExited => "its VM ended",
        Cause::DaemonStopped => "the daemon stopped or the node was drained",
        Cause::DaemonCrashed => "its last daemon did not store it",
        Cause::HostMemory => "the host was short of memory",
        Cause::RemovalFailed => "its removal failed",
        Cause::Created
        | Cause::Paused
        | Cause::Resumed
        | Cause::Suspended
        | Cause::Checkpoint
        | Cause::Snapshot
        | Cause::RolledBack
        | Cause::Settings
        | Cause::NetworkRules
        | Cause::Adopted
        | Cause::Moved => "a caller asked for it",
        Cause::Other => "of a cause that this release does not know",
    }
}

fn describe_change(change: &StateChange) -> String {
    let state = &change.state;
    let point = change.point.as_deref().unwrap_or_default();
    match change.cause {
        Cause::Created => match &change.fork_of {
            Some(parent) => format!("created as a fork of {parent}"),
            None => format!("created from {}", change.template),
        },
        Cause::Paused | Cause::Suspended => state.to_string(),
        Cause::Resumed if *state == State::Paused => "restored, and left paused".into(),
        Cause::Resumed => "resumed".into(),
        Cause::Checkpoint => format!("stored the checkpoint {point}"),
        Cause::RolledBack => format!("rolled back to {point}"),
        Cause::Snapshot => format!("stored the snapshot {point}"),
        Cause::Settings if *state == State::Suspended => "its timeout or retention was set".into(),
        Cause::Settings => format!("set to time out at {}", change.end_at),
        Cause::NetworkRules => "its network rules changed".into(),
        Cause::Adopted => "adopted by a new daemon".into(),
        Cause::Moved => "moved to another node".into(),
        // The entry of the loss has the kernel's last words.
        Cause::Lost | Cause::HostMemory => format!("{state}, as {}", describe_cause(change)),
        cause => match &change.detail {
            Some(detail) => format!("{state}, as {}: {detail}", cause_alone(cause)),
            None => format!("{state}, as {}", cause_alone(cause)),
        },
    }
}

fn describe_run(subject: &str, run: &Run) -> String {
    let what = match run.outcome {
        None => "started".into(),
        Some(Outcome::Exited) => format!("exited with {}", run.exit_code.unwrap_or_default()),
        Some(Outcome::Signalled) => format!("was ended by signal {}", run.signal.unwrap_or_default()),
        Some(Outcome::OutOfMemory) => "ran out of memory and was killed".into(),
        Some(Outcome::TimedOut) => "timed out".into(),
        Some(Outcome::Ok) => "finished".into(),
        Some(Outcome::Error) => format!("failed ({})", run.error.as_deref().unwrap_or_default()),
        Some(Outcome::Disconnected) => "was disconnected".into(),
    };
    let mut message = format!("{subject} {what}");
    if let Some(duration) = run.duration_ms {
        message += &format!(" after {}.{:03} s", duration / 1000, duration % 1000);
    }
    if let Some(text) = &run.text {
        message += &format!(": {text}");
    }
    message
}

fn describe_decision(decision: &AuditEntry) -> String {
    let verdict = if decision.allowed { "allowed" } else { "denied" };
    let action = decision.method.as_deref().unwrap_or(&decision.kind);
    let port = decision.port.map(|port| format!(":{port}")).unwrap_or_default();
    let path = decision.path.as_deref().unwrap_or_default();
    let mut message = format!("{verdict} {action} {}{port}{path}: {}", decision.host, decision.reason);
    if let Some(omitted) = decision.omitted {
        message += &format!(" ({omitted} earlier decisions came too fast, and were left out)");
    }
    message
}
