//! Finds what a name or the start of an id means. The daemon's routes take only whole ids.

use super::client::{Client, WithJson, escape};
use crate::cli::Failure;
use crate::cli::output::printable;
use crate::random;
use crate::schema::sandboxes::Sandbox;
use crate::schema::snapshots::Snapshot;

pub(super) const ALL_SANDBOXES: &str = "/v2/sandboxes?state=running,paused,lost";
pub(super) const EVEN_ENDED: &str = "/v2/sandboxes?state=running,paused,lost,ended";
const ENDED: &str = "/v2/sandboxes?state=ended";

fn is_named(sandbox: &Sandbox, name: &str) -> bool {
    sandbox.name.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(name.trim()))
}

fn starts_with(id: &str, typed: &str) -> bool {
    let prefix = typed.trim().to_ascii_lowercase();
    !prefix.is_empty() && id.starts_with(&prefix)
}

/// The ids of the sandboxes that `typed` could mean. A name comes before the start of an id.
pub(super) fn sandboxes_called(client: &Client, typed: &str) -> Result<Vec<String>, Failure> {
    // An older daemon ignores the parameter.
    let mut sandboxes = client.list::<Sandbox>(&format!("{ALL_SANDBOXES}&called={}", escape(typed)))?;
    if sandboxes.iter().any(|sandbox| is_named(sandbox, typed)) {
        sandboxes.retain(|sandbox| is_named(sandbox, typed));
    } else {
        sandboxes.retain(|sandbox| starts_with(&sandbox.connection.id, typed));
    }
    Ok(sandboxes.iter().map(|sandbox| sandbox.connection.id.clone()).collect())
}

pub(super) fn sandbox_named(client: &Client, name: &str) -> Result<Option<String>, Failure> {
    let sandboxes = client.list::<Sandbox>(&format!("{ALL_SANDBOXES}&called={}", escape(name)))?;
    Ok(sandboxes.iter().find(|sandbox| is_named(sandbox, name)).map(|sandbox| sandbox.connection.id.clone()))
}

/// Whether the daemon itself knows a snapshot by this name or id.
pub(super) fn is_snapshot(client: &Client, typed: &str) -> Result<bool, Failure> {
    Ok(!client.list::<Snapshot>(&format!("/snapshots?name={}", escape(typed)))?.is_empty())
}

pub(super) fn snapshots_starting_with(client: &Client, typed: &str) -> Result<Vec<String>, Failure> {
    let ids = client.list::<Snapshot>("/snapshots")?.into_iter().map(|snapshot| snapshot.id.clone());
    Ok(ids.filter(|id| starts_with(id, typed)).collect())
}

/// With no candidate, `typed` is left for the daemon to refuse.
pub(super) fn only(typed: &str, mut candidates: Vec<String>) -> Result<String, Failure> {
    if candidates.len() > 1 {
        let listed = printable(&candidates.join(" or "));
        return Err(format!("{:?} could mean {listed:.500}; give a whole id", typed.trim()).into());
    }
    Ok(candidates.pop().unwrap_or_else(|| typed.into()))
}

pub(super) fn sandbox_id(client: &Client, typed: &str) -> Result<String, Failure> {
    if random::is_id(typed.trim()) {
        return Ok(typed.trim().into());
    }
    only(typed, sandboxes_called(client, typed)?)
}

/// Like [`sandbox_id`], but if no sandbox is called so, it may be one that has ended: the last of that name.
pub(super) fn any_sandbox_id(client: &Client, typed: &str) -> Result<String, Failure> {
    if random::is_id(typed.trim()) {
        return Ok(typed.trim().into());
    }
    let existing = sandboxes_called(client, typed)?;
    // A name comes before the start of an id.
    if !existing.iter().all(|id| starts_with(id, typed)) {
        return only(typed, existing);
    }
    // An older daemon refuses to list ended sandboxes.
    let ended = client.list::<Sandbox>(&format!("{ENDED}&called={}", escape(typed))).unwrap_or_default();
    if let Some(last) = ended.iter().rfind(|sandbox| is_named(sandbox, typed)) {
        return Ok(last.connection.id.clone());
    }
    if !existing.is_empty() {
        return only(typed, existing);
    }
    let ids = ended.iter().map(|sandbox| sandbox.connection.id.clone());
    only(typed, ids.filter(|id| starts_with(id, typed)).collect())
}

/// The sandbox with this whole id, even if it is lost or has ended.
pub(super) fn describe_any(client: &Client, id: &str) -> Result<Option<WithJson<Sandbox>>, Failure> {
    let sandboxes = client.list::<Sandbox>(&format!("{EVEN_ENDED}&called={}", escape(id)))?;
    Ok(sandboxes.into_iter().find(|sandbox| sandbox.connection.id == id))
}

/// A name or an id by which the daemon knows the snapshot.
pub(super) fn snapshot(client: &Client, typed: &str) -> Result<String, Failure> {
    // Only a checkpoint's id has an `@`.
    if random::is_id(typed.trim()) || typed.contains('@') || is_snapshot(client, typed)? {
        return Ok(typed.into());
    }
    only(typed, snapshots_starting_with(client, typed)?)
}
