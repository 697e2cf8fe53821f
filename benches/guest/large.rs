//! An agent's sandbox: 2 GiB, of which it holds 768 MiB, and with 1 MiB of new data before each operation.

use std::time::{Duration, Instant};

use benchmarks::{Suite, milliseconds, print_span, quantile};
use guest_kernel::Command;
use serde_json::{Value, json};

use crate::crowd::free_mib;
use crate::daemon::{Client, Daemon, parse, path_of};
use crate::inputs::Inputs;

pub const MEMORY_MIB: u32 = 2048;
pub const FILL: &str = "yes | head -c 768M >/dev/shm/held";
pub const CHANGE: &str = "head -c 1M /dev/urandom >>/dev/shm/new";
/// As much new data, with which the guest holds no more than before.
const REWRITE: &str = "head -c 1M /dev/urandom >/dev/shm/new";
pub const RUNS: usize = 7;
const CHECKPOINTS: usize = 200;
/// How long the kernel gets to free what has ended.
pub const SETTLE: Duration = Duration::from_secs(3);

struct Large {
    client: Client,
    sandbox: Value,
    /// The script that runs before each operation.
    change: &'static str,
    _daemon: Daemon,
}

impl Large {
    fn start() -> Self {
        let daemon = Daemon::start();
        let mut client = daemon.client();
        let body = json!({ "templateID": "base", "timeout": 1_000_000, "memoryMB": MEMORY_MIB });
        let sandbox = parse(&client.call("POST /v2/sandboxes", "", &body.to_string()));
        client.run_script(&sandbox, FILL);
        Self { client, sandbox, change: CHANGE, _daemon: daemon }
    }

    /// Makes the change, and then times `operation`.
    fn time<T>(&mut self, span: &str, operation: impl FnOnce(&mut Self) -> T) -> (f64, T) {
        self.client.run_script(&self.sandbox, self.change);
        let start = Instant::now();
        let outcome = operation(self);
        let end = Instant::now();
        print_span(span, start, end);
        (milliseconds(end - start), outcome)
    }

    fn post(&mut self, action: &str, body: &str) -> String {
        self.client.call(&format!("POST {}/{action}", path_of(&self.sandbox)), "", body)
    }

    fn read_all(&mut self) {
        self.client.run_script(&self.sandbox, "cat /dev/shm/held >/dev/null");
    }

    fn snapshot(&mut self) -> Value {
        parse(&self.post("snapshots", ""))
    }

