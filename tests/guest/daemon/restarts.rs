//! What survives the end of the daemon, or of a worker.

use std::fs;
use std::path::Path;

use rustix::process::Signal;

use super::server::{COUNT, Server};
use crate::egress::mock::AUTHORITY;
use crate::egress::sandboxes::api;
use crate::fixtures::*;
use crate::workers::kill;

#[test]
fn sigterm_and_a_restart_lose_nothing_and_the_gateway_still_works() {
    let (dir, api) = (tempfile::tempdir().unwrap(), api());
    fs::write(dir.path().join("mock.pem"), AUTHORITY.pem()).unwrap();
    let flags =
        ["--allow-private", "127.0.0.1/32", "--resolve", "api.test=127.0.0.1", "--upstream-ca", "mock.pem"];
    let (server, host) = (Server::start(dir.path(), &flags), format!("api.test:{}", api.port));
    server.call("POST /secrets", r#"{"name": "STORED", "value": "first-value-52"}"#);
    let network = ["--allow", &host, "--secret", "STORED@api.test"];
    let [running, paused, suspended] = [&network[..], &[], &network].map(|flags| server.counting(flags));
    server.cli(&["pause", &paused]);
    server.cli(&["suspend", &suspended]);
    assert!(server.stop(Signal::TERM));

    let server = Server::start(dir.path(), &flags);
    assert_eq!(
        [&running, &paused, &suspended].map(|id| server.status(id)),
        ["running", "paused", "suspended"]
    );
    server.call("POST /secrets/STORED", r#"{"value": "second-value-53"}"#);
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
fn after_kill_9_what_was_stored_is_whole_the_rest_is_lost_and_nothing_is_left_over() {
    let dir = tempfile::tempdir().unwrap();
    let (server, data) = (Server::start(dir.path(), &[]), dir.path().join("data"));
    let [suspended, checkpointed, plain] =
        [&[][..], &["--checkpoint", "3"], &[]].map(|flags| server.counting(flags));
    let snapshot = server.cli(&["snapshot", &plain]);
    server.cli(&["suspend", &suspended]);
    // The second from now began after the count.
    let latest = || {
        let entries = fs::read_dir(data.join("sandboxes").join(&checkpointed)).into_iter().flatten();
        entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<i32>().ok()).min().unwrap_or(-1)
    };
    let seen = latest();
    eventually(|| latest() >= seen + 2);
    let left = server.workers();
    assert_eq!(left.len(), 2);
    assert!(!server.stop(Signal::KILL));
    eventually(|| left.iter().all(|worker| !worker.exists()));
    fs::create_dir_all(data.join("sandboxes").join(&plain).join(".0.partial")).unwrap();

    let server = Server::start(dir.path(), &[]);
    assert_eq!(
        [&suspended, &checkpointed, &plain].map(|id| server.status(id)),
        ["suspended", "running", "lost"]
    );
    let (code, answer) = server.call(&format!("GET /sandboxes/{plain}"), "");
    assert!(code == 404 && answer.to_string().contains("lost: the daemon or its host crashed"), "{answer}");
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
    let inside = |dir: &Path| Vec::from_iter(fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()));
    let sizes = inside(&dir.path().join("data/templates")).remove(0);
    let (running, used) = (server.counting(&[]), inside(&sizes).remove(0));
    // As an earlier run would have left them.
    (0..31).for_each(|more| fs::create_dir(format!("{}{more}", used.display())).unwrap());
    server.cli(&["create", "--memory", "96"]);
    assert!(inside(&sizes).len() == 2 && used.exists(), "{:?}", inside(&sizes));
    assert_eq!(server.count(&running), 2);
}
