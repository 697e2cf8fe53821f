//! The HTTP API, which is E2B's with a few routes of our own. One listener serves the control plane, each
//! sandbox's guest API, and its ports.

mod accounts;
mod builds;
mod exchange;
mod guest;
mod host;
mod lifecycle;
mod listener;
mod network;
mod proxy;
mod routes;
mod sandboxes;
mod secrets;
mod snapshots;
mod templates;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use tower_service::Service;

pub(crate) use self::exchange::timestamp;
use self::exchange::{header, same_token};
pub(crate) use self::listener::{listen, tls_acceptor};
use crate::daemon::{Daemon, Kind};
use crate::{lock, random};

/// Where E2B's SDKs expect the guest API.
const GUEST_API_PORT: u16 = 49983;
/// Where they expect the code interpreter.
pub(crate) const INTERPRETER_PORT: u16 = 49999;

/// What every handler can reach.
pub(crate) struct Api {
    daemon: Arc<Daemon>,
    /// Whether it is served over TLS.
    secure: bool,
    watchers: guest::Watchers,
    /// By status.
    responses: Mutex<BTreeMap<u16, u64>>,
}

type App = axum::extract::State<Arc<Api>>;

#[derive(Clone)]
pub(crate) struct Dispatcher {
    api: Arc<Api>,
    control: Router,
}

impl Dispatcher {
    pub(crate) fn new(daemon: Arc<Daemon>, secure: bool) -> Self {
        let api = Arc::new(Api {
            daemon,
            secure,
            watchers: guest::Watchers::default(),
            responses: Mutex::default(),
        });
        Self { control: routes::router(&api), api }
    }

    async fn answer(mut self, request: Request) -> Response {
        // The log leaves out the query, which may hold a signature, and an upload's token.
        let (method, path) = (request.method().clone(), request.uri().path().to_owned());
        let response = match addressee(&request).or_else(|| self.by_token(&request)) {
            // Older SDKs send a sandbox's headers to the control plane too.
            Some((_, Some(GUEST_API_PORT))) if path.trim_start_matches("/v2").starts_with("/sandboxes") => {
                self.control.call(request).await.into_response()
            }
            Some((id, Some(GUEST_API_PORT))) => guest::answer(&self.api, Some(id), request).await,
            Some((id, Some(port))) => proxy::forward(&self.api, &id, port, request).await.into_response(),
            Some((_, None)) => {
                Kind::Invalid.because("E2b-Sandbox-Port must be a port's number").into_response()
            }
            None if path == "/files" => guest::answer(&self.api, None, request).await,
            None => self.control.call(request).await.into_response(),
        };
        let status = response.status().as_u16();
        *lock(&self.api.responses).entry(status).or_default() += 1;
        let path = if path.starts_with("/uploads/") { "/uploads/" } else { &path };
        tracing::debug!(%method, path, status, "request");
        response
    }

    /// Older SDKs name a sandbox by its token alone. A token that fits none gets the id of none.
    fn by_token(&self, request: &Request) -> Option<(String, Option<u16>)> {
        let token = header(request.headers(), "x-access-token")?;
        let found = self.api.daemon.sandboxes.filter(|record| same_token(token, &record.access_token)).pop();
        Some((found.map(|record| record.id.clone()).unwrap_or_default(), Some(GUEST_API_PORT)))
    }
}

/// The sandbox and the port that a request is for, by its headers or by a host name of `PORT-ID.DOMAIN`.
fn addressee(request: &Request) -> Option<(String, Option<u16>)> {
    let headers = request.headers();
    let by_name = header(headers, "host").and_then(|host| {
        let (port, id) = host.split(['.', ':']).next()?.split_once('-')?;
        Some((id.to_ascii_lowercase(), Some(port.parse().ok()?))).filter(|(id, _)| random::is_id(id))
    });
    by_name.or_else(|| {
        let port = header(headers, "e2b-sandbox-port").map_or(Some(GUEST_API_PORT), |port| port.parse().ok());
        Some((header(headers, "e2b-sandbox-id")?.to_owned(), port))
    })
}
