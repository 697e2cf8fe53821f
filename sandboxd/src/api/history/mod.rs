//! The routes that read the stored history, and the taps that see commands and cells on their way to a guest.

mod cells;
mod commands;
mod e2b_logs;
mod ended;
mod merging;
mod tunnel;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use tokio::time::{Instant, timeout_at};

pub(super) use self::cells::CellTap;
pub(super) use self::commands::CommandTap;
pub(super) use self::e2b_logs::{logs, logs_v2};
pub(super) use self::ended::{describe_ended, explain_end};
pub(super) use self::tunnel::TappedAgent;
use super::extract::{Caller, Json, Query};
use super::{Api, ApiState};
use crate::daemon::{Journal, Key, Kind, MAX_AUDIT_RECORDS, Result, Selection, not_found};
use crate::schema::history::{Details, Entry, HistoryQuery, KINDS, MAX_ENTRIES, MAX_WAIT_SECONDS, Page};
use crate::schema::network::AuditEntry;

const DEFAULT_LIMIT: usize = 100;

fn journal(api: &Api) -> Result<&Arc<Journal>> {
    let why = "this daemon keeps no history, as it runs with --history off";
    api.daemon.journal.as_ref().ok_or_else(|| Kind::Unsupported.because(why))
}

/// The tenant that has this sandbox, or has had it.
pub(super) async fn owner_of(api: &Api, caller: &Key, id: &str) -> Result<Option<String>> {
    match (api.daemon.sandboxes.get(id), &api.daemon.journal) {
        (Some(record), _) => Ok(Some(record.tenant.clone())),
        (None, Some(journal)) => journal.tenant_of(&caller.tenant, id).await,
        (None, None) => Ok(None),
    }
}

/// Fails unless the caller's tenant has this sandbox, or has had it. Another tenant's is one that does not exist.
async fn check_owner(api: &Api, caller: &Key, id: &str) -> Result<()> {
    if owner_of(api, caller, id).await?.as_ref() != Some(&caller.tenant) {
        return Err(not_found(id));
    }
    Ok(())
}

/// Selects the entries of the caller's sandbox `id`.
fn of_sandbox(caller: &Key, id: &str) -> Selection {
    Selection { tenant: Some(caller.tenant.clone()), sandbox: Some(id.into()), ..Selection::default() }
}

pub(super) async fn of_one(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
    Query(query): Query<HistoryQuery>,
) -> Result<Json<Page<Entry>>> {
    check_owner(&api, &caller, &id).await?;
    read(&api, &caller, of_sandbox(&caller, &id), query).await.map(Json)
}

pub(super) async fn events(
    State(api): ApiState,
    caller: Caller,
    Query(query): Query<HistoryQuery>,
) -> Result<Json<Page<Entry>>> {
    let selection = Selection { tenant: caller.only_tenant(), ..Selection::default() };
    read(&api, &caller, selection, query).await.map(Json)
}

async fn read(api: &Api, caller: &Key, selection: Selection, query: HistoryQuery) -> Result<Page<Entry>> {
    let journal = journal(api)?;
    let deadline = deadline_of(&query);
    let mut selection = narrow(selection, query)?;
    let Some(deadline) = deadline else { return journal.entries(&caller.tenant, selection).await };
    let mut follower = journal.follow(&caller.tenant)?;
    loop {
        let page = journal.written_entries(&caller.tenant, selection.clone()).await?;
        if !page.entries.is_empty() || page.more || timeout_at(deadline, follower.wait()).await.is_err() {
            return Ok(page);
        }
        selection.after = Some(page.cursor);
    }
}

/// Until when a request waits for an entry. `None` if it does not wait.
fn deadline_of(query: &HistoryQuery) -> Option<Instant> {
    let seconds = query.wait.filter(|&seconds| seconds > 0 && query.limit != Some(0))?;
    Some(Instant::now() + Duration::from_secs(seconds.min(MAX_WAIT_SECONDS).into()))
}

fn narrow(selection: Selection, query: HistoryQuery) -> Result<Selection> {
    Ok(Selection {
        kinds: query.kinds.as_deref().filter(|list| !list.is_empty()).map(parse_kinds).transpose()?,
        after: query.after.filter(|cursor| !cursor.is_empty()),
        limit: query.limit.unwrap_or(DEFAULT_LIMIT).min(MAX_ENTRIES),
        ..selection
    })
}

fn parse_kinds(list: &str) -> Result<Vec<&'static str>> {
    let mut kinds = Vec::new();
    for name in list.split(',') {
        let Some(kind) = KINDS.into_iter().find(|kind| kind.eq_ignore_ascii_case(name.trim())) else {
            return Err(Kind::Invalid.because(format!("kinds must be among {}", KINDS.join(", "))));
        };
        if !kinds.contains(&kind) {
            kinds.push(kind);
        }
    }
    Ok(kinds)
}

/// The decisions in memory are complete, but reach back only to the daemon's start. The stored ones come before them.
pub(super) async fn audit(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
) -> Result<Json<Vec<AuditEntry>>> {
    check_owner(&api, &caller, &id).await?;
    let recent: Vec<_> = api.daemon.history.audit_records(&id).iter().map(AuditEntry::of).collect();
    let mut decisions = Vec::new();
    if let Some(journal) = &api.daemon.journal
        && recent.len() < MAX_AUDIT_RECORDS
    {
        let selection =
            Selection { kinds: Some(vec!["network"]), limit: MAX_AUDIT_RECORDS, ..of_sandbox(&caller, &id) };
        let stored = match journal.entries(&caller.tenant, selection).await {
            Ok(page) => page.entries,
            // The memory of a sandbox that still exists is worth showing by itself.
            Err(_) if api.daemon.sandboxes.get(&id).is_some() => Vec::new(),
            Err(refusal) => return Err(refusal),
        };
        let earliest_recent = recent.iter().map(|decision| &decision.time).min();
        for entry in stored {
            if let Details::Network { decision } = entry.details
                && earliest_recent.is_none_or(|earliest| decision.time < *earliest)
            {
                decisions.push(decision);
            }
        }
    }
    decisions.extend(recent);
    decisions.drain(..decisions.len().saturating_sub(MAX_AUDIT_RECORDS));
    Ok(Json(decisions))
}
