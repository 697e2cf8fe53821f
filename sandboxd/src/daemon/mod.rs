//! Long-lived sandboxes for many tenants. It knows no HTTP, and most of its calls block.

mod accounts;
mod admission;
mod audit;
mod builds;
mod collection;
mod create;
mod egress;
mod lifecycle;
mod record;
mod refusal;
mod remote;
mod restart;
mod secrets;
mod snapshots;
mod store;
mod supervisor;
mod templates;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, RwLock, Weak};
use std::time::SystemTime;

use tokio::runtime::Handle;

use self::accounts::Tenant;
pub(crate) use self::accounts::{KEY_FILE, Key, Quotas};
pub(crate) use self::audit::AuditTrails;
pub(crate) use self::builds::Status as BuildStatus;
pub(crate) use self::create::NewSandbox;
pub(crate) use self::egress::{Egress, Grant};
pub(crate) use self::lifecycle::not_found;
use self::record::Live;
pub(crate) use self::record::{SandboxRecord, State};
pub(crate) use self::refusal::{Kind, Refusal, Result, unsupported};
pub(crate) use self::remote::{Cluster, ClusterSettings, NEWS_PATH, NODE_FILE, Remote, Whereabouts};
pub(crate) use self::secrets::StoredSecret;
pub(crate) use self::snapshots::SnapshotRecord;
use self::store::{Store, Table};
use crate::error::Doing;
use crate::text::check_name;
use crate::{Cache, Options, Sandbox, Template};

pub(crate) const AUTHORITY_DIR: &str = "authority";
const MAX_LABEL_BYTES: usize = 1 << 20;

/// The operator's choices.
pub(crate) struct Settings {
    pub public_by_default: bool,
    /// vCPUs, and MiB of memory and of disk.
    pub default_sizes: [u32; 3],
    /// Beside the default egress.
    pub build_rules: Vec<egressd::Rule>,
    pub max_memory_mib: Option<u64>,
    pub reserve_memory_mib: u64,
    pub reserve_disk_mib: u64,
    pub api_key: Option<String>,
}

pub(crate) struct Daemon {
    myself: Weak<Self>,
    runtime: Handle,
    dir: PathBuf,
    settings: Settings,
    /// The operator's, with its snapshots in our own folder.
    cache: Cache,
    /// The open ones, by their ids.
    templates: Mutex<BTreeMap<String, Template>>,
    builds: builds::Builds,
    /// The isolation, the gateway and the scratch folder.
    common_options: Options,

    tenants: Table<Tenant>,
    pub keys: Table<Key>,
    pub secrets: Table<StoredSecret>,
    pub snapshots: Table<SnapshotRecord>,
    pub sandboxes: Table<SandboxRecord>,
    shared_tags: Table<remote::SharedTag>,
    removals: Table<remote::Removal>,
    unsent: Table<remote::Unsent>,
    /// The store and the cluster.
    pub remote: Option<Remote>,
    pub audit: Arc<AuditTrails>,
    pub creates: AtomicU64,

    live: Mutex<BTreeMap<String, Arc<Live>>>,
    starting: Mutex<BTreeMap<String, admission::Claim>>,
    stopping: AtomicBool,
    /// Held from the check of a name or a count until its record is written.
    naming: Mutex<()>,
    /// By the first byte of an idempotency key's hash.
    repeats: [Mutex<()>; 256],
    /// Read-locked while a snapshot has a folder but no record yet.
    collecting: RwLock<()>,
}

impl Daemon {
    /// Opens the data folder, which the caller has locked, readies these templates, and resumes what was running.
    pub(crate) fn start(
        dir: PathBuf,
        settings: Settings,
        prepared: &[&str],
        common_options: Options,
        audit: Arc<AuditTrails>,
        remote: Option<Remote>,
    ) -> Result<Arc<Self>> {
        let scratch = dir.join("scratch");
        std::fs::create_dir_all(&scratch).on("create", &scratch)?;
        crate::files::remove_all_but(&scratch, |_| false);
        // The emulated host's shared files cannot be nameless.
        let common_options =
            if crate::is_emulated() { common_options } else { common_options.scratch_dir(scratch) };
        let mut cache = Cache::default().on_progress(|line| tracing::info!(line, "preparing a template"));
        cache.own_snapshots = Some(dir.join("templates"));
        let store = Store::open(&dir)?;
        let (tenants, keys, secrets) = (Table::load(&store)?, Table::load(&store)?, Table::load(&store)?);
        let (snapshots, sandboxes) = (Table::load(&store)?, Table::load(&store)?);
        let (shared_tags, removals, unsent) =
            (Table::load(&store)?, Table::load(&store)?, Table::load(&store)?);
        let daemon = Arc::new_cyclic(|myself| Self {
            myself: myself.clone(),
            runtime: Handle::current(),
            dir,
            settings,
            cache,
            templates: Mutex::default(),
            builds: builds::Builds::default(),
            common_options,
            tenants,
            keys,
            secrets,
            snapshots,
            sandboxes,
            shared_tags,
            removals,
            unsent,
            remote,
            audit,
            creates: AtomicU64::new(0),
            live: Mutex::default(),
            starting: Mutex::default(),
            stopping: AtomicBool::new(false),
            naming: Mutex::default(),
            repeats: std::array::from_fn(|_| Mutex::default()),
            collecting: RwLock::default(),
        });
        daemon.enlist()?;
        daemon.join()?;
        daemon.ensure_a_key(daemon.settings.api_key.as_deref())?;
        for name in prepared {
            let template = daemon.origin_template(accounts::FIRST_TENANT, name)?;
            let options = template.spec().sized(daemon.common_options.clone(), None, None);
            Sandbox::create(&template, &options)?;
            // The second use makes its huge pages.
            template.with_snapshot(&options, |_| Ok(()))?;
        }
        daemon.recover()?;
        daemon.keep_in_step();
        Ok(daemon)
    }

    /// Runs a call that blocks. It goes on to its end even if the caller hangs up.
    pub(crate) async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        call: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let daemon = Arc::clone(self);
        let outcome = tokio::task::spawn_blocking(move || call(&daemon)).await;
        outcome.unwrap_or_else(|_| Err(Kind::Internal.because("the daemon failed; its log says more")))
    }
}

/// In milliseconds since 1970.
pub(crate) fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis().try_into().unwrap_or(i64::MAX)
}

pub(crate) fn after(seconds: u32) -> i64 {
    now() + i64::from(seconds) * 1000
}

fn check_labels(what: &str, labels: &BTreeMap<String, String>) -> Result<()> {
    let size: usize = labels.iter().map(|(key, value)| key.len() + value.len() + 1).sum();
    Kind::Invalid.unless(size <= MAX_LABEL_BYTES, || format!("{what} may hold at most 1 MiB"))
}
