//! The only place that opens a connection to the outside.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_socks::TargetAddr;

use super::within;
use crate::link::Sandbox;
use crate::policy::{Query, normal_name};
use crate::proxy::Tunnel;
use crate::route::is_local;
use crate::{Gateway, Socks5};

/// For resolving a name, and again for connecting.
const TIMEOUT: Duration = Duration::from_secs(30);
/// How long an address has to itself before the next is tried too.
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;

pub enum Failure {
    Denied(String),
    Unreachable(String),
}

/// TCP, or TLS to a proxy.
pub trait Duplex: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Duplex for T {}

pub struct Socket {
    /// The buffer holds one byte, to see whether the server has spoken. Reads pass it by.
    pub stream: BufReader<Box<dyn Duplex>>,
    /// `None` if a proxy has resolved the name.
    pub address: Option<IpAddr>,
    pub permit: OwnedSemaphorePermit,
}

impl Socket {
    /// Whether the server has neither sent anything nor closed the connection.
    pub fn is_quiet(&mut self) -> bool {
        Pin::new(&mut self.stream).poll_fill_buf(&mut Context::from_waker(Waker::noop())).is_pending()
    }
}

/// Connects to what `query` names. The caller has checked the query, except for the addresses behind its name.
pub async fn dial(sandbox: &Sandbox, query: &Query) -> Result<Socket, Failure> {
    let check = |query: &Query| {
        let decision = sandbox.decide(query);
        if decision.is_allowed() { Ok(()) } else { Err(decision.to_string()) }
    };
    let dialler =
        Dialler { gateway: &sandbox.gateway, permits: &sandbox.lookup_permits, query, check: Some(&check) };
    let Ok(permit) = sandbox.upstream_permits.clone().try_acquire_owned() else {
        return Err(dialler.unreachable(io::Error::other("the sandbox has too many connections; close some")));
    };
    // Boxed, so that a flow holds its large state only while it dials.
    let (stream, address) = match sandbox.access().socks.clone() {
        Some(proxy) => Box::pin(dialler.open_through(&proxy)).await?,
        None => {
            let (stream, address) = Box::pin(dialler.open()).await?;
            (Box::new(stream) as Box<dyn Duplex>, address)
        }
    };
    Ok(Socket { stream: BufReader::with_capacity(1, stream), address, permit })
}

/// Decides on a query that has one of its addresses, or says why not.
type Check<'a> = dyn Fn(&Query) -> Result<(), String> + Sync + 'a;

/// Opens one connection, by whichever way the operator has set.
pub struct Dialler<'a> {
    pub gateway: &'a Gateway,
    /// For lookups.
    pub permits: &'a Arc<Semaphore>,
    pub query: &'a Query,
    /// Each address must pass this and the operator's guard. `None` for a server that the operator has chosen.
    pub check: Option<&'a Check<'a>>,
}

