//! The one list of the control plane's routes. The router, the access checks and the OpenAPI document all come
//! from this list.

use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::extract::{Request, State};
use axum::handler::Handler;
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, Uri};
use axum::middleware::{self, Next};
use axum::response::IntoResponse;
use axum::routing::{MethodFilter, MethodRouter, on};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::Value;

use super::access::{Access, check_access};
use super::console::{self, sign_in};
use super::scope::{self, AcrossTenants};
use super::{
    Api, ApiState, auto_tls, builds, history, host, keys, lifecycle, main_process, network, nodes, openapi,
    proxy, sandboxes, secrets, snapshots, templates, usage, volumes,
};
use super::{diff, open_ports, terminal};
use crate::daemon::{Refusal, unsupported};
use crate::schema::builds::{
    BuildFilter, BuildProgress, BuildRequest, BuildStart, ListedBuild, LogOffset, RequestedBuild, Upload,
};
use crate::schema::console::{
    AllowHost, AllowedHost, Diff, DiffQuery, Identity, OpenPort, Redemption, Session, TerminalQuery, Ticket,
};
use crate::schema::history::{Entry, HistoryQuery, Logs, LogsQuery, LogsQueryV2, LogsV2, Page};
use crate::schema::host::{Collected, Health, Node, TlsAuthority};
use crate::schema::keys::{Key, NewKey};
use crate::schema::lifecycle::{Connect, Fork, Forked, Lifetime, Pause, Refresh, Retention, Rollback};
use crate::schema::network::{AuditEntry, NetworkUpdate};
use crate::schema::sandboxes::{Connection, Create, MainProcess, Sandbox};
use crate::schema::secrets::{NewSecret, Secret, SecretUpdate};
use crate::schema::snapshots::{NewSnapshot, Snapshot};
use crate::schema::stats::Stats;
use crate::schema::templates::{Alias, AssignedTags, Tag, Tags, Template};
use crate::schema::tree::{CheckpointQuery, Tree};
use crate::schema::usage::{Metric, Period};
use crate::schema::volumes::{FileChange, FileQuery, NewVolume, Volume, VolumeFile};
use crate::schema::{self, Paging};

type SchemaFn = fn(&mut SchemaGenerator) -> Schema;

pub(super) struct Route {
    pub method: Method,
    pub path: &'static str,
    pub summary: &'static str,
    handler: MethodRouter<Arc<Api>>,
    pub access: Access,
    pub across_tenants: AcrossTenants,
    /// The structs whose fields are the query parameters.
    pub queries: Vec<SchemaFn>,
    /// The request's JSON body.
    pub body: Option<SchemaFn>,
    /// The HTTP status of a success.
    pub status: u16,
    /// The JSON body of a success.
    pub answer: Option<SchemaFn>,
}

/// Starts a route that any tenant may call, and that answers 204. `line` is a method and a path.
fn route<T: 'static>(line: &'static str, summary: &'static str, handler: impl Handler<T, Arc<Api>>) -> Route {
    let (method, path) = line.split_once(' ').expect("a method and a path");
    let method: Method = method.parse().expect("a method");
    let filter = MethodFilter::try_from(method.clone()).expect("a common method");
    Route {
        method,
        path,
        summary,
        handler: on(filter, handler),
        access: Access::Tenants,
        across_tenants: AcrossTenants::default_for(path),
        queries: Vec::new(),
        body: None,
        status: 204,
        answer: None,
    }
}

impl Route {
    fn access(self, access: Access) -> Self {
        Self { access, ..self }
    }

    /// For a list that an administrator may ask for across all tenants.
    fn across_tenants(self) -> Self {
        Self { across_tenants: AcrossTenants::Lists, ..self }
    }

    fn query<T: JsonSchema>(mut self) -> Self {
        self.queries.push(T::json_schema);
        self
    }

    fn body<T: JsonSchema>(self) -> Self {
        Self { body: Some(SchemaGenerator::subschema_for::<T>), ..self }
    }

    fn answer<T: JsonSchema>(self, status: u16) -> Self {
        Self { status, answer: Some(SchemaGenerator::subschema_for::<T>), ..self }
    }

    fn status(self, status: u16) -> Self {
        Self { status, ..self }
    }
}

fn all() -> Vec<Route> {
    let groups = [
        sandbox_routes(),
        history_routes(),
        snapshot_routes(),
        template_routes(),
        secret_routes(),
        volume_routes(),
        host_routes(),
        console_routes(),
    ];
    groups.into_iter().flatten().collect()
}

