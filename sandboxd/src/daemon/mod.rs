//! Long-lived sandboxes for many tenants. The daemon knows no HTTP; `api` puts routes on it.
//!
//! Each part owns its state, and uses only the parts that are listed before it:
//!
//! | Part | Owns |
//! |---|---|
//! | `metrics` | What is counted and timed as it happens |
//! | `tenants` | API keys, quotas, secrets, and each tenant's share of calls and threads |
//! | `admission` | What each sandbox and build counts for against the quotas and the host's limits |
//! | `images` | Copies of the disk images that lie on other file systems |
//! | `volumes`, `mounts` | Tenants' volumes, and who may mount which of the host's folders |
//! | `lifecycle` | The sandboxes: for each a state, a record, a task and a VM |
//! | `catalog` | Templates, builds and snapshots |
//! | `storage`, `watchdog` | What a tenant's files take, and what is done when the host is short of memory or disk |
//! | `history` | What is remembered in memory about each sandbox, and the log of transitions |
//! | `meter` | Samples of what VMs use of the host |
//! | `journal` | Each sandbox's stored history, which outlasts the sandbox |
//! | `replication` | The backup or the cluster. It follows the lifecycle's events, and only `scrape` reads it |
//! | `scrape` | Nothing: it reads the other parts for Prometheus |
//!
//! [`Daemon`] only holds the parts, and has the few calls that need more than one of them.

mod admission;
mod ballast;
mod catalog;
mod clock;
mod create;
mod database;
mod deployment;
pub(crate) mod fsck;
mod grants;
mod history;
mod host_memory;
mod images;
mod journal;
mod keyed_lock;
mod labels;
mod layout;
mod lifecycle;
mod meter;
mod metrics;
mod mounts;
mod refusal;
mod replication;
mod scrape;
mod shared_table;
mod sizes;
mod start;
mod storage;
mod tasks;
mod tenant_report;
mod tenants;
#[cfg(test)]
mod tests;
mod tree;
mod volumes;
mod watchdog;

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use self::admission::Admission;
pub(crate) use self::admission::HostLimits;
use self::catalog::Catalog;
pub(crate) use self::catalog::{
    BuildShape, BuildStatus, ExpectedUpload, RegistrySettings, SnapshotRecord, TaggedName,
};
pub(crate) use self::clock::now;
use self::create::Creator;
pub(crate) use self::create::NewSandbox;
pub(crate) use self::history::{History, MAX_AUDIT_RECORDS, UsageSample};
use self::images::Images;
pub(crate) use self::journal::{
    EndedQuery, Ending, Journal, JournalSettings, RunRecorder, Selection, describe_cause,
};
pub(crate) use self::keyed_lock::KeyedLock;
use self::labels::Labels;
pub(crate) use self::layout::WORKERS;
pub(crate) use self::lifecycle::sandbox_of_checkpoint;
use self::lifecycle::{Checkpoint, Managed, Place, Sandboxes};
pub(crate) use self::lifecycle::{
    Egress, Event, Grant, Idempotency, Listener, NOT_RUNNING, Proxy, ProxyTls, PublishedPort, SandboxRecord,
    State, Vm, not_found,
};
use self::meter::Meter;
pub(crate) use self::meter::Sample;
use self::metrics::Metrics;
use self::mounts::Mounts;
pub(crate) use self::mounts::{MountRecord, MountRoot, MountSource};
pub(crate) use self::refusal::{Kind, Refusal, Result, unsupported};
pub(crate) use self::replication::{
    AUTHORITY_DIR, CHANGES_PATH, Cluster, ClusterSettings, Connection, Location, NODE_FILE, Replication,
    not_a_cluster,
};
pub(crate) use self::scrape::scrape;
pub(crate) use self::sizes::{Sizes, TemplateSizes};
pub(crate) use self::start::{Settings, Setup};
use self::storage::Storage;
pub(crate) use self::tasks::{blocking, to_completion};
pub(crate) use self::tenant_report::{Extent, TenantReport, report_on_tenants, set_quotas};
use self::tenants::Tenants;
pub(crate) use self::tenants::{
    ANONYMOUS, Issued, KEY_FILE, Key, Lane, MAX_BLOCKING_THREADS, NewSecret, Quotas, Session, StoredSecret,
    is_console_token,
};
pub(crate) use self::tree::{NodeKind, Tree, TreeNode};
pub(crate) use self::volumes::{Contents, Described, NewAttributes, Upload, Volume};
use self::watchdog::Watchdog;
use crate::sandbox::Scope;
use crate::{Options, random};

pub(crate) struct Daemon {
    pub tenants: Arc<Tenants>,
    pub admission: Arc<Admission>,
    pub sandboxes: Sandboxes,
    pub catalog: Arc<Catalog>,
    pub mounts: Arc<Mounts>,
    pub creator: Arc<Creator>,
    pub history: Arc<History>,
    /// `None` if the operator has turned the stored history off.
    pub journal: Option<Arc<Journal>>,
    pub meter: Arc<Meter>,
    pub metrics: Arc<Metrics>,
    /// `None` on a host that has no store.
    pub replication: Option<Arc<Replication>>,
    /// What all sandboxes share.
    options: Options,
    images: Arc<Images>,
    _storage: Arc<Storage>,
    watchdog: OnceLock<Option<Watchdog>>,
}

