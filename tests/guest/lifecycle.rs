//! A process with state in RAM, an open file and unsynced writes goes on through every change of state.

use std::collections::BTreeSet;
use std::io::BufReader;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, SystemTime};
use std::{fs, thread};

use sandboxd::{Options, Sandbox, Snapshot};

use crate::fixtures::*;

/// Answers each word with all the words so far, once it has checked its memory and its file. The word `dice` gets
/// random bytes instead. With an argument, a thread keeps the disk busy past the page cache, and checks what it reads back.
const KEEPER: &str = "import mmap, os, sys, threading, zlib
ram = bytearray(os.urandom(1 << 20)); checksum, words = zlib.crc32(ram), []
log, dice = open('/log', 'w+b', buffering=0), open('/dev/urandom', 'rb', buffering=0)
os.mkfifo('/in'); os.mkfifo('/out')
if os.fork(): os._exit(0)
rounds, good = 0, True
def churn():
    global rounds, good
    file, out, back = os.open('/churn', os.O_RDWR | os.O_CREAT | os.O_DIRECT), mmap.mmap(-1, 1 << 16), mmap.mmap(-1, 1 << 16)
    while True:
        out[:] = rounds.to_bytes(8) * 8192
        os.pwrite(file, out, rounds % 8 << 16); os.preadv(file, [back], rounds % 8 << 16)
        good, rounds = good and out[:] == back[:], rounds + 1
if sys.argv[1:]: threading.Thread(target=churn).start()
while True:
    word, seen = open('/in').read().strip(), rounds
    if word == 'dice':
        open('/out', 'w').write(dice.read(16).hex()); continue
    while sys.argv[1:] and rounds < seen + 2: os.sched_yield()
    good = good and zlib.crc32(ram) == checksum and open('/log').read().split() == words
    words.append(word); log.write(word.encode() + b' ')
    ram[len(words) * 4096] ^= 1; checksum = zlib.crc32(ram)
    open('/out', 'w').write(' '.join(words) if good else 'damaged')";

/// Gives the keeper a word, and returns its answer.
#[track_caller]
fn tell(sandbox: &Sandbox, word: &str) -> String {
    sh(sandbox, &format!("echo {word} >/in; cat /out"))
}

/// A sandbox whose keeper has been told the word `first`.
fn keeper(options: &Options, busy: bool) -> Sandbox {
    let sandbox = sandbox(options);
    stdout_of(sandbox.output(python(KEEPER).args(busy.then_some("busy"))).unwrap());
    assert_eq!(tell(&sandbox, "first"), "first");
    sandbox
}

fn suspend(sandbox: Sandbox, dir: &Path) -> Snapshot {
    sandbox.pause().unwrap();
    sandbox.snapshot(dir).unwrap()
}

struct Workload {
    /// Whether disk requests are always in flight.
    busy: bool,
    diffs: usize,
    children: usize,
}

fn go_through_every_change(options: &Options, Workload { busy, diffs, children }: Workload) {
    if let Some(dir) = rerun_argument() {
        let resumed = Sandbox::restore(&Snapshot::open(dir).unwrap(), options).unwrap();
        assert_eq!(tell(&resumed, "elsewhere"), "first paused elsewhere");
        return;
    }
    let dir = tempfile::tempdir().unwrap();
    let sandbox = keeper(options, busy);
    sandbox.pause().unwrap();
    sandbox.resume().unwrap();
    assert_eq!(tell(&sandbox, "paused"), "first paused");

    let early = suspend(sandbox, &dir.path().join("early"));
    assert_passes(rerun(&[], early.dir().to_str().unwrap()));

    let mut sandbox = Sandbox::restore(&early, options).unwrap();
    let mut words = "first paused".to_owned();
    for round in 1..=diffs {
        words += &format!(" {round}");
        assert_eq!(tell(&sandbox, &round.to_string()), words);
        let snapshot = sandbox.snapshot(dir.path().join(round.to_string())).unwrap();
        if round % 20 == 1 || round == diffs {
            sandbox = Sandbox::restore(&snapshot, options).unwrap();
        }
        fs::remove_dir_all(snapshot.dir()).unwrap();
    }

    let family = sandbox.fork(children).unwrap();
    let mut distinct = BTreeSet::new();
    for member in family.iter().chain([&sandbox]) {
        distinct.insert(sh(member, "echo dice >/in; cat /out"));
        distinct.insert(sh(member, "od -N16 -An /dev/urandom"));
        assert_eq!(tell(member, "$(hostname)"), format!("{words} {}", member.hostname()));
        distinct.insert(member.hostname().to_owned());
    }
    assert_eq!(distinct.len(), 3 * (children + 1));
    let grandchild =
        Sandbox::restore(&family[0].snapshot(dir.path().join("child")).unwrap(), options).unwrap();
    assert_eq!(tell(&grandchild, "on"), format!("{words} {} on", family[0].hostname()));
    drop(family);
    drop(grandchild);
    drop(sandbox);

    assert_eq!(tell(&Sandbox::restore(&early, options).unwrap(), "back"), "first paused back");
}

