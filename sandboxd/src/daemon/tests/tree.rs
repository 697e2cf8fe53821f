//! Kept checkpoints, and the tree of a sandbox's snapshots, checkpoints and forks.

use std::fs;

use cluster::memory::Servers;

use super::host::{BLANK, FOREVER_SECONDS, Host, SIZES, TENANT, new_sandbox, wait_until};
use crate::daemon::database::Survive;
use crate::daemon::lifecycle::{Managed, Timeline};
use crate::daemon::{Kind, NewSandbox, NodeKind, Quotas, Result, TreeNode, fsck};
use crate::sandbox::Scope;
use crate::template::names::names_in;

fn create_keeping(host: &Host, count: u32) -> String {
    let new = NewSandbox { keep_checkpoints: Some(count), ..new_sandbox() };
    host.run(host.daemon().creator.create(TENANT, new)).unwrap().id.clone()
}

fn start_from(host: &Host, tenant: &str, template: &str) -> Result<String> {
    let new = NewSandbox { template: template.into(), ..new_sandbox() };
    Ok(host.run(host.daemon().creator.create(tenant, new))?.id.clone())
}

/// The guest sets its memory, and a checkpoint is taken. Returns the checkpoint's id.
fn step(host: &Host, id: &str, memory: u64) -> String {
    host.vms.set_memory(id, memory);
    host.run(host.daemon().sandboxes.checkpoint(TENANT, id)).unwrap().unwrap()
}

fn snapshot(host: &Host, id: &str) -> String {
    host.run(host.daemon().take_snapshot(TENANT, id, None, Scope::Flushed)).unwrap().id.clone()
}

fn fork(host: &Host, id: &str, count: u32) -> Vec<String> {
    let children = host.run(host.daemon().sandboxes.fork(TENANT, id, count, FOREVER_SECONDS)).unwrap();
    children.into_iter().map(|child| child.unwrap().id.clone()).collect()
}

fn kill(host: &Host, id: &str) {
    host.run(host.daemon().sandboxes.kill(TENANT, id)).unwrap();
}

/// Returns the guest's memory after the rollback.
fn roll_back(host: &Host, id: &str, target: &str) -> Result<u64> {
    host.run(host.daemon().roll_back(TENANT, id, target.into()))?;
    Ok(host.guest(id).unwrap().memory)
}

fn nodes(host: &Host, id: &str) -> Vec<TreeNode> {
    let nodes = host.daemon().tree(TENANT, id).unwrap().nodes;
    for (index, node) in nodes.iter().enumerate().skip(1) {
        assert!(
            nodes[..index].iter().any(|earlier| Some(&earlier.id) == node.parent.as_ref()),
            "{}",
            node.id
        );
    }
    nodes
}

#[track_caller]
fn find<'a>(nodes: &'a [TreeNode], id: &str) -> &'a TreeNode {
    nodes.iter().find(|node| node.id == id).unwrap()
}

#[track_caller]
fn parent<'a>(nodes: &'a [TreeNode], id: &str) -> &'a str {
    find(nodes, id).parent.as_ref().unwrap()
}

fn kept(host: &Host, id: &str) -> Vec<String> {
    let own = nodes(host, id).into_iter().filter(|node| node.sandbox == id && node.is_kept);
    own.map(|node| node.id).collect()
}

fn folder_count(host: &Host, id: &str) -> usize {
    names_in(&host.data_dir().join("sandboxes").join(id)).len()
}

