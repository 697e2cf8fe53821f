//! Sandboxes that boot from their own disks.

use std::fs;
use std::path::Path;

use rustix::process::Signal;
use snapshot::{Draft, Snapshot};

use super::server::{Server, string};
use crate::fixtures::*;

/// Leaves a file that only the guest's memory has, until something flushes it.
const WRITE: &str = "mkdir /made; seq 100000 >/made/file; cksum </made/file";
const READ: &str = "cksum </made/file";

/// Gives a snapshot a machine state that this host refuses, as it does one from a CPU with more features.
fn make_unrestorable(dir: &Path) {
    let old = Snapshot::open(dir).unwrap();
    let new = dir.with_extension("new");
    Draft::new(&new, old.contents().clone()).unwrap().publish(vec![u8::MAX], old.note().into()).unwrap();
    fs::remove_dir_all(dir).unwrap();
    fs::rename(new, dir).unwrap();
}

fn checkpoint_and_crash(server: &Server, id: &str) {
    server.expect(204, &format!("POST /sandboxes/{id}/checkpoint"), "");
    server.command(&["exec", id, "--", "sh", "-c", "echo c >/proc/sysrq-trigger"]).output().unwrap();
    eventually(|| server.status(id) == "suspended");
}

#[test]
fn a_sandbox_whose_memory_cannot_be_restored_boots_with_its_files_mounts_and_quota() {
    let dir = tempfile::tempdir().unwrap();
    let folder = dir.path().join("folder");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("note"), "host\n").unwrap();
    let server = Server::start(dir.path(), &["--allow-mount", "folder"]);
    let [first, second] = ["/a", "/b"].map(|path| format!("--volume={}:{path}:cow", folder.display()));
    let id = server.cli(&["create", "--disk", "64", "-u", "root", "-e", "KEPT=yes", &second, &first]);
    server.sh(&id, "echo a >>/a/note; echo b >>/b/note; head -c 20M /dev/zero | tr '\\0' x >/filler");
    let sum = server.sh(&id, WRITE);
    server.cli(&["suspend", &id]);
    make_unrestorable(&dir.path().join("data/sandboxes").join(&id).join("0"));

    let refusal = server.refusal(&["resume", &id]);
    assert!(refusal.contains("cannot restore") && refusal.contains("--reboot"), "{refusal}");
    server.cli(&["resume", "--reboot", &id]);
    assert_eq!(server.sh(&id, READ), sum);
    assert_eq!(server.sh(&id, "echo $KEPT $(cat /a/note /b/note)"), "yes host a host b");
    let free_mib: u32 = server.sh(&id, "df -m --output=avail / | tail -n 1").trim().parse().unwrap();
    assert!((30..=44).contains(&free_mib), "{free_mib}");
}

#[test]
fn a_reboot_from_a_checkpoint_has_the_writes_that_were_still_in_memory() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let id = server.cli(&["create", "-u", "root"]);
    let sum = server.sh(&id, WRITE);
    checkpoint_and_crash(&server, &id);

    server.cli(&["resume", "--reboot", &id]);
    assert_eq!(server.sh(&id, READ), sum);
    // The booted disk had no name, and must be stored whole.
    server.cli(&["pause", &id]);
    server.cli(&["suspend", "--disk-only", &id]);
    server.cli(&["resume", &id]);
    assert_eq!(server.sh(&id, READ), sum);
}

#[test]
#[ignore = "long: the tests above have the short form"]
fn a_checkpoint_that_cannot_be_restored_boots_with_what_had_reached_its_disk() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let id = server.cli(&["create", "-u", "root"]);
    let sum = server.sh(&id, &format!("{WRITE}; sync"));
    checkpoint_and_crash(&server, &id);
    make_unrestorable(&dir.path().join("data/sandboxes").join(&id).join("0"));
    server.cli(&["resume", "--reboot", &id]);
    assert_eq!(server.sh(&id, READ), sum);
    assert!(server.log().contains("a disk that was not flushed"));
}

#[test]
#[ignore = "long: the tests above have the short form"]
fn a_disk_alone_serves_for_a_rollback_and_lasts_through_a_restart_and_a_check() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let id = server.cli(&["run", "-d", "--rm", "-u", "root", "--", "sleep", "9999"]);
    let sum = server.sh(&id, WRITE);
    let snapshot = server.expect(201, &format!("POST /sandboxes/{id}/snapshots"), r#"{"memory": false}"#);
    server.sh(&id, "rm -r /made");
    // The main process is gone after this, and the sandbox must not go with it.
    server.cli(&["rollback", &id, &string(&snapshot["snapshotID"])]);
    assert_eq!(server.sh(&id, READ), sum);

    server.cli(&["suspend", "--disk-only", &id]);
    server.cli(&["gc"]);
    assert!(server.stop(Signal::TERM));
    let checked =
        program("sandboxd").args(["fsck", "--data-dir", "data"]).current_dir(dir.path()).output().unwrap();
    assert!(checked.status.success(), "{}", text(&checked.stdout));
    let server = Server::start(dir.path(), &[]);
    server.cli(&["resume", &id]);
    assert_eq!(server.sh(&id, READ), sum);
}
