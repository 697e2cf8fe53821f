//! Limits on a process's CPU, memory and tasks, by cgroup v2.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::Error;

const CONTROLLERS: &str = "+cpu +memory +pids";
const PREFIX: &str = "sandboxd-";
/// Where this process goes, as a cgroup cannot both hold processes and limit its children.
const OWN_LEAF: &str = "main";
const PERIOD_MICROSECONDS: u64 = 100_000;

/// The most that one cgroup may use.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// CPU time, in hundredths of a CPU.
    pub cpu_percent: u32,
    /// Memory, in bytes, the kernel's and the page cache's included.
    pub memory: u64,
    /// Threads.
    pub tasks: u32,
}

/// The cgroup in which this process can make limited ones.
#[derive(Debug)]
pub struct Cgroups(PathBuf);

impl Cgroups {
    /// Takes over this process's cgroup, which must be the root or be delegated to it alone, as by
    /// systemd's `Delegate=yes`. Call it before starting other processes.
    pub fn claim() -> Option<Self> {
        let listed = fs::read_to_string("/proc/self/cgroup").ok()?;
        let own =
            Path::new("/sys/fs/cgroup").join(listed.lines().find_map(|line| line.strip_prefix("0::/"))?);
        let dir = if own.ends_with(OWN_LEAF) { own.parent()? } else { &own };
        let enable = || fs::write(dir.join("cgroup.subtree_control"), CONTROLLERS);
        let offered = fs::read_to_string(dir.join("cgroup.controllers")).ok()?;
        CONTROLLERS
            .split(' ')
            .try_for_each(|wanted| offered.split_whitespace().find(|&name| name == &wanted[1..]).map(drop))?;
        if enable().is_err() {
            let alone =
                fs::read_to_string(dir.join("cgroup.procs")).ok()?.trim() == std::process::id().to_string();
            let leaf = Some(dir.join(OWN_LEAF)).filter(|_| alone)?;
            fs::create_dir_all(&leaf)
                .and_then(|()| fs::write(leaf.join("cgroup.procs"), "0"))
                .and_then(|()| enable())
                .ok()?;
        }
        remove_orphans(dir);
        Some(Self(dir.to_owned()))
    }

    /// Makes a cgroup that is removed when dropped, if it is empty by then.
    pub fn create(&self, limits: Limits) -> Result<Cgroup, Error> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let path =
            self.0.join(format!("{PREFIX}{}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed)));
        let create = || {
            fs::create_dir_all(&path)?;
            let cgroup = Cgroup { handle: File::open(&path)?, path: path.clone() };
            let quota = u64::from(limits.cpu_percent) * PERIOD_MICROSECONDS / 100;
            fs::write(path.join("cpu.max"), format!("{quota} {PERIOD_MICROSECONDS}"))?;
            fs::write(path.join("memory.max"), limits.memory.to_string())?;
            fs::write(path.join("pids.max"), limits.tasks.to_string())?;
            io::Result::Ok(cgroup)
        };
        create().map_err(Error::during("make a cgroup"))
    }
}

/// Those of processes that were killed. One that is in use cannot be removed.
fn remove_orphans(dir: &Path) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let owner = name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.split_once('-'));
        if owner.is_some_and(|(pid, _)| !Path::new("/proc").join(pid).exists()) {
            let _ = fs::remove_dir(entry.path());
        }
    }
}

/// One limited cgroup.
#[derive(Debug)]
pub struct Cgroup {
    path: PathBuf,
    handle: File,
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.path);
    }
}
