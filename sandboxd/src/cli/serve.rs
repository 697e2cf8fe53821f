//! `sandboxd serve`: the daemon and its HTTP API.

use std::fs::{DirBuilder, File};
use std::io::IsTerminal;
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use egressd::flags::OperatorFlags;
use egressd::{Authority, Gateway};
use rustix::process::{Resource, Rlimit};
use tokio::signal::unix::{SignalKind, signal};

use super::accel::{self, Accel};
use super::flags::Strength;
use super::sharing::SharingFlags;
use super::{Failure, Progress};
use crate::daemon::{self, AuditTrails, Daemon};
use crate::error::Doing;
use crate::template::builtin::{BASE, Builtin};
use crate::{Options, api};

pub(super) const DEFAULT_ADDRESS: &str = "127.0.0.1:7070";
/// Where the daemon leaves its address for the local CLI.
pub(super) const URL_FILE: &str = "url";
const EMULATED_MEMORY_MIB: u32 = 8192;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum DefaultEgress {
    /// Nothing
    None,
    /// The whole public internet, as on E2B
    Public,
}

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub(super) struct Arguments {
    /// Where to serve HTTP
    #[arg(long, default_value = DEFAULT_ADDRESS, value_name = "ADDR")]
    listen: SocketAddr,
    /// Where sandboxes, snapshots and keys are kept [default: ~/.local/share/sandboxd]
    #[arg(long, env = "SANDBOXD_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// A TOML file of these same options; those given here win
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Serve HTTPS, with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Where VMs run
    #[arg(long, default_value = "process", ignore_case = true)]
    isolation: Strength,
    /// What runs the sandboxes
    #[arg(long, env = "SANDBOXD_ACCEL", default_value = "kvm", ignore_case = true)]
    accel: Accel,
    /// What a sandbox with no policy may reach
    #[arg(long, default_value = "none", ignore_case = true)]
    default_egress: DefaultEgress,
    /// What template builds may reach besides, such as example.com or public
    #[arg(long, value_name = "RULE")]
    build_allow: Vec<egressd::Rule>,
    /// Have this template ready before serving, as base is
    #[arg(long, value_name = "T")]
    prepare: Vec<String>,
    /// For `sandboxd mcp`
    #[arg(long, hide = true)]
    end_with_parent: bool,
    /// The vCPUs of a sandbox that asks for none
    #[arg(long, default_value_t = 1, value_name = "N")]
    default_cpus: u32,
    /// Likewise its memory
    #[arg(long, default_value_t = 512, value_name = "MIB")]
    default_memory: u32,
    /// Likewise its disk
    #[arg(long, default_value_t = 10_240, value_name = "MIB")]
    default_disk: u32,
    /// The most that each sandbox may read and write in a second; 0 for no limit
    #[arg(long, default_value_t = 1024, value_name = "MIB")]
    disk_rate: u32,
    /// The most memory that all running sandboxes together may be given [default: no limit]
    #[arg(long, value_name = "MIB")]
    max_memory: Option<u64>,
    /// Refuse new sandboxes when less of the host's memory than this is free
    #[arg(long, default_value_t = 512, value_name = "MIB")]
    reserve_memory: u64,
    /// Likewise of the data folder's disk
    #[arg(long, default_value_t = 1024, value_name = "MIB")]
    reserve_disk: u64,
    /// error, warn, info or debug, which adds every request
    #[arg(long, default_value = "info", value_name = "LEVEL")]
    log_level: tracing::Level,
    #[command(flatten)]
    operator: OperatorFlags,
    #[command(flatten)]
    sharing: SharingFlags,
}

impl Arguments {
    pub(super) fn config(&self) -> Option<&Path> {
        self.config.as_deref()
    }
}

/// `$SANDBOXD_DATA_DIR`, else `$XDG_DATA_HOME/sandboxd`, else `~/.local/share/sandboxd`.
pub(super) fn default_data_dir() -> PathBuf {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let home = || std::env::home_dir().unwrap_or_default().join(".local/share");
    variable("SANDBOXD_DATA_DIR")
        .unwrap_or_else(|| variable("XDG_DATA_HOME").unwrap_or_else(home).join("sandboxd"))
}

/// The lock lasts as long as the file is open.
fn claim(dir: &Path) -> Result<File, Failure> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir).on("create", dir)?;
    let lock = File::create(dir.join("lock")).on("write in", dir)?;
    lock.try_lock().map_err(|_| format!("another sandboxd is serving from {}", dir.display()))?;
    Ok(lock)
}

