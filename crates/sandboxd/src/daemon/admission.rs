//! Refuses a sandbox for which the tenant or the host has no room, before anything is spent on it.

use std::sync::atomic::Ordering;

use super::refusal::{Kind, Result};
use super::{Daemon, SandboxRecord, State};
use crate::error::Doing;
use crate::{Options, lock};

/// What a sandbox is assumed to need at once. Guests get their memory only as they touch it.
const FIRST_MIB: u64 = 32;

/// What a sandbox or a build holds.
#[derive(Clone)]
pub(super) struct Claim {
    tenant: String,
    cpus: u64,
    memory_mib: u64,
    /// A stop does not wait for a build.
    pub is_build: bool,
}

impl Claim {
    pub(super) fn of_build(tenant: &str, options: &Options) -> Self {
        Self {
            tenant: tenant.into(),
            cpus: options.cpus.into(),
            memory_mib: options.memory_mib.into(),
            is_build: true,
        }
    }
}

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
    pub(super) fn admit(&self, record: &SandboxRecord) -> Result<Ticket<'_>> {
        let (cpus, memory_mib) = (record.cpus.into(), record.memory_mib.into());
        self.admit_claim(
            &record.id,
            Claim { tenant: record.tenant.clone(), cpus, memory_mib, is_build: false },
        )
    }

    pub(super) fn admit_claim(&self, id: &str, new: Claim) -> Result<Ticket<'_>> {
        let mut starting = lock(&self.starting);
        Kind::Capacity.unless(!self.stopping.load(Ordering::SeqCst), || "the daemon is stopping".into())?;
        let (mut tenants, mut committed) = ([0; 3], 0);
        let mut count = |tenant: &str, cpus: u64, memory_mib: u64| {
            committed += memory_mib;
            if tenant == new.tenant {
                tenants = [tenants[0] + 1, tenants[1] + cpus, tenants[2] + memory_mib];
            }
        };
        starting.values().chain([&new]).for_each(|claim| count(&claim.tenant, claim.cpus, claim.memory_mib));
        self.sandboxes.each(|other| {
            if other.id != id && other.state != State::Lost && !starting.contains_key(&other.id) {
                let held = |size: u32| u64::from(size) * u64::from(other.in_memory());
                count(&other.tenant, held(other.cpus), held(other.memory_mib));
            }
        });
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
        starting.insert(id.into(), new);
        Ok(Ticket { daemon: self, id: id.into() })
    }

    /// The reserve is left for the running sandboxes' writes and suspends.
    pub(crate) fn check_disk(&self) -> Result<()> {
        let disk = rustix::fs::statvfs(&self.dir).on("measure", &self.dir)?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize) >> 20;
        Kind::Capacity.unless(free >= self.settings.reserve_disk_mib, || {
            format!("this host is short of disk: {free} MiB is free")
        })
    }
}