/// What [`Daemon::collect_garbage`] removed.
pub(crate) struct Collected {
    pub lost_sandboxes: usize,
    pub folders: usize,
}

impl Daemon {
    /// Runs a call that blocks, on one of the tenant's threads. A call that has begun goes on if its caller hangs up.
    pub(crate) async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        tenant: &str,
        call: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let daemon = Arc::clone(self);
        self.tenants.threads.run(tenant, Lane::Changes, move || call(&daemon)).await
    }

    /// The policy of a sandbox that has none of its own.
    pub(crate) fn default_policy(&self) -> egressd::Policy {
        self.creator.access.default_policy()
    }

    /// Lets a sandbox reach one more destination, unless the gateway would refuse that whatever the sandbox's rules.
    pub(crate) async fn allow(
        &self,
        tenant: &str,
        id: &str,
        destination: egressd::Destination,
    ) -> Result<()> {
        let checked = destination.check_operators_limits(&self.options.chosen_gateway()?);
        checked.map_err(|why| {
            Kind::Forbidden.because(format!("{} cannot be allowed: {why}", destination.rule()))
        })?;
        let access = Arc::clone(&self.creator.access);
        self.sandboxes.set_egress(tenant, id, move |old| access.allowing(old, &destination)).await
    }

    /// Refuses a proxy that the gateway would not dial. The gateway checks again at each connection.
    pub(crate) async fn vet_proxy(&self, egress: &Egress) -> Result<()> {
        let Some(proxy) = &egress.proxy else { return Ok(()) };
        let vetted = proxy.to_socks()?.vet(&self.options.chosen_gateway()?).await;
        vetted.map_err(|error| Kind::Invalid.because(format!("the egress proxy cannot be used: {error}")))
    }

    /// Stores a copy of a sandbox in the catalog.
    pub(crate) async fn take_snapshot(
        self: &Arc<Self>,
        tenant: &str,
        sandbox: &str,
        name: Option<String>,
        scope: Scope,
    ) -> Result<Arc<SnapshotRecord>> {
        let daemon = Arc::clone(self);
        let tenant = tenant.to_owned();
        let sandbox = sandbox.to_owned();
        to_completion(async move {
            let start = Instant::now();
            let check_name = {
                let tenant = tenant.clone();
                move |daemon: &Self| {
                    name.map(|name| daemon.catalog.check_snapshot_name(&tenant, &name)).transpose()
                }
            };
            let name = daemon.blocking(&tenant, check_name).await?;
            let _no_collection = daemon.catalog.snapshots.hold_off_collection().await;
            let catalog = Arc::clone(&daemon.catalog);
            let copy = move |sandbox: &mut Managed| copy_into(&catalog, sandbox, name, scope);
            let record = daemon.sandboxes.call(&tenant, &sandbox, copy).await?;
            // Outside the sandbox's task, as a cluster uploads the snapshot first.
            let added = daemon.blocking(&tenant, move |daemon| daemon.catalog.snapshots.add(&record)).await?;
            daemon.metrics.snapshot.observe(start.elapsed().as_secs_f64());
            if let (Some(journal), Some(sandbox)) = (&daemon.journal, daemon.sandboxes.get(&sandbox)) {
                journal.add_snapshot(&sandbox, &added.id);
            }
            Ok(added)
        })
        .await
    }

    /// Puts a sandbox, under its own id, back to a snapshot of the catalog or to a kept checkpoint. If that fails, the
    /// sandbox is as it was. `@NUMBER` means a checkpoint of the sandbox's own.
    pub(crate) async fn roll_back(&self, tenant: &str, id: &str, target: String) -> Result<()> {
        let target = if target.trim().starts_with('@') { format!("{id}{}", target.trim()) } else { target };
        let checkpoint = self.sandboxes.open_checkpoint(tenant, &target).await?;
        let catalog = Arc::clone(&self.catalog);
        let roll_back = move |sandbox: &mut Managed| {
            let record = sandbox.record();
            if let Some(Checkpoint { sandbox: source, place, snapshot }) = checkpoint {
                check_fit(&record, source.sizes(), &source.mounts)?;
                return sandbox.roll_back(place, || Ok(snapshot));
            }
            let snapshot = catalog.snapshots.find(&record.tenant, &target)?;
            check_fit(&record, snapshot.sizes, &snapshot.mounts)?;
            sandbox.roll_back(Place::of_snapshot(&snapshot.id), || catalog.snapshots.open(&snapshot))
        };
        self.sandboxes.call(tenant, id, roll_back).await
    }

    /// The snapshots, checkpoints and forks of a sandbox and of its relatives.
    pub(crate) fn tree(&self, tenant: &str, id: &str) -> Result<Tree> {
        let mut sandboxes = self.sandboxes.all();
        sandboxes.retain(|record| record.tenant == tenant);
        let snapshots = self.catalog.snapshots.of_tenant(tenant);
        tree::build(id, &sandboxes, &snapshots).ok_or_else(|| lifecycle::not_found(id))
    }

    /// Refuses a volume that a sandbox of this host has mounted. It blocks.
    pub(crate) fn remove_volume(&self, tenant: &str, wanted: &str) -> Result<()> {
        let volume = self.mounts.volumes.find(tenant, wanted)?;
        let is_volume = |mount: &MountRecord| matches!(&mount.source, MountSource::Volume(name) if name.eq_ignore_ascii_case(&volume.name));
        for record in self.sandboxes.handles().iter().map(|handle| handle.record()) {
            if record.tenant == tenant && !record.state.is_lost() && record.mounts.iter().any(is_volume) {
                let why = format!("the volume {} is in use by the sandbox {}", volume.name, record.id);
                return Err(Kind::Conflict.because(why));
            }
        }
        self.mounts.volumes.remove(&volume)
    }

    pub(crate) async fn create_secret(&self, tenant: &str, new: NewSecret) -> Result<Arc<StoredSecret>> {
        self.change_secrets(tenant, move |tenants, tenant| tenants.secrets.create(tenant, new)).await
    }

    pub(crate) async fn update_secret(
        &self,
        tenant: &str,
        wanted: String,
        value: String,
        metadata: Option<Labels>,
    ) -> Result<Arc<StoredSecret>> {
        self.change_secrets(tenant, move |tenants, tenant| {
            tenants.secrets.update(tenant, &wanted, &value, metadata.as_ref())
        })
        .await
    }

    pub(crate) async fn remove_secret(&self, tenant: &str, wanted: String) -> Result<()> {
        self.change_secrets(tenant, move |tenants, tenant| tenants.secrets.remove(tenant, &wanted)).await
    }

    /// Returns once every VM of the tenant has the change.
    async fn change_secrets<T: Send + 'static>(
        &self,
        tenant: &str,
        change: impl FnOnce(&Tenants, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let write = {
            let tenants = Arc::clone(&self.tenants);
            let tenant = tenant.to_owned();
            move || change(&tenants, &tenant)
        };
        let sandboxes = self.sandboxes.clone();
        let threads = Arc::clone(&self.tenants.threads);
        let tenant = tenant.to_owned();
        to_completion(async move {
            let written = threads.run(&tenant, Lane::Changes, write).await?;
            sandboxes.refresh_access(&tenant).await;
            Ok(written)
        })
        .await
    }

    /// Forgets the lost sandboxes, and removes the folders that no record names.
    pub(crate) async fn collect_garbage(self: &Arc<Self>) -> Result<Collected> {
        let daemon = Arc::clone(self);
        to_completion(async move {
            let mut lost_sandboxes = 0;
            for record in daemon.sandboxes.all() {
                if !record.state.is_usable()
                    && daemon.sandboxes.kill(&record.tenant, &record.id).await.is_ok()
                {
                    lost_sandboxes += 1;
                }
            }
            let strays = daemon.remove_stray_folders().await?;
            let pruned = blocking(move || {
                Ok(daemon.catalog.prune(&daemon.sandboxes.all())?
                    + daemon.images.prune()
                    + daemon.mounts.volumes.prune())
            })
            .await?;
            Ok(Collected { lost_sandboxes, folders: strays + pruned })
        })
        .await
    }

    async fn remove_stray_folders(&self) -> Result<usize> {
        let of_snapshots = self.catalog.snapshots.remove_stray_folders().await?;
        Ok(of_snapshots + self.sandboxes.remove_stray_folders().await?)
    }
}

