//! Mounts and volumes in the daemon: who may have them, and what they last through.

use std::fs;
use std::path::Path;

use rustix::process::{Signal, kill_process};
use serde_json::json;

use super::server::{Server, string};
use crate::fixtures::*;
use crate::workers::pid_of;

/// A shell that keeps /work/log open, and appends what it is sent.
const LOGGER: &str =
    "mkfifo /in /out; (exec 3>>/work/log; while :; do cat /in >&3 || :; : >/out; done) >/dev/null 2>&1 &";

fn log(server: &Server, id: &str, word: &str) {
    server.sh(id, &format!("echo {word} >/in; cat /out"));
}

fn mount_flag(source: &Path, rest: &str) -> String {
    format!("--volume={}:{rest}", source.display())
}

#[test]
fn a_mount_and_its_open_files_last_through_all_that_a_daemon_does() {
    let dir = tempfile::tempdir().unwrap();
    let folder = dir.path().join("folder");
    fs::create_dir(&folder).unwrap();
    let allow = ["--allow-mount", "folder"];
    let server = Server::start(dir.path(), &allow);
    let id = server.cli(&["create", &mount_flag(&folder, "/work")]);
    server.sh(&id, LOGGER);
    log(&server, &id, "first");

    let snapshot = server.cli(&["snapshot", &id]);
    server.cli(&["suspend", &id]);
    fs::rename(&folder, dir.path().join("away")).unwrap();
    assert!(server.refusal(&["resume", &id]).contains("which is mounted at /work, has gone"));
    std::os::unix::fs::symlink("away", &folder).unwrap();
    assert!(server.refusal(&["resume", &id]).contains("symlink"));
    fs::remove_file(&folder).unwrap();
    fs::rename(dir.path().join("away"), &folder).unwrap();
    server.cli(&["resume", &id]);
    log(&server, &id, "resumed");
    server.cli(&["rollback", &id, &snapshot]);
    log(&server, &id, "rolled-back");

    let is_file_server =
        |process: &&std::path::PathBuf| fs::read_link(process.join("root")).is_ok_and(|root| root == folder);
    let processes = server.workers();
    let file_server = processes.iter().find(is_file_server).unwrap();
    assert_eq!(process_status(file_server, "Seccomp"), 2);
    kill_process(pid_of(file_server), Signal::KILL).unwrap();
    eventually(|| !file_server.exists());
    log(&server, &id, "mended");

    server.cli(&["pause", &id]);
    server.stop(Signal::KILL);
    let server = Server::start(dir.path(), &allow);
    server.cli(&["resume", &id]);
    log(&server, &id, "adopted");

    server.stop(Signal::KILL);
    let server = Server::start(dir.path(), &[]);
    assert!(server.sh(&id, "sleep 1; ls /work 2>&1 || :").ends_with("Stale file handle"));
    assert!(server.refusal(&["fork", &id]).contains("--allow-mount"));
    assert!(server.refusal(&["create", "--template", &snapshot]).contains("--allow-mount"));
    assert!(server.stop(Signal::TERM));
    let server = Server::start(dir.path(), &allow);
    log(&server, &id, "restarted");
    let logged = fs::read_to_string(folder.join("log")).unwrap();
    assert_eq!(logged, "first\nresumed\nrolled-back\nmended\nadopted\nrestarted\n");
}

#[test]
fn a_key_mounts_only_what_the_operator_allows_it_and_never_the_data_directory() {
    let dir = tempfile::tempdir().unwrap();
    let theirs = dir.path().join("theirs");
    fs::create_dir(&theirs).unwrap();
    std::os::unix::fs::symlink("..", theirs.join("planted")).unwrap();
    let server = Server::start(
        dir.path(),
        &["--allow-mount", ".", "--allow-mount", "Other=theirs", "--volume-dir", "volumes"],
    );
    let other = server.cli(&["key", "create", "--tenant", "other"]);
    let plain = server.cli(&["key", "create"]);
    let create = |key: &str, source: &Path| {
        server.call_as(
            key,
            "POST /sandboxes",
            &json!({ "mounts": [{ "source": source, "path": "/work" }] }).to_string(),
        )
    };
    for (key, source, status) in [
        (&server.key, "/etc".into(), 403),
        (&server.key, dir.path().join("data/templates"), 400),
        (&server.key, dir.path().join("absent"), 400),
        (&plain, theirs.clone(), 403),
        (&other, dir.path().into(), 403),
        (&other, dir.path().join("absent"), 403),
        (&other, theirs.join("planted"), 403),
        (&other, theirs.join(".."), 403),
        (&other, theirs.clone(), 201),
    ] {
        let answer = create(key, &source);
        assert_eq!(answer.status, status, "{source:?}: {answer:?}");
    }

    let id = string(&create(&server.key, dir.path()).body["sandboxID"]);
    server.cli(&["volume", "create", "later"]);
    assert_eq!(server.sh(&id, "ls /work; cat /work/data/api-key 2>/dev/null || :"), "log\ntheirs");
    let view = server.cli(&["create", &mount_flag(dir.path(), "/work:cow")]);
    server.sh(&view, "mkdir /work/data; touch /work/data/planted");
    assert!(server.refusal(&["apply", &view]).contains("nothing was applied"));
    server.cli(&["rm", &view]);
    let snapshot = server.cli(&["snapshot", &id]);
    let own = string(&server.call_as(&plain, "POST /sandboxes", "{}").body["sandboxID"]);
    for (line, body, status) in [
        (format!("POST /sandboxes/{id}/fork"), json!({}), 403),
        ("POST /sandboxes".into(), json!({ "templateID": snapshot }), 403),
        (format!("POST /sandboxes/{own}/rollback"), json!({ "snapshotID": snapshot }), 409),
        ("POST /sandboxes".into(), json!({ "ports": [{ "hostPort": 0, "port": 80 }] }), 403),
    ] {
        assert_eq!(server.call_as(&plain, &line, &body.to_string()).status, status, "{line}");
    }
}

#[test]
fn a_volume_outlives_its_sandboxes_and_stays_within_the_storage_quota() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &["--default-disk", "16"]);
    server.cli(&[
        "run",
        "-v",
        "Data:/data",
        "--",
        "sh",
        "-c",
        "mkdir -m 0 /data/shut; echo kept >/data/note",
    ]);
    assert_eq!(server.cli(&["volume", "ls", "-q"]), "Data");
    assert_eq!(server.cli(&["ls", "-q"]), "");

    server.cli(&["key", "create", "--quota", "storage=24"]);
    let id = server.cli(&["create", "-v", "data:/data"]);
    let module = dir.path().join("module");
    sh_on_host(&format!("mkdir {module:?}; touch {module:?}/file; chmod 555 {module:?}"));
    server.cli(&["cp", module.to_str().unwrap(), &format!("{id}:/data")]);
    let script = "cat /data/note; head -c 20M /dev/zero 2>&1 >/data/big | grep -o 'No space'; rm /data/big; echo fits >/data/small";
    assert_eq!(server.sh(&id, script), "kept\nNo space");
    assert!(server.refusal(&["volume", "create", "DATA"]).contains("exists already"));
    assert!(server.refusal(&["volume", "rm", "data"]).contains(&format!("in use by the sandbox {id}")));
    server.cli(&["rm", &id]);
    server.cli(&["volume", "rm", "data"]);
    assert!(paths_in(dir.path().join("data/volumes/default")).is_empty());
}
