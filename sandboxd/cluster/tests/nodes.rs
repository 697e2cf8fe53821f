//! Several nodes in one process, over the in-memory object store and API server.

use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cluster::memory::{Connection, Fault, Servers};
use cluster::{Announcement, Entry, Error, Ledger, Members, Membership, Mesh, SharedKey, SharedStore};
use parcel::LayerCache;
use tokio::runtime::Runtime;

fn key() -> SharedKey {
    SharedKey::new(&"k".repeat(32)).unwrap()
}

fn open_ledger(runtime: &Runtime, connection: &Connection) -> Ledger {
    runtime.block_on(async { Ledger::watch(connection.kubernetes(), key(), |_| {}).await }).unwrap()
}

#[track_caller]
fn wait_until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn of_two_writers_of_one_version_the_second_gets_a_conflict_and_sees_the_firsts_entry() {
    let runtime = Runtime::new().unwrap();
    let servers = Servers::default();
    let first = open_ledger(&runtime, &servers.connect());
    let second = open_ledger(&runtime, &servers.connect());

    let mut entry = Entry::new("thing", "id");
    first.put(&mut entry).unwrap();
    assert!(matches!(second.put(&mut Entry::new("thing", "id")), Err(Error::Conflict)));

    let mut stale = second.get("thing", "id").unwrap();
    entry.body = "first".into();
    let revision = first.put(&mut entry).unwrap();
    assert!(matches!(second.put(&mut stale), Err(Error::Conflict)));
    assert!(matches!(second.remove(&stale), Err(Error::Conflict)));
    runtime.block_on(second.catch_up(&revision));
    assert_eq!(second.cached("thing", "id").unwrap().body, "first");
    assert_eq!(second.list().unwrap(), [entry.clone()]);

    first.remove(&entry).unwrap();
    wait_until(|| second.cached("thing", "id").is_none());
    assert!(!second.get("thing", "id").unwrap().exists());
}

#[test]
fn a_node_that_is_cut_off_keeps_its_old_view_and_catches_up_afterwards() {
    let runtime = Runtime::new().unwrap();
    let servers = Servers::default();
    let connection = servers.connect();
    let cut_off = open_ledger(&runtime, &connection);
    let other = open_ledger(&runtime, &servers.connect());

    connection.set_api_fault(Fault::Unreachable);
    let revision = other.put(&mut Entry::new("thing", "id")).unwrap();
    runtime.block_on(other.catch_up(&revision));
    assert!(matches!(cut_off.get("thing", "id"), Err(Error::Unavailable(_))));
    assert!(cut_off.cached("thing", "id").is_none());

    connection.set_api_fault(Fault::None);
    wait_until(|| cut_off.cached("thing", "id").is_some());
}

#[test]
fn a_write_that_fails_may_or_may_not_have_taken_effect() {
    let runtime = Runtime::new().unwrap();
    let connection = Servers::default().connect();
    let in_bucket = Ledger::in_bucket(runtime.block_on(async { connection.bucket() }), key());
    for ledger in [open_ledger(&runtime, &connection), in_bucket] {
        for fault in [Fault::WritesFail, Fault::RepliesLost] {
            connection.set_api_fault(fault);
            connection.set_store_fault(fault);
            assert!(matches!(ledger.put(&mut Entry::new("thing", "id")), Err(Error::Unavailable(_))));
            assert_eq!(ledger.get("thing", "id").unwrap().exists(), fault == Fault::RepliesLost);
        }
    }
}

#[test]
fn one_node_fetches_the_files_that_another_has_published() {
    let runtime = Runtime::new().unwrap();
    let servers = Servers::default();
    let dir = tempfile::tempdir().unwrap();
    let open_store = |connection: &Connection, name: &str| {
        let bucket = runtime.block_on(async { connection.bucket() });
        let layer_cache = LayerCache::open(dir.path().join(name)).unwrap();
        SharedStore::new(open_ledger(&runtime, connection), bucket, layer_cache)
    };
    let sender = open_store(&servers.connect(), "sender");
    let connection = servers.connect();
    let receiver = open_store(&connection, "receiver");

    let sent = dir.path().join("sent");
    fs::create_dir(&sent).unwrap();
    fs::write(sent.join("layer"), "bytes").unwrap();
    let files = sender.layer_cache().hash_files(parcel::open_folder(&sent).unwrap()).unwrap();
    sender.publish(&mut Entry::new("thing", "id"), &files, |_| ()).unwrap();

    let entry = receiver.ledger.get("thing", "id").unwrap();
    let fetched = dir.path().join("fetched");
    connection.set_store_fault(Fault::Unreachable);
    assert!(matches!(receiver.fetch(&entry.files, &fetched), Err(Error::Unavailable(_))));
    connection.set_store_fault(Fault::None);
    receiver.fetch(&entry.files, &fetched).unwrap();
    assert_eq!(fs::read(fetched.join("layer")).unwrap(), b"bytes");
}

#[test]
fn a_silent_node_is_taken_for_dead_and_joins_again_when_it_can_renew() {
    let runtime = Runtime::new().unwrap();
    let servers = Servers::default();
    // The nodes announce no address, so none answers a ping.
    let join = |connection: &Connection, id: &str| {
        runtime.block_on(async {
            let members = Members::new(id);
            let mesh = Arc::new(Mesh::new(&key(), Arc::clone(&members)).unwrap());
            let lease = Duration::from_secs(1);
            let membership = Membership::watch(connection.kubernetes(), mesh, lease).await.unwrap();
            membership.renew(Announcement::default).await.unwrap();
            tokio::spawn(membership.keep_renewing(Announcement::default));
            members
        })
    };
    let observer = join(&servers.connect(), "aaaaa");
    let connection = servers.connect();
    let silent = join(&connection, "bbbbb");
    wait_until(|| observer.get("bbbbb").is_some() && silent.get("aaaaa").is_some());

    connection.set_api_fault(Fault::Unreachable);
    wait_until(|| observer.get("bbbbb").is_none());
    assert!(silent.get("aaaaa").is_some(), "a node that cannot renew takes no other node for dead");

    connection.set_api_fault(Fault::None);
    wait_until(|| observer.get("bbbbb").is_some());
}
