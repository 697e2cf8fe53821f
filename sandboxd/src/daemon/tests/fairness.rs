//! One tenant's share of the daemon, and of a host that is short of memory.

use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, RwLock};

use futures_util::future::{join_all, join3};

use super::host::{BLANK, Host, SIZES, TENANT, wait_until};
use crate::daemon::lifecycle::{GuestSetup, Origin, Shedder};
use crate::daemon::{Kind, Lane, Quotas, SandboxRecord, State};
use crate::sandbox::Scope;

/// Creates a sandbox for the tenant `other`.
fn create_for_other(host: &Host, like: &str, memory: u64) -> String {
    let sandboxes = &host.daemon().sandboxes;
    let snapshots = &host.daemon().catalog.snapshots;
    let blank = snapshots.open(&snapshots.find(TENANT, BLANK).unwrap()).unwrap();
    let model = Arc::unwrap_or_clone(sandboxes.get(like).unwrap());
    let record =
        SandboxRecord { id: crate::random::id(), tenant: "other".into(), state: State::Gone, ..model };
    let launch = || sandboxes.launch(record, || Ok(Origin::Snapshot(blank)), GuestSetup::default(), 3600);
    let id = host.run(async { launch().unwrap().wait().await }).unwrap().id.clone();
    host.vms.set_memory(&id, memory);
    id
}

#[test]
fn a_tenants_slow_work_takes_no_thread_from_another_tenant_or_from_its_own_commands() {
    let host = Host::standalone(0);
    let others = create_for_other(&host, &host.create(1), 1);
    let gate = Arc::new(RwLock::new(()));
    let closed = gate.write().unwrap();
    let begun = Arc::new(AtomicUsize::new(0));
    // More than this runtime has threads.
    for _ in 0..600 {
        let daemon = Arc::clone(host.daemon());
        let gate = Arc::clone(&gate);
        let begun = Arc::clone(&begun);
        let wait = move |_: &_| {
            begun.fetch_add(1, Ordering::Relaxed);
            drop(gate.read());
            Ok(())
        };
        host.run(async { _ = tokio::spawn(async move { daemon.blocking(TENANT, wait).await }) });
    }
    wait_until("the tenant's threads are all busy", || begun.load(Ordering::Relaxed) >= 128);

    host.run(host.daemon().sandboxes.checkpoint("other", &others)).unwrap();
    host.run(host.daemon().tenants.threads.run(TENANT, Lane::Traffic, || Ok(()))).unwrap();
    assert_eq!(begun.load(Ordering::Relaxed), 128);
    drop(closed);
    wait_until("the rest of the work has had its turn", || begun.load(Ordering::Relaxed) == 600);
}

#[test]
fn a_tenants_calls_are_limited_over_all_its_keys_until_some_end() {
    let host = Host::standalone(0);
    let tenants = &host.daemon().tenants;
    let [first, second, others] =
        [TENANT, TENANT, "other"].map(|tenant| tenants.keys.create(tenant, false, None).unwrap().record);
    let mut under_way = Vec::from_iter((0..4096).map(|_| tenants.calls.admit(&first).unwrap()));
    assert_eq!(tenants.calls.admit(&second).unwrap_err().kind, Kind::Busy);
    assert!(tenants.calls.admit(&others).is_ok());
    under_way.pop();
    assert!(tenants.calls.admit(&second).is_ok());
}

#[test]
fn failures_count_for_an_address_and_in_ipv6_for_its_network() {
    let host = Host::standalone(0);
    let calls = &host.daemon().tenants.calls;
    let address = |text: &str| text.parse::<IpAddr>().unwrap();
    let is_limited = |number| calls.count_failure(address(&format!("2001:db8::{number:x}"))).is_err();
    assert!((0..10_000).position(is_limited).unwrap() >= 100);
    for other in ["2001:db8:0:1::1", "192.0.2.1"] {
        calls.count_failure(address(other)).unwrap();
    }
}

#[test]
fn memory_is_taken_from_the_largest_sandbox_of_the_largest_tenant() {
    let host = Host::standalone(0);
    let [small, large] = [40, 50].map(|mib| host.create(mib));
    let others = create_for_other(&host, &small, 60);
    let state = |id: &str| host.daemon().sandboxes.get(id).unwrap().state;
    let mut shedder = Shedder::new(host.daemon().sandboxes.clone());

    host.run(async { shedder.suspend_largest(100) });
    wait_until("the sandbox is suspended", || state(&large).suspended_since().is_some());
    shedder.end_largest();
    wait_until("the other tenant's sandbox is lost", || state(&others) == State::Lost);
    assert!(
        host.daemon().sandboxes.get(&others).unwrap().failure.as_ref().unwrap().contains("out of memory")
    );
    assert!(state(&small).is_running());
}

#[test]
fn a_stop_does_not_wait_for_the_calls_in_a_sandboxs_queue() {
    let host = Host::standalone(0);
    let id = host.create(1);
    let daemon = host.daemon();
    let admission = Arc::clone(&daemon.admission);
    let until_the_stop = move |_: &mut _| {
        wait_until("the daemon is stopping", || admission.is_stopping());
        Ok(())
    };
    let handle = daemon.sandboxes.handle(&id).unwrap();
    let checkpoints = join_all((0..100).map(|_| daemon.sandboxes.checkpoint(TENANT, &id)));
    let (_, answers, failures) = host.run(join3(handle.call(until_the_stop), checkpoints, daemon.stop()));
    assert_eq!(failures, 0);
    assert!(
        answers.iter().all(|answer| answer.as_ref().is_err_and(|refusal| refusal.kind == Kind::Capacity))
    );
}

#[test]
fn suspends_and_resumes_get_no_more_disks_than_the_storage_quota_allows() {
    let host = Host::standalone(0);
    let quotas = Quotas { storage_mib: Some(u64::from(SIZES.disk_mib) + 10), ..Quotas::default() };
    host.daemon().tenants.keys.create(TENANT, false, Some(quotas)).unwrap();
    let sandboxes = &host.daemon().sandboxes;
    let ids = [1, 2].map(|memory| {
        let id = host.create(memory);
        host.run(sandboxes.suspend(TENANT, &id, Scope::Flushed)).unwrap();
        id
    });
    let refusals =
        ids.map(|id| host.run(sandboxes.resume(TENANT, &id, 3600)).err().map(|refusal| refusal.kind));
    assert_eq!(refusals, [None, Some(Kind::Quota)]);
}
