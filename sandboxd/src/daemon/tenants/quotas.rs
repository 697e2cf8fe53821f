//! How much each tenant may have.

use std::num::NonZeroU64;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::daemon::database::{Database, Record};
use crate::daemon::deployment::Deployment;
use crate::daemon::refusal::Result;
use crate::daemon::shared_table::SharedTable;

/// The most that a tenant may have at once.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Quotas {
    /// Sandboxes in any state.
    pub sandboxes: u64,
    /// The vCPUs of the sandboxes that have a VM.
    pub cpus: u64,
    /// The memory of the sandboxes that have a VM.
    #[serde(rename = "memoryMB")]
    pub memory_mib: u64,
    /// Snapshots. The same number limits the tags of templates.
    pub snapshots: u64,
    pub secrets: u64,
    /// Disks, snapshots, templates and uploads. `None` is unlimited.
    #[serde(rename = "storageMB", skip_serializing_if = "Option::is_none")]
    pub storage_mib: Option<u64>,
    /// The calls a second that each of the tenant's keys may make. `None` is unlimited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate: Option<NonZeroU64>,
}

impl Default for Quotas {
    fn default() -> Self {
        Self {
            sandboxes: 10_000,
            cpus: 20_000,
            memory_mib: 16 << 20,
            snapshots: 10_000,
            secrets: 1000,
            storage_mib: None,
            rate: None,
        }
    }
}

/// A tenant needs a record only once its quotas differ from the defaults.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::daemon) struct Tenant {
    pub name: String,
    pub quotas: Quotas,
}

impl Record for Tenant {
    const KIND: &'static str = "tenant";

    fn id(&self) -> &str {
        &self.name
    }
}

pub(in crate::daemon) struct QuotaTable {
    pub table: SharedTable<Tenant>,
}

impl QuotaTable {
    pub(super) fn load(database: &Arc<Database>, deployment: &Deployment) -> Result<Self> {
        Ok(Self { table: SharedTable::load(database, deployment)? })
    }

    pub(in crate::daemon) fn of(&self, tenant: &str) -> Quotas {
        self.table.local.get(tenant).map(|tenant| tenant.quotas).unwrap_or_default()
    }

    pub(in crate::daemon) fn set(&self, tenant: &str, quotas: Quotas) -> Result<()> {
        self.table.put(tenant, |_| Ok(Tenant { name: tenant.into(), quotas }))?;
        Ok(())
    }
}
