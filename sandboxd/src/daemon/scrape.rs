//! Answers a scrape: reads the daemon's state into a new registry, so that no gauge is ever stale.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::metrics::Label;
use super::refusal::{Kind, Result};
use super::{Daemon, Extent, Replication, SandboxRecord, State, TenantReport, report_on_tenants};

type Gauge = prometheus_client::metrics::gauge::Gauge<u64, AtomicU64>;

/// All metrics, in Prometheus's text format. It blocks while it measures the tenants' files.
pub(crate) fn scrape(daemon: &Daemon) -> Result<String> {
    let sandboxes = daemon.sandboxes.all();
    let mut registry = Registry::with_prefix("sandboxd");
    add_host(&mut registry, daemon, &sandboxes);
    if let Some(replication) = &daemon.replication {
        add_store(&mut registry, replication, &sandboxes);
    }
    daemon.metrics.register(&mut registry);
    if let Some(journal) = &daemon.journal {
        journal.command_times.register(&mut registry);
    }
    let tenants = report_on_tenants(daemon, Extent::ThisHost);
    add_quotas(&mut registry, &tenants);
    add_consumption(&mut registry, daemon, &tenants, &sandboxes);

    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry)
        .map_err(|_| Kind::Internal.because("cannot encode the metrics"))?;
    Ok(text)
}

fn add_host(registry: &mut Registry, daemon: &Daemon, sandboxes: &[Arc<SandboxRecord>]) {
    let by_state = Family::<Label<&str>, Gauge>::default();
    for state in ["running", "paused", "suspended", "lost"] {
        let count = sandboxes.iter().filter(|record| state_label(record.state) == state).count();
        by_state.get_or_create(&[("state", state)]).set(count as u64);
    }
    registry.register("sandboxes", "Sandboxes, by state", by_state);

    let in_memory = sandboxes.iter().filter(|record| record.state.has_vm());
    let memory_bytes: u64 = in_memory.map(|record| bytes(record.memory_mib.into())).sum();
    registry.register("guest_memory_bytes", "The memory that guests may use", ConstGauge::new(memory_bytes));
    registry.register("snapshots", "Tenants' snapshots", ConstGauge::new(daemon.catalog.snapshots.count()));
    registry.register("creates", "Sandboxes created or forked", ConstCounter::new(daemon.history.creates()));
}

fn state_label(state: State) -> &'static str {
    match state {
        State::Running { .. } => "running",
        State::Paused { .. } => "paused",
        State::Suspended { .. } => "suspended",
        // A sandbox that is starting or gone is not listed.
        State::Lost | State::Starting | State::Gone => "lost",
    }
}

fn add_store(registry: &mut Registry, replication: &Replication, sandboxes: &[Arc<SandboxRecord>]) {
    let is_unstored = |record: &&Arc<SandboxRecord>| {
        record.state.snapshot().is_some() && !replication.ownership.upload_status(&record.id).is_done()
    };
    let unstored = ConstGauge::new(sandboxes.iter().filter(is_unstored).count());
    registry.register("unstored_sandboxes", "Sandboxes whose last snapshot the store lacks", unstored);
    let queued = ConstGauge::new(replication.backlog_len());
    registry.register(
        "unstored_changes",
        "Kills, and changes to other records, that the store lacks",
        queued,
    );
    registry.register(
        "layers_sent",
        "Layers sent to the store",
        ConstCounter::new(replication.layers_uploaded()),
    );
}

fn add_quotas(registry: &mut Registry, tenants: &[TenantReport]) {
    let used = Family::<[(&str, String); 2], Gauge>::default();
    let allowed = Family::<[(&str, String); 2], Gauge>::default();
    for tenant in tenants {
        let add = |resource: &str, usage: u64, quota: Option<u64>| {
            let labels = [("tenant", tenant.name.clone()), ("resource", resource.into())];
            used.get_or_create(&labels).set(within_range(usage));
            if let Some(quota) = quota {
                allowed.get_or_create(&labels).set(within_range(quota));
            }
        };
        let quotas = tenant.quotas;
        add("sandboxes", tenant.sandboxes, Some(quotas.sandboxes));
        add("cpus", tenant.cpus, Some(quotas.cpus));
        add("memory_bytes", bytes(tenant.memory_mib), Some(bytes(quotas.memory_mib)));
        add("snapshots", tenant.snapshots, Some(quotas.snapshots));
        add("secrets", tenant.secrets, Some(quotas.secrets));
        add("storage_bytes", bytes(tenant.storage_mib), quotas.storage_mib.map(bytes));
    }
    registry.register("tenant_usage", "What counts against a tenant's quotas on this host", used);
    registry.register("tenant_quota", "A tenant's quotas", allowed);
}

fn add_consumption(
    registry: &mut Registry,
    daemon: &Daemon,
    tenants: &[TenantReport],
    sandboxes: &[Arc<SandboxRecord>],
) {
    let mut memory_by_tenant = BTreeMap::<&String, u64>::new();
    for record in sandboxes.iter().filter(|record| record.state.has_vm()) {
        *memory_by_tenant.entry(&record.tenant).or_default() += daemon.meter.memory_bytes(&record.id);
    }
    let memory = Family::<Label<String>, Gauge>::default();
    let cpu = Family::<Label<String>, Counter<f64, AtomicU64>>::default();
    let received = Family::<Label<String>, Counter>::default();
    let sent = Family::<Label<String>, Counter>::default();
    for TenantReport { name: tenant, .. } in tenants {
        let label = [("tenant", tenant.clone())];
        let totals = daemon.meter.totals_of(tenant);
        memory.get_or_create(&label).set(memory_by_tenant.get(tenant).copied().unwrap_or(0));
        cpu.get_or_create(&label).inc_by(totals.cpu_time.as_secs_f64());
        received.get_or_create(&label).inc_by(totals.received_bytes);
        sent.get_or_create(&label).inc_by(totals.sent_bytes);
    }
    registry.register(
        "tenant_memory_bytes",
        "The host's memory that a tenant's VMs have to themselves",
        memory,
    );
    registry.register("tenant_cpu_seconds", "The CPU time of a tenant's VMs", cpu);
    registry.register(
        "tenant_received_bytes",
        "What a tenant's guests have received from the gateway",
        received,
    );
    registry.register("tenant_sent_bytes", "What a tenant's guests have sent to the gateway", sent);
}

fn bytes(mib: u64) -> u64 {
    mib.saturating_mul(1 << 20)
}

/// The encoder takes no gauge beyond the range of an `i64`, and a quota may be any `u64`.
fn within_range(value: u64) -> u64 {
    value.min(i64::MAX.unsigned_abs())
}
