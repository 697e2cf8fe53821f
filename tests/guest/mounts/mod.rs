//! The host's folders in a sandbox, through the library.

mod escapes;

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, fcntl_lock, flock};
use sandboxd::{Command, Mount, MountMode, Options, Sandbox};
use tempfile::TempDir;

use crate::fixtures::*;

/// A folder to mount, and a file beside it.
struct Host {
    dir: TempDir,
}

impl Host {
    fn new() -> Self {
        let host = Self { dir: tempfile::tempdir().unwrap() };
        fs::create_dir(host.path("")).unwrap();
        fs::write(host.beside(), "private").unwrap();
        host
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join("folder").join(name)
    }

    fn beside(&self) -> PathBuf {
        self.dir.path().join("beside")
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn mount(&self, path: &str, mode: MountMode) -> Mount {
        Mount::new(self.path(""), path).unwrap().mode(mode)
    }
}

fn jailed() -> Options {
    small().isolation(PROCESS_ISOLATION.clone())
}

/// Runs a script as the sandbox's own user.
#[track_caller]
fn as_user(sandbox: &Sandbox, script: &str) -> String {
    stdout_of(sandbox.output(Command::new("bash").args(["-ec", script])).unwrap())
}

/// The names, modes, sizes and times of all that is in a directory.
fn listing(dir: &Path) -> String {
    let mut find = std::process::Command::new("find");
    text(&find.arg(dir).args(["-printf", "%p %m %s %T@\n"]).output().unwrap().stdout)
}

#[test]
fn random_file_operations_give_the_same_results_as_on_the_guests_own_disk() {
    let hosts = [Host::new(), Host::new()];
    for host in &hosts {
        let top = host.path("");
        sh_on_host(&format!(
            "cd {top:?}; mkdir -p a/b b; echo 1 >a/a; seq 20000 >c; ln -s ../a b/b; echo 2 >a/b/c"
        ));
    }
    let untouched = listing(&hosts[1].path(""));
    let rw = hosts[0].mount("/rw", MountMode::ReadWrite);
    let sandbox = sandbox(&jailed().mount(rw).mount(hosts[1].mount("/cow", MountMode::CopyOnWrite)));
    for seed in 1..=scaled(1, 3) {
        for mount in ["/rw", "/cow"] {
            as_user(&sandbox, &format!("rm -rf disk; cp -a {mount} disk"));
            let steps = scaled("250", "1500");
            let arguments =
                ["-IS", "-c", include_str!("same_as_disk.py"), &seed.to_string(), steps, mount, "disk"];
            stdout_of(sandbox.output(Command::new("python3").args(arguments)).unwrap());
        }
    }
    assert_eq!(listing(&hosts[1].path("")), untouched);
}

#[test]
fn files_belong_to_each_sides_user_and_large_sparse_and_replaced_files_behave() {
    let host = Host::new();
    fs::write(host.path("random"), random_bytes(3 << 20)).unwrap();
    fs::write(host.path("note"), "one").unwrap();
    let single = Mount::new(host.beside(), "/home/user/.config/single").unwrap();
    // On threads, as the other tests have their servers in processes.
    let sandbox = sandbox(&small().mount(host.mount("/work", MountMode::ReadWrite)).mount(single));

    let script = "cd /work; stat -c %U . note ~/.config; cksum <random; cp random copy; mkfifo fifo; cat note ~/.config/single
        truncate -s 5G sparse; echo end >>sparse; touch -d @1000000000 copy; sudo touch by-root; umask 0; mkdir open";
    assert_eq!(
        as_user(&sandbox, script),
        format!("user\nuser\nuser\n{}\noneprivate", cksum(&random_bytes(3 << 20)))
    );
    assert!(fs::read(host.path("copy")).unwrap() == random_bytes(3 << 20));
    let metadata = |name| host.path(name).metadata().unwrap();
    assert_eq!(metadata("copy").mtime(), 1_000_000_000);
    assert_eq!(metadata("by-root").uid(), metadata("").uid());
    assert_eq!(metadata("open").mode() & 0o777, 0o777);
    let mut end = [0; 4];
    File::open(host.path("sparse")).unwrap().read_exact_at(&mut end, 5 << 30).unwrap();
    assert!(&end == b"end\n" && metadata("sparse").blocks() < 100);

    // As an editor saves them.
    for path in [host.path("note"), host.beside()] {
        fs::write(host.path("saving"), "saved").unwrap();
        fs::rename(host.path("saving"), path).unwrap();
    }
    fs::remove_file(host.path("copy")).unwrap();
    let script = "sleep 1; cat /work/note ~/.config/single; test ! -e /work/copy; echo ! >>~/.config/single";
    assert_eq!(as_user(&sandbox, script), "savedsaved");
    assert_eq!(fs::read_to_string(host.beside()).unwrap(), "saved!\n");
}

#[test]
fn locks_hold_against_the_host_and_again_after_a_restore() {
    let host = Host::new();
    let options = jailed().mount(host.mount("/work", MountMode::ReadWrite));
    let sandbox = sandbox(&options);
    let file = File::create(host.path("lock")).unwrap();
    let is_free = || {
        let by_flock = flock(&file, FlockOperation::NonBlockingLockExclusive)
            .and_then(|()| flock(&file, FlockOperation::Unlock));
        let by_range = fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive)
            .and_then(|()| fcntl_lock(&file, FlockOperation::Unlock));
        [by_flock.is_ok(), by_range.is_ok()]
    };