#[test]
fn a_process_goes_on_after_pause_suspend_many_diffs_fork_and_rollback() {
    // More diffs than the 16 layers that a snapshot may have, so that some are merged.
    go_through_every_change(
        &small(),
        Workload { busy: false, diffs: scaled(20, 50), children: scaled(3, 10) },
    );
}

#[test]
fn a_process_goes_on_in_a_jailed_worker_with_two_vcpus_and_io_in_flight() {
    let options = small().cpus(2).isolation(PROCESS_ISOLATION.clone());
    go_through_every_change(&options, Workload { busy: true, diffs: scaled(2, 50), children: scaled(1, 10) });
}

#[test]
fn the_first_date_after_a_long_suspend_is_right() {
    let dir = tempfile::tempdir().unwrap();
    let snapshot = suspend(sandbox(&small()), &dir.path().join("s"));
    // The passing of time is what is tested.
    thread::sleep(Duration::from_secs(scaled(3, 10)));
    let sandbox = Sandbox::restore(&snapshot, &small()).unwrap();
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos();
    let before = now();
    let date: u128 = sh(&sandbox, "date +%s%N").parse().unwrap();
    let after = now();
    assert!((before..after).contains(&date), "{before} {date} {after}");
}

#[test]
fn unsynced_files_and_what_the_disk_read_survive_five_suspends() {
    let dir = tempfile::tempdir().unwrap();
    let mut sandbox = sandbox(&small());
    let mut script = String::new();
    for (round, program) in (1..).zip(["git", "curl", "perl", "tar", "grep"]) {
        // Only the block device writes the pages that cache the program.
        script += &format!("cksum /usr/bin/{program} /file{round};");
        let flush = if round == 3 { "sync;" } else { "" };
        let before = sh(&sandbox, &format!("head -c 300K /dev/urandom >/file{round}; {flush} {script}"));
        sandbox = Sandbox::restore(&suspend(sandbox, &dir.path().join(round.to_string())), &small()).unwrap();
        assert_eq!(sh(&sandbox, &script), before);
        if round == 5 {
            assert_eq!(sh(&sandbox, &format!("sync; echo 3 >/proc/sys/vm/drop_caches; {script}")), before);
        }
    }
}

#[test]
fn a_full_disk_fails_a_snapshot_and_nothing_is_forgotten() {
    on_small_disk(128, |dir| {
        let sandbox = keeper(&small(), false);
        sandbox.snapshot(dir.join("earlier")).unwrap();
        let written = sh(&sandbox, "head -c 2M /dev/urandom >/file; sync; cksum /file");
        assert_eq!(tell(&sandbox, "dirty"), "first dirty");

        fill_disk(&dir.join("ballast"), 1 << 20);
        let error = sandbox.snapshot(dir.join("later")).unwrap_err();
        assert!(format!("{error:?}").contains("No space left"), "{error:?}");
        assert_eq!(fs::read_dir(dir).unwrap().count(), 2);
        assert_eq!(tell(&sandbox, "running"), "first dirty running");

        fs::remove_file(dir.join("ballast")).unwrap();
        let later = Sandbox::restore(&sandbox.snapshot(dir.join("later")).unwrap(), &small()).unwrap();
        assert_eq!(sh(&later, "echo 3 >/proc/sys/vm/drop_caches; cksum /file"), written);
        assert_eq!(tell(&later, "on"), "first dirty running on");
        let earlier = Sandbox::restore(&Snapshot::open(dir.join("earlier")).unwrap(), &small()).unwrap();
        assert_eq!(tell(&earlier, "on"), "first on");
    });
}

