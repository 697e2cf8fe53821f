//! A blocking HTTP client, whose caller may make each of its connections.
//!
//! It follows redirects itself, so that the caller is asked for those too.

use std::cell::RefCell;
use std::collections::HashMap;
use std::error::Error as StdError;
use std::fmt::Display;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, LOCATION};
use reqwest::{Client, Method, StatusCode, Url};

use super::access::Dial;
use super::retry::{Attempt, Failure};
use super::runtime::Background;
use super::{proxy, relay};
use crate::{About, Error, Result, quoted};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
const READ_TIMEOUT: Duration = Duration::from_secs(60);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_REDIRECTS: usize = 10;
/// Redirects to ever new hosts must not pile up idle connections.
const MAX_CLIENTS: usize = 10;

/// A GET or a HEAD, or a POST if it has a form.
pub(super) struct Request {
    pub method: Method,
    pub url: Url,
    headers: HeaderMap,
    form: Option<String>,
}

impl Request {
    pub(super) fn to(url: &str) -> Result<Self> {
        let url = Url::parse(url).about(format!("{} is not a URL", quoted(url)))?;
        Ok(Self { method: Method::GET, url, headers: HeaderMap::new(), form: None })
    }

    pub(super) fn set_header(&mut self, name: HeaderName, value: &str) -> Result<()> {
        let value = HeaderValue::from_str(value).about(format!("cannot send the header {name}"))?;
        self.headers.insert(name, value);
        Ok(())
    }

    pub(super) fn set_form(&mut self, fields: &[(&str, &str)]) {
        self.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/x-www-form-urlencoded"));
        self.form = Some(form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish());
    }
}

/// Reading it gives the body.
pub(super) struct Response<'a> {
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// The URL that answered, after any redirects.
    pub url: Url,
    runtime: &'a Background,
    /// `None` once the body has ended or failed.
    body: Option<reqwest::Response>,
    unread: Bytes,
}

impl Read for Response<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() {
            let Some(mut body) = self.body.take() else { return Ok(0) };
            let (chunk, body) = self.runtime.wait_for(async move {
                let chunk = body.chunk().await;
                (chunk, body)
            })?;
            let chunk =
                chunk.map_err(|error| io::Error::other(root_cause(&error.without_url()).to_string()))?;
            if let Some(chunk) = chunk {
                self.unread = chunk;
                self.body = Some(body);
            }
        }
        let length = buffer.len().min(self.unread.len());
        buffer[..length].copy_from_slice(&self.unread.split_to(length));
        Ok(length)
    }
}

/// How a request reaches its host.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Route {
    Direct,
    Proxy(Url),
    /// The socket that leads to a connection of the caller's, once.
    Relayed(PathBuf),
}

#[derive(PartialEq, Eq, Hash)]
struct Destination {
    host: String,
    route: Route,
}

pub(super) struct Http {
    /// A registry on loopback may speak plain HTTP, and is never reached through a proxy.
    on_loopback: bool,
    dial: Option<Arc<Dial>>,
    tls: rustls::ClientConfig,
    clients: RefCell<HashMap<Destination, Client>>,
    runtime: Background,
}

