//! Each tenant's quotas, and what counts against them.

use std::collections::BTreeSet;

use super::refusal::{Kind, Result};
use super::{Daemon, Quotas};

pub(crate) struct TenantReport {
    pub name: String,
    pub keys: usize,
    pub quotas: Quotas,
    pub sandboxes: u64,
    pub cpus: u64,
    pub memory_mib: u64,
    pub snapshots: u64,
    pub secrets: u64,
    /// On this host, whatever the [`Extent`].
    pub storage_mib: u64,
}

/// Whose sandboxes a report counts.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Extent {
    ThisHost,
    Cluster,
}

/// The tenants that have a key, quotas of their own, or a sandbox on this host.
fn names(daemon: &Daemon) -> BTreeSet<String> {
    let mut names: BTreeSet<_> = daemon.admission.usage_by_tenant().into_keys().collect();
    names.extend(daemon.tenants.keys.all().iter().map(|key| key.tenant.clone()));
    names.extend(daemon.tenants.quotas.table.local.all().iter().map(|tenant| tenant.name.clone()));
    names
}

/// In the order of the tenants' names. It blocks while it measures their files.
pub(crate) fn report_on_tenants(daemon: &Daemon, extent: Extent) -> Vec<TenantReport> {
    let keys = daemon.tenants.keys.all();
    let usage_by_tenant = daemon.admission.usage_by_tenant();
    let mut reports = Vec::new();
    for name in names(daemon) {
        let mut usage = usage_by_tenant.get(&name).copied().unwrap_or_default();
        let storage_mib = daemon.admission.stored_mib(&name).saturating_add(usage.disk_mib);
        if extent == Extent::Cluster {
            usage += daemon.admission.usage_elsewhere(&name);
        }
        reports.push(TenantReport {
            keys: keys.iter().filter(|key| key.tenant == name).count(),
            quotas: daemon.tenants.quotas.of(&name),
            sandboxes: usage.sandboxes,
            cpus: usage.cpus,
            memory_mib: usage.memory_mib,
            snapshots: daemon.catalog.snapshots.of_tenant(&name).len() as u64,
            secrets: daemon.tenants.secrets.of_tenant(&name).len() as u64,
            storage_mib,
            name,
        });
    }
    reports
}

/// Replaces the quotas of a tenant that exists. It blocks.
pub(crate) fn set_quotas(daemon: &Daemon, tenant: &str, quotas: Quotas) -> Result<()> {
    let name = tenant.trim().to_ascii_lowercase();
    if !names(daemon).contains(&name) {
        let why =
            format!("the tenant {tenant:?} was not found; `sandboxd key create --tenant` makes a tenant");
        return Err(Kind::NotFound.because(why));
    }
    daemon.tenants.quotas.set(&name, quotas)
}
