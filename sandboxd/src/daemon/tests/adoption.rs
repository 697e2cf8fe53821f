//! What the next daemon does with the VMs that the last daemon left running.

use super::host::{FOREVER_SECONDS, Host, SECRET, TENANT, new_sandbox_with_secret};
use super::stand_in::{Guest, INJECTED};
use crate::daemon::database::Survive;
use crate::daemon::labels::Labels;
use crate::daemon::tests::host::new_secret;
use crate::daemon::{SandboxRecord, State, now};
use crate::sandbox::Scope;

/// Changes the stored record alone, as if the daemon had died in the midst of a change.
fn rewrite_record(host: &Host, id: &str, change: impl FnOnce(&mut SandboxRecord)) {
    let table = host.daemon().sandboxes.stored_records();
    let mut record = SandboxRecord::clone(&table.get(id).unwrap());
    change(&mut record);
    table.put(record, Survive::DaemonCrash).unwrap();
}

#[test]
fn an_adopted_vm_gets_the_state_and_the_secrets_that_the_database_has() {
    let mut host = Host::standalone(0);
    host.run(host.daemon().create_secret(TENANT, new_secret(SECRET, "value"))).unwrap();
    let id = host.run(host.daemon().creator.create(TENANT, new_sandbox_with_secret())).unwrap().id.clone();
    host.vms.set_memory(&id, 7);
    let deadline = host.daemon().sandboxes.get(&id).unwrap().ends;
    host.daemon().tenants.secrets.remove(TENANT, SECRET).unwrap();
    rewrite_record(&host, &id, |record| record.state = State::Paused { checkpoint: None });
    host.kill_daemon();
    host.start();

    assert_eq!(host.guest(&id), Some(Guest { memory: 7, is_paused: true, has_secret: false }));
    assert_eq!(host.daemon().sandboxes.get(&id).unwrap().ends, deadline);
    assert_eq!(host.daemon().admission.usage_by_tenant()[TENANT].cpus, 1);
    host.run(host.daemon().sandboxes.suspend(TENANT, &id, Scope::Flushed)).unwrap();
    assert_eq!(host.vms.vm_count(), 0);
}

#[test]
fn a_vm_that_no_record_names_is_ended_and_its_sandbox_goes_by_the_record() {
    let mut host = Host::standalone(0);
    let killed = host.create(1);
    let rolled_back = host.create(2);
    host.run(host.daemon().sandboxes.checkpoint(TENANT, &rolled_back)).unwrap();
    host.vms.set_memory(&rolled_back, 3);
    host.daemon().sandboxes.stored_records().remove(&killed, Survive::DaemonCrash).unwrap();
    rewrite_record(&host, &rolled_back, |record| record.worker = Some("another".into()));
    host.kill_daemon();
    host.start();

    assert!(!host.has(&killed));
    assert_eq!(host.guest(&rolled_back).unwrap().memory, 2);
    assert_eq!(host.vms.vm_count(), 1);
}

#[test]
fn a_timeout_that_passed_with_no_daemon_leaves_time_to_extend_it() {
    let mut host = Host::standalone(0);
    let id = host.create(1);
    rewrite_record(&host, &id, |record| record.ends = now() - 1);
    host.kill_daemon();
    host.start();
    host.run(host.daemon().sandboxes.set_timeout(TENANT, &id, FOREVER_SECONDS)).unwrap();
    assert_eq!(host.guest(&id).unwrap().memory, 1);
}

#[test]
fn neither_a_stop_that_cannot_store_nor_a_start_that_cannot_adopt_loses_a_sandbox() {
    let mut host = Host::standalone(0);
    let id = host.create(1);
    host.vms.set_failure_percent(100);
    assert_eq!(host.run(host.daemon().stop()), 1);
    host.kill_daemon();
    let refusal = host.try_start().unwrap_err();
    assert_eq!(refusal.message, format!("cannot adopt 1 running sandboxes: {INJECTED}"));

    host.vms.set_failure_percent(0);
    host.start();
    assert_eq!(host.guest(&id), Some(Guest { memory: 1, is_paused: false, has_secret: false }));
}

#[test]
fn a_secret_that_has_outgrown_a_rule_keeps_neither_a_removal_nor_an_adoption_from_working() {
    let mut host = Host::standalone(0);
    for name in [SECRET, "long"] {
        host.run(host.daemon().create_secret(TENANT, new_secret(name, "value"))).unwrap();
    }
    let mut new = new_sandbox_with_secret();
    let header = Labels::from([("Authorization".into(), "Bearer ${e2b.secrets.long}".into())]);
    new.egress.headers.insert("example.com".into(), header);
    let id = host.run(host.daemon().creator.create(TENANT, new)).unwrap().id.clone();
    host.run(host.daemon().update_secret(TENANT, "long".into(), "x".repeat(16_384), None)).unwrap();
    host.run(host.daemon().remove_secret(TENANT, SECRET.into())).unwrap();
    assert!(!host.guest(&id).unwrap().has_secret);
    host.kill_daemon();
    host.start();
    assert!(host.guest(&id).is_some());
}