#[test]
fn each_snapshot_checkpoint_fork_and_new_sandbox_hangs_from_what_came_before_it() {
    let mut host = Host::standalone(0);
    let id = create_keeping(&host, 5);
    let first = snapshot(&host, &id);
    let undone = step(&host, &id, 1);
    let child = fork(&host, &id, 1).remove(0);
    let of_child = snapshot(&host, &child);
    roll_back(&host, &id, &first).unwrap();
    let redone = step(&host, &id, 2);
    let from_snapshot = start_from(&host, TENANT, &of_child).unwrap();
    let from_checkpoint = start_from(&host, TENANT, &undone).unwrap();
    assert_eq!(host.guest(&from_checkpoint).unwrap().memory, 1);
    host.kill_daemon();
    host.start();

    let tree = nodes(&host, &from_snapshot);
    let expected = [
        (&id, NodeKind::Sandbox, BLANK),
        (&first, NodeKind::Snapshot, &id),
        (&undone, NodeKind::Checkpoint, &first),
        (&child, NodeKind::Fork, &undone),
        (&of_child, NodeKind::Snapshot, &child),
        (&redone, NodeKind::Checkpoint, &first),
        (&from_snapshot, NodeKind::Sandbox, &of_child),
        (&from_checkpoint, NodeKind::Sandbox, &undone),
    ];
    for (node, kind, wanted_parent) in expected {
        assert_eq!((find(&tree, node).kind, parent(&tree, node)), (kind, wanted_parent));
    }
    assert_eq!(find(&tree, &id).head.as_ref(), Some(&redone));
    assert_eq!(find(&tree, &from_snapshot).head.as_ref(), Some(&from_snapshot));
    assert_eq!(nodes(&host, &id).len(), tree.len());
}

#[test]
fn a_family_stays_whole_when_sandboxes_end_and_snapshots_are_removed() {
    let host = Host::standalone(0);
    let id = host.create(1);
    let removed = snapshot(&host, &id);
    let lasting = snapshot(&host, &id);
    step(&host, &id, 2);
    let [middle, barren] = fork(&host, &id, 2).try_into().unwrap();
    let grandchild = fork(&host, &middle, 1).remove(0);
    host.daemon().catalog.remove(TENANT, &removed).unwrap();
    kill(&host, &middle);
    kill(&host, &barren);

    let tree = nodes(&host, &id);
    assert!(!find(&tree, &removed).is_kept && find(&tree, &lasting).is_kept);
    assert!(find(&tree, &barren).record.is_none());
    assert_eq!(parent(&tree, &grandchild), middle);

    // The checkpoint goes with its sandbox, so the fork now hangs from the snapshot before it.
    kill(&host, &id);
    let tree = nodes(&host, &id);
    assert_eq!(
        [parent(&tree, &grandchild), parent(&tree, &middle), parent(&tree, &lasting)],
        [&middle, &lasting, &id]
    );
    assert_eq!(host.daemon().tree(TENANT, &barren).err().unwrap().kind, Kind::NotFound);
}

#[test]
fn records_that_name_no_parent_still_make_a_tree() {
    let host = Host::standalone(0);
    let id = host.create(1);
    let taken = snapshot(&host, &id);
    let started = start_from(&host, TENANT, &taken).unwrap();
    for id in [&id, &started] {
        let forget = |sandbox: &mut Managed| {
            sandbox.amend(Survive::DaemonCrash, |record| record.timeline = Timeline::default())
        };
        host.run(host.daemon().sandboxes.call(TENANT, id, forget)).unwrap();
    }
    let tree = nodes(&host, &started);
    assert_eq!([parent(&tree, &started), parent(&tree, &taken)], [&taken, &id]);
}

#[test]
fn the_last_steps_can_be_undone_and_redone_in_any_order_and_older_ones_are_markers() {
    let host = Host::standalone(0);
    let id = create_keeping(&host, 3);
    let steps: Vec<_> = (1..=5).map(|memory| step(&host, &id, memory)).collect();
    for number in [4, 3, 5, 3, 3, 4] {
        assert_eq!(roll_back(&host, &id, &format!("@{number}")).unwrap(), number);
        assert_eq!(kept(&host, &id), steps[2..]);
        assert_eq!(folder_count(&host, &id), 3);
    }
    for (target, why) in [("@2", "no longer kept"), ("@6", "was not found"), ("@x", "was not found")] {
        let refusal = roll_back(&host, &id, target).unwrap_err();
        assert!(refusal.kind == Kind::NotFound && refusal.message.contains(why), "{refusal}");
    }
    assert_eq!(host.guest(&id).unwrap().memory, 4);

    kill(&host, &id);
    assert!(!host.data_dir().join("sandboxes").join(&id).exists());
}

