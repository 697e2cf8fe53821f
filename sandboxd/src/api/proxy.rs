//! Passes requests, WebSockets too, to a port in a guest; and joins the CLI to a guest's agent.

use axum::body::Body;
use axum::extract::{Path, Request, State as App};
use axum::http::header::{CONNECTION, HOST, UPGRADE};
use axum::http::{HeaderValue, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use guest_kernel::wire;
use hyper_util::rt::TokioIo;

use super::Api;
use super::exchange::{Caller, header, same_token};
use super::guest::{self, Channel};
use crate::daemon::{Kind, Result};

const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
/// What is meant for us, and is none of the guest's business.
const OURS: [&str; 3] = [TRAFFIC_TOKEN, "e2b-sandbox-id", "e2b-sandbox-port"];

pub(super) async fn forward(api: &Api, id: &str, port: u16, mut request: Request) -> Result<Response> {
    let record = guest::addressed(api, id)?;
    let given = header(request.headers(), TRAFFIC_TOKEN).unwrap_or_default();
    let admitted = record.ingress.token.as_ref().is_none_or(|token| same_token(given, token));
    Kind::Forbidden.unless(admitted, || "this sandbox's ports need its E2B-Traffic-Access-Token".into())?;
    // The SDKs send no token for contexts, which run no code.
    let is_harmless = ["/contexts", "/health"].iter().any(|start| request.uri().path().starts_with(start));
    let runs_code = port == super::INTERPRETER_PORT && !is_harmless;
    let has_token =
        same_token(header(request.headers(), "x-access-token").unwrap_or_default(), &record.access_token);
    Kind::Unauthenticated.unless(has_token || !runs_code, || {
        "the code interpreter's port needs the sandbox's X-Access-Token".into()
    })?;
    OURS.iter().for_each(|name| drop(request.headers_mut().remove(*name)));
    // These two are dropped only if they are ours, as the guest's server may use the same names.
    if has_token {
        request.headers_mut().remove("x-access-token");
    }
    if header(request.headers(), "x-api-key").is_some_and(|key| api.daemon.authenticate(key).is_ok()) {
        request.headers_mut().remove("x-api-key");
    }
    let masked = record.ingress.host.as_ref().map(|host| host.replace("${PORT}", &port.to_string()));
    if let Some(Ok(host)) = masked.as_deref().map(HeaderValue::from_str) {
        request.headers_mut().insert(HOST, host);
    }
    *request.uri_mut() = request.uri().path_and_query().cloned().map_or_else(Uri::default, Uri::from);

    let mut channel = Channel::open(api, &record).await?;
    channel.ask(&wire::Request::Dial { port }).await?;
    let broken = |error| {
        Kind::Unreachable.because(format!("the server on port {port} did not answer in HTTP: {error}"))
    };
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(channel.into_stream())).await.map_err(broken)?;
    tokio::spawn(connection.with_upgrades());
    let clients_side = hyper::upgrade::on(&mut request);
    let mut response = sender.send_request(request).await.map_err(broken)?;
    cluster::join_upgrades(clients_side, &mut response);
    Ok(response.map(Body::new))
}

/// The agent gives a tenant nothing that root in its own guest lacks.
pub(super) async fn tunnel(
    App(api): super::App,
    caller: Caller,
    Path(id): Path<String>,
    mut request: Request,
) -> Result<Response> {
    let record = api.daemon.find(&caller.tenant, &id)?;
    Kind::Invalid.unless(request.headers().contains_key(UPGRADE), || "this route only upgrades".into())?;
    let (agent, upgrade) =
        (Channel::open(&api, &record).await?.into_stream(), hyper::upgrade::on(&mut request));
    tokio::spawn(async move {
        if let Ok(client) = upgrade.await {
            cluster::splice(TokioIo::new(client), agent).await;
        }
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, "sandboxd-agent")])
        .into_response())
}
