//! Volumes, and the files in them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::UnknownFields;

/// A request to create a volume.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct NewVolume {
    /// Letters, digits, `-`, `_` and `.`. Letter case does not tell volumes apart.
    pub name: String,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// A folder that the daemon keeps for a tenant.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Volume {
    #[serde(rename = "volumeID")]
    pub id: String,
    pub name: String,
    /// When the volume was created.
    pub created_at: String,
    /// The bearer token of the routes under `/volumecontent`. A list leaves it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

/// The query parameters of the routes under `/volumecontent`. Each route reads only its own.
#[derive(Deserialize, JsonSchema)]
pub(crate) struct FileQuery {
    /// From the top of the volume.
    #[expect(dead_code, reason = "it is read as bytes")]
    pub path: String,
    /// How many levels to list: 1 by default.
    pub depth: Option<u32>,
    /// Make the missing directories.
    pub force: Option<bool>,
    /// As in `FileChange`.
    pub uid: Option<u32>,
    /// As in `FileChange`.
    pub gid: Option<u32>,
    /// As in `FileChange`.
    pub mode: Option<u32>,
}

/// What to change of a file. What is left out stays.
#[derive(Deserialize, JsonSchema)]
pub(crate) struct FileChange {
    /// Kept and reported. In a sandbox, its own user owns every file.
    pub uid: Option<u32>,
    /// Kept and reported, as `uid` is.
    pub gid: Option<u32>,
    /// The permissions.
    pub mode: Option<u32>,
}

/// A file in a volume.
#[derive(Serialize, JsonSchema)]
pub(crate) struct VolumeFile {
    pub name: String,
    /// `file`, `directory`, `symlink` or `unknown`.
    #[serde(rename = "type")]
    pub kind: &'static str,
    /// From the top of the volume.
    pub path: String,
    /// In bytes.
    pub size: u64,
    /// The permissions.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// When the file was last read.
    pub atime: String,
    /// When the file's contents last changed.
    pub mtime: String,
    /// When anything about the file last changed.
    pub ctime: String,
    /// What a symlink points to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
}
