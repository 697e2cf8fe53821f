//! Many sandboxes at once, each of 512 MiB and having run a command.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use benchmarks::{Suite, milliseconds, quantile};
use guest_kernel::Command;

use crate::daemon::{Client, Daemon};
use crate::firecracker::Firecracker;
use crate::inputs::Inputs;

/// Created one after another, and then watched while idle.
const IDLE: u32 = 100;
/// Then asked for all at once.
const BURST: u32 = 50;
/// The total, once the rest have been created.
const CROWD: u32 = 500;
/// Long enough for the daemon's spare threads to end, and for new guests to fall idle.
const SETTLE: Duration = Duration::from_secs(12);
const WATCH: Duration = Duration::from_secs(10);

/// Threads whose wake-ups are counted together.
struct ThreadGroup {
    figure: &'static str,
    has_name: fn(&str) -> bool,
}

/// Only the guest wakes the last two groups. KVM's own task belongs to the host kernel, and is left out.
const THREAD_GROUPS: [ThreadGroup; 3] = [
    ThreadGroup {
        figure: "idle_wakeups",
        has_name: |name| !name.starts_with("vmm-") && !name.starts_with("kvm"),
    },
    ThreadGroup { figure: "idle_wakeups_devices", has_name: |name| name.starts_with("vmm-devices") },
    ThreadGroup { figure: "idle_wakeups_vcpu", has_name: |name| name.starts_with("vmm-vcpu") },
];

/// The number after `label` in a file of /proc, or 0 if its thread has ended.
fn number(file: impl AsRef<Path>, label: &str) -> f64 {
    let text = fs::read_to_string(file).unwrap_or_default();
    let Some((_, rest)) = text.split_once(label) else { return 0.0 };
    rest.split_whitespace().next().unwrap_or_default().parse().unwrap_or(0.0)
}

/// Whatever is not free counts: the page cache and the kernel's own memory too.
pub fn free_mib() -> f64 {
    // `MemFree` leaves out the free pages that each CPU keeps at hand, which can be hundreds of MiB.
    let zones = fs::read_to_string("/proc/zoneinfo").unwrap();
    let counts = zones.lines().filter_map(|line| line.trim().strip_prefix("count:"));
    let pages_at_hand: f64 = counts.map(|count| count.trim().parse::<f64>().unwrap()).sum();
    number("/proc/meminfo", "MemFree:") / 1024.0 + pages_at_hand / 256.0
}

fn resident_mib() -> f64 {
    number("/proc/self/status", "RssAnon:") / 1024.0
}

/// How often the group's threads, in a process and its descendants, have gone to sleep.
fn sleeps(pid: &str, group: &ThreadGroup) -> f64 {
    let mut total = 0.0;
    for task in fs::read_dir(format!("/proc/{pid}/task")).unwrap() {
        let task = task.unwrap().path();
        let read = |name| fs::read_to_string(task.join(name)).unwrap_or_default();
        if (group.has_name)(&read("comm")) {
            total += number(task.join("status"), "\nvoluntary_ctxt_switches:");
        }
        for child in read("children").split_whitespace() {
            total += sleeps(child, group);
        }
    }
    total
}

/// Creates sandboxes one after another, and returns the milliseconds until each has run its command.
fn add(client: &mut Client, count: u32) -> Vec<f64> {
    let mut times = Vec::new();
    for _ in 0..count {
        let start = Instant::now();
        let sandbox = client.create("base");
        client.run_true(&sandbox);
        times.push(milliseconds(start.elapsed()));
    }
    times
}

fn measure_idle(suite: &Suite, daemon: &Daemon, client: &mut Client) {
    let before = free_mib();
    let times = add(client, IDLE);
    suite.report("crowd_first", quantile(&times[..10], 0.5), "ms");
    suite.report("crowd_median", quantile(&times, 0.5), "ms");
    suite.report("crowd_p99", quantile(&times, 0.99), "ms");
    std::thread::sleep(SETTLE);
    suite.report("idle_memory", (before - free_mib()) / f64::from(IDLE), "MiB");

    let pid = daemon.process.id().to_string();
    let sleeps_before = THREAD_GROUPS.each_ref().map(|group| sleeps(&pid, group));
    std::thread::sleep(WATCH);
    let sleeps_after = THREAD_GROUPS.each_ref().map(|group| sleeps(&pid, group));
    let sandbox_seconds = f64::from(IDLE) * WATCH.as_secs_f64();
    for (index, group) in THREAD_GROUPS.iter().enumerate() {
        let wakeups = sleeps_after[index] - sleeps_before[index];
        suite.report(group.figure, wakeups / sandbox_seconds, "per sandbox and second");
    }
}

fn measure_idle_firecracker(suite: &Suite, inputs: &Inputs) {
    let template = Firecracker::template(inputs, 512, &[&["/bin/true"]]);
    let add = || {
        let guest = Firecracker::wake(inputs, template.path());
        guest.run(&["/bin/true"]);
        guest
    };
    let before = free_mib();
    let _guests: Vec<_> = (0..IDLE).map(|_| add()).collect();
    std::thread::sleep(SETTLE);
    suite.report("idle_memory_firecracker", (before - free_mib()) / f64::from(IDLE), "MiB");
}

fn measure_burst(suite: &Suite, daemon: &Daemon) {
    let clients: Vec<_> = (0..BURST).map(|_| daemon.client()).collect();
    let start = Instant::now();
    std::thread::scope(|scope| {
        for mut client in clients {
            scope.spawn(move || add(&mut client, 1));
        }
    });
    suite.report("crowd_burst_each", milliseconds(start.elapsed()) / f64::from(BURST), "ms");
}

/// From a guest's freeing 200 MiB until the host has 90% of it back.
fn measure_memory_return(suite: &Suite, inputs: &Inputs) {
    let sandbox = inputs.sandbox(512);
    let run = |script| {
        let output = sandbox.output(Command::new("sh").args(["-c", script])).unwrap();
        assert!(output.status.success());
    };
    run("head -c 200M /dev/zero >/dev/shm/data");
    let full = resident_mib();
    let start = Instant::now();
    run("rm /dev/shm/data");
    while resident_mib() > full - 180.0 {
        std::thread::sleep(Duration::from_millis(50));
    }
    suite.report("memory_return", milliseconds(start.elapsed()), "ms");
}

pub fn measure(suite: &Suite, inputs: &Inputs) {
    if suite.wants("idle_memory") && inputs.firecracker.is_some() {
        measure_idle_firecracker(suite, inputs);
    }
    if suite.wants("idle_memory") || suite.wants("crowd") {
        let daemon = Daemon::start();
        let mut client = daemon.client();
        measure_idle(suite, &daemon, &mut client);
        if suite.wants("crowd") {
            measure_burst(suite, &daemon);
            add(&mut client, CROWD - IDLE - BURST);
            std::thread::sleep(SETTLE);
            suite.report("crowd_at_500", quantile(&add(&mut client, 10), 0.5), "ms");
        }
    }
    if suite.wants("memory_return") {
        measure_memory_return(suite, inputs);
    }
}
