//! Several nodes of a cluster in one process, over an object store and an API server in memory.

use std::sync::atomic::Ordering;

use cluster::memory::{Fault, Servers};

use super::host::{FOREVER_SECONDS, Host, SECRET, TENANT, new_sandbox, new_sandbox_with_secret, wait_until};
use crate::daemon::labels::Labels;
use crate::daemon::tests::host::new_secret;
use crate::daemon::{Kind, Location, NewSandbox, Quotas};
use crate::sandbox::Scope;

fn start_cluster<const N: usize>() -> [Host; N] {
    let servers = Servers::default();
    let nodes = std::array::from_fn(|_| Host::in_cluster(&servers));
    wait_until_all_are_open(&nodes);
    nodes
}

fn wait_until_all_are_open(nodes: &[Host]) {
    for node in nodes {
        wait_until("every node knows that all are open", || {
            node.members().all().iter().filter(|member| !member.announcement().draining).count()
                == nodes.len()
        });
    }
}

fn id_of(node: &Host) -> String {
    node.members().me().into()
}

fn checkpoint(node: &Host, id: &str) {
    node.run(node.daemon().sandboxes.checkpoint(TENANT, id)).unwrap();
    node.wait_until_stored(id);
}

fn suspend(node: &Host, id: &str) {
    node.run(node.daemon().sandboxes.suspend(TENANT, id, Scope::Flushed)).unwrap();
    node.wait_until_stored(id);
}

/// Returns the memory that the sandbox has after the resume.
fn resume(node: &Host, id: &str) -> u64 {
    node.run(node.daemon().sandboxes.resume(TENANT, id, FOREVER_SECONDS)).unwrap();
    node.guest(id).unwrap().memory
}

#[test]
fn a_dead_nodes_sandboxes_go_on_elsewhere_from_what_was_stored() {
    let [mut dead, survivor] = start_cluster();
    let suspended = dead.create(1);
    let checkpointed = dead.create(2);
    let never_stored = dead.create(3);
    suspend(&dead, &suspended);
    checkpoint(&dead, &checkpointed);
    dead.vms.set_memory(&checkpointed, 20);
    let dead_id = id_of(&dead);
    dead.crash();
    survivor.declare_dead(&dead_id);

    wait_until("the checkpointed sandbox runs again", || survivor.guest(&checkpointed).is_some());
    assert_eq!(survivor.guest(&checkpointed).unwrap().memory, 2);
    assert!(survivor.daemon().sandboxes.get(&checkpointed).unwrap().failure.is_some());
    wait_until("the suspended sandbox has been taken in", || survivor.has(&suspended));
    assert_eq!(survivor.guest(&suspended), None);
    assert_eq!(resume(&survivor, &suspended), 1);
    assert!(!survivor.has(&never_stored));

    dead.start();
    wait_until("the old copies are gone", || !dead.has(&suspended) && !dead.has(&checkpointed));
    assert_eq!(dead.vms.vm_count(), 0);
}

#[test]
fn nodes_that_race_for_a_dead_nodes_sandboxes_leave_one_owner_for_each() {
    let [mut dead, first, second] = start_cluster();
    let ids: Vec<_> = (0..20).map(|memory| dead.create(memory)).collect();
    for id in &ids {
        suspend(&dead, id);
    }
    let dead_id = id_of(&dead);
    dead.crash();
    first.declare_dead(&dead_id);
    std::thread::scope(|scope| {
        for node in [&first, &second] {
            scope.spawn(|| {
                wait_until("the node knows of the death", || node.members().get(&dead_id).is_none());
                for id in &ids {
                    node.run(node.ownership().locate_or_take_in(id));
                }
            });
        }
    });

    for (memory, id) in (0..).zip(&ids) {
        wait_until("the sandbox has an owner", || first.has(id) || second.has(id));
        assert_ne!(first.has(id), second.has(id));
        assert_eq!(resume(if first.has(id) { &first } else { &second }, id), memory);
    }
}

#[test]
fn a_node_that_was_cut_off_cannot_resume_and_ends_its_copy_when_it_returns() {
    let [cut_off, other] = start_cluster();
    let running = cut_off.create(1);
    let suspended = cut_off.create(2);
    checkpoint(&cut_off, &running);
    suspend(&cut_off, &suspended);
    cut_off.link().set_api_fault(Fault::Unreachable);
    other.declare_dead(&id_of(&cut_off));
    wait_until("the other node has both", || other.guest(&running).is_some() && other.has(&suspended));

    let resumed = cut_off.run(cut_off.daemon().sandboxes.resume(TENANT, &suspended, FOREVER_SECONDS));
    assert_eq!(resumed.err().unwrap().kind, Kind::Outage);
    cut_off.vms.set_memory(&running, 10);
    cut_off.run(cut_off.daemon().sandboxes.checkpoint(TENANT, &running)).unwrap();

    cut_off.link().set_api_fault(Fault::None);
    wait_until("the old copies are gone", || !cut_off.has(&running) && !cut_off.has(&suspended));
    wait_until("the old VM has ended", || cut_off.vms.vm_count() == 0);
    assert_eq!(other.guest(&running).unwrap().memory, 1);
    assert_eq!(resume(&other, &suspended), 2);
}

