//! A cgroup for each command, so that a kill reaches the descendants that have left its process group.

use std::fs::{self, File};
use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::boot::WORKLOAD;
use crate::lock;

static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);
/// The cgroups of commands that have ended. Some still hold descendants.
static LEFT_BEHIND: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// A command and all its descendants. Dropping this leaves them running.
pub struct Family {
    cgroup: String,
}

impl Family {
    pub fn new() -> io::Result<Self> {
        // Making and removing a cgroup for each command would add 5% to a restore and its first command.
        if let Some(cgroup) = take_empty_cgroup() {
            return Ok(Self { cgroup });
        }
        let cgroup = format!("{WORKLOAD}/command-{}", NEXT_NUMBER.fetch_add(1, Ordering::Relaxed));
        fs::create_dir(&cgroup)?;
        Ok(Self { cgroup })
    }

    /// A process joins by writing `0` to this file.
    pub fn entrance(&self) -> io::Result<File> {
        File::options().write(true).open(format!("{}/cgroup.procs", self.cgroup))
    }

    pub fn kill(&self) -> io::Result<()> {
        fs::write(format!("{}/cgroup.kill", self.cgroup), "1")
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        lock(&LEFT_BEHIND).push(std::mem::take(&mut self.cgroup));
    }
}

/// Takes one empty cgroup from those that were left behind, and removes the other empty ones.
fn take_empty_cgroup() -> Option<String> {
    let mut left_behind = lock(&LEFT_BEHIND);
    let mut taken = None;
    for cgroup in std::mem::take(&mut *left_behind) {
        // Root may have removed it.
        let Ok(events) = fs::read_to_string(format!("{cgroup}/cgroup.events")) else { continue };
        if events.contains("populated 1") {
            left_behind.push(cgroup);
        } else if taken.is_none() && events.contains("frozen 0") {
            taken = Some(cgroup);
        } else {
            let _ = fs::remove_dir(cgroup);
        }
    }
    taken
}
