//! The open sessions: whose each is, and when it ends.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue};
use axum::response::Response;
use rmcp::model::ProtocolVersion;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use tokio::time::sleep;

use super::options::Options;
use super::own_api::OwnApi;
use crate::api::Api;
use crate::api::credential::credential;
use crate::api::extract::{header, same_token};
use crate::daemon::{Kind, Result};
use crate::mcp::{Session, Tools, Urls};
use crate::{lock, random};

pub(super) const SESSION_HEADER: &str = "mcp-session-id";
const MAX_SESSIONS_PER_TENANT: usize = 128;
/// How often a session looks whether it is idle, and whether its key has been revoked.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

type Service = StreamableHttpService<Tools, LocalSessionManager>;

/// The open sessions of this node, by id.
#[derive(Default)]
pub(in crate::api) struct Sessions(Mutex<BTreeMap<String, Arc<HttpSession>>>);

impl Sessions {
    /// Another key's session looks like one that has ended.
    pub(super) fn find(&self, id: &str, key: &str) -> Result<Arc<HttpSession>> {
        match lock(&self.0).get(id) {
            Some(session) if same_token(key, &session.key) => Ok(Arc::clone(session)),
            _ => {
                Err(Kind::NotFound
                    .because("the MCP session was not found; send `initialize` to open another"))
            }
        }
    }

    fn add(&self, session: &Arc<HttpSession>) -> Result<()> {
        let mut open = lock(&self.0);
        if open.values().filter(|other| other.tenant == session.tenant).count() >= MAX_SESSIONS_PER_TENANT {
            let why =
                format!("this tenant has {MAX_SESSIONS_PER_TENANT} MCP sessions already; end one first");
            return Err(Kind::Quota.because(why));
        }
        open.insert(session.id.clone(), Arc::clone(session));
        Ok(())
    }

    /// Returns whether the session was open.
    fn remove(&self, id: &str) -> bool {
        lock(&self.0).remove(id).is_some()
    }
}

pub(super) struct HttpSession {
    /// In a cluster, this begins with the node's id.
    id: String,
    tenant: String,
    /// The text of the API key that opened the session.
    key: String,
    session: Arc<Session>,
    /// Serves this session alone.
    service: Service,
    /// The id that `service` knows the session by.
    inner_id: HeaderValue,
    timeout: Duration,
    last_use: Mutex<Instant>,
}

impl HttpSession {
    /// Answers a client's first request, which opens a session if it is a valid `initialize`.
    pub(super) async fn open(api: &Arc<Api>, tenant: &str, request: Request) -> Result<Response> {
        let Options { create, timeout } = Options::parse(request.uri().query().unwrap_or_default())?;
        let key = credential(request.headers()).to_owned();
        let transport = Arc::new(OwnApi::new(api, key.clone()));
        let session =
            Arc::new(Session::new(transport, create, urls(api, request.headers())?).without_host_mounts());
        let service = new_service(Arc::clone(&session));
        let mut response = service.handle(request).await.map(Body::new);
        let Some(inner_id) = response.headers_mut().remove(SESSION_HEADER) else { return Ok(response) };

        let node = api.cluster().map(|cluster| cluster.members().me().to_string()).unwrap_or_default();
        let id = node + &random::token();
        response.headers_mut().insert(SESSION_HEADER, id.parse().expect("an id is letters and digits"));
        let last_use = Mutex::new(Instant::now());
        let opened =
            Arc::new(Self { id, tenant: tenant.into(), key, session, service, inner_id, timeout, last_use });
        if let Err(refusal) = api.mcp_sessions.add(&opened) {
            opened.service.config.cancellation_token.cancel();
            return Err(refusal);
        }
        tokio::spawn(opened.supervise(Arc::clone(api)));
        Ok(response)
    }

    pub(super) async fn answer(&self, mut request: Request) -> Response {
        *lock(&self.last_use) = Instant::now();
        request.headers_mut().insert(SESSION_HEADER, self.inner_id.clone());
        self.service.handle(request).await.map(Body::new)
    }

    /// Keeps the sandboxes alive for as long as the session lasts.
    async fn supervise(self: Arc<Self>, api: Arc<Api>) {
        let renew = async {
            loop {
                sleep(self.timeout / 4).await;
                self.session.renew().await;
            }
        };
        let expire = async {
            while !self.is_idle() && api.daemon.tenants.keys.authenticate(&self.key).is_ok() {
                sleep(CHECK_INTERVAL).await;
            }
        };
        tokio::select! {
            () = renew => {}
            () = expire => {}
            () = self.session.closed() => {}
        }
        self.end(&api).await;
    }

    fn is_idle(&self) -> bool {
        let mut last_use = lock(&self.last_use);
        if self.session.has_calls() {
            *last_use = Instant::now();
        }
        last_use.elapsed() > self.timeout
    }

    /// Closes the session's streams, and removes its sandboxes and snapshots.
    pub(super) async fn end(&self, api: &Api) {
        if !api.mcp_sessions.remove(&self.id) {
            return;
        }
        self.service.config.cancellation_token.cancel();
        let leftovers = self.session.close().await;
        // A revoked key can remove nothing. A sandbox that another node has is left to its timeout.
        for id in leftovers.sandboxes {
            let _ = api.daemon.sandboxes.kill(&self.tenant, &id).await;
        }
        for id in leftovers.snapshots {
            let tenant = self.tenant.clone();
            let removed =
                api.daemon.blocking(&self.tenant, move |daemon| daemon.catalog.remove(&tenant, &id)).await;
            if let Err(error) = removed {
                tracing::warn!(%error, "cannot remove a snapshot of an MCP session");
            }
        }
    }
}

fn new_service(session: Arc<Session>) -> Service {
    // Later versions have no sessions, and so could not tell two clients' main sandboxes apart.
    let tools = Tools { session, newest_version: ProtocolVersion::LATEST_WITH_INITIALIZE };
    let mut manager = LocalSessionManager::default();
    // `supervise` ends an idle session.
    manager.session_config.keep_alive = None;
    // Finished answers are kept for a client that reconnects, and no limit counts them.
    manager.session_config.completed_cache_ttl = Duration::from_millis(100);
    // The daemon may go by any name. The origin and the key have been checked.
    let config = StreamableHttpServerConfig::default().disable_allowed_hosts();
    Service::new(move || Ok(tools.clone()), Arc::new(manager), config)
}

/// Servers get URLs under the name by which the client has reached the daemon.
fn urls(api: &Api, headers: &HeaderMap) -> Result<Urls> {
    let Some(authority) = header(headers, "host").and_then(|host| host.parse::<Authority>().ok()) else {
        return Err(Kind::Invalid.because("the request needs a valid Host header"));
    };
    let uses_tls = api.uses_tls || header(headers, "x-forwarded-proto") == Some("https");
    Ok(Urls::HostNames { scheme: if uses_tls { "https" } else { "http" }, authority })
}