#[test]
fn a_drain_moves_each_sandbox_with_its_state_and_its_memory() {
    let [drained, other] = start_cluster();
    let running = drained.create(1);
    let paused = drained.create(2);
    let suspended = drained.create(3);
    drained.run(drained.daemon().sandboxes.pause(TENANT, &paused)).unwrap();
    suspend(&drained, &suspended);

    drained.run(drained.ownership().drain()).unwrap();
    assert!(drained.daemon().sandboxes.all().is_empty());
    assert_eq!(drained.vms.vm_count(), 0);
    assert!(
        matches!(drained.ownership().locate(&running), Location::There { node, .. } if node.id == id_of(&other))
    );
    let refused = drained.run(drained.daemon().creator.create(TENANT, new_sandbox()));
    assert_eq!(refused.err().unwrap().kind, Kind::Capacity);

    wait_until("the running sandbox runs", || other.guest(&running).is_some());
    wait_until("the paused sandbox is paused", || other.guest(&paused).is_some_and(|guest| guest.is_paused));
    wait_until("the suspended sandbox has arrived", || other.has(&suspended));
    assert_eq!(other.guest(&suspended), None);
    assert_eq!([&running, &paused, &suspended].map(|id| resume(&other, id)), [1, 2, 3]);
    assert_eq!(other.daemon().sandboxes.get(&running).unwrap().failure, None);
}

#[test]
fn a_sandbox_that_cannot_move_runs_on() {
    let [alone] = start_cluster();
    let id = alone.create(1);
    assert!(alone.run(alone.ownership().drain()).unwrap_err().message.contains("no other node"));
    assert_eq!(alone.guest(&id).unwrap().memory, 1);

    let [drained, _other] = start_cluster();
    let id = drained.create(2);
    drained.link().set_store_fault(Fault::Unreachable);
    assert!(drained.run(drained.ownership().drain()).unwrap_err().message.contains("stay on this node"));
    assert!(!drained.guest(&id).unwrap().is_paused);
}

#[test]
fn a_suspend_during_an_outage_says_that_it_is_not_stored_and_is_stored_afterwards() {
    let faults = [Fault::Unreachable, Fault::WritesFail, Fault::RepliesLost];
    let set_faults =
        [cluster::memory::Connection::set_store_fault, cluster::memory::Connection::set_api_fault];
    for (fault, set_fault) in faults.into_iter().flat_map(|fault| set_faults.map(|set| (fault, set))) {
        let [mut node, other] = start_cluster();
        let id = node.create(7);
        set_fault(node.link(), fault);
        node.run(node.daemon().sandboxes.suspend(TENANT, &id, Scope::Flushed)).unwrap();
        assert_eq!(node.run(node.ownership().wait_for_upload(&id)), Some(false), "{fault:?}");

        set_fault(node.link(), Fault::None);
        node.wait_until_stored(&id);
        let node_id = id_of(&node);
        node.crash();
        other.declare_dead(&node_id);
        wait_until("the other node has the sandbox", || other.has(&id));
        assert_eq!(resume(&other, &id), 7, "{fault:?}");
    }
}

#[test]
fn a_kill_is_confirmed_only_once_the_nodes_death_cannot_undo_it() {
    let [mut node, other] = start_cluster();
    let killed = node.create(1);
    let kept = node.create(2);
    suspend(&node, &killed);
    suspend(&node, &kept);
    node.link().set_api_fault(Fault::Unreachable);
    node.run(node.daemon().sandboxes.kill(TENANT, &killed)).unwrap();
    assert_eq!(node.run(node.ownership().confirm_removal(TENANT, &killed)).unwrap_err().kind, Kind::Outage);

    // The removal outlasts a crash.
    node.crash();
    node.link().set_api_fault(Fault::None);
    node.start();
    assert!(!node.has(&killed));
    node.run(node.ownership().confirm_removal(TENANT, &killed)).unwrap();

    let node_id = id_of(&node);
    node.crash();
    other.declare_dead(&node_id);
    wait_until("the other node has the sandbox that was kept", || other.has(&kept));
    assert!(matches!(other.run(other.ownership().locate_or_take_in(&killed)), Location::Here));
    assert!(!other.has(&killed));
}

#[test]
fn a_secret_reaches_every_node_and_leaves_their_vms_when_it_is_removed() {
    let [first, second] = start_cluster();
    let create = |node: &Host| node.run(node.daemon().create_secret(TENANT, new_secret(SECRET, "value")));
    create(&first).unwrap();
    assert_eq!(create(&second).err().unwrap().kind, Kind::Conflict);
    wait_until("the second node has the secret", || {
        second.daemon().tenants.secrets.find(TENANT, SECRET).is_ok()
    });
    let record = second.run(second.daemon().creator.create(TENANT, new_sandbox_with_secret())).unwrap();
    assert!(second.guest(&record.id).unwrap().has_secret);

    first.run(first.daemon().remove_secret(TENANT, SECRET.into())).unwrap();
    wait_until("the VM has lost the secret", || !second.guest(&record.id).unwrap().has_secret);
}

