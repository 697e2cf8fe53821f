//! Who may do what, and how much.

use std::fs;

use serde_json::json;

use super::server::Server;
use crate::fixtures::*;

const GUEST_CALLS: &str = "process.Process/Start process.Process/Connect process.Process/List process.Process/SendInput
    process.Process/StreamInput process.Process/SendSignal process.Process/CloseStdin process.Process/Update
    filesystem.Filesystem/Stat filesystem.Filesystem/MakeDir filesystem.Filesystem/Move filesystem.Filesystem/ListDir
    filesystem.Filesystem/Remove filesystem.Filesystem/WatchDir filesystem.Filesystem/CreateWatcher
    filesystem.Filesystem/GetWatcherEvents filesystem.Filesystem/RemoveWatcher files?path=/x";

#[test]
fn every_route_refuses_no_key_and_shows_another_tenant_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let (id, stranger) = (server.cli(&["create"]), server.cli(&["key", "create", "--tenant", "Other"]));
    let snapshot = server.cli(&["snapshot", &id, "--name", "mine"]);
    let secret =
        server.call("POST /secrets", r#"{"name": "token", "value": "the-value-9c2e"}"#).1["secretID"]
            .as_str()
            .unwrap()
            .to_owned();
    let key_id = server.call("GET /keys", "").1[0]["keyID"].as_str().unwrap().to_owned();

    let build =
        server.call("POST /v3/templates", r#"{"name": "built"}"#).1["buildID"].as_str().unwrap().to_owned();
    assert_eq!(server.call(&format!("POST /v2/templates/built/builds/{build}"), "{}").0, 202);
    eventually(|| {
        server.call(&format!("GET /templates/built/builds/{build}/status"), "").1["status"] == "ready"
    });

    let (routes, mut count) = (server.call_as("", "GET /openapi.json", "").1, 0);
    for (path, methods) in routes["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            let kind = path.split('/').find(|part| !["", "v2", "v3"].contains(part)).unwrap();
            let ours = [("templates", &snapshot), ("secrets", &secret), ("keys", &key_id)]
                .into_iter()
                .find(|(its, _)| *its == kind);
            let is_removal = path == "/templates/{id}";
            let own =
                if kind == "templates" && !is_removal { "built" } else { ours.map_or(&id, |(_, id)| id) };
            let line = format!("{method} {}", path.replace("{id}", own).replace("{build}", &build));
            let body = match line.rsplit('/').next().unwrap() {
                "tags" => json!({ "target": "built", "tags": ["default"] }),
                "templates" => json!({ "name": "theirs" }),
                "timeout" => json!({ "timeout": 1 }),
                "rollback" => json!({ "snapshotID": snapshot }),
                "sandboxes" => json!({ "templateID": snapshot }),
                "secrets" => json!({ "name": "token", "value": "their own value" }),
                _ if kind == "secrets" => json!({ "value": "replaced" }),
                _ => json!({}),
            };
            let expected = match (kind, method.as_str(), path.contains("{id}")) {
                ("health" | "openapi.json", ..) => [200, 200, 200],
                ("uploads", ..) => [401, 401, 401],
                ("templates", ..) if path.ends_with("tags") => [401, 401, 404],
                ("templates", "POST", false) => [401, 401, 202],
                ("keys" | "gc" | "metrics" | "nodes", ..) => [401, 401, 403],
                (_, _, true) | ("sandboxes", "POST", _) => [401, 401, 404],
                (_, "GET", _) => [401, 401, 200],
                _ => [401, 401, 201],
            };
            let answers =
                ["", "e2b_0123456789", &stranger].map(|key| server.call_as(key, &line, &body.to_string()));
            assert_eq!(answers.each_ref().map(|answer| answer.0), expected, "{line}: {answers:?}");
            let shown = answers[2].1.to_string();
            assert!(
                answers[2].0 >= 400
                    || [&id, &snapshot, &secret, &build].iter().all(|ours| !shown.contains(*ours)),
                "{line}"
            );
            count += 1;
        }
    }
    assert!(count >= 46, "{count}");

    let theirs = server.call_as(&stranger, "POST /sandboxes", "{}").1;
    let borrowed = format!(
        r#"{{"network": {{"rules": {{"example.com": [{{"transform": {{"headers": {{"X": "${{e2b.secrets.{secret}}}"}}}}}}]}}}}}}"#
    );
    assert_eq!(server.call_as(&stranger, "POST /sandboxes", &borrowed).0, 400);
    assert_eq!(server.call_as(&stranger, "POST /sandboxes", r#"{"templateID": "default/mine"}"#).0, 404);
    assert_eq!(server.call_as(&stranger, "POST /sandboxes", r#"{"templateID": "built"}"#).0, 404);
    assert_eq!(server.call_as(&stranger, "DELETE /templates/built", "").0, 404);
    assert_eq!(server.call("GET /templates/aliases/built", "").0, 200);
    let rollback = format!("POST /sandboxes/{}/rollback", theirs["sandboxID"].as_str().unwrap());
    assert_eq!(server.call_as(&stranger, &rollback, &json!({ "snapshotID": snapshot }).to_string()).0, 404);
    for line in GUEST_CALLS
        .split_whitespace()
        .map(|call| format!("POST /{call}"))
        .chain(["GET /files?path=/etc/passwd".into()])
    {
        for token in ["", theirs["envdAccessToken"].as_str().unwrap(), &server.key] {
            let headers = format!(
                "E2b-Sandbox-Id: {id}\r\nX-Access-Token: {token}\r\nContent-Type: application/json\r\n"
            );
            assert_eq!(server.send(&line, &headers, "{}").0, 401, "{line}");
        }
    }
    assert_eq!(server.sh(&id, "echo unharmed"), "unharmed");
    assert_eq!(server.call("GET /secrets/token", "").1["currentVersion"], 1);

    let files = ["data/sandboxd.db", "data/sandboxd.db-wal", "log"]
        .map(|name| fs::read(dir.path().join(name)).unwrap());
    let stored = text(&files.concat());
    assert!(stored.contains(&key_id) && !stored.contains("the-value-9c2e") && !stored.contains(&stranger));
    let revoked = server.call("GET /keys", "").1[0]["keyID"].as_str().unwrap().to_owned();
    server.cli(&["key", "rm", &revoked]);
    assert_eq!(server.call_as(&stranger, "GET /sandboxes", "").0, 401);
}

#[test]
fn a_create_without_room_is_refused_and_the_others_run_on() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &["--max-memory", "300"]);
    let limited = server.cli(&[
        "key",
        "create",
        "--tenant",
        "small",
        "--quota",
        "sandboxes=1",
        "--quota",
        "snapshots=0",
    ]);
    let create = |key: &str| server.call_as(key, "POST /sandboxes", "{}");
    let mut racing = std::thread::scope(|scope| {
        [(); 3].map(|()| scope.spawn(|| create(&limited))).map(|thread| thread.join().unwrap())
    });
    racing.sort_by_key(|answer| answer.0);
    assert_eq!(racing.each_ref().map(|answer| answer.0), [201, 429, 429]);
    let snapshots = format!("POST /sandboxes/{}/snapshots", racing[0].1["sandboxID"].as_str().unwrap());
    assert_eq!(server.call_as(&limited, &snapshots, "").0, 429);

    let id = server.cli(&["create"]);
    assert_eq!(create(&server.key).0, 503);
    assert_eq!(server.call(&format!("POST /sandboxes/{id}/fork"), "").1[0]["error"]["code"], 503);
    assert_eq!(server.sh(&id, "echo unharmed"), "unharmed");
    for (body, status, cause) in [
        (r#"{"cpuCount": 33}"#, 400, "from 1 to 32"),
        (r#"{"timeout": -1}"#, 400, "-1"),
        (r#"{"network": {"allowOut": ["bad..name"]}}"#, 400, "bad..name"),
        (r#"{"network": {"firewall": "strict"}}"#, 501, "firewall"),
        (r#"{"templateID": "/etc/passwd"}"#, 404, "not found"),
        ("{", 400, "JSON"),
    ] {
        let (code, answer) = server.call("POST /sandboxes", body);
        assert!(code == status && answer["message"].as_str().unwrap().contains(cause), "{body}: {answer}");
    }
    assert!(
        server
            .call("GET /metrics", "")
            .1
            .as_str()
            .unwrap()
            .contains("sandboxd_sandboxes{state=\"running\"} 2\n")
    );
    drop(server);

    for (flag, cause) in [("--reserve-memory", "short of memory"), ("--reserve-disk", "short of disk")] {
        let (status, answer) = Server::start(dir.path(), &[flag, "1000000000"]).call("POST /sandboxes", "");
        assert!(status == 503 && answer.to_string().contains(cause), "{answer}");
    }
}
