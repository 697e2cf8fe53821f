//! HTTP between nodes, over TLS in which each end proves that it holds the shared key.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{Uri, Version};
use axum::response::Response;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt};

use crate::error::explain;
use crate::{Error, Members, Result, SharedKey, join_upgrades};

/// A node's certificate names it, so one that has taken over another's address is not mistaken for it.
const DOMAIN: &str = ".node";
const CONNECTING: Duration = Duration::from_secs(10);
const IDLE: Duration = Duration::from_secs(90);
const MAX_IDLE_EACH: usize = 32;

type Connector = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;

/// The way to the other nodes.
pub struct Mesh {
    /// Who they are.
    pub members: Arc<Members>,
    /// For the listener that they connect to.
    pub acceptor: TlsAcceptor,
    client: Client<Connector, Body>,
}

/// A request that got no answer.
#[derive(Debug, thiserror::Error)]
#[error("cannot reach the node {node}: {why}")]
pub struct Undelivered {
    /// Whether it may have arrived.
    pub was_sent: bool,
    node: String,
    why: String,
}

async fn dial(members: Arc<Members>, uri: Uri) -> io::Result<TokioIo<TcpStream>> {
    let node = uri.host().and_then(|host| members.get(host.strip_suffix(DOMAIN)?));
    let address = node.ok_or_else(|| io::Error::other("it has left"))?.said.address.parse::<SocketAddr>();
    let stream = TcpStream::connect(address.map_err(io::Error::other)?).await?;
    // A stream that is silent must still end when its node has died.
    rustix::net::sockopt::set_socket_keepalive(&stream, true)?;
    rustix::net::sockopt::set_tcp_keepidle(&stream, CONNECTING)?;
    rustix::net::sockopt::set_tcp_keepintvl(&stream, CONNECTING)?;
    stream.set_nodelay(true).map(|()| TokioIo::new(stream))
}

impl Mesh {
    /// For the node that `members` calls its own.
    pub fn new(key: &SharedKey, members: Arc<Members>) -> Result<Self> {
        let tls = key.tls(format!("{}{DOMAIN}", members.me()));
        let (server, client) = tls.map_err(|error| Error::Invalid(format!("cannot set up TLS: {error}")))?;
        let known = Arc::clone(&members);
        let secure =
            HttpsConnector::from((tower::service_fn(move |uri| dial(Arc::clone(&known), uri)), client));
        let connector = tower::service_fn(move |uri| {
            let connecting = tokio::time::timeout(CONNECTING, secure.clone().oneshot(uri));
            async { connecting.await.unwrap_or_else(|_| Err("it does not answer".into())) }
        });
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE)
            .pool_max_idle_per_host(MAX_IDLE_EACH)
            .build(Connector::new(connector));
        Ok(Self { members, acceptor: Arc::new(server).into(), client })
    }

    /// Streams a request to a node and its answer back, upgrades too. It gives up when that node has gone.
    pub async fn send(&self, node: &str, mut request: Request) -> Result<Response, Undelivered> {
        let failure = |was_sent, why| {
            let node = self.members.get(node).map_or(node.into(), |known| known.said.name.clone());
            Undelivered { was_sent, node, why }
        };
        let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
        let uri = Uri::builder()
            .scheme("https")
            .authority(format!("{node}{DOMAIN}"))
            .path_and_query(target)
            .build();
        *request.uri_mut() = uri.map_err(|error| failure(false, error.to_string()))?;
        *request.version_mut() = Version::HTTP_11;
        let (clients_side, mut departures) = (hyper::upgrade::on(&mut request), self.members.departures());
        let mut response = tokio::select! {
            biased;
            answer = self.client.request(request) => answer.map_err(|error| failure(!error.is_connect(), explain(&error)))?,
            _ = departures.wait_for(|()| self.members.get(node).is_none()) => return Err(failure(true, "it has left".into())),
        };
        join_upgrades(clients_side, &mut response);
        Ok(response.map(Body::new))
    }
}

#[cfg(test)]
mod tests {
    use hyper::server::conn::http1;
    use tokio::net::TcpListener;

    use super::*;
    use crate::Announcement;

    #[tokio::test]
    async fn only_a_holder_of_the_key_is_served_and_only_by_the_node_that_it_meant() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let said =
            Announcement { address: listener.local_addr().unwrap().to_string(), ..Announcement::default() };
        let mesh = |me: &str, key: &str| {
            let members = Members::new(me);
            ["server", "former"].into_iter().for_each(|id| members.announce(id, said.clone()));
            Mesh::new(&SharedKey::new(&key.repeat(32)).unwrap(), members).unwrap()
        };
        let acceptor = mesh("server", "k").acceptor;
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let Ok(stream) = acceptor.accept(stream).await else { continue };
                let answer =
                    hyper::service::service_fn(async |_| io::Result::Ok(Response::new(Body::empty())));
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), answer));
            }
        });
        let call = async |from: Mesh, to| from.send(to, Request::default()).await;
        assert_eq!(call(mesh("client", "k"), "server").await.unwrap().status(), 200);
        for (key, to) in [("x", "server"), ("k", "former"), ("k", "unknown")] {
            assert!(!call(mesh("client", key), to).await.unwrap_err().was_sent, "{key} {to}");
        }

        // A client that trusts the server, but has a stranger's certificate or none.
        let tls = |key: &str| SharedKey::new(&key.repeat(32)).unwrap().tls("client.node".into()).unwrap().1;
        let anonymous = rustls::ClientConfig::builder_with_provider(crate::cryptography())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(rustls::RootCertStore::empty());
        for stranger in [tls("x"), anonymous.with_no_client_auth()] {
            let mut config = tls("k");
            config.client_auth_cert_resolver = stranger.client_auth_cert_resolver;
            let stream = TcpStream::connect(&said.address).await.unwrap();
            let connecting = tokio_rustls::TlsConnector::from(Arc::new(config))
                .connect("server.node".try_into().unwrap(), stream);
            let error = tokio::io::AsyncReadExt::read_u8(&mut connecting.await.unwrap()).await.unwrap_err();
            assert!(error.to_string().contains("alert"), "{error}");
        }
    }
}
