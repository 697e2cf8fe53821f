//! `sandboxd serve`: the daemon and its HTTP API.

use std::fs::{DirBuilder, File};
use std::io::IsTerminal;
use std::net::{SocketAddr, TcpListener};
use std::num::NonZeroU64;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use egressd::flags::{OperatorFlags, Rules};
use egressd::{Authority, Gateway};
use emulator::Host;
use rustix::process::{Resource, Rlimit, Signal};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use super::accel::{self, Accel};
use super::detach::DetachSocket;
use super::disk_reserve::DiskReserve;
use super::flags::Strength;
use super::history_flags::JournalFlags;
use super::sharing::{Sharing, SharingFlags};
use super::{Failure, Progress, readiness};
use crate::api::{AutoTls, PortDomain, Site, Tls};
use crate::daemon::{self, Daemon, History, HostLimits, Journal, MountRoot, Sizes};
use crate::error::Doing;
use crate::files::default_data_dir;
use crate::sandbox::WorkersDir;
use crate::template::builtin::{BASE, Builtin};
use crate::{Options, api};

pub(super) const DEFAULT_ADDRESS: &str = "127.0.0.1:7070";
/// The file in the data directory that gives the local CLI the daemon's address.
pub(super) const URL_FILE: &str = "url";
const EMULATED_MEMORY_MIB: u32 = 8192;
const MAX_RESERVED_DESCRIPTORS: u64 = 4096;
/// Enough for thousands of sandboxes. Their table takes 512 KiB.
const EXPECTED_DESCRIPTORS: u32 = 1 << 16;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum DefaultEgress {
    /// No host at all
    None,
    /// The whole public internet, as on E2B
    Public,
}

#[derive(clap::Args)]
pub(super) struct DataDirFlag {
    /// Where sandboxes, snapshots and keys are kept [default: ~/.local/share/sandboxd]
    #[arg(long, env = "SANDBOXD_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

impl DataDirFlag {
    pub(super) fn path(&self) -> std::io::Result<PathBuf> {
        std::path::absolute(self.data_dir.clone().unwrap_or_else(default_data_dir))
    }
}

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub(super) struct Arguments {
    /// The address to serve HTTP on
    #[arg(long, default_value = DEFAULT_ADDRESS, value_name = "ADDR")]
    listen: SocketAddr,
    #[command(flatten)]
    data_dir: DataDirFlag,
    /// A TOML file of serve's options; the command line overrides the file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Serve HTTPS, with this PEM certificate chain; it is read again when it changes
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The PEM private key of the --tls-cert certificate
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Also serve HTTPS on the same port, for DOMAIN and all names below it, with an authority of the daemon's own
    #[arg(long, value_name = "DOMAIN", conflicts_with = "tls_cert")]
    auto_tls: Option<String>,
    /// The domain whose subdomains lead to sandboxes' ports, for the console's links [default: the host that a caller
    /// has used]
    #[arg(long, value_name = "[https://]DOMAIN[:PORT]")]
    port_domain: Option<PortDomain>,
    /// Where VMs run
    #[arg(long, default_value = "process", ignore_case = true)]
    isolation: Strength,
    /// What runs the sandboxes
    #[arg(long, env = "SANDBOXD_ACCEL", default_value = "kvm", ignore_case = true)]
    accel: Accel,
    /// What a sandbox with no policy may reach
    #[arg(long, default_value = "none", ignore_case = true)]
    default_egress: DefaultEgress,
    /// Let template builds also reach RULE, such as example.com or public
    #[arg(long, value_name = "RULE")]
    build_allow: Vec<Rules>,
    /// Pull Docker Hub's images from this registry instead
    #[arg(long, env = oci_disk::MIRROR_VARIABLE, value_name = "HOST[:PORT][/PATH]")]
    registry_mirror: Option<oci_disk::Mirror>,
    /// Docker's config.json, with the logins for tenants' pulls that bring none; all tenants can then use them
    #[arg(long, value_name = "FILE", value_parser = |text: &str| std::fs::canonicalize(text))]
    registry_logins: Option<PathBuf>,
    /// Let administrators' keys, or else this tenant's, mount this folder of the host and all that is below it
    #[arg(long, value_name = "[TENANT=]DIR")]
    allow_mount: Vec<MountRoot>,
    /// Where volumes are kept; a cluster's nodes must share it [default: in the data directory; none in a cluster]
    #[arg(long, value_name = "DIR", value_parser = |text: &str| std::path::absolute(text))]
    volume_dir: Option<PathBuf>,
    /// Prepare this template before serving; base is always prepared
    #[arg(long, value_name = "T")]
    prepare: Vec<String>,
    /// Exit when the parent process does; `sandboxd mcp` starts its own daemon this way
    #[arg(long, hide = true)]
    end_with_parent: bool,
    /// Virtual CPUs of a sandbox that asks for none
    #[arg(long, default_value_t = 1, value_name = "N")]
    default_cpus: u32,
    /// Memory of a sandbox that asks for none, in MiB
    #[arg(long, default_value_t = 512, value_name = "MIB")]
    default_memory: u32,
    /// Disk space of a sandbox that asks for none, in MiB
    #[arg(long, default_value_t = 10_240, value_name = "MIB")]
    default_disk: u32,
    /// Rate limit on each sandbox's disk reads and writes, in MiB a second; 0 means no limit
    #[arg(long, default_value_t = 1024, value_name = "MIB")]
    disk_rate: u32,
    /// Limit on the memory of all running sandboxes together, in MiB [default: no limit]
    #[arg(long, value_name = "MIB")]
    max_memory: Option<u64>,
    /// Refuse new sandboxes when the host has less free memory than this, in MiB; suspend the largest below half of it
    #[arg(long, default_value_t = 512, value_name = "MIB")]
    reserve_memory: u64,
    /// Refuse new sandboxes, and make guests' writes wait, when the data directory's disk has less free space than
    /// this, in MiB or as a share of the disk, such as 20%
    #[arg(long, default_value = "1024", value_name = "MIB")]
    reserve_disk: DiskReserve,
    /// How long sandboxes run on after the daemon's end, for the next daemon to adopt; 0 ends them with the daemon
    #[arg(long, default_value_t = 3600, value_name = "SECONDS")]
    orphan_timeout: u32,
    /// How much to log: error, warn, info, or debug, which logs every request
    #[arg(long, default_value = "info", value_name = "LEVEL")]
    log_level: tracing::Level,
    #[command(flatten)]
    journal: JournalFlags,
    #[command(flatten)]
    operator: OperatorFlags,
    #[command(flatten)]
    sharing: SharingFlags,
}

impl Arguments {
    pub(super) fn config(&self) -> Option<&Path> {
        self.config.as_deref()
    }

