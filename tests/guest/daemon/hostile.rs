//! Root in a guest does its worst. `rogue_kernel` and `egress::attacks` have what needs more than a daemon.

use std::fs;
use std::io::{BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use super::server::Server;
use crate::fixtures::*;

const DISK_MIB: u64 = 32;

/// Each goes on for as long as it can.
const FLOODS: [(&str, &str); 7] = [
    ("a fork bomb", "bomb() { bomb | bomb & }; bomb; sleep 9999"),
    (
        "filling RAM",
        "mount -t tmpfs -o size=1T big /mnt; while :; do tail /dev/zero; cat /dev/zero >>/mnt/x; done",
    ),
    (
        "filling the disk",
        "while :; do yes | dd of=/dev/vda bs=1M seek=$((++n * 64 + 4096)) count=64 iflag=fullblock oflag=direct; done",
    ),
    (
        "the console",
        "yes \"$(printf '\\e[2J%0900d' 0)\" >/dev/ttyS0 & while :; do echo '<0>noise' >/dev/kmsg; done",
    ),
    ("vsock", "python vsock"),
    ("frames", "python frames"),
    ("names and connections", "python names"),
];
/// The guest's kernel may end these, or itself.
const RUINOUS: [&str; 3] = ["a fork bomb", "filling RAM", "killed"];
const AGENTS: [&str; 3] = ["silent", "lying", "killed"];

struct Arena {
    server: Server,
    neighbour: String,
    count: u32,
    peak_mib: u64,
    _dir: tempfile::TempDir,
}

impl Arena {
    fn new(flags: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let server = Server::start(dir.path(), flags);
        let neighbour = server.counting(&[]);
        Self { peak_mib: server.reset_peak_mib(), server, neighbour, count: 1, _dir: dir }
    }

    /// Returns once the script has printed a line, and lets it go on.
    fn unleash(&self, flags: &[&str], script: &str) -> (String, String) {
        let id = self.server.cli(&[&["create", "--disk", &DISK_MIB.to_string()], flags].concat());
        let script = format!(r#"python() {{ python3 -ISc "$PROGRAM" "$@"; }}; {script}"#);
        let program = format!("PROGRAM={}", include_str!("hostile.py"));
        let detached = r#"mkfifo /said; setsid bash -c "$0" >/said 2>/dev/null & head -n 1 /said"#;
        let line = self
            .server
            .cli(&["exec", &id, "-u", "root", "-e", &program, "--", "bash", "-c", detached, &script]);
        (id, line)
    }

    #[track_caller]
    fn check_others(&mut self, attack: &str) {
        self.count += 1;
        assert_eq!(self.server.count(&self.neighbour), self.count, "{attack}");
        let peak = self.server.peak_mib();
        assert!(peak < self.peak_mib + 32, "{attack} took the daemon from {} MiB to {peak}", self.peak_mib);
    }

    /// One that has ended its own guest has nothing left to suspend.
    fn subdue(&mut self, attack: &str, id: &str) {
        self.check_others(attack);
        let (status, answer) = self.server.call(&format!("POST /sandboxes/{id}/pause"), "");
        eventually(|| status == 204 || RUINOUS.contains(&attack) && self.server.status(id) == "lost");
        assert_eq!(self.server.call(&format!("DELETE /sandboxes/{id}"), "").0, 204, "{attack}: {answer}");
        self.check_others(attack);
        eventually(|| self.server.workers().len() == 1);
    }
}

#[test]
fn no_flood_harms_a_neighbour_or_the_daemon_or_keeps_its_sandbox_from_being_stopped() {
    let mut arena = Arena::new(&["--disk-rate", "64", "--resolve", "x.test=192.0.2.1"]);
    for (attack, script) in FLOODS {
        let (id, _) =
            arena.unleash(&["--allow", "*.test"], &format!("echo; exec >/dev/null; sleep 1; {script}"));
        let worker = arena.server.workers().pop().unwrap();
        // The guest's own time, so that a slow host gives the attack no less of it.
        let ticks = || {
            let stat = fs::read_to_string(worker.join("stat")).unwrap_or_default();
            Some(stat.split(' ').skip(13).take(2).map(|it| it.parse::<u64>().unwrap()).sum())
                .filter(|_| !stat.is_empty())
        };
        let scratch = || {
            let files =
                fs::read_dir(worker.join("fd")).into_iter().flatten().flat_map(|fd| fs::metadata(fd?.path()));
            files
                .filter(|file| file.is_file() && file.nlink() == 0)
                .map(|file| file.blocks() >> 11)
                .max()
                .unwrap_or(0)
        };
        let enough: u64 = ticks().unwrap_or(0) + scaled(400, 1500);
        let burnt_out = Instant::now() + Duration::from_secs(scaled(15, 45));
        eventually(|| {
            ticks().is_none_or(|ticks| ticks > enough)
                || arena.server.status(&id) == "lost"
                || RUINOUS.contains(&attack) && Instant::now() > burnt_out
        });
        assert!(scratch() <= DISK_MIB * 5 / 4 + 33, "{attack} took {} MiB of the host's disk", scratch());
        arena.subdue(attack, &id);
    }
}

#[test]
fn an_agent_that_is_silent_lying_or_killed_harms_only_its_own_sandbox() {
    let mut arena = Arena::new(&[]);
    for attack in AGENTS {
        let (id, _) = arena.unleash(&[], &format!("python {attack}"));
        let headers = arena.server.guest_headers(&id) + "Content-Type: application/json\r\n";
        let ask = || BufReader::new(arena.server.open("POST /process.Process/List", &headers, 0));
        match attack {
            "killed" => eventually(|| arena.server.status(&id) == "lost"),
            "lying" => {
                // Until the real agent has been stopped.
                eventually(|| !next_line(&mut ask()).contains("200"));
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
        let waiting = [(); 20].map(|()| ask());
        arena.subdue(attack, &id);
        waiting.into_iter().for_each(|mut asked| assert!(next_line(&mut asked).contains(" 50"), "{attack}"));
    }
}

#[test]
fn a_guest_finds_no_sibling_no_daemon_and_no_host() {
    // The most that an operator and a tenant could open up by mistake.
    let mut arena = Arena::new(&["--allow-private", "127.0.0.1/32", "--resolve", "daemon.test=127.0.0.1"]);
    arena.server.sh(&arena.neighbour, "python3 -ISc 'import socket, time; s = socket.create_server((\"\", 8000)); time.sleep(9999)' >/dev/null 2>&1 &");
    let port = arena.server.address.rsplit(':').next().unwrap().to_owned();
    let rules = ["--allow", &format!("tcp://daemon.test:{port}"), "--allow", "198.19.0.0/16"];
    let (id, found) = arena.unleash(&rules, &format!("python look {port}"));
    assert_eq!(found, "tried 47, and found []");
    let audit = arena.server.cli(&["audit", &id]);
    assert!(audit.contains("the daemon's own address"), "{audit}");
    arena.subdue("looking around", &id);
}
