//! What sandboxes use of their host. The host measures it, so no guest is woken.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sandboxes::State;

/// A sandbox's sizes, and what it uses now.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Stats {
    #[serde(rename = "sandboxID")]
    pub id: String,
    pub name: Option<String>,
    pub tenant: String,
    pub status: State,
    /// When the sandbox was created.
    pub started_at: String,
    /// Virtual CPUs.
    pub cpu_count: u32,
    /// The guest's memory, in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mib: u32,
    /// How much the guest may add to its template's disk, in MiB.
    #[serde(rename = "diskSizeMB")]
    pub disk_mib: u32,
    /// Null if the sandbox has no VM.
    pub usage: Option<Usage>,
    /// The last 180 samples, oldest first, about 10 s apart. A list of sandboxes leaves them out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub samples: Option<Vec<Usage>>,
}

/// One reading. Totals count from the VM's start, and rates from the previous reading.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Usage {
    /// The reading's time, in RFC 3339.
    pub timestamp: String,
    /// 100 is one whole CPU. Null with `--isolation thread`.
    pub cpu_percent: Option<f64>,
    /// Null with `--isolation thread`.
    pub cpu_seconds: Option<f64>,
    /// The host's memory that this VM shares with no other. Null with `--isolation thread`.
    pub memory_bytes: Option<u64>,
    /// The space that the VM's writes to its disk take on the host.
    pub disk_bytes: Option<u64>,
    /// What the guest has received from the gateway.
    pub received_bytes: u64,
    /// What the guest has sent to the gateway.
    pub sent_bytes: u64,
    pub received_bytes_per_second: f64,
    pub sent_bytes_per_second: f64,
}
