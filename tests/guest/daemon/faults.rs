//! Kills, a full disk and a lack of descriptors, in the midst of each change of state.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use serde_json::{Value, json};

use super::server::{Server, word};
use crate::fixtures::*;

const CHANGES: [&str; 7] = ["pause", "checkpoint", "snapshots", "connect", "fork", "rollback", "create"];

/// A request that the daemon has accepted, and whose body it waits for.
struct Change(TcpStream, String);

impl Change {
    /// A `connect` finds the sandbox suspended.
    fn begin(server: &Server, change: &str, id: &str, snapshot: &str) -> Self {
        if change == "connect" {
            server.cli(&["suspend", id]);
        }
        let (line, body) = match change {
            "create" => ("POST /sandboxes".into(), json!({ "templateID": snapshot })),
            "rollback" => (format!("POST /sandboxes/{id}/rollback"), json!({ "snapshotID": snapshot })),
            _ => (format!("POST /sandboxes/{id}/{change}"), json!({})),
        };
        let mut stream = TcpStream::connect(&server.address).unwrap();
        // The answer to the first shows that the connection has been accepted.
        stream.write_all(b"HEAD /health HTTP/1.1\r\n\r\n").unwrap();
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.push(0);
            stream.read_exact(head.last_chunk_mut::<1>().unwrap()).unwrap();
        }
        let (key, body) = (&server.key, body.to_string());
        Self(
            stream,
            format!("{line} HTTP/1.0\r\nX-API-Key: {key}\r\nContent-Length: {}\r\n\r\n{body}", body.len()),
        )
    }

    /// Returns the answer of one that succeeded, and otherwise what there is of it.
    fn finish(mut self, meanwhile: impl FnOnce()) -> Result<Value, String> {
        self.0.write_all(self.1.as_bytes()).unwrap();
        meanwhile();
        let answer = io::read_to_string(self.0).unwrap_or_default();
        let body = answer
            .split_once("\r\n\r\n")
            .filter(|(_, body)| answer[9..].starts_with('2') && !body.contains(r#"{"error""#));
        body.map(|(_, body)| serde_json::from_str(body).unwrap_or_default()).ok_or(answer)
    }
}

/// Removes every other sandbox, and every snapshot but this one.
fn keep_only(server: &Server, kept: [&str; 2]) {
    let snapshots = server.call("GET /snapshots", "").1;
    let snapshots = snapshots.as_array().unwrap().iter().map(|it| ("templates", word(&it["snapshotID"])));
    for (kind, id) in server.statuses().into_keys().map(|id| ("sandboxes", id)).chain(snapshots) {
        assert!(kept.contains(&&*id) || server.call(&format!("DELETE /{kind}/{id}"), "").0 == 204);
    }
}

fn count_of_snapshot(server: &Server, snapshot: &str) -> u32 {
    server.count(&server.cli(&["create", "--template", snapshot])) - 1
}

#[test]
fn kill_9_of_the_daemon_or_a_worker_at_any_point_loses_nothing_that_was_stored() {
    let (dir, mut dice) = (tempfile::tempdir().unwrap(), Dice::new(9));
    let mut server = Server::start(dir.path(), &[]);
    let mut id = server.counting(&[]);
    let first = server.cli(&["snapshot", &id]);
    // How long each takes on this host, so that the kills fall within it and just after.
    let times = CHANGES.map(|change| {
        server.cli(&["resume", &id]);
        let (change, start) = (Change::begin(&server, change, &id, &first), Instant::now());
        change.finish(|| ()).map(|_| start.elapsed()).unwrap()
    });
    let (mut stored, mut outcomes) = (None, BTreeSet::new());
    for round in 0..scaled(7, 100) {
        keep_only(&server, [&id, &first]);
        if stored.is_none() {
            stored = Some(server.count(&id));
            assert_eq!(server.call(&format!("POST /sandboxes/{id}/checkpoint"), "").0, 204);
        }
        let (now, kills_daemon, change) = (server.count(&id), round % 2 == 0, CHANGES[round % CHANGES.len()]);
        let delay = times[round % CHANGES.len()] * (dice.any() % 130) / 100;
        let answer = Change::begin(&server, change, &id, &first).finish(|| {
            std::thread::sleep(delay);
            let pids = if kills_daemon { vec![server.proc()] } else { server.workers() };
            let pids =
                pids.iter().filter_map(|path| Pid::from_raw(path.file_name()?.to_str()?.parse().ok()?));
            pids.for_each(|pid| _ = kill_process(pid, Signal::KILL));
        });
        let context = format!("round {round}, {change}: {answer:?}");
        if kills_daemon {
            assert!(!server.stop(Signal::KILL));
            server = Server::start(dir.path(), &[]);
        }
        // The daemon may not have noticed a worker's death yet.
        let answers = || {
            server.command(&["resume", &id]).output().is_ok()
                && server.command(&["exec", &id, "true"]).output().unwrap().status.success()
        };
        eventually(|| server.status(&id) == "lost" || answers());

        let is_stored = change == "connect" || answer.is_ok() && ["pause", "checkpoint"].contains(&change);
        if server.status(&id) == "lost" {
            // A rollback gives up the checkpoint, and the snapshot is what remains.
            assert_eq!(change, "rollback", "{context}");
            (id, stored) = (server.cli(&["create", "--template", &first]), None);
        } else {
            let found = server.count(&id) - 1;
            let allowed = match change {
                "rollback" if answer.is_ok() => vec![1],
                "rollback" => vec![1, now, stored.unwrap()],
                _ if is_stored => vec![now],
                _ => vec![now, stored.unwrap()],
            };
            assert!(allowed.contains(&found), "{context}: {found} is none of {allowed:?}");
            stored = Some(found).filter(|_| change != "rollback" && Some(found) == stored || is_stored);
        }
        if let Some(snapshot) = answer.as_ref().ok().and_then(|answer| answer["snapshotID"].as_str()) {
            assert_eq!(count_of_snapshot(&server, snapshot), now, "{context}");
        }
        outcomes.insert((change, kills_daemon, answer.is_ok()));
    }
    assert_eq!(count_of_snapshot(&server, &first), 1);
    assert!(outcomes.iter().any(|(.., succeeded)| !succeeded), "no kill fell within a change");
    println!("{} kinds of outcome", outcomes.len());
}

/// Each change either succeeds, or is refused by name and leaves the sandbox as it was.
fn endures(server: &Server, levels: &[u64], cause: &[&str], hardship: impl Fn(Option<u64>)) {
    let id = server.counting(&[]);
    let (first, mut count, mut refusals) = (server.cli(&["snapshot", &id]), 1, 0);
    for (&level, change) in levels.iter().flat_map(|level| CHANGES.map(|change| (level, change))) {
        let begun = Change::begin(server, change, &id, &first);
        hardship(Some(level));
        let answer = begun.finish(|| ());
        hardship(None);
        let context = format!("{change} at {level}: {answer:?}");
        if let Err(refusal) = &answer {
            assert!(
                cause.iter().any(|cause| refusal.contains(cause)) && refusal.contains("503"),
                "{context}"
            );
            refusals += 1;
        }
        server.cli(&["resume", &id]);
        count = if change == "rollback" && answer.is_ok() { 2 } else { count + 1 };
        assert_eq!(server.count(&id), count, "{context}");
        keep_only(server, [&id, &first]);
    }
    assert!(refusals >= 4 && count_of_snapshot(server, &first) == 1, "{refusals}");
    println!("{refusals} of {} were refused", levels.len() * CHANGES.len());
}

#[test]
fn a_daemon_that_runs_out_of_descriptors_refuses_and_loses_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    endures(
        &server,
        scaled(&[0, 3][..], &[0, 1, 2, 3, 4, 6, 8, 10, 12, 14, 17, 20]),
        &["open files", "descriptors"],
        |spare| {
            // The connections of earlier calls may still be closing.
            std::thread::sleep(Duration::from_millis(50));
            let mut free =
                (0..).filter(|number| server.proc().join(format!("fd/{number}")).symlink_metadata().is_err());
            let current = spare.map_or(most, |spare| free.nth(spare.try_into().unwrap()));
            prlimit(
                Some(Pid::from_child(&server.process)),
                Resource::Nofile,
                Rlimit { current, maximum: most },
            )
            .unwrap();
        },
    );
}

#[test]
fn a_daemon_whose_disk_is_full_refuses_and_loses_nothing() {
    on_small_disk(256, |dir| {
        let (server, filler) = (Server::start(dir, &["--reserve-disk", "0"]), dir.join("filler"));
        endures(&server, scaled(&[0][..], &[0, 16, 256, 2048]), &["No space", "disk is full"], |free_kib| {
            match free_kib {
                Some(free_kib) => fill_disk(&filler, free_kib << 10),
                None => fs::write(&filler, "").unwrap(),
            }
        });
    });
}
