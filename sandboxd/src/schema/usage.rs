//! A sandbox's use of CPU, memory and disk.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The query parameters that choose samples by their time.
#[derive(Deserialize, JsonSchema)]
pub(crate) struct Period {
    /// The earliest time, in seconds since 1970.
    pub start: Option<i64>,
    /// The latest time, in seconds since 1970.
    pub end: Option<i64>,
}

/// One sample, as the guest reports it.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Metric {
    /// The sample's time, in RFC 3339.
    pub timestamp: String,
    /// The sample's time, in seconds since 1970.
    pub timestamp_unix: i64,
    /// Virtual CPUs.
    pub cpu_count: u32,
    /// Use of all CPUs since the previous sample, from 0 to 100.
    pub cpu_used_pct: f64,
    /// Memory in use, in bytes.
    pub mem_used: u64,
    /// All memory, in bytes.
    pub mem_total: u64,
    /// The page cache, in bytes.
    pub mem_cache: u64,
    /// Disk space in use, in bytes.
    pub disk_used: u64,
    /// The disk's size, in bytes.
    pub disk_total: u64,
}
