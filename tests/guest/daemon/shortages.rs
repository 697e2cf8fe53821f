//! A host that runs short of disk or of memory.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::process::Signal;

use super::server::Server;
use crate::fixtures::*;

const RESERVE_MIB: u64 = 40;

fn free_mib(dir: &Path) -> u64 {
    let disk = rustix::fs::statvfs(dir).unwrap();
    (disk.f_bavail * disk.f_frsize) >> 20
}

/// On the emulated host, a guest's writes go to `TMPDIR`.
fn start_on(dir: &Path) -> Server {
    let mut serve = program("sandboxd");
    serve.env("TMPDIR", dir);
    Server::start_as(serve, dir, &["--reserve-disk", &RESERVE_MIB.to_string()])
}

#[test]
fn a_guest_that_fills_the_disk_waits_at_the_reserve_and_no_stop_loses_a_sandbox() {
    on_small_disk(300, |dir| {
        let server = start_on(dir);
        let ids = [(); 3].map(|()| server.create_counting(&[]));
        let writer = &ids[0];
        let filler = dir.join("filler");
        server.sh(&ids[2], "yes | head -c 12M >/dev/shm/file");
        fill_disk(&filler, (RESERVE_MIB + 8) << 20);
        let checkpoint = server.call(&format!("POST /sandboxes/{}/checkpoint", ids[2]), "");
        server.sh(&ids[2], "rm /dev/shm/file");
        let write = "tr '\\0' x </dev/zero | dd of=/big bs=1M count=64 iflag=fullblock oflag=direct && touch /dev/shm/done";
        server.sh(writer, &format!("({write}) >/dev/null 2>&1 &"));
        eventually(|| server.log().contains("its disk paused") || free_mib(dir) < RESERVE_MIB / 2);
        assert_eq!(server.count(&ids[1]), 2);
        assert!(free_mib(dir) >= RESERVE_MIB - 1, "{} MiB is free", free_mib(dir));
        assert_eq!(checkpoint.status, 503, "a checkpoint keeps out of the reserve too");

        // Another program takes the reserve. Nothing can be stored, so the sandboxes run on.
        let second_filler = dir.join("second filler");
        fill_disk(&second_filler, 0);
        assert!(!server.stop(Signal::TERM));
        let server = start_on(dir);
        assert_eq!(server.count(&ids[1]), 3);

        // The reserve is room enough to store them.
        fs::remove_file(second_filler).unwrap();
        assert!(server.stop(Signal::TERM));
        fs::remove_file(filler).unwrap();
        let server = start_on(dir);
        assert_eq!(ids.each_ref().map(|id| server.count(id)), [2, 4, 2]);
        let check = "until test -e /dev/shm/done; do sleep 1; done; tr -d x </big | wc -c; wc -c </big";
        assert_eq!(server.sh(writer, check), format!("0\n{}", 64 << 20));
    });
}

/// Takes the place of /proc/meminfo, since the tests share one host. `scripts/test-memory.sh` uses real memory up.
struct Meminfo(File);

impl Meminfo {
    fn mount(path: &Path) -> Self {
        let meminfo = Self(File::create(path).unwrap());
        meminfo.set_available_mib(8000);
        rustix::mount::mount_bind(path, "/proc/meminfo").unwrap();
        meminfo
    }

    fn set_available_mib(&self, mib: u64) {
        self.0.write_all_at(format!("MemAvailable: {:9} kB\n", mib << 10).as_bytes(), 0).unwrap();
    }
}

#[test]
fn a_host_that_is_short_of_memory_refuses_creates_then_suspends_and_at_last_ends_the_largest_first() {
    on_small_disk(300, |dir| {
        let server = Server::start_unprepared(dir, &[]);
        let meminfo = Meminfo::mount(&dir.join("meminfo"));
        let [small, large] = [(); 2].map(|()| server.create_counting(&[]));
        server.sh(&large, "head -c 20M /dev/zero >/dev/shm/ballast");
        let order_in_log = |words: &str| {
            let log = server.log();
            let lines = log.lines().filter(|line| line.contains(words));
            Vec::from_iter(lines.map(|line| if line.contains(&large) { "large" } else { "small" }))
        };

        meminfo.set_available_mib(400);
        assert!(server.refusal(&["create"]).contains("short of memory"));
        assert_eq!([&small, &large].map(|id| server.status(id)), ["running"; 2]);

        meminfo.set_available_mib(200);
        eventually(|| server.statuses().values().all(|status| status == "suspended"));
        assert_eq!(order_in_log("suspended, as the host is short of memory"), ["large", "small"]);
        assert!(server.cli(&["inspect", &large]).contains("short of memory"));

        meminfo.set_available_mib(8000);
        for id in [&small, &large] {
            server.cli(&["resume", id]);
            assert_eq!(server.count(id), 2);
        }
        meminfo.set_available_mib(10);
        eventually(|| order_in_log("had run out of memory").len() == 2);
        meminfo.set_available_mib(8000);
        server.cli(&["resume", &large]);
        assert_eq!(server.count(&large), 2, "it is back at its checkpoint");
    });
}
