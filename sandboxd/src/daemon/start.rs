//! Puts the daemon's parts together, and stops them.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::runtime::Handle;

use super::Daemon;
use super::admission::{Admission, HostLimits};
use super::catalog::{Catalog, CatalogSetup};
use super::create::Creator;
use super::database::{Database, Table};
use super::deployment::Deployment;
use super::history::History;
use super::images::Images;
use super::journal::Journal;
use super::layout;
use super::lifecycle::{AccessResolver, Hypervisor, Kvm, Sandboxes, Services};
use super::meter::Meter;
use super::metrics::Metrics;
use super::mounts::{MountRoot, Mounts};
use super::refusal::{Kind, Result};
use super::replication::{Connection, Core, Replication};
use super::sizes::Sizes;
use super::storage::Storage;
use super::tenants::Tenants;
use super::volumes::Volumes;
use super::watchdog::Watchdog;
use crate::Options;
use crate::error::Doing;
use crate::files::remove_all_but;
use crate::sandbox::WorkersDir;

/// The operator's choices.
pub(crate) struct Settings {
    /// Whether a sandbox with no policy may reach the public internet.
    pub is_public_by_default: bool,
    pub default_sizes: Sizes,
    /// What template builds may reach, beside what every sandbox may.
    pub build_rules: Vec<egressd::Rule>,
    pub registries: super::RegistrySettings,
    pub limits: HostLimits,
    /// The host's folders that sandboxes may mount.
    pub mount_roots: Vec<MountRoot>,
    /// Where volumes are kept, if not in the data directory. A cluster's nodes must share it.
    pub volume_dir: Option<PathBuf>,
    /// The operator's own key. Without it, the first start makes a key.
    pub api_key: Option<String>,
    /// The templates whose snapshots are taken before the daemon serves.
    pub templates_to_prepare: Vec<String>,
}

pub(crate) struct Setup {
    /// The caller must have locked it.
    pub data_dir: PathBuf,
    pub settings: Settings,
    /// The isolation and the gateway, which all sandboxes share.
    pub options: Options,
    /// Made by the caller, as the gateway writes its decisions to it.
    pub history: Arc<History>,
    /// Made by the caller for the same reason. `None` if no history is stored.
    pub journal: Option<Arc<Journal>>,
    /// `None` on a host that has no store.
    pub connection: Option<Connection>,
}

impl Daemon {
    /// Opens the data directory, and adopts or resumes what was running. It blocks, and needs the context of a tokio runtime.
    ///
    /// VMs run on for `orphan_timeout` after the daemon's end. With zero they end with the daemon.
    pub(crate) fn start(mut setup: Setup, orphan_timeout: Duration) -> Result<Arc<Self>> {
        let scratch = empty_scratch_dir(&setup.data_dir)?;
        // The emulated host's shared files cannot be nameless.
        if !crate::is_emulated() {
            setup.options = setup.options.scratch_dir(scratch);
        }
        setup.options.disk_reserve = Some(setup.settings.limits.reserve_disk_mib.saturating_mul(1 << 20));
        setup.options.checked_layers = Some(Arc::default());
        let workers = WorkersDir::open(&setup.data_dir.join(layout::WORKERS))?;
        let kvm = Kvm { options: setup.options.clone(), workers, orphan_timeout };
        Self::start_on(Arc::new(kvm), setup)
    }

