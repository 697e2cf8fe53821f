//! One host of a test: a data directory, and a daemon that can be stopped, crashed and started again.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use cluster::memory::{self, Servers};
use cluster::{Members, Membership, Mesh, SharedKey};
use egressd::{Authority, Gateway};
use tempfile::TempDir;
use tokio::net::TcpSocket;
use tokio::runtime::Runtime;

use super::stand_in::{Guest, StandIn, write_snapshot};
use crate::Options;
use crate::daemon::NewSecret;
use crate::daemon::replication::Ownership;
use crate::daemon::{
    ClusterSettings, Connection, Daemon, Egress, Grant, HostLimits, NewSandbox, Result, Settings, Setup,
    Sizes, SnapshotRecord, now,
};

pub(super) const TENANT: &str = "team";
pub(super) const SECRET: &str = "token";
/// The snapshot that sandboxes are made from. Their memory starts as 0.
pub(super) const BLANK: &str = "blank";
pub(super) const SIZES: Sizes = Sizes { cpus: 1, memory_mib: 128, disk_mib: 1024 };
/// Longer than any test, so that no timeout passes and no lease expires unless a test makes it.
pub(super) const FOREVER_SECONDS: u32 = 3600;

pub(super) static GATEWAY: LazyLock<Gateway> = LazyLock::new(|| {
    let dir = tempfile::tempdir().unwrap();
    Gateway::new(Authority::open(dir.path()).unwrap(), egressd::Settings::new()).unwrap()
});

fn shared_key() -> SharedKey {
    SharedKey::new(&"k".repeat(32)).unwrap()
}

#[track_caller]
pub(super) fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub(super) fn new_secret(name: &str, value: &str) -> NewSecret {
    NewSecret { name: name.into(), value: value.into(), ..NewSecret::default() }
}

pub(super) fn new_sandbox() -> NewSandbox {
    NewSandbox { template: BLANK.into(), timeout_seconds: FOREVER_SECONDS, ..NewSandbox::default() }
}

pub(super) fn new_sandbox_with_secret() -> NewSandbox {
    let grant =
        Grant { name: SECRET.into(), hosts: vec!["example.com".into()], value: None, in_query: false };
    NewSandbox { egress: Egress { secrets: vec![grant], ..Egress::default() }, ..new_sandbox() }
}

enum Store {
    None,
    Backup(memory::Connection),
    /// The node's address has no listener, so nodes learn of changes through their watches alone.
    Cluster {
        link: memory::Connection,
        socket: TcpSocket,
    },
}

struct Process {
    daemon: Arc<Daemon>,
    runtime: Runtime,
}

pub(super) struct Host {
    pub vms: Arc<StandIn>,
    process: Option<Process>,
    store: Store,
    /// Without the operator's key, the first start makes a key.
    api_key: Option<String>,
    dir: TempDir,
}

impl Host {
    pub(super) fn standalone(seed: u64) -> Self {
        Self::new(Store::None, seed)
    }

    pub(super) fn with_backup(servers: &Servers) -> Self {
        Self::new(Store::Backup(servers.connect()), 0)
    }

