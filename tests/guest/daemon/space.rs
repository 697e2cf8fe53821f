//! The host's disk space that a sandbox takes, as its guest writes and deletes.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::server::Server;
use crate::fixtures::*;

/// What `du` says of a daemon's data: a file with several names counts once.
fn used_mib(dir: &Path) -> u64 {
    let mut bytes_by_inode = BTreeMap::new();
    let mut unvisited = vec![dir.join("data")];
    while let Some(path) = unvisited.pop() {
        // The database's journal comes and goes.
        let Ok(found) = fs::symlink_metadata(&path) else { continue };
        if found.is_dir() {
            unvisited.extend(paths_in(&path));
        }
        bytes_by_inode.insert(found.ino(), found.blocks() * 512);
    }
    bytes_by_inode.values().sum::<u64>() >> 20
}

#[test]
fn the_space_of_a_deleted_file_comes_back_at_the_next_suspend() {
    let file_mib = scaled(40, 100);
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let id = &server.create_counting(&["--memory", scaled("128", "512")]);
    let at_start = used_mib(dir.path());

    server.sh(id, &format!("yes | head -c {file_mib}M >/file; sync"));
    server.cli(&["suspend", id]);
    let with_file = used_mib(dir.path()) - at_start;
    assert!(with_file >= 2 * file_mib, "the disk and the page cache take only {with_file} MiB");

    server.cli(&["resume", id]);
    server.sh(id, "rm /file");
    server.cli(&["suspend", id]);
    server.cli(&["gc"]);
    let without_file = used_mib(dir.path()) - at_start;
    println!("{with_file} MiB with the file, and {without_file} MiB without");
    assert!(without_file < with_file / 4, "{without_file} MiB are left of {with_file}");

    server.cli(&["resume", id]);
    assert_eq!(server.count(id), 2);
}

#[test]
fn rewriting_a_file_between_checkpoints_takes_bounded_space() {
    const FILE_MIB: u64 = 12;
    // The file is on the disk and in the page cache. Each may be stored a few times before a merge is worthwhile.
    const LIMIT_MIB: u64 = 8 * FILE_MIB;
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let id = &server.create_counting(&["--disk", "32"]);
    let at_start = used_mib(dir.path());

    let rounds = scaled(6, 20);
    for round in 1..=rounds {
        server.sh(id, &format!("yes round {round} | head -c {FILE_MIB}M >/file; sync"));
        let answer = server.call(&format!("POST /sandboxes/{id}/checkpoint"), "{}");
        assert!(answer.status < 300, "{answer:?}");
        let used = used_mib(dir.path()) - at_start;
        println!("{used} MiB after {round} checkpoints");
        assert!(used < LIMIT_MIB, "{used} MiB after {round} checkpoints");
    }

    server.cli(&["suspend", id]);
    server.cli(&["resume", id]);
    assert_eq!(server.sh(id, "echo 3 >/proc/sys/vm/drop_caches; head -n 1 /file"), format!("round {rounds}"));
    assert_eq!(server.count(id), 2);
}
