//! Keeps the guest usable when its memory runs out.
//!
//! The kernel kills the largest process, which is enough if that process is large. Among many small processes a
//! kill frees next to nothing, and the largest is a template's server or the command that has just started.

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

use crate::boot::WORKLOAD;
use crate::{lock, usage};

/// The kernel kills a server only if nothing else is left, or if that one process has 90% of the memory.
/// With -1000, a server that leaks would make the kernel panic.
pub const SERVER_OOM_SCORE: &str = "-900";

/// With less than this available, a program spends its time reading its own code from the disk again.
const SHORT_BYTES: u64 = 8 << 20;
/// Once the agent kills, it goes on until this much is available.
const ENOUGH_BYTES: u64 = 16 << 20;
/// Fewer processes than this are left to the kernel.
const MANY_PROCESSES: usize = 16;
/// About what a process costs in page tables and other memory of the kernel.
const KERNEL_PAGES_PER_PROCESS: u64 = 16;
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// How many commands the agent has killed for their memory.
static OWN_KILLS: AtomicU64 = AtomicU64::new(0);
/// Held while room is made, so that two requests do not each kill a command for the same shortage.
static MAKING_ROOM: Mutex<()> = Mutex::new(());

/// A command and its descendants, apart from any servers among them.
struct Candidate {
    cgroup: PathBuf,
    processes: usize,
    pages: u64,
}

/// A count that grows whenever the kernel or the agent kills for lack of memory.
pub fn oom_kills() -> u64 {
    let counters = fs::read_to_string("/proc/vmstat").unwrap_or_default();
    let count = counters.split_once("\noom_kill ").and_then(|(_, rest)| rest.lines().next()?.parse().ok());
    count.unwrap_or(0) + OWN_KILLS.load(Ordering::SeqCst)
}

/// If many processes have used up the memory, kills whole commands, the largest first, until a new one can run.
pub fn make_room() {
    // The usual case costs one system call.
    let system = rustix::system::sysinfo();
    if system.freeram > system.totalram / 8 {
        return;
    }
    let _making_room = lock(&MAKING_ROOM);
    if has_available(SHORT_BYTES) {
        return;
    }
    let mut candidates = candidates();
    candidates.sort_by_key(|candidate| Reverse(candidate.pages));
    let mut processes: usize = candidates.iter().map(|candidate| candidate.processes).sum();
    for candidate in candidates {
        if processes < MANY_PROCESSES || has_available(ENOUGH_BYTES) {
            return;
        }
        OWN_KILLS.fetch_add(1, Ordering::SeqCst);
        kill_and_wait(&candidate.cgroup);
        processes -= candidate.processes;
    }
}

/// True if it cannot be measured, so that nothing is killed on a guess.
fn has_available(bytes: u64) -> bool {
    let Ok(usage) = usage::measure() else { return true };
    usage.memory_total - usage.memory_used >= bytes
}

fn candidates() -> Vec<Candidate> {
    let mut candidates = Vec::new();
    for entry in fs::read_dir(WORKLOAD).into_iter().flatten().flatten() {
        let cgroup = entry.path();
        let pids = killable_processes(&cgroup);
        if !pids.is_empty() {
            let pages =
                pids.iter().map(|&pid| private_pages(pid).unwrap_or(0) + KERNEL_PAGES_PER_PROCESS).sum();
            candidates.push(Candidate { cgroup, processes: pids.len(), pages });
        }
    }
    candidates
}

/// The cgroup's processes, apart from those that the OOM killer has been told to spare.
fn killable_processes(cgroup: &Path) -> Vec<Pid> {
    let listed = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    let is_killable = |pid: &&str| {
        fs::read_to_string(format!("/proc/{pid}/oom_score_adj")).is_ok_and(|score| !score.starts_with('-'))
    };
    listed.lines().filter(is_killable).filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
}

/// The resident pages that belong to no file. `None` if the process has ended.
fn private_pages(pid: Pid) -> Option<u64> {
    let sizes = fs::read_to_string(format!("/proc/{}/statm", pid.as_raw_pid())).ok()?;
    let mut sizes = sizes.split(' ').skip(1);
    let resident: u64 = sizes.next()?.parse().ok()?;
    let of_files: u64 = sizes.next()?.parse().ok()?;
    Some(resident.saturating_sub(of_files))
}

/// `cgroup.kill` would also end a server. Processes may fork meanwhile, so this repeats until none is left.
fn kill_and_wait(cgroup: &Path) {
    let start = Instant::now();
    loop {
        let pids = killable_processes(cgroup);
        for &pid in &pids {
            // The process may have just ended.
            let _ = rustix::process::kill_process(pid, Signal::KILL);
        }
        if pids.is_empty() || start.elapsed() > EXIT_TIMEOUT {
            return;
        }
        thread::sleep(EXIT_POLL_INTERVAL);
    }
}
