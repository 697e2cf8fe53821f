//! Templates and their tags. A template's id is its name.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::builds::BuildState;

/// A template. E2B has two shapes for a template, and this has the fields of both.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Template {
    /// The template's name.
    #[serde(rename = "templateID")]
    pub id: String,
    /// Holds only the template's name.
    pub names: Vec<String>,
    /// The same as `names`.
    pub aliases: Vec<String>,
    /// The build with the tag `default`, or else the build with the newest tag.
    pub default_build: TemplateBuild,
    // The other shape has the default build's fields at the top.
    #[serde(flatten)]
    pub build: TemplateBuild,
    /// Always `ready`.
    pub build_status: BuildState,
    /// How many builds have a tag.
    pub build_count: usize,
    /// Always false.
    pub public: bool,
    /// Always false.
    pub is_default: bool,
    /// Not counted: always 0.
    pub spawn_count: u64,
    /// Not recorded: always null.
    pub created_by: Option<String>,
    /// Not recorded: always null.
    pub last_spawned_at: Option<String>,
}

/// A build of a template.
#[derive(Clone, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TemplateBuild {
    #[serde(rename = "buildID")]
    pub id: String,
    pub status: BuildState,
    pub created_at: String,
    /// The same as `createdAt`.
    pub updated_at: String,
    /// Virtual CPUs of a sandbox that asks for no other number.
    pub cpu_count: u32,
    /// Memory of a sandbox that asks for no other size, in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mib: u32,
    /// Disk of a sandbox that asks for no other size, in MiB.
    #[serde(rename = "diskSizeMB")]
    pub disk_mib: u32,
    /// The most virtual CPUs that a sandbox may ask for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_cpu_count: Option<u32>,
    /// The most memory that a sandbox may ask for, in MiB.
    #[serde(rename = "maxMemoryMB", skip_serializing_if = "Option::is_none")]
    pub max_memory_mib: Option<u32>,
    /// The version of E2B's guest daemon that the guest API behaves as.
    pub envd_version: String,
}

/// The answer that a template exists.
#[derive(Serialize, JsonSchema)]
pub(crate) struct Alias {
    /// The template's name.
    #[serde(rename = "templateID")]
    pub template: String,
    /// Whether the template is built in.
    pub public: bool,
}

/// One tag of a template.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Tag {
    pub tag: String,
    /// The build that the tag points to.
    #[serde(rename = "buildID")]
    pub build: String,
    pub created_at: String,
}

/// A request to add or remove tags.
#[derive(Deserialize, JsonSchema)]
pub(crate) struct Tags {
    /// The template, as `NAME` or `NAME:TAG`.
    #[serde(alias = "name")]
    pub target: String,
    pub tags: Vec<String>,
}

/// The tags that a build was given.
#[derive(Serialize, JsonSchema)]
pub(crate) struct AssignedTags {
    #[serde(rename = "buildID")]
    pub build: String,
    pub tags: Vec<String>,
}