    fn templates_to_prepare(&self) -> Vec<&str> {
        let mut names = vec![BASE.name];
        names.extend(self.prepare.iter().map(String::as_str));
        names
    }

    fn has_own_emulated_host(&self) -> bool {
        crate::is_emulated() && self.accel != Accel::Kvm
    }

    /// Zero where no daemon could come after this one.
    fn orphan_timeout(&self) -> Duration {
        if self.isolation == Strength::Thread || self.end_with_parent || self.has_own_emulated_host() {
            return Duration::ZERO;
        }
        Duration::from_secs(self.orphan_timeout.into())
    }

    fn tls(&self, auto_tls: Option<Arc<AutoTls>>) -> Result<Tls, Failure> {
        Ok(match (&self.tls_cert, &self.tls_key, auto_tls) {
            (Some(certificate), Some(key), _) => Tls::Always(api::tls_acceptor(certificate, key)?),
            (_, _, Some(auto_tls)) => Tls::IfAsked(api::auto_tls_acceptor(auto_tls)?),
            _ => Tls::Never,
        })
    }

    /// Guests may not reach `own_addresses`, where the daemon listens.
    fn gateway(
        &self,
        dir: &Path,
        own_addresses: &[SocketAddr],
        history: Arc<History>,
        journal: Option<Arc<Journal>>,
    ) -> Result<Gateway, Failure> {
        let observe = move |record: &egressd::AuditRecord| {
            history.add_audit_record(record);
            if let Some(journal) = &journal {
                journal.add_decision(record);
            }
        };
        let mut settings = self.operator.settings(observe, |warning| tracing::error!(warning))?;
        for address in own_addresses {
            settings = settings.own_address(*address);
        }
        let authority = Authority::open(dir.join(daemon::AUTHORITY_DIR))?;
        Ok(Gateway::new(authority, settings)?)
    }

    /// The options that every sandbox starts from.
    fn sandbox_options(&self, gateway: Gateway) -> Result<Options, Failure> {
        let isolation = self.isolation.isolation()?;
        for protection in isolation.missing_protections()? {
            tracing::warn!(%protection, "the jail works without a protection that this host lacks; see `sandboxd doctor`");
        }
        let mut options = Options::new()
            .cpus(self.default_cpus)
            .memory_mib(self.default_memory)
            .disk_mib(self.default_disk)
            .gateway(gateway)
            .isolation(isolation);
        options.disk_rate = NonZeroU64::new(u64::from(self.disk_rate) << 20);
        Ok(options)
    }

