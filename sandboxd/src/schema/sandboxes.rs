//! Creating, listing and describing sandboxes.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::UnknownFields;
use super::history::Cause;
use super::network::{Network, NetworkInfo};
use crate::MountMode;

/// A request to create a sandbox.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Create {
    /// A template's name, or a snapshot's id or name: `base` by default.
    #[serde(rename = "templateID")]
    pub template: Option<String>,
    /// A container image to start from, in place of a template.
    pub image: Option<String>,
    /// Ask the registry for the image, even if it has been pulled before.
    pub pull: Option<bool>,
    /// A name that no other of the tenant's sandboxes has. Routes take only ids.
    pub name: Option<String>,
    /// The host's folders and files, and volumes, for the sandbox to see.
    pub mounts: Option<Vec<Mount>>,
    /// Volumes that exist, to be mounted for reading and writing.
    pub volume_mounts: Option<Vec<VolumeMount>>,
    /// Addresses of the daemon's host whose connections go to the sandbox. Only for administrators.
    pub ports: Option<Vec<Port>>,
    /// Seconds until the sandbox is killed, or suspended with `autoPause`: 300 by default.
    pub timeout: Option<u32>,
    /// Virtual CPUs: by default the template's, or else the daemon's default.
    pub cpu_count: Option<u32>,
    /// Memory in MiB: by default the template's, or else the daemon's default.
    #[serde(rename = "memoryMB")]
    pub memory_mib: Option<u32>,
    /// How much the sandbox may add to the template's disk, in MiB.
    #[serde(rename = "diskSizeMB")]
    pub disk_mib: Option<u32>,
    /// Labels that a list can filter by.
    pub metadata: Option<BTreeMap<String, String>>,
    /// Environment variables for every command.
    pub env_vars: Option<BTreeMap<String, String>>,
    /// Suspend the sandbox at its timeout, instead of killing it.
    pub auto_pause: Option<bool>,
    /// False makes that suspend store the disk alone.
    pub auto_pause_memory: Option<bool>,
    /// Whether traffic resumes the sandbox when it is paused or suspended.
    pub auto_resume: Option<Switch>,
    /// Seconds that the sandbox is kept once suspended. By default it is kept until it is killed.
    pub paused_retention_seconds: Option<u32>,
    /// Has no effect: the guest API always needs its token.
    pub secure: Option<bool>,
    /// False denies all that `network.allowOut` does not list. True leaves the operator's default in force.
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    /// What the sandbox may reach, and who may reach its ports.
    pub network: Option<Network>,
    /// Boot the kernel, instead of restoring the template's snapshot.
    pub cold: Option<bool>,
    /// Seconds between automatic checkpoints.
    pub checkpoint_seconds: Option<u32>,
    /// How many of its last checkpoints the sandbox keeps to roll back to, up to 100.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep_checkpoints: Option<u32>,
    /// The user for commands and file operations that name none.
    pub user: Option<String>,
    /// The working directory for commands that name none.
    pub workdir: Option<String>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// A folder or a file that a sandbox sees.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Mount {
    /// An absolute path on the daemon's host, or the name of a volume, which is made if need be.
    pub source: String,
    /// An absolute path in the sandbox.
    pub path: String,
    /// `rw` by default; or `ro`; or `cow`, whose writes stay with the sandbox.
    #[serde(default)]
    #[schemars(with = "String")]
    pub mode: MountMode,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// A volume that a sandbox sees.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct VolumeMount {
    /// The volume's name.
    pub name: String,
    /// An absolute path in the sandbox.
    pub path: String,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// A TCP port of the daemon's host that leads to a port of the sandbox.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Port {
    /// The host's address: 127.0.0.1 by default.
    pub host_address: Option<IpAddr>,
    /// The host's port. In a request, 0 picks a free port.
    pub host_port: u16,
    /// The sandbox's port.
    pub port: u16,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

impl Port {
    pub(crate) fn address(&self) -> SocketAddr {
        SocketAddr::new(self.host_address.unwrap_or(Ipv4Addr::LOCALHOST.into()), self.host_port)
    }
}

/// The command whose end kills its sandbox.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct MainProcess {
    /// The ID of a process that the sandbox lists.
    pub pid: u32,
}

/// Turns a feature on or off.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Switch {
    pub enabled: bool,
}

/// What a client needs to use a sandbox.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Connection {
    #[serde(rename = "sandboxID")]
    pub id: String,
    /// The template or snapshot that the sandbox was created from.
    #[serde(rename = "templateID")]
    pub template: String,
    /// The same as `templateID`.
    pub alias: String,
    /// Always `sandboxd`.
    #[serde(rename = "clientID")]
    pub client: String,
    /// The version of E2B's guest daemon that the guest API behaves as.
    pub envd_version: String,
    /// The guest API's token, to send as `X-Access-Token`.
    pub envd_access_token: String,
    /// The ports' token, to send as `E2B-Traffic-Access-Token`. Null if the ports are public.
    pub traffic_access_token: Option<String>,
    /// Virtual CPUs.
    pub cpu_count: u32,
    /// Memory in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mib: u32,
    /// The user for commands and file operations that name none.
    pub user: Option<String>,
    /// The working directory for commands that name none.
    pub workdir: Option<String>,
}

