//! Snapshots on the bare `vmm` API, and those that must be refused.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use guest_kernel::{AGENT_PORT, Setup};
use snapshot::Draft;
use vmm::{Disk, Error, Net, Restore, Snapshot, Vm};

use crate::fixtures::*;

fn restore() -> Restore {
    Restore::new(std::env::temp_dir())
}

/// A network card with nothing at its other end.
fn unplugged() -> Net {
    Net::frames(UnixDatagram::pair().unwrap().0)
}

#[test]
fn frames_that_only_the_device_wrote_are_in_a_diff() {
    let dir = tempfile::tempdir().unwrap();
    let vm = boot(config().net(unplugged()).balloon(true));
    Setup::new()
        .network([192, 0, 2, 2].into(), 24, [192, 0, 2, 1].into())
        .apply(&vm.connect(AGENT_PORT).unwrap())
        .unwrap();
    let listener = "import os, socket
s = socket.socket(socket.AF_PACKET, socket.SOCK_RAW); s.bind(('eth0', 0x88b5)); os.mkfifo('/out')
if os.fork() == 0: open('/out', 'wb').write(b''.join(s.recv(2000)[14:] for _ in range(20)))";
    run(&vm, python(listener));
    let full = vm.full_snapshot(dir.path().join("full")).unwrap();
    assert!(matches!(Vm::restore(&full, restore()), Err(Error::Config(why)) if why.contains("Restore::net")));

    let (ours, theirs) = UnixDatagram::pair().unwrap();
    let data = random_bytes(20_000);
    let vm = Vm::restore(&full, restore().net(Net::frames(theirs))).unwrap();
    for payload in data.chunks(1000) {
        ours.send(&[&[0xff; 12][..], &[0x88, 0xb5], payload].concat()).unwrap();
    }
    eventually(|| run(&vm, shell("cat /sys/class/net/eth0/statistics/rx_packets")) == "20");
    let diff = vm.snapshot(dir.path().join("diff")).unwrap();
    let size = |name| fs::metadata(diff.dir().join(name)).unwrap().len();
    assert!(size("memory-1") < size("memory-0") / 4);

    let restored = Vm::restore(&diff, restore().net(unplugged())).unwrap();
    let children = restored.fork([0, 1].map(|_| restore().net(unplugged()))).unwrap();
    for vm in children.iter().chain([&restored, &vm]) {
        assert_eq!(run(vm, shell("cksum </out")), cksum(&data));
    }
}

#[test]
fn a_paused_vm_stays_paused_through_a_snapshot() {
    let dir = tempfile::tempdir().unwrap();
    let vm = boot(config());
    vm.pause().unwrap();
    vm.snapshot(dir.path().join("one")).unwrap();
    let second = vm.snapshot(dir.path().join("two")).unwrap();
    assert!(!second.dir().join("memory-1").exists(), "nothing ran between the two");
    vm.resume().unwrap();
    assert_eq!(run(&vm, shell("echo on")), "on");
}

#[test]
fn a_restored_vm_is_jailed_unless_told_otherwise() {
    in_own_process(&[], || {
        let dir = tempfile::tempdir().unwrap();
        let snapshot = boot(config()).snapshot(dir.path().join("s")).unwrap();
        for (restore, expected) in [(restore().jail(false), 0), (restore(), 2)] {
            let vm = Vm::restore(&snapshot, restore).unwrap();
            assert_eq!(run(&vm, shell("echo on")), "on");
            let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
            let statuses = threads.flat_map(|thread| fs::read_to_string(thread.path().join("status")));
            // KVM's own workers inherit the filter of the thread that first runs a vCPU.
            let jailed =
                statuses.filter(|status| status.contains("Seccomp:\t2") && !status.contains("Name:\tkvm-"));
            assert_eq!(jailed.count(), expected);
        }
    });
}

