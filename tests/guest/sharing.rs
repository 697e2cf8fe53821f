//! What sandboxes cost the host: the pages that they share with their parent and their template, and huge pages.

use std::fs;
use std::path::Path;

use sandboxd::{Options, Sandbox, Snapshot};
use vmm::Restore;

use crate::fixtures::*;
use crate::workers::workers;

const HOLD: &str = "seq 6000000 >/dev/shm/held; cksum </dev/shm/held";
const HELD_MIB: u64 = 44;
const CHECK: &str = "cksum </dev/shm/held";

fn private_mib(process: &Path) -> u64 {
    process_status(process, "RssAnon") >> 10
}

fn huge_mib(process: &Path) -> u64 {
    let sums = fs::read_to_string(process.join("smaps_rollup")).unwrap();
    let (_, rest) = sums.split_once("AnonHugePages:").unwrap();
    rest.split_whitespace().next().unwrap().parse::<u64>().unwrap() >> 10
}

#[test]
fn forks_share_the_pages_of_a_parent_that_was_never_saved() {
    in_own_process(&["unshare", "--map-root-user"], || {
        let dir = tempfile::tempdir().unwrap();
        let options = small().isolation(PROCESS_ISOLATION.clone());
        let parent = sandbox(&options);
        let checksum = sh(&parent, HOLD);
        assert!(private_mib(&workers()[0]) >= HELD_MIB);

        let first = parent.fork(1).unwrap().remove(0);
        sh(&parent, "echo later >/dev/shm/word");
        parent.pause().unwrap();
        let second = parent.fork(1).unwrap().remove(0);
        parent.resume().unwrap();
        for sandbox in [&parent, &first, &second] {
            assert_eq!(sh(sandbox, CHECK), checksum);
        }
        for worker in workers() {
            assert!(private_mib(&worker) < HELD_MIB / 2, "{} MiB", private_mib(&worker));
        }
        // All three map one and the same file.
        let maps: String =
            workers().iter().map(|worker| fs::read_to_string(worker.join("maps")).unwrap()).collect();
        let mut large_layers: Vec<_> = (maps.lines())
            .filter(|line| line.contains("new-Memory"))
            .filter(|line| mapped_range(line).is_some_and(|range| range.end - range.start >= 2 << 20))
            .map(|line| line.split_whitespace().nth(4).unwrap())
            .collect();
        large_layers.dedup();
        assert_eq!(large_layers.len(), 1, "{maps}");

        // No write shows in another, and the parent's first stored snapshot still has all that it gave away.
        sh(&first, "echo changed 1<>/dev/shm/held");
        assert_ne!(sh(&first, CHECK), checksum);
        assert_eq!(sh(&second, "cat /dev/shm/word"), "later");
        parent.snapshot(dir.path().join("stored")).unwrap();
        drop((first, second));

        // Its next fork has it let go of the first fork's layer, which is now a second copy.
        drop(parent.fork(1).unwrap());
        let maps = fs::read_to_string(workers()[0].join("maps")).unwrap();
        assert!(!maps.lines().any(|line| line.split_whitespace().nth(4) == Some(large_layers[0])), "{maps}");
        assert_eq!(sh(&parent, CHECK), checksum);
        drop(parent);
        let stored = Snapshot::open(dir.path().join("stored")).unwrap();
        stored.verify().unwrap();
        assert_eq!(sh(&Sandbox::restore(&stored, &options).unwrap(), CHECK), checksum);
    });
}

#[test]
fn a_bare_vm_shares_its_pages_with_a_fork_after_a_snapshot() {
    in_own_process(&[], || {
        let dir = tempfile::tempdir().unwrap();
        let parent = boot(config());
        let checksum = run(&parent, shell(HOLD));
        parent.snapshot(dir.path().join("stored")).unwrap();
        let before = private_mib("/proc/self".as_ref());
        let child = parent.fork([Restore::new(dir.path())]).unwrap().remove(0);
        for vm in [&parent, &child] {
            assert_eq!(run(vm, shell(CHECK)), checksum);
        }
        assert!(private_mib("/proc/self".as_ref()) + HELD_MIB < before);
    });
}

#[test]
fn a_new_sandbox_is_small_has_its_programs_in_memory_and_gets_fresh_ram_on_huge_pages() {
    in_own_process(&["unshare", "--map-root-user"], || {
        // Of an odd size, RAM is aligned by no kernel.
        let sandbox = sandbox(&Options::new().memory_mib(257).isolation(PROCESS_ISOLATION.clone()));
        let worker = &workers()[0];
        sh(&sandbox, "true");
        assert!(private_mib(worker) < 5, "{} MiB", private_mib(worker));

        let sectors_read = || sh(&sandbox, "read _ _ sectors _ </sys/block/vda/stat; echo $sectors");
        let before: u64 = sectors_read().parse().unwrap();
        sh(&sandbox, "python3 -c 'import json, ssl, asyncio'; node -e 1; git --version");
        let read_kib = (sectors_read().parse::<u64>().unwrap() - before) / 2;
        assert!(read_kib < 2048, "{read_kib} KiB");

        let before = huge_mib(worker);
        sh(&sandbox, "head -c 64M /dev/zero >/dev/shm/fresh");
        assert!(huge_mib(worker) >= before + 32, "from {before} to {} MiB", huge_mib(worker));
    });
}
