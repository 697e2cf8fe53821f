//! The HTTP connections that serve one connection of the guest. No other connection shares them.

use std::error::Error;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use hyper::body::{Body, Incoming};
use hyper::client::conn::{TrySendError, http1, http2};
use hyper::header::{CONTENT_LENGTH, COOKIE, HOST, HeaderValue, TRANSFER_ENCODING};
use hyper::rt::Executor;
use hyper::{Request, Response, Uri, Version};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::OwnedSemaphorePermit;
use tokio_rustls::TlsConnector;

use super::dial::{Failure, Socket, dial};
use super::http::{MAX_HEAD, MAX_HEADERS, Protocol};
use super::{Claim, Flow, HANDSHAKE_TIMEOUT, within};
use crate::lock;
use crate::policy::Query;

const ATTEMPTS: u32 = 3;
const MAX_IDLE: usize = 8;
const MAX_DIALLED: usize = 256;

pub enum Sender {
    Http1(http1::SendRequest<Incoming>),
    Http2(http2::SendRequest<Incoming>),
}

pub struct Upstream {
    flow: Arc<Flow>,
    query: Query,
    tls: bool,
    /// Whether the guest may have several requests under way.
    concurrent: bool,
    /// The socket that was dialled before the guest's SYN was answered.
    first_socket: Mutex<Option<Socket>>,
    /// Cleared once the server has declined HTTP/2.
    try_http2: AtomicBool,
    http2_sender: tokio::sync::Mutex<Option<http2::SendRequest<Incoming>>>,
    http1_pool: Mutex<Vec<http1::SendRequest<Incoming>>>,
    /// Every address that has been dialled must stay allowed.
    dialled: Mutex<Vec<Claim>>,
}

impl Upstream {
    /// `protocol` is what the guest speaks.
    pub fn new(flow: Arc<Flow>, query: Query, first_socket: Option<Socket>, protocol: Protocol) -> Self {
        Self {
            flow,
            query,
            tls: protocol.tls,
            concurrent: protocol.http2,
            first_socket: Mutex::new(first_socket),
            try_http2: AtomicBool::new(protocol.http2),
            http2_sender: tokio::sync::Mutex::default(),
            http1_pool: Mutex::default(),
            dialled: Mutex::default(),
        }
    }

    /// A connection that is ready for a request.
    pub async fn sender(&self) -> Result<Sender, Failure> {
        if self.try_http2.load(Ordering::Relaxed) {
            let mut shared = self.http2_sender.lock().await;
            if let Some(sender) = shared.clone().filter(|sender| !sender.is_closed()) {
                return Ok(Sender::Http2(sender));
            }
            if self.try_http2.load(Ordering::Relaxed) {
                let sender = self.connect(true).await?;
                match &sender {
                    Sender::Http2(sender) => *shared = Some(sender.clone()),
                    Sender::Http1(_) => self.try_http2.store(false, Ordering::Relaxed),
                }
                return Ok(sender);
            }
        }
        let idle = {
            let mut pool = lock(&self.http1_pool);
            pool.retain(|sender| !sender.is_closed());
            // Without concurrency the previous request has ended, so its connection is about to be ready.
            let index = pool.iter().position(|sender| sender.is_ready() || !self.concurrent);
            index.map(|index| pool.swap_remove(index))
        };
        if let Some(mut sender) = idle
            && sender.ready().await.is_ok()
        {
            return Ok(Sender::Http1(sender));
        }
        self.connect(false).await
    }

    async fn connect(&self, offer_http2: bool) -> Result<Sender, Failure> {
        // A server that has closed the socket, or sent something unasked, needs a new one.
        let first = lock(&self.first_socket).take().take_if(Socket::is_quiet);
        let Socket { stream, address, permit } = match first {
            Some(socket) => socket,
            None => dial(&self.flow.sandbox, &self.query).await?,
        };
        self.claim(address)?;
        if !self.tls {
            return self.start(stream, permit, false).await;
        }
        let name = ServerName::try_from(self.query.host()).map_err(|error| self.failure(&error))?;
        let handshake = async {
            let config = self.flow.sandbox.gateway.upstream_tls().config(offer_http2).await?;
            within(HANDSHAKE_TIMEOUT, TlsConnector::from(config).connect(name, stream)).await
        };
        let stream = handshake.await.map_err(|error| {
            let advice = "if it has a private authority, the operator can pass --upstream-ca";
            Failure::Unreachable(format!("TLS with {} failed: {error}; {advice}", self.query.host()))
        })?;
        let (_, session) = stream.get_ref();
        let http2 = session.alpn_protocol() == Some(b"h2");
        self.start(stream, permit, http2).await
    }