fn sandbox_routes() -> Vec<Route> {
    let create =
        |line| route(line, "Create a sandbox", sandboxes::create).body::<Create>().answer::<Connection>(201);
    let list = |line| {
        route(line, "List sandboxes", sandboxes::list)
            .across_tenants()
            .query::<schema::sandboxes::Filter>()
            .query::<Paging>()
            .answer::<Vec<Sandbox>>(200)
    };
    let connect = |line| {
        route(line, "Resume a sandbox if need be (201), and extend its timeout", lifecycle::connect)
            .body::<Connect>()
            .answer::<Connection>(200)
    };
    vec![
        create("POST /sandboxes"),
        create("POST /v2/sandboxes"),
        list("GET /sandboxes"),
        list("GET /v2/sandboxes"),
        route("GET /sandboxes/{id}", "Describe a sandbox", sandboxes::get).answer::<Sandbox>(200),
        route("DELETE /sandboxes/{id}", "Kill a sandbox", lifecycle::kill),
        connect("POST /sandboxes/{id}/connect"),
        connect("POST /v2/sandboxes/{id}/connect"),
        connect("POST /sandboxes/{id}/resume"),
        route("POST /sandboxes/{id}/timeout", "Set a sandbox's timeout", lifecycle::set_timeout).body::<Lifetime>(),
        route("POST /sandboxes/{id}/refreshes", "Extend a running sandbox's timeout", lifecycle::refresh).body::<Refresh>(),
        route("POST /sandboxes/{id}/pause", "Suspend a sandbox to files", lifecycle::suspend).body::<Pause>(),
        route("POST /sandboxes/{id}/pause-in-memory", "Stop a sandbox's CPUs, and keep its memory", lifecycle::pause),
        route("PUT /sandboxes/{id}/paused-retention", "Set how long a suspended sandbox is kept", lifecycle::set_retention)
            .body::<Retention>(),
        route("POST /sandboxes/{id}/checkpoint", "Save the state that a sandbox returns to after a crash", lifecycle::checkpoint)
            .query::<CheckpointQuery>(),
        route("POST /sandboxes/{id}/rollback", "Put a sandbox back to a snapshot or a checkpoint", lifecycle::roll_back)
            .body::<Rollback>(),
        route("POST /sandboxes/{id}/fork", "Make running copies of a sandbox", lifecycle::fork)
            .body::<Fork>()
            .answer::<Vec<Forked>>(201),
        route("PUT /sandboxes/{id}/main-process", "Have a sandbox killed when a command ends", main_process::set)
            .body::<MainProcess>(),
        route("GET /sandboxes/{id}/metrics", "Get a sandbox's use of CPU, memory and disk", usage::metrics)
            .query::<Period>()
            .answer::<Vec<Metric>>(200),
        route("GET /sandboxes/{id}/stats", "Get what a sandbox uses of the host, with recent samples", super::stats::get)
            .answer::<Stats>(200),
        route("GET /stats", "List what the running and paused sandboxes use of the host", super::stats::list)
            .across_tenants()
            .query::<Paging>()
            .answer::<Vec<Stats>>(200),
        route("PUT /sandboxes/{id}/network", "Replace a sandbox's egress rules", network::update)
            .body::<NetworkUpdate>(),
        route(
            "GET /sandboxes/{id}/agent",
            "Internal: connect sandboxd's own CLI to the guest's agent. The protocol may change in any release",
            proxy::tunnel,
        )
        .status(101),
    ]
}

fn history_routes() -> Vec<Route> {
    vec![
        route("GET /sandboxes/{id}/history", "Read or follow a sandbox's history", history::of_one)
            .query::<HistoryQuery>()
            .answer::<Page<Entry>>(200),
        route("GET /events", "Read or follow the history of all sandboxes", history::events)
            .across_tenants()
            .query::<HistoryQuery>()
            .answer::<Page<Entry>>(200),
        route("GET /sandboxes/{id}/audit", "List the gateway's last 1000 decisions", history::audit)
            .answer::<Vec<AuditEntry>>(200),
        route("GET /sandboxes/{id}/logs", "Read a sandbox's history as E2B's logs", history::logs)
            .query::<LogsQuery>()
            .answer::<Logs>(200),
        route("GET /v2/sandboxes/{id}/logs", "Read a sandbox's history as E2B's logs", history::logs_v2)
            .query::<LogsQueryV2>()
            .answer::<LogsV2>(200),
    ]
}

fn snapshot_routes() -> Vec<Route> {
    vec![
        route("POST /sandboxes/{id}/snapshots", "Take a snapshot", snapshots::create)
            .body::<NewSnapshot>()
            .answer::<Snapshot>(201),
        route(
            "GET /sandboxes/{id}/tree",
            "Get a sandbox's snapshots, checkpoints and forks as a tree",
            super::tree::get,
        )
        .answer::<Tree>(200),
        route("GET /snapshots", "List snapshots", snapshots::list)
            .query::<schema::snapshots::Filter>()
            .query::<Paging>()
            .answer::<Vec<Snapshot>>(200),
    ]
}

