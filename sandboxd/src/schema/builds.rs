//! Builds of templates. A client requests a build, uploads its files, starts it, and polls its status.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::UnknownFields;
use super::templates::TemplateBuild;

/// A request for a new build.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[serde(expecting = "struct Request")]
pub(crate) struct BuildRequest {
    /// The template, as `NAME` or `NAME:TAG`.
    #[serde(alias = "alias")]
    pub name: String,
    /// More tags for the build.
    pub tags: Option<Vec<String>>,
    /// Virtual CPUs of the template's sandboxes.
    pub cpu_count: Option<u32>,
    /// Memory of the template's sandboxes, in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mib: Option<u32>,
    /// The most virtual CPUs that a sandbox may ask for.
    pub max_cpu_count: Option<u32>,
    /// The most memory that a sandbox may ask for, in MiB.
    #[serde(rename = "maxMemoryMB")]
    pub max_memory_mib: Option<u32>,
    /// The least disk space of a sandbox that asks for none, in MiB.
    #[serde(rename = "minFreeDiskMb")]
    pub min_free_disk_mib: Option<u32>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// A build that waits to be started.
#[derive(Serialize, JsonSchema)]
pub(crate) struct RequestedBuild {
    /// The template's name.
    #[serde(rename = "templateID")]
    pub template: String,
    #[serde(rename = "buildID")]
    pub build: String,
    /// Always false.
    pub public: bool,
    /// Holds only the template's name.
    pub names: Vec<String>,
    /// The same as `names`.
    pub aliases: Vec<String>,
    /// The tags that the build gets if it succeeds.
    pub tags: Vec<String>,
}

/// Where to upload the files of a `COPY` step.
#[derive(Serialize, JsonSchema)]
pub(crate) struct Upload {
    /// Whether the daemon already has the files.
    pub present: bool,
    /// Takes one PUT of a tar archive, with no API key.
    pub url: String,
}

/// A request to start a build.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[serde(expecting = "struct Start")]
pub(crate) struct BuildStart {
    /// The image to start from, by its name in a registry.
    pub from_image: Option<String>,
    /// The login for the image's registry.
    pub from_image_registry: Option<Login>,
    /// The template to start from. With neither this nor `fromImage`, a build starts from `base`.
    pub from_template: Option<String>,
    /// Take no step from the cache.
    pub force: Option<bool>,
    pub steps: Option<Vec<Instruction>>,
    /// A shell command that starts the template's server.
    pub start_cmd: Option<String>,
    /// A shell command that succeeds once the server is ready.
    pub ready_cmd: Option<String>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// A login for an image registry.
#[derive(Deserialize, JsonSchema)]
pub(crate) struct Login {
    /// `registry`, or `gcp`.
    #[serde(rename = "type")]
    pub kind: String,
    pub username: Option<String>,
    pub password: Option<String>,
    /// For `gcp`, a service account's key.
    #[serde(rename = "serviceAccountJson")]
    pub service_account: Option<String>,
}

/// One step of a build.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Instruction {
    /// `RUN`, `COPY`, `ENV`, `WORKDIR` or `USER`.
    #[serde(rename = "type")]
    pub kind: String,
    /// `RUN`: a script, and optionally a user. `COPY`: a source, a destination, and optionally an owner and an
    /// octal mode. `ENV`: names and values in turn. `WORKDIR`: a directory. `USER`: a user.
    #[serde(default)]
    pub args: Vec<String>,
    /// For `COPY`, the hash that its files were uploaded under.
    pub files_hash: Option<String>,
    /// Take neither this step nor any later step from the cache.
    pub force: Option<bool>,
}

/// The query parameter that chooses a part of a build's log.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct LogOffset {
    /// How many lines of the log to skip.
    pub logs_offset: Option<usize>,
}

/// A build's state, and up to 1000 lines of its log.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct BuildProgress {
    #[serde(rename = "templateID")]
    pub template: String,
    #[serde(rename = "buildID")]
    pub build: String,
    pub status: BuildState,
    /// The lines of the log.
    pub logs: Vec<String>,
    /// The same lines, each with its time.
    pub log_entries: Vec<LogEntry>,
    /// Present if the build failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<BuildFailure>,
}

/// The state of a build.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum BuildState {
    Waiting,
    Building,
    Ready,
    Error,
}

/// The query parameters that filter a template's builds.
#[derive(Deserialize, JsonSchema)]
pub(crate) struct BuildFilter {
    /// Any of `waiting`, `building`, `ready` and `error`, joined by commas.
    pub statuses: Option<String>,
    /// Tags, joined by commas. A build must have one of them.
    pub tags: Option<String>,
}

/// A build, and the tags that point to it.
#[derive(Serialize, JsonSchema)]
pub(crate) struct ListedBuild {
    #[serde(flatten)]
    pub build: TemplateBuild,
    pub tags: Vec<String>,
}

/// One line of a build's log.
#[derive(Serialize, JsonSchema)]
pub(crate) struct LogEntry {
    pub timestamp: String,
    /// Always `info`.
    pub level: &'static str,
    pub message: String,
}

/// Why a build failed.
#[derive(Serialize, JsonSchema)]
pub(crate) struct BuildFailure {
    pub message: String,
}