    fn daemon_settings(&self, reserve_disk_mib: u64) -> daemon::Settings {
        daemon::Settings {
            is_public_by_default: self.default_egress == DefaultEgress::Public,
            default_sizes: Sizes {
                cpus: self.default_cpus,
                memory_mib: self.default_memory,
                disk_mib: self.default_disk,
            },
            build_rules: Rules::all(&self.build_allow).cloned().collect(),
            registries: daemon::RegistrySettings {
                mirror: self.registry_mirror.clone(),
                logins: self.registry_logins.clone(),
            },
            mount_roots: self.allow_mount.clone(),
            volume_dir: self.volume_dir.clone(),
            limits: HostLimits {
                max_memory_mib: self.max_memory,
                reserve_memory_mib: self.reserve_memory,
                reserve_disk_mib,
            },
            templates_to_prepare: self.templates_to_prepare().into_iter().map(String::from).collect(),
            api_key: std::env::var("SANDBOXD_API_KEY").ok().filter(|key| !key.is_empty()),
        }
    }
}

pub(super) fn serve(arguments: Arguments) -> Result<u8, Failure> {
    if arguments.end_with_parent && !crate::is_emulated() {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    }
    let dir = arguments.data_dir.path()?;
    // A host that cannot run a sandbox should fail now, and the first caller should not wait for a build.
    let emulated_host = accel::emulated_host(arguments.accel, &arguments.templates_to_prepare())?;
    let _lock = lock_data_dir(&dir)?;
    // Sandboxes that wait for their adoption come first. The daemon then builds what it lacks.
    let has_orphans =
        emulated_host.is_none() && !WorkersDir::open(&dir.join(daemon::WORKERS))?.names()?.is_empty();
    if !has_orphans {
        for builtin in arguments.templates_to_prepare().into_iter().filter_map(Builtin::called) {
            builtin.template(&Progress::new().cache())?;
        }
    }
    match emulated_host {
        Some(host) => serve_on_emulated_host(&arguments, host),
        None => serve_here(&arguments, &dir),
    }
}

/// The lock lasts as long as the returned file is open.
pub(super) fn lock_data_dir(dir: &Path) -> Result<File, Failure> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir).on("create", dir)?;
    let lock = File::create(dir.join("lock")).on("write in", dir)?;
    lock.try_lock().map_err(|_| format!("another sandboxd is serving from {}", dir.display()))?;
    Ok(lock)
}

fn serve_on_emulated_host(arguments: &Arguments, host: Host) -> Result<u8, Failure> {
    let port = arguments.listen.port();
    if arguments.listen != SocketAddr::from(([127, 0, 0, 1], port)) || port == 0 {
        return Err("on the emulated host, --listen must be 127.0.0.1 and a port of your choice".into());
    }
    if arguments.sharing.has_store() {
        return Err("on the emulated host only sandboxes have a network, so a store cannot be reached".into());
    }
    readiness::notify_once_served(arguments.listen);
    accel::run_again(&host.memory_mib(EMULATED_MEMORY_MIB).forward(port, port).publishing())
}

/// Serves until SIGTERM or SIGINT, and then suspends every sandbox; or until `sandboxd detach`.
fn serve_here(arguments: &Arguments, dir: &Path) -> Result<u8, Failure> {
    start_logging(arguments.log_level);
    take_descriptors_but_a_reserve()?;
    jailer::size_descriptor_table(EXPECTED_DESCRIPTORS);
    let auto_tls =
        arguments.auto_tls.as_ref().map(|domain| AutoTls::open(dir, domain)).transpose()?.map(Arc::new);
    let tls = arguments.tls(auto_tls.clone())?;
    let requires_tls = matches!(tls, Tls::Always(_));
    let listener = TcpListener::bind(arguments.listen).doing(&format!("listen on {}", arguments.listen))?;
    let address = listener.local_addr()?;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(daemon::MAX_BLOCKING_THREADS)
        .enable_all()
        .build()?;
    let _context = runtime.enter();

    let Sharing { connection, node_listener } = arguments.sharing.connect(dir)?;
    let mut own_addresses = vec![address];
    if let Some(listener) = &node_listener {
        own_addresses.push(listener.local_addr()?);
    }
    let history = Arc::new(History::default());
    let journal = arguments.journal.settings().map(|settings| Journal::start(dir, settings));
    let gateway = arguments.gateway(dir, &own_addresses, Arc::clone(&history), journal.clone())?;
    let options = arguments.sandbox_options(gateway)?;

    // Caught before any sandbox resumes, so that a signal during the start still ends in a clean stop.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let settings = arguments.daemon_settings(arguments.reserve_disk.mib_at(dir)?);
    let setup = daemon::Setup { data_dir: dir.to_owned(), settings, options, history, journal, connection };
    let orphan_timeout = arguments.orphan_timeout();
    let daemon = Daemon::start(setup, orphan_timeout)?;
    let detach_socket = DetachSocket::open(dir, !orphan_timeout.is_zero());
    announce(dir, address, requires_tls)?;

    let site = Site { port: address.port(), port_domain: arguments.port_domain.clone() };
    let dispatcher = api::Dispatcher::new(Arc::clone(&daemon), requires_tls, auto_tls, site);
    let mut servers = Vec::new();
    if let Some(replication) = &daemon.replication
        && let Some(cluster) = replication.cluster()
        && let Some(listener) = node_listener
    {
        let node_tls = Tls::Always(cluster.mesh.acceptor.clone());
        servers.push(runtime.spawn(api::listen(into_async(listener)?, node_tls, dispatcher.for_nodes())));
        // Not fatal, since the next renewal of the lease announces the node too.
        if let Err(error) = runtime.block_on(replication.ownership.open()) {
            tracing::warn!(%error, "cannot announce this node");
        }
    }
    if !arguments.has_own_emulated_host() {
        readiness::notify();
    }
    servers.push(runtime.spawn(api::listen(into_async(listener)?, tls, dispatcher)));
    let detacher = runtime.block_on(async {
        tokio::select! {
            _ = terminate.recv() => None,
            _ = interrupt.recv() => None,
            detacher = detach_socket.wait_for_request() => Some(detacher),
        }
    });
    drop(detach_socket);

    let outcome = match detacher {
        Some(detacher) => {
            tracing::info!("leaving every sandbox running, for the next daemon to adopt");
            runtime.block_on(stop_listening(servers));
            runtime.block_on(daemon.detach());
            // The connection closes when this process ends, which is what the other end waits for.
            std::mem::forget(detacher);
            Ok(0)
        }
        None => runtime.block_on(store_everything(&daemon, servers, orphan_timeout)),
    };
    runtime.shutdown_background();
    outcome
}

