//! A blocking client of the daemon's HTTP API.

mod discovery;
mod scope;
#[cfg(test)]
mod tests;
mod transport;

use std::ops::Deref;
use std::os::unix::net::UnixStream;

use axum::body::Body;
use bytes::Bytes;
use hyper::Uri;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{CONNECTION, UPGRADE};
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

pub(super) use self::discovery::is_daemon_local;
pub(in crate::cli) use self::scope::Scope;
use crate::cli::Failure;
use crate::schema::{ENDS_INPUT, NEXT_TOKEN, TENANT_HEADER};
use crate::text;

/// Keeps what a user typed within one part of a URL.
pub(super) fn escape(text: &str) -> String {
    utf8_percent_encode(text.trim(), NON_ALPHANUMERIC).to_string()
}

pub(super) fn sandbox_path(id: &str) -> String {
    format!("/sandboxes/{}", escape(id))
}

/// The body of a request that takes no arguments.
#[derive(Serialize)]
pub(super) struct NoFields {}

/// The part of an error's body that a reverse proxy's has in common with the daemon's.
#[derive(Deserialize)]
struct ErrorBody {
    message: String,
    /// The message without the words that are there for E2B's SDKs.
    detail: Option<String>,
}

/// A parsed answer that serializes as the daemon sent it, so `--json` also prints a newer daemon's fields.
pub(super) struct WithJson<T> {
    parsed: T,
    json: Value,
}

impl<T> Deref for WithJson<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.parsed
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for WithJson<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Value::deserialize(deserializer)?;
        let parsed = T::deserialize(&json).map_err(D::Error::custom)?;
        Ok(Self { parsed, json })
    }
}

impl<T> Serialize for WithJson<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.json.serialize(serializer)
    }
}

pub(super) struct Client {
    pub url: Uri,
    pub key: String,
    pub scope: Scope,
    http: reqwest::Client,
    /// Its one thread carries agent connections while the caller blocks on them. reqwest's blocking client
    /// cannot upgrade a connection.
    runtime: Runtime,
}

impl Client {
    /// A client of the daemon that the environment names, or else of this machine's daemon.
    pub(super) fn new() -> Result<Self, Failure> {
        let url = discovery::url()?;
        let key = discovery::key(&url)?;
        Self::at(url, key)
    }

    pub(super) fn at(url: Uri, key: String) -> Result<Self, Failure> {
        let http = transport::http_client(&url)?;
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        Ok(Self { url, key, scope: Scope::default(), http, runtime })
    }

    pub(super) fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Failure> {
        let response = self.send(self.request(Method::GET, path)?)?;
        self.parse(response)
    }

    pub(super) fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T, Failure> {
        let response = self.send(self.request(Method::POST, path)?.json(body))?;
        self.parse(response)
    }

    /// A POST of which only success or failure matters.
    pub(super) fn act(&self, path: &str, body: &impl Serialize) -> Result<(), Failure> {
        self.send(self.request(Method::POST, path)?.json(body))?;
        Ok(())
    }

    /// A POST with no arguments, whose answer is in a header.
    pub(super) fn post_for_header(&self, path: &str, name: &str) -> Result<Option<String>, Failure> {
        let response = self.send(self.request(Method::POST, path)?.json(&NoFields {}))?;
        Ok(response.headers().get(name).and_then(|value| value.to_str().ok()).map(String::from))
    }

    pub(super) fn put(&self, path: &str, body: &impl Serialize) -> Result<(), Failure> {
        self.send(self.request(Method::PUT, path)?.json(body))?;
        Ok(())
    }

    pub(super) fn delete(&self, path: &str) -> Result<(), Failure> {
        self.send(self.request(Method::DELETE, path)?)?;
        Ok(())
    }

    /// Fetches every page of a list, oldest item first. `path` may have a query.
    pub(super) fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<WithJson<T>>, Failure> {
        let separator = if path.contains('?') { '&' } else { '?' };
        let mut items = Vec::new();
        let mut next_token = Some(String::new());
        while let Some(token) = next_token {
            let page_path = format!("{path}{separator}order=asc&limit=1000&nextToken={}", escape(&token));
            let response = self.send(self.request(Method::GET, &page_path)?)?;
            let header = response.headers().get(NEXT_TOKEN);
            next_token = header.and_then(|value| value.to_str().ok()).map(String::from);
            let page: Vec<WithJson<T>> = self.parse(response)?;
            items.extend(page);
        }
        Ok(items)
    }

