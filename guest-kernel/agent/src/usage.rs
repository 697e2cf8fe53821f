//! How much CPU, memory and disk the guest uses.

use std::fs;
use std::io;
use std::time::Duration;

use guest_protocol::wire::Usage;

pub fn measure() -> io::Result<Usage> {
    let memory = fs::read_to_string("/proc/meminfo")?;
    let uptime = fs::read_to_string("/proc/uptime")?;
    let bytes = |name: &str| {
        let line = memory.lines().find_map(|line| line.strip_prefix(name));
        let kib = line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok());
        kib.unwrap_or(0) << 10
    };
    let mut times = uptime
        .split_whitespace()
        .filter_map(|seconds| Duration::try_from_secs_f64(seconds.parse().ok()?).ok());
    let disk = rustix::fs::statvfs("/")?;
    let disk_used = (disk.f_blocks - disk.f_bfree) * disk.f_bsize;
    Ok(Usage {
        uptime: times.next().unwrap_or_default(),
        idle: times.next().unwrap_or_default(),
        memory_total: bytes("MemTotal:"),
        memory_used: bytes("MemTotal:").saturating_sub(bytes("MemAvailable:")),
        memory_cached: bytes("Cached:"),
        disk_total: disk_used + disk.f_bavail * disk.f_bsize,
        disk_used,
    })
}