impl Dialler<'_> {
    /// Also returns the server's address, unless a proxy has resolved the name.
    pub async fn open(&self) -> Result<(TcpStream, Option<IpAddr>), Failure> {
        let unreachable = |error| self.unreachable(error);
        let (stream, address) = match self.resolving_proxy() {
            Some((tunnel, target)) => {
                let opening = open_tunnel(self.gateway, self.permits, tunnel, &target);
                (within(TIMEOUT, opening).await.map_err(unreachable)?, None)
            }
            None => {
                let targets = self.allowed_targets().await?;
                let (stream, address) =
                    within(TIMEOUT, self.connect_to_any(targets)).await.map_err(unreachable)?;
                (stream, Some(address))
            }
        };
        stream.set_nodelay(true).map_err(unreachable)?;
        rustix::net::sockopt::set_socket_keepalive(&stream, true)
            .map_err(|error| unreachable(error.into()))?;
        Ok((stream, address))
    }

    /// Like [`open`](Self::open), through a sandbox's own proxy, which is asked for an address that has been checked.
    async fn open_through(&self, proxy: &Socks5) -> Result<(Box<dyn Duplex>, Option<IpAddr>), Failure> {
        let (target, address) = if self.resolving_proxy().is_some() {
            (TargetAddr::Domain(self.query.host().into(), self.query.port), None)
        } else {
            let targets = self.allowed_targets().await?;
            // Few proxies have IPv6.
            let target = *targets.iter().find(|target| target.is_ipv4()).unwrap_or(&targets[0]);
            (TargetAddr::Ip(target), Some(target.ip()))
        };
        match within(TIMEOUT, proxy.open(self.gateway, self.permits, target)).await {
            Ok(stream) => Ok((stream, address)),
            Err(error) => {
                Err(self.unreachable(io::Error::other(format!("the egress proxy failed: {error}"))))
            }
        }
    }

    /// If the operator's proxy resolves the name, no address will be checked, so the name must pass alone.
    /// Returns whether that is so.
    pub fn check_unresolved_name(&self) -> Result<bool, Failure> {
        let Some(check) = self.check.filter(|_| self.resolving_proxy().is_some()) else { return Ok(false) };
        let host = self.query.host();
        if normal_name(&host).is_none() {
            return Err(Failure::Denied(format!("{host:?} is no host's name")));
        }
        check(self.query).map_err(Failure::Denied)?;
        Ok(true)
    }

    fn unreachable(&self, error: io::Error) -> Failure {
        Failure::Unreachable(format!("cannot reach {}:{}: {error}", self.query.host(), self.query.port))
    }

    /// The proxy that is trusted to resolve the query's name, and what to ask it for.
    fn resolving_proxy(&self) -> Option<(Tunnel, String)> {
        let settings = self.gateway.settings();
        let name = self.query.name.as_ref().filter(|name| !settings.resolver.fixed.contains_key(*name))?;
        let target = format!("{name}:{}", self.query.port);
        let tunnel = settings.proxy.as_ref().filter(|proxy| proxy.resolves_names)?.tunnel_to(&target)?;
        Some((tunnel, target))
    }

    /// The addresses that pass the checks, in the order in which to try them.
    pub async fn allowed_targets(&self) -> Result<Vec<SocketAddr>, Failure> {
        let query = self.query;
        let settings = self.gateway.settings();
        let unreachable = |error| self.unreachable(error);
        let addresses = match &query.name {
            Some(name) => within(TIMEOUT, settings.resolver.look_up(name, self.permits)).await,
            None => Ok(Vec::from_iter(query.address)),
        };
        let addresses: Vec<_> = addresses.map_err(unreachable)?.iter().map(IpAddr::to_canonical).collect();
        let local_at_exit = match &settings.resolver.exit {
            Some(exit) => {
                Some(within(TIMEOUT, exit.find_local(addresses.clone())).await.map_err(unreachable)?)
            }
            None => None,
        };
        let is_local = |ip| local_at_exit.as_ref().map_or_else(|| is_local(ip), |local| local.contains(&ip));

        let mut usable = Vec::new();
        let mut failure = unreachable(io::Error::other("the name has no address"));
        for address in addresses {
            let target = SocketAddr::new(address, query.port);
            let checked = self.check.map_or(Ok(()), |check| {
                check(&Query { address: Some(address), ..query.clone() })?;
                settings.guard(target, is_local)
            });
            match checked {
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
        Ok(usable)
    }

    async fn connect_to_any(&self, targets: Vec<SocketAddr>) -> io::Result<(TcpStream, IpAddr)> {
        let by_name = self.query.name.as_ref().map(|name| format!("{name}:{}", self.query.port));
        // `NO_PROXY` may list the name, or the address.
        let proxy = self.gateway.settings().proxy.as_ref();
        let proxy = proxy.filter(|proxy| by_name.is_none_or(|target| proxy.tunnel_to(&target).is_some()));
        let attempt = |target: SocketAddr| {
            let tunnel = proxy.and_then(|proxy| proxy.tunnel_to(&target.to_string()));
            let gateway = self.gateway.clone();
            let permits = Arc::clone(self.permits);
            async move {
                let stream = match tunnel {
                    Some(tunnel) => open_tunnel(&gateway, &permits, tunnel, &target.to_string()).await?,
                    None => connect(gateway, target).await?,
                };
                Ok((stream, target.ip()))
            }
        };
        race(targets.into_iter().map(attempt).collect()).await
    }
}

/// The operator chose the proxy, so no guard applies to its own address.
async fn open_tunnel(
    gateway: &Gateway,
    permits: &Arc<Semaphore>,
    tunnel: Tunnel,
    target: &str,
) -> io::Result<TcpStream> {
    let opening = async {
        let addresses = match tunnel.host().parse() {
            Ok(address) => vec![address],
            Err(_) => gateway.settings().resolver.look_up(tunnel.host(), permits).await?,
        };
        let attempt = |address| connect(gateway.clone(), SocketAddr::new(address, tunnel.port()));
        let mut stream = race(addresses.into_iter().take(MAX_ADDRESSES).map(attempt).collect()).await?;
        tunnel.open(&mut stream, target).await?;
        io::Result::Ok(stream)
    };
    opening.await.map_err(|error| io::Error::other(format!("the upstream proxy failed: {error}")))
}

async fn connect(gateway: Gateway, target: SocketAddr) -> io::Result<TcpStream> {
    match &gateway.settings().resolver.exit {
        Some(exit) => exit.connect(target).await,
        None => TcpStream::connect(target).await,
    }
}

/// Starts the attempts in order, each with a head start on the next, and returns the first success.
async fn race<T: Send + 'static>(
    attempts: Vec<impl Future<Output = io::Result<T>> + Send + 'static>,
) -> io::Result<T> {
    let mut waiting = attempts.into_iter();
    let mut running = JoinSet::new();
    loop {
        if let Some(attempt) = waiting.next() {
            running.spawn(attempt);
        }
        tokio::select! {
            Some(result) = running.join_next() => {
                let result = result?;
                if result.is_ok() || running.len() + waiting.len() == 0 {
                    return result;
                }
            }
            () = sleep(HEAD_START), if waiting.len() > 0 => {}
            else => return Err(io::ErrorKind::AddrNotAvailable.into()),
        }
    }
}
