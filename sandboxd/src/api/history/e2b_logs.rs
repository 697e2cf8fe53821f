//! A sandbox's history in the shape of E2B's logs.

use std::collections::BTreeMap;

use axum::extract::{Path, State};
use serde::Serialize;

use super::{check_owner, journal, of_sandbox};
use crate::api::extract::{Caller, Json, Query};
use crate::api::{Api, ApiState};
use crate::daemon::{Key, Result, Selection};
use crate::schema::history::{
    Direction, Entry, Level, LogEntry, LogLine, Logs, LogsQuery, LogsQueryV2, LogsV2, MAX_ENTRIES,
};
use crate::text;

/// More than the store keeps of one sandbox.
const ALL_ENTRIES: usize = 10_000;

/// What E2B's command line expects in a line.
#[derive(Serialize)]
struct Line<'a> {
    level: Level,
    logger: &'static str,
    message: &'a str,
}

pub(in crate::api) async fn logs(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
    Query(query): Query<LogsQuery>,
) -> Result<Json<Logs>> {
    let mut entries = between(&api, &caller, &id, query.start, None).await?;
    entries.truncate(limit(query.limit));
    let mut logs = Vec::new();
    let mut log_entries = Vec::new();
    for entry in entries {
        let logger = entry.details.kind();
        let entry = log_entry(entry);
        let line = Line { level: entry.level, logger, message: &entry.message };
        let line = serde_json::to_string(&line).expect("plain data always encodes");
        logs.push(LogLine { timestamp: entry.timestamp.clone(), line });
        log_entries.push(entry);
    }
    Ok(Json(Logs { logs, log_entries }))
}

pub(in crate::api) async fn logs_v2(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
    Query(query): Query<LogsQueryV2>,
) -> Result<Json<LogsV2>> {
    let mut entries;
    if query.direction == Some(Direction::Backward) {
        entries = between(&api, &caller, &id, None, query.cursor).await?;
        entries.reverse();
    } else {
        entries = between(&api, &caller, &id, query.cursor, None).await?;
    }
    entries.retain(|entry| {
        query.level.is_none_or(|lowest| entry.level >= lowest)
            && query.search.as_ref().is_none_or(|text| entry.message.contains(text))
    });
    entries.truncate(limit(query.limit));
    Ok(Json(LogsV2 { logs: entries.into_iter().map(log_entry).collect() }))
}

fn limit(asked: Option<usize>) -> usize {
    asked.unwrap_or(MAX_ENTRIES).min(MAX_ENTRIES)
}

/// Times are in milliseconds since 1970.
async fn between(
    api: &Api,
    caller: &Key,
    id: &str,
    since: Option<i64>,
    until: Option<i64>,
) -> Result<Vec<Entry>> {
    check_owner(api, caller, id).await?;
    let selection =
        Selection { since: since.unwrap_or(0), until, limit: ALL_ENTRIES, ..of_sandbox(caller, id) };
    Ok(journal(api)?.entries(&caller.tenant, selection).await?.entries)
}

fn log_entry(entry: Entry) -> LogEntry {
    LogEntry {
        timestamp: entry.time,
        level: entry.level,
        // E2B's clients print a message as it is.
        message: text::last_lines(&entry.message, usize::MAX),
        fields: BTreeMap::from([("logger", entry.details.kind())]),
    }
}
