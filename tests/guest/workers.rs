//! The process jail, seen from outside through /proc.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal, kill_process};
use sandboxd::{Protection, Sandbox};

use crate::fixtures::*;

const CANARY: &str = "canary-7f3a9c";

/// Processes are named by their directories in /proc. The oldest child comes first.
pub fn children(process: &Path) -> Vec<PathBuf> {
    let threads = fs::read_dir(process.join("task")).unwrap();
    // A thread may end while we look.
    let lists: String =
        threads.flat_map(|thread| fs::read_to_string(thread?.path().join("children"))).collect();
    lists.split_whitespace().map(|pid| Path::new("/proc").join(pid)).collect()
}

pub fn grandchildren(process: &Path) -> Vec<PathBuf> {
    children(process).iter().flat_map(|child| children(child)).collect()
}

/// The children of this process's zygote, oldest first.
pub fn workers() -> Vec<PathBuf> {
    grandchildren("/proc/self".as_ref())
}

pub fn pid_of(process: &Path) -> Pid {
    Pid::from_raw(process.file_name().unwrap().to_str().unwrap().parse().unwrap()).unwrap()
}

pub fn kill(process: &Path) {
    kill_process(pid_of(process), Signal::KILL).unwrap();
}

/// Searches all of a process's private writable memory.
fn memory_contains(process: &Path, needle: &str) -> bool {
    let maps = fs::read_to_string(process.join("maps")).unwrap();
    let memory = File::open(process.join("mem")).unwrap();
    maps.lines().filter(|line| line.contains(" rw-p ")).any(|line| {
        let range = mapped_range(line).unwrap();
        let mut bytes = vec![0; (range.end - range.start).try_into().unwrap()];
        memory.read_exact_at(&mut bytes, range.start).is_ok()
            && memchr::memmem::find(&bytes, needle.as_bytes()).is_some()
    })
}

#[derive(PartialEq)]
struct FileId {
    device: u64,
    inode: u64,
}

impl FileId {
    fn of(path: &Path) -> Self {
        let file = fs::metadata(path).unwrap();
        Self { device: file.dev(), inode: file.ino() }
    }
}

#[test]
fn a_worker_has_nothing_of_ours_and_its_death_harms_no_other() {
    // As root of a user namespace, any user may look into the workers.
    in_own_process(&[&format!("SECRET={CANARY}"), "unshare", "--map-root-user"], || {
        let dir = tempfile::tempdir().unwrap();
        let options = small().isolation(PROCESS_ISOLATION.clone());
        let first = sandbox(&options);
        sh(&first, "echo guest-words-51 >/file; sync");
        let snapshot = first.snapshot(dir.path().join("s")).unwrap();
        let second = Sandbox::restore(&snapshot, &options).unwrap();
        assert!(!second.missing_protections().contains(&Protection::Namespaces));
        let [one, two] = &workers()[..] else { panic!("{:?}", workers()) };

        for task in fs::read_dir(two.join("task")).unwrap() {
            let status = fs::read_to_string(task.unwrap().path().join("status")).unwrap();
            for line in
                ["CapPrm:\t0000000000000000", "CapEff:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"]
            {
                assert!(status.contains(line), "{line} in {status}");
            }
        }
        assert!(process_status(one, "FDSize") >= 512, "its table of descriptors need not grow");
        assert_eq!(fs::read_dir(two.join("root")).unwrap().count(), 0);
        assert_eq!(fs::read_to_string(two.join("mountinfo")).unwrap().lines().count(), 1);
        for kind in ["cgroup", "ipc", "mnt", "net", "pid", "user", "uts"] {
            let namespace = |process: &Path| fs::read_link(process.join("ns").join(kind)).unwrap();
            let ours = namespace("/proc/self".as_ref());
            assert_ne!(namespace(one), ours, "{kind}");
            assert_ne!(namespace(two), ours, "{kind}");
            assert_ne!(namespace(one), namespace(two), "{kind}");
        }

        let published = Vec::from_iter(paths_in(snapshot.dir()).iter().map(|path| FileId::of(path)));
        let descriptors = [one, two].into_iter().flat_map(|worker| paths_in(worker.join("fd")));
        let to_layers = descriptors.filter(|descriptor| published.contains(&FileId::of(descriptor)));
        // The symlink's own mode tells how the file was opened.
        let modes: Vec<_> =
            to_layers.map(|descriptor| descriptor.symlink_metadata().unwrap().mode()).collect();
        assert!(modes.len() >= 3 && modes.iter().all(|mode| mode & 0o200 == 0), "{modes:?}");

        assert!(memory_contains("/proc/self".as_ref(), CANARY), "the search works");
        assert!(memory_contains(one, "guest-words-51"), "the search works in a worker");
        assert!(!memory_contains(one, CANARY));
        assert!(fs::read(one.join("environ")).unwrap().is_empty());

        kill(one);
        let error = first.output(shell("true")).unwrap_err().to_string();
        assert!(error.contains("worker has died"), "{error}");
        kill(&children("/proc/self".as_ref())[0]);
        assert_eq!(sh(&second, "cat /file"), "guest-words-51");
        assert_eq!(sh(&sandbox(&options), "echo new zygote"), "new zygote");
    });
}

#[test]
fn a_worker_is_limited_by_a_cgroup_or_that_is_named_as_missing() {
    in_own_process(&[], || {
        let sandbox = sandbox(&small().isolation(PROCESS_ISOLATION.clone()));
        let listed = fs::read_to_string(workers()[0].join("cgroup")).unwrap();
        let must_have =
            rustix::process::geteuid().is_root() && std::env::var_os("SANDBOXD_EMULATED").is_some();
        if sandbox.missing_protections().contains(&Protection::Cgroup) {
            assert!(!must_have && !listed.contains("sandboxd-"), "{listed}");
            return;
        }
        let cgroup = Path::new("/sys/fs/cgroup").join(listed.trim().rsplit_once("0::/").unwrap().1);
        let limit = |name| fs::read_to_string(cgroup.join(name)).unwrap();
        if must_have || !sandbox.missing_protections().contains(&Protection::CpuLimit) {
            assert_eq!(limit("cpu.max"), "150000 100000\n");
        }
        assert_eq!(limit("memory.max"), format!("{}\n", 513 << 20));
        assert_eq!(limit("pids.max"), "7\n");
        drop(sandbox);
        assert!(!cgroup.exists());
    });
}
