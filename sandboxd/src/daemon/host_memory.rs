//! How much memory the host has for the daemon. In a pod or a limited service, a cgroup may allow less than the host has.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use crate::text;

const CGROUP_ROOT: &str = "/sys/fs/cgroup";
/// What `memory.stat` counts of the memory that the kernel takes back before it kills.
const RECLAIMABLE: [&str; 3] = ["active_file", "inactive_file", "slab_reclaimable"];

/// This process's cgroup (v2) and all above it. The daemon may later move into a child, which has no limit of its own.
static CGROUPS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let listed = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroups_of(&listed, Path::new(CGROUP_ROOT))
});

/// The memory that can be given out without swapping, and without the kernel killing a process.
pub(super) fn available_mib() -> Option<u64> {
    CGROUPS.iter().filter_map(|cgroup| room_mib(cgroup)).chain(meminfo_mib("MemAvailable:")).min()
}

pub(super) fn total_mib() -> Option<u64> {
    let limits = CGROUPS.iter().filter_map(|cgroup| Some(bytes_in(cgroup, "memory.max")? >> 20));
    limits.chain(meminfo_mib("MemTotal:")).min()
}

fn meminfo_mib(field: &str) -> Option<u64> {
    let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
    Some(text::kib_field(&meminfo, field)? >> 10)
}

/// `listed` is the text of `/proc/self/cgroup`.
fn cgroups_of(listed: &str, root: &Path) -> Vec<PathBuf> {
    let Some(own) = listed.lines().find_map(|line| line.strip_prefix("0::/")) else { return Vec::new() };
    Path::new(own).ancestors().map(|cgroup| root.join(cgroup)).collect()
}

/// `None` for a cgroup with no limit, whose file says `max`.
fn bytes_in(cgroup: &Path, file: &str) -> Option<u64> {
    fs::read_to_string(cgroup.join(file)).ok()?.trim().parse().ok()
}

fn room_mib(cgroup: &Path) -> Option<u64> {
    let limit = bytes_in(cgroup, "memory.max")?;
    let mut used = bytes_in(cgroup, "memory.current")?;
    let statistics = fs::read_to_string(cgroup.join("memory.stat")).ok()?;
    for (name, bytes) in statistics.lines().filter_map(|line| line.split_once(' ')) {
        if RECLAIMABLE.contains(&name) {
            used = used.saturating_sub(bytes.parse().ok()?);
        }
    }
    Some(limit.saturating_sub(used) >> 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_above_the_daemon_counts_and_the_page_cache_is_room_but_shared_memory_is_not() {
        let root = tempfile::tempdir().unwrap();
        let mib = |count: u64| (count << 20).to_string();
        let statistics = format!("file {}\nshmem {}\ninactive_file {}\n", mib(300), mib(100), mib(200));
        for (cgroup, limit) in [("pod/container", "max".into()), ("pod", mib(1000)), ("", mib(4000))] {
            let dir = root.path().join(cgroup);
            fs::create_dir_all(&dir).unwrap();
            fs::write(dir.join("memory.max"), limit + "\n").unwrap();
            fs::write(dir.join("memory.current"), mib(900)).unwrap();
            fs::write(dir.join("memory.stat"), &statistics).unwrap();
        }
        let rooms = |listed| Vec::from_iter(cgroups_of(listed, root.path()).iter().map(|dir| room_mib(dir)));
        assert_eq!(rooms("1:cpu:/old\n0::/pod/container\n"), [None, Some(300), Some(3300)]);
        // A container with a cgroup namespace of its own sees its limit at the root.
        assert_eq!(rooms("0::/\n"), [Some(3300)]);
        assert_eq!(rooms("4:memory:/only/version/one\n"), []);
    }
}
