//! Kills, a full disk and a lack of descriptors, in the midst of each change of state.

use std::fs;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use serde_json::{Value, json};

use super::server::{Server, string};
use crate::fixtures::*;
use crate::workers::pid_of;

const CHANGES: [&str; 7] = ["pause", "checkpoint", "snapshots", "connect", "fork", "rollback", "create"];

/// A connection that the daemon has accepted, and a request that is not sent yet.
pub struct PendingChange {
    stream: TcpStream,
    request: String,
}

impl PendingChange {
    /// For a `connect`, this first suspends the sandbox.
    pub fn new(server: &Server, change: &str, id: &str, snapshot: &str) -> Self {
        if change == "connect" {
            server.cli(&["suspend", id]);
        }
        let path = if change == "create" { "/sandboxes".into() } else { format!("/sandboxes/{id}/{change}") };
        let body = match change {
            "create" => json!({ "templateID": snapshot }),
            "rollback" => json!({ "snapshotID": snapshot }),
            _ => json!({}),
        };
        let body = body.to_string();
        let headers = format!("X-API-Key: {}\r\nContent-Length: {}\r\n", server.key, body.len());

        let mut stream = TcpStream::connect(&server.address).unwrap();
        // The answer to this request shows that the connection has been accepted.
        stream.write_all(b"HEAD /health HTTP/1.1\r\n\r\n").unwrap();
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            let mut byte = [0];
            stream.read_exact(&mut byte).unwrap();
            head.extend(byte);
        }
        Self { stream, request: format!("POST {path} HTTP/1.0\r\n{headers}\r\n{body}") }
    }

    /// Returns the answer's body if the change succeeded, and otherwise all that arrived of the answer.
    pub fn send(mut self, meanwhile: impl FnOnce()) -> Result<Value, String> {
        self.stream.write_all(self.request.as_bytes()).unwrap();
        meanwhile();
        let answer = io::read_to_string(self.stream).unwrap_or_default();
        let Some((head, body)) = answer.split_once("\r\n\r\n") else { return Err(answer) };
        let status = head.split(' ').nth(1).unwrap();
        // A fork reports each child's failure in the body.
        if !status.starts_with('2') || body.contains(r#"{"error""#) {
            return Err(answer);
        }
        Ok(serde_json::from_str(body).unwrap_or_default())
    }
}

/// Removes every other sandbox and snapshot.
fn keep_only(server: &Server, sandbox: &str, snapshot: &str) {
    for other in server.statuses().into_keys().filter(|id| id != sandbox) {
        server.expect(204, &format!("DELETE /sandboxes/{other}"), "");
    }
    for listed in server.expect(200, "GET /snapshots", "").as_array().unwrap() {
        let other = string(&listed["snapshotID"]);
        if other != snapshot {
            server.expect(204, &format!("DELETE /templates/{other}"), "");
        }
    }
}

/// The number that the counter had reached when the snapshot was taken.
fn count_of_snapshot(server: &Server, snapshot: &str) -> u32 {
    server.count(&server.cli(&["create", "--template", snapshot])) - 1
}

/// Whether the sandbox runs a command, after a resume if it needs one.
fn runs_a_command(server: &Server, id: &str) -> bool {
    // This fails while the daemon has not noticed a worker's death, and the caller then tries again.
    server.command(&["resume", id]).output().unwrap();
    server.command(&["exec", id, "true"]).output().unwrap().status.success()
}

#[test]
fn kill_9_of_the_workers_with_or_without_the_daemon_at_any_point_loses_nothing_that_was_stored() {
    let dir = tempfile::tempdir().unwrap();
    let mut rng = Rng::new(9);
    let mut server = Server::start(dir.path(), &[]);
    let id = server.create_counting(&[]);
    let first_snapshot = server.cli(&["snapshot", &id]);
    // How long each change takes on this host, so that the kills fall within it and just after.
    let durations = CHANGES.map(|change| {
        server.cli(&["resume", &id]);
        let pending = PendingChange::new(&server, change, &id, &first_snapshot);
        let start = Instant::now();
        pending.send(|| ()).unwrap();
        start.elapsed()
    });
    // The count in the sandbox's checkpoint; `None` if that is not known.
    let mut checkpoint = None;
    let mut interrupted = 0;
    for round in 0..scaled(7, 100) {
        keep_only(&server, &id, &first_snapshot);
        let stored = checkpoint.unwrap_or_else(|| {
            let count = server.count(&id);
            server.expect(204, &format!("POST /sandboxes/{id}/checkpoint"), "");
            count
        });
        let now = server.count(&id);
        let kills_daemon = round % 2 == 0;
        let change = CHANGES[round % CHANGES.len()];
        let delay = durations[round % CHANGES.len()] * (rng.any() % 130) / 100;
        let answer = PendingChange::new(&server, change, &id, &first_snapshot).send(|| {
            std::thread::sleep(delay);
            let mut victims = server.workers();
            if kills_daemon {
                victims.insert(0, server.proc());
            }
            for victim in victims {
                // A worker may have ended as part of the change.
                let _ = kill_process(pid_of(&victim), Signal::KILL);
            }
        });
        let context = format!("round {round}, {change}: {answer:?}");
        if kills_daemon {
            assert!(!server.stop(Signal::KILL));
            server = Server::start(dir.path(), &[]);
        }
        eventually(|| server.status(&id) == "lost" || runs_a_command(&server, &id));

        let is_stored = change == "connect" || answer.is_ok() && ["pause", "checkpoint"].contains(&change);
        assert_ne!(server.status(&id), "lost", "{context}");
        let found = server.count(&id) - 1;
        let allowed = match change {
            "rollback" if answer.is_ok() => vec![1],
            "rollback" => vec![1, now, stored],
            _ if is_stored => vec![now],
            _ => vec![now, stored],
        };
        assert!(allowed.contains(&found), "{context}: {found} is none of {allowed:?}");
        let is_in_checkpoint = is_stored || change != "rollback" && found == stored;
        checkpoint = is_in_checkpoint.then_some(found);
        match &answer {
            Ok(body) => {
                if let Some(snapshot) = body["snapshotID"].as_str() {
                    assert_eq!(count_of_snapshot(&server, snapshot), now, "{context}");
                }
            }
            Err(_) => interrupted += 1,
        }
    }
    assert_eq!(count_of_snapshot(&server, &first_snapshot), 1);
    assert!(interrupted > 0, "no kill fell within a change");
}

