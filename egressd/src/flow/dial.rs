//! The only place that resolves a name or opens a socket to the outside.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};

use crate::link::Sandbox;
use crate::policy::Query;
use crate::settings::is_local;

const PATIENCE: Duration = Duration::from_secs(30);
/// How long an address has to itself before the next is tried too.
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;

pub enum Failure {
    Denied(String),
    Unreachable(String),
}

pub struct Socket {
    pub stream: TcpStream,
    pub address: IpAddr,
    pub permit: OwnedSemaphorePermit,
}

/// Connects to what `query` names. The caller has judged it, but for the address.
pub async fn dial(sandbox: &Sandbox, query: &Query) -> Result<Socket, Failure> {
    let unreachable = |error: io::Error| {
        Failure::Unreachable(format!("cannot reach {}:{}: {error}", query.host(), query.port))
    };
    let permit = (sandbox.upstreams.clone().try_acquire_owned())
        .map_err(|_| unreachable(io::Error::other("the sandbox has too many connections; close some")))?;
    let addresses = match &query.name {
        Some(name) => {
            async { timeout(PATIENCE, resolve(sandbox, name)).await? }.await.map_err(unreachable)?
        }
        None => query.address.into_iter().collect(),
    };
    let (mut usable, mut failure) = (Vec::new(), unreachable(io::Error::other("the name has no address")));
    for address in addresses.into_iter().map(|address| address.to_canonical()) {
        let (target, decision) = (
            SocketAddr::new(address, query.port),
            sandbox.decide(&Query { address: Some(address), ..query.clone() }),
        );
        let allowed = if decision.is_allowed() { Ok(()) } else { Err(decision.to_string()) };
        match allowed.and_then(|()| sandbox.gateway.settings().guard(target, is_local)) {
            Ok(()) => usable.push(target),
            Err(reason) => failure = Failure::Denied(reason),
        }
    }
    let Some(first) = usable.first().copied() else { return Err(failure) };
    // The other family comes second, in case the first is broken on this host.
    if let Some(other) = usable.iter().position(|target| target.is_ipv4() != first.is_ipv4()) {
        usable.swap(1, other);
    }
    usable.truncate(MAX_ADDRESSES);
    let (stream, address) = async { timeout(PATIENCE, race(usable)).await? }.await.map_err(unreachable)?;
    stream.set_nodelay(true).map_err(unreachable)?;
    rustix::net::sockopt::set_socket_keepalive(&stream, true).map_err(|error| unreachable(error.into()))?;
    Ok(Socket { stream, address, permit })
}

async fn resolve(sandbox: &Sandbox, name: &str) -> io::Result<Vec<IpAddr>> {
    let settings = sandbox.gateway.settings();
    if let Some(addresses) = settings.fixed.get(name) {
        return Ok(addresses.clone());
    }
    // The permit goes with the thread, which runs on if the guest gives up.
    let permit = sandbox.lookups.clone().acquire_owned().await;
    let (name, gateway) = (name.to_owned(), sandbox.gateway.clone());
    spawn_blocking(move || {
        let _permit = permit;
        gateway.settings().look_up(&name)
    })
    .await?
}

async fn race(targets: Vec<SocketAddr>) -> io::Result<(TcpStream, IpAddr)> {
    let (mut waiting, mut attempts) = (targets.into_iter(), JoinSet::new());
    loop {
        if let Some(target) = waiting.next() {
            attempts.spawn(async move { io::Result::Ok((TcpStream::connect(target).await?, target.ip())) });
        }
        tokio::select! {
            Some(result) = attempts.join_next() => {
                let result = result?;
                if result.is_ok() || attempts.len() + waiting.len() == 0 {
                    return result;
                }
            }
            () = sleep(HEAD_START), if waiting.len() > 0 => {}
            else => return Err(io::ErrorKind::AddrNotAvailable.into()),
        }
    }
}