fn template_routes() -> Vec<Route> {
    vec![
        route("POST /v3/templates", "Request a build of a template", builds::request)
            .body::<BuildRequest>()
            .answer::<RequestedBuild>(202),
        route("GET /templates/{id}/files/{hash}", "Get the upload URL for a COPY step", builds::upload_url)
            .answer::<Upload>(201),
        route("PUT /uploads/{token}", "Upload a COPY step's files", builds::upload)
            .access(Access::Anyone)
            .status(200),
        route("POST /v2/templates/{id}/builds/{build}", "Start a build", builds::start)
            .body::<BuildStart>()
            .status(202),
        route("GET /templates/{id}/builds/{build}/status", "Get a build's state and log", builds::status)
            .query::<LogOffset>()
            .answer::<BuildProgress>(200),
        route("GET /templates/{id}/builds", "List a template's builds", builds::list)
            .query::<BuildFilter>()
            .query::<Paging>()
            .answer::<Vec<ListedBuild>>(200),
        route("GET /templates", "List all templates, without pages", templates::list_all)
            .answer::<Vec<Template>>(200),
        route("GET /v2/templates", "List templates", templates::list)
            .query::<Paging>()
            .answer::<Vec<Template>>(200),
        route("GET /v2/templates/{id}", "Describe a template", templates::get).answer::<Template>(200),
        route("GET /templates/aliases/{id}", "Check that a template exists", templates::alias)
            .answer::<Alias>(200),
        route("GET /templates/{id}/tags", "List a template's tags", templates::list_tags)
            .answer::<Vec<Tag>>(200),
        route("POST /templates/tags", "Give a build more tags", templates::add_tags)
            .body::<Tags>()
            .answer::<AssignedTags>(201),
        route("DELETE /templates/tags", "Remove tags", templates::remove_tags).body::<Tags>(),
        route("DELETE /templates/{id}", "Remove a template or a snapshot", templates::remove),
    ]
}

fn secret_routes() -> Vec<Route> {
    vec![
        route("POST /secrets", "Store a secret", secrets::create).body::<NewSecret>().answer::<Secret>(201),
        route("GET /secrets", "List secrets", secrets::list).query::<Paging>().answer::<Vec<Secret>>(200),
        route("GET /secrets/{id}", "Describe a secret, without its value", secrets::get)
            .answer::<Secret>(200),
        route("POST /secrets/{id}", "Replace a secret's value", secrets::update)
            .body::<SecretUpdate>()
            .answer::<Secret>(200),
        route("DELETE /secrets/{id}", "Remove a secret", secrets::remove),
    ]
}

fn volume_routes() -> Vec<Route> {
    let contents = [
        route("GET /volumecontent/{id}/path", "Describe a file", volumes::stat).answer::<VolumeFile>(200),
        route("PATCH /volumecontent/{id}/path", "Change a file's mode or owner", volumes::change)
            .body::<FileChange>()
            .answer::<VolumeFile>(200),
        route("DELETE /volumecontent/{id}/path", "Remove a file or a directory", volumes::remove_path),
        route("GET /volumecontent/{id}/dir", "List a directory", volumes::list_dir)
            .answer::<Vec<VolumeFile>>(200),
        route("POST /volumecontent/{id}/dir", "Make a directory", volumes::make_dir)
            .answer::<VolumeFile>(201),
        route("GET /volumecontent/{id}/file", "Download a file", volumes::download).status(200),
        route("PUT /volumecontent/{id}/file", "Upload a file", volumes::upload).answer::<VolumeFile>(201),
    ];
    let mut routes = vec![
        route("POST /volumes", "Create a volume", volumes::create).body::<NewVolume>().answer::<Volume>(201),
        route("GET /volumes", "List volumes", volumes::list).answer::<Vec<Volume>>(200),
        route("GET /volumes/{id}", "Describe a volume, with its token", volumes::get).answer::<Volume>(200),
        route("DELETE /volumes/{id}", "Remove a volume that no sandbox has mounted", volumes::remove),
    ];
    routes.extend(contents.map(|route| route.access(Access::VolumeToken).query::<FileQuery>()));
    routes
}

