//! The HTTP API, which is E2B's with a few routes of our own. One listener serves three things: the control
//! plane (`routes`), each sandbox's guest API (`guest`), and each sandbox's ports (`proxy`).

mod access;
mod auto_tls;
mod builds;
mod console;
mod credential;
mod diff;
mod errors;
mod extract;
mod forwarding;
mod guest;
mod guest_tls;
mod history;
mod host;
mod keys;
mod lifecycle;
mod listener;
mod main_process;
mod mcp;
mod network;
mod nodes;
mod open_ports;
mod openapi;
mod paging;
mod ports;
mod proxy;
mod recipe;
mod request_body;
mod routes;
mod sandboxes;
mod scope;
mod secrets;
mod snapshots;
mod stats;
mod target;
mod templates;
mod tenants;
mod terminal;
mod tls_files;
mod tree;
mod usage;
mod volumes;

use std::sync::{Arc, Weak};

use axum::Router;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use tower_service::Service;

pub(crate) use self::auto_tls::AutoTls;
pub(crate) use self::listener::{Tls, auto_tls_acceptor, listen, tls_acceptor};
pub(crate) use self::open_ports::PortDomain;
use self::target::{GUEST_API_PORT, Target};
use crate::daemon::{Cluster, Daemon, Event, Kind, Listener, Result, SandboxRecord, Vm};

/// Where the daemon and its sandboxes' ports are found.
pub(crate) struct Site {
    /// The port that the daemon listens on.
    pub port: u16,
    pub port_domain: Option<PortDomain>,
}

/// The state that all handlers share.
pub(crate) struct Api {
    daemon: Arc<Daemon>,
    /// For starting tasks from a sandbox's own thread.
    this: Weak<Self>,
    runtime: tokio::runtime::Handle,
    ports: ports::Ports,
    main_processes: main_process::MainProcesses,
    mcp_sessions: mcp::Sessions,
    uses_tls: bool,
    auto_tls: Option<Arc<AutoTls>>,
    site: Site,
    watchers: guest::Watchers,
    terminals: terminal::Shares,
    /// Locked by tenant, as a diff takes much memory.
    diffs: crate::daemon::KeyedLock,
}

impl Api {
    fn cluster(&self) -> Option<&Cluster> {
        self.daemon.replication.as_ref()?.cluster()
    }

    /// The VM that traffic goes to. A sandbox that is on its way to another node is not woken here.
    async fn running_vm(&self, record: &SandboxRecord) -> Result<Arc<dyn Vm>> {
        if let Some(replication) = &self.daemon.replication
            && !record.state.is_running()
        {
            replication.ownership.wait_for_move(&record.id).await;
        }
        self.daemon.sandboxes.running_vm(record).await
    }
}

impl Listener for Api {
    fn on_event(&self, Event { record, .. }: &Event) {
        if !record.ports.is_empty() && !record.state.is_usable() {
            self.ports.close(&record.id);
        }
        if !record.state.is_usable() {
            self.watchers.forget(&record.id);
        } else if !record.state.has_vm() {
            self.watchers.disconnect(&record.id);
        }
        if let Some(api) = self.this.upgrade() {
            self.main_processes.follow(&api, record);
        }
    }
}

type ApiState = State<Arc<Api>>;

/// Takes each request to the control plane, to a sandbox, or to another node of the cluster.
#[derive(Clone)]
pub(crate) struct Dispatcher {
    api: Arc<Api>,
    control_plane: Router,
    /// Whether requests come from other nodes of the cluster, and not from clients.
    serves_nodes: bool,
}

impl Dispatcher {
    /// Needs the context of a tokio runtime.
    pub(crate) fn new(
        daemon: Arc<Daemon>,
        uses_tls: bool,
        auto_tls: Option<Arc<AutoTls>>,
        site: Site,
    ) -> Self {
        let api = Arc::new_cyclic(|this| Api {
            daemon,
            this: this.clone(),
            runtime: tokio::runtime::Handle::current(),
            ports: ports::Ports::default(),
            main_processes: main_process::MainProcesses::default(),
            mcp_sessions: mcp::Sessions::default(),
            uses_tls,
            auto_tls,
            site,
            watchers: guest::Watchers::default(),
            terminals: terminal::Shares::default(),
            diffs: Default::default(),
        });
        api.daemon.sandboxes.subscribe(&api);
        for record in api.daemon.sandboxes.all() {
            api.ports.restore(&api, &record);
            api.main_processes.follow(&api, &record);
        }
        Self { control_plane: routes::router(&api), api, serves_nodes: false }
    }

    /// The dispatcher for the listener that only other nodes can connect to.
    pub(crate) fn for_nodes(&self) -> Self {
        Self { serves_nodes: true, ..self.clone() }
    }

    async fn answer(self, request: Request) -> Response {
        match self.api.cluster() {
            Some(cluster) => self.answer_in_cluster(cluster, request).await.into_response(),
            None => self.answer_here(request).await,
        }
    }

    async fn answer_here(&self, request: Request) -> Response {
        let method = request.method().clone();
        let path = request.uri().path().to_owned();
        let is_in_guests_origin = Target::is_in_host_name(request.headers());
        let mut response = match Target::of(&request) {
            Some(Target { sandbox, port: Some(GUEST_API_PORT) }) => {
                guest::answer(&self.api, Some(&sandbox), request).await
            }
            Some(Target { sandbox, port: Some(port) }) => {
                let forwarded = proxy::forward(&self.api, &sandbox, port, request).await;
                forwarded.unwrap_or_else(|refusal| errors::port_response(refusal, sandbox, port))
            }
            Some(Target { port: None, .. }) => {
                Kind::Invalid.because("E2b-Sandbox-Port must be a port's number").into_response()
            }
            None if path == "/files" => guest::answer(&self.api, None, request).await,
            None => self.control_plane.clone().call(request).await.into_response(),
        };
        if !is_in_guests_origin {
            console::origin::make_inert(response.headers_mut());
        }

        let status = response.status().as_u16();
        self.api.daemon.metrics.count_response(status, response.extensions().get().copied());
        // The log leaves out an upload's token, and the query, which may hold a signature.
        let path = if path.starts_with("/uploads/") { "/uploads/" } else { &path };
        tracing::debug!(%method, path, status, "request");
        response
    }
}