    /// An older daemon would ignore the scope, and remove the caller's own things in place of another tenant's.
    pub(super) fn check_scope(&self) -> Result<(), Failure> {
        if self.scope.header().is_none() {
            return Ok(());
        }
        let response = self.send(self.request(Method::GET, "/v2/sandboxes?limit=1")?)?;
        if !response.headers().contains_key(TENANT_HEADER) {
            return Err("this daemon is too old for --tenant and --all-tenants".into());
        }
        Ok(())
    }

    /// Sends a request whose URI is only a path, on the caller's own runtime. A refusal is an answer like any other.
    pub(super) async fn pass_on(
        &self,
        request: hyper::Request<Bytes>,
    ) -> Result<hyper::Response<Body>, Failure> {
        let (head, body) = request.into_parts();
        let request = self.request(head.method, head.uri.path())?.headers(head.headers).body(body);
        let response = request.send().await.map_err(|error| transport::unsent(&self.url, error))?;
        Ok(hyper::Response::from(response).map(Body::new))
    }

    /// Opens a connection to a sandbox's agent.
    pub(super) fn agent(&self, id: &str) -> Result<UnixStream, Failure> {
        self.upgrade(self.agent_request(id)?)
    }

    /// Opens a connection for one command. The daemon ends the command's input if this process goes away.
    pub(super) fn agent_for_command(&self, id: &str) -> Result<UnixStream, Failure> {
        self.upgrade(self.agent_request(id)?.header(ENDS_INPUT, "true"))
    }

    fn agent_request(&self, id: &str) -> Result<RequestBuilder, Failure> {
        self.request(Method::GET, &format!("{}/agent", sandbox_path(id)))
    }

    /// The agent's protocol works on a Unix socket, so a task copies between a socket pair and the daemon.
    fn upgrade(&self, request: RequestBuilder) -> Result<UnixStream, Failure> {
        let response = self.send(request.header(CONNECTION, "upgrade").header(UPGRADE, "sandboxd-agent"))?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Err("the daemon did not upgrade the connection".into());
        }
        let daemon = self.runtime.block_on(response.upgrade()).map_err(transport::broken)?;
        let (callers_end, tasks_end) = UnixStream::pair()?;
        tasks_end.set_nonblocking(true)?;
        let _context = self.runtime.enter();
        tokio::spawn(cluster::splice(daemon, tokio::net::UnixStream::from_std(tasks_end)?));
        Ok(callers_end)
    }

    /// A request with the API key. `path` goes after any path that the daemon's URL has.
    pub(super) fn request(&self, method: Method, path: &str) -> Result<RequestBuilder, Failure> {
        // reqwest resolves these segments even when they are escaped, which would lead to another route.
        if path.split('/').any(|segment| segment == "%2E" || segment == "%2E%2E") {
            return Err(r#"an id or a name cannot be "." or "..""#.into());
        }
        let scheme = if transport::uses_tls(&self.url) { "https" } else { "http" };
        let authority = self.url.authority().map_or("", |authority| authority.as_str());
        let prefix = self.url.path().trim_end_matches('/');
        let url = format!("{scheme}://{authority}{prefix}{path}");
        let request = self.http.request(method, url).header("x-api-key", &self.key);
        Ok(match self.scope.header() {
            Some(scope) => request.header(TENANT_HEADER, scope),
            None => request,
        })
    }

    fn send(&self, request: RequestBuilder) -> Result<Response, Failure> {
        self.runtime.block_on(self.exchange(request))
    }

    /// An answer that is neither a success nor an upgrade becomes an error with the daemon's message.
    async fn exchange(&self, request: RequestBuilder) -> Result<Response, Failure> {
        let response = request.send().await.map_err(|error| transport::unsent(&self.url, error))?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let body = response.bytes().await.map_err(transport::broken)?;
        match serde_json::from_slice::<ErrorBody>(&body) {
            Ok(error) => Err(text::last_lines(&error.detail.unwrap_or(error.message), 40).into()),
            Err(_) => Err(format!("the daemon answered {status}").into()),
        }
    }

    fn parse<T: DeserializeOwned>(&self, response: Response) -> Result<T, Failure> {
        let body = self.runtime.block_on(response.bytes()).map_err(transport::broken)?;
        serde_json::from_slice(&body).map_err(|error| {
            let why = text::last_lines(&error.to_string(), 1);
            format!("cannot understand the answer from {}: {why}", self.url).into()
        })
    }
}
