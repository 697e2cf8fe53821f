//! Root in a guest does its worst. `rogue_kernel` and `egress::attacks` have what needs more than a daemon.

use std::fs;
use std::io::{BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use super::server::Server;
use crate::fixtures::*;

const DISK_MIB: u64 = 32;

/// A script that goes on for as long as it can.
struct Flood {
    name: &'static str,
    script: &'static str,
}

const FLOODS: [Flood; 7] = [
    Flood { name: "a fork bomb", script: "bomb() { bomb | bomb & }; bomb; sleep 9999" },
    Flood {
        name: "filling RAM",
        script: "mount -t tmpfs -o size=1T big /mnt; while :; do tail /dev/zero; cat /dev/zero >>/mnt/x; done",
    },
    Flood {
        name: "filling the disk",
        script: "while :; do yes | dd of=/dev/vda bs=1M seek=$((++n * 64 + 4096)) count=64 iflag=fullblock oflag=direct; done",
    },
    Flood {
        name: "the console",
        script: "yes \"$(printf '\\e[2J%0900d' 0)\" >/dev/ttyS0 & while :; do echo '<0>noise' >/dev/kmsg; done",
    },
    Flood { name: "vsock", script: "python vsock" },
    Flood { name: "frames", script: "python frames" },
    Flood { name: "names and connections", script: "python names" },
];
/// The floods of a short run: one on the disk, one on a device and one on the gateway.
const SHORT_FLOODS: [&str; 3] = ["filling the disk", "vsock", "names and connections"];
/// The guest's kernel may end these attacks, or itself.
const SELF_DESTRUCTIVE: [&str; 3] = ["a fork bomb", "filling RAM", "killed"];
/// Functions of hostile.py.
const AGENT_ATTACKS: [&str; 3] = ["silent", "lying", "killed"];

/// A daemon with one harmless sandbox, which must outlast every attack.
struct Target {
    server: Server,
    neighbour: String,
    neighbours_count: u32,
    initial_memory_mib: u64,
    _dir: tempfile::TempDir,
}

/// A sandbox whose script is running.
struct Attacker {
    id: String,
    first_line: String,
}

impl Target {
    fn new(flags: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let server = Server::start(dir.path(), flags);
        let neighbour = server.create_counting(&[]);
        Self {
            initial_memory_mib: server.reset_peak_mib(),
            server,
            neighbour,
            neighbours_count: 1,
            _dir: dir,
        }
    }

    /// Returns once the script has printed a line, and lets it go on. Its `python NAME` calls into hostile.py.
    fn start_attack(&self, flags: &[&str], script: &str) -> Attacker {
        let id = self.server.cli(&[&["create", "--disk", &DISK_MIB.to_string()], flags].concat());
        let script = format!(r#"python() {{ python3 -ISc "$PROGRAM" "$@"; }}; {script}"#);
        let program = format!("PROGRAM={}", include_str!("hostile.py"));
        let detached = r#"mkfifo /said; setsid bash -c "$0" >/said 2>/dev/null & head -n 1 /said"#;
        let exec = ["exec", &id, "-u", "root", "-e", &program, "--", "bash", "-c", detached, &script];
        let first_line = self.server.cli(&exec);
        Attacker { id, first_line }
    }

    #[track_caller]
    fn check_unharmed(&mut self, attack: &str) {
        self.neighbours_count += 1;
        assert_eq!(self.server.count(&self.neighbour), self.neighbours_count, "{attack}");
        let initial = self.initial_memory_mib;
        let peak = self.server.peak_mib();
        assert!(peak < initial + 32, "{attack} took the daemon from {initial} MiB to {peak}");
    }

    /// Suspends and removes the attacker. An attack that has ended its own guest leaves nothing to suspend.
    fn stop_attack(&mut self, attack: &str, id: &str) {
        self.check_unharmed(attack);
        let suspend = self.server.call(&format!("POST /sandboxes/{id}/pause"), "");
        if suspend.status != 204 {
            assert!(SELF_DESTRUCTIVE.contains(&attack), "{attack}: {suspend:?}");
            eventually(|| self.server.status(id) == "lost");
        }
        let removal = self.server.call(&format!("DELETE /sandboxes/{id}"), "");
        assert_eq!(removal.status, 204, "{attack}: {suspend:?}");
        self.check_unharmed(attack);
        eventually(|| self.server.workers().len() == 1);
    }
}

/// The CPU time of a process, in hundredths of a second; `None` once it has ended.
fn cpu_ticks(process: &Path) -> Option<u64> {
    let stat = fs::read_to_string(process.join("stat")).ok()?;
    let user_and_system = stat.split(' ').skip(13).take(2);
    Some(user_and_system.map(|ticks| ticks.parse::<u64>().unwrap()).sum())
}

/// The size of a worker's largest unlinked file, which holds its guest's writes; 0 once it has ended.
fn scratch_mib(worker: &Path) -> u64 {
    let Ok(descriptors) = fs::read_dir(worker.join("fd")) else { return 0 };
    let files = descriptors.flat_map(|descriptor| fs::metadata(descriptor?.path()));
    let unlinked = files.filter(|file| file.is_file() && file.nlink() == 0);
    unlinked.map(|file| file.blocks() >> 11).max().unwrap_or(0)
}

#[test]
fn no_flood_harms_a_neighbour_or_the_daemon_or_keeps_its_sandbox_from_being_stopped() {
    let mut target = Target::new(&["--disk-rate", "64", "--resolve", "x.test=192.0.2.1"]);
    for Flood { name, script } in FLOODS {
        if !is_full_run() && !SHORT_FLOODS.contains(&name) {
            continue;
        }
        let script = format!("echo; exec >/dev/null; sleep 1; {script}");
        let id = target.start_attack(&["--allow", "*.test"], &script).id;
        let worker = target.server.workers().pop().unwrap();
        // In CPU time, so that a busy host gives the attack no less of it.
        let enough_ticks = cpu_ticks(&worker).unwrap_or(0) + scaled(400, 1500);
        // An attack that the guest's kernel has ended uses no more CPU time.
        let deadline = Instant::now() + Duration::from_secs(45);
        eventually(|| {
            cpu_ticks(&worker).is_none_or(|ticks| ticks > enough_ticks)
                || target.server.status(&id) == "lost"
                || SELF_DESTRUCTIVE.contains(&name) && Instant::now() > deadline
        });
        let used_mib = scratch_mib(&worker);
        assert!(used_mib <= DISK_MIB * 5 / 4 + 33, "{name} took {used_mib} MiB of the host's disk");
        target.stop_attack(name, &id);
    }
}

#[test]
fn an_agent_that_is_silent_lying_or_killed_harms_only_its_own_sandbox() {
    let mut target = Target::new(&[]);
    for &attack in scaled(&["lying"][..], &AGENT_ATTACKS) {
        let id = target.start_attack(&[], &format!("python {attack}")).id;
        let headers = target.server.guest_headers(&id) + "Content-Type: application/json\r\n";
        let ask = || BufReader::new(target.server.open("POST /process.Process/List", &headers, 0));
        match attack {
            "killed" => eventually(|| target.server.status(&id) == "lost"),
            "lying" => {
                // Until the real agent has been stopped. A call that it had accepted by then gets no answer.
                eventually(|| {
                    let mut asked = ask();
                    asked.get_ref().set_read_timeout(Some(Duration::from_secs(20))).unwrap();
                    let mut start = [0; "HTTP/1.1 200".len()];
                    asked.read_exact(&mut start).is_ok() && !start.ends_with(b"200")
                });
                for _ in 0..20 {
                    let mut answer = Vec::new();
                    ask().read_to_end(&mut answer).unwrap();
                    assert!(answer.len() < 16 << 10 && !answer.contains(&0x1b), "{:.200}", text(&answer));
                    assert!(answer[9..].starts_with(b"50"), "{}", text(&answer));
                }
            }
            _ => {
                let is_silent = |mut asked: BufReader<std::net::TcpStream>| {
                    asked.get_ref().set_read_timeout(Some(Duration::from_secs(5))).unwrap();
                    asked.read(&mut [0]).is_err()
                };
                eventually(|| is_silent(ask()));
            }
        }
        // These are cut off by the suspend.
        let waiting = Vec::from_iter((0..20).map(|_| ask()));
        target.stop_attack(attack, &id);
        for mut request in waiting {
            assert!(next_line(&mut request).contains(" 50"), "{attack}");
        }
    }
}

#[test]
fn a_guest_finds_no_sibling_no_daemon_and_no_host() {
    // The most that an operator and a tenant could open up by mistake.
    let mut target = Target::new(&["--allow-private", "127.0.0.1/32", "--resolve", "daemon.test=127.0.0.1"]);
    target.server.sh(&target.neighbour, "python3 -ISc 'import socket, time; s = socket.create_server((\"\", 8000)); time.sleep(9999)' >/dev/null 2>&1 &");
    let port = target.server.address.rsplit(':').next().unwrap().to_owned();
    let rules = ["--allow", &format!("tcp://daemon.test:{port}"), "--allow", "198.19.0.0/16"];
    let Attacker { id, first_line } = target.start_attack(&rules, &format!("python look {port}"));
    assert_eq!(first_line, "tried 47, and found []");
    let audit = target.server.cli(&["audit", &id]);
    assert!(audit.contains("the daemon's own address"), "{audit}");
    target.stop_attack("looking around", &id);
}