async fn stop_listening(servers: Vec<JoinHandle<()>>) {
    for server in servers {
        server.abort();
        // Until it has ended, it could accept connections into the reserve of descriptors.
        let _ = server.await;
    }
}

async fn store_everything(
    daemon: &Daemon,
    servers: Vec<JoinHandle<()>>,
    orphan_timeout: Duration,
) -> Result<u8, Failure> {
    if let Some(replication) = &daemon.replication
        && replication.cluster().is_some()
    {
        tracing::info!("moving every sandbox to another node");
        if let Err(error) = replication.ownership.drain_to_stop().await {
            tracing::warn!(%error, "the drain is not complete");
        }
    }
    stop_listening(servers).await;
    if let Err(error) = take_reserved_descriptors() {
        tracing::warn!(%error, "cannot raise the limit on descriptors");
    }
    tracing::info!("suspending every sandbox, to resume them at the next start");
    let failures = daemon.stop().await;
    if failures == 0 {
        return Ok(0);
    }
    let mut message = format!("{failures} sandboxes could not be suspended");
    if !orphan_timeout.is_zero() {
        message += &format!("; they run on for {} s, for the next daemon to adopt", orphan_timeout.as_secs());
    }
    Err(message.into())
}

/// Logs are text on a terminal, and lines of JSON anywhere else.
fn start_logging(level: tracing::Level) {
    let logs =
        tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(level).with_target(false);
    // rmcp would log what clients send, at any length.
    let targets = Targets::new().with_default(level).with_target("rmcp", LevelFilter::OFF);
    if std::io::stderr().is_terminal() {
        logs.finish().with(targets).init();
    } else {
        logs.json().flatten_event(true).finish().with(targets).init();
    }
}

/// Takes nearly all the descriptors that the host allows, as each sandbox needs a few. The rest are kept for the
/// stop, which must store every sandbox whatever has used up the others.
fn take_descriptors_but_a_reserve() -> rustix::io::Result<()> {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let current = maximum.map(|maximum| maximum - MAX_RESERVED_DESCRIPTORS.min(maximum / 8));
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current, maximum })
}

fn take_reserved_descriptors() -> rustix::io::Result<()> {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
}

/// Tells the local CLI and the log where the daemon serves.
fn announce(dir: &Path, address: SocketAddr, has_tls: bool) -> Result<(), Failure> {
    let scheme = if has_tls { "https" } else { "http" };
    let url = if address.ip().is_unspecified() {
        format!("{scheme}://localhost:{}", address.port())
    } else {
        format!("{scheme}://{address}")
    };
    crate::files::write_private(&dir.join(URL_FILE), format!("{url}\n").as_bytes())?;
    if !has_tls && !address.ip().is_loopback() {
        tracing::warn!("keys and secrets will cross the network in the clear; give --tls-cert and --tls-key");
    }
    tracing::info!(url, data = %dir.display(), "serving");
    Ok(())
}

fn into_async(listener: TcpListener) -> std::io::Result<tokio::net::TcpListener> {
    listener.set_nonblocking(true)?;
    tokio::net::TcpListener::from_std(listener)
}
