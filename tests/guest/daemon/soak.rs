//! Random lifecycle steps, each checked against a model. `./dev soak` runs many more.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::server::{Server, word};
use crate::fixtures::*;

const MAX_SANDBOXES: usize = 4;
const MAX_SNAPSHOTS: usize = 3;
const STEPS: [&str; 14] = [
    "create",
    "count",
    "count",
    "pause-in-memory",
    "pause",
    "connect",
    "connect",
    "checkpoint",
    "snapshots",
    "rollback",
    "fork",
    "create from a snapshot",
    "kill",
    "remove a snapshot",
];

/// The count in each one's memory, and each sandbox's status. Both are in the order of their making.
#[derive(Default)]
struct Model {
    sandboxes: Vec<(String, u32, &'static str)>,
    snapshots: Vec<(String, u32)>,
}

impl Model {
    /// Returns whether the step could be taken.
    fn take(&mut self, server: &Server, step: &str, dice: &mut Dice) -> Option<()> {
        let has_room = self.sandboxes.len() < MAX_SANDBOXES;
        let [index, stored] = [self.sandboxes.len(), self.snapshots.len()]
            .map(|count| (dice.any() as usize).checked_rem(count));
        let snapshot = stored.map(|index| self.snapshots[index].clone());
        let call = |line: &str, body, expected| {
            let (status, answer) = server.call(line, &serde_json::Value::to_string(&body));
            assert_eq!(status, expected, "{line}: {answer}");
            answer
        };
        let long = json!({ "timeout": 100_000 });
        match step {
            "create" => self.sandboxes.push((has_room.then(|| server.counting(&[]))?, 1, "running")),
            "create from a snapshot" => {
                let (id, count) = snapshot.filter(|_| has_room)?;
                let made = call("POST /sandboxes", json!({ "templateID": id, "timeout": 100_000 }), 201);
                self.sandboxes.push((word(&made["sandboxID"]), count, "running"));
            }
            "remove a snapshot" => {
                drop(call(&format!("DELETE /templates/{}", self.snapshots.remove(stored?).0), json!({}), 204))
            }
            "kill" => {
                drop(call(&format!("DELETE /sandboxes/{}", self.sandboxes.remove(index?).0), json!({}), 204))
            }
            _ => {
                let (id, count, status) = &mut self.sandboxes[index?];
                let (line, is_running) = (format!("POST /sandboxes/{id}/{step}"), *status == "running");
                match step {
                    "count" => {
                        *count += is_running.then_some(1)?;
                        assert_eq!(server.count(id), *count);
                    }
                    "pause-in-memory" => {
                        call(&line, json!({}), if is_running { 204 } else { 409 });
                        *status = if is_running { "paused" } else { status };
                    }
                    "pause" => drop(call(
                        &line,
                        json!({}),
                        if std::mem::replace(status, "suspended") == "suspended" { 409 } else { 204 },
                    )),
                    "connect" => drop(call(
                        &line,
                        long,
                        if std::mem::replace(status, "running") == "running" { 200 } else { 201 },
                    )),
                    "checkpoint" => drop(call(&line, json!({}), 204)),
                    "snapshots" if self.snapshots.len() < MAX_SNAPSHOTS => {
                        self.snapshots.push((word(&call(&line, json!({}), 201)["snapshotID"]), *count));
                    }
                    "rollback" => {
                        let (snapshot, earlier) = snapshot?;
                        call(&line, json!({ "snapshotID": snapshot }), 204);
                        (*count, *status) = (earlier, "running");
                    }
                    "fork" if has_room => {
                        let child =
                            (word(&call(&line, long, 201)[0]["sandbox"]["sandboxID"]), *count, "running");
                        self.sandboxes.push(child);
                    }
                    _ => return None,
                }
            }
        }
        Some(())
    }

    fn statuses(&self) -> BTreeMap<String, String> {
        self.sandboxes.iter().map(|(id, _, status)| (id.clone(), (*status).into())).collect()
    }
}

fn files_under(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let mut files =
        Vec::from_iter(entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }));
    files.sort();
    files
}

#[test]
fn random_steps_agree_with_a_model_and_leave_nothing_behind() {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (steps, seed) = (setting("SANDBOXD_SOAK_STEPS", 60), setting("SANDBOXD_SOAK_SEED", 1));
    let (dir, mut dice, mut model) = (tempfile::tempdir().unwrap(), Dice::new(seed), Model::default());
    let server = Server::start(dir.path(), &[]);
    let held = || {
        [
            fs::read_dir(server.proc().join("fd")).unwrap().count() as u64,
            server.gauge("Threads"),
            server.workers().len() as u64,
        ]
    };
    let (held_before, memory_before, files_before) =
        (held(), server.gauge("RssAnon"), files_under(dir.path()));

    for number in 0..steps {
        let step = std::iter::repeat_with(|| dice.pick(&STEPS)).take(50).collect::<Vec<_>>();
        let step = step.into_iter().find(|step| model.take(&server, step, &mut dice).is_some()).unwrap();
        assert_eq!(server.statuses(), model.statuses(), "after step {number}, {step}");
    }
    for (id, count, _) in &model.sandboxes {
        server.cli(&["resume", id]);
        assert_eq!(server.count(id), count + 1);
        server.cli(&["rm", id]);
    }
    model.snapshots.iter().for_each(|(id, _)| drop(server.cli(&["rm", id])));

    // Idle threads end after a few seconds.
    eventually(|| held().iter().zip(held_before).all(|(&now, before)| now <= before));
    let (memory, database) =
        (server.gauge("RssAnon"), fs::metadata(dir.path().join("data/sandboxd.db-wal")).unwrap().len());
    println!(
        "descriptors, threads and workers: {held_before:?}, then {:?}; KiB of memory: {memory_before}, then {memory}",
        held()
    );
    assert!(
        memory < memory_before + (16 << 10) && database < 8 << 20,
        "{memory_before} KiB, then {memory}; {database}"
    );
    assert_eq!(files_under(dir.path()), files_before);
}