/// Refuses a rollback to a snapshot of a sandbox that has these sizes and mounts.
fn check_fit(sandbox: &SandboxRecord, sizes: Sizes, mounts: &[MountRecord]) -> Result<()> {
    if sizes != sandbox.sizes() {
        return Err(Kind::Conflict.because("the snapshot is of a sandbox of another size"));
    }
    let is_shared = |mount: &MountRecord| sandbox.mounts.iter().any(|own| own.is_same_as(mount));
    if !mounts.iter().all(is_shared) {
        return Err(Kind::Conflict.because("the snapshot is of a sandbox with other mounts"));
    }
    Ok(())
}

/// Makes the folder of a new snapshot. Returns the record that the catalog should get for that folder.
fn copy_into(
    catalog: &Catalog,
    sandbox: &Managed,
    name: Option<String>,
    scope: Scope,
) -> Result<SnapshotRecord> {
    let record = sandbox.record();
    catalog.snapshots.check_quota(&record.tenant)?;
    let id = random::id();
    sandbox.copy_to(&catalog.snapshots.dir_of(&id), scope)?;
    sandbox.mark_snapshot(&id);
    Ok(SnapshotRecord {
        id,
        tenant: record.tenant.clone(),
        sandbox: record.id.clone(),
        name,
        sizes: record.sizes(),
        mounts: record.mounts.clone(),
        created: now(),
        parent: record.timeline.head.clone(),
        ancestors: record.timeline.ancestors.clone(),
    })
}