    pub(super) fn in_cluster(servers: &Servers) -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
        Self::new(Store::Cluster { link: servers.connect(), socket }, 0)
    }

    /// A standalone host whose daemon has never run, and whose operator sets no key.
    pub(super) fn unstarted(dir: TempDir) -> Self {
        let vms = StandIn::new(dir.path().join("scratch"), 0);
        Self { vms, process: None, store: Store::None, api_key: None, dir }
    }

    fn new(store: Store, seed: u64) -> Self {
        // In memory, where a sync costs nothing.
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        let vms = StandIn::new(dir.path().join("scratch"), seed);
        let api_key = Some("the operator's key".into());
        let mut host = Self { vms, process: None, store, api_key, dir };
        host.start();
        if host.daemon().catalog.snapshots.find(TENANT, BLANK).is_err() {
            host.add_blank_snapshot();
        }
        host
    }

    pub(super) fn add_blank_snapshot(&self) {
        let snapshots = &self.daemon().catalog.snapshots;
        write_snapshot(&snapshots.dir_of(BLANK), 0).unwrap();
        let record = SnapshotRecord {
            id: BLANK.into(),
            tenant: TENANT.into(),
            sandbox: String::new(),
            name: None,
            sizes: SIZES,
            mounts: Vec::new(),
            created: now(),
            parent: Default::default(),
            ancestors: Vec::new(),
        };
        let _context = self.process().runtime.enter();
        snapshots.add(&record).unwrap();
    }

    pub(super) fn start(&mut self) {
        self.try_start().unwrap();
    }

    pub(super) fn try_start(&mut self) -> Result<()> {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        let context = runtime.enter();
        let setup = Setup {
            data_dir: self.data_dir(),
            settings: Settings {
                is_public_by_default: false,
                default_sizes: SIZES,
                build_rules: Vec::new(),
                registries: Default::default(),
                limits: HostLimits::default(),
                mount_roots: Vec::new(),
                volume_dir: None,
                api_key: self.api_key.clone(),
                templates_to_prepare: Vec::new(),
            },
            options: Options::new().gateway(GATEWAY.clone()),
            history: Arc::default(),
            journal: None,
            connection: self.connect(),
        };
        let daemon = Daemon::start_on(Arc::<StandIn>::clone(&self.vms), setup)?;
        drop(context);
        self.process = Some(Process { daemon, runtime });
        if let Store::Cluster { .. } = self.store {
            self.run(self.ownership().open())?;
        }
        Ok(())
    }

    fn connect(&self) -> Option<Connection> {
        let cluster = match &self.store {
            Store::None => return None,
            Store::Backup(_) => None,
            Store::Cluster { link, socket } => Some(ClusterSettings {
                api: link.kubernetes(),
                name: "test".into(),
                store_url: "s3://test".into(),
                node_name: "node".into(),
                address: socket.local_addr().unwrap(),
                lease: Duration::from_secs(FOREVER_SECONDS.into()),
            }),
        };
        Some(Connection::open(self.dir.path(), self.link().bucket(), shared_key(), cluster).unwrap())
    }

    /// Stops the daemon as SIGTERM does, but with no drain.
    pub(super) fn stop(&mut self) {
        assert_eq!(self.run(self.daemon().stop()), 0);
        assert_eq!(self.vms.vm_count(), 0);
        self.crash();
    }

    /// Ends the daemon and its VMs with no warning.
    pub(super) fn crash(&mut self) {
        self.kill_daemon();
        self.vms.crash_all();
    }

    /// Ends the daemon with no warning. Its VMs run on.
    pub(super) fn kill_daemon(&mut self) {
        if let Some(Process { daemon, runtime }) = self.process.take() {
            runtime.shutdown_timeout(Duration::from_secs(60));
            drop(daemon);
        }
    }

    pub(super) fn is_up(&self) -> bool {
        self.process.is_some()
    }

    fn process(&self) -> &Process {
        self.process.as_ref().expect("the daemon runs")
    }

    pub(super) fn daemon(&self) -> &Arc<Daemon> {
        &self.process().daemon
    }

    pub(super) fn data_dir(&self) -> PathBuf {
        self.dir.path().into()
    }

    pub(super) fn run<T>(&self, call: impl Future<Output = T>) -> T {
        self.process().runtime.block_on(call)
    }

    /// Returns the id of a new sandbox, whose guest has set its memory to `memory`.
    pub(super) fn create(&self, memory: u64) -> String {
        let record = self.run(self.daemon().creator.create(TENANT, new_sandbox())).unwrap();
        self.vms.set_memory(&record.id, memory);
        record.id.clone()
    }

    pub(super) fn has(&self, id: &str) -> bool {
        self.daemon().sandboxes.get(id).is_some()
    }

    /// The sandbox's guest, once the daemon says that the sandbox has a VM.
    pub(super) fn guest(&self, id: &str) -> Option<Guest> {
        self.daemon().sandboxes.get(id).filter(|record| record.state.has_vm())?;
        self.vms.guests(id).pop()
    }
}

/// For a host that has a store.
impl Host {
    /// Sets the faults of this host's requests to the servers.
    pub(super) fn link(&self) -> &memory::Connection {
        match &self.store {
            Store::None => panic!("this host has no store"),
            Store::Backup(link) | Store::Cluster { link, .. } => link,
        }
    }

    pub(super) fn ownership(&self) -> &Arc<Ownership> {
        &self.daemon().replication.as_ref().unwrap().ownership
    }

    pub(super) fn members(&self) -> &Members {
        self.daemon().replication.as_ref().unwrap().cluster().unwrap().members()
    }

    pub(super) fn wait_until_stored(&self, id: &str) {
        wait_until("the store has the sandbox", || self.ownership().upload_status(id).is_done());
    }

    /// Removes another node's lease, as this node does once that lease has expired.
    pub(super) fn declare_dead(&self, node: &str) {
        self.run(async {
            let mesh = Arc::new(Mesh::new(&shared_key(), Members::new(node)).unwrap());
            let membership = Membership::watch(self.link().kubernetes(), mesh, Duration::MAX).await.unwrap();
            membership.leave().await.unwrap();
        });
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.crash();
    }
}