    pub(super) fn start_on(hypervisor: Arc<dyn Hypervisor>, setup: Setup) -> Result<Arc<Self>> {
        let Setup { data_dir, settings, options, history, journal, connection } = setup;
        let deployment = connection.as_ref().map_or(Deployment::Standalone, Connection::deployment);
        let database = Database::open(&data_dir)?;
        let tenants = Tenants::load(&database, &deployment)?;
        let admission = Admission::new(data_dir.clone(), settings.limits, Arc::clone(&tenants));
        let access = Arc::new(AccessResolver {
            tenants: Arc::clone(&tenants),
            is_public_by_default: settings.is_public_by_default,
        });
        let images = Images::new(&data_dir);
        let own_volume_dir = (!deployment.is_cluster()).then(|| data_dir.join(layout::VOLUMES));
        // Only a directory that exists can be hidden from mounts.
        if let Some(dir) = &settings.volume_dir {
            std::fs::create_dir_all(dir).on("create", dir)?;
        }
        let mounts = Arc::new(Mounts {
            roots: MountRoot::trustworthy(&settings.mount_roots),
            grants: Arc::default(),
            volumes: Arc::new(Volumes::new(settings.volume_dir.clone().or(own_volume_dir))),
            admission: Arc::clone(&admission),
            data_dir: data_dir.clone(),
            volume_dir: settings.volume_dir.clone(),
        });
        let metrics = Arc::new(Metrics::new());
        let sandboxes = Sandboxes::new(Services {
            metrics: Arc::clone(&metrics),
            dir: data_dir.join(layout::SANDBOXES),
            threads: Arc::clone(&tenants.threads),
            images: Arc::clone(&images),
            table: Table::load(&database)?,
            deployment: deployment.clone(),
            admission: Arc::clone(&admission),
            access: Arc::clone(&access),
            mounts: Arc::clone(&mounts),
            hypervisor,
        });
        sandboxes.subscribe(&history);
        if let Some(journal) = &journal {
            sandboxes.subscribe(journal);
        }
        let meter = Meter::start(&sandboxes);
        let catalog = Catalog::load(&CatalogSetup {
            data_dir: &data_dir,
            database: &database,
            deployment: &deployment,
            tenants: &tenants,
            admission: &admission,
            access: &access,
            images: &images,
            options: &options,
            default_sizes: settings.default_sizes,
            build_rules: &settings.build_rules,
            registries: &settings.registries,
            reserve_disk_mib: settings.limits.reserve_disk_mib,
        })?;
        let storage =
            Storage::new(&data_dir, sandboxes.clone(), Arc::clone(&catalog), Arc::clone(&mounts.volumes));
        admission.set_storage_meter(&storage);
        let creator = Arc::new(Creator {
            threads: Arc::clone(&tenants.threads),
            sandboxes: sandboxes.clone(),
            catalog: Arc::clone(&catalog),
            admission: Arc::clone(&admission),
            access,
            deployment,
            mounts: Arc::clone(&mounts),
            naming: Default::default(),
            idempotency_keys: Default::default(),
        });

        let core = Core { tenants, admission, sandboxes, catalog };
        let replication = connection
            .map(|connection| Replication::attach(connection, core.clone(), &database))
            .transpose()?;
        let Core { tenants, admission, sandboxes, catalog } = core;
        let daemon = Arc::new(Self {
            tenants,
            admission,
            sandboxes,
            catalog,
            mounts,
            creator,
            history,
            journal,
            meter,
            metrics,
            replication,
            options,
            images,
            _storage: storage,
            watchdog: OnceLock::new(),
        });
        daemon.get_ready(&data_dir, &settings)?;
        Ok(daemon)
    }

    fn get_ready(&self, data_dir: &Path, settings: &Settings) -> Result<()> {
        let runtime = Handle::current();
        // This comes first, as the guests have no network until then.
        runtime.block_on(self.sandboxes.adopt_all())?;
        let watchdog = Watchdog::start(settings.limits, &self.admission, &self.sandboxes)?;
        self.watchdog.get_or_init(|| watchdog);
        match &settings.api_key {
            Some(key) => self.tenants.keys.set_environment_key(key)?,
            None => self.tenants.keys.ensure_an_administrator(data_dir)?,
        }
        for name in &settings.templates_to_prepare {
            match self.admission.check_disk().and_then(|()| self.catalog.templates.prepare(name)) {
                // The daemon must serve all the same, so that its sandboxes can be reached, and room be made.
                Err(error) if error.kind == Kind::Capacity => {
                    tracing::warn!(template = name, %error, "not prepared")
                }
                prepared => prepared?,
            }
        }
        self.sandboxes.load_all()?;
        runtime.block_on(self.remove_stray_folders())?;
        self.images.bring_in_all();
        runtime.block_on(self.sandboxes.revive_all());
        runtime.block_on(self.sandboxes.release_timeouts());
        if let Some(replication) = &self.replication {
            replication.start_background_work();
        }
        Ok(())
    }

    /// Prepares for an exit that leaves every VM running. In a cluster the node keeps its lease, for the next daemon.
    pub(crate) async fn detach(&self) {
        self.sandboxes.detach().await;
        self.flush_journal().await;
    }

    /// Suspends every sandbox, to be resumed at the next start. Returns how many could not be suspended.
    pub(crate) async fn stop(&self) -> usize {
        let failures = self.sandboxes.stop().await;
        if let Some(replication) = &self.replication {
            replication.leave().await;
        }
        self.flush_journal().await;
        failures
    }

    async fn flush_journal(&self) {
        if let Some(journal) = &self.journal {
            // The failure has been logged, and is no reason not to stop.
            let _ = journal.flush().await;
        }
    }
}

fn empty_scratch_dir(data_dir: &Path) -> Result<PathBuf> {
    let scratch = data_dir.join(layout::SCRATCH);
    std::fs::create_dir_all(&scratch).on("create", &scratch)?;
    remove_all_but(&scratch, |_| false);
    Ok(scratch)
}
