//! Gives a sandbox's port a URL that the client's machine can use.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::uri::Authority;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;

use super::Failure;
use super::agent::Agent;
use super::daemon::Daemon;
use crate::error::Doing;
use crate::lock;

const MAX_FORWARDED_PORTS: usize = 128;
/// Further connections wait in the listener's backlog.
const MAX_CONNECTIONS_PER_PORT: usize = 128;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(200);

pub(crate) enum Urls {
    /// For a client on this machine: ports of the loopback address, which need no DNS.
    Forwarded(Mutex<Vec<Forwarder>>),
    /// For a client that reaches the daemon at `authority`: the sandbox's host names under it.
    HostNames { scheme: &'static str, authority: Authority },
}

pub(super) struct Address {
    pub url: String,
    /// The Host header that requests need, if the URL cannot name the sandbox.
    pub host_header: Option<String>,
}

impl Urls {
    pub(crate) fn forwarded() -> Self {
        Self::Forwarded(Mutex::default())
    }

    pub(super) fn open(&self, daemon: &Daemon, id: &str, port: u16) -> Result<Address, Failure> {
        let mut forwarders = match self {
            Self::HostNames { scheme, authority } => return Ok(by_host_name(scheme, authority, id, port)),
            Self::Forwarded(forwarders) => lock(forwarders),
        };
        if let Some(forwarder) = forwarders.iter().find(|it| it.sandbox == id && it.port == port) {
            return Ok(forwarder.address());
        }
        if forwarders.len() == MAX_FORWARDED_PORTS {
            return Err(
                format!("{MAX_FORWARDED_PORTS} ports have URLs already; use one of them again").into()
            );
        }
        let forwarder = Forwarder::start(daemon, id, port)?;
        let address = forwarder.address();
        forwarders.push(forwarder);
        Ok(address)
    }

    /// Ends the URLs of a sandbox.
    pub(super) fn close(&self, id: &str) {
        if let Self::Forwarded(forwarders) = self {
            lock(forwarders).retain(|forwarder| forwarder.sandbox != id);
        }
    }
}

fn by_host_name(scheme: &str, daemon: &Authority, id: &str, port: u16) -> Address {
    let daemons_port = daemon.port().map(|port| format!(":{port}")).unwrap_or_default();
    let domain = match daemon.host().trim_matches(['[', ']']).parse::<IpAddr>() {
        Err(_) => daemon.host(),
        Ok(address) if address.is_loopback() => "localhost",
        // An address has no names under it.
        Ok(_) => {
            return Address {
                url: format!("{scheme}://{daemon}/"),
                host_header: Some(format!("{port}-{id}")),
            };
        }
    };
    Address { url: format!("{scheme}://{port}-{id}.{domain}{daemons_port}/"), host_header: None }
}

/// Passes the connections of a local port on to a sandbox's port, until it is dropped.
pub(crate) struct Forwarder {
    sandbox: String,
    port: u16,
    local: SocketAddr,
    task: AbortHandle,
}

impl Forwarder {
    fn start(daemon: &Daemon, id: &str, port: u16) -> Result<Self, Failure> {
        let listener =
            std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).doing("listen on a local port")?;
        listener.set_nonblocking(true)?;
        let local = listener.local_addr()?;
        let task =
            tokio::spawn(forward(TcpListener::from_std(listener)?, daemon.clone(), id.to_owned(), port));
        Ok(Self { sandbox: id.to_owned(), port, local, task: task.abort_handle() })
    }

    fn address(&self) -> Address {
        Address { url: format!("http://{}/", self.local), host_header: None }
    }
}

impl Drop for Forwarder {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn forward(listener: TcpListener, daemon: Daemon, id: String, port: u16) {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS_PER_PORT));
    while let Ok(permit) = Arc::clone(&room).acquire_owned().await {
        let Ok((client, _)) = listener.accept().await else {
            // Out of descriptors, most likely, until another connection ends.
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let daemon = daemon.clone();
        let id = id.clone();
        tokio::spawn(async move {
            let _permit = permit;
            // After a failure, the client sees its connection close.
            let Ok(Some(agent)) = Agent::dial(&daemon, &id, port).await else { return };
            let _ = client.set_nodelay(true);
            cluster::splice(client, agent.stream).await;
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_under_the_name_that_the_client_used_for_the_daemon() {
        for (daemon, url, host_header) in [
            ("sandboxes.example.com", "https://80-id.sandboxes.example.com/", None),
            ("[::1]:7070", "https://80-id.localhost:7070/", None),
            ("192.0.2.1:7070", "https://192.0.2.1:7070/", Some("80-id")),
        ] {
            let address = by_host_name("https", &daemon.parse().unwrap(), "id", 80);
            assert_eq!(address.url, url);
            assert_eq!(address.host_header.as_deref(), host_header);
        }
    }
}