#[test]
fn a_writable_disk_or_a_used_name_fails_a_snapshot_and_the_vm_runs_on() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("disk"), [0; 4096]).unwrap();
    let vm = boot(config().disk(Disk::writable(dir.path().join("disk"))));
    assert!(vm.snapshot(dir.path().join("s")).unwrap_err().to_string().contains("writable disk"));
    assert!(vm.snapshot(dir.path()).unwrap_err().to_string().contains("already exists"));
    assert_eq!(run(&vm, shell("echo on")), "on");
}

/// The state of a machine with one vCPU, whose timer is set to the TSC value in `varint`.
fn with_timer_at(state: &[u8], varint: &[u8]) -> Vec<u8> {
    // An MSR is stored as two varints. KVM lists the deadline, 0x6e0, after TSC_ADJUST, which is 0.
    const BEFORE: [u8; 4] = [0x3b, 0, 0xe0, 0x0d];
    let start = memchr::memmem::find(state, &BEFORE).unwrap() + BEFORE.len();
    let length = state[start..].iter().position(|byte| byte & 0x80 == 0).unwrap() + 1;
    [&state[..start], varint, &state[start + length..]].concat()
}

#[test]
fn a_guest_whose_timer_was_lost_or_is_late_wakes_after_a_restore() {
    const DISARMED: &[u8] = &[0];
    const IN_AN_HOUR_OR_SO: &[u8] = &[0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 2];
    let dir = tempfile::tempdir().unwrap();
    let vm = boot(config());
    run(&vm, shell("while sleep 2; do echo '<0>awake' >/dev/kmsg; done >/dev/null 2>&1 &"));
    // A guest that is busy would set its timer again by itself.
    eventually(|| vm.console_tail().contains("awake"));
    std::thread::sleep(Duration::from_millis(500));
    let asleep = vm.snapshot(dir.path().join("asleep")).unwrap();

    for (name, deadline) in [("lost", DISARMED), ("late", IN_AN_HOUR_OR_SO)] {
        let draft = Draft::new(dir.path().join(name), asleep.contents().clone()).unwrap();
        let snapshot = draft.publish(with_timer_at(asleep.state(), deadline), Vec::new()).unwrap();
        let restored = Vm::restore(&snapshot, restore()).unwrap();
        eventually(|| restored.console_tail().contains("awake"));
    }
}

/// A guest with one disk that prints `OK` for ever: one letter from its RAM, and one from a register.
fn stored(version: u32) -> Snapshot {
    Snapshot::open(format!("{}/fixtures/snapshot-v{version}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[test]
fn a_stored_snapshot_of_each_format_opens_whole_and_goes_on() {
    let snapshot = stored(1);
    snapshot.verify().unwrap();
    let mut changed = [0; 2];
    snapshot.contents().disks[0].changes.read_at(4095, &mut changed).unwrap();
    assert_eq!(changed, [0, b'd']);
    match Vm::restore(&snapshot, restore()) {
        Ok(vm) => eventually(|| vm.console_tail().contains("OKOK")),
        // It was taken on the emulated host. Any other must have read it far enough to compare the CPUs.
        Err(error) => {
            assert!(error.to_string().contains("CPU") || error.to_string().contains("TSC"), "{error}")
        }
    }
}

#[test]
fn another_cpu_or_a_newer_or_damaged_state_is_refused_by_name() {
    let dir = tempfile::tempdir().unwrap();
    let original = Vm::boot(config()).unwrap().snapshot(dir.path().join("original")).unwrap();
    let state = original.state();
    let vendor = state.windows(4).position(|bytes| bytes == b"Auth" || bytes == b"Genu").unwrap();
    for (name, state, expected) in [
        ("vendor", [&state[..vendor], b"Else", &state[vendor + 4..]].concat(), "taken on a CPU by Else"),
        ("newer", [&[2], &state[1..]].concat(), "newer format 2"),
        ("short", state[..1000].to_vec(), "machine state is corrupt"),
    ] {
        let draft = Draft::new(dir.path().join(name), original.contents().clone()).unwrap();
        let error = Vm::restore(&draft.publish(state, Vec::new()).unwrap(), restore()).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}