    flock(&file, FlockOperation::LockExclusive).unwrap();
    assert_eq!(as_user(&sandbox, "flock -w 0.3 /work/lock true || echo refused"), "refused");
    let hold = "import fcntl, os, signal; file = open('/work/lock', 'r+'); fcntl.lockf(file, fcntl.LOCK_EX)
fcntl.flock(file, fcntl.LOCK_EX); os.mkdir('/work/held'); signal.pause()";
    let holder = sandbox.spawn(python(hold)).unwrap().pid();
    eventually(|| {
        fcntl_lock(&file, FlockOperation::NonBlockingLockShared)
            .and_then(|()| fcntl_lock(&file, FlockOperation::Unlock))
            .is_err()
    });
    assert!(!host.path("held").exists());
    flock(&file, FlockOperation::Unlock).unwrap();
    eventually(|| host.path("held").exists());
    assert_eq!(is_free(), [false; 2]);

    let snapshot = sandbox.snapshot(host.dir.path().join("snapshot")).unwrap();
    drop(sandbox);
    eventually(|| is_free() == [true; 2]);
    let sandbox = Sandbox::restore(&snapshot, &options).unwrap();
    assert_eq!(as_user(&sandbox, "flock -n /work/lock true || echo refused"), "refused");
    eventually(|| is_free() == [false; 2]);
    sandbox.signal(holder, 9).unwrap();
    eventually(|| is_free() == [true; 2]);
}

#[test]
fn open_files_last_through_forks_and_restores_and_a_missing_folder_costs_nothing() {
    let host = Host::new();
    fs::write(host.path("lines"), "1\n2\n3\n4\n").unwrap();
    let options = jailed()
        .mount(host.mount("/rw", MountMode::ReadWrite))
        .mount(host.mount("/cow", MountMode::CopyOnWrite));
    let parent = sandbox(&options);
    // A shell that keeps four files open, one of which has no name, and runs what it is sent.
    let holder = "mkfifo /in /out; cd /rw; (umask 222; exec 3</rw/lines 4>/rw/log 5>/cow/own 6>/rw/gone 7</rw/gone; rm /rw/gone
        while :; do eval \"$(cat /in)\" >/out 2>&1 || :; done) >/dev/null 2>&1 &";
    sh(&parent, holder);
    let step = |sandbox: &Sandbox, word: &str| {
        let script = format!(
            "read n <&3; for fd in 4 5 6; do echo {word} >&$fd; done; read w <&7; echo $n $w; cat /cow/own"
        );
        sh(sandbox, &format!("echo '{script}' >/in; cat /out"))
    };
    assert_eq!(step(&parent, "a"), "1 a\na");

    let snapshot = parent.snapshot(host.dir.path().join("snapshot")).unwrap();
    let child = parent.fork(1).unwrap().remove(0);
    assert_eq!(step(&child, "b"), "2 b\na\nb");
    assert_eq!(host.read("log"), "a\nb\n");
    parent.pause().unwrap();
    parent.resume().unwrap();
    assert_eq!(step(&parent, "c"), "2 c\na\nc");
    assert!(!host.path("own").exists() && !host.path("gone").exists());

    let refusal = |options: &Options| Sandbox::restore(&snapshot, options).unwrap_err().to_string();
    assert!(refusal(&jailed()).contains("has a mount at /cow:cow"), "{}", refusal(&jailed()));
    let away = host.dir.path().join("away");
    fs::rename(host.path(""), &away).unwrap();
    assert!(refusal(&options).contains("folder, which is mounted at /rw, has gone"), "{}", refusal(&options));
    fs::rename(&away, host.path("")).unwrap();
    assert_eq!(step(&Sandbox::restore(&snapshot, &options).unwrap(), "d"), "2 d\na\nd");
    assert_eq!(host.read("log"), "a\nd\n");

    fs::remove_dir_all(host.path("")).unwrap();
    assert!(sh(&parent, "sleep 1; ls /rw 2>&1 || cat /cow/own").ends_with("Stale file handle\na\nc"));
    fs::create_dir_all(host.path("cloned")).unwrap();
    assert_eq!(sh(&parent, "sleep 1; ls /rw"), "cloned");
}
