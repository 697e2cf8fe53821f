//! HTTP between nodes, over TLS in which each end proves that it holds the shared key.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, Uri, Version};
use axum::response::Response;
use bytes::Bytes;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustix::net::sockopt;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt};

use crate::error::explain;
use crate::{Error, Members, PlacementRequest, Result, SharedKey, join_upgrades};

/// A node's certificate is for the host `ID.node`, so a node that has taken over another's address is not mistaken
/// for that node.
const DOMAIN: &str = ".node";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);
const MAX_IDLE_CONNECTIONS_PER_NODE: usize = 32;

type Connector = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;

/// The connections to the other nodes.
pub struct Mesh {
    /// The nodes that are alive.
    pub members: Arc<Members>,
    /// Accepts other nodes' connections to this node's listener.
    pub acceptor: TlsAcceptor,
    client: Client<Connector, Body>,
}

/// A request that got no answer.
#[derive(Debug, thiserror::Error)]
#[error("cannot reach the node {node}: {why}")]
pub struct Undelivered {
    /// Whether the request may have reached the node.
    pub was_sent: bool,
    node: String,
    why: String,
}

async fn dial(members: Arc<Members>, uri: Uri) -> io::Result<TokioIo<TcpStream>> {
    let id = uri.host().and_then(|host| host.strip_suffix(DOMAIN));
    let Some(node) = id.and_then(|id| members.get(id)) else {
        return Err(io::Error::other("it has left"));
    };
    let address: SocketAddr = node.announcement().address.parse().map_err(io::Error::other)?;
    let stream = TcpStream::connect(address).await?;
    // An idle stream must still end when its node has died.
    sockopt::set_socket_keepalive(&stream, true)?;
    sockopt::set_tcp_keepidle(&stream, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(&stream, KEEPALIVE_INTERVAL)?;
    stream.set_nodelay(true)?;
    Ok(TokioIo::new(stream))
}

impl Mesh {
    /// The mesh of the node [`Members::me`].
    pub fn new(key: &SharedKey, members: Arc<Members>) -> Result<Self> {
        let host = format!("{}{DOMAIN}", members.me());
        let tls = key.tls(host).map_err(|error| Error::Invalid(format!("cannot set up TLS: {error}")))?;
        let tcp = {
            let members = Arc::clone(&members);
            tower::service_fn(move |uri| dial(Arc::clone(&members), uri))
        };
        let https = HttpsConnector::from((tcp, tls.client));
        let connector = tower::service_fn(move |uri| {
            let connecting = tokio::time::timeout(CONNECT_TIMEOUT, https.clone().oneshot(uri));
            async { connecting.await.unwrap_or_else(|_| Err("it does not answer".into())) }
        });
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS_PER_NODE)
            .build(Connector::new(connector));
        Ok(Self { members, acceptor: Arc::new(tls.server).into(), client })
    }

    /// Streams a request to a node and the response back, including an upgrade. Gives up if the node leaves.
    pub async fn send(&self, node: &str, mut request: Request) -> Result<Response, Undelivered> {
        let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
        let uri = Uri::builder()
            .scheme("https")
            .authority(format!("{node}{DOMAIN}"))
            .path_and_query(target)
            .build()
            .map_err(|error| Undelivered {
                was_sent: false,
                node: self.name_of(node),
                why: error.to_string(),
            })?;
        *request.uri_mut() = uri;
        *request.version_mut() = Version::HTTP_11;
        let client_upgrade = hyper::upgrade::on(&mut request);

        let mut departures = self.members.departures();
        let answer = tokio::select! {
            biased;
            answer = self.client.request(request) => answer,
            _ = departures.wait_for(|()| self.members.get(node).is_none()) => {
                return Err(Undelivered { was_sent: true, node: self.name_of(node), why: "it has left".into() });
            }
        };
        let mut response = answer.map_err(|error| Undelivered {
            was_sent: !error.is_connect(),
            node: self.name_of(node),
            why: explain(&error),
        })?;
        join_upgrades(client_upgrade, &mut response);
        Ok(response.map(Body::new))
    }

    /// Offers a create to a few nodes in turn, until a node answers with another status than 503.
    ///
    /// `answer_here` handles the request on this node. It is also called when no node seems to have room.
    pub async fn place_request<F: Future<Output = Response>>(
        &self,
        placement: &PlacementRequest,
        request: Request<Bytes>,
        answer_here: impl Fn(Request) -> F,
    ) -> Result<Response, Undelivered> {
        let request = || request.clone().map(Body::from);
        let mut last_refusal = None;
        for node in self.members.rank(placement) {
            node.reserve(placement.memory_mib);
            let answer = if node.id == self.members.me() {
                Ok(answer_here(request()).await)
            } else {
                self.send(&node.id, request()).await
            };
            match answer {
                Ok(response) if response.status() != StatusCode::SERVICE_UNAVAILABLE => return Ok(response),
                // The node may have created the sandbox, so no other node must.
                Err(failure) if failure.was_sent => return Err(failure),
                refusal => last_refusal = Some(refusal),
            }
            // Count the node as fully loaded until its next announcement.
            node.reserve(node.announcement().capacity_mib);
        }
        match last_refusal {
            Some(refusal) => refusal,
            None => Ok(answer_here(request()).await),
        }
    }

    /// A node's name for messages, or its id if the node has left.
    fn name_of(&self, id: &str) -> String {
        match self.members.get(id) {
            Some(node) => node.announcement().name.clone(),
            None => id.into(),
        }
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
        let announcement =
            Announcement { address: listener.local_addr().unwrap().to_string(), ..Announcement::default() };
        let mesh = |me: &str, key: &str| {
            let members = Members::new(me);
            members.announce("server", announcement.clone());
            members.announce("former", announcement.clone());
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
        let tls =
            |key: &str| SharedKey::new(&key.repeat(32)).unwrap().tls("client.node".into()).unwrap().client;
        let anonymous = rustls::ClientConfig::builder_with_provider(crate::install_crypto_provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(rustls::RootCertStore::empty());
        for stranger in [tls("x"), anonymous.with_no_client_auth()] {
            let mut config = tls("k");
            config.client_auth_cert_resolver = stranger.client_auth_cert_resolver;
            let stream = TcpStream::connect(&announcement.address).await.unwrap();
            let connecting = tokio_rustls::TlsConnector::from(Arc::new(config))
                .connect("server.node".try_into().unwrap(), stream);
            let error = tokio::io::AsyncReadExt::read_u8(&mut connecting.await.unwrap()).await.unwrap_err();
            assert!(error.to_string().contains("alert"), "{error}");
        }
    }
}
