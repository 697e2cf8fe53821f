//! Many sandboxes at once, each of 512 MiB and having run a command.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use benchmarks::{Suite, milliseconds, quantile};
use guest_kernel::Command;

use crate::daemon::{Client, Daemon};
use crate::inputs::Inputs;

const IDLE: u32 = 100;
const BURST: u32 = 50;
const CROWD: u32 = 500;
/// Long enough for the daemon's spare threads to end, and for new guests to fall idle.
const SETTLE: Duration = Duration::from_secs(12);
const WATCH: Duration = Duration::from_secs(10);

type ByName = fn(&str) -> bool;
/// Only the guest wakes the last two kinds. KVM's own task is the host kernel's.
const THREADS: [(&str, ByName); 3] = [
    ("idle_wakeups", |name| !name.starts_with("vmm-") && !name.starts_with("kvm")),
    ("idle_wakeups_devices", |name| name.starts_with("vmm-devices")),
    ("idle_wakeups_vcpu", |name| name.starts_with("vmm-vcpu")),
];

fn number(file: impl AsRef<Path>, label: &str) -> f64 {
    let text = fs::read_to_string(file).unwrap_or_default();
    text.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok()).unwrap_or(0.0)
}

/// Whatever is not free counts: the page cache and the kernel's own memory too.
fn free_mib() -> f64 {
    number("/proc/meminfo", "MemFree:") / 1024.0
}

/// How often the threads of a process and its descendants whose names are `wanted` have gone to sleep.
fn sleeps(pid: &str, wanted: ByName) -> f64 {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap().map(|task| task.unwrap().path());
    let count = |task: std::path::PathBuf| {
        let read = |name| fs::read_to_string(task.join(name)).unwrap_or_default();
        let own = if wanted(&read("comm")) {
            number(task.join("status"), "\nvoluntary_ctxt_switches:")
        } else {
            0.0
        };
        own + read("children").split_whitespace().map(|child| sleeps(child, wanted)).sum::<f64>()
    };
    tasks.map(count).sum()
}

/// The time until each has run its command.
fn add(client: &mut Client, count: u32) -> Vec<f64> {
    let timed = |_| {
        let (start, sandbox) = (Instant::now(), client.create("base"));
        client.run_true(&sandbox);
        milliseconds(start.elapsed())
    };
    (0..count).map(timed).collect()
}

fn measure_idle(suite: &Suite, daemon: &Daemon, client: &mut Client) {
    let before = free_mib();
    let times = add(client, IDLE);
    suite.report("crowd_first", quantile(&times[..10], 0.5), "ms");
    suite.report("crowd_median", quantile(&times, 0.5), "ms");
    suite.report("crowd_p99", quantile(&times, 0.99), "ms");
    std::thread::sleep(SETTLE);
    suite.report("idle_memory", (before - free_mib()) / f64::from(IDLE), "MiB");
    let (pid, each) = (daemon.process.id().to_string(), f64::from(IDLE) * WATCH.as_secs_f64());
    let count = || THREADS.map(|(_, wanted)| sleeps(&pid, wanted));
    let before = count();
    std::thread::sleep(WATCH);
    for (((name, _), before), after) in THREADS.into_iter().zip(before).zip(count()) {
        suite.report(name, (after - before) / each, "per sandbox and second");
    }
}

pub fn measure(suite: &Suite, inputs: &Inputs) {
    if suite.wants("idle_memory") || suite.wants("crowd") {
        let daemon = Daemon::start();
        let mut client = daemon.client();
        measure_idle(suite, &daemon, &mut client);
        if suite.wants("crowd") {
            let (clients, start) = (Vec::from_iter((0..BURST).map(|_| daemon.client())), Instant::now());
            std::thread::scope(|scope| {
                clients.into_iter().for_each(|mut it| drop(scope.spawn(move || add(&mut it, 1))))
            });
            suite.report("crowd_burst_each", milliseconds(start.elapsed()) / f64::from(BURST), "ms");
            add(&mut client, CROWD - IDLE - BURST);
            std::thread::sleep(SETTLE);
            suite.report("crowd_at_500", quantile(&add(&mut client, 10), 0.5), "ms");
        }
    }
    if suite.wants("memory_return") {
        let (sandbox, resident) = (inputs.sandbox(512), || number("/proc/self/status", "RssAnon:") / 1024.0);
        let run = |script| {
            assert!(sandbox.output(Command::new("sh").args(["-c", script])).unwrap().status.success())
        };
        run("head -c 200M /dev/zero >/dev/shm/data");
        let (full, start) = (resident(), Instant::now());
        run("rm /dev/shm/data");
        while resident() > full - 180.0 {
            std::thread::sleep(Duration::from_millis(50));
        }
        suite.report("memory_return", milliseconds(start.elapsed()), "ms");
    }
}
