//! A login shell in a sandbox, over a WebSocket. The screen is kept here, so a client gets only rows of styled text, and
//! never a guest's escape sequences.

mod keys;
mod messages;
mod screen;
mod share;
mod shell;

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::header::{CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_PROTOCOL, UPGRADE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper_util::rt::TokioIo;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

use self::screen::Size;
pub(super) use self::share::Shares;
use self::shell::Opening;
use super::ApiState;
use super::console::origin::own_origin;
use super::credential::{Holder, credential, holder_of, subprotocols};
use super::extract::{Caller, Query, header};
use crate::daemon::{Kind, Result};
use crate::schema::console::TerminalQuery;

/// Names the version of the messages.
const PROTOCOL: &str = "sandboxd.terminal.v1";
const MAX_MESSAGE_BYTES: usize = 256 << 10;
/// From RFC 6455.
const HANDSHAKE_GUID: &str = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";

pub(super) async fn open(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
    Query(query): Query<TerminalQuery>,
    mut request: Request,
) -> Result<Response> {
    let headers = request.headers();
    let credential = credential(headers).to_owned();
    // A session's origin has been checked with its token.
    if let Holder::Key(_) = holder_of(&api, &credential)? {
        own_origin(headers)?;
    }
    let record = api.daemon.sandboxes.find(&caller.tenant, &id)?;
    let accept = accept_key(headers)?;

    let size = Size::clamped(query.cols.unwrap_or(80), query.rows.unwrap_or(24));
    let user = query.user.filter(|user| !user.is_empty());
    let opening = Opening { api: Arc::clone(&api), record, credential, size, user };
    let upgrade = hyper::upgrade::on(&mut request);
    // A page cannot read why a handshake failed, so the remaining failures are messages.
    tokio::spawn(async move {
        let Ok(stream) = upgrade.await else { return };
        let limit = Some(MAX_MESSAGE_BYTES);
        let config = WebSocketConfig::default().max_message_size(limit).max_frame_size(limit);
        let socket = WebSocketStream::from_raw_socket(TokioIo::new(stream), Role::Server, Some(config)).await;
        shell::serve(opening, socket).await;
    });
    let upgraded = [(CONNECTION, "upgrade"), (UPGRADE, "websocket"), (SEC_WEBSOCKET_PROTOCOL, PROTOCOL)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, upgraded, [(SEC_WEBSOCKET_ACCEPT, accept)]).into_response())
}

/// Checks a client's handshake, and returns the value of `Sec-WebSocket-Accept`.
fn accept_key(headers: &HeaderMap) -> Result<String> {
    let is_handshake = header(headers, "upgrade").is_some_and(|to| to.eq_ignore_ascii_case("websocket"))
        && header(headers, "sec-websocket-version") == Some("13")
        && subprotocols(headers).any(|protocol| protocol == PROTOCOL);
    let Some(key) = header(headers, "sec-websocket-key").filter(|_| is_handshake) else {
        return Err(
            Kind::Invalid.because(format!("this route is a WebSocket, with the subprotocol {PROTOCOL}"))
        );
    };
    Ok(BASE64_STANDARD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, format!("{key}{HANDSHAKE_GUID}").as_bytes())))
}
