//! Refuses a sandbox or a build for which the tenant or the host has no room, before anything is spent on it.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::host_memory::{available_mib, total_mib};
use super::refusal::{Kind, Result};
use super::sizes::Sizes;
use super::tenants::Tenants;
use crate::error::Doing;
use crate::lock;

/// The host memory that a sandbox is assumed to need at its start. A guest gets more only as it touches more.
const INITIAL_MIB: u64 = 32;

/// The operator's limits for this host.
#[derive(Clone, Copy, Default)]
pub(crate) struct HostLimits {
    /// The most memory that all sandboxes together may be given.
    pub max_memory_mib: Option<u64>,
    /// Nothing starts while less memory than this is free.
    pub reserve_memory_mib: u64,
    /// Nothing starts while less disk than this is free.
    pub reserve_disk_mib: u64,
}

/// What counts against a tenant's quotas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Usage {
    pub sandboxes: u64,
    pub cpus: u64,
    pub memory_mib: u64,
    /// The sizes of the disks that have a VM, and so may fill up at any time. Nodes do not share this number.
    pub disk_mib: u64,
}

impl Usage {
    pub(super) fn of_one_vm(Sizes { cpus, memory_mib, disk_mib }: Sizes) -> Self {
        Self { sandboxes: 1, cpus: cpus.into(), memory_mib: memory_mib.into(), disk_mib: disk_mib.into() }
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        self.sandboxes = self.sandboxes.saturating_add(more.sandboxes);
        self.cpus = self.cpus.saturating_add(more.cpus);
        self.memory_mib = self.memory_mib.saturating_add(more.memory_mib);
        self.disk_mib = self.disk_mib.saturating_add(more.disk_mib);
    }
}

/// What one sandbox or one build uses.
pub(super) struct Claim {
    pub tenant: String,
    pub usage: Usage,
}

/// Both maps are keyed by the id of a sandbox or a build.
#[derive(Default)]
struct Claims {
    /// The claims of live tickets. Such a claim counts in place of a settled claim with the same id.
    starting: BTreeMap<String, Claim>,
    settled: BTreeMap<String, Claim>,
}

/// Counts a VM against the limits until the ticket is dropped.
#[must_use]
pub(super) struct Ticket<'a> {
    admission: &'a Admission,
    id: String,
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        lock(&self.admission.claims).starting.remove(&self.id);
    }
}

/// Returns what a tenant uses on the other nodes of a cluster.
type UsageElsewhere = Box<dyn Fn(&str) -> Usage + Send + Sync>;

pub(super) trait StorageMeter: Send + Sync {
    /// The space that the tenant's files take on this host. It blocks.
    fn stored_mib(&self, tenant: &str) -> u64;

    /// Counts bytes that the tenant may have written, until its files are measured again.
    fn count_as_stored(&self, tenant: &str, bytes: u64);
}

pub(crate) struct Admission {
    data_dir: PathBuf,
    limits: HostLimits,
    tenants: Arc<Tenants>,
    claims: Mutex<Claims>,
    usage_elsewhere: OnceLock<UsageElsewhere>,
    storage_meter: OnceLock<Weak<dyn StorageMeter>>,
    is_draining: AtomicBool,
    is_stopping: AtomicBool,
}

impl Admission {
    pub(super) fn new(data_dir: PathBuf, limits: HostLimits, tenants: Arc<Tenants>) -> Arc<Self> {
        Arc::new(Self {
            data_dir,
            limits,
            tenants,
            claims: Mutex::default(),
            usage_elsewhere: OnceLock::new(),
            storage_meter: OnceLock::new(),
            is_draining: AtomicBool::new(false),
            is_stopping: AtomicBool::new(false),
        })
    }

    pub(super) fn count_usage_elsewhere(&self, usage: impl Fn(&str) -> Usage + Send + Sync + 'static) {
        self.usage_elsewhere.get_or_init(|| Box::new(usage));
    }

