//! API keys and tenants' quotas.

use std::num::NonZeroU64;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

/// A request to make an API key.
// The CLI sets `Q` to a map of what the user typed, so that the daemon is the judge of quotas' names.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[serde(expecting = "struct Create")]
pub(crate) struct NewKey<Q = Quotas> {
    /// The caller's own tenant by default. A new name makes a new tenant.
    pub tenant: Option<String>,
    /// Whether the key may manage keys and the host.
    #[serde(default)]
    pub admin: bool,
    /// Replaces the tenant's quotas.
    pub quotas: Option<Q>,
}

/// The most that a tenant may have at once. A quota that is left out goes back to its default.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Quotas {
    /// Sandboxes in any state.
    #[serde(deserialize_with = "not_null", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "u64")]
    pub sandboxes: Option<u64>,
    /// Virtual CPUs of the sandboxes that are in memory.
    #[serde(deserialize_with = "not_null", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "u64")]
    pub cpus: Option<u64>,
    /// Memory of the sandboxes that are in memory, in MiB.
    #[serde(rename = "memoryMB", deserialize_with = "not_null", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "u64")]
    pub memory_mib: Option<u64>,
    /// Snapshots. The same number limits templates' tags.
    #[serde(deserialize_with = "not_null", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "u64")]
    pub snapshots: Option<u64>,
    /// Stored secrets.
    #[serde(deserialize_with = "not_null", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "u64")]
    pub secrets: Option<u64>,
    /// The disks of the sandboxes that are in memory, and the files of snapshots, templates and uploads, in MiB.
    /// Unlimited by default.
    #[serde(rename = "storageMB", skip_serializing_if = "Option::is_none")]
    pub storage_mib: Option<u64>,
    /// The calls a second that each of the tenant's keys may make. Unlimited by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate: Option<NonZeroU64>,
}

/// Refuses null, which a caller might take to mean "unlimited".
fn not_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    u64::deserialize(deserializer).map(Some)
}

/// An API key.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Key {
    #[serde(rename = "keyID")]
    pub id: String,
    /// The tenant that the key acts for.
    pub tenant: String,
    /// Whether the key may manage keys and the host.
    pub admin: bool,
    pub created_at: String,
    /// The key itself. Only the answer that creates the key has this field.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
}