#[test]
fn by_default_only_the_current_checkpoint_is_kept_and_a_crash_moves_the_head_back_to_it() {
    let host = Host::standalone(0);
    let id = host.create(0);
    step(&host, &id, 1);
    let current = step(&host, &id, 2);
    assert_eq!(folder_count(&host, &id), 1);
    let later = snapshot(&host, &id);
    assert_eq!(find(&nodes(&host, &id), &id).head, Some(later));
    host.vms.crash(&id);
    wait_until("the sandbox is suspended", || !host.daemon().sandboxes.get(&id).unwrap().state.has_vm());
    assert_eq!(find(&nodes(&host, &id), &id).head.as_ref(), Some(&current));
    assert_eq!(roll_back(&host, &id, &current).unwrap(), 2);
    assert_eq!(folder_count(&host, &id), 1);
}

#[test]
fn kept_checkpoints_outlast_stops_crashes_collections_and_repairs() {
    let mut host = Host::standalone(0);
    let id = create_keeping(&host, 2);
    let first = step(&host, &id, 1);
    let second = step(&host, &id, 2);
    host.vms.set_memory(&id, 3);
    for end in [Host::stop, Host::stop, Host::crash, Host::kill_daemon, Host::stop] {
        end(&mut host);
        let faults = fsck::check(&host.data_dir()).unwrap().faults;
        assert!(faults.is_empty(), "{}", faults[0].what);
        host.start();
        assert_eq!(host.run(host.daemon().collect_garbage()).unwrap().folders, 0);
    }
    assert_eq!(host.guest(&id).unwrap().memory, 3);
    assert_eq!(folder_count(&host, &id), 3);
    assert_eq!(roll_back(&host, &id, &first).unwrap(), 1);
    assert_eq!(roll_back(&host, &id, &second).unwrap(), 2);
}

#[test]
fn fsck_names_a_damaged_kept_checkpoint_and_takes_none_for_a_stray() {
    let mut host = Host::standalone(0);
    let id = create_keeping(&host, 3);
    let steps: Vec<_> = (1..=3).map(|memory| step(&host, &id, memory)).collect();
    host.crash();
    let dir = host.data_dir().join("sandboxes").join(&id);
    fs::write(dir.join("0/manifest"), "damaged").unwrap();
    fs::remove_dir_all(dir.join("2")).unwrap();
    let faults = fsck::check(&host.data_dir()).unwrap().faults;
    assert_eq!(faults.len(), 2);
    assert!(faults[0].effect.contains(&steps[0]), "{}", faults[0].effect);
    assert!(faults.iter().all(|fault| fault.repair.is_none()));

    // The sandbox cannot resume, but it can go back to the checkpoint that is whole.
    host.start();
    assert_eq!(roll_back(&host, &id, &steps[1]).unwrap(), 2);
}

#[test]
fn kept_checkpoints_count_against_the_storage_quota_until_fewer_are_kept() {
    let host = Host::standalone(0);
    let quotas = Quotas { storage_mib: Some(u64::from(SIZES.disk_mib) + 1), ..Quotas::default() };
    host.daemon().tenants.keys.create(TENANT, false, Some(quotas)).unwrap();
    // Each checkpoint has two pages or so of its own, so a hundred take over 1 MiB.
    let first_refusal = |id: &str| {
        (1..=150).find_map(|memory| {
            host.vms.set_memory(id, memory);
            host.run(host.daemon().sandboxes.checkpoint(TENANT, id)).err()
        })
    };
    let keeping = create_keeping(&host, 100);
    assert_eq!(first_refusal(&keeping).unwrap().kind, Kind::Quota);
    let keep = |count| host.run(host.daemon().sandboxes.keep_checkpoints(TENANT, &keeping, count));
    assert_eq!(keep(101).unwrap_err().kind, Kind::Invalid);
    keep(1).unwrap();
    assert_eq!(folder_count(&host, &keeping), 1);
    assert!(first_refusal(&keeping).is_none());
}

