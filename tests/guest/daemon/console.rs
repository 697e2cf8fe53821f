//! The console's side of the daemon. tests/sdk has its terminal, and its pages in a browser.

use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use super::server::{Server, string};
use crate::fixtures::*;

const HOST: &str = "Host: localhost:7070\r\n";
const OWN_PAGE: &str = "Host: localhost:7070\r\nOrigin: http://localhost:7070\r\n";
/// Answers with the request's head, as a page that asks to be kept and to control its whole origin.
const SITE: &str = r#"
import socket
server = socket.create_server(("127.0.0.1", 8000))
open("/tmp/listening", "w")
while True:
    with server.accept()[0] as client:
        client.sendall(
            b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\nCache-Control: max-age=999\r\n"
            b"CDN-Cache-Control: max-age=999\r\nService-Worker-Allowed: /\r\n"
            b"Content-Security-Policy: script-src *\r\n\r\n" + client.recv(65536)
        )
"#;

fn bearer(token: &str) -> String {
    format!("Authorization: Bearer {token}\r\n")
}

/// The whole answer, with its head, in lower case.
fn raw(server: &Server, line: &str, headers: &str) -> String {
    let mut answer = Vec::new();
    server.open(line, headers, 0).read_to_end(&mut answer).unwrap();
    text(&answer).to_lowercase()
}

#[track_caller]
fn json_of(server: &Server, status: u16, line: &str, headers: &str, body: &str) -> Value {
    let answer = server.send(line, headers, body);
    assert_eq!(answer.status, status, "{line}: {}", answer.body);
    serde_json::from_str(&answer.body).unwrap_or_default()
}

fn sign_in(server: &Server, key: &str) -> String {
    let headers = format!("{OWN_PAGE}{}", bearer(key));
    string(&json_of(server, 201, "POST /console/sessions", &headers, "")["token"])
}

