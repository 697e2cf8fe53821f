//! Serves frame sockets, for programs that embed the VMM alone. Each connection to the listener is one guest.

use std::collections::BTreeMap;
use std::error::Error;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;
use std::{fs, io};

use clap::Parser;
use egressd::flags::{AccessFlags, OperatorFlags};
use egressd::{Authority, Gateway, Saved};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::Serialize;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// A network for guests that reaches only what is allowed.
///
/// Once it listens, it prints one line of JSON with what a guest needs to know.
#[derive(Parser)]
#[command(version)]
struct Options {
    /// The Unix SOCK_SEQPACKET socket to listen on
    #[arg(long, value_name = "PATH")]
    listen: PathBuf,
    /// The directory that holds the certificate authority
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    #[command(flatten)]
    access: AccessFlags,
    #[command(flatten)]
    operator: OperatorFlags,
}

/// The line of JSON that tells how to set up a guest.
#[derive(Serialize)]
struct GuestSetup<'a> {
    address: Ipv4Addr,
    certificate: &'a str,
    gateway: Ipv4Addr,
    mtu: u16,
    /// By the secret's name.
    placeholders: BTreeMap<&'a str, &'a str>,
    prefix: u8,
}

fn listen(path: &Path) -> io::Result<AsyncFd<OwnedFd>> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = || net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None);
    let listener = socket()?;
    let address = SocketAddrUnix::new(path)?;
    // A socket that nobody listens on is left from an earlier run.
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
    let access = options.access.access()?;
    let authority = Authority::open(&options.state)?;
    let settings = options.operator.settings(|_| (), |warning| eprintln!("egressd: {warning}"))?;
    let gateway = Gateway::new(authority, settings)?;
    let listener = listen(&options.listen).map_err(|error| {
        format!("cannot listen on {}: {error}; choose another path", options.listen.display())
    })?;
    let setup = GuestSetup {
        address: egressd::GUEST_ADDRESS,
        certificate: gateway.authority().certificate_pem(),
        gateway: egressd::GATEWAY_ADDRESS,
        mtu: egressd::MTU,
        placeholders: access.secrets.iter().map(|secret| (secret.name(), secret.placeholder())).collect(),
        prefix: egressd::PREFIX,
    };
    println!("{}", serde_json::to_string(&setup)?);
    for number in 1_u64.. {
        let accept = |listener: &OwnedFd| Ok(net::accept_with(listener, SocketFlags::CLOEXEC)?);
        let attach = |socket| gateway.attach(&number.to_string(), socket, access.clone(), Saved::default());
        match listener.async_io(Interest::READABLE, accept).await.and_then(attach) {
            Ok(link) => {
                tokio::spawn(async move { link.closed().await });
            }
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
    match error.source() {
        Some(source) => eprintln!("egressd: {error} ({source})"),
        None => eprintln!("egressd: {error}"),
    }
    ExitCode::FAILURE
}
