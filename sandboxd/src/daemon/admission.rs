//! Refuses a sandbox for which the tenant or the host has no room, before anything is spent on it.

use std::collections::BTreeMap;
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

/// A line of /proc/meminfo.
fn host_memory_mib(field: &str) -> Option<u64> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    Some(text.split_once(field)?.1.split_whitespace().next()?.parse::<u64>().ok()? >> 10)
}

impl SandboxRecord {
    /// What it counts for against quotas: sandboxes, vCPUs and MiB of memory.
    fn uses(&self) -> [u64; 3] {
        let held = |size: u32| u64::from(size) * u64::from(self.in_memory());
        [(self.state != State::Lost).into(), held(self.cpus), held(self.memory_mib)]
    }
}

pub(super) fn add(sum: &mut [u64; 3], more: [u64; 3]) {
    *sum = std::array::from_fn(|index| sum[index].saturating_add(more[index]));
}

impl Daemon {
    pub(super) fn admit(&self, record: &SandboxRecord) -> Result<Ticket<'_>> {
        let (cpus, memory_mib) = (record.cpus.into(), record.memory_mib.into());
        let claim = Claim { tenant: record.tenant.clone(), cpus, memory_mib, is_build: false };
        // The node that a sandbox has just left may still be counting it.
        let elsewhere = if record.resume_as.is_some() { [0; 3] } else { self.use_elsewhere(&record.tenant) };
        self.admit_beside(&record.id, claim, elsewhere)
    }

    pub(super) fn admit_claim(&self, id: &str, new: Claim) -> Result<Ticket<'_>> {
        let elsewhere = self.use_elsewhere(&new.tenant);
        self.admit_beside(id, new, elsewhere)
    }

    /// `tenants` is what the tenant has on other nodes.
    fn admit_beside(&self, id: &str, new: Claim, mut tenants: [u64; 3]) -> Result<Ticket<'_>> {
        let mut starting = lock(&self.starting);
        Kind::Capacity.unless(!self.stopping.load(Ordering::SeqCst), || "the daemon is stopping".into())?;
        let mut committed = 0;
        let mut count = |tenant: &str, uses: [u64; 3]| {
            committed += uses[2];
            if tenant == new.tenant {
                add(&mut tenants, uses);
            }
        };
        starting
            .values()
            .chain([&new])
            .for_each(|claim| count(&claim.tenant, [1, claim.cpus, claim.memory_mib]));
        self.sandboxes.each(|other| {
            if other.id != id && !starting.contains_key(&other.id) {
                count(&other.tenant, other.uses());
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
        let free = host_memory_mib("MemAvailable:").unwrap_or(u64::MAX);
        Kind::Capacity
            .unless(free >= needed, || format!("this host is short of memory: {free} MiB is free"))?;
        self.check_disk()?;
        starting.insert(id.into(), new);
        Ok(Ticket { daemon: self, id: id.into() })
    }

    pub(super) fn use_by_tenant(&self) -> BTreeMap<String, [u64; 3]> {
        let mut all = BTreeMap::<String, _>::new();
        self.sandboxes.each(|record| add(all.entry(record.tenant.clone()).or_default(), record.uses()));
        all
    }

    /// The most memory that one more sandbox may have, and what the host's load is measured against.
    pub(super) fn room_and_capacity_mib(&self, used_mib: u64) -> (u64, u64) {
        let free = host_memory_mib("MemAvailable:").unwrap_or(u64::MAX);
        let is_short =
            free < self.settings.reserve_memory_mib.saturating_add(FIRST_MIB) || self.check_disk().is_err();
        let most = self.settings.max_memory_mib;
        let room = most.map_or(u32::MAX.into(), |most| most.saturating_sub(used_mib));
        (if is_short { 0 } else { room }, most.or_else(|| host_memory_mib("MemTotal:")).unwrap_or(0))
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
