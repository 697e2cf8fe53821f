//! The HTTP connections that serve one connection of the guest's. They are never shared with another.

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
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::dial::{Failure, Socket, dial};
use super::http::{MAX_HEAD, MAX_HEADERS};
use super::{Flow, HANDSHAKE};
use crate::lock;
use crate::policy::Query;

const ATTEMPTS: u32 = 3;
const MAX_IDLE: usize = 8;

pub enum Sender {
    One(http1::SendRequest<Incoming>),
    Two(http2::SendRequest<Incoming>),
}

pub struct Upstream {
    flow: Arc<Flow>,
    query: Query,
    tls: bool,
    /// Whether the guest may have several requests under way.
    concurrent: bool,
    /// The socket that was dialled before the guest's SYN was answered.
    first: Mutex<Option<Socket>>,
    try_http2: AtomicBool,
    shared: tokio::sync::Mutex<Option<http2::SendRequest<Incoming>>>,
    pool: Mutex<Vec<http1::SendRequest<Incoming>>>,
    /// Every address that has been dialled must stay allowed.
    dialled: Mutex<Vec<Arc<Query>>>,
}

impl Upstream {
    pub fn new(flow: Arc<Flow>, query: Query, first: Option<Socket>, tls: bool, http2: bool) -> Self {
        let (shared, pool, dialled) = Default::default();
        Self {
            flow,
            query,
            tls,
            concurrent: http2,
            first: Mutex::new(first),
            try_http2: http2.into(),
            shared,
            pool,
            dialled,
        }
    }

    /// A connection that is ready for a request.
    pub async fn sender(&self) -> Result<Sender, Failure> {
        if self.try_http2.load(Ordering::Relaxed) {
            let mut shared = self.shared.lock().await;
            if let Some(sender) = shared.clone().filter(|sender| !sender.is_closed()) {
                return Ok(Sender::Two(sender));
            }
            if self.try_http2.load(Ordering::Relaxed) {
                let sender = self.connect(true).await?;
                match &sender {
                    Sender::Two(sender) => *shared = Some(sender.clone()),
                    Sender::One(_) => self.try_http2.store(false, Ordering::Relaxed),
                }
                return Ok(sender);
            }
        }
        let idle = {
            let mut pool = lock(&self.pool);
            pool.retain(|sender| !sender.is_closed());
            // A lone request's forerunner has ended, so its connection is about to be ready.
            let index = pool.iter().position(|sender| sender.is_ready() || !self.concurrent);
            index.map(|index| pool.swap_remove(index))
        };
        if let Some(mut sender) = idle
            && sender.ready().await.is_ok()
        {
            return Ok(Sender::One(sender));
        }
        self.connect(false).await
    }

    async fn connect(&self, offer_http2: bool) -> Result<Sender, Failure> {
        let is_quiet = |socket: &Socket| {
            socket
                .stream
                .try_read(&mut [0])
                .is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
        };
        let first = lock(&self.first).take().filter(is_quiet);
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
            let config = self.flow.sandbox.gateway.client_config(offer_http2).await?;
            timeout(HANDSHAKE, TlsConnector::from(config).connect(name, stream)).await?
        };
        let stream = handshake.await.map_err(|error| {
            let advice = "if it has a private authority, the operator can pass --upstream-ca";
            Failure::Unreachable(format!("TLS with {} failed: {error}; {advice}", self.query.host()))
        })?;
        let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        self.start(stream, permit, http2).await
    }

    fn claim(&self, address: IpAddr) -> Result<(), Failure> {
        let mut dialled = lock(&self.dialled);
        if !dialled.iter().any(|query| query.address == Some(address)) {
            if dialled.len() >= 256 {
                dialled.remove(0);
            }
            let query = Query { address: Some(address), ..self.query.clone() };
            dialled.push(self.flow.claim(query).map_err(Failure::Denied)?.0);
        }
        Ok(())
    }

    async fn start(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        permit: OwnedSemaphorePermit,
        http2: bool,
    ) -> Result<Sender, Failure> {
        let (stream, tasks) = (TokioIo::new(stream), &self.flow.tasks);
        if http2 {
            let handshake =
                http2::Builder::new(tasks.clone()).max_header_list_size(MAX_HEAD).handshake(stream);
            let (sender, connection) = handshake.await.map_err(|error| self.failure(&error))?;
            tasks.execute(async move { drop((connection.await, permit)) });
            return Ok(Sender::Two(sender));
        }
        let handshake =
            http1::Builder::new().preserve_header_case(true).max_headers(MAX_HEADERS).handshake(stream);
        let (sender, connection) = handshake.await.map_err(|error| self.failure(&error))?;
        tasks.execute(async move { drop((connection.with_upgrades().await, permit)) });
        Ok(Sender::One(sender))
    }

    /// Sends a request whose target is a path and whose `Host` is set.
    pub async fn send(
        &self,
        sender: Sender,
        request: Request<Incoming>,
    ) -> Result<Response<Incoming>, Failure> {
        let (host, target) = (request.headers().get(HOST).cloned(), request.uri().clone());
        let (mut attempt, mut left) = (self.send_once(sender, request).await?, ATTEMPTS - 1);
        loop {
            let mut error = match attempt {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            // A connection that the server is closing, as after a GOAWAY, hands back what it has not sent.
            let unsent = error.take_message().filter(|_| left > 0);
            let mut request = unsent.ok_or_else(|| self.failure(&error.into_error()))?;
            request.headers_mut().extend(host.clone().map(|host| (HOST, host)));
            *request.uri_mut() = target.clone();
            (attempt, left) = (self.send_once(self.sender().await?, request).await?, left - 1);
        }
    }

    async fn send_once(
        &self,
        sender: Sender,
        mut request: Request<Incoming>,
    ) -> Result<Result<Response<Incoming>, TrySendError<Request<Incoming>>>, Failure> {
        match sender {
            Sender::Two(mut sender) => {
                let host = request.headers_mut().remove(HOST).unwrap_or(HeaderValue::from_static(""));
                let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
                let uri =
                    Uri::builder().scheme("https").authority(host.as_bytes()).path_and_query(target).build();
                *request.uri_mut() = uri.map_err(|error| self.failure(&error))?;
                *request.version_mut() = Version::HTTP_2;
                Ok(sender.try_send_request(request).await)
            }
            Sender::One(mut sender) => {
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
                let mut pool = lock(&self.pool);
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
