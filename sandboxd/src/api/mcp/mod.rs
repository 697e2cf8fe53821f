//! `/mcp`: the [MCP server](crate::mcp) over streamable HTTP. rmcp speaks the protocol. This module checks each
//! request's origin and key, and finds its session.

mod options;
mod own_api;
mod sessions;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::ORIGIN;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, any};
use serde::Deserialize;

pub(super) use self::sessions::Sessions;
use self::sessions::{HttpSession, SESSION_HEADER};
use super::access::{Access, check_access};
use super::credential::credential;
use super::extract::{Caller, header, read_body};
use super::forwarding::HOPS_HEADER;
use super::{Api, ApiState};
use crate::daemon::{Kind, Result};

/// A session keeps what its first request says of the client.
const MAX_OPENING_BYTES: usize = 64 << 10;
/// Parsed, a small value takes a hundred times its size, for as long as its call runs. No tool takes many.
const MAX_VALUES: usize = 10_000;

pub(super) fn route(api: &Arc<Api>) -> MethodRouter<Arc<Api>> {
    let api = Arc::clone(api);
    let check = move |request: Request, next: Next| {
        let api = Arc::clone(&api);
        async move {
            check_origin(request.headers())?;
            check_access(api, Access::Tenants, request, next).await
        }
    };
    any(answer).layer(middleware::from_fn(check))
}

/// Only browsers send an origin. One that equals the Host header proves nothing, as DNS rebinding controls both.
fn check_origin(headers: &HeaderMap) -> Result<()> {
    for origin in headers.get_all(ORIGIN) {
        let origin = Uri::try_from(origin.as_bytes()).unwrap_or_default();
        if !matches!(origin.host(), Some("localhost" | "127.0.0.1" | "[::1]")) {
            return Err(Kind::Forbidden.because("/mcp takes no Origin but localhost, 127.0.0.1 and [::1]"));
        }
    }
    Ok(())
}

async fn answer(State(api): ApiState, caller: Caller, mut request: Request) -> Result<Response> {
    let Some(id) = header(request.headers(), SESSION_HEADER) else {
        return open(&api, &caller.tenant, request).await;
    };
    // A session is in the memory of the node whose id its own begins with.
    if let Some(cluster) = api.cluster()
        && let Some(node) = cluster.members().creator_of(id)
        && node.id != cluster.members().me()
    {
        request.headers_mut().insert(HOPS_HEADER, 1.into());
        return Ok(cluster.mesh.send(&node.id, request).await?);
    }
    let session = api.mcp_sessions.find(id, credential(request.headers()))?;
    if request.method() == Method::DELETE {
        session.end(&api).await;
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    let (head, body) = request.into_parts();
    let body = read_body(body).await?;
    if count_values(&body) > MAX_VALUES {
        return Err(Kind::Invalid.because(format!("a request may hold at most {MAX_VALUES} JSON values")));
    }
    Ok(session.answer(Request::from_parts(head, Body::from(body))).await)
}

/// Counts the brackets and commas that values follow, outside strings.
fn count_values(json: &[u8]) -> usize {
    let mut count = 0;
    let mut is_in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => _ = bytes.next(),
            b'[' | b'{' | b',' if !is_in_string => count += 1,
            _ => {}
        }
    }
    count
}

#[derive(Deserialize)]
struct Message {
    method: String,
}

/// Answers a request that has no session. No tool may run for it, as nothing would remove the tool's sandbox.
async fn open(api: &Arc<Api>, tenant: &str, request: Request) -> Result<Response> {
    let (head, body) = request.into_parts();
    let body = read_body(body).await?;
    let message = serde_json::from_slice::<Message>(&body);
    if !message.is_ok_and(|message| ["initialize", "server/discover"].contains(&message.method.as_str())) {
        return Err(Kind::Invalid.because("send `initialize` first, and then its answer's Mcp-Session-Id"));
    }
    if body.len() > MAX_OPENING_BYTES {
        return Err(Kind::Invalid.because("a session's first request may hold at most 64 KiB"));
    }
    HttpSession::open(api, tenant, Request::from_parts(head, Body::from(body))).await
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_counts_as_one_value_whatever_it_holds() {
        assert_eq!(super::count_values(br#"{"a": "[,\",{\\", "b": [1, 2]}"#), 4);
    }
}
