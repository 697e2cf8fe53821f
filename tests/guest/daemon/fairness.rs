//! What one tenant, key or address may take of the daemon.

use std::io;
use std::net::TcpStream;

use rustix::process::{Signal, kill_process};
use serde_json::json;

use super::server::{Server, string};
use crate::egress::sandboxes::api;
use crate::fixtures::*;
use crate::workers::pid_of;

fn key_with(server: &Server, quota: &str) -> String {
    server.cli(&["key", "create", "--tenant", "limited", "--quota", quota])
}

/// Repeats a call until it gets 429, and returns that whole answer.
fn first_429(server: &Server, key: &str, usual_status: &str) -> String {
    for _ in 0..10_000 {
        let answer =
            io::read_to_string(server.open("GET /v2/sandboxes", &format!("X-API-Key: {key}\r\n"), 0))
                .unwrap();
        if answer.starts_with("HTTP/1.0 429") {
            return answer;
        }
        assert!(answer.starts_with(&format!("HTTP/1.0 {usual_status}")), "{answer}");
    }
    panic!("no call got 429");
}

#[test]
fn a_key_over_its_rate_and_an_address_that_keeps_failing_get_429_and_nobody_else_does() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let id = server.create_counting(&[]);
    let slow_key = key_with(&server, "rate=1");
    let answer = first_429(&server, &slow_key, "200");
    assert!(answer.contains("retry-after: 1") && answer.contains("1 calls a second"), "{answer}");
    let sibling_key = server.cli(&["key", "create", "--tenant", "limited"]);
    assert_eq!(server.call_as(&sibling_key, "GET /v2/sandboxes", "").status, 200);
    eventually(|| server.call_as(&slow_key, "GET /v2/sandboxes", "").status == 200);

    let wrong_token = format!("E2b-Sandbox-Id: {id}\r\nX-Access-Token: wrong\r\n");
    for _ in 0..120 {
        assert_eq!(server.send("GET /files?path=/", &wrong_token, "").status, 401);
    }
    assert_eq!(server.call_as("guess", "GET /v2/sandboxes", "").status, 401, "those did not count");
    let answer = first_429(&server, "guess", "401");
    assert!(answer.contains("retry-after: 1") && answer.contains("wrong API key"), "{answer}");
    assert_eq!(server.send("GET /health", "", "").status, 200);
    assert_eq!(server.count(&id), 2);
}

#[test]
fn the_storage_quota_counts_disks_snapshots_and_uploads_and_still_lets_a_sandbox_suspend_and_resume() {
    let dir = tempfile::tempdir().unwrap();
    let mut server = Server::start(dir.path(), &[]);
    server.key = key_with(&server, "storage=60");
    let create =
        |disk_mib: u32| server.call("POST /sandboxes", &json!({ "diskSizeMB": disk_mib }).to_string());
    let refused = create(61);
    assert!(refused.status == 429 && refused.body.to_string().contains("60 MiB of storage"), "{refused:?}");
    let id = string(&create(48).body["sandboxID"]);
    assert_eq!(create(16).status, 429);
    let post = |route: &str| server.call(&format!("POST /sandboxes/{id}/{route}"), "{}");
    assert_eq!(post("checkpoint").status, 204, "the template's layers do not count");

    let mut write = server.command(&["exec", &id, "--", "sh", "-c", "yes | head -c 16M >/dev/shm/file"]);
    assert!(write.env("SANDBOXD_API_KEY", &server.key).status().unwrap().success());
    let snapshot = string(&post("snapshots").body["snapshotID"]);
    assert_eq!(["snapshots", "checkpoint"].map(|route| post(route).status), [429; 2]);
    let build = server.expect(202, "POST /v3/templates", r#"{"name": "own"}"#);
    let upload = || {
        let offer =
            server.expect(201, &format!("GET /templates/{}/files/abc", string(&build["templateID"])), "");
        let token = string(&offer["url"]).rsplit('/').next().unwrap().to_owned();
        server.send(&format!("PUT /uploads/{token}"), "", "bytes").status
    };
    assert_eq!(upload(), 429);
    assert_eq!(["pause", "connect"].map(|route| post(route).status), [204, 201]);

    server.expect(204, &format!("DELETE /sandboxes/{id}"), "");
    assert_eq!(create(48).status, 429, "the snapshot still counts");
    server.expect(204, &format!("DELETE /templates/{snapshot}"), "");
    assert_eq!(upload(), 200);
    assert_eq!(create(48).status, 201);
}

#[test]
fn calls_that_pile_up_on_a_silent_sandbox_get_429_and_delay_neither_commands_nor_secrets_elsewhere() {
    let dir = tempfile::tempdir().unwrap();
    let api = api();
    let server = Server::start_with_mock(dir.path());
    server.expect(201, "POST /secrets", r#"{"name": "STORED", "value": "first-value-71"}"#);
    let host = format!("api.test:{}", api.port);
    let ids = [(); 2].map(|()| server.create_counting(&["--allow", &host, "--secret", "STORED@api.test"]));
    // The daemon goes through sandboxes in the order of their ids.
    let first = usize::from(ids[1] < ids[0]);
    let silent = &ids[first];
    let healthy = &ids[1 - first];
    kill_process(pid_of(&server.workers()[first]), Signal::STOP).unwrap();

    let headers = format!("X-API-Key: {}\r\n", server.key);
    let waiting = Vec::from_iter(
        (0..650).map(|_| server.open(&format!("POST /sandboxes/{silent}/checkpoint"), &headers, 0)),
    );
    let is_refused = |stream: &&TcpStream| {
        let mut start = [0; 12];
        stream.set_nonblocking(true).unwrap();
        stream.peek(&mut start).is_ok() && start.ends_with(b"429")
    };
    eventually(|| waiting.iter().filter(is_refused).count() >= 650 - 257);
    assert_eq!(server.count(healthy), 2);

    let body = r#"{"value": "second-value-72"}"#;
    let mut rotation = server.open("POST /secrets/STORED", &headers, body.len());
    io::Write::write_all(&mut rotation, body.as_bytes()).unwrap();
    eventually(|| {
        server.sh(healthy, &format!(r#"curl -fsS -H "X-Key: $STORED" https://{host}/"#));
        api.heads().last().unwrap().contains("second-value-72")
    });
    let other_key = server.cli(&["key", "create", "--tenant", "other"]);
    assert_eq!(
        server.call_as(&other_key, "POST /secrets", r#"{"name": "own", "value": "own-value-73"}"#).status,
        201
    );
}

#[test]
fn lost_sandboxes_count_against_the_quota() {
    let dir = tempfile::tempdir().unwrap();
    let mut server = Server::start(dir.path(), &[]);
    server.key = key_with(&server, "sandboxes=2");
    for _ in 0..2 {
        let id = string(&server.expect(201, "POST /sandboxes", "{}")["sandboxID"]);
        kill_process(pid_of(&server.workers()[0]), Signal::KILL).unwrap();
        eventually(|| server.status(&id) == "lost" && server.workers().is_empty());
    }
    server.expect(429, "POST /sandboxes", "{}");
}
