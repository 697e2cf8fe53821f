//! The JSON of the HTTP API's requests and answers. The handlers, the CLI and the OpenAPI document all use
//! these types, and the doc comments here become the document's descriptions.
//!
//! The daemon refuses a request's unknown fields (see [`UnknownFields`]). An answer's unknown fields are
//! ignored, so that the CLI works with a newer daemon.
//!
//! The error for a body that is not an object names a struct. `expecting` keeps that name apart from the type's.

pub(crate) mod builds;
pub(crate) mod console;
pub(crate) mod history;
pub(crate) mod host;
pub(crate) mod keys;
pub(crate) mod lifecycle;
pub(crate) mod network;
pub(crate) mod sandboxes;
pub(crate) mod secrets;
pub(crate) mod snapshots;
pub(crate) mod stats;
pub(crate) mod templates;
pub(crate) mod tenants;
pub(crate) mod tree;
pub(crate) mod usage;
pub(crate) mod volumes;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

pub(crate) use crate::sandbox::labels as process;

/// The port where E2B's SDKs expect the code interpreter.
pub(crate) const INTERPRETER_PORT: u16 = 49999;
/// The header that a page of a list has if another page follows.
pub(crate) const NEXT_TOKEN: &str = "x-next-token";
/// With this header, a connection to an agent carries a command whose input ends when the client goes away.
pub(crate) const ENDS_INPUT: &str = "sandboxd-ends-input";
/// With this header, an administrator's call is made as the tenant that it names.
pub(crate) const TENANT_HEADER: &str = "sandboxd-tenant";
/// Stands for every tenant in that header.
pub(crate) const ALL_TENANTS: &str = "*";

/// Why a request failed.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Problem {
    /// The HTTP status.
    pub code: u16,
    /// What failed, for a person to read.
    pub message: String,
    /// The end of `message`, if that begins with the words of E2B's services.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

/// The query parameters that choose a page of a list.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Paging {
    /// Items on a page: 100 by default, and at most 1000.
    pub limit: Option<usize>,
    /// The previous page's `X-Next-Token` header.
    pub next_token: Option<String>,
    /// `asc` for oldest first. The default is newest first.
    pub order: Option<String>,
}

// Collected so that they can be refused: an unknown field may be meant to protect something.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub(crate) struct UnknownFields(BTreeMap<String, Value>);

impl UnknownFields {
    /// The name of the first field that asks for something. Null and `[]` ask for nothing.
    pub(crate) fn first_in_use(&self) -> Option<&str> {
        for (name, value) in &self.0 {
            let is_empty = value.is_null() || value.as_array().is_some_and(Vec::is_empty);
            if !is_empty {
                return Some(name);
            }
        }
        None
    }
}

/// Formats milliseconds since 1970 in RFC 3339, as the API writes times.
pub(crate) fn timestamp(milliseconds: i64) -> String {
    let time = OffsetDateTime::from_unix_timestamp_nanos(i128::from(milliseconds) * 1_000_000);
    time.unwrap_or(OffsetDateTime::UNIX_EPOCH).format(&Rfc3339).unwrap_or_default()
}

/// Like [`timestamp`], but always with three digits of milliseconds, so that times sort as text.
pub(crate) fn precise_timestamp(milliseconds: i64) -> String {
    let time = OffsetDateTime::from_unix_timestamp_nanos(i128::from(milliseconds) * 1_000_000);
    let time = time.unwrap_or(OffsetDateTime::UNIX_EPOCH);
    let (hour, minute, second, millisecond) = time.to_hms_milli();
    format!("{}T{hour:02}:{minute:02}:{second:02}.{millisecond:03}Z", time.date())
}
