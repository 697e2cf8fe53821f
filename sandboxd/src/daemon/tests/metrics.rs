//! What the meter makes of VMs' readings, and what a scrape shows. A stand-in's readings follow its memory.

use cluster::memory::Servers;

use super::host::{FOREVER_SECONDS, Host, TENANT, new_sandbox};
use crate::daemon::{Kind, NewSandbox, Quotas, scrape};
use crate::sandbox::Scope;

#[track_caller]
fn value(host: &Host, series: &str) -> f64 {
    let text = scrape(host.daemon()).unwrap();
    let prefix = format!("sandboxd_{series} ");
    let found = text.lines().find_map(|line| line.strip_prefix(&prefix));
    found.unwrap_or_else(|| panic!("no {series} in {text}")).parse().unwrap()
}

#[test]
fn the_first_releases_metrics_keep_their_names_types_and_form() {
    let servers = Servers::default();
    let host = Host::with_backup(&servers);
    host.create(1);
    host.daemon().metrics.count_response(200, None);
    let text = scrape(host.daemon()).unwrap();
    for (name, kind, rest) in [
        ("sandboxes", "gauge", "{state=\"running\"} 1\n"),
        ("sandboxes", "gauge", "{state=\"lost\"} 0\n"),
        ("guest_memory_bytes", "gauge", " 134217728\n"),
        ("snapshots", "gauge", " 1\n"),
        ("creates_total", "counter", " 1\n"),
        ("unstored_sandboxes", "gauge", " 0\n"),
        ("unstored_changes", "gauge", " "),
        ("layers_sent_total", "counter", " "),
        ("http_responses_total", "counter", "{code=\"200\"} 1\n"),
    ] {
        assert!(text.contains(&format!("\n# TYPE sandboxd_{name} {kind}\n")), "{name}: {text}");
        assert!(text.contains(&format!("\nsandboxd_{name}{rest}")), "{name}: {text}");
    }
}

#[test]
fn histograms_count_the_changes_that_succeeded() {
    let host = Host::standalone(0);
    let sandboxes = &host.daemon().sandboxes;
    let id = host.create(1);
    let unknown = NewSandbox { template: "unknown".into(), ..new_sandbox() };
    assert!(host.run(host.daemon().creator.create(TENANT, unknown)).is_err());
    host.run(host.daemon().take_snapshot(TENANT, &id, None, Scope::Flushed)).unwrap();
    host.run(sandboxes.fork(TENANT, &id, 3, FOREVER_SECONDS)).unwrap();
    host.run(sandboxes.pause(TENANT, &id)).unwrap();
    host.run(sandboxes.resume(TENANT, &id, FOREVER_SECONDS)).unwrap();
    host.run(sandboxes.suspend(TENANT, &id, Scope::Flushed)).unwrap();
    // The second of these only extends the timeout.
    for _ in 0..2 {
        host.run(sandboxes.resume(TENANT, &id, FOREVER_SECONDS)).unwrap();
    }
    for (name, count) in [("create", 1.0), ("snapshot", 1.0), ("fork", 1.0), ("resume", 2.0)] {
        assert_eq!(value(&host, &format!("{name}_duration_seconds_count")), count, "{name}");
        assert!(value(&host, &format!("{name}_duration_seconds_sum")) > 0.0, "{name}");
    }
}

#[test]
fn a_tenants_usage_stands_beside_its_quotas_and_refusals_have_their_cause() {
    let host = Host::standalone(0);
    let quotas = Quotas { sandboxes: 4, memory_mib: u64::MAX, ..Quotas::default() };
    host.daemon().tenants.keys.create(TENANT, false, Some(quotas)).unwrap();
    host.create(1);
    let suspended = host.create(1);
    host.run(host.daemon().sandboxes.suspend(TENANT, &suspended, Scope::Flushed)).unwrap();
    host.daemon().metrics.count_response(429, Some(Kind::Quota));
    for (series, expected) in [
        (r#"tenant_usage{tenant="team",resource="sandboxes"}"#, 2.0),
        (r#"tenant_quota{tenant="team",resource="sandboxes"}"#, 4.0),
        (r#"tenant_usage{tenant="team",resource="cpus"}"#, 1.0),
        (r#"tenant_usage{tenant="team",resource="storage_bytes"}"#, f64::from(1025 << 20)),
        (r#"tenant_usage{tenant="default",resource="sandboxes"}"#, 0.0),
        (r#"refusals_total{cause="quota"}"#, 1.0),
        (r#"refusals_total{cause="capacity"}"#, 0.0),
    ] {
        assert_eq!(value(&host, series), expected, "{series}");
    }
}

#[test]
fn a_tenants_cpu_time_counts_each_vm_once_even_if_it_ended_between_samples() {
    let mut host = Host::standalone(0);
    let cpu_seconds = |host: &Host| value(host, r#"tenant_cpu_seconds_total{tenant="team"}"#);
    let brief = host.create(5);
    let lasting = host.create(2);
    host.run(host.daemon().sandboxes.kill(TENANT, &brief)).unwrap();
    assert_eq!(cpu_seconds(&host), 5.0);
    for _ in 0..2 {
        host.daemon().meter.sample_all();
        assert_eq!(cpu_seconds(&host), 7.0);
    }
    assert_eq!(value(&host, r#"tenant_sent_bytes_total{tenant="team"}"#), 21.0);
    assert_eq!(value(&host, r#"tenant_memory_bytes{tenant="team"}"#), f64::from(2 << 20));

    // A resume makes a new VM, which counts from zero.
    host.run(host.daemon().sandboxes.suspend(TENANT, &lasting, Scope::Flushed)).unwrap();
    host.run(host.daemon().sandboxes.resume(TENANT, &lasting, FOREVER_SECONDS)).unwrap();
    host.daemon().meter.sample_all();
    assert_eq!(cpu_seconds(&host), 9.0);

    // What an adopted VM used before is the last daemon's count.
    host.kill_daemon();
    host.start();
    host.daemon().meter.sample_all();
    host.vms.set_memory(&lasting, 3);
    host.daemon().meter.sample_all();
    assert_eq!(cpu_seconds(&host), 1.0);
}

#[test]
fn samples_are_limited_outlast_a_suspend_and_end_with_their_sandbox() {
    let host = Host::standalone(0);
    let meter = &host.daemon().meter;
    let id = host.create(0);
    for memory in 1..=200 {
        host.vms.set_memory(&id, memory);
        meter.sample_all();
    }
    host.run(host.daemon().sandboxes.suspend(TENANT, &id, Scope::Flushed)).unwrap();
    assert!(meter.read(&host.daemon().sandboxes.get(&id).unwrap()).is_none());
    let samples = meter.samples(&id);
    assert_eq!(samples.len(), 180);
    assert_eq!(samples[179].consumption.memory_bytes, Some(200 << 20));
    assert_eq!(samples[179].rates.cpu_percent, Some(100.0));
    host.run(host.daemon().sandboxes.kill(TENANT, &id)).unwrap();
    assert!(meter.samples(&id).is_empty());
}
