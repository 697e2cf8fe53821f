//! Random lifecycle steps, each checked against a model. `./dev soak` runs many more.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::server::{Server, string};
use crate::fixtures::*;

const MAX_SANDBOXES: usize = 4;
const MAX_SNAPSHOTS: usize = 3;
/// In seconds. No sandbox expires during a run.
const LIFETIME: u32 = 100_000;

#[derive(Clone, Copy, Debug)]
enum Step {
    Create,
    CreateFromSnapshot,
    Count,
    PauseInMemory,
    Suspend,
    Resume,
    Checkpoint,
    Snapshot,
    Rollback,
    Fork,
    Kill,
    RemoveSnapshot,
}

/// A step that is listed twice is twice as likely.
const STEPS: [Step; 14] = [
    Step::Create,
    Step::Count,
    Step::Count,
    Step::PauseInMemory,
    Step::Suspend,
    Step::Resume,
    Step::Resume,
    Step::Checkpoint,
    Step::Snapshot,
    Step::Rollback,
    Step::Fork,
    Step::CreateFromSnapshot,
    Step::Kill,
    Step::RemoveSnapshot,
];

struct ModelSandbox {
    id: String,
    /// The number that the counter in its memory has reached.
    count: u32,
    status: &'static str,
}

impl ModelSandbox {
    fn running(id: String, count: u32) -> Self {
        Self { id, count, status: "running" }
    }

    fn post(&self, route: &str) -> String {
        format!("POST /sandboxes/{}/{route}", self.id)
    }
}

struct ModelSnapshot {
    id: String,
    count: u32,
}

/// What the daemon must hold, oldest first.
#[derive(Default)]
struct Model {
    sandboxes: Vec<ModelSandbox>,
    snapshots: Vec<ModelSnapshot>,
}

impl Model {
    /// Takes the step in both the daemon and the model. Returns `None`, with nothing done, if it is not possible.
    fn take(&mut self, server: &Server, step: Step, rng: &mut Rng) -> Option<()> {
        let has_room = self.sandboxes.len() < MAX_SANDBOXES;
        let sandbox_index = rng.index(self.sandboxes.len());
        let snapshot_index = rng.index(self.snapshots.len());
        let lifetime = json!({ "timeout": LIFETIME }).to_string();
        match step {
            Step::Create | Step::CreateFromSnapshot | Step::Fork if !has_room => return None,
            Step::Snapshot if self.snapshots.len() == MAX_SNAPSHOTS => return None,
            Step::Create => self.sandboxes.push(ModelSandbox::running(server.create_counting(&[]), 1)),
            Step::CreateFromSnapshot => {
                let snapshot = &self.snapshots[snapshot_index?];
                let body = json!({ "templateID": snapshot.id, "timeout": LIFETIME });
                let created = server.expect(201, "POST /sandboxes", &body.to_string());
                self.sandboxes.push(ModelSandbox::running(string(&created["sandboxID"]), snapshot.count));
            }
            Step::Count => {
                let sandbox = &mut self.sandboxes[sandbox_index?];
                if sandbox.status != "running" {
                    return None;
                }
                sandbox.count += 1;
                assert_eq!(server.count(&sandbox.id), sandbox.count);
            }
            Step::PauseInMemory => {
                let sandbox = &mut self.sandboxes[sandbox_index?];
                if sandbox.status == "running" {
                    server.expect(204, &sandbox.post("pause-in-memory"), "{}");
                    sandbox.status = "paused";
                } else {
                    server.expect(409, &sandbox.post("pause-in-memory"), "{}");
                }
            }
            Step::Suspend => {
                let sandbox = &mut self.sandboxes[sandbox_index?];
                let status = if sandbox.status == "suspended" { 409 } else { 204 };
                server.expect(status, &sandbox.post("pause"), "{}");
                sandbox.status = "suspended";
            }
            Step::Resume => {
                let sandbox = &mut self.sandboxes[sandbox_index?];
                let status = if sandbox.status == "running" { 200 } else { 201 };
                server.expect(status, &sandbox.post("connect"), &lifetime);
                sandbox.status = "running";
            }
            Step::Checkpoint => {
                server.expect(204, &self.sandboxes[sandbox_index?].post("checkpoint"), "{}");
            }
            Step::Snapshot => {
                let sandbox = &self.sandboxes[sandbox_index?];
                let taken = server.expect(201, &sandbox.post("snapshots"), "{}");
                self.snapshots.push(ModelSnapshot { id: string(&taken["snapshotID"]), count: sandbox.count });
            }
            Step::Rollback => {
                let sandbox = &mut self.sandboxes[sandbox_index?];
                let snapshot = &self.snapshots[snapshot_index?];
                let body = json!({ "snapshotID": snapshot.id });
                server.expect(204, &sandbox.post("rollback"), &body.to_string());
                sandbox.count = snapshot.count;
                sandbox.status = "running";
            }
            Step::Fork => {
                let parent = &self.sandboxes[sandbox_index?];
                let children = server.expect(201, &parent.post("fork"), &lifetime);
                let child = ModelSandbox::running(string(&children[0]["sandbox"]["sandboxID"]), parent.count);
                self.sandboxes.push(child);
            }
            Step::Kill => {
                let sandbox = self.sandboxes.remove(sandbox_index?);
                server.expect(204, &format!("DELETE /sandboxes/{}", sandbox.id), "{}");
            }
            Step::RemoveSnapshot => {
                let snapshot = self.snapshots.remove(snapshot_index?);
                server.expect(204, &format!("DELETE /templates/{}", snapshot.id), "{}");
            }
        }
        Some(())
    }

