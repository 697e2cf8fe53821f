//! What survives the end of the daemon, or of a worker.

use std::fs;
use std::path::Path;

use rustix::process::Signal;

use super::server::Server;
use crate::egress::mock::AUTHORITY;
use crate::egress::sandboxes::api;
use crate::fixtures::*;
use crate::workers::{children, kill};

/// A shell that counts, in its own memory, how often it was asked.
const COUNTER: &str =
    "mkfifo /in /out; (n=0; while :; do cat /in; n=$((n + 1)); echo $n >/out; done) >/dev/null 2>&1 &";
const COUNT: &str = ": >/in; cat /out";

fn workers(server: &Server) -> Vec<std::path::PathBuf> {
    children(&Path::new("/proc").join(server.process.id().to_string()))
        .iter()
        .flat_map(|zygote| children(zygote))
        .collect()
}

fn counting(server: &Server, flags: &[&str]) -> String {
    let id = server.cli(&[&["create"], flags].concat());
    assert_eq!(server.sh(&id, &format!("{COUNTER} {COUNT}")), "1");
    id
}

fn status(server: &Server, id: &str) -> String {
    let all = server.call("GET /v2/sandboxes?state=running,paused,lost", "").1;
    all.as_array().unwrap().iter().find(|info| info["sandboxID"] == id).unwrap()["status"]
        .as_str()
        .unwrap()
        .into()
}

#[test]
fn sigterm_and_a_restart_lose_nothing_and_the_gateway_still_works() {
    let (dir, api) = (tempfile::tempdir().unwrap(), api());
    fs::write(dir.path().join("mock.pem"), AUTHORITY.pem()).unwrap();
    let flags =
        ["--allow-private", "127.0.0.1/32", "--resolve", "api.test=127.0.0.1", "--upstream-ca", "mock.pem"];
    let (server, host) = (Server::start(dir.path(), &flags), format!("api.test:{}", api.port));
    server.call("POST /secrets", r#"{"name": "STORED", "value": "first-value-52"}"#);
    let network = ["--allow", &host, "--secret", "STORED@api.test"];
    let [running, paused, suspended] = [&network[..], &[], &network].map(|flags| counting(&server, flags));
    server.cli(&["pause", &paused]);
    server.cli(&["suspend", &suspended]);
    assert!(server.stop(Signal::TERM));

    let server = Server::start(dir.path(), &flags);
    assert_eq!(
        [&running, &paused, &suspended].map(|id| status(&server, id)),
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
        [&[][..], &["--checkpoint", "3"], &[]].map(|flags| counting(&server, flags));
    let snapshot = server.cli(&["snapshot", &plain]);
    server.cli(&["suspend", &suspended]);
    // The second from now began after the count.
    let latest = || {
        let entries = fs::read_dir(data.join("sandboxes").join(&checkpointed)).into_iter().flatten();
        entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<i32>().ok()).min().unwrap_or(-1)
    };
    let seen = latest();
    eventually(|| latest() >= seen + 2);
    let left = workers(&server);
    assert_eq!(left.len(), 2);
    assert!(!server.stop(Signal::KILL));
    eventually(|| left.iter().all(|worker| !worker.exists()));
    fs::create_dir_all(data.join("sandboxes").join(&plain).join(".0.partial")).unwrap();

    let server = Server::start(dir.path(), &[]);
    assert_eq!(
        [&suspended, &checkpointed, &plain].map(|id| status(&server, id)),
        ["suspended", "running", "lost"]
    );
    let (code, answer) = server.call(&format!("GET /sandboxes/{plain}"), "");
    assert!(code == 404 && answer.to_string().contains("lost: the daemon or its host crashed"), "{answer}");
    server.cli(&["resume", &suspended]);
    let revived = server.cli(&["create", "--template", &snapshot]);
    assert_eq!([&suspended, &checkpointed, &revived].map(|id| server.sh(id, COUNT)), ["2", "2", "2"]);
    assert!(server.cli(&["gc"]).contains("forgot 1 lost sandboxes, and removed 0 folders"));

    kill(workers(&server).last().unwrap());
    eventually(|| status(&server, &revived) == "lost");
    assert_eq!(server.sh(&suspended, COUNT), "3");
    server.cli(&["rm", &suspended, &checkpointed, &revived, &snapshot]);
    assert_eq!(
        ["sandboxes", "snapshots", "scratch"].map(|name| fs::read_dir(data.join(name)).unwrap().count()),
        [0; 3]
    );
    eventually(|| workers(&server).is_empty());
}
