//! What survives the end of the daemon, or of a worker.

use std::fs;

use rustix::process::{Signal, kill_process};

use super::server::{COUNT, Server};
use crate::egress::sandboxes::api;
use crate::fixtures::*;
use crate::workers::{kill, pid_of};

#[test]
fn sigterm_and_a_restart_lose_nothing_and_the_gateway_still_works() {
    let dir = tempfile::tempdir().unwrap();
    let api = api();
    let server = Server::start_with_mock(dir.path());
    let host = format!("api.test:{}", api.port);
    server.expect(201, "POST /secrets", r#"{"name": "STORED", "value": "first-value-52"}"#);
    let network = ["--allow", &host, "--secret", "STORED@api.test"];
    let running = server.create_counting(&network);
    let paused = server.create_counting(&[]);
    let suspended = server.create_counting(&network);
    server.cli(&["pause", &paused]);
    server.cli(&["suspend", &suspended]);
    assert!(server.stop(Signal::TERM));

    let server = Server::start_with_mock(dir.path());
    assert_eq!(
        [&running, &paused, &suspended].map(|id| server.status(id)),
        ["running", "paused", "suspended"]
    );
    server.expect(200, "POST /secrets/STORED", r#"{"value": "second-value-53"}"#);
    for id in [&running, &paused, &suspended] {
        server.cli(&["resume", id]);
        assert_eq!(server.sh(id, COUNT), "2");
    }
    for id in [&running, &suspended] {
        server.sh(id, &format!(r#"curl -fsS -H "X-Key: $STORED" https://{host}/"#));
    }
    assert_eq!(api.heads().iter().filter(|head| head.contains("second-value-53")).count(), 2);
}

#[test]
fn after_a_crash_of_the_host_what_was_stored_is_whole_the_rest_is_lost_and_nothing_is_left_over() {
    let dir = tempfile::tempdir().unwrap();
    let data = dir.path().join("data");
    let server = Server::start(dir.path(), &[]);
    let suspended = server.create_counting(&[]);
    let checkpointed = server.create_counting(&["--checkpoint", "3"]);
    let plain = server.create_counting(&[]);
    let snapshot = server.cli(&["snapshot", &plain]);
    let rolled_back = server.create_counting(&[]);
    assert_eq!(server.count(&rolled_back), 2);
    server.cli(&["suspend", &rolled_back]);
    server.cli(&["rollback", &rolled_back, &snapshot]);
    server.cli(&["suspend", &suspended]);
    // Checkpoints are numbered directories, and the older of two is the one that is surely finished.
    let last_checkpoint = || {
        let entries = fs::read_dir(data.join("sandboxes").join(&checkpointed)).into_iter().flatten();
        entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<i32>().ok()).min().unwrap_or(-1)
    };
    // The next one may have begun before the sandbox counted, but not the one after it.
    let seen = last_checkpoint();
    eventually(|| last_checkpoint() >= seen + 2);
    let workers = server.workers();
    assert_eq!(workers.len(), 3);
    assert!(!server.stop(Signal::KILL));
    for worker in &workers {
        // A worker that cannot be adopted has ended already.
        let _ = kill_process(pid_of(worker), Signal::KILL);
    }
    eventually(|| workers.iter().all(|worker| !worker.exists()));
    fs::create_dir_all(data.join("sandboxes").join(&plain).join(".0.partial")).unwrap();

    let server = Server::start(dir.path(), &[]);
    assert_eq!(
        [&suspended, &checkpointed, &plain].map(|id| server.status(id)),
        ["suspended", "running", "lost"]
    );
    let refusal = server.expect(404, &format!("GET /sandboxes/{plain}"), "");
    assert!(refusal.to_string().contains("lost: the daemon or its host crashed"), "{refusal}");
    assert_eq!(server.count(&rolled_back), 2);
    server.cli(&["rm", &rolled_back]);
    server.cli(&["resume", &suspended]);
    let revived = server.cli(&["create", "--template", &snapshot]);
    assert_eq!([&suspended, &checkpointed, &revived].map(|id| server.sh(id, COUNT)), ["2", "2", "2"]);
    assert!(server.cli(&["gc"]).contains("forgot 1 lost sandboxes, and removed 0 folders"));

    kill(server.workers().last().unwrap());
    eventually(|| server.status(&revived) == "lost");
    assert_eq!(server.sh(&suspended, COUNT), "3");
    server.cli(&["rm", &suspended, &checkpointed, &revived, &snapshot]);
    assert_eq!(
        ["sandboxes", "snapshots", "scratch"].map(|name| fs::read_dir(data.join(name)).unwrap().count()),
        [0; 3]
    );
    eventually(|| server.workers().is_empty());
}

#[test]
fn a_template_with_too_many_sizes_loses_those_that_are_not_in_use() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let sizes = paths_in(dir.path().join("data/templates")).remove(0);
    let running = server.create_counting(&[]);
    let used = paths_in(&sizes).remove(0);
    // As an earlier run would have left them.
    for suffix in 0..31 {
        fs::create_dir(format!("{}{suffix}", used.display())).unwrap();
    }
    server.cli(&["create", "--memory", "96"]);
    assert!(paths_in(&sizes).len() == 2 && used.exists(), "{:?}", paths_in(&sizes));
    assert_eq!(server.count(&running), 2);
}