#[test]
fn kill_9_during_snapshots_leaves_every_finished_one_whole() {
    if let Some(dir) = rerun_argument() {
        let sandbox = keeper(&small(), false);
        for round in 0.. {
            sandbox.snapshot(Path::new(&dir).join(round.to_string())).unwrap();
            eprintln!("stored");
        }
    }
    for delay in (0..scaled(1, 8)).map(|round| Duration::from_millis(150 + 47 * round)) {
        let dir = tempfile::tempdir().unwrap();
        let mut child = rerun(&[], dir.path().to_str().unwrap())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut progress = BufReader::new(child.stderr.take().unwrap());
        assert_eq!(next_line(&mut progress), "stored");
        thread::sleep(delay);
        child.kill().unwrap();
        child.wait().unwrap();
        let stored = (0..).map(|round| dir.path().join(round.to_string())).take_while(|path| path.exists());
        let whole: Vec<_> = stored.map(|path| Snapshot::open(path).unwrap()).collect();
        for snapshot in &whole {
            snapshot.verify().unwrap();
        }
        assert_eq!(tell(&Sandbox::restore(whole.last().unwrap(), &small()).unwrap(), "on"), "first on");
    }
}

#[test]
fn the_disk_quota_is_a_full_disk_to_programs_and_a_wall_to_root() {
    let sandbox = sandbox(&small().disk_mib(16));
    let script = "for round in 1 2 3 4; do head -c 14M /dev/zero >/file$round; sync; rm /file$round; done
                  head -c 20M /dev/zero 2>&1 >/file | grep -o 'No space left'
                  echo 0 >/sys/fs/ext4/vda/reserved_clusters
                  dd if=/dev/zero of=/more bs=1M count=60 oflag=direct 2>&1 | grep -o 'Input/output error'";
    assert_eq!(sh(&sandbox, script), "No space left\nInput/output error");
}

#[test]
fn memory_that_the_guest_frees_goes_back_to_the_host_and_out_of_snapshots() {
    in_own_process(&[], || {
        let resident_mib = || process_status("/proc/self".as_ref(), "RssAnon") >> 10;
        let dir = tempfile::tempdir().unwrap();
        let sandbox = keeper(&small(), false);
        sh(&sandbox, "yes | head -c 48M >/dev/shm/ballast");
        let full = sandbox.snapshot(dir.path().join("full")).unwrap();
        let peak = resident_mib();
        sh(&sandbox, "rm /dev/shm/ballast");
        eventually(|| resident_mib() + 32 < peak);
        let emptied = sandbox.snapshot(dir.path().join("emptied")).unwrap();
        let flat_mib = |snapshot: &Snapshot| {
            let flat = snapshot.compact(snapshot.dir().with_extension("flat")).unwrap();
            fs::metadata(flat.dir().join("memory-0")).unwrap().len() >> 20
        };
        assert!(flat_mib(&emptied) + 30 < flat_mib(&full));
        assert_eq!(tell(&Sandbox::restore(&emptied, &small()).unwrap(), "on"), "first on");
    });
}

#[test]
fn memory_that_was_freed_just_before_a_snapshot_is_left_out_of_it() {
    let dir = tempfile::tempdir().unwrap();
    let sandbox = sandbox(&small());
    sh(&sandbox, "yes | head -c 48M >/dev/shm/ballast; rm /dev/shm/ballast");
    let snapshot = sandbox.snapshot(dir.path().join("emptied")).unwrap();
    let stored_mib = fs::metadata(snapshot.dir().join("memory-1")).unwrap().len() >> 20;
    assert!(stored_mib < 16, "{stored_mib} MiB");
}
