//! Cases of one sandbox's life that the random runs do not reach: deadlines, repeats, and failures of the daemon.

use std::sync::{Arc, mpsc};

use futures_util::FutureExt;
use futures_util::future::join_all;

use super::host::{FOREVER_SECONDS, Host, TENANT, new_sandbox, wait_until};
use crate::daemon::database::Survive;
use crate::daemon::lifecycle::{GuestSetup, Managed};
use crate::daemon::{Idempotency, Kind, NewSandbox, Quotas, SandboxRecord, State, now};
use crate::sandbox::Scope;

fn create(host: &Host, new: NewSandbox) -> String {
    host.run(host.daemon().creator.create(TENANT, new)).unwrap().id.clone()
}

#[test]
fn a_suspended_sandbox_is_removed_when_its_retention_ends() {
    let host = Host::standalone(0);
    let id = create(&host, NewSandbox { retention_seconds: Some(0), ..new_sandbox() });
    host.run(host.daemon().sandboxes.pause(TENANT, &id)).unwrap();
    host.run(host.daemon().sandboxes.suspend(TENANT, &id, Scope::Flushed)).unwrap();
    wait_until("the sandbox is gone", || host.daemon().sandboxes.handle(&id).is_none());
    assert!(!host.data_dir().join("sandboxes").join(&id).exists());
}

#[test]
fn a_crashed_vm_goes_back_to_its_periodic_checkpoint() {
    let host = Host::standalone(0);
    let id = create(&host, NewSandbox { checkpoint_seconds: Some(1), ..new_sandbox() });
    let state = || host.daemon().sandboxes.get(&id).unwrap().state;
    host.vms.set_memory(&id, 7);
    // A checkpoint that was under way may have the old memory, so wait for the one after that.
    let wanted = state().snapshot().map_or(1, |number| number + 2);
    wait_until("there is a new checkpoint", || state().snapshot() >= Some(wanted));
    host.vms.crash(&id);
    wait_until("the sandbox is suspended", || !state().has_vm());
    host.run(host.daemon().sandboxes.resume(TENANT, &id, FOREVER_SECONDS)).unwrap();
    assert_eq!(host.guest(&id).unwrap().memory, 7);
}

#[test]
fn after_a_rollback_a_crash_leads_to_that_snapshot_even_if_it_has_been_removed() {
    let mut host = Host::standalone(0);
    let id = host.create(1);
    let snapshot = host.run(host.daemon().take_snapshot(TENANT, &id, None, Scope::Flushed)).unwrap();
    host.vms.set_memory(&id, 2);
    host.run(host.daemon().sandboxes.suspend(TENANT, &id, Scope::Flushed)).unwrap();
    host.run(host.daemon().roll_back(TENANT, &id, snapshot.id.clone())).unwrap();
    host.daemon().catalog.remove(TENANT, &snapshot.id).unwrap();
    host.vms.set_memory(&id, 3);
    host.crash();
    host.start();
    assert_eq!(host.guest(&id).unwrap().memory, 1);
}

#[test]
fn a_lost_sandbox_counts_against_the_quota_until_its_record_expires() {
    let host = Host::standalone(0);
    let sandboxes = &host.daemon().sandboxes;
    let id = create(&host, NewSandbox { timeout_seconds: u32::MAX, ..new_sandbox() });
    host.vms.crash(&id);
    wait_until("the sandbox is lost", || sandboxes.get(&id).unwrap().state == State::Lost);
    assert_eq!(host.daemon().admission.usage_by_tenant()[TENANT].sandboxes, 1);
    let hours_left = (sandboxes.get(&id).unwrap().ends - now()) / 3_600_000;
    assert!((23..=24).contains(&hours_left), "{hours_left}");

    let let_the_day_pass =
        |sandbox: &mut Managed| sandbox.amend(Survive::DaemonCrash, |record| record.ends = now());
    host.run(sandboxes.handle(&id).unwrap().call(let_the_day_pass)).unwrap();
    wait_until("the record is gone", || !host.has(&id));
    assert!(host.daemon().admission.usage_by_tenant().is_empty());
}

#[test]
fn a_tenant_over_its_quota_of_sandboxes_creates_no_more_but_keeps_those_it_has() {
    let mut host = Host::standalone(0);
    let kept = host.create(1);
    let lost = host.create(2);
    host.vms.crash(&lost);
    wait_until("the sandbox is lost", || host.daemon().sandboxes.get(&lost).unwrap().state == State::Lost);
    let quotas = Quotas { sandboxes: 1, ..Quotas::default() };
    host.daemon().tenants.keys.create(TENANT, false, Some(quotas)).unwrap();
    host.stop();
    host.start();
    assert_eq!(host.guest(&kept).unwrap().memory, 1);
    host.run(host.daemon().sandboxes.kill(TENANT, &kept)).unwrap();
    let refused = host.run(host.daemon().creator.create(TENANT, new_sandbox()));
    assert_eq!(refused.err().unwrap().kind, Kind::Quota);
}

