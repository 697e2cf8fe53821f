//! What has happened in sandboxes. The daemon stores [`Details`] and [`Ended`] as they are, so a new field needs a
//! default.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::network::AuditEntry;
use super::sandboxes::State;

/// The most entries that one node puts on a page.
pub(crate) const MAX_ENTRIES: usize = 1000;
/// The longest that a request waits for an entry.
pub(crate) const MAX_WAIT_SECONDS: u32 = 30;
/// The cursor that comes before every entry.
pub(crate) const START: &str = "start";
pub(crate) const KINDS: [&str; 5] = ["state", "command", "cell", "network", "omitted"];

/// The query parameters that choose entries.
#[derive(Deserialize, JsonSchema)]
pub(crate) struct HistoryQuery {
    /// An earlier answer's `cursor`, or `start` for the oldest entry. By default the newest entries are listed.
    pub after: Option<String>,
    /// Entries on a page: 100 by default, and at most 1000. With 0 the answer has only a cursor.
    pub limit: Option<usize>,
    /// Any of `state`, `command`, `cell`, `network` and `omitted`, joined by commas: all by default.
    pub kinds: Option<String>,
    /// Seconds to wait if no entry follows the cursor yet: at most 30.
    pub wait: Option<u32>,
}

/// A page of the history.
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "HistoryPage")]
pub(crate) struct Page<T> {
    /// The oldest entry is first.
    pub entries: Vec<T>,
    /// Give it as `after` to get the entries that come later.
    pub cursor: String,
    /// Whether later entries are ready.
    pub more: bool,
}

/// One thing that happened.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "HistoryEntry")]
pub(crate) struct Entry {
    /// In RFC 3339, with milliseconds.
    pub time: String,
    #[serde(rename = "sandboxID")]
    pub sandbox: String,
    pub tenant: String,
    pub level: Level,
    /// The entry in words. A guest may have chosen part of the text, which can have several lines.
    pub message: String,
    #[serde(flatten)]
    pub details: Details,
}

/// How much attention an entry deserves.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Level {
    /// No entry has this level, but E2B's clients may ask for it.
    Debug,
    Info,
    Warn,
    Error,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(crate) enum Details {
    /// The sandbox's state or settings changed.
    State(StateChange),
    /// A command started or ended.
    Command(Run),
    /// A cell of the code interpreter started or ended.
    Cell(Run),
    /// The gateway allowed or denied something.
    Network { decision: AuditEntry },
    /// Entries came faster than they could be stored, and were left out.
    Omitted { count: u64 },
}

impl Details {
    /// One of [`KINDS`].
    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::State(_) => "state",
            Self::Command(_) => "command",
            Self::Cell(_) => "cell",
            Self::Network { .. } => "network",
            Self::Omitted { .. } => "omitted",
        }
    }
}

/// A change of a sandbox, with all that a row in a list of sandboxes needs.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct StateChange {
    /// The state after the change.
    pub state: State,
    pub cause: Cause,
    /// What went wrong, with the last words of the guest's kernel.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// The checkpoint or snapshot that was stored, or that the sandbox was rolled back to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub point: Option<String>,
    /// For the creation of a fork, the sandbox that it is a copy of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fork_of: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(rename = "templateID")]
    pub template: String,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mib: u32,
    /// When the sandbox was created.
    pub started_at: String,
    /// When the sandbox times out.
    pub end_at: String,
}

/// Why a sandbox changed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cause {
    Created,
    Paused,
    Resumed,
    Suspended,
    /// The daemon stopped, or the node was drained.
    DaemonStopped,
    /// The host was short of memory.
    HostMemory,
    Checkpoint,
    Snapshot,
    RolledBack,
    /// The timeout or the retention was set.
    Settings,
    /// The network rules were set.
    NetworkRules,
    Killed,
    Timeout,
    /// The sandbox had been suspended for as long as it was to be kept.
    Retention,
    VmExited,
    /// The sandbox had been lost, and was removed.
    Lost,
    DaemonCrashed,
    /// A new daemon took over the running VM.
    Adopted,
    /// The sandbox now belongs to another node.
    Moved,
    RemovalFailed,
    /// A cause that only a newer daemon knows.
    #[serde(other)]
    Other,
}

/// A command or a cell. Its start and its end are an entry each.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Run {
    /// The same in the entries of one start and its end.
    pub run: String,
    /// The first 256 bytes of the command or the code, unless the operator leaves them out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    /// The user that a command asked to run as.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// A command's process ID.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    /// The language that a cell asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub language: Option<String>,
    /// Absent at the start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Outcome>,
    /// Milliseconds from the start to the end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<u8>,
    /// The name of a cell's exception, or why a command or a cell did not start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// How a command or a cell ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Outcome {
    /// A command exited, with `exitCode`.
    Exited,
    /// A `signal` ended a command.
    Signalled,
    /// The guest ran out of memory, and killed a command.
    OutOfMemory,
    /// A command reached its timeout.
    TimedOut,
    /// A cell ended with no exception.
    Ok,
    /// See `error`.
    Error,
    /// The client or the VM went away first. A command may still run.
    Disconnected,
}

/// What is kept of a sandbox that has ended. Times are in milliseconds since 1970.
#[derive(Serialize, Deserialize)]
pub(crate) struct Ended {
    pub id: String,
    pub tenant: String,
    pub started: i64,
    pub ended: i64,
    pub disk_mib: u32,
    pub metadata: BTreeMap<String, String>,
    pub change: StateChange,
}

/// The query parameters of E2B's first route for logs.
#[derive(Deserialize, JsonSchema)]
pub(crate) struct LogsQuery {
    /// The earliest time, in milliseconds since 1970.
    pub start: Option<i64>,
    /// The most entries to list: 1000 by default, which is also the maximum.
    pub limit: Option<usize>,
}

/// The query parameters of E2B's second route for logs.
#[derive(Deserialize, JsonSchema)]
pub(crate) struct LogsQueryV2 {
    /// The time to list from, in milliseconds since 1970.
    pub cursor: Option<i64>,
    /// The most entries to list: 1000 by default, which is also the maximum.
    pub limit: Option<usize>,
    /// `forward` by default, or `backward` for the newest entry first.
    #[schemars(with = "Option<String>")]
    pub direction: Option<Direction>,
    /// The lowest level to list: `debug`, `info`, `warn` or `error`.
    #[schemars(with = "Option<String>")]
    pub level: Option<Level>,
    /// Text that an entry's message must contain.
    pub search: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Direction {
    Forward,
    Backward,
}

/// A sandbox's history, in both of E2B's forms.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Logs {
    pub logs: Vec<LogLine>,
    pub log_entries: Vec<LogEntry>,
}

/// A sandbox's history, in E2B's newer form.
#[derive(Serialize, JsonSchema)]
pub(crate) struct LogsV2 {
    pub logs: Vec<LogEntry>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "SandboxLogLine")]
pub(crate) struct LogLine {
    pub timestamp: String,
    /// A JSON object with `level`, `logger` and `message`.
    pub line: String,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "SandboxLogEntry")]
pub(crate) struct LogEntry {
    pub timestamp: String,
    pub level: Level,
    pub message: String,
    /// `logger` is the entry's kind.
    pub fields: BTreeMap<&'static str, &'static str>,
}
