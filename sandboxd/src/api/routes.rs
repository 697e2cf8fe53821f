//! The one list of the control plane's routes. The router, who may call what, and OpenAPI all come from it.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::handler::Handler;
use axum::http::{HeaderMap, Method};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, MethodRouter, on};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::Value;

use super::exchange::{Json, Paging, credentials, header};
use super::{
    Api, accounts, builds, host, lifecycle, network, nodes, sandboxes, secrets, snapshots, templates, usage,
};
use crate::daemon::{Key, Kind, Result, unsupported};

/// Parts of E2B's API that we lack, by how their paths begin.
const ABSENT: [(&str, &str); 4] = [
    ("/volumes", "volumes"),
    ("/volumecontent", "volumes"),
    ("/events", "events and webhooks"),
    ("/unstable", "E2B's unstable routes"),
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Callers {
    Anyone,
    Tenants,
    Administrators,
}

type Describe = fn(&mut SchemaGenerator) -> Schema;

pub(super) struct Route {
    pub method: Method,
    pub path: &'static str,
    pub summary: &'static str,
    handler: MethodRouter<Arc<Api>>,
    pub callers: Callers,
    pub queries: Vec<Describe>,
    pub body: Option<Describe>,
    pub answer: (u16, Option<Describe>),
}

fn route<T: 'static>(line: &'static str, summary: &'static str, handler: impl Handler<T, Arc<Api>>) -> Route {
    let (method, path) = line.split_once(' ').expect("a method and a path");
    let method: Method = method.parse().expect("a method");
    let handler = on(MethodFilter::try_from(method.clone()).expect("a common method"), handler);
    Route {
        method,
        path,
        summary,
        handler,
        callers: Callers::Tenants,
        queries: Vec::new(),
        body: None,
        answer: (204, None),
    }
}

impl Route {
    fn only(self, callers: Callers) -> Self {
        Self { callers, ..self }
    }

    fn query<T: JsonSchema>(mut self) -> Self {
        self.queries.push(T::json_schema);
        self
    }

    fn takes<T: JsonSchema>(self) -> Self {
        Self { body: Some(SchemaGenerator::subschema_for::<T>), ..self }
    }

    fn gives<T: JsonSchema>(self, status: u16) -> Self {
        Self { answer: (status, Some(SchemaGenerator::subschema_for::<T>)), ..self }
    }

    fn status(self, status: u16) -> Self {
        Self { answer: (status, None), ..self }
    }
}