fn check_sessions(server: &Server, others_sandbox: &str) {
    let key = server.expect(201, "POST /keys", r#"{"tenant": "team"}"#);
    let key_text = string(&key["key"]);
    let session = bearer(&sign_in(server, &key_text));
    let from_own_page = format!("{OWN_PAGE}{session}");
    let who = json_of(server, 200, "GET /whoami", &session, "");
    assert_eq!(
        [&who["tenant"], &who["admin"], &who["keyID"]],
        [&json!("team"), &json!(false), &key["keyID"]]
    );
    json_of(server, 403, "GET /keys", &from_own_page, "");
    json_of(server, 404, &format!("GET /sandboxes/{others_sandbox}"), &from_own_page, "");
    for line in ["POST /console/sessions", "POST /console/tickets"] {
        json_of(server, 403, line, &from_own_page, "");
    }

    let secret = r#"{"name": "A", "value": "a value"}"#;
    let guests_page = format!("http://8000-{others_sandbox}.localhost:7070");
    for origin in [guests_page.as_str(), "http://localhost:8000", "null"] {
        let from_there = format!("{HOST}Origin: {origin}\r\n");
        json_of(server, 403, "POST /secrets", &format!("{from_there}{session}"), secret);
        let with_key = format!("{from_there}{}", bearer(&key_text));
        json_of(server, 403, "POST /console/sessions", &with_key, "");
        // An SDK in a page has its own key, and works from anywhere.
        json_of(server, 201, "POST /secrets", &with_key, secret);
        json_of(server, 204, "DELETE /secrets/A", &from_own_page, "");
    }

    let second = bearer(&sign_in(server, &key_text));
    json_of(server, 204, "DELETE /console/sessions/current", &from_own_page, "");
    json_of(server, 401, "GET /whoami", &session, "");
    json_of(server, 200, "GET /whoami", &second, "");
    server.expect(204, &format!("DELETE /keys/{}", string(&key["keyID"])), "");
    json_of(server, 401, "GET /whoami", &second, "");
}

fn check_guests_port(server: &Server, id: &str) {
    let token = sign_in(server, &server.key);
    let ticket = string(&server.expect(201, "POST /console/tickets", "")["ticket"]);
    let ours = format!(
        "{}X-API-Key: {ticket}\r\nSec-WebSocket-Protocol: chat, sandboxd.bearer.{token}\r\n",
        bearer(&token)
    );

    // In its own origin a guest is left alone, and there is no console.
    let page = raw(server, "GET /console", &format!("Host: 8000-{id}.localhost:7070\r\n{ours}"));
    assert!(
        page.contains("get /console http") && page.contains("sec-websocket-protocol: chat\r\n"),
        "{page}"
    );
    assert!(page.contains("max-age=999") && !page.contains("policy: sandbox"), "{page}");
    assert!(!page.contains(&token) && !page.contains(&ticket), "{page}");

    let by_headers = format!("{HOST}E2b-Sandbox-Id: {id}\r\nE2b-Sandbox-Port: 8000\r\n");
    let page = raw(server, "GET /console/app.js", &format!("{by_headers}{ours}"));
    assert!(page.contains("content-security-policy: sandbox\r\n") && page.contains("no-store"), "{page}");
    for absent in ["max-age", "service-worker-allowed", &token] {
        assert!(!page.contains(absent), "{page}");
    }
    for script in ["Service-Worker: script", "Sec-Fetch-Dest: script"] {
        json_of(server, 403, "GET /worker.js", &format!("{by_headers}{script}\r\n"), "");
    }

    let file = raw(server, "GET /files?path=/tmp/page.html", &server.guest_headers(id));
    for part in ["application/octet-stream", "nosniff", "content-security-policy: sandbox", "<script>"] {
        assert!(file.contains(part), "{file}");
    }
    let own_port: u16 = server.address.rsplit(':').next().unwrap().parse().unwrap();
    let beside_us = json!({ "ports": [{ "hostAddress": "127.0.0.2", "hostPort": own_port, "port": 8000 }] });
    assert!(server.expect(409, "POST /sandboxes", &beside_us.to_string()).to_string().contains("console"));
}

#[test]
fn a_session_has_its_keys_rights_in_its_own_origin_where_no_guest_serves_anything() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let page = raw(&server, "GET /console", HOST);
    for part in
        [" 200 ", "<!doctype html>", "script-src 'self';", "frame-ancestors 'none'", "trusted-types 'none'"]
    {
        assert!(page.contains(part), "{part}: {page}");
    }

    let id = server.cli(&["create", "-p", "0:9000"]);
    let start =
        format!("python3 -IS -c '{SITE}' >/dev/null 2>&1 & until test -e /tmp/listening; do sleep 0.1; done");
    server.sh(&id, &format!("echo '<script>' >/tmp/page.html; {start}"));
    check_sessions(&server, &id);
    check_guests_port(&server, &id);

    let ports = || {
        json_of(
            &server,
            200,
            &format!("GET /sandboxes/{id}/ports"),
            &format!("{HOST}{}", bearer(&server.key)),
            "",
        )
    };
    let listed = ports();
    let url = format!("http://8000-{id}.localhost:7070");
    assert_eq!(
        listed[0],
        json!({"port": 8000, "listening": true, "loopbackOnly": true, "url": url, "published": []})
    );
    assert_eq!([&listed[1]["port"], &listed[1]["listening"]], [&json!(9000), &json!(false)]);
    assert!(string(&listed[1]["published"][0]).starts_with("127.0.0.1:"), "{listed}");
    server.cli(&["pause", &id]);
    assert_eq!(ports(), json!([listed[1]]));
}

#[test]
#[ignore = "for --full: the unit tests of tickets are its short form"]
fn the_cli_gives_a_browser_a_link_that_signs_in_once_and_holds_no_key() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let browser = dir.path().join("browser");
    fs::write(&browser, "#!/bin/sh\nprintf %s \"$1\" >\"$0.new\" && mv \"$0.new\" \"$0.url\"\n").unwrap();
    fs::set_permissions(&browser, fs::Permissions::from_mode(0o755)).unwrap();
    let printed_with = |browser: &std::path::Path| {
        let output = server.command(&["console"]).env("BROWSER", browser).output().unwrap();
        assert!(output.status.success(), "{}", text(&output.stderr));
        text(&output.stdout).trim().to_owned()
    };
    assert_eq!(printed_with(&browser), "");
    let opened = dir.path().join("browser.url");
    eventually(|| opened.exists());

    let links = [
        fs::read_to_string(opened).unwrap(),
        printed_with(&dir.path().join("no such browser")),
        server.cli(&["console", "--no-browser"]),
    ];
    for link in links {
        let ticket = link.strip_prefix(&format!("http://{}/console#ticket=", server.address)).unwrap();
        assert!(!link.contains(&server.key));
        json_of(&server, 401, "GET /whoami", &bearer(ticket), "");
        let redeem = |status, headers: &str| {
            json_of(
                &server,
                status,
                "POST /console/tickets/redeem",
                headers,
                &json!({ "ticket": ticket }).to_string(),
            )
        };
        redeem(403, &format!("{HOST}Origin: http://localhost:8000\r\n"));
        let session = bearer(&string(&redeem(201, OWN_PAGE)["token"]));
        redeem(401, OWN_PAGE);
        assert_eq!(json_of(&server, 200, "GET /whoami", &session, "")["admin"], true);
    }
}

