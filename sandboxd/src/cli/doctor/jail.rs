//! Checks a running VM's jail by what the kernel says of its process, and not by what the process says of itself.

use std::fs;
use std::path::{Path, PathBuf};

use super::host::field;
use crate::cli::Failure;
use crate::error::Doing;
use crate::{Error, Protection};

/// A line that each jailed thread has in its `status` file.
struct Mark {
    field: &'static str,
    value: &'static str,
    /// Describes a thread that lacks the line.
    otherwise: &'static str,
}

const MARKS: [Mark; 3] = [
    Mark { field: "Seccomp", value: "2", otherwise: "has no seccomp filter" },
    Mark { field: "NoNewPrivs", value: "1", otherwise: "may gain privileges" },
    Mark { field: "CapPrm", value: "0000000000000000", otherwise: "has capabilities" },
];

/// Checks this process's one worker, for each protection that is not known to be `missing`.
pub(super) fn check_only_worker(missing: &[Protection]) -> Result<(), Failure> {
    let worker = find_worker()?;
    let threads = worker.join("task");
    for thread in fs::read_dir(&threads).on("read", &threads)? {
        check_thread(&read(&thread?.path().join("status"))?)?;
    }
    if !missing.contains(&Protection::Namespaces) {
        let mounts = read(&worker.join("mountinfo"))?.lines().count();
        if mounts != 1 {
            return Err(format!("the VM's process sees {mounts} mounts, and not only an empty root").into());
        }
    }
    if !missing.contains(&Protection::Cgroup) {
        check_limits(&worker, missing)?;
    }
    Ok(())
}

fn check_thread(status: &str) -> Result<(), String> {
    for mark in MARKS {
        if field(status, mark.field) != Some(mark.value) {
            let name = field(status, "Name").unwrap_or_default();
            return Err(format!("the VM's thread {name:?} {}", mark.otherwise));
        }
    }
    Ok(())
}

fn check_limits(worker: &Path, missing: &[Protection]) -> Result<(), Failure> {
    let listed = read(&worker.join("cgroup"))?;
    let relative = listed.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let cgroup = Path::new("/sys/fs/cgroup").join(relative);
    for (limit, file) in [
        (Protection::CpuLimit, "cpu.max"),
        (Protection::MemoryLimit, "memory.max"),
        (Protection::TaskLimit, "pids.max"),
    ] {
        if !missing.contains(&limit) && read(&cgroup.join(file))?.starts_with("max") {
            return Err(format!("the VM's cgroup has no limit in {file}").into());
        }
    }
    Ok(())
}

/// The worker's directory in /proc. A worker is a child of a zygote, which is a child of this process.
fn find_worker() -> Result<PathBuf, Failure> {
    let parent_of = |process: &Path| {
        let status = fs::read_to_string(process.join("status")).ok()?;
        Some(Path::new("/proc").join(field(&status, "PPid")?))
    };
    let own = fs::canonicalize("/proc/self").doing("find this process in /proc")?;
    for entry in fs::read_dir("/proc").doing("list /proc")?.flatten() {
        let process = entry.path();
        if parent_of(&process).and_then(|zygote| parent_of(&zygote)).as_ref() == Some(&own) {
            return Ok(process);
        }
    }
    Err("cannot check the VM's process, as /proc hides it; if /proc has `hidepid`, run this as root".into())
}

fn read(path: &Path) -> Result<String, Error> {
    fs::read_to_string(path).on("read", path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_lacks_a_part_of_the_jail_is_named_with_that_part() {
        let jailed = "Name:\tvmm-vcpu0\nCapPrm:\t0000000000000000\nNoNewPrivs:\t1\nSeccomp:\t2\n";
        check_thread(jailed).unwrap();
        for (line, changed, cause) in [
            ("Seccomp:\t2", "Seccomp:\t0", "has no seccomp filter"),
            ("NoNewPrivs:\t1", "NoNewPrivs:\t0", "may gain privileges"),
            ("0000000000000000", "0000000000200000", "has capabilities"),
        ] {
            let refusal = check_thread(&jailed.replace(line, changed)).unwrap_err();
            assert_eq!(refusal, format!("the VM's thread \"vmm-vcpu0\" {cause}"));
        }
    }
}
