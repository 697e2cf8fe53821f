//! The HTTP API, which is E2B's with a few routes of our own. One listener serves the control plane, each
//! sandbox's guest API, and its ports.

mod accounts;
mod builds;
mod exchange;
mod forwarding;
mod guest;
mod host;
mod lifecycle;
mod listener;
mod network;
mod nodes;
mod openapi;
mod proxy;
mod routes;
mod sandboxes;
mod secrets;
mod snapshots;
mod templates;
mod usage;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use tower_service::Service;

use self::exchange::header;
pub(crate) use self::exchange::timestamp;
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
    /// Whether its connections are from other nodes.
    is_for_nodes: bool,
}

impl Dispatcher {
    pub(crate) fn new(daemon: Arc<Daemon>, secure: bool) -> Self {
        let api = Arc::new(Api {
            daemon,
            secure,
            watchers: guest::Watchers::default(),
            responses: Mutex::default(),
        });
        Self { control: routes::router(&api), api, is_for_nodes: false }
    }

    /// For the listener that only other nodes can connect to.
    pub(crate) fn for_nodes(&self) -> Self {
        Self { is_for_nodes: true, ..self.clone() }
    }

    async fn answer(self, request: Request) -> Response {
        match self.api.daemon.cluster() {
            Some(cluster) => self.route(cluster, request).await.into_response(),
            None => self.answer_here(request).await,
        }
    }

    async fn answer_here(&self, request: Request) -> Response {
        // The log leaves out the query, which may hold a signature, and an upload's token.
        let (method, path) = (request.method().clone(), request.uri().path().to_owned());
        let response = match addressee(&request) {
            Some((id, Some(GUEST_API_PORT))) => guest::answer(&self.api, Some(id), request).await,
            Some((id, Some(port))) => proxy::forward(&self.api, &id, port, request).await.into_response(),
            Some((_, None)) => {
                Kind::Invalid.because("E2b-Sandbox-Port must be a port's number").into_response()
            }
            None if path == "/files" => guest::answer(&self.api, None, request).await,
            None => self.control.clone().call(request).await.into_response(),
        };
        let status = response.status().as_u16();
        *lock(&self.api.responses).entry(status).or_default() += 1;
        let path = if path.starts_with("/uploads/") { "/uploads/" } else { &path };
        tracing::debug!(%method, path, status, "request");
        response
    }
}

/// The sandbox and the port that a request is for: by a host name of `PORT-ID.DOMAIN`, by its headers, or by the
/// id that its token begins with.
fn addressee(request: &Request) -> Option<(String, Option<u16>)> {
    let headers = request.headers();
    let by_name = header(headers, "host").and_then(|host| {
        let (port, id) = host.split(['.', ':']).next()?.split_once('-')?;
        Some((id.to_ascii_lowercase(), Some(port.parse().ok()?))).filter(|(id, _)| random::is_id(id))
    });
    let by_headers = || {
        let port = header(headers, "e2b-sandbox-port").map_or(Some(GUEST_API_PORT), |port| port.parse().ok());
        Some((header(headers, "e2b-sandbox-id")?.to_owned(), port))
    };
    let by_token = || {
        let id = header(headers, "x-access-token")?.get(..random::ID_LENGTH);
        Some((id.unwrap_or_default().to_owned(), Some(GUEST_API_PORT)))
    };
    // Older SDKs send a sandbox's headers to the control plane too.
    let is_control = request.uri().path().trim_start_matches("/v2").starts_with("/sandboxes");
    by_name
        .or_else(by_headers)
        .or_else(by_token)
        .filter(|(_, port)| !is_control || *port != Some(GUEST_API_PORT))
}
