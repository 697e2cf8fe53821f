//! Limits on a process's CPU, memory and tasks, by cgroup v2.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::Error;

const CONTROLLERS: &str = "+cpu +memory +pids";
const PREFIX: &str = "sandboxd-";
/// The child cgroup that this process moves into: a cgroup cannot both hold processes and limit children.
const OWN_LEAF: &str = "main";
const PERIOD_MICROSECONDS: u64 = 100_000;

/// The most that one cgroup may use.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// CPU time, in hundredths of a CPU.
    pub cpu_percent: u32,
    /// Memory, in bytes, including kernel memory and the page cache.
    pub memory: u64,
    /// The number of threads.
    pub tasks: u32,
}

/// The cgroup in which this process can create cgroups with limits.
#[derive(Debug)]
pub struct Cgroups(PathBuf);

impl Cgroups {
    /// Takes over this process's cgroup, which must be the root or be delegated to it alone, as by
    /// systemd's `Delegate=yes`. Call it before starting other processes.
    ///
    /// Returns `None` if the cgroup cannot be taken over, or lacks a controller.
    pub fn claim() -> Option<Self> {
        let listed = fs::read_to_string("/proc/self/cgroup").ok()?;
        let relative = listed.lines().find_map(|line| line.strip_prefix("0::/"))?;
        let own = Path::new("/sys/fs/cgroup").join(relative);
        let dir = if own.ends_with(OWN_LEAF) { own.parent()? } else { &own };
        if !offers_controllers(dir) {
            return None;
        }
        if enable_controllers(dir).is_err() {
            move_into_leaf(dir).ok()?;
            enable_controllers(dir).ok()?;
        }
        remove_orphans(dir);
        Some(Self(dir.to_owned()))
    }

    /// Makes a cgroup that is removed when dropped, if it is empty by then.
    pub fn create(&self, limits: Limits) -> Result<Cgroup, Error> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        loop {
            let number = NEXT.fetch_add(1, Ordering::Relaxed);
            let path = self.0.join(format!("{PREFIX}{}-{number}", std::process::id()));
            match fs::create_dir(&path).and_then(|()| Cgroup::open(&path, limits)) {
                // An earlier process with this ID has left a cgroup that is still in use.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                created => return created.map_err(Error::during("make a cgroup")),
            }
        }
    }
}

fn offers_controllers(dir: &Path) -> bool {
    let Ok(offered) = fs::read_to_string(dir.join("cgroup.controllers")) else { return false };
    let mut wanted = CONTROLLERS.split(' ').map(|word| word.trim_start_matches('+'));
    wanted.all(|controller| offered.split_whitespace().any(|name| name == controller))
}

fn enable_controllers(dir: &Path) -> io::Result<()> {
    fs::write(dir.join("cgroup.subtree_control"), CONTROLLERS)
}

/// Moves this process from `dir` into a child cgroup, unless other processes are in `dir` too.
fn move_into_leaf(dir: &Path) -> io::Result<()> {
    let members = fs::read_to_string(dir.join("cgroup.procs"))?;
    if members.trim() != std::process::id().to_string() {
        return Err(io::Error::other("the cgroup has other processes"));
    }
    let leaf = dir.join(OWN_LEAF);
    fs::create_dir_all(&leaf)?;
    fs::write(leaf.join("cgroup.procs"), "0")
}

/// Removes the cgroups whose creator was killed. The kernel refuses to remove a cgroup that is in use.
fn remove_orphans(dir: &Path) {
    let Ok(entries) = fs::read_dir(dir) else { return };
    for entry in entries.flatten() {
        let name = entry.file_name();
        let Some(suffix) = name.to_str().and_then(|name| name.strip_prefix(PREFIX)) else { continue };
        if let Some((pid, _number)) = suffix.split_once('-')
            && !Path::new("/proc").join(pid).exists()
        {
            let _ = fs::remove_dir(entry.path());
        }
    }
}

/// One cgroup with limits.
#[derive(Debug)]
pub struct Cgroup {
    path: PathBuf,
    handle: File,
}

impl Cgroup {
    /// Takes over the cgroup at `path`, and sets its limits.
    #[doc(hidden)]
    pub fn open(path: &Path, limits: Limits) -> io::Result<Self> {
        // Made before the limits are written, so that a failure removes the directory.
        let cgroup = Self { handle: File::open(path)?, path: path.to_owned() };
        let quota = u64::from(limits.cpu_percent) * PERIOD_MICROSECONDS / 100;
        fs::write(path.join("cpu.max"), format!("{quota} {PERIOD_MICROSECONDS}"))?;
        fs::write(path.join("memory.max"), limits.memory.to_string())?;
        fs::write(path.join("pids.max"), limits.tasks.to_string())?;
        Ok(cgroup)
    }

    /// The cgroup's directory.
    #[doc(hidden)]
    pub fn path(&self) -> &Path {
        &self.path
    }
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
