//! `tree`, kept checkpoints and `stats`.

use rustix::process::Signal;
use serde_json::Value;

use super::server::*;
use crate::fixtures::*;

fn json(server: &Server, arguments: &[&str]) -> Value {
    serde_json::from_str(&server.cli(&[arguments, &["--json"]].concat())).unwrap()
}

#[track_caller]
fn node<'a>(tree: &'a Value, id: &str) -> &'a Value {
    tree["nodes"].as_array().unwrap().iter().find(|node| node["id"] == id).unwrap()
}

#[track_caller]
fn usage(server: &Server, id: &str, field: &str) -> f64 {
    let stats = server.expect(200, &format!("GET /sandboxes/{id}/stats"), "");
    stats["usage"][field].as_f64().unwrap_or_else(|| panic!("{stats}"))
}

#[test]
fn a_kept_checkpoint_undoes_a_step_and_shows_in_the_tree_and_stats_show_what_the_step_used() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let id = server.create_counting(&["--keep-checkpoints", "2", "--name", "agent"]);
    let first = server.cli(&["checkpoint", "agent"]);
    let cpu_before = usage(&server, &id, "cpuSeconds");
    server.sh(&id, &format!("head -c 4194304 /dev/urandom >/step; sync; {COUNT}"));

    let stats = json(&server, &["stats"]);
    assert_eq!(stats[0]["name"], "agent");
    let used = &stats[0]["usage"];
    assert!(used["cpuSeconds"].as_f64().unwrap() > cpu_before, "{stats}");
    assert!((4 << 20..128 << 20).contains(&used["memoryBytes"].as_u64().unwrap()), "{stats}");
    assert!((4 << 20..16 << 20).contains(&used["diskBytes"].as_u64().unwrap()), "{stats}");

    let second = server.cli(&["checkpoint", "agent"]);
    server.cli(&["rollback", "agent", "@1"]);
    assert_eq!(server.sh(&id, &format!("test ! -e /step; {COUNT}")), "2");
    let tree = json(&server, &["tree", "agent"]);
    assert_eq!(node(&tree, &id)["head"], first);
    assert_eq!(node(&tree, &second)["parent"], first);
    assert_eq!(node(&tree, &second)["kept"], true);

    server.cli(&["checkpoint", "agent", "--keep", "1"]);
    let tree = json(&server, &["tree", "agent"]);
    assert_eq!(node(&tree, &second)["kept"], false);
}

#[test]
#[ignore = "for --full: it restarts the daemon, and starts three more guests"]
fn after_a_restart_a_check_and_a_collection_kept_checkpoints_still_serve_to_roll_back_and_to_start_from() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let id = server.create_counting(&["--keep-checkpoints", "2"]);
    let snapshot = server.cli(&["snapshot", &id, "--name", "start"]);
    let mut steps = Vec::new();
    for number in 2..=4 {
        assert_eq!(server.count(&id), number);
        steps.push(server.cli(&["checkpoint", &id]));
    }
    let child = server.cli(&["fork", &id]);
    server.cli(&["rm", &child]);
    let mut fsck = server.command(&["fsck", "--repair"]);
    assert!(server.stop(Signal::TERM));
    assert!(fsck.status().unwrap().success());

    let server = Server::start(dir.path(), &[]);
    server.cli(&["gc"]);
    assert!(server.refusal(&["rollback", &id, &steps[0]]).contains("no longer kept"));
    server.cli(&["rollback", &id, &steps[1]]);
    assert_eq!(server.count(&id), 4);
    let started = server.cli(&["create", "--template", &steps[2]]);
    let tree = json(&server, &["tree", &started]);
    assert_eq!(node(&tree, &started)["parent"], steps[2]);
    assert_eq!(node(&tree, &child)["parent"], steps[2]);
    let drawn = server.cli(&["tree", &id]);
    println!("{drawn}");
    for line in [
        format!("● snapshot {snapshot}  start:default"),
        format!("○ fork {child}"),
        format!("> now {id}  running"),
    ] {
        assert!(drawn.contains(&line), "{drawn}");
    }

    let key = string(&server.expect(201, "POST /keys", r#"{"tenant": "other"}"#)["key"]);
    for route in ["tree", "stats"] {
        assert_eq!(server.call_as(&key, &format!("GET /sandboxes/{id}/{route}"), "").status, 404);
    }
    assert_eq!(server.call_as(&key, "GET /stats", "").body, Value::Array(Vec::new()));

    server.expect(204, "PUT /tenants/other/quotas", r#"{"sandboxes": 0}"#);
    server.expect(404, "PUT /tenants/unknown/quotas", "{}");
    assert_eq!(server.call_as(&key, "POST /sandboxes", "").status, 429);
    assert_eq!(server.call_as(&key, "GET /tenants", "").status, 403);
    let tenants = server.expect(200, "GET /tenants", "");
    assert_eq!([&tenants[0]["usage"]["sandboxes"], &tenants[1]["quotas"]["sandboxes"]], [2, 0]);
    let administrator =
        string(&server.expect(201, "POST /keys", r#"{"tenant": "other", "admin": true}"#)["key"]);
    for arguments in [
        &["stats", "--all-tenants"][..],
        &["tree", &id, "--tenant", "default"],
        &["tree", &id, "--all-tenants"],
    ] {
        let output = server.command(arguments).env("SANDBOXD_API_KEY", &administrator).output().unwrap();
        assert!(text(&output.stdout).contains(&started), "{}", text(&output.stderr));
    }

    server.cli(&["rm", &id]);
    assert!(!dir.path().join("data/sandboxes").join(&id).exists());
    assert_eq!(server.count(&started), 5);
}

#[test]
#[ignore = "for --full: it waits for a sample, and restarts the daemon"]
fn stats_wake_no_guest_count_traffic_and_go_on_after_an_adoption() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let id = server.cli(&["create"]);
    let sent_before = usage(&server, &id, "sentBytes");
    server.sh(&id, "head -c 2097152 /dev/urandom >/file; sync; getent hosts example.com || :");
    assert!(usage(&server, &id, "sentBytes") > sent_before);
    assert!(usage(&server, &id, "receivedBytes") > 0.0);
    let path = format!("GET /sandboxes/{id}/stats");
    eventually(|| server.expect(200, &path, "")["samples"][0]["cpuPercent"].is_number());

    // Each request to the guest would raise at least one interrupt of its vsock device.
    let interrupts = || {
        let total = server.sh(&id, "awk '/virtio/ { sum += $2 } END { print sum }' /proc/interrupts");
        total.parse::<u64>().unwrap()
    };
    let before = interrupts();
    for _ in 0..200 {
        server.expect(200, "GET /stats", "");
        server.expect(200, &path, "");
    }
    assert!(interrupts() - before < 200);

    server.cli(&["pause", &id]);
    server.cli(&["detach"]);
    assert!(server.stop(Signal::TERM));
    let server = Server::start(dir.path(), &[]);
    assert!(usage(&server, &id, "diskBytes") >= f64::from(2 << 20));
    let table = server.cli(&["stats"]);
    println!("{table}");
    assert!(table.contains(&format!("{id}  paused")) && table.contains("MiB / 128.00 MiB"), "{table}");
    server.cli(&["suspend", &id]);
    assert_eq!(json(&server, &["stats", &id])[0]["usage"], Value::Null);
}
