//! A single host with a backup in an object store.

use cluster::memory::{Fault, Servers};

use super::host::{FOREVER_SECONDS, Host, SECRET, TENANT, wait_until};
use crate::daemon::tests::host::new_secret;
use crate::sandbox::Scope;

fn wait_until_backed_up(host: &Host) {
    let replication = host.daemon().replication.as_ref().unwrap();
    wait_until("the backup has every record", || replication.backlog_len() == 0);
}

#[test]
fn a_new_host_goes_on_from_the_backup_of_a_host_that_is_gone() {
    let servers = Servers::default();
    let mut old = Host::with_backup(&servers);
    old.run(old.daemon().create_secret(TENANT, new_secret(SECRET, "value"))).unwrap();
    let suspended = old.create(1);
    let checkpointed = old.create(2);
    let never_stored = old.create(3);
    let killed = old.create(4);
    let sandboxes = old.daemon().sandboxes.clone();
    old.run(sandboxes.suspend(TENANT, &suspended, Scope::Flushed)).unwrap();
    old.run(sandboxes.checkpoint(TENANT, &checkpointed)).unwrap();
    old.run(sandboxes.suspend(TENANT, &killed, Scope::Flushed)).unwrap();
    for id in [&suspended, &checkpointed, &killed] {
        old.wait_until_stored(id);
    }
    old.run(sandboxes.kill(TENANT, &killed)).unwrap();
    wait_until_backed_up(&old);
    old.vms.set_memory(&checkpointed, 20);
    old.crash();

    let new = Host::with_backup(&servers);
    assert_eq!(new.daemon().tenants.secrets.find(TENANT, SECRET).unwrap().value, "value");
    assert_eq!(new.guest(&checkpointed).unwrap().memory, 2);
    assert_eq!(new.guest(&suspended), None);
    new.run(new.daemon().sandboxes.resume(TENANT, &suspended, FOREVER_SECONDS)).unwrap();
    assert_eq!(new.guest(&suspended).unwrap().memory, 1);
    assert!(!new.has(&never_stored));
    assert!(!new.has(&killed));
}

#[test]
fn a_host_works_and_restarts_while_its_store_is_down_and_catches_up_afterwards() {
    let servers = Servers::default();
    let mut host = Host::with_backup(&servers);
    wait_until_backed_up(&host);
    host.link().set_store_fault(Fault::Unreachable);
    host.run(host.daemon().create_secret(TENANT, new_secret(SECRET, "value"))).unwrap();
    let id = host.create(1);
    host.run(host.daemon().sandboxes.checkpoint(TENANT, &id)).unwrap();
    assert_eq!(host.run(host.ownership().wait_for_upload(&id)), Some(false));

    host.crash();
    host.start();
    assert_eq!(host.guest(&id).unwrap().memory, 1);

    host.link().set_store_fault(Fault::None);
    host.wait_until_stored(&id);
    wait_until_backed_up(&host);
    host.crash();
    let new = Host::with_backup(&servers);
    assert_eq!(new.guest(&id).unwrap().memory, 1);
    assert!(new.daemon().tenants.secrets.find(TENANT, SECRET).is_ok());
}

#[test]
fn a_host_whose_backup_was_taken_over_keeps_its_sandboxes_but_no_longer_writes_the_backup() {
    let servers = Servers::default();
    let old = Host::with_backup(&servers);
    let id = old.create(1);
    old.run(old.daemon().sandboxes.checkpoint(TENANT, &id)).unwrap();
    old.wait_until_stored(&id);
    wait_until_backed_up(&old);
    let _new = Host::with_backup(&servers);

    old.vms.set_memory(&id, 2);
    old.run(old.daemon().sandboxes.checkpoint(TENANT, &id)).unwrap();
    assert_eq!(old.run(old.ownership().wait_for_upload(&id)), Some(false));
    assert!(old.ownership().upload_status(&id).failure.unwrap().contains("taken this backup over"));
    assert_eq!(old.guest(&id).unwrap().memory, 2);
}
