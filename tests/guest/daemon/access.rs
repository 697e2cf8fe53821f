//! Who may do what, and how much.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use super::server::{Answer, Server, string};
use crate::fixtures::*;

const GUEST_CALLS: &str = "process.Process/Start process.Process/Connect process.Process/List process.Process/SendInput
    process.Process/StreamInput process.Process/SendSignal process.Process/CloseStdin process.Process/Update
    filesystem.Filesystem/Stat filesystem.Filesystem/MakeDir filesystem.Filesystem/Move filesystem.Filesystem/ListDir
    filesystem.Filesystem/Remove filesystem.Filesystem/WatchDir filesystem.Filesystem/CreateWatcher
    filesystem.Filesystem/GetWatcherEvents filesystem.Filesystem/RemoveWatcher files?path=/x";
const SECRET_VALUE: &str = "the-value-9c2e";

/// The ids of one thing of each kind, which the first tenant owns.
struct Owned {
    sandbox: String,
    snapshot: String,
    secret: String,
    key: String,
    volume: String,
    /// A build of the template `built`.
    build: String,
}

impl Owned {
    fn create(server: &Server) -> Self {
        let sandbox = server.cli(&["create"]);
        let snapshot = server.cli(&["snapshot", &sandbox, "--name", "mine"]);
        let secret = json!({ "name": "token", "value": SECRET_VALUE });
        let secret = string(&server.expect(201, "POST /secrets", &secret.to_string())["secretID"]);
        let key = string(&server.expect(200, "GET /keys", "")[0]["keyID"]);
        let build = string(&server.expect(202, "POST /v3/templates", r#"{"name": "built"}"#)["buildID"]);
        server.expect(202, &format!("POST /v2/templates/built/builds/{build}"), "{}");
        let status = format!("GET /templates/built/builds/{build}/status");
        eventually(|| server.call(&status, "").body["status"] == "ready");
        let volume = string(&server.expect(201, "POST /volumes", r#"{"name": "data"}"#)["volumeID"]);
        Self { sandbox, snapshot, secret, key, volume, build }
    }
}

/// A route of the OpenAPI document.
struct Route {
    method: String,
    path: String,
}

/// The status that a route must answer each kind of caller with.
struct Expected {
    without_valid_key: u16,
    other_tenant: u16,
}

impl Route {
    fn all(server: &Server) -> Vec<Self> {
        let document = server.call_as("", "GET /openapi.json", "").body;
        let mut routes = Vec::new();
        for (path, methods) in document["paths"].as_object().unwrap() {
            for method in methods.as_object().unwrap().keys() {
                routes.push(Self { method: method.to_uppercase(), path: path.clone() });
            }
        }
        routes
    }

    /// The first part of the path after its version, such as `sandboxes`.
    fn kind(&self) -> &str {
        self.path.split('/').find(|part| !["", "v2", "v3"].contains(part)).unwrap()
    }

    /// A request line that names what the first tenant owns.
    fn line(&self, owned: &Owned) -> String {
        let id = match self.kind() {
            "templates" if self.path == "/templates/{id}" => owned.snapshot.as_str(),
            "templates" => "built",
            "secrets" => &owned.secret,
            "keys" => &owned.key,
            "volumes" | "volumecontent" => &owned.volume,
            _ => &owned.sandbox,
        };
        let path = self.path.replace("{id}", id).replace("{build}", &owned.build);
        format!("{} {path}", self.method)
    }

    /// A body that the route would accept from the first tenant.
    fn body(&self, owned: &Owned) -> Value {
        match self.path.rsplit('/').next().unwrap() {
            "tags" => json!({ "target": "built", "tags": ["default"] }),
            "templates" => json!({ "name": "theirs" }),
            "volumes" => json!({ "name": "data" }),
            "main-process" => json!({ "pid": 1 }),
            "allow" => json!({ "host": "a.test" }),
            "redeem" => json!({ "ticket": "wrong" }),
            "timeout" => json!({ "timeout": 1 }),
            "rollback" => json!({ "snapshotID": owned.snapshot }),
            "sandboxes" => json!({ "templateID": owned.snapshot }),
            "secrets" => json!({ "name": "token", "value": "their own value" }),
            _ if self.kind() == "secrets" => json!({ "value": "replaced" }),
            _ => json!({}),
        }
    }

    fn expected(&self) -> Expected {
        let names_an_id = self.path.contains("{id}");
        let other_tenant = match (self.kind(), self.method.as_str()) {
            ("health" | "openapi.json", _) => return Expected { without_valid_key: 200, other_tenant: 200 },
            ("uploads" | "volumecontent", _) => 401,
            ("console", _) if self.path.ends_with("redeem") => 401,
            // A key is no session.
            ("console", "DELETE") => 400,
            // The server runs without --auto-tls.
            ("tls", _) => 404,
            ("templates", _) if self.path.ends_with("tags") => 404,
            ("templates", "POST") if !names_an_id => 202,
            ("keys" | "gc" | "metrics" | "nodes" | "tenants", _) => 403,
            _ if names_an_id => 404,
            ("sandboxes", "POST") => 404,
            (_, "GET") => 200,
            _ => 201,
        };
        Expected { without_valid_key: 401, other_tenant }
    }
}

/// There are more routes than one address may try with a wrong key at once, so this waits that limit out.
fn call_patiently(server: &Server, key: &str, line: &str, body: &str) -> Answer {
    loop {
        let answer = server.call_as(key, line, body);
        if answer.status != 429 || !answer.body.to_string().contains("wrong API key") {
            return answer;
        }
        sleep(Duration::from_millis(100));
    }
}

fn check_every_route(server: &Server, owned: &Owned, other_key: &str) {
    let routes = Route::all(server);
    assert!(routes.len() >= 46, "{}", routes.len());
    for route in routes {
        let line = route.line(owned);
        let body = route.body(owned).to_string();
        let expected = route.expected();
        for invalid_key in ["", "e2b_0123456789"] {
            let answer = call_patiently(server, invalid_key, &line, &body);
            assert_eq!(answer.status, expected.without_valid_key, "{line} with {invalid_key:?}: {answer:?}");
        }
        let answer = call_patiently(server, other_key, &line, &body);
        assert_eq!(answer.status, expected.other_tenant, "{line}: {answer:?}");
        // A refusal may quote the id that it was asked about.
        if answer.status < 400 {
            let shown = answer.body.to_string();
            for id in [&owned.sandbox, &owned.snapshot, &owned.secret, &owned.volume, &owned.build] {
                assert!(!shown.contains(id), "{line}: {shown}");
            }
        }
    }
}

#[test]
fn every_route_refuses_no_key_and_shows_another_tenant_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let other_key = server.cli(&["key", "create", "--tenant", "Other"]);
    let owned = Owned::create(&server);
    check_every_route(&server, &owned, &other_key);

    let as_other = |line: &str, body: &str| call_patiently(&server, &other_key, line, body);
    let theirs = as_other("POST /sandboxes", "{}").body;
    let headers = json!({ "X": format!("${{e2b.secrets.{}}}", owned.secret) });
    let with_our_secret =
        json!({ "network": { "rules": { "example.com": [{ "transform": { "headers": headers } }] } } });
    assert_eq!(as_other("POST /sandboxes", &with_our_secret.to_string()).status, 400);
    assert_eq!(as_other("POST /sandboxes", r#"{"templateID": "default/mine"}"#).status, 404);
    assert_eq!(as_other("POST /sandboxes", r#"{"templateID": "built"}"#).status, 404);
    assert_eq!(as_other("DELETE /templates/built", "").status, 404);
    server.expect(200, "GET /templates/aliases/built", "");
    let rollback = format!("POST /sandboxes/{}/rollback", string(&theirs["sandboxID"]));
    assert_eq!(as_other(&rollback, &json!({ "snapshotID": owned.snapshot }).to_string()).status, 404);

    let id = &owned.sandbox;
    let guest_calls = GUEST_CALLS.split_whitespace().map(|call| format!("POST /{call}"));
    for line in guest_calls.chain(["GET /files?path=/etc/passwd".into()]) {
        for token in ["", theirs["envdAccessToken"].as_str().unwrap(), &server.key] {
            let headers = format!(
                "E2b-Sandbox-Id: {id}\r\nX-Access-Token: {token}\r\nContent-Type: application/json\r\n"
            );
            assert_eq!(server.send(&line, &headers, "{}").status, 401, "{line}");
        }
    }
    assert_eq!(server.sh(id, "echo unharmed"), "unharmed");
    assert_eq!(server.expect(200, "GET /secrets/token", "")["currentVersion"], 1);

    let files = ["data/sandboxd.db", "data/sandboxd.db-wal", "log"];
    let stored = text(&files.map(|name| fs::read(dir.path().join(name)).unwrap()).concat());
    assert!(stored.contains(&owned.key), "the search finds what is stored");
    assert!(!stored.contains(SECRET_VALUE));
    assert!(!stored.contains(&other_key));

    let newest_key = string(&server.expect(200, "GET /keys", "")[0]["keyID"]);
    server.cli(&["key", "rm", &newest_key]);
    assert_eq!(as_other("GET /sandboxes", "").status, 401);
}

#[test]
fn a_create_without_room_is_refused_and_the_others_run_on() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &["--max-memory", "300"]);
    let create_key = "key create --tenant small --quota sandboxes=1 --quota snapshots=0";
    let limited = server.cli(&Vec::from_iter(create_key.split(' ')));
    let create = |key: &str| server.call_as(key, "POST /sandboxes", "{}");
    let mut racing = std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..3).map(|_| scope.spawn(|| create(&limited))));
        Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
    });
    racing.sort_by_key(|answer| answer.status);
    assert_eq!(Vec::from_iter(racing.iter().map(|answer| answer.status)), [201, 429, 429]);
    let snapshots = format!("POST /sandboxes/{}/snapshots", string(&racing[0].body["sandboxID"]));
    assert_eq!(server.call_as(&limited, &snapshots, "").status, 429);

    let id = server.cli(&["create"]);
    assert_eq!(create(&server.key).status, 503);
    assert_eq!(server.call(&format!("POST /sandboxes/{id}/fork"), "").body[0]["error"]["code"], 503);
    assert_eq!(server.sh(&id, "echo unharmed"), "unharmed");
    for (body, status, cause) in [
        (r#"{"cpuCount": 33}"#, 400, "from 1 to 32"),
        (r#"{"timeout": -1}"#, 400, "-1"),
        (r#"{"network": {"allowOut": ["bad..name"]}}"#, 400, "bad..name"),
        (r#"{"network": {"firewall": "strict"}}"#, 501, "firewall"),
        (r#"{"templateID": "/etc/passwd"}"#, 404, "not found"),
        ("{", 400, "JSON"),
    ] {
        let refusal = server.expect(status, "POST /sandboxes", body);
        assert!(string(&refusal["message"]).contains(cause), "{body}: {refusal}");
    }
    let metrics = string(&server.expect(200, "GET /metrics", ""));
    assert!(metrics.contains("sandboxd_sandboxes{state=\"running\"} 2\n"), "{metrics}");
    drop(server);

    for (flag, cause) in [("--reserve-memory", "short of memory"), ("--reserve-disk", "short of disk")] {
        let server = Server::start(dir.path(), &[flag, "1000000000"]);
        let refusal = server.expect(503, "POST /sandboxes", "");
        assert!(refusal.to_string().contains(cause), "{refusal}");
    }
}

#[test]
fn a_sandboxs_description_shows_the_rules_in_force_and_an_update_widens_none_unasked() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &["--default-egress", "public"]);
    server.expect(201, "POST /secrets", r#"{"name": "STORED", "value": "stored-value-81"}"#);
    let id = server.cli(&["create", "--allow", "a.test", "--secret", "STORED@a.test"]);
    let update = |body: &str| {
        server.expect(204, &format!("PUT /sandboxes/{id}/network"), body);
        server.expect(200, &format!("GET /sandboxes/{id}"), "")["network"].clone()
    };
    let resolves = |name: &str| !server.sh(&id, &format!("getent ahostsv4 {name} || true")).is_empty();

    let shown = update(r#"{"denyOut": ["0.0.0.0/0"]}"#);
    assert_eq!(shown["allowOut"], serde_json::json!([]));
    assert!(!resolves("a.test"));
    let shown = update("{}");
    assert_eq!(shown["allowOut"], serde_json::json!(["a.test"]));
    assert_eq!(shown["secrets"][0]["name"], "STORED");
    assert!(resolves("a.test"));

    // What was shown and is sent back stays the policy's rule, which a denial beats.
    update(r#"{"allowOut": ["a.test"], "denyOut": ["a.test"]}"#);
    assert!(!resolves("a.test"));
    assert_eq!(update(r#"{"secrets": []}"#)["secrets"], serde_json::json!([]));
    assert_eq!(update(r#"{"policy": {}}"#)["allowOut"], serde_json::json!([]));
    assert_eq!(["a.test", "b.test"].map(resolves), [false; 2]);

    let plain = server.expect(201, "POST /sandboxes", "{}");
    let shown = server.expect(200, &format!("GET /sandboxes/{}", plain["sandboxID"].as_str().unwrap()), "");
    assert_eq!(shown["network"]["defaultPolicy"]["allow"], serde_json::json!(["public"]));
}

#[test]
fn a_sandbox_that_is_booting_sends_no_secret_that_was_removed_or_replaced_meanwhile() {
    let dir = tempfile::tempdir().unwrap();
    let api = crate::egress::sandboxes::api();
    let server = Server::start_with_mock(dir.path());
    for name in ["REMOVED", "REPLACED"] {
        server.expect(201, "POST /secrets", &format!(r#"{{"name": "{name}", "value": "old-value-91"}}"#));
    }
    let host = format!("api.test:{}", api.port);
    let secrets = ["--secret", "REMOVED@api.test", "--secret", "REPLACED@api.test"];
    let create =
        server.command(&["create", "--memory", "96", "--allow", &host]).args(secrets).spawn().unwrap();
    eventually(|| server.log().contains("booting the template"));
    server.expect(204, "DELETE /secrets/REMOVED", "");
    server.expect(200, "POST /secrets/REPLACED", r#"{"value": "new-value-92"}"#);

    let id = text(&create.wait_with_output().unwrap().stdout);
    server.sh(id.trim(), &format!(r#"curl -fsS -H "X-One: $REMOVED" -H "X-Two: $REPLACED" https://{host}/"#));
    let head = api.heads().remove(0);
    assert!(head.contains("new-value-92") && !head.contains("old-value-91"), "{head}");
}