pub(super) fn serve(arguments: Arguments) -> Result<u8, Failure> {
    if arguments.end_with_parent && !crate::is_emulated() {
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    }
    let dir = std::path::absolute(arguments.data_dir.clone().unwrap_or_else(default_data_dir))?;
    let (host, _lock) = (accel::emulated_host(arguments.accel)?, claim(&dir)?);
    // A host that cannot run a sandbox should fail now, and the first caller should not wait for a boot.
    let wanted = Vec::from_iter([BASE.name].into_iter().chain(arguments.prepare.iter().map(String::as_str)));
    for builtin in wanted.iter().filter_map(|name| Builtin::called(name)) {
        Progress::new().cache().template(builtin.name)?;
    }
    if let Some(host) = host {
        let port = arguments.listen.port();
        if arguments.listen != SocketAddr::from(([127, 0, 0, 1], port)) || port == 0 {
            return Err("on the emulated host, --listen must be 127.0.0.1 and a port of your choice".into());
        }
        if arguments.sharing.has_store() {
            return Err("the emulated host has no network to reach a store by".into());
        }
        return accel::run_again(&host.memory_mib(EMULATED_MEMORY_MIB).forward(port, port));
    }
    let logs = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(arguments.log_level)
        .with_target(false);
    if std::io::stderr().is_terminal() {
        logs.init()
    } else {
        logs.json().flatten_event(true).init()
    }
    // Each sandbox takes a few descriptors.
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;

    let tls = arguments.tls_cert.as_ref().zip(arguments.tls_key.as_ref());
    let tls = tls.map(|(certificate, key)| api::tls_acceptor(certificate, key)).transpose()?;
    let listener =
        std::net::TcpListener::bind(arguments.listen).doing(&format!("listen on {}", arguments.listen))?;
    let (address, audit) = (listener.local_addr()?, Arc::new(AuditTrails::default()));
    let runtime = tokio::runtime::Runtime::new()?;
    let _context = runtime.enter();
    let (remote, node_listener) = arguments.sharing.connect(&dir)?;
    let trails = Arc::clone(&audit);
    let gateway =
        arguments.operator.settings(move |record| trails.add(record), |warning| tracing::error!(warning))?;
    let own_addresses = node_listener.iter().flat_map(|it| it.local_addr()).chain([address]);
    let gateway = own_addresses.fold(gateway, egressd::Settings::own_address);
    let gateway = Gateway::new(Authority::open(dir.join(daemon::AUTHORITY_DIR))?, gateway)?;
    let isolation = arguments.isolation.isolation()?;
    for protection in isolation.missing_protections()? {
        tracing::warn!(%protection, "the jail works without a protection that this host lacks; see `sandboxd doctor`");
    }
    let default_sizes = [arguments.default_cpus, arguments.default_memory, arguments.default_disk];
    let options =
        Options::new().cpus(default_sizes[0]).memory_mib(default_sizes[1]).disk_mib(default_sizes[2]);
    let mut options = options.gateway(gateway).isolation(isolation);
    options.disk_rate = std::num::NonZeroU64::new(u64::from(arguments.disk_rate) << 20);
    let settings = daemon::Settings {
        public_by_default: arguments.default_egress == DefaultEgress::Public,
        default_sizes,
        build_rules: arguments.build_allow.clone(),
        max_memory_mib: arguments.max_memory,
        reserve_memory_mib: arguments.reserve_memory,
        reserve_disk_mib: arguments.reserve_disk,
        api_key: std::env::var("SANDBOXD_API_KEY").ok().filter(|key| !key.is_empty()),
    };

    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let daemon = Daemon::start(dir.clone(), settings, &wanted, options, audit, remote)?;
    let local = if address.ip().is_unspecified() {
        format!("localhost:{}", address.port())
    } else {
        address.to_string()
    };
    let url = format!("{}://{local}", if tls.is_some() { "https" } else { "http" });
    crate::files::write_private(&dir.join(URL_FILE), format!("{url}\n").as_bytes())?;
    if tls.is_none() && !address.ip().is_loopback() {
        tracing::warn!("keys and secrets will cross the network in the clear; give --tls-cert and --tls-key");
    }
    tracing::info!(url, data = %dir.display(), "serving");
    let dispatcher = api::Dispatcher::new(Arc::clone(&daemon), tls.is_some());
    let mut serving = Vec::new();
    let mut listen = |listener: std::net::TcpListener, tls, dispatcher| {
        let listener =
            listener.set_nonblocking(true).and_then(|()| tokio::net::TcpListener::from_std(listener));
        listener.map(|listener| serving.push(runtime.spawn(api::listen(listener, tls, dispatcher))))
    };
    if let Some((cluster, listener)) = daemon.cluster().zip(node_listener) {
        listen(listener, Some(cluster.mesh.acceptor.clone()), dispatcher.for_nodes())?;
        // The next renewal says as much.
        daemon.open().unwrap_or_else(|error| tracing::warn!(%error, "cannot announce this node"));
    }
    listen(listener, tls, dispatcher)?;
    runtime.block_on(async {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    });
    if daemon.cluster().is_some() {
        tracing::info!("moving every sandbox to another node");
        daemon.drain(true).unwrap_or_else(|error| tracing::warn!(%error, "the drain is not complete"));
    }
    serving.iter().for_each(|listening| listening.abort());
    tracing::info!("suspending every sandbox, to resume them at the next start");
    let failures = daemon.stop();
    runtime.shutdown_background();
    if failures == 0 { Ok(0) } else { Err(format!("{failures} sandboxes could not be suspended").into()) }
}