#[test]
#[ignore = "for --full: the tests of `sandboxd diff` are its short form"]
fn the_diff_of_a_cow_mount_has_each_files_patch_within_its_limits() {
    let dir = tempfile::tempdir().unwrap();
    let folder = dir.path().join("folder");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("note"), "old\n").unwrap();
    let server = Server::start(dir.path(), &["--allow-mount", "folder"]);
    let id = server.cli(&["create", &format!("--volume={}:/work:cow", folder.display())]);
    let route = format!("GET /sandboxes/{id}/diff");
    assert_eq!(server.expect(200, &route, ""), json!({"path": "/work", "files": [], "truncated": false}));
    assert!(server.expect(400, &format!("{route}?path=/other"), "").to_string().contains("/work"));

    server.sh(&id, r#"cd /work; echo new >note; yes | head -c 2M >large; mkdir .git; touch .git/hook "$(printf 'a\033b')""#);
    let diff = server.expect(200, &format!("{route}?path=/work/"), "");
    let files = diff["files"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(files.iter().map(|file| string(&file["path"]))),
        [r#""a\033b""#, "large", "note"]
    );
    assert_eq!([&files[1]["binary"], &files[1]["patch"]], [&json!(true), &Value::Null]);
    assert!(string(&files[2]["patch"]).ends_with("-old\n+new\n"), "{diff}");
    assert_eq!([&files[2]["insertions"], &files[2]["deletions"]], [1, 1]);

    server.sh(
        &id,
        "cd /work; for n in 1 2 3 4 5 6 7 8 9; do head -c 1000000 /dev/zero | tr '\\0' x >z$n; done",
    );
    let diff = server.expect(200, &route, "");
    assert_eq!(diff["truncated"], true);
    assert_eq!(diff["files"].as_array().unwrap().last().unwrap()["path"], "z8");
}

#[test]
#[ignore = "for --full: the gateway's unit tests of destinations are its short form"]
fn a_denied_host_can_be_allowed_within_the_ceiling() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("ceiling.toml"), r#"allow = ["*.inside.test"]"#).unwrap();
    let server = Server::start(dir.path(), &["--ceiling", "ceiling.toml"]);
    let id = server.cli(&["create", "--allow", "first.inside.test"]);
    let resolves = |name: &str| !server.sh(&id, &format!("getent ahostsv4 {name} || true")).is_empty();
    let allow = |status, host: &str| {
        server.expect(
            status,
            &format!("POST /sandboxes/{id}/network/allow"),
            &json!({ "host": host }).to_string(),
        )
    };
    let network = || server.expect(200, &format!("GET /sandboxes/{id}"), "")["network"].clone();

    assert!(!resolves("a.inside.test"));
    for _ in 0..2 {
        assert_eq!(allow(200, "A.inside.test")["rule"], "a.inside.test");
    }
    assert!(resolves("a.inside.test"));
    assert!(allow(403, "outside.test").to_string().contains("ceiling"));
    allow(403, "public");
    allow(400, "*.inside.test");
    assert_eq!(
        network()["policy"],
        json!({"allow": ["first.inside.test", "a.inside.test"], "deny": [], "always": []})
    );

    server.cli(&["network", &id, "--deny", "*.b.inside.test"]);
    allow(200, "one.b.inside.test");
    assert_eq!(["one.b.inside.test", "two.b.inside.test"].map(resolves), [true, false]);

    // An SDK that denies all can take back what was allowed afterwards.
    let deny_all =
        || server.expect(204, &format!("PUT /sandboxes/{id}/network"), r#"{"denyOut": ["0.0.0.0/0"]}"#);
    deny_all();
    allow(200, "c.inside.test");
    assert_eq!(["c.inside.test", "a.inside.test"].map(resolves), [true, false]);
    deny_all();
    assert!(!resolves("c.inside.test"));
}