    /// The caller keeps `meter` alive.
    pub(super) fn set_storage_meter<M: StorageMeter + 'static>(&self, meter: &Arc<M>) {
        let meter: Weak<M> = Arc::downgrade(meter);
        self.storage_meter.get_or_init(|| meter);
    }

    /// A draining node refuses creates, but still resumes and forks its sandboxes.
    pub(super) fn set_draining(&self, is_draining: bool) {
        self.is_draining.store(is_draining, Ordering::SeqCst);
    }

    pub(super) fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::SeqCst)
    }

    /// From now on no VM may start.
    pub(super) fn stop(&self) {
        self.is_stopping.store(true, Ordering::SeqCst);
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::SeqCst)
    }

    pub(super) fn admit(&self, id: &str, claim: Claim) -> Result<Ticket<'_>> {
        let elsewhere = self.usage_elsewhere(&claim.tenant);
        let storage = self.storage_of(&claim.tenant);
        self.admit_beside(id, claim, elsewhere, storage)
    }

    /// What the tenant uses on the other nodes of a cluster.
    pub(super) fn usage_elsewhere(&self, tenant: &str) -> Usage {
        self.usage_elsewhere.get().map(|usage| usage(tenant)).unwrap_or_default()
    }

    /// For a sandbox that may just have left another node, which may still be counting the sandbox. It was
    /// running, so the storage quota does not refuse it.
    pub(super) fn admit_moved(&self, id: &str, claim: Claim) -> Result<Ticket<'_>> {
        self.admit_beside(id, claim, Usage::default(), None)
    }

    fn admit_beside(
        &self,
        id: &str,
        new: Claim,
        elsewhere: Usage,
        storage: Option<TenantStorage>,
    ) -> Result<Ticket<'_>> {
        let mut claims = lock(&self.claims);
        if self.is_stopping() {
            return Err(Kind::Capacity.because("the daemon is stopping"));
        }
        let is_superseded = |other: &str| other == id || claims.starting.contains_key(other);
        let settled = claims.settled.iter().filter(|(id, _)| !is_superseded(id)).map(|(_, claim)| claim);
        let mut tenant_usage = elsewhere;
        let mut host_usage = Usage::default();
        for claim in settled.chain(claims.starting.values()).chain([&new]) {
            host_usage += claim.usage;
            if claim.tenant == new.tenant {
                tenant_usage += claim.usage;
            }
        }
        let before = claims.settled.get(id).map(|claim| claim.usage);
        // A resume adds no sandbox, so it works for a tenant that has more sandboxes than its quota now allows.
        if before.is_some() {
            tenant_usage.sandboxes = 0;
        }
        // A tenant over its storage quota may still resume one sandbox at a time, to get at its work.
        let is_only_disk = tenant_usage.disk_mib == new.usage.disk_mib;
        let is_exempt = before.is_some_and(|before| is_only_disk || before.disk_mib > 0);
        if let Some(storage) = storage.filter(|_| !is_exempt) {
            storage.check(tenant_usage.disk_mib)?;
        }
        // E2B's words tell a caller that waiting helps, which it does not if the sandbox alone is too large.
        self.check_quotas(&new.tenant, Usage { sandboxes: 0, ..new.usage })?;
        self.check_quotas(&new.tenant, tenant_usage).map_err(|full| {
            full.in_e2b_words("you have reached the maximum number of concurrent sandboxes")
        })?;
        self.check_memory(host_usage.memory_mib, claims.starting.len() as u64 + 1)?;
        self.check_disk()?;
        claims.starting.insert(id.into(), new);
        Ok(Ticket { admission: self, id: id.into() })
    }

    /// Records what a sandbox uses after a change of its state.
    pub(super) fn settle(&self, id: &str, claim: Claim) {
        let mut claims = lock(&self.claims);
        if claim.usage == Usage::default() {
            claims.settled.remove(id);
        } else {
            claims.settled.insert(id.into(), claim);
        }
    }

    fn check_quotas(&self, tenant: &str, usage: Usage) -> Result<()> {
        let check = |used: u64, quota: u64, unit: &str| {
            if used > quota {
                return Err(Kind::Quota.because(format!("this would go over the quota of {quota} {unit}")));
            }
            Ok(())
        };
        let quotas = self.tenants.quotas.of(tenant);
        check(usage.sandboxes, quotas.sandboxes, "sandboxes, which counts paused and lost ones too")?;
        check(usage.cpus, quotas.cpus, "vCPUs")?;
        check(usage.memory_mib, quotas.memory_mib, "MiB of memory")
    }

    /// `None` for a tenant that has no storage quota. It blocks.
    fn storage_of(&self, tenant: &str) -> Option<TenantStorage> {
        let quota_mib = self.tenants.quotas.of(tenant).storage_mib?;
        let files_mib = self.storage_meter.get()?.upgrade()?.stored_mib(tenant);
        Some(TenantStorage { quota_mib, files_mib })
    }

    /// The space that the tenant's files take on this host. It blocks.
    pub(super) fn stored_mib(&self, tenant: &str) -> u64 {
        self.storage_meter.get().and_then(Weak::upgrade).map_or(0, |meter| meter.stored_mib(tenant))
    }

    /// Refuses a tenant that is over its storage quota. It blocks.
    pub(crate) fn check_storage(&self, tenant: &str) -> Result<()> {
        let Some(storage) = self.storage_of(tenant) else { return Ok(()) };
        storage.check(self.usage_by_tenant().get(tenant).map_or(0, |usage| usage.disk_mib))
    }

    /// How much more the tenant may store. It blocks.
    pub(super) fn bytes_below_quota(&self, tenant: &str) -> u64 {
        let Some(TenantStorage { quota_mib, files_mib }) = self.storage_of(tenant) else { return u64::MAX };
        let disks_mib = self.usage_by_tenant().get(tenant).map_or(0, |usage| usage.disk_mib);
        quota_mib.saturating_sub(files_mib).saturating_sub(disks_mib).saturating_mul(1 << 20)
    }

    pub(super) fn count_as_stored(&self, tenant: &str, bytes: u64) {
        if let Some(meter) = self.storage_meter.get().and_then(Weak::upgrade) {
            meter.count_as_stored(tenant, bytes);
        }
    }

    pub(super) fn bytes_above_reserve(&self) -> u64 {
        self.free_disk_mib().unwrap_or(0).saturating_sub(self.limits.reserve_disk_mib) << 20
    }

    fn check_memory(&self, given_out_mib: u64, starting_vms: u64) -> Result<()> {
        if let Some(max) = self.limits.max_memory_mib
            && given_out_mib > max
        {
            return Err(Kind::Capacity.because(format!("this host gives out at most {max} MiB of memory")));
        }
        let needed = self.limits.reserve_memory_mib.saturating_add(INITIAL_MIB * starting_vms);
        if let Some(free) = available_mib()
            && free < needed
        {
            return Err(Kind::Capacity.because(format!("this host is short of memory: {free} MiB is free")));
        }
        Ok(())
    }

    pub(super) fn free_disk_mib(&self) -> Result<u64> {
        let disk = rustix::fs::statvfs(&self.data_dir).on("measure", &self.data_dir)?;
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize) >> 20)
    }

    /// The reserve is left for suspends and for the database.
    pub(crate) fn check_disk(&self) -> Result<()> {
        let free = self.free_disk_mib()?;
        if free < self.limits.reserve_disk_mib {
            return Err(Kind::Capacity.because(format!("this host is short of disk: {free} MiB is free")));
        }
        Ok(())
    }

    pub(super) fn usage_by_tenant(&self) -> BTreeMap<String, Usage> {
        let mut totals = BTreeMap::<String, Usage>::new();
        for claim in lock(&self.claims).settled.values() {
            *totals.entry(claim.tenant.clone()).or_default() += claim.usage;
        }
        totals
    }

    /// The most memory that one more sandbox may have, when the others have been given `used_mib`.
    pub(super) fn room_mib(&self, used_mib: u64) -> u64 {
        if self.check_memory(0, 1).is_err() || self.check_disk().is_err() {
            return 0;
        }
        match self.limits.max_memory_mib {
            Some(max) => max.saturating_sub(used_mib),
            None => u32::MAX.into(),
        }
    }

    /// The memory that the host's load is measured against.
    pub(super) fn capacity_mib(&self) -> u64 {
        self.limits.max_memory_mib.or_else(total_mib).unwrap_or(0)
    }
}

struct TenantStorage {
    quota_mib: u64,
    files_mib: u64,
}

impl TenantStorage {
    fn check(&self, disks_mib: u64) -> Result<()> {
        let Self { quota_mib, files_mib } = self;
        if files_mib.saturating_add(disks_mib) > *quota_mib {
            return Err(Kind::Quota.because(format!(
                "this would go over the quota of {quota_mib} MiB of storage: \
                 stored files take {files_mib} MiB, and the disks of running sandboxes may take {disks_mib} MiB"
            )));
        }
        Ok(())
    }
}
