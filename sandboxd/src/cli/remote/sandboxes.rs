//! The commands that describe, change and remove sandboxes and snapshots.

use serde_json::Value;

use super::client::{Client, NoFields, WithJson, escape, sandbox_path};
use super::{FOREVER, names};
use crate::cli::output::{self, Printer, printable};
use crate::cli::{Failure, OWN_FAILURE, Progress, say};
use crate::schema::lifecycle::{Connect, Fork, Forked, Pause, Rollback};
use crate::schema::sandboxes::Sandbox;
use crate::schema::snapshots::{NewSnapshot, Snapshot};
use crate::template::builtin::Builtin;
use crate::{random, text};

/// Prints whatever the daemon answers, so no type is needed.
pub(super) fn inspect(client: &Client, id: &str) -> Result<(), Failure> {
    let sandbox: Value = match client.get(&sandbox_path(id)) {
        Ok(sandbox) => sandbox,
        // That route refuses a sandbox that is lost or has ended, as E2B's does.
        Err(refusal) => serde_json::to_value(names::describe_any(client, id).ok().flatten().ok_or(refusal)?)?,
    };
    Ok(output::line(output::escape_for_terminal(&format!("{sandbox:#}")))?)
}

/// Prints each entry as the daemon sends it. The end of a sandbox that has ended is told on stderr.
pub(super) fn audit(client: &Client, id: &str) -> Result<(), Failure> {
    let entries: Vec<Value> = client.get(&format!("{}/audit", sandbox_path(id)))?;
    for entry in entries {
        output::json_line(&entry)?;
    }
    if let Ok(Some(sandbox)) = names::describe_any(client, id)
        && let (Some(time), Some(cause)) = (&sandbox.ended_at, &sandbox.end_message)
    {
        say(&printable(&format!("the sandbox ended at {time}, as {cause}")));
    }
    Ok(())
}

pub(super) fn pause(client: &Client, id: &str) -> Result<(), Failure> {
    let _progress = Progress::spinning("pausing");
    client.act(&format!("{}/pause-in-memory", sandbox_path(id)), &NoFields {})
}

/// Warns if the daemon has an object store that does not hold the sandbox yet.
pub(super) fn suspend(client: &Client, id: &str, disk_only: bool) -> Result<(), Failure> {
    let progress = Progress::spinning("suspending");
    // E2B's API calls a suspend a pause.
    client.act(
        &format!("{}/pause", sandbox_path(id)),
        &Pause { memory: Some(!disk_only), ..Pause::default() },
    )?;
    drop(progress);
    if let Ok(sandbox) = client.get::<Sandbox>(&sandbox_path(id))
        && sandbox.stored == Some(false)
    {
        let why = printable(sandbox.store_error.as_deref().unwrap_or("it is still being sent"));
        say(&format!("it is suspended on its host, but not yet stored: {why}"));
    }
    Ok(())
}

pub(super) fn resume(client: &Client, id: &str, reboot: bool) -> Result<(), Failure> {
    let _progress = Progress::spinning("resuming");
    client.act(
        &format!("{}/connect", sandbox_path(id)),
        &Connect { memory: Some(!reboot), ..Connect::default() },
    )
}

pub(super) fn snapshot(
    client: &Client,
    out: &Printer,
    id: &str,
    name: Option<String>,
) -> Result<(), Failure> {
    let request = NewSnapshot { name, ..NewSnapshot::default() };
    let progress = Progress::spinning("storing");
    let snapshot: WithJson<Snapshot> = client.post(&format!("{}/snapshots", sandbox_path(id)), &request)?;
    drop(progress);
    Ok(out.either(&snapshot, printable(&snapshot.id))?)
}

pub(super) fn roll_back(client: &Client, id: &str, snapshot: &str) -> Result<(), Failure> {
    let snapshot = names::snapshot(client, snapshot)?;
    let _progress = Progress::spinning("rolling back");
    client.act(&format!("{}/rollback", sandbox_path(id)), &Rollback { snapshot })
}

/// Prints the copies that were made, and then fails if any copy failed.
pub(super) fn fork(
    client: &Client,
    out: &Printer,
    id: &str,
    count: u32,
    timeout: Option<u32>,
) -> Result<(), Failure> {
    let timeout = timeout.filter(|&seconds| seconds > 0).unwrap_or(FOREVER);
    let request = Fork { count: Some(count), timeout: Some(timeout), ..Fork::default() };
    let progress = Progress::spinning("forking");
    let copies: WithJson<Vec<Forked>> = client.post(&format!("{}/fork", sandbox_path(id)), &request)?;
    drop(progress);

    if out.json {
        output::json_line(&copies)?;
    }
    let mut problems = Vec::new();
    for copy in copies.iter() {
        match copy {
            Forked::Sandbox(sandbox) if !out.json => output::line(&sandbox.id)?,
            Forked::Sandbox(_) => {}
            Forked::Error(problem) => problems.push(problem),
        }
    }
    if let Some(problem) = problems.first() {
        return Err(problem.message.as_str().into());
    }
    Ok(())
}

/// Tries every id, even after a failure. With `force`, one that does not exist is no failure. Returns the exit code.
pub(super) fn remove(client: &Client, ids: &[String], force: bool) -> u8 {
    let mut code = 0;
    for typed in ids {
        let Err(error) = what_to_remove(client, typed).and_then(|id| remove_one(client, &id)) else {
            continue;
        };
        let why = text::explain(&*error);
        if !(force && why.ends_with("was not found")) {
            say(&why);
            code = OWN_FAILURE;
        }
    }
    code
}

fn what_to_remove(client: &Client, typed: &str) -> Result<String, Failure> {
    if random::is_id(typed.trim()) {
        return Ok(typed.into());
    }
    let mut candidates = names::sandboxes_called(client, typed)?;
    // Snapshots and templates are named within one tenant.
    if client.scope.all_tenants {
        return names::only(typed, candidates);
    }
    let is_name = !candidates.is_empty() && names::sandbox_named(client, typed)?.is_some();
    let is_template = Builtin::reserving(typed).is_none()
        && client.get::<Value>(&format!("/templates/aliases/{}", escape(typed))).is_ok();
    if is_template || names::is_snapshot(client, typed)? {
        if candidates.is_empty() {
            return Ok(typed.into());
        }
        candidates
            .push(format!("the snapshot or template {0}, whose full name is {0}:default", typed.trim()));
    } else if !is_name {
        candidates.extend(names::snapshots_starting_with(client, typed)?);
    }
    names::only(typed, candidates)
}

fn remove_one(client: &Client, id: &str) -> Result<(), Failure> {
    // The API removes a snapshot as it does a template.
    client
        .delete(&sandbox_path(id))
        .or_else(|error| client.delete(&format!("/templates/{}", escape(id))).map_err(|_| error))
}