fn all() -> Vec<Route> {
    use Callers::{Administrators, Anyone};
    use lifecycle::{Connect, Fork, Forked, Lifetime, Pause, Retention, Rollback};
    use sandboxes::{Connection, Create, Filter, Info};
    let create =
        |line| route(line, "Create a sandbox", sandboxes::create).takes::<Create>().gives::<Connection>(201);
    let list = |line| {
        route(line, "List sandboxes", sandboxes::list)
            .query::<Filter>()
            .query::<Paging>()
            .gives::<Vec<Info>>(200)
    };
    let connect = |line| {
        route(line, "Resume it if need be (201), and extend its time", lifecycle::connect)
            .takes::<Connect>()
            .gives::<Connection>(200)
    };
    vec![
        create("POST /sandboxes"),
        create("POST /v2/sandboxes"),
        list("GET /sandboxes"),
        list("GET /v2/sandboxes"),
        route("GET /sandboxes/{id}", "Describe a sandbox", sandboxes::info).gives::<Info>(200),
        route("DELETE /sandboxes/{id}", "Kill it", lifecycle::kill),
        connect("POST /sandboxes/{id}/connect"),
        connect("POST /v2/sandboxes/{id}/connect"),
        connect("POST /sandboxes/{id}/resume"),
        route("POST /sandboxes/{id}/timeout", "Set how long it has left", lifecycle::set_timeout)
            .takes::<Lifetime>(),
        route("POST /sandboxes/{id}/pause", "Suspend it to files", lifecycle::suspend).takes::<Pause>(),
        route("POST /sandboxes/{id}/pause-in-memory", "Stop its CPUs, and keep its memory", lifecycle::pause),
        route("PUT /sandboxes/{id}/paused-retention", "Set how long it is kept suspended", lifecycle::retain)
            .takes::<Retention>(),
        route(
            "POST /sandboxes/{id}/checkpoint",
            "Store what a crash takes it back to",
            lifecycle::checkpoint,
        ),
        route("POST /sandboxes/{id}/rollback", "Put it back to a snapshot", lifecycle::roll_back)
            .takes::<Rollback>(),
        route("POST /sandboxes/{id}/fork", "Make running copies", lifecycle::fork)
            .takes::<Fork>()
            .gives::<Vec<Forked>>(201),
        route("GET /sandboxes/{id}/metrics", "Its use of CPU, memory and disk", usage::usage)
            .query::<usage::Period>()
            .gives::<Vec<usage::Metric>>(200),
        route("PUT /sandboxes/{id}/network", "Replace its egress rules", network::update)
            .takes::<network::Update>(),
        route("GET /sandboxes/{id}/audit", "The gateway's last 1000 decisions", network::audit)
            .gives::<Vec<Value>>(200),
        route(
            "GET /sandboxes/{id}/agent",
            "Internal: upgrade to the guest's agent, for sandboxd's own CLI. What follows may change in any release",
            super::proxy::tunnel,
        )
        .status(101),
        route("POST /sandboxes/{id}/snapshots", "Take a snapshot", snapshots::take)
            .takes::<snapshots::Take>()
            .gives::<snapshots::Info>(201),
        route("GET /snapshots", "List snapshots", snapshots::list)
            .query::<snapshots::Filter>()
            .query::<Paging>()
            .gives::<Vec<snapshots::Info>>(200),
        route("POST /v3/templates", "Ask for a template's build", builds::request)
            .takes::<builds::Request>()
            .gives::<Value>(202),
        route("GET /templates/{id}/files/{hash}", "Where to put a COPY's files", builds::expect_upload)
            .gives::<builds::Upload>(201),
        route("PUT /uploads/{token}", "Put them there", builds::upload).only(Anyone).status(200),
        route("POST /v2/templates/{id}/builds/{build}", "Start the build", builds::start)
            .takes::<builds::Start>()
            .status(202),
        route("GET /templates/{id}/builds/{build}/status", "Its state and its log", builds::status)
            .query::<builds::Offset>()
            .gives::<Value>(200),
        route("GET /v2/templates", "List templates", templates::list)
            .query::<Paging>()
            .gives::<Vec<Value>>(200),
        route("GET /v2/templates/{id}", "Describe a template", templates::info).gives::<Value>(200),
        route("GET /templates/aliases/{id}", "Whether a template exists", templates::alias)
            .gives::<Value>(200),
        route("GET /templates/{id}/tags", "List its tags", templates::tags).gives::<Vec<Value>>(200),
        route("POST /templates/tags", "Give a build more tags", templates::tag)
            .takes::<templates::Tags>()
            .gives::<Value>(201),
        route("DELETE /templates/tags", "Remove tags", templates::untag).takes::<templates::Tags>(),
        route("DELETE /templates/{id}", "Remove a template or a snapshot", templates::remove),
        route("POST /secrets", "Store a secret", secrets::create)
            .takes::<secrets::Create>()
            .gives::<secrets::Info>(201),
        route("GET /secrets", "List secrets", secrets::list)
            .query::<Paging>()
            .gives::<Vec<secrets::Info>>(200),
        route("GET /secrets/{id}", "Describe a secret, without its value", secrets::info)
            .gives::<secrets::Info>(200),
        route("POST /secrets/{id}", "Replace its value", secrets::update)
            .takes::<secrets::Update>()
            .gives::<secrets::Info>(200),
        route("DELETE /secrets/{id}", "Remove it", secrets::remove),
        route("POST /keys", "Make an API key", accounts::create)
            .only(Administrators)
            .takes::<accounts::Create>()
            .gives::<accounts::Info>(201),
        route("GET /keys", "List API keys", accounts::list)
            .only(Administrators)
            .query::<Paging>()
            .gives::<Vec<accounts::Info>>(200),
        route("DELETE /keys/{id}", "Revoke one", accounts::revoke).only(Administrators),
        route("GET /nodes", "List the cluster's nodes", nodes::list)
            .only(Administrators)
            .gives::<Vec<nodes::Info>>(200),
        route("POST /nodes/{id}/drain", "Move its sandboxes away, and place no more there", nodes::drain)
            .only(Administrators),
        route("DELETE /nodes/{id}/drain", "Place sandboxes there again", nodes::open).only(Administrators),
        route("POST /gc", "Forget lost sandboxes and remove stray files", host::collect)
            .only(Administrators)
            .gives::<host::Collected>(200),
        route("GET /metrics", "Prometheus metrics", host::metrics).only(Administrators).status(200),
        route("GET /health", "Whether the daemon serves", host::health).only(Anyone).status(200),
        route("GET /openapi.json", "This document", || async { Json(super::openapi::document(all())) })
            .only(Anyone)
            .gives::<Value>(200),
    ]
}

/// A key may also come as a bearer token, which is all that Prometheus can send.
pub(super) fn authenticate(api: &Api, headers: &HeaderMap) -> Result<Arc<Key>> {
    let bearer = || credentials(headers, "bearer");
    api.daemon.authenticate(header(headers, "x-api-key").or_else(bearer).unwrap_or_default())
}

fn authorise(api: &Api, callers: Callers, request: &mut Request) -> Result<()> {
    if callers != Callers::Anyone {
        let key = authenticate(api, request.headers())?;
        Kind::Forbidden.unless(key.admin || callers == Callers::Tenants, || {
            "this needs an administrator's key".into()
        })?;
        request.extensions_mut().insert(key);
    }
    Ok(())
}

pub(super) fn router(api: &Arc<Api>) -> Router {
    let guarded = all().into_iter().fold(Router::new(), |router, Route { path, handler, callers, .. }| {
        let api = Arc::clone(api);
        let guard = move |mut request: Request, next: Next| {
            let verdict = authorise(&api, callers, &mut request);
            async move { Result::Ok(next.run(verdict.map(|()| request)?).await) }
        };
        router.route(path, handler.route_layer(middleware::from_fn(guard)))
    });
    guarded.fallback(absent).method_not_allowed_fallback(absent).with_state(Arc::clone(api))
}

async fn absent(request: Request) -> Response {
    let (method, path) = (request.method(), request.uri().path());
    match ABSENT.iter().find(|(start, _)| path.starts_with(start)) {
        Some((_, what)) => unsupported(what),
        None => unsupported(&format!("{method} {path}; /openapi.json lists the routes")),
    }
    .into_response()
}