#[test]
fn a_checkpoint_of_a_suspended_sandbox_is_kept_like_any_other() {
    let host = Host::standalone(0);
    let id = create_keeping(&host, 2);
    let sandboxes = &host.daemon().sandboxes;
    host.vms.set_memory(&id, 1);
    host.run(sandboxes.suspend(TENANT, &id, Scope::Flushed)).unwrap();
    let asleep = host.run(sandboxes.checkpoint(TENANT, &id)).unwrap().unwrap();
    host.run(sandboxes.resume(TENANT, &id, FOREVER_SECONDS)).unwrap();
    step(&host, &id, 2);
    assert_eq!(roll_back(&host, &id, &asleep).unwrap(), 1);
}

#[test]
fn markers_are_limited_and_the_line_through_them_stays_whole() {
    let host = Host::standalone(0);
    let id = create_keeping(&host, 2);
    let first = snapshot(&host, &id);
    let early_child = fork(&host, &id, 1).remove(0);
    for memory in 0..50 {
        step(&host, &id, memory);
    }
    for child in fork(&host, &id, 40) {
        kill(&host, &child);
    }
    let tree = nodes(&host, &id);
    let checkpoints: Vec<_> = tree.iter().filter(|node| node.kind == NodeKind::Checkpoint).collect();
    assert_eq!(checkpoints.len(), 32 + 2);
    assert_eq!(checkpoints[0].parent.as_ref(), Some(&first));
    assert!(checkpoints.windows(2).all(|pair| pair[1].parent.as_ref() == Some(&pair[0].id)));
    assert_eq!(tree.iter().filter(|node| node.kind == NodeKind::Fork).count(), 32 + 1);
    assert_eq!(parent(&tree, &early_child), first);

    let too_many = NewSandbox { keep_checkpoints: Some(101), ..new_sandbox() };
    assert_eq!(host.run(host.daemon().creator.create(TENANT, too_many)).err().unwrap().kind, Kind::Invalid);
}

#[test]
fn a_tree_that_is_too_large_keeps_what_is_nearest() {
    let host = Host::standalone(0);
    let id = host.create(1);
    let own = snapshot(&host, &id);
    let mut sandboxes = host.daemon().sandboxes.all();
    for number in 0..3000 {
        let sibling = crate::daemon::SandboxRecord { id: format!("{number}"), ..(*sandboxes[0]).clone() };
        sandboxes.push(crate::daemon::SandboxRecord { timeline: Timeline::default(), ..sibling }.into());
    }
    let snapshots = host.daemon().catalog.snapshots.of_tenant(TENANT);
    let tree = crate::daemon::tree::build(&id, &sandboxes, &snapshots).unwrap();
    assert!(tree.is_truncated);
    assert_eq!(tree.nodes.len(), 2000);
    assert_eq!(parent(&tree.nodes, &own), id);
}

#[test]
fn another_tenant_can_neither_see_a_tree_nor_use_its_checkpoints() {
    let host = Host::standalone(0);
    let id = host.create(0);
    let checkpoint = step(&host, &id, 1);
    assert_eq!(host.daemon().tree("other", &id).err().unwrap().kind, Kind::NotFound);
    assert_eq!(start_from(&host, "other", &checkpoint).unwrap_err().kind, Kind::NotFound);
}

#[test]
fn on_another_host_only_the_current_checkpoint_has_files_and_the_ids_count_on() {
    let servers = Servers::default();
    let mut old = Host::with_backup(&servers);
    let id = create_keeping(&old, 3);
    let first = step(&old, &id, 1);
    let second = step(&old, &id, 2);
    old.wait_until_stored(&id);
    old.crash();

    let new = Host::with_backup(&servers);
    assert!(roll_back(&new, &id, &first).unwrap_err().message.contains("no longer kept"));
    assert_eq!(step(&new, &id, 3), format!("{id}@3"));
    assert_eq!(roll_back(&new, &id, &second).unwrap(), 2);
}
