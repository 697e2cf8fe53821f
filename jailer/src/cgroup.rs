//! Limits on a process's CPU, memory and tasks, by cgroup v2.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Error, Protection};

const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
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
    /// Returns `None` if the cgroup cannot be taken over, or has none of the controllers `cpu`, `memory` and `pids`.
    pub fn claim() -> Option<Self> {
        let listed = fs::read_to_string("/proc/self/cgroup").ok()?;
        let relative = listed.lines().find_map(|line| line.strip_prefix("0::/"))?;
        let own = Path::new("/sys/fs/cgroup").join(relative);
        let dir = if own.ends_with(OWN_LEAF) { own.parent()? } else { &own };
        let offered = fs::read_to_string(dir.join("cgroup.controllers")).ok()?;
        let wanted: Vec<_> = offered.split_whitespace().filter(|name| CONTROLLERS.contains(name)).collect();
        if wanted.is_empty() {
            return None;
        }
        vacate(dir).ok()?;
        // One at a time, as the kernel may refuse one alone: `cpu`, on a host with real-time processes.
        let mut has_any = false;
        for name in wanted {
            has_any |= fs::write(dir.join("cgroup.subtree_control"), format!("+{name}")).is_ok();
        }
        if !has_any {
            return None;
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

/// Leaves `dir` with no process, by moving this one into a child cgroup. Fails if other processes are in `dir` too.
///
/// With a process in `dir` the kernel would still enable `cpu` and `pids`, but then let no process into a child.
fn vacate(dir: &Path) -> io::Result<()> {
    // Only the root has no type, and it may hold processes.
    if !dir.join("cgroup.type").exists() {
        return Ok(());
    }
    let members = fs::read_to_string(dir.join("cgroup.procs"))?;
    if members.is_empty() {
        return Ok(());
    }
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
    missing_limits: Vec<Protection>,
}

impl Cgroup {
    /// Takes over the cgroup at `path`, and sets each limit that it has the controller for.
    #[doc(hidden)]
    pub fn open(path: &Path, limits: Limits) -> io::Result<Self> {
        // Made before the limits are written, so that a failure removes the directory.
        let mut cgroup =
            Self { handle: File::open(path)?, path: path.to_owned(), missing_limits: Vec::new() };
        let quota = u64::from(limits.cpu_percent) * PERIOD_MICROSECONDS / 100;
        cgroup.set(Protection::CpuLimit, "cpu.max", &format!("{quota} {PERIOD_MICROSECONDS}"))?;
        cgroup.set(Protection::MemoryLimit, "memory.max", &limits.memory.to_string())?;
        cgroup.set(Protection::TaskLimit, "pids.max", &limits.tasks.to_string())?;
        Ok(cgroup)
    }

    fn set(&mut self, limit: Protection, file: &str, value: &str) -> io::Result<()> {
        match File::options().write(true).open(self.path.join(file)) {
            Ok(mut file) => file.write_all(value.as_bytes()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.missing_limits.push(limit);
                Ok(())
            }
            Err(error) => Err(error),
        }
    }

    /// The limits that do not apply, as the cgroup lacks their controllers.
    pub fn missing_limits(&self) -> &[Protection] {
        &self.missing_limits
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limits_that_have_controllers_are_set_and_the_other_is_named() {
        let dir = std::env::temp_dir().join(format!("jailer-cgroup-{}", std::process::id()));
        fs::create_dir_all(&dir).unwrap();
        for file in ["memory.max", "pids.max"] {
            fs::write(dir.join(file), "").unwrap();
        }
        let cgroup = Cgroup::open(&dir, Limits { cpu_percent: 150, memory: 4096, tasks: 7 }).unwrap();
        assert_eq!(cgroup.missing_limits(), [Protection::CpuLimit]);
        assert_eq!(fs::read_to_string(dir.join("memory.max")).unwrap(), "4096");
        assert_eq!(fs::read_to_string(dir.join("pids.max")).unwrap(), "7");
        fs::remove_dir_all(dir).unwrap();
    }
}
