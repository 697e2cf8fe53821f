//! Tells a request for a sandbox's guest API or ports from a request for the control plane.

use axum::extract::Request;
use axum::http::HeaderMap;

use super::extract::header;
use crate::random;

/// The port where E2B's SDKs expect the guest API.
pub(super) const GUEST_API_PORT: u16 = 49983;

/// The sandbox and the port that a request is for.
pub(super) struct Target {
    pub sandbox: String,
    /// `None` if the request's port is not a valid number.
    pub port: Option<u16>,
}

impl Target {
    /// Returns `None` for a request that is for the control plane.
    pub(super) fn of(request: &Request) -> Option<Self> {
        let headers = request.headers();
        let target = Self::from_host_name(headers)
            .or_else(|| Self::from_sandbox_headers(headers))
            .or_else(|| Self::from_access_token(headers))?;
        // Older SDKs send a sandbox's headers to the control plane too.
        let has_control_path = request.uri().path().trim_start_matches("/v2").starts_with("/sandboxes");
        if has_control_path && target.port == Some(GUEST_API_PORT) {
            return None;
        }
        Some(target)
    }

    /// Whether the request's host name is a sandbox's. A browser keeps such an origin apart from the console's.
    pub(super) fn is_in_host_name(headers: &HeaderMap) -> bool {
        Self::from_host_name(headers).is_some()
    }

    /// Reads a host name of the form `PORT-ID.DOMAIN`.
    fn from_host_name(headers: &HeaderMap) -> Option<Self> {
        let first_label = header(headers, "host")?.split(['.', ':']).next()?;
        let (port, id) = first_label.split_once('-')?;
        let port = port.parse().ok()?;
        let sandbox = id.to_ascii_lowercase();
        if !random::is_id(&sandbox) {
            return None;
        }
        Some(Self { sandbox, port: Some(port) })
    }

    fn from_sandbox_headers(headers: &HeaderMap) -> Option<Self> {
        let sandbox = header(headers, "e2b-sandbox-id")?.to_owned();
        let port = match header(headers, "e2b-sandbox-port") {
            Some(port) => port.parse().ok(),
            None => Some(GUEST_API_PORT),
        };
        Some(Self { sandbox, port })
    }

    /// An access token begins with its sandbox's id.
    fn from_access_token(headers: &HeaderMap) -> Option<Self> {
        let token = header(headers, "x-access-token")?;
        let sandbox = token.get(..random::ID_LENGTH).unwrap_or_default().to_owned();
        Some(Self { sandbox, port: Some(GUEST_API_PORT) })
    }
}
