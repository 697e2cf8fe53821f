//! Signing in to the console, and the routes that show a sandbox's ports, changes and terminal.

use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A session of the console.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Session {
    /// Works in place of the API key, from the origin that signed in. It cannot be read again.
    pub token: String,
    pub expires_at: String,
}

/// What opens one session of the console.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Ticket {
    /// The console signs in with this when it is opened as `/console#ticket=TICKET`.
    pub ticket: String,
    pub expires_at: String,
}

/// A request to turn a ticket into a session.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Redemption {
    pub ticket: String,
}

/// Whom a key or a session stands for.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Identity {
    pub tenant: String,
    /// Whether the key is an administrator's.
    pub admin: bool,
    #[serde(rename = "keyID")]
    pub key_id: String,
    /// Null unless the caller is a session of the console.
    pub session_expires_at: Option<String>,
    /// Whether the daemon is a node of a cluster.
    pub cluster: bool,
    /// The version of sandboxd.
    pub version: String,
}

/// A TCP port of a sandbox that a program listens on, or that is published.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct OpenPort {
    pub port: u16,
    /// Whether the guest says that a program listens there. False while the sandbox is not running.
    pub listening: bool,
    /// Whether that program listens only on the guest's loopback.
    pub loopback_only: bool,
    /// Null if the daemon knows no domain for sandboxes' ports.
    pub url: Option<String>,
    /// The addresses of the daemon's host that lead to this port.
    pub published: Vec<SocketAddr>,
}

/// The query parameters that choose a copy-on-write mount.
#[derive(Deserialize, JsonSchema)]
pub(crate) struct DiffQuery {
    /// The mount's path in the sandbox. Needed only if the sandbox has several `cow` mounts.
    pub path: Option<String>,
}

/// What a sandbox has changed in a copy-on-write mount, apart from `.git`.
#[derive(Serialize, JsonSchema)]
pub(crate) struct Diff {
    /// The mount's path in the sandbox.
    pub path: String,
    pub files: Vec<ChangedFile>,
    /// Whether files were left out, beyond 1000 files or 8 MiB of patches.
    pub truncated: bool,
}

/// One file's change.
#[derive(Serialize, JsonSchema)]
pub(crate) struct ChangedFile {
    /// The path within the mount, quoted as git does if it is not plain ASCII.
    pub path: String,
    /// True also for a file of more than 1 MiB.
    pub binary: bool,
    pub insertions: usize,
    pub deletions: usize,
    /// In the format of `git diff`. Null for a binary file.
    pub patch: Option<String>,
}

/// A request to let a sandbox reach one more host.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct AllowHost {
    /// One name or one address, as in a decision of the gateway.
    pub host: String,
    /// 80 and 443 by default. An address needs a port.
    pub port: Option<u16>,
    /// Whether to allow any protocol on that port, and not only HTTP.
    pub tcp: Option<bool>,
}

/// The rule that a sandbox now has.
#[derive(Serialize, JsonSchema)]
pub(crate) struct AllowedHost {
    pub rule: String,
}

/// The query parameters of a terminal.
#[derive(Deserialize, JsonSchema)]
pub(crate) struct TerminalQuery {
    /// From 2 to 500: 80 by default.
    pub cols: Option<u32>,
    /// From 2 to 200: 24 by default.
    pub rows: Option<u32>,
    /// Whose login shell to run: by default that of the sandbox's user.
    pub user: Option<String>,
}
