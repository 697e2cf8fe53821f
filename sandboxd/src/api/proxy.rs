//! Passes requests, including WebSockets, to a port in a guest. Also connects the CLI to a guest's agent.

use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::header::{CONNECTION, HOST, SEC_WEBSOCKET_PROTOCOL, UPGRADE};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use guest_kernel::wire;
use hyper_util::rt::TokioIo;
use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::console::origin;
use super::credential::{BEARER_PROTOCOL, subprotocols};
use super::extract::{Caller, header, same_token};
use super::guest::{self, Channel, has_access_token};
use super::history::CellTap;
use super::target::Target;
use super::{Api, ApiState, guest_tls};
use crate::daemon::{Kind, Result, SandboxRecord, is_console_token};
use crate::random;
use crate::schema::{ENDS_INPUT, INTERPRETER_PORT};

const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
/// The guest's server may have its own use for these names, so only the values that are ours are removed.
const CREDENTIAL_HEADERS: [&str; 3] = ["authorization", "x-access-token", "x-api-key"];

pub(super) async fn forward(api: &Api, id: &str, port: u16, request: Request) -> Result<Response> {
    if Target::is_in_host_name(request.headers()) {
        return ask_guest(api, id, port, request).await;
    }
    origin::refuse_guests_script(request.headers())?;
    let mut response = ask_guest(api, id, port, request).await?;
    origin::confine_guests_answer(response.headers_mut());
    Ok(response)
}

async fn ask_guest(api: &Api, id: &str, port: u16, mut request: Request) -> Result<Response> {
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
    // The interpreter is ours, and has a token of its own.
    if record.ingress.hides_localhost && port != INTERPRETER_PORT {
        channel.request(&wire::Request::DialAt { address: egressd::GUEST_ADDRESS, port }).await?;
    } else {
        channel.request(&wire::Request::Dial { port }).await?;
    }
    if record.ingress.https_ports.contains(&port) {
        let stream = guest_tls::connect(channel.into_stream()).await.map_err(|error| {
            Kind::Unreachable.because(format!("the server on port {port} did not answer in TLS: {error}"))
        })?;
        return exchange(stream, port, request).await;
    }
    let cell = CellTap::open(api, &record, port, &mut request).await?;
    let response = exchange(channel.into_stream(), port, request).await?;
    Ok(match cell {
        Some(cell) => cell.follow(response),
        None => response,
    })
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    port: u16,
    mut request: Request,
) -> Result<Response> {
    let not_http = |error| {
        Kind::Unreachable.because(format!("the server on port {port} did not answer in HTTP: {error}"))
    };
    let stream = TokioIo::new(stream);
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
        let fault = match headers.contains_key(TRAFFIC_TOKEN) {
            true => format!("Provided token in header '{TRAFFIC_TOKEN}' is invalid"),
            false => format!("Token header '{TRAFFIC_TOKEN}' is missing"),
        };
        return Err(Kind::Forbidden
            .because("this sandbox's ports need its E2B-Traffic-Access-Token")
            .in_e2b_words(format!("Sandbox is secured with traffic access token. {fault}")));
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
    remove_bearer_protocol(headers);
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

fn remove_bearer_protocol(headers: &mut HeaderMap) {
    let is_bearer = |protocol: &str| protocol.starts_with(BEARER_PROTOCOL);
    if !subprotocols(headers).any(is_bearer) {
        return;
    }
    let others = Vec::from_iter(subprotocols(headers).filter(|protocol| !is_bearer(protocol))).join(", ");
    headers.remove(SEC_WEBSOCKET_PROTOCOL);
    if let Ok(others) = HeaderValue::try_from(others)
        && !others.is_empty()
    {
        headers.insert(SEC_WEBSOCKET_PROTOCOL, others);
    }
}

/// Whether this is an API key, a token of the console, or the access token of any sandbox on this host.
fn is_our_credential(api: &Api, text: &str) -> bool {
    let sandbox = text.get(..random::ID_LENGTH).and_then(|id| api.daemon.sandboxes.get(id));
    let is_access_token = sandbox.is_some_and(|record| same_token(text, &record.access_token));
    is_access_token || is_console_token(text) || api.daemon.tenants.keys.authenticate(text).is_ok()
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
    let agent = Channel::open(&api, &record).await?.into_tunnel();
    let upgrade = hyper::upgrade::on(&mut request);
    let ends_input = request.headers().contains_key(ENDS_INPUT);
    tokio::spawn(async move {
        let Ok(client) = upgrade.await else { return };
        if ends_input {
            splice_command(TokioIo::new(client), agent).await;
        } else {
            cluster::splice(TokioIo::new(client), agent).await;
        }
    });
    let headers = [(CONNECTION, "upgrade"), (UPGRADE, "sandboxd-agent")];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}

/// Like [`cluster::splice`], but ends the command's input once the client has gone.
///
/// To the agent, a client that is killed looks like a daemon that is killed, after which the client comes back.
async fn splice_command(client: impl AsyncRead + AsyncWrite, agent: impl AsyncRead + AsyncWrite) {
    let (mut from_client, to_client) = io::split(client);
    let (mut frames_in, frames_out) = io::duplex(wire::HEADER + wire::CHUNK);
    let pass_frames = async move {
        let mut frame = Vec::new();
        while read_frame(&mut from_client, &mut frame).await.is_ok() {
            frames_in.write_all(&frame).await?;
        }
        // A part of a frame is dropped, or the agent would take the end of the input as the rest of that frame.
        frame.clear();
        wire::write_frame(&mut frame, wire::Kind::Stdin, &[])?;
        frames_in.write_all(&frame).await
    };
    let _ = tokio::join!(pass_frames, cluster::splice(io::join(frames_out, to_client), agent));
}

/// Replaces the contents of `frame` with the next frame, including its header.
async fn read_frame(mut from: impl AsyncRead + Unpin, frame: &mut Vec<u8>) -> io::Result<()> {
    let mut header = [0; wire::HEADER];
    from.read_exact(&mut header).await?;
    let (_, length) = wire::parse_header(header)?;
    frame.clear();
    frame.extend(header);
    // The buffer grows with what arrives, and not with what the header claims.
    if from.take(length as u64).read_to_end(frame).await? < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_client_that_goes_away_within_a_frame_ends_the_input_after_its_whole_frames() {
        let mut whole = Vec::new();
        wire::write_frame(&mut whole, wire::Kind::Stdin, b"whole").unwrap();
        let (mut client, clients_peer) = io::duplex(100);
        let (mut agent, agents_peer) = io::duplex(100);
        client.write_all(&[&whole[..], &whole[..8]].concat()).await.unwrap();
        drop(client);
        tokio::spawn(splice_command(clients_peer, agents_peer));

        let mut received = Vec::new();
        agent.read_to_end(&mut received).await.unwrap();
        wire::write_frame(&mut whole, wire::Kind::Stdin, &[]).unwrap();
        assert_eq!(received, whole);
    }
}