    fn claim(&self, address: Option<IpAddr>) -> Result<(), Failure> {
        let mut dialled = lock(&self.dialled);
        if dialled.iter().any(|claim| claim.query.address == address) {
            return Ok(());
        }
        if dialled.len() >= MAX_DIALLED {
            dialled.remove(0);
        }
        let query = Query { address, ..self.query.clone() };
        let (claim, _) = self.flow.claim(query).map_err(Failure::Denied)?;
        dialled.push(claim);
        Ok(())
    }

    async fn start(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        permit: OwnedSemaphorePermit,
        http2: bool,
    ) -> Result<Sender, Failure> {
        let stream = TokioIo::new(stream);
        let tasks = &self.flow.tasks;
        if http2 {
            let handshake =
                http2::Builder::new(tasks.clone()).max_header_list_size(MAX_HEAD).handshake(stream);
            let (sender, connection) = handshake.await.map_err(|error| self.failure(&error))?;
            tasks.execute(async move {
                let _permit = permit;
                _ = connection.await;
            });
            return Ok(Sender::Http2(sender));
        }
        let handshake =
            http1::Builder::new().preserve_header_case(true).max_headers(MAX_HEADERS).handshake(stream);
        let (sender, connection) = handshake.await.map_err(|error| self.failure(&error))?;
        tasks.execute(async move {
            let _permit = permit;
            _ = connection.with_upgrades().await;
        });
        Ok(Sender::Http1(sender))
    }

    /// Sends a request whose target is a path and whose `Host` is set.
    pub async fn send(
        &self,
        mut sender: Sender,
        mut request: Request<Incoming>,
    ) -> Result<Response<Incoming>, Failure> {
        // Sending over HTTP/2 rewrites both, so a retry must put them back.
        let host = request.headers().get(HOST).cloned();
        let target = request.uri().clone();
        let mut attempts_left = ATTEMPTS;
        loop {
            let mut error = match self.send_once(sender, request).await? {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            attempts_left -= 1;
            // A connection that the server is closing, as after a GOAWAY, hands back what it has not sent.
            request = match error.take_message() {
                Some(unsent) if attempts_left > 0 => unsent,
                _ => return Err(self.failure(&error.into_error())),
            };
            if let Some(host) = &host {
                request.headers_mut().insert(HOST, host.clone());
            }
            *request.uri_mut() = target.clone();
            sender = self.sender().await?;
        }
    }

    async fn send_once(
        &self,
        sender: Sender,
        mut request: Request<Incoming>,
    ) -> Result<Result<Response<Incoming>, TrySendError<Request<Incoming>>>, Failure> {
        match sender {
            Sender::Http2(mut sender) => {
                let host = request.headers_mut().remove(HOST).unwrap_or(HeaderValue::from_static(""));
                let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
                let uri =
                    Uri::builder().scheme("https").authority(host.as_bytes()).path_and_query(target).build();
                *request.uri_mut() = uri.map_err(|error| self.failure(&error))?;
                *request.version_mut() = Version::HTTP_2;
                Ok(sender.try_send_request(request).await)
            }
            Sender::Http1(mut sender) => {
                *request.version_mut() = Version::HTTP_11;
                if !request.body().is_end_stream() && !request.headers().contains_key(CONTENT_LENGTH) {
                    request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
                }
                // HTTP/2 may split cookies, and HTTP/1.1 may not.
                let cookies: Vec<_> =
                    request.headers().get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
                if cookies.len() > 1
                    && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
                {
                    request.headers_mut().insert(COOKIE, joined);
                }
                let response = sender.try_send_request(request).await;
                let mut pool = lock(&self.http1_pool);
                if response.is_ok() && pool.len() < MAX_IDLE {
                    pool.push(sender);
                }
                Ok(response)
            }
        }
    }

    /// Leaves out the error's sources, which can quote the server and so a secret.
    fn failure(&self, error: &dyn Error) -> Failure {
        Failure::Unreachable(format!("the request to {} failed: {error}; try again", self.query.host()))
    }
}
