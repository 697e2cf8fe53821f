//! Tenants, with their quotas and their usage.

use schemars::JsonSchema;
use serde::Serialize;

use super::keys::Quotas;

#[derive(Serialize, JsonSchema)]
pub(crate) struct Tenant {
    pub name: String,
    /// How many API keys the tenant has.
    pub keys: usize,
    /// A quota that is left out is unlimited.
    pub quotas: Quotas,
    pub usage: TenantUsage,
}

/// What counts against the quotas of the same names.
#[derive(Serialize, JsonSchema)]
pub(crate) struct TenantUsage {
    pub sandboxes: u64,
    pub cpus: u64,
    #[serde(rename = "memoryMB")]
    pub memory_mib: u64,
    pub snapshots: u64,
    pub secrets: u64,
    /// In a cluster, only what the answering node holds.
    #[serde(rename = "storageMB")]
    pub storage_mib: u64,
}
