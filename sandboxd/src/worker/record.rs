//! What a daemon learns of a worker's process, and the record by which a later daemon finds that process again.

use std::fs;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use jailer::{Cgroup, Limits};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags};
use serde::{Deserialize, Serialize};

use super::process::WorkerProcess;

// Fields of /proc/PID/stat, counted from 1. All three are in clock ticks.
const USER_TIME_FIELD: usize = 14;
const SYSTEM_TIME_FIELD: usize = 15;
const START_TIME_FIELD: usize = 22;

/// A process ID means the same only within one boot of the host, and one PID namespace.
static PID_SCOPE: LazyLock<String> = LazyLock::new(|| {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    format!("{} {}", boot.trim(), namespace.display())
});

/// All of this comes from the kernel, and nothing from the worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ProcessRecord {
    scope: String,
    pid: i32,
    /// In clock ticks since the boot. `None` on a host whose /proc hides the worker.
    started: Option<u64>,
    cgroup: Option<PathBuf>,
}

#[derive(Clone, Copy)]
pub(crate) struct ProcessUsage {
    /// Includes the time in the guest.
    pub cpu_time: Duration,
    /// The memory that only this process has.
    pub private_bytes: u64,
}

impl WorkerProcess {
    pub(super) fn record(&self) -> io::Result<ProcessRecord> {
        let pid = self.pid()?;
        let cgroup = self.cgroup.as_ref().map(|cgroup| cgroup.path().to_owned());
        Ok(ProcessRecord { scope: PID_SCOPE.clone(), pid, started: start_time(pid), cgroup })
    }

    fn pid(&self) -> io::Result<i32> {
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", self.pidfd.as_raw_fd()))?;
        let pid = info.lines().find_map(|line| line.strip_prefix("Pid:")?.trim().parse().ok());
        pid.ok_or_else(|| io::Error::other("the kernel does not name the worker's process"))
    }

    /// The memory that only this process has, which the host gets back at its end.
    pub(super) fn private_mib(&self) -> Option<u64> {
        Some(private_bytes(self.pid().ok()?)? >> 20)
    }

    pub(super) fn usage(&self) -> Option<ProcessUsage> {
        let pid = self.pid().ok()?;
        let [user, system] = stat_fields(pid, [USER_TIME_FIELD, SYSTEM_TIME_FIELD])?;
        let cpu_time =
            Duration::from_millis((user + system) * 1000 / rustix::param::clock_ticks_per_second());
        Some(ProcessUsage { cpu_time, private_bytes: private_bytes(pid)? })
    }
}

impl ProcessRecord {
    /// Opens the process that now has the recorded ID, which may be another process than the worker.
    pub(super) fn open_pid(&self) -> io::Result<Option<OwnedFd>> {
        let Some(pid) = Pid::from_raw(self.pid.max(0)).filter(|_| self.scope == *PID_SCOPE) else {
            return Ok(None);
        };
        match rustix::process::pidfd_open(pid, PidfdFlags::empty()) {
            Ok(pidfd) => Ok(Some(pidfd)),
            // The last two mean that a thread has the ID now.
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Whether the process that has the recorded ID started when the worker did, and so is the worker.
    pub(super) fn has_same_start(&self) -> bool {
        self.started.is_some() && start_time(self.pid) == self.started
    }

    /// Takes over the worker's cgroup. The limits are set again, as a service manager may have lifted them.
    pub(super) fn open_cgroup(&self, limits: Limits) -> Option<Cgroup> {
        Cgroup::open(self.cgroup.as_ref()?, limits).ok()
    }

    /// The kernel refuses to remove a cgroup that is in use.
    pub(super) fn remove_cgroup(&self) {
        if let Some(path) = &self.cgroup {
            let _ = fs::remove_dir(path);
        }
    }
}

fn private_bytes(pid: i32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    Some(crate::text::kib_field(&status, "RssAnon:")? << 10)
}

fn start_time(pid: i32) -> Option<u64> {
    let [started] = stat_fields(pid, [START_TIME_FIELD])?;
    Some(started)
}

fn stat_fields<const COUNT: usize>(pid: i32, numbers: [usize; COUNT]) -> Option<[u64; COUNT]> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // The second field is a name in parentheses, which the process chooses.
    let (_, from_third_field) = stat.rsplit_once(") ")?;
    let mut values = [0; COUNT];
    for (value, number) in values.iter_mut().zip(numbers) {
        *value = from_third_field.split(' ').nth(number - 3)?.parse().ok()?;
    }
    Some(values)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_record_is_not_taken_for_a_process_of_another_start_or_another_boot() {
        let mut child = Command::new("sleep").arg("600").spawn().unwrap();
        let pidfd = rustix::process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).unwrap();
        let process = WorkerProcess { pidfd, cgroup: None };
        let record = process.record().unwrap();
        assert!(record.open_pid().unwrap().is_some() && record.has_same_start());
        assert!(!ProcessRecord { started: Some(1), ..record.clone() }.has_same_start());
        assert!(ProcessRecord { scope: "another".into(), ..record.clone() }.open_pid().unwrap().is_none());

        process.kill();
        child.wait().unwrap();
        assert!(record.open_pid().unwrap().is_none());
    }
}