#[test]
fn racing_repeats_of_a_create_make_one_sandbox_and_another_request_with_that_key_is_refused() {
    let host = Host::standalone(0);
    let create = |request: &str| {
        let idempotency = Idempotency { key: "key".into(), request_hash: request.into() };
        host.daemon().creator.create(TENANT, NewSandbox { idempotency: Some(idempotency), ..new_sandbox() })
    };
    let answers = host.run(join_all((0..20).map(|_| create("first"))));
    let [only] = &host.daemon().sandboxes.all()[..] else { panic!("there should be one sandbox") };
    assert!(answers.iter().all(|answer| answer.as_ref().unwrap().id == only.id));
    assert_eq!(host.run(create("second")).err().unwrap().kind, Kind::Conflict);
}

#[test]
fn a_call_does_not_act_on_a_vm_whose_end_has_not_been_signalled_yet() {
    let host = Host::standalone(0);
    let id = host.create(1);
    host.run(host.daemon().sandboxes.checkpoint(TENANT, &id)).unwrap();
    host.vms.crash_silently(&id);
    let resumed = host.run(host.daemon().sandboxes.resume(TENANT, &id, FOREVER_SECONDS)).unwrap();
    assert!(!resumed.was_running);
    assert_eq!(host.guest(&id).unwrap().memory, 1);
}

#[test]
fn a_full_queue_refuses_calls_holds_up_no_other_sandbox_and_takes_a_kill_whose_caller_hangs_up() {
    let host = Host::standalone(0);
    let id = host.create(1);
    let sandboxes = &host.daemon().sandboxes;
    let handle = sandboxes.handle(&id).unwrap();
    let (release, released) = mpsc::channel::<()>();
    let (report_start, started) = mpsc::channel();
    let slow_job = move |_: &mut _| {
        report_start.send(()).unwrap();
        released.recv().unwrap();
        Ok(())
    };
    // Each call is polled once, and then dropped.
    assert!(handle.call(slow_job).now_or_never().is_none());
    started.recv().unwrap();
    for _ in 0..1000 {
        assert!(handle.call(|_| Ok(())).now_or_never().is_none());
    }
    assert_eq!(host.run(sandboxes.checkpoint(TENANT, &id)).unwrap_err().kind, Kind::Busy);
    host.run(sandboxes.checkpoint(TENANT, &host.create(2))).unwrap();
    host.run(async { assert!(sandboxes.kill(TENANT, &id).now_or_never().is_none()) });
    release.send(()).unwrap();
    wait_until("the sandbox is gone", || !host.has(&id));
}

#[test]
fn calls_that_race_with_a_kill_are_all_answered() {
    let host = Host::standalone(0);
    for _ in 0..300 {
        let id = host.create(1);
        let handle = host.daemon().sandboxes.handle(&id).unwrap();
        let call_until_gone = |_| {
            let handle = handle.clone();
            tokio::spawn(async move { while handle.call_unless_gone(|_| Ok(())).await.unwrap().is_some() {} })
        };
        host.run(async {
            let callers: Vec<_> = (0..4).map(call_until_gone).collect();
            host.daemon().sandboxes.kill(TENANT, &id).await.unwrap();
            let answered = tokio::time::timeout(std::time::Duration::from_secs(120), join_all(callers)).await;
            assert!(answered.unwrap().iter().all(Result::is_ok));
        });
    }
}

#[test]
fn a_removal_that_the_database_refuses_is_tried_again() {
    let host = Host::standalone(0);
    let id = host.create(1);
    let sandboxes = &host.daemon().sandboxes;
    let table = sandboxes.stored_records();
    table
        .database()
        .execute("CREATE TRIGGER refuse BEFORE DELETE ON records BEGIN SELECT RAISE(FAIL, 'no'); END");
    assert_eq!(host.run(sandboxes.kill(TENANT, &id)).unwrap_err().kind, Kind::Internal);
    assert_eq!(sandboxes.get(&id).unwrap().state, State::Lost);
    assert_eq!(host.vms.vm_count(), 0);

    table.database().execute("DROP TRIGGER refuse");
    wait_until("the sandbox is gone", || !host.has(&id));
    assert!(table.get(&id).is_none());
}

#[test]
fn a_start_that_panics_is_an_internal_error_and_leaves_nothing() {
    let host = Host::standalone(0);
    let sandboxes = &host.daemon().sandboxes;
    let existing = Arc::unwrap_or_clone(sandboxes.get(&host.create(1)).unwrap());
    let record = SandboxRecord { id: "new".into(), state: State::Gone, ..existing };
    let started = host.run(async {
        sandboxes
            .launch(record, || panic!("on purpose"), GuestSetup::default(), FOREVER_SECONDS)
            .unwrap()
            .wait()
            .await
    });
    assert_eq!(started.err().unwrap().kind, Kind::Internal);
    wait_until("the task has ended", || sandboxes.handle("new").is_none());
    assert_eq!(host.daemon().admission.usage_by_tenant()[TENANT].sandboxes, 1);
}
