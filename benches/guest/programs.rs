//! Real programs in new sandboxes of 512 MiB: their first run, the host's memory that they leave, and fresh RAM.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use benchmarks::{Suite, milliseconds, print_span, quantile};
use guest_kernel::{Command, Output};
use sandboxd::{Options, Sandbox};

use crate::crowd::free_mib;
use crate::daemon::Daemon;
use crate::firecracker::Firecracker;
use crate::inputs::Inputs;

const MEMORY_MIB: u32 = 512;
const PYTHON: &[&str] = &["python3", "-c", "import json, ssl, asyncio"];
const NODE: &[&str] = &["node", "-e", "1"];
const GIT: &[&str] = &["sh", "-ec", "git init -q /dev/shm/work; git -C /dev/shm/work status"];
/// Prints the seconds that a write to each page of 128 MiB takes.
const TOUCH: &str = "import mmap, time
start = time.monotonic()
memory = mmap.mmap(-1, 128 << 20, mmap.MAP_PRIVATE)
memory[::4096] = b'x' * (32 << 10)
print(time.monotonic() - start)";
const RUNS: u32 = 5;
/// Long enough for a guest to report the pages that it has freed.
const SETTLE: Duration = Duration::from_secs(12);

/// Runs a program in one sandbox, which lives as long as this does.
type Run<'a> = Box<dyn Fn(&[&str]) + 'a>;

/// `peer` ends each figure's name.
fn measure_programs<'a>(suite: &Suite, peer: &str, create: impl Fn() -> Run<'a>) {
    // The first two sandboxes bring in what all share.
    let mut sandboxes = vec![create(), create()];
    for run in &sandboxes {
        run_all(run);
    }
    std::thread::sleep(SETTLE);
    let before = free_mib();
    for _ in 0..RUNS {
        let run = create();
        run_all(&run);
        sandboxes.push(run);
    }
    std::thread::sleep(SETTLE);
    suite.report(&format!("programs_memory{peer}"), (before - free_mib()) / f64::from(RUNS), "MiB");

    for (name, argv) in [("python", PYTHON), ("node", NODE)] {
        let mut extra_times = Vec::new();
        let mut second_times = Vec::new();
        for _ in 0..RUNS {
            let start = Instant::now();
            let run = create();
            run(argv);
            let first = milliseconds(start.elapsed());
            print_span(&format!("first_{name}"), start, Instant::now());
            run(argv);
            let second = milliseconds(start.elapsed()) - first;
            extra_times.push(first - second);
            second_times.push(second);
            sandboxes.push(run);
        }
        suite.report(&format!("programs_first_{name}{peer}"), quantile(&extra_times, 0.5), "ms");
        suite.report(&format!("programs_second_{name}{peer}"), quantile(&second_times, 0.5), "ms");
    }
}

fn run_all(run: &Run<'_>) {
    for argv in [PYTHON, NODE, GIT] {
        run(argv);
    }
}

fn measure_sandboxd(suite: &Suite) {
    let daemon = Daemon::start();
    let client = &RefCell::new(daemon.client());
    measure_programs(suite, "", || {
        let sandbox = client.borrow_mut().create("base");
        Box::new(move |argv| client.borrow_mut().run(&sandbox, argv))
    });
}

/// Firecracker's template has run the very programs that are measured.
fn measure_firecracker(suite: &Suite, inputs: &Inputs) {
    let template = Firecracker::template(inputs, MEMORY_MIB, &[PYTHON, NODE, &["git", "--version"]]);
    measure_programs(suite, "_firecracker", || {
        let guest = Firecracker::wake(inputs, template.path());
        Box::new(move |argv| guest.run(argv))
    });
}

/// Each touch is in a new guest.
fn median_touch(touch: impl Fn(Command) -> Output) -> f64 {
    let times = [(); 3].map(|()| {
        let output = touch(Command::new("python3").args(["-IS", "-c", TOUCH]));
        String::from_utf8(output.stdout).unwrap().trim().parse::<f64>().unwrap() * 1e3
    });
    quantile(&times, 0.5)
}

fn report_fresh_ram(suite: &Suite, name: &str, booted: f64, restored: f64) {
    suite.report(&format!("{name}_booted"), booted, "ms");
    suite.report(&format!("{name}_restored"), restored, "ms");
    suite.report(name, restored / booted, "times");
}

fn measure_fresh_ram(suite: &Suite, inputs: &Inputs, name: &str, memory_mib: u32) {
    let [booted, restored] = [true, false].map(|cold| {
        let options = Options::new().memory_mib(memory_mib).scratch_dir(inputs.dir.path()).cold(cold);
        median_touch(|command| Sandbox::create(&inputs.template, &options).unwrap().output(command).unwrap())
    });
    report_fresh_ram(suite, name, booted, restored);
    if inputs.firecracker.is_some() {
        let booted = median_touch(|command| {
            command.output(Firecracker::on_tap(inputs, memory_mib, None).boot(&["--no-api"])).unwrap()
        });
        let template = Firecracker::template(inputs, memory_mib, &[]);
        let restored = median_touch(|command| {
            command.output(Firecracker::wake(inputs, template.path()).agent()).unwrap()
        });
        report_fresh_ram(suite, &format!("{name}_firecracker"), booted, restored);
    }
}

pub fn measure(suite: &Suite, inputs: &Inputs) {
    if suite.wants("programs") {
        measure_sandboxd(suite);
        if inputs.firecracker.is_some() {
            measure_firecracker(suite, inputs);
        }
    }
    if suite.wants("fresh_ram") {
        measure_fresh_ram(suite, inputs, "fresh_ram", MEMORY_MIB);
        // A guest of this size uses huge pages itself.
        measure_fresh_ram(suite, inputs, "fresh_ram_2g", 2048);
    }
}
