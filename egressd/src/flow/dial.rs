//! The only place that opens a connection to the outside.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::within;
use crate::link::Sandbox;
use crate::policy::Query;
use crate::route::is_local;

/// For resolving a name, and again for connecting.
const TIMEOUT: Duration = Duration::from_secs(30);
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

/// Connects to what `query` names. The caller has checked the query, except for the addresses behind its name.
pub async fn dial(sandbox: &Sandbox, query: &Query) -> Result<Socket, Failure> {
    let unreachable = |error: io::Error| {
        Failure::Unreachable(format!("cannot reach {}:{}: {error}", query.host(), query.port))
    };
    let Ok(permit) = sandbox.upstream_permits.clone().try_acquire_owned() else {
        return Err(unreachable(io::Error::other("the sandbox has too many connections; close some")));
    };
    let addresses = resolve(sandbox, query).await.map_err(unreachable)?;
    let mut usable = Vec::new();
    let mut failure = unreachable(io::Error::other("the name has no address"));
    for address in addresses {
        let target = SocketAddr::new(address.to_canonical(), query.port);
        match check_target(sandbox, query, target) {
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
    let (stream, address) = within(TIMEOUT, race(usable)).await.map_err(unreachable)?;
    stream.set_nodelay(true).map_err(unreachable)?;
    rustix::net::sockopt::set_socket_keepalive(&stream, true).map_err(|error| unreachable(error.into()))?;
    Ok(Socket { stream, address, permit })
}

async fn resolve(sandbox: &Sandbox, query: &Query) -> io::Result<Vec<IpAddr>> {
    let Some(name) = &query.name else { return Ok(Vec::from_iter(query.address)) };
    let resolver = &sandbox.gateway.settings().resolver;
    // Boxed, so that a flow holds the resolver's large state only during the lookup.
    within(TIMEOUT, Box::pin(resolver.look_up(name, &sandbox.lookup_permits))).await
}

/// Both the policy and the operator's guard must allow the address.
fn check_target(sandbox: &Sandbox, query: &Query, target: SocketAddr) -> Result<(), String> {
    let decision = sandbox.decide(&Query { address: Some(target.ip()), ..query.clone() });
    if !decision.is_allowed() {
        return Err(decision.to_string());
    }
    sandbox.gateway.settings().guard(target, is_local)
}

/// Tries the targets in order, each with a head start on the next, and returns the first connection made.
async fn race(targets: Vec<SocketAddr>) -> io::Result<(TcpStream, IpAddr)> {
    let mut waiting = targets.into_iter();
    let mut attempts = JoinSet::new();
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