fn host_routes() -> Vec<Route> {
    use Access::{Administrators, Anyone};
    vec![
        route("POST /keys", "Make an API key", keys::create)
            .access(Administrators)
            .body::<NewKey>()
            .answer::<Key>(201),
        route("GET /keys", "List API keys", keys::list)
            .access(Administrators)
            .query::<Paging>()
            .answer::<Vec<Key>>(200),
        route("DELETE /keys/{id}", "Revoke an API key", keys::revoke).access(Administrators),
        route("GET /tenants", "List tenants, with their quotas and usage", super::tenants::list)
            .access(Administrators)
            .answer::<Vec<schema::tenants::Tenant>>(200),
        route("PUT /tenants/{id}/quotas", "Replace a tenant's quotas", super::tenants::set_quotas)
            .access(Administrators)
            .body::<schema::keys::Quotas>(),
        route("GET /nodes", "List the cluster's nodes", nodes::list)
            .access(Administrators)
            .answer::<Vec<Node>>(200),
        route(
            "POST /nodes/{id}/drain",
            "Move a node's sandboxes away, and place no more there",
            nodes::drain,
        )
        .access(Administrators),
        route("DELETE /nodes/{id}/drain", "Place sandboxes on a drained node again", nodes::stop_draining)
            .access(Administrators),
        route("POST /gc", "Forget lost sandboxes and remove stray files", host::collect_garbage)
            .access(Administrators)
            .answer::<Collected>(200),
        route("GET /metrics", "Get Prometheus metrics", host::metrics).access(Administrators).status(200),
        route("GET /tls", "Get the authority of --auto-tls", auto_tls::describe).answer::<TlsAuthority>(200),
        route("GET /health", "Check that the daemon serves", host::health)
            .access(Anyone)
            .answer::<Health>(200),
        route("GET /openapi.json", "Get this document", openapi_document).access(Anyone).answer::<Value>(200),
    ]
}

/// What the console needs beyond the other routes. Any client may call these.
fn console_routes() -> Vec<Route> {
    vec![
        route("GET /whoami", "Describe the caller's key", sign_in::whoami)
            .across_tenants()
            .answer::<Identity>(200),
        route("POST /console/sessions", "Sign in to the console with an API key", sign_in::with_key)
            .across_tenants()
            .answer::<Session>(201),
        route("DELETE /console/sessions/current", "Sign out of the console", sign_in::sign_out)
            .across_tenants(),
        route(
            "POST /console/tickets",
            "Get a ticket that signs in to the console once",
            sign_in::issue_ticket,
        )
        .across_tenants()
        .answer::<Ticket>(201),
        route("POST /console/tickets/redeem", "Sign in to the console with a ticket", sign_in::with_ticket)
            .access(Access::Anyone)
            .body::<Redemption>()
            .answer::<Session>(201),
        route(
            "GET /sandboxes/{id}/ports",
            "List a sandbox's listening and published ports",
            open_ports::list,
        )
        .answer::<Vec<OpenPort>>(200),
        route("GET /sandboxes/{id}/diff", "Get a sandbox's changes in a cow mount", diff::get)
            .query::<DiffQuery>()
            .answer::<Diff>(200),
        route("POST /sandboxes/{id}/network/allow", "Let a sandbox reach one more host", network::allow)
            .body::<AllowHost>()
            .answer::<AllowedHost>(200),
        route("GET /sandboxes/{id}/terminal", "Open a shell over a WebSocket", terminal::open)
            .query::<TerminalQuery>()
            .status(101),
    ]
}

/// Anyone may ask for the document, and making it would hold up other callers for milliseconds each time.
async fn openapi_document() -> impl IntoResponse {
    static DOCUMENT: LazyLock<String> =
        LazyLock::new(|| serde_json::to_string(&openapi::document(&all())).expect("its keys are strings"));
    ([(CONTENT_TYPE, "application/json")], DOCUMENT.as_str())
}

pub(super) fn router(api: &Arc<Api>) -> Router {
    // MCP describes itself, and so is no part of the list.
    let mut router = console::router().route("/mcp", super::mcp::route(api));
    for Route { path, mut handler, access, across_tenants, .. } in all() {
        if access == Access::Tenants {
            let api = Arc::clone(api);
            let apply = move |request: Request, next: Next| {
                scope::apply(Arc::clone(&api), across_tenants, request, next)
            };
            handler = handler.route_layer(middleware::from_fn(apply));
        }
        let api = Arc::clone(api);
        let check = move |request: Request, next: Next| check_access(Arc::clone(&api), access, request, next);
        router = router.route(path, handler.route_layer(middleware::from_fn(check)));
    }
    router.fallback(unknown_route).method_not_allowed_fallback(unknown_route).with_state(Arc::clone(api))
}

/// Names the feature if the path belongs to a part of E2B's API that we lack.
async fn unknown_route(State(api): ApiState, method: Method, uri: Uri) -> Refusal {
    api.daemon.tenants.calls.pace_anonymous().await;
    let path = uri.path();
    if path.starts_with("/events/") {
        unsupported("E2B's events and webhooks; GET /events has its own events")
    } else if path.starts_with("/unstable") {
        unsupported("E2B's unstable routes")
    } else {
        unsupported(&format!("{method} {path}; /openapi.json lists the routes"))
    }
}
