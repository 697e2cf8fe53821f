//! Serves frame sockets, for those who embed the VMM alone. Each connection to the listener is one guest.

use std::error::Error;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;
use std::{env, fs, io};

use clap::Parser;
use egressd::{Access, AuditLog, Authority, Cidr, Gateway, Names, Policy, Rule, Secret, Settings};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A network for guests that reaches only what is allowed.
///
/// Once it listens, it prints one line of JSON with what a guest needs to know.
#[derive(Parser)]
#[command(version)]
struct Options {
    /// The Unix SOCK_SEQPACKET socket to listen on
    #[arg(long, value_name = "PATH")]
    listen: PathBuf,
    /// The folder that keeps the certificate authority
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// Allow a host, such as example.com or 'GET *.example.com/v1'
    #[arg(long, value_name = "RULE")]
    allow: Vec<Rule>,
    /// Read rules from a TOML file
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Let guests use our variable NAME in requests to HOST, without seeing it
    #[arg(long, value_name = "NAME@HOST[,HOST]")]
    secret: Vec<String>,
    /// Append each decision to this file, as a line of JSON
    #[arg(long, value_name = "FILE")]
    audit_log: Option<PathBuf>,
    /// Let rules reach a private range of addresses
    #[arg(long, value_name = "CIDR")]
    allow_private: Vec<Cidr>,
    /// Give a name a fixed address
    #[arg(long, value_name = "NAME=IP", value_parser = name_and_address)]
    resolve: Vec<(String, IpAddr)>,
    /// Also trust these PEM certificates for upstream servers
    #[arg(long, value_name = "FILE")]
    upstream_ca: Vec<PathBuf>,
}

fn name_and_address(text: &str) -> std::result::Result<(String, IpAddr), &'static str> {
    let pair = text.split_once('=').and_then(|(name, ip)| Some((name.to_owned(), ip.trim().parse().ok()?)));
    pair.ok_or("write NAME=IP, as in example.com=192.0.2.1")
}

fn read(path: &Path) -> Result<String> {
    Ok(fs::read_to_string(path).map_err(|source| egressd::Error::File { path: path.into(), source })?)
}

fn access(options: &Options) -> Result<Access> {
    let policy = Policy::from_toml(&options.policy.as_deref().map(read).transpose()?.unwrap_or_default())?;
    let mut access = Access::new(options.allow.iter().cloned().fold(policy, Policy::allow));
    for secret in &options.secret {
        // Someone may have put the value here, so the message does not quote it.
        let (name, hosts) = (secret.split_once('@').filter(|(name, _)| !name.contains('=')))
            .ok_or("write --secret NAME@HOST, and put the value in the variable NAME")?;
        if access.secrets.iter().any(|secret| secret.name() == name) {
            return Err(format!("the secret {name} is given twice; write --secret {name}@HOST,HOST").into());
        }
        let value = env::var_os(name).ok_or_else(|| format!("the variable {name} is not set; export it"))?;
        let hosts = hosts.split(',').map(str::parse).collect::<std::result::Result<Vec<_>, _>>()?;
        access = access.secret(Secret::new(name, value.as_bytes(), hosts)?);
    }
    Ok(access)
}

fn settings(options: &Options) -> Result<Settings> {
    let mut settings = options.allow_private.iter().copied().fold(Settings::new(), Settings::allow_private);
    for (name, address) in &options.resolve {
        settings = settings.resolve(name, *address);
    }
    for path in &options.upstream_ca {
        settings = settings.upstream_ca_pem(read(path)?);
    }
    let Some(log) = options.audit_log.as_ref().map(AuditLog::open).transpose()? else { return Ok(settings) };
    let warned = std::sync::Once::new();
    Ok(settings.on_audit(move |record| {
        if let Err(error) = log.write(record) {
            warned
                .call_once(|| eprintln!("egressd: cannot write the audit log, so records are lost: {error}"));
        }
    }))
}

fn listen(path: &Path) -> io::Result<AsyncFd<OwnedFd>> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = || net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None);
    let (listener, address) = (socket()?, SocketAddrUnix::new(path)?);
    if fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket())
        && net::connect(socket()?, &address) == Err(rustix::io::Errno::CONNREFUSED)
    {
        fs::remove_file(path)?;
    }
    // Whoever can connect can use the secrets. The file takes its mode from the socket.
    rustix::fs::fchmod(&listener, 0o600.into())?;
    net::bind(&listener, &address)?;
    net::listen(&listener, 128)?;
    #[allow(deprecated, reason = "it is sound for an `OwnedFd`, and its successor is unsafe")]
    AsyncFd::new(listener)
}

#[tokio::main]
async fn serve(options: Options) -> Result<()> {
    let access = access(&options)?;
    let gateway = Gateway::new(Authority::open(&options.state)?, settings(&options)?)?;
    let listener = listen(&options.listen).map_err(|error| {
        format!("cannot listen on {}: {error}; choose another path", options.listen.display())
    })?;
    let placeholders: serde_json::Map<_, _> =
        access.secrets.iter().map(|secret| (secret.name().to_owned(), secret.placeholder().into())).collect();
    let facts = serde_json::json!({
        "address": egressd::GUEST_ADDRESS,
        "prefix": egressd::PREFIX,
        "gateway": egressd::GATEWAY_ADDRESS,
        "mtu": egressd::MTU,
        "certificate": gateway.authority().certificate_pem(),
        "placeholders": placeholders,
    });
    println!("{facts}");
    for number in 1_u64.. {
        let accept = |listener: &OwnedFd| Ok(net::accept_with(listener, SocketFlags::CLOEXEC)?);
        let socket = listener.async_io(Interest::READABLE, accept).await;
        match socket
            .and_then(|socket| gateway.attach(&number.to_string(), socket, access.clone(), Names::default()))
        {
            Ok(link) => drop(tokio::spawn(async move { link.closed().await })),
            Err(error) => {
                eprintln!("egressd: cannot take a guest, and will try again: {error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = serve(Options::parse()) else { return ExitCode::SUCCESS };
    eprintln!("egressd: {error}{}", error.source().map(|source| format!(" ({source})")).unwrap_or_default());
    ExitCode::FAILURE
}