#[test]
fn a_snapshot_serves_on_every_node_and_its_files_go_with_it() {
    let [first, second] = start_cluster();
    let id = first.create(5);
    let snapshot =
        first.run(first.daemon().take_snapshot(TENANT, &id, Some("saved".into()), Scope::Flushed)).unwrap();
    let snapshots = &second.daemon().catalog.snapshots;
    wait_until("the second node knows the snapshot", || snapshots.find(TENANT, "saved").is_ok());
    let new = NewSandbox { template: "saved".into(), ..new_sandbox() };
    let copy = second.run(second.daemon().creator.create(TENANT, new)).unwrap();
    assert_eq!(second.guest(&copy.id).unwrap().memory, 5);
    assert!(snapshots.dir_of(&snapshot.id).exists());

    first.run(first.daemon().blocking(TENANT, |daemon| daemon.catalog.remove(TENANT, "saved"))).unwrap();
    wait_until("the second node's files are gone", || !snapshots.dir_of(&snapshot.id).exists());
    assert!(snapshots.find(TENANT, "saved").is_err());
}

#[test]
fn a_key_and_its_tenants_quota_span_the_nodes() {
    let [first, second] = start_cluster();
    let quotas = Quotas { sandboxes: 1, ..Quotas::default() };
    let create_key =
        move |daemon: &crate::daemon::Daemon| daemon.tenants.keys.create(TENANT, false, Some(quotas));
    let key = first.run(first.daemon().blocking(TENANT, create_key)).unwrap();
    wait_until("the second node knows the key", || {
        second.daemon().tenants.keys.authenticate(&key.text).is_ok()
    });

    first.create(1);
    // Opening a node makes it announce itself.
    first.run(first.ownership().open()).unwrap();
    wait_until("the second node knows of the sandbox", || {
        second.members().others()[0].announcement().sandboxes == 1
    });
    let refused = second.run(second.daemon().creator.create(TENANT, new_sandbox()));
    assert_eq!(refused.err().unwrap().kind, Kind::Quota);
}

#[test]
fn a_record_that_could_never_be_stored_is_refused_at_once() {
    let [node] = start_cluster();
    let metadata = Labels::from([("large".into(), "x".repeat(300 << 10))]);
    let refused = node.run(node.daemon().creator.create(TENANT, NewSandbox { metadata, ..new_sandbox() }));
    assert!(refused.err().unwrap().message.contains("240 KiB"));
    assert_eq!(node.vms.vm_count(), 0);
}

#[test]
fn through_random_drains_deaths_and_restarts_each_sandbox_runs_once_with_its_last_stored_memory() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut nodes: [Host; 3] = start_cluster();
    let ids: Vec<_> = (0..6).map(|index| nodes[index % nodes.len()].create(0)).collect();
    for memory in 1..=60 {
        for id in &ids {
            let owner = nodes.iter().find(|node| node.has(id)).unwrap();
            owner.vms.set_memory(id, memory);
            checkpoint(owner, id);
        }

        let victim = rng.usize(..nodes.len());
        let victim_id = id_of(&nodes[victim]);
        match rng.u32(..4) {
            0 => {
                let node = &nodes[victim];
                node.run(node.ownership().drain()).unwrap();
                node.run(node.ownership().open()).unwrap();
            }
            1 => {
                nodes[victim].stop();
                nodes[victim].start();
            }
            2 => {
                nodes[victim].crash();
                nodes[victim].start();
            }
            _ => {
                // The node comes back while the others are taking its sandboxes over.
                nodes[victim].crash();
                nodes[(victim + 1) % nodes.len()].declare_dead(&victim_id);
                nodes[victim].start();
            }
        }

        wait_until_all_are_open(&nodes);
        for id in &ids {
            wait_until("one node has the sandbox, and runs it", || {
                let copies = nodes.iter().filter(|node| node.has(id)).count();
                copies == 1 && nodes.iter().any(|node| node.guest(id).is_some())
            });
            let guests: Vec<_> = nodes.iter().flat_map(|node| node.vms.guests(id)).collect();
            assert_eq!(guests.len(), 1, "round {memory}");
            assert_eq!(guests[0].memory, memory);
        }
    }
}

#[test]
fn a_node_adopts_a_vm_only_if_its_sandbox_has_no_successor() {
    let [mut node, other] = start_cluster();
    let id = node.create(1);
    checkpoint(&node, &id);
    node.vms.set_memory(&id, 2);
    node.kill_daemon();
    node.start();
    assert_eq!(node.guest(&id).unwrap().memory, 2);
    assert_eq!(node.vms.adoptions.swap(0, Ordering::Relaxed), 1);

    let node_id = id_of(&node);
    node.kill_daemon();
    other.declare_dead(&node_id);
    wait_until("the other node runs the sandbox", || other.guest(&id).is_some());
    node.start();
    assert_eq!(node.vms.vm_count(), 0);
    assert_eq!(node.vms.adoptions.load(Ordering::Relaxed), 0);
    wait_until("the old copy is gone", || !node.has(&id));
    assert_eq!(other.guest(&id).unwrap().memory, 1);
}
