//! The administrator's routes for tenants' usage and quotas.

use axum::extract::{Path, State};
use axum::http::StatusCode;

use super::ApiState;
use super::extract::{Caller, Json};
use super::keys::with_defaults;
use crate::daemon::{self, Daemon, Extent, Result, TenantReport, report_on_tenants};
use crate::schema::keys::Quotas;
use crate::schema::tenants::{Tenant, TenantUsage};

pub(super) async fn list(State(api): ApiState, caller: Caller) -> Result<Json<Vec<Tenant>>> {
    let report = |daemon: &Daemon| Ok(report_on_tenants(daemon, Extent::Cluster));
    let reports = api.daemon.blocking(&caller.tenant, report).await?;
    Ok(Json(reports.into_iter().map(describe).collect()))
}

pub(super) async fn set_quotas(
    State(api): ApiState,
    caller: Caller,
    Path(name): Path<String>,
    Json(quotas): Json<Quotas>,
) -> Result<StatusCode> {
    let set = move |daemon: &Daemon| daemon::set_quotas(daemon, &name, with_defaults(quotas));
    api.daemon.blocking(&caller.tenant, set).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn describe(report: TenantReport) -> Tenant {
    let TenantReport { name, keys, quotas, sandboxes, cpus, memory_mib, snapshots, secrets, storage_mib } =
        report;
    let quotas = Quotas {
        sandboxes: Some(quotas.sandboxes),
        cpus: Some(quotas.cpus),
        memory_mib: Some(quotas.memory_mib),
        snapshots: Some(quotas.snapshots),
        secrets: Some(quotas.secrets),
        storage_mib: quotas.storage_mib,
        rate: quotas.rate,
    };
    Tenant {
        name,
        keys,
        quotas,
        usage: TenantUsage { sandboxes, cpus, memory_mib, snapshots, secrets, storage_mib },
    }
}