    /// Returns the child, once it has run a command.
    fn fork(&mut self) -> Value {
        let child = parse(&self.post("fork", r#"{"timeout": 1000000}"#))[0]["sandbox"].take();
        self.client.run_true(&child);
        child
    }

    fn roll_back(&mut self, snapshot: &Value) {
        self.post("rollback", &json!({ "snapshotID": snapshot["snapshotID"] }).to_string());
        self.client.run_true(&self.sandbox);
    }

    /// The times of two forks, and the MiB of the host's memory that they take together.
    fn fork_twice(&mut self) -> ([f64; 2], f64) {
        std::thread::sleep(SETTLE);
        let before = free_mib();
        let forks = [(); 2].map(|()| self.time("fork", Self::fork));
        std::thread::sleep(SETTLE);
        let taken = before - free_mib();
        for (_, child) in &forks {
            self.client.kill(child);
        }
        (forks.map(|(time, _)| time), taken)
    }
}

/// A wait for storage makes the counted clock leap, and so the least time is reported beside the median.
pub fn report_times(suite: &Suite, name: &str, times: &[f64]) {
    suite.report(name, quantile(times, 0.5), "ms");
    suite.report(&format!("{name}_least"), quantile(times, 0.0), "ms");
}

fn measure_never_saved(suite: &Suite) {
    let mut large = Large::start();
    suite.report("large_unsaved_read_before_fork", large.time("read", Large::read_all).0, "ms");
    let ([first, second], taken) = large.fork_twice();
    suite.report("large_unsaved_first_fork", first, "ms");
    suite.report("large_unsaved_second_fork", second, "ms");
    suite.report("large_unsaved_fork_memory", taken, "MiB");
    // The parent faults on each page that it now shares.
    suite.report("large_unsaved_read_after_fork", large.time("read", Large::read_all).0, "ms");
}

fn measure_saved(suite: &Suite) {
    let mut large = Large::start();
    suite.report("large_saved_first_snapshot", large.time("snapshot", Large::snapshot).0, "ms");
    report_times(
        suite,
        "large_saved_snapshot",
        &[(); RUNS].map(|()| large.time("snapshot", Large::snapshot).0),
    );

    let mut fork_times = Vec::new();
    let mut fork_memory = Vec::new();
    for _ in 0..=RUNS / 2 {
        large.snapshot();
        let (times, taken) = large.fork_twice();
        fork_times.extend(times);
        fork_memory.push(taken);
    }
    // At its first fork, the parent gives up its own pages for the snapshot's.
    suite.report("large_saved_first_fork", fork_times[0], "ms");
    suite.report("large_saved_first_fork_memory", fork_memory[0], "MiB");
    report_times(suite, "large_saved_fork", &fork_times[1..]);
    suite.report("large_saved_fork_memory", quantile(&fork_memory[1..], 0.5), "MiB");
}

fn measure_rollbacks(suite: &Suite) {
    let mut large = Large::start();
    let snapshot = large.snapshot();
    let rollbacks = [(); RUNS].map(|()| large.time("rollback", |large| large.roll_back(&snapshot)).0);
    // Only the first ends a VM that has memory of its own to give back.
    suite.report("large_first_rollback", rollbacks[0], "ms");
    report_times(suite, "large_rollback", &rollbacks[1..]);
}

/// The API does not tell how long a guest stood still, and so this one uses the library.
fn measure_standstill(suite: &Suite, inputs: &Inputs) {
    let sandbox = inputs.sandbox(MEMORY_MIB);
    let run =
        |script| assert!(sandbox.output(Command::new("sh").args(["-ec", script])).unwrap().status.success());
    let dir = tempfile::tempdir().unwrap();
    run(FILL);
    sandbox.snapshot(dir.path().join("first")).unwrap();
    let mut times = Vec::new();
    for number in 0..RUNS {
        run(CHANGE);
        sandbox.snapshot(dir.path().join(number.to_string())).unwrap();
        times.push(milliseconds(sandbox.last_standstill()));
    }
    report_times(suite, "large_standstill", &times);
}

fn measure_checkpoints(suite: &Suite, prefix: &str, change: &'static str) {
    let mut large = Large { change, ..Large::start() };
    let first = large.snapshot();
    let times = [(); CHECKPOINTS].map(|()| large.time("checkpoint", |large| large.post("checkpoint", "")).0);
    report_times(suite, &format!("{prefix}_first_20"), &times[..20]);
    report_times(suite, &format!("{prefix}_last_20"), &times[CHECKPOINTS - 20..]);
    // Unlike the medians, the means include the checkpoints that merge layers.
    for (half, times) in ["first", "last"].into_iter().zip(times.chunks(CHECKPOINTS / 2)) {
        let mean = times.iter().sum::<f64>() / times.len() as f64;
        suite.report(&format!("{prefix}_{half}_half_mean"), mean, "ms");
    }
    suite.report(&format!("{prefix}_slowest"), quantile(&times, 1.0), "ms");
    let last = large.snapshot();
    for (name, snapshot) in [("first", first), ("last", last)] {
        report_times(
            suite,
            &format!("{prefix}_restore_{name}"),
            &[(); RUNS].map(|()| large.time("rollback", |large| large.roll_back(&snapshot)).0),
        );
    }
}

pub fn measure(suite: &Suite, inputs: &Inputs) {
    if suite.wants("large_saved") {
        measure_saved(suite);
    }
    if suite.wants("large_rollback") {
        measure_rollbacks(suite);
    }
    if suite.wants("large_standstill") {
        measure_standstill(suite, inputs);
    }
    if suite.wants("large_unsaved") {
        measure_never_saved(suite);
    }
    for (name, change) in [("large_checkpoints", CHANGE), ("large_rewrites", REWRITE)] {
        if suite.wants(name) {
            measure_checkpoints(suite, name, change);
        }
    }
}