impl Http {
    pub(super) fn new(on_loopback: bool, dial: Option<Arc<Dial>>) -> Result<Self> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .about("cannot set up TLS")?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let runtime = Background::start().about("cannot start the HTTP client")?;
        Ok(Self { on_loopback, dial, tls, clients: RefCell::default(), runtime })
    }

    /// Follows redirects. Any other status, an error too, is the caller's to judge.
    pub(super) fn send(&self, mut request: Request) -> Attempt<Response<'_>> {
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send_once(&request)?;
            if !response.status.is_redirection() || response.status == StatusCode::NOT_MODIFIED {
                return Ok(response);
            }
            self.redirect(&mut request, &response)?;
        }
        Err(cannot_reach("too many redirects").into())
    }

    /// Turns `request` into the request that `response` redirects to.
    fn redirect(&self, request: &mut Request, response: &Response<'_>) -> Result<()> {
        let location = response.headers.get(LOCATION).and_then(|value| value.to_str().ok());
        let Some(url) = location.and_then(|location| request.url.join(location).ok()) else {
            return Err(cannot_reach("a redirect has no valid location"));
        };
        // A form holds a refresh token, so it is never sent on.
        if request.form.take().is_some() {
            if matches!(response.status, StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT) {
                return Err(cannot_reach("its token service redirected a login"));
            }
            request.headers.remove(CONTENT_TYPE);
        }
        // On loopback, the same host may be anybody's server.
        if self.on_loopback || url.host() != request.url.host() {
            request.headers.remove(AUTHORIZATION);
        }
        request.url = url;
        Ok(())
    }

    fn send_once(&self, request: &Request) -> Attempt<Response<'_>> {
        let url = &request.url;
        let is_allowed = url.scheme() == "https" || (url.scheme() == "http" && self.on_loopback);
        if !is_allowed {
            let why = format!("{} does not use HTTPS", quoted(url.origin().ascii_serialization()));
            return Err(cannot_reach(why).into());
        }
        let host = url.host_str().unwrap_or_default().to_owned();
        let route = self.route(url).map_err(|error| connection_failure(&error))?;
        let client = self.client(Destination { host, route })?;
        let method = if request.form.is_some() { Method::POST } else { request.method.clone() };
        let mut builder = client.request(method, url.clone()).headers(request.headers.clone());
        if let Some(form) = &request.form {
            builder = builder.body(form.clone());
        }
        // `send` starts timers, so even the call belongs on the runtime.
        let sent = self.runtime.wait_for(async move { builder.send().await }).map_err(Error::from)?;
        // A URL may hold a signature, which does not belong in a message.
        let response = sent.map_err(|error| connection_failure(&error.without_url()))?;
        Ok(Response {
            status: response.status(),
            headers: response.headers().clone(),
            url: url.clone(),
            runtime: &self.runtime,
            body: Some(response),
            unread: Bytes::new(),
        })
    }

    fn route(&self, url: &Url) -> io::Result<Route> {
        if let Some(dial) = &self.dial {
            let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
            let server = dial(host, url.port_or_known_default().unwrap_or_default())?;
            return relay::offer(server, &self.runtime).map(Route::Relayed);
        }
        if self.on_loopback {
            return Ok(Route::Direct);
        }
        let proxy = proxy::for_host(url.host_str().unwrap_or_default(), |name| std::env::var(name).ok());
        Ok(proxy.map_or(Route::Direct, Route::Proxy))
    }

    /// Clients are kept for their open connections.
    fn client(&self, destination: Destination) -> Result<Client> {
        let mut clients = self.clients.borrow_mut();
        if let Some(client) = clients.get(&destination) {
            return Ok(client.clone());
        }
        if clients.len() == MAX_CLIENTS {
            clients.clear();
        }
        let client = self.new_client(&destination.route).about("cannot set up the HTTP client")?;
        clients.insert(destination, client.clone());
        Ok(client)
    }

    fn new_client(&self, route: &Route) -> reqwest::Result<Client> {
        let builder = Client::builder()
            .tls_backend_preconfigured(self.tls.clone())
            .http1_only()
            .user_agent("sandboxd")
            .redirect(reqwest::redirect::Policy::none())
            .no_proxy()
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(READ_TIMEOUT)
            .timeout(REQUEST_TIMEOUT)
            .tcp_user_timeout(READ_TIMEOUT);
        match route {
            Route::Direct => builder.build(),
            Route::Proxy(url) => builder.proxy(reqwest::Proxy::all(url.clone())?).build(),
            Route::Relayed(socket) => builder.unix_socket(socket.as_path()).pool_max_idle_per_host(0).build(),
        }
    }
}

fn cannot_reach(why: impl Display) -> Error {
    Error(format!("cannot reach the registry: {why}"))
}

/// A refusal by the caller or by TLS is permanent. The network's own failures may pass.
fn connection_failure(error: &(dyn StdError + 'static)) -> Failure {
    let cause = root_cause(error);
    match cause.downcast_ref::<io::Error>().map(io::Error::kind) {
        Some(io::ErrorKind::PermissionDenied | io::ErrorKind::InvalidData) => {
            Failure::Permanent(cannot_reach(cause))
        }
        _ => Failure::Transient(cannot_reach(cause)),
    }
}

/// The layers above the root cause say only that a request failed.
fn root_cause<'a>(mut error: &'a (dyn StdError + 'static)) -> &'a (dyn StdError + 'static) {
    loop {
        // TLS wraps one `io::Error` in another, and `source` would skip the inner one.
        let wrapped = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
        if let Some(inner) = wrapped.and_then(|inner| inner.downcast_ref::<io::Error>()) {
            error = inner;
        } else if let Some(source) = error.source() {
            error = source;
        } else {
            return error;
        }
    }
}
