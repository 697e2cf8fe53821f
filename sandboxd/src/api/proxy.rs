//! Passes requests, including WebSockets, to a port in a guest. Also connects the CLI to a guest's agent.

use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::header::{CONNECTION, HOST, UPGRADE};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use guest_kernel::wire;
use hyper_util::rt::TokioIo;

use super::extract::{Caller, header, same_token};
use super::guest::{self, Channel, has_access_token};
use super::{Api, ApiState};
use crate::daemon::{Kind, Result, SandboxRecord};
use crate::random;
use crate::schema::INTERPRETER_PORT;

const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
/// The guest's server may have its own use for these names, so only the values that are ours are removed.
const CREDENTIAL_HEADERS: [&str; 3] = ["authorization", "x-access-token", "x-api-key"];

pub(super) async fn forward(api: &Api, id: &str, port: u16, mut request: Request) -> Result<Response> {
    let record = guest::find_for_traffic(api, id)?;
    check_tokens(&record, port, &request)?;
    remove_our_headers(api, request.headers_mut());
    if let Some(mask) = &record.ingress.host
        && let Ok(host) = HeaderValue::from_str(&mask.replace("${PORT}", &port.to_string()))
    {
        request.headers_mut().insert(HOST, host);
    }
    // The guest's server expects a path, even if the client sent an absolute URL.
    let path_and_query = request.uri().path_and_query().cloned();
    *request.uri_mut() = path_and_query.map(Uri::from).unwrap_or_default();

    let mut channel = Channel::open(api, &record).await?;
    channel.request(&wire::Request::Dial { port }).await?;
    let not_http = |error| {
        Kind::Unreachable.because(format!("the server on port {port} did not answer in HTTP: {error}"))
    };
    let stream = TokioIo::new(channel.into_stream());
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await.map_err(not_http)?;
    tokio::spawn(connection.with_upgrades());
    let client_upgrade = hyper::upgrade::on(&mut request);
    let mut response = sender.send_request(request).await.map_err(not_http)?;
    cluster::join_upgrades(client_upgrade, &mut response);
    Ok(response.map(Body::new))
}

fn check_tokens(record: &SandboxRecord, port: u16, request: &Request) -> Result<()> {
    let headers = request.headers();
    if let Some(token) = &record.ingress.token
        && !same_token(header(headers, TRAFFIC_TOKEN).unwrap_or_default(), token)
    {
        return Err(Kind::Forbidden.because("this sandbox's ports need its E2B-Traffic-Access-Token"));
    }
    // The SDKs send no token with calls about the interpreter's contexts, which run no code.
    let path = request.uri().path();
    let runs_code =
        port == INTERPRETER_PORT && !path.starts_with("/contexts") && !path.starts_with("/health");
    if runs_code && !has_access_token(headers, record) {
        return Err(
            Kind::Unauthenticated.because("the code interpreter's port needs the sandbox's X-Access-Token")
        );
    }
    Ok(())
}

/// Removes the headers that are meant for the daemon, so that the guest learns no token or API key.
fn remove_our_headers(api: &Api, headers: &mut HeaderMap) {
    for name in [TRAFFIC_TOKEN, "e2b-sandbox-id", "e2b-sandbox-port"] {
        headers.remove(name);
    }
    for name in CREDENTIAL_HEADERS {
        let values: Vec<_> = headers.get_all(name).iter().cloned().collect();
        headers.remove(name);
        for value in values {
            let text = value.to_str().unwrap_or_default().trim();
            let after_scheme = text.split_once(' ').map_or(text, |(_, rest)| rest.trim());
            if !is_our_credential(api, text) && !is_our_credential(api, after_scheme) {
                headers.append(name, value);
            }
        }
    }
}

/// Whether this is an API key, or the access token of any sandbox on this host.
fn is_our_credential(api: &Api, text: &str) -> bool {
    let sandbox = text.get(..random::ID_LENGTH).and_then(|id| api.daemon.sandboxes.get(id));
    let is_access_token = sandbox.is_some_and(|record| same_token(text, &record.access_token));
    is_access_token || api.daemon.tenants.keys.authenticate(text).is_ok()
}

/// Upgrades the connection, and joins it to the guest's agent. The agent gives a tenant nothing that root in
/// the tenant's own guest lacks.
pub(super) async fn tunnel(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
    mut request: Request,
) -> Result<Response> {
    let record = api.daemon.sandboxes.find(&caller.tenant, &id)?;
    if !request.headers().contains_key(UPGRADE) {
        return Err(Kind::Invalid.because("this route only upgrades"));
    }
    let agent = Channel::open(&api, &record).await?.into_stream();
    let upgrade = hyper::upgrade::on(&mut request);
    tokio::spawn(async move {
        if let Ok(client) = upgrade.await {
            cluster::splice(TokioIo::new(client), agent).await;
        }
    });
    let headers = [(CONNECTION, "upgrade"), (UPGRADE, "sandboxd-agent")];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}
