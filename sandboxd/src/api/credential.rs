//! What a caller of the control plane shows: an API key, or the token of a console's session.

use std::sync::Arc;

use axum::http::HeaderMap;
use axum::http::header::SEC_WEBSOCKET_PROTOCOL;

use super::Api;
use super::console::origin::check_session_origin;
use super::extract::{credentials, header};
use crate::daemon::{Key, Result, Session, is_console_token};

/// A browser's WebSocket can set no header but its subprotocols, so one of those carries the credential.
pub(super) const BEARER_PROTOCOL: &str = "sandboxd.bearer.";

pub(super) enum Holder {
    Key(Arc<Key>),
    Session(Session),
}

impl Holder {
    pub(super) fn into_key(self) -> Arc<Key> {
        match self {
            Self::Key(key) => key,
            Self::Session(session) => session.key,
        }
    }
}

/// Empty if the request has none.
pub(super) fn credential(headers: &HeaderMap) -> &str {
    let in_protocol = || subprotocols(headers).find_map(|protocol| protocol.strip_prefix(BEARER_PROTOCOL));
    header(headers, "x-api-key")
        .or_else(|| credentials(headers, "bearer"))
        .or_else(in_protocol)
        .unwrap_or_default()
}

pub(super) fn subprotocols(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let lists = headers.get_all(SEC_WEBSOCKET_PROTOCOL).into_iter().filter_map(|list| list.to_str().ok());
    lists.flat_map(|list| list.split(',')).map(str::trim)
}

pub(super) fn holder_of(api: &Api, credential: &str) -> Result<Holder> {
    let tenants = &api.daemon.tenants;
    match tenants.keys.authenticate(credential) {
        Err(_) if is_console_token(credential) => {
            tenants.sessions.find(&tenants.keys, credential).map(Holder::Session)
        }
        key => key.map(Holder::Key),
    }
}

/// The key that a request acts with.
///
/// A session works only from the origin that opened it. A key works from any origin, as E2B's SDKs also run in pages: no
/// browser sends a key that the page does not have.
pub(super) fn key_of(api: &Api, headers: &HeaderMap) -> Result<Arc<Key>> {
    let holder = holder_of(api, credential(headers))?;
    if let Holder::Session(session) = &holder {
        check_session_origin(headers, session.origin.as_deref())?;
    }
    Ok(holder.into_key())
}