/// Tries each change under each limit. It must succeed, or be refused with one of `causes` and leave the sandbox
/// as it was. `set_limit(None)` lifts the limit.
fn check_changes_under_limits(
    server: &Server,
    limits: &[u64],
    causes: &[&str],
    set_limit: impl Fn(Option<u64>),
) {
    let id = server.create_counting(&[]);
    let first_snapshot = server.cli(&["snapshot", &id]);
    let mut count = 1;
    let mut refusals = 0;
    for &limit in limits {
        for change in CHANGES {
            let pending = PendingChange::new(server, change, &id, &first_snapshot);
            set_limit(Some(limit));
            let answer = pending.send(|| ());
            set_limit(None);
            let context = format!("{change} at {limit}: {answer:?}");
            if let Err(refusal) = &answer {
                assert!(causes.iter().any(|cause| refusal.contains(cause)), "{context}");
                assert!(refusal.contains("503"), "{context}");
                refusals += 1;
            }
            server.cli(&["resume", &id]);
            count = if change == "rollback" && answer.is_ok() { 2 } else { count + 1 };
            assert_eq!(server.count(&id), count, "{context}");
            keep_only(server, &id, &first_snapshot);
        }
    }
    assert!(refusals >= 4, "{refusals} of {} were refused", limits.len() * CHANGES.len());
    assert_eq!(count_of_snapshot(server, &first_snapshot), 1);
}

#[test]
fn a_daemon_that_runs_out_of_descriptors_refuses_and_loses_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let leave_spare_descriptors = |spare: Option<u64>| {
        // The connections of earlier calls may still be closing.
        std::thread::sleep(Duration::from_millis(50));
        let is_free = |number: &u64| server.proc().join(format!("fd/{number}")).symlink_metadata().is_err();
        let current = match spare {
            Some(spare) => (0..).filter(is_free).nth(spare.try_into().unwrap()),
            None => maximum,
        };
        let daemon = Pid::from_child(&server.process);
        prlimit(Some(daemon), Resource::Nofile, Rlimit { current, maximum }).unwrap();
    };
    let spare = scaled(&[0][..], &[0, 1, 2, 3, 4, 6, 8, 10, 12, 14, 17, 20]);
    check_changes_under_limits(&server, spare, &["open files", "descriptors"], leave_spare_descriptors);
}

#[test]
fn a_stop_stores_every_sandbox_though_idle_connections_hold_all_descriptors() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let ids = [server.create_counting(&[]), server.create_counting(&[])];
    // The limits that the daemon sets for itself under a hard limit of 256, if it keeps a reserve.
    let daemon = Some(Pid::from_child(&server.process));
    let hard_limit = Rlimit { current: Some(256), maximum: Some(256) };
    let own = prlimit(daemon, Resource::Nofile, hard_limit).unwrap();
    let usable = if own.current < own.maximum { 224 } else { 256 };
    prlimit(daemon, Resource::Nofile, Rlimit { current: Some(usable), ..hard_limit }).unwrap();

    let _idle = Vec::from_iter((0..256).map(|_| TcpStream::connect(&server.address).unwrap()));
    eventually(|| fs::read_to_string(dir.path().join("log")).unwrap().contains("cannot accept"));
    assert!(server.stop(Signal::TERM));
    let server = Server::start(dir.path(), &[]);
    assert_eq!(ids.map(|id| server.count(&id)), [2, 2]);
}

#[test]
fn a_daemon_whose_disk_is_full_refuses_and_loses_nothing() {
    on_small_disk(256, |dir| {
        let server = Server::start_unprepared(dir, &["--reserve-disk", "0"]);
        let filler = dir.join("filler");
        let leave_free_kib = |free_kib: Option<u64>| match free_kib {
            Some(free_kib) => fill_disk(&filler, free_kib << 10),
            None => fs::write(&filler, "").unwrap(),
        };
        let free_kib = scaled(&[0][..], &[0, 16, 256, 2048]);
        check_changes_under_limits(&server, free_kib, &["No space", "disk is full"], leave_free_kib);
    });
}
