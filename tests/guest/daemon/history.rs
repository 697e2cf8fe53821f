//! The stored history, and an administrator's reach over other tenants.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::Value;

use super::server::{Server, string};
use crate::fixtures::*;

const SECRET_VALUE: &str = "the-secret-5d1f";
const VARIABLE_VALUE: &str = "the-variable-77ab";
const FILE_CONTENT: &str = "the-content-03c9";

fn json_lines(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Runs a script as root, whatever comes of it.
fn attempt(server: &Server, id: &str, script: &str) {
    server.command(&["exec", id, "-u", "root", "--", "sh", "-c", script]).output().unwrap();
}

/// All the bytes of the history's files.
fn stored_history(dir: &Path) -> String {
    let files = ["data/history.db", "data/history.db-wal"];
    text(&files.map(|name| fs::read(dir.join(name)).unwrap_or_default()).concat())
}

#[track_caller]
fn assert_contains(output: &str, expected: &str) {
    assert!(output.contains(expected), "{expected:?} is not in:\n{output}");
}

#[test]
fn after_a_restart_logs_give_each_cause_and_hold_no_secret() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let timed_out = server.cli(&["create", "--name", "brief", "--timeout", "1"]);
    server.expect(201, "POST /secrets", &format!(r#"{{"name": "TOKEN", "value": "{SECRET_VALUE}"}}"#));
    let variable = format!("FROM_CREATE={VARIABLE_VALUE}");
    let killed = server.cli(&["create", "-e", &variable, "--secret", "TOKEN@api.test"]);
    let note = dir.path().join("note");
    fs::write(&note, FILE_CONTENT).unwrap();
    server.cli(&["cp", note.to_str().unwrap(), &format!("{killed}:/tmp/note")]);
    let script = format!("cat /tmp/note; env; getent hosts denied.test; : {SECRET_VALUE} \x1b[2J\u{9b}");
    server.cli(&["exec", &killed, "-e", &variable, "--", "sh", "-c", &script]);
    attempt(&server, &killed, "tail /dev/zero");
    server.cli(&["rm", &killed]);
    let panicked = server.cli(&["create"]);
    attempt(&server, &panicked, "echo c >/proc/sysrq-trigger");
    eventually(|| server.status(&panicked) == "lost" && server.status(&timed_out).is_empty());
    assert_contains(&server.log(), r#""cause":"its timeout passed""#);
    assert!(server.stop(Signal::TERM));

    let server = Server::start(dir.path(), &[]);
    assert_contains(&server.cli(&["logs", "brief"]), "ended, as its timeout passed");
    let logs = server.cli(&["logs", &panicked]);
    assert_contains(&logs, "lost, as its VM ended: the guest's kernel panicked; its last words:\n    ");
    assert_contains(&logs, "Kernel panic - not syncing: sysrq triggered crash");
    let logs = server.cli(&["logs", &killed]);
    for expected in
        ["denied dns denied.test", "exited with 0", ": [secret] \\u{1b}[2J\\u{9b}'", "ran out of memory"]
    {
        assert_contains(&logs, expected);
    }
    assert!(logs.ends_with("ended, as it was killed"), "{logs}");
    let as_json = server.cli(&["logs", "--json", "--kind", "command", &killed]);
    assert!(!format!("{logs}{as_json}").contains(['\x1b', '\u{9b}']));
    let last = json_lines(&as_json).pop().unwrap();
    assert_eq!(last["outcome"], "out_of_memory");
    assert_eq!(last["text"], "sh -c 'tail /dev/zero'");

    let described: Value = serde_json::from_str(&server.cli(&["inspect", &timed_out])).unwrap();
    assert_eq!(described["status"], "ended");
    assert_eq!(described["endCause"], "timeout");
    let refusal = server.expect(404, &format!("GET /sandboxes/{timed_out}"), "");
    assert_contains(&string(&refusal["message"]), "as its timeout passed");
    let audit = server.command(&["audit", &killed]).output().unwrap();
    assert_contains(&text(&audit.stdout), r#""allowed":false,"host":"denied.test""#);
    assert_contains(&text(&audit.stderr), "as it was killed");
    assert_eq!(server.cli(&["ls", "-q"]), panicked);
    assert_eq!(server.cli(&["ls", "--all", "-q"]), format!("{timed_out}\n{killed}\n{panicked}"));

    let stored = stored_history(dir.path());
    assert!(stored.contains("tail /dev/zero"), "the search finds what is stored");
    for value in [SECRET_VALUE, VARIABLE_VALUE, FILE_CONTENT] {
        assert!(!stored.contains(value), "{value}");
    }

    let other_key = server.cli(&["key", "create", "--tenant", "other"]);
    for route in ["history", "logs", "audit"] {
        assert_eq!(server.call_as(&other_key, &format!("GET /sandboxes/{killed}/{route}"), "").status, 404);
    }
    assert!(
        !server
            .call_as(&other_key, &format!("GET /sandboxes/{killed}"), "")
            .body
            .to_string()
            .contains("ended")
    );
    assert_eq!(server.call_as(&other_key, "GET /events", "").body["entries"], Value::Array(Vec::new()));
    assert_eq!(
        server.call_as(&other_key, "GET /v2/sandboxes?state=ended", "").body,
        Value::Array(Vec::new())
    );
}

#[test]
fn an_administrator_sees_and_stops_another_tenants_sandbox_only_when_it_asks_to() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let key = server.cli(&["key", "create", "--tenant", "team"]);
    let id = string(&server.call_as(&key, "POST /sandboxes", r#"{"name": "web"}"#).body["sandboxID"]);

    assert_eq!(server.cli(&["ls", "-q"]), "");
    assert_contains(&server.refusal(&["rm", &id]), "was not found");
    assert_eq!(server.cli(&["ls", "-q", "--tenant", "Team"]), id);
    assert_contains(&server.cli(&["ls", "--all-tenants"]), &format!("{id}  team"));
    assert_contains(&server.cli(&["stats", "--all-tenants", "--json"]), &id);
    server.expect(200, &format!("GET /sandboxes/{id}/tree?tenant=*"), "");
    server.expect(400, "GET /secrets?tenant=*", "");
    server.expect(400, "GET /events?tenant=no/name", "");
    for scope in ["*", "default"] {
        assert_eq!(server.call_as(&key, &format!("GET /events?tenant={scope}"), "").status, 403);
    }
    assert_eq!(server.call_as(&key, "GET /events?tenant=team", "").status, 200);

    server.cli(&["rm", "--all-tenants", "web"]);
    assert_eq!(server.call_as(&key, &format!("GET /sandboxes/{id}"), "").status, 404);
    assert_contains(&server.log(), "an administrator acts for a tenant");
    assert_eq!(server.cli(&["events"]), "");
    assert_contains(
        &server.cli(&["events", "--all-tenants"]),
        &format!("team  {id}  ended, as it was killed"),
    );
    assert_contains(&server.cli(&["logs", "--all-tenants", &id]), "created from base");
    assert_contains(&server.cli(&["inspect", "--tenant", "team", "web"]), r#""endCause": "killed""#);
}

#[test]
#[ignore = "for --full: the short test reads the same history without following it"]
fn logs_and_events_can_be_followed_and_logs_stop_at_the_sandboxs_end() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let id = server.cli(&["create"]);
    let follow = |arguments: &[&str]| {
        let mut child = server.command(arguments).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        (child, lines)
    };
    let (mut logs, mut log_lines) = follow(&["logs", "-f", &id]);
    let (mut events, mut event_lines) = follow(&["events", "-f", "--json", "--kind", "state"]);
    assert_contains(&log_lines.next().unwrap(), "created from base");
    assert_contains(&event_lines.next().unwrap(), r#""cause":"created""#);

    attempt(&server, &id, "exit 3");
    assert_contains(&log_lines.next().unwrap(), "started: sh -c 'exit 3'");
    assert_contains(&log_lines.next().unwrap(), "exited with 3");
    server.refusal(&["exec", &id, "--", "absent"]);
    assert_contains(&log_lines.next().unwrap(), "failed (program not found)");
    let checkpoint = server.cli(&["checkpoint", &id]);
    assert_contains(&log_lines.next().unwrap(), &format!("stored the checkpoint {checkpoint}"));
    let snapshot = server.cli(&["snapshot", &id]);
    assert_contains(&log_lines.next().unwrap(), &format!("stored the snapshot {snapshot}"));
    server.cli(&["rollback", &id, &snapshot]);
    assert_contains(&log_lines.next().unwrap(), &format!("rolled back to {snapshot}"));
    server.cli(&["network", &id, "--allow", "allowed.test"]);
    assert_contains(&log_lines.next().unwrap(), "its network rules changed");
    let fork = server.cli(&["fork", &id]);
    assert_contains(&server.cli(&["logs", &fork]), &format!("created as a fork of {id}"));
    server.cli(&["pause", &id]);
    server.cli(&["rm", &id]);
    assert_eq!(log_lines.count(), 2);
    assert!(logs.wait().unwrap().success());
    assert!(event_lines.any(|line| line.contains(r#""state":"paused""#)));
    assert_contains(&event_lines.next().unwrap(), r#""state":"ended""#);
    events.kill().unwrap();
    events.wait().unwrap();

    assert_contains(&server.cli(&["logs", "-f", "-n", "1", &id]), "it was killed");
    for query in ["after=nonsense", "kinds=nonsense", "limit=-1"] {
        server.expect(400, &format!("GET /events?{query}"), "");
    }
}

#[test]
#[ignore = "for --full: the short test covers the history's default settings"]
fn the_operator_can_leave_out_the_text_of_commands_or_the_whole_history() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &["--history", "off"]);
    let id = server.cli(&["create"]);
    attempt(&server, &id, "getent hosts denied.test");
    assert_contains(&server.refusal(&["logs", &id]), "--history off");
    assert_contains(&server.cli(&["audit", &id]), "denied.test");
    assert_eq!(server.cli(&["ls", "--all", "-q"]), id);
    assert!(server.stop(Signal::TERM));
    assert!(!dir.path().join("data/history.db").exists());

    let server = Server::start(dir.path(), &["--history", "no-text"]);
    attempt(&server, &id, "exit 4 # confidential");
    server.refusal(&["exec", &id, "--", "confidential"]);
    let logs = server.cli(&["logs", &id]);
    assert_contains(&logs, "exited with 4");
    assert_contains(&logs, "program not found");
    assert!(!format!("{logs}{}", stored_history(dir.path())).contains("confidential"));
}