    fn statuses(&self) -> BTreeMap<String, String> {
        self.sandboxes.iter().map(|sandbox| (sandbox.id.clone(), sandbox.status.into())).collect()
    }
}

/// What a daemon holds, and could leak.
#[derive(Debug)]
struct Resources {
    descriptors: usize,
    threads: u64,
    workers: usize,
    memory_kib: u64,
}

impl Resources {
    fn of(server: &Server) -> Self {
        Self {
            descriptors: fs::read_dir(server.proc().join("fd")).unwrap().count(),
            threads: process_status(&server.proc(), "Threads"),
            workers: server.workers().len(),
            memory_kib: process_status(&server.proc(), "RssAnon"),
        }
    }
}

fn files_under(dir: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for path in paths_in(dir) {
        if path.is_dir() {
            files.extend(files_under(&path));
        } else {
            files.push(path);
        }
    }
    files.sort();
    files
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

#[test]
fn random_steps_agree_with_a_model_and_leave_nothing_behind() {
    let dir = tempfile::tempdir().unwrap();
    let mut rng = Rng::new(setting("SANDBOXD_SOAK_SEED", 1));
    let mut model = Model::default();
    let server = Server::start(dir.path(), &[]);
    let before = Resources::of(&server);
    let files_before = files_under(dir.path());

    for number in 0..setting("SANDBOXD_SOAK_STEPS", scaled(30, 60)) {
        let step = loop {
            let step = rng.pick(&STEPS);
            if model.take(&server, step, &mut rng).is_some() {
                break step;
            }
        };
        assert_eq!(server.statuses(), model.statuses(), "after step {number}, {step:?}");
    }
    for sandbox in &model.sandboxes {
        server.cli(&["resume", &sandbox.id]);
        assert_eq!(server.count(&sandbox.id), sandbox.count + 1);
        server.cli(&["rm", &sandbox.id]);
    }
    for snapshot in &model.snapshots {
        server.cli(&["rm", &snapshot.id]);
    }

    println!("before: {before:?}; straight after: {:?}", Resources::of(&server));
    // Idle threads end after a few seconds.
    eventually(|| {
        let now = Resources::of(&server);
        now.descriptors <= before.descriptors
            && now.threads <= before.threads
            && now.workers <= before.workers
    });
    let after = Resources::of(&server);
    println!("at rest: {after:?}");
    assert!(after.memory_kib < before.memory_kib + (16 << 10));
    let journal_bytes = fs::metadata(dir.path().join("data/sandboxd.db-wal")).unwrap().len();
    assert!(journal_bytes < 8 << 20, "{journal_bytes}");
    assert_eq!(files_under(dir.path()), files_before);
}
