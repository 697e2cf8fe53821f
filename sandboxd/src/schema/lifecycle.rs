//! Changing a sandbox's state.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sandboxes::Connection;
use super::{Problem, UnknownFields};

/// A request to suspend a sandbox to files, which E2B calls pausing.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Pause {
    /// False stores the disk alone, so that the sandbox boots when it is resumed.
    pub memory: Option<bool>,
    /// True refuses the pause, with a 503, if the guest's agent does not answer.
    pub require_healthy_guest: Option<bool>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// A request to resume a sandbox if need be, and to extend its timeout.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Connect {
    /// The sandbox runs for at least this many more seconds: 300 by default.
    pub timeout: Option<u32>,
    /// False boots a sandbox that is not running from its disk.
    pub memory: Option<bool>,
    /// For a sandbox that is not running, this must be the number that it has.
    #[serde(rename = "cpuCount")]
    pub cpus: Option<u32>,
    /// For a sandbox that is not running, this must be the size that it has, in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mib: Option<u32>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// A request to set a sandbox's timeout.
#[derive(Deserialize, JsonSchema)]
pub(crate) struct Lifetime {
    /// Seconds from now.
    pub timeout: u32,
}

/// A request to keep a running sandbox alive.
#[derive(Deserialize, JsonSchema)]
pub(crate) struct Refresh {
    /// The sandbox runs for at least this many more seconds: 300 by default.
    pub duration: Option<u32>,
}

/// A request to set how long a sandbox is kept once suspended.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Retention {
    /// Null keeps the sandbox until it is killed.
    pub paused_retention_seconds: Option<u32>,
}

/// A request to put a sandbox back to a snapshot.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct Rollback {
    /// A snapshot's id or name, or a kept checkpoint's id. `@NUMBER` means a checkpoint of this sandbox.
    #[serde(rename = "snapshotID")]
    pub snapshot: String,
}

/// A request to make running copies of a sandbox.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Fork {
    /// How many copies, from 1 to 100: 1 by default.
    pub count: Option<u32>,
    /// Each copy's timeout, in seconds: 300 by default.
    pub timeout: Option<u32>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// One copy of a fork. Each copy succeeds or fails by itself.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Forked {
    Sandbox(Connection),
    Error(Problem),
}