/// A sandbox's settings and state.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Sandbox {
    #[serde(flatten)]
    pub connection: Connection,
    /// The tenant that owns the sandbox.
    pub tenant: Option<String>,
    /// The name given at creation.
    pub name: Option<String>,
    /// The template's ENTRYPOINT.
    #[serde(default)]
    pub entrypoint: Vec<String>,
    /// The template's CMD.
    #[serde(default)]
    pub cmd: Vec<String>,
    /// Every mount. A source on the host is shown with its symlinks resolved.
    #[serde(default)]
    pub mounts: Vec<Mount>,
    /// The mounts that are volumes.
    #[serde(default)]
    pub volume_mounts: Vec<VolumeMount>,
    /// The daemon's own directories within the sources of `cow` mounts. The sandbox cannot see them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hidden_dirs: Vec<String>,
    /// The published ports.
    #[serde(default)]
    pub ports: Vec<Port>,
    /// The state as E2B has it: `running`, `paused` (which includes suspended), `lost` or `ended`.
    pub state: State,
    /// The exact state, which tells paused in memory from suspended.
    pub status: State,
    /// What a paused sandbox has kept: `full`, or `filesystem` if it boots when it is resumed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_mode: Option<String>,
    /// Why the sandbox was lost, or last went back to its checkpoint.
    #[serde(rename = "mishap")]
    pub failure: Option<String>,
    /// When the sandbox was created.
    pub started_at: String,
    /// When the sandbox times out.
    pub end_at: String,
    /// When the sandbox ended. Of an ended sandbox no token, mount, port or network rule is kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended_at: Option<String>,
    /// Why the sandbox ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end_cause: Option<Cause>,
    /// Why the sandbox ended, in words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end_message: Option<String>,
    /// How much the sandbox may add to the template's disk, in MiB.
    #[serde(rename = "diskSizeMB")]
    pub disk_mib: u32,
    /// The labels given at creation.
    pub metadata: BTreeMap<String, String>,
    pub network: NetworkInfo,
    /// The `allow_internet_access` that was last asked for.
    pub allow_internet_access: Option<bool>,
    pub lifecycle: Lifecycle,
    /// Seconds that the sandbox is kept once suspended. Null means until it is killed.
    pub paused_retention_seconds: Option<u32>,
    /// When the suspended sandbox will be removed.
    pub expires_at: Option<String>,
    /// Seconds between automatic checkpoints.
    pub checkpoint_seconds: Option<u32>,
    /// How many of its last checkpoints the sandbox keeps.
    pub keep_checkpoints: Option<u32>,
    /// In a cluster, the name of the node that owns the sandbox.
    pub node: Option<String>,
    /// Whether the object store has the last suspend or checkpoint. Null without an object store.
    pub stored: Option<bool>,
    /// Why the last upload to the object store failed.
    pub store_error: Option<String>,
}

/// The state of a sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    /// In memory, with its CPUs running.
    Running,
    /// In memory, with its CPUs stopped.
    Paused,
    /// Saved to files.
    Suspended,
    /// The VM ended with no checkpoint to go back to.
    Lost,
    /// Only the history knows the sandbox.
    #[default]
    Ended,
    /// A state that only a newer daemon knows.
    #[serde(untagged)]
    #[schemars(skip)]
    Other(String),
}

impl State {
    /// The state's name in JSON.
    pub(crate) fn as_str(&self) -> &str {
        match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Suspended => "suspended",
            Self::Lost => "lost",
            Self::Ended => "ended",
            Self::Other(name) => name,
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// What happens to a sandbox without a call.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Lifecycle {
    /// `kill`, or `pause` to suspend.
    pub on_timeout: String,
    /// Whether traffic resumes the sandbox when it is paused or suspended.
    pub auto_resume: bool,
}

/// The query parameters that filter a list of sandboxes.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Filter {
    /// Labels that must all match, encoded as a query string of their own.
    pub metadata: Option<String>,
    /// Any of `running`, `paused`, `lost` and `ended`, joined by commas: `running,paused` by default.
    pub state: Option<String>,
    /// A template's name, or a snapshot's id or name.
    pub template: Option<String>,
    /// The earliest time of creation, in RFC 3339.
    pub started_after: Option<String>,
    /// A sandbox's whole name, or the start of its id.
    pub called: Option<String>,
}
