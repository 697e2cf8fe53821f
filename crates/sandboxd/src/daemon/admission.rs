//! Refuses a sandbox for which the tenant or the host has no room, before anything is spent on it.

use std::sync::atomic::Ordering;

use super::refusal::{Kind, Result};
use super::{Daemon, SandboxRecord, State};
use crate::error::Doing;
use crate::lock;

/// What a sandbox is assumed to need at once. Guests get their memory only as they touch it.
const FIRST_MIB: u64 = 32;

/// Counts a sandbox against the limits while it starts.
pub(super) struct Ticket<'a> {
    daemon: &'a Daemon,
    id: String,
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        lock(&self.daemon.starting).remove(&self.id);
    }
}

fn available_memory_mib() -> Option<u64> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    Some(text.split_once("MemAvailable:")?.1.split_whitespace().next()?.parse::<u64>().ok()? >> 10)
}

impl Daemon {
    pub(super) fn admit(&self, new: &SandboxRecord) -> Result<Ticket<'_>> {
        let mut starting = lock(&self.starting);
        Kind::Capacity.unless(!self.stopping.load(Ordering::SeqCst), || "the daemon is stopping".into())?;
        let stored = self.sandboxes.filter(|other| other.id != new.id && other.state != State::Lost);
        let stored = stored
            .iter()
            .filter(|other| !starting.contains_key(&other.id))
            .map(|other| (&**other, other.in_memory()));
        let (mut tenants, mut committed) = ([0; 3], 0);
        for (record, in_memory) in stored.chain(starting.values().chain([new]).map(|record| (record, true))) {
            let [cpus, memory] =
                [record.cpus, record.memory_mib].map(|size| u64::from(size) * u64::from(in_memory));
            committed += memory;
            if record.tenant == new.tenant {
                tenants = [tenants[0] + 1, tenants[1] + cpus, tenants[2] + memory];
            }
        }
        let quotas = self.quotas(&new.tenant);
        let limits =
            [(quotas.sandboxes, "sandboxes"), (quotas.cpus, "vCPUs"), (quotas.memory_mib, "MiB of memory")];
        for (used, (most, what)) in tenants.into_iter().zip(limits) {
            Kind::Quota.unless(used <= most, || format!("this would go over the quota of {most} {what}"))?;
        }
        let most = self.settings.max_memory_mib.unwrap_or(u64::MAX);
        Kind::Capacity
            .unless(committed <= most, || format!("this host gives out at most {most} MiB of memory"))?;
        let needed = self.settings.reserve_memory_mib.saturating_add(FIRST_MIB * (starting.len() as u64 + 1));
        let free = available_memory_mib().unwrap_or(u64::MAX);
        Kind::Capacity
            .unless(free >= needed, || format!("this host is short of memory: {free} MiB is free"))?;
        self.check_disk()?;
        starting.insert(new.id.clone(), new.clone());
        Ok(Ticket { daemon: self, id: new.id.clone() })
    }

    /// The reserve is left for the running sandboxes' writes and suspends.
    pub(super) fn check_disk(&self) -> Result<()> {
        let disk = rustix::fs::statvfs(&self.dir).on("measure", &self.dir)?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize) >> 20;
        Kind::Capacity.unless(free >= self.settings.reserve_disk_mib, || {
            format!("this host is short of disk: {free} MiB is free")
        })
    }
}
