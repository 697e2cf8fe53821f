//! The process jail, seen from outside through /proc.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal, kill_process};
use sandboxd::{Protection, Sandbox};

use crate::fixtures::*;

const CANARY: &str = "canary-7f3a9c";

pub fn children(process: &Path) -> Vec<PathBuf> {
    let lists = fs::read_dir(process.join("task"))
        .unwrap()
        .flat_map(|task| fs::read_to_string(task?.path().join("children")));
    lists.collect::<String>().split_whitespace().map(|pid| Path::new("/proc").join(pid)).collect()
}

/// The zygote's children, oldest first.
fn workers() -> Vec<PathBuf> {
    children("/proc/self".as_ref()).iter().flat_map(|zygote| children(zygote)).collect()
}

pub fn kill(process: &Path) {
    let pid = process.file_name().unwrap().to_str().unwrap().parse().unwrap();
    kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
}

/// Looks in all of a process's own writable memory.
fn holds(process: &Path, needle: &str) -> bool {
    let (maps, memory) =
        (fs::read_to_string(process.join("maps")).unwrap(), File::open(process.join("mem")).unwrap());
    maps.lines().filter(|line| line.contains(" rw-p ")).any(|line| {
        let [start, end] =
            [0, 1].map(|n| u64::from_str_radix(line.split(['-', ' ']).nth(n).unwrap(), 16).unwrap());
        let mut bytes = vec![0; (end - start).try_into().unwrap()];
        memory.read_exact_at(&mut bytes, start).is_ok()
            && memchr::memmem::find(&bytes, needle.as_bytes()).is_some()
    })
}

#[test]
fn a_worker_has_nothing_of_ours_and_its_death_harms_no_other() {
    // As root of a user namespace, any user may look into the workers.
    alone(&[&format!("SECRET={CANARY}"), "unshare", "--map-root-user"], || {
        let (dir, options) = (tempfile::tempdir().unwrap(), small().isolation(PROCESSES.clone()));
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
        assert_eq!(fs::read_dir(two.join("root")).unwrap().count(), 0);
        assert_eq!(fs::read_to_string(two.join("mountinfo")).unwrap().lines().count(), 1);
        for kind in ["cgroup", "ipc", "mnt", "net", "pid", "user", "uts"] {
            let [ours, a, b] =
                [Path::new("/proc/self"), one, two].map(|p| fs::read_link(p.join("ns").join(kind)).unwrap());
            assert!(ours != a && ours != b && a != b, "{kind}");
        }

        let identity = |path: PathBuf| fs::metadata(path).map(|file| (file.dev(), file.ino())).unwrap();
        let published: Vec<_> =
            fs::read_dir(snapshot.dir()).unwrap().map(|entry| identity(entry.unwrap().path())).collect();
        let descriptors = [one, two].into_iter().flat_map(|worker| fs::read_dir(worker.join("fd")).unwrap());
        let to_layers =
            descriptors.map(|fd| fd.unwrap().path()).filter(|fd| published.contains(&identity(fd.clone())));
        // The link's own mode tells how the file was opened.
        let modes: Vec<_> = to_layers.map(|fd| fd.symlink_metadata().unwrap().mode()).collect();
        assert!(modes.len() >= 3 && modes.iter().all(|mode| mode & 0o200 == 0), "{modes:?}");

        assert!(holds("/proc/self".as_ref(), CANARY) && holds(one, "guest-words-51"), "the search works");
        assert!(!holds(one, CANARY) && fs::read(one.join("environ")).unwrap().is_empty());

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
    alone(&[], || {
        let sandbox = sandbox(&small().isolation(PROCESSES.clone()));
        let listed = fs::read_to_string(workers()[0].join("cgroup")).unwrap();
        if sandbox.missing_protections().contains(&Protection::Cgroup) {
            let must_have =
                rustix::process::geteuid().is_root() && std::env::var_os("SANDBOXD_EMULATED").is_some();
            return assert!(!must_have && !listed.contains("sandboxd-"), "{listed}");
        }
        let cgroup = Path::new("/sys/fs/cgroup").join(listed.trim().rsplit_once("0::/").unwrap().1);
        let limits =
            ["cpu.max", "memory.max", "pids.max"].map(|name| fs::read_to_string(cgroup.join(name)).unwrap());
        assert_eq!(limits, ["150000 100000\n".to_owned(), format!("{}\n", 513 << 20), "7\n".into()]);
        drop(sandbox);
        assert!(!cgroup.exists());
    });
}
