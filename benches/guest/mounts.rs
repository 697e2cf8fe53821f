//! The same work with files on the guest's own disk, on a host's folder, and on a copy-on-write view of one.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use benchmarks::{Suite, milliseconds, print_span, quantile};
use serde_json::{Value, json};

use crate::daemon::{Client, Daemon, parse};

const DIRS: usize = 500;
const FILES_PER_DIR: usize = 20;
const RUNS: usize = 3;
const CREATES: usize = 15;
/// Long enough for the guest to forget all that it knows of a mount's files, as it does between an agent's steps.
const PAUSE: Duration = Duration::from_secs(2);

struct Work {
    name: &'static str,
    /// Runs before each timed script.
    prepare: &'static str,
    script: &'static str,
}

const WORK: [Work; 4] = [
    Work {
        name: "git_status",
        prepare: "cd repo; git status -s",
        script: "cd repo; test -z \"$(git status -s)\"",
    },
    Work {
        name: "unpack",
        prepare: "test ! -e new || mv new $(mktemp -u old.XXXXX); mkdir new",
        script: "tar -xf ~/files.tar -C new",
    },
    Work {
        name: "read",
        prepare: "sync; echo 1 | sudo tee /proc/sys/vm/drop_caches",
        script: "dd if=large of=/dev/null bs=1M",
    },
    Work {
        name: "write",
        prepare: "rm -f written",
        script: "dd if=/dev/zero of=written bs=1M count=32 conv=fsync",
    },
];

/// A repository of 10,000 files of about 1 KiB, and a file of 32 MiB.
fn fill(folder: &Path) {
    for dir in 0..DIRS {
        let dir = folder.join(format!("repo/{}/{dir}", dir % 25));
        fs::create_dir_all(&dir).unwrap();
        for file in 0..FILES_PER_DIR {
            // Few distinct contents keep the repository quick to make.
            fs::write(dir.join(format!("file-{file}.txt")), format!("line of {file}\n").repeat(100)).unwrap();
        }
    }
    fs::write(folder.join("large"), vec![7; 32 << 20]).unwrap();
    let script = "cd repo; tar -cf ../files.tar .; git init -q; git add .; git -c user.name=a -c user.email=a@example.com commit -qm a";
    assert!(
        std::process::Command::new("sh")
            .args(["-ec", script])
            .current_dir(folder)
            .status()
            .unwrap()
            .success()
    );
}

fn create(client: &mut Client, mounts: &Value) -> Value {
    let body = json!({ "timeout": 1_000_000, "mounts": mounts });
    parse(&client.call("POST /v2/sandboxes", "", &body.to_string()))
}

fn measure_work(suite: &Suite, client: &mut Client, folder: &Path) {
    fill(folder);
    let mounts =
        ["rw", "cow"].map(|mode| json!({ "source": folder, "path": format!("/{mode}"), "mode": mode }));
    let sandbox = create(client, &json!(mounts));
    client.run_script(&sandbox, "mkdir disk; cp -a /rw/repo /rw/large disk; cp /rw/files.tar .");
    for Work { name, prepare, script } in
        WORK.iter().filter(|work| suite.wants(&format!("mount_{}", work.name)))
    {
        let mut on_disk = 0.0;
        // The view comes before the folder, whose later changes it would see.
        for (place, dir) in [("disk", "~/disk"), ("cow", "/cow"), ("rw", "/rw")] {
            let name = format!("mount_{name}_{place}");
            let times = [(); RUNS].map(|()| {
                client.run_script(&sandbox, &format!("cd {dir}; {prepare}"));
                std::thread::sleep(PAUSE);
                let start = Instant::now();
                client.run_script(&sandbox, &format!("cd {dir}; {script}"));
                print_span(&name, start, Instant::now());
                milliseconds(start.elapsed())
            });
            // A wait for storage makes the counted clock leap.
            let least = quantile(&times, 0.0);
            suite.report(&name, least, "ms");
            if place == "disk" {
                on_disk = least;
            } else {
                suite.report(&format!("{name}_over_disk"), least / on_disk, "times");
            }
        }
    }
}

fn measure_creates(suite: &Suite, client: &mut Client, folder: &Path) {
    for mode in ["none", "rw", "cow"] {
        let name = format!("mount_create_{mode}");
        let mounts = if mode == "none" {
            json!([])
        } else {
            json!([{ "source": folder, "path": "/work", "mode": mode }])
        };
        let times = [(); CREATES].map(|()| {
            let start = Instant::now();
            let sandbox = create(client, &mounts);
            client.run_true(&sandbox);
            let end = Instant::now();
            print_span(&name, start, end);
            client.kill(&sandbox);
            milliseconds(end - start)
        });
        suite.report(&name, quantile(&times, 0.5), "ms");
    }
}

pub fn measure(suite: &Suite) {
    let wants_work = WORK.iter().any(|work| suite.wants(&format!("mount_{}", work.name)));
    if !wants_work && !suite.wants("mount_create") {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let daemon = Daemon::start_with(&["--allow-mount".as_ref(), folder.path().as_os_str()]);
    let mut client = daemon.client();
    if suite.wants("mount_create") {
        measure_creates(suite, &mut client, folder.path());
    }
    if wants_work {
        measure_work(suite, &mut client, folder.path());
    }
}
