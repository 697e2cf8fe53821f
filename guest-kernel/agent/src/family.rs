//! A cgroup for each command, so that a kill reaches the descendants that have left its process group.

use std::fs::{self, File};
use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::boot::WORKLOAD;
use crate::lock;

static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);
/// The cgroups of commands that have ended, which still held a process when we last looked.
static LEFT_BEHIND: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// A command and all its descendants. Dropping this leaves them running.
pub struct Family {
    cgroup: String,
}

impl Family {
    pub fn new() -> io::Result<Self> {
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
        let mut cgroups = lock(&LEFT_BEHIND);
        cgroups.push(std::mem::take(&mut self.cgroup));
        cgroups.retain(|cgroup| {
            fs::remove_dir(cgroup).is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
        });
    }
}
