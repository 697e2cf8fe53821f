//! Turns the daemon's errors into HTTP responses, and refuses the parts of E2B's requests that we lack.

use axum::Extension;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use super::extract::Json;
use crate::daemon::{Kind, Refusal, Result, unsupported};
use crate::schema::{Problem, UnknownFields};

pub(super) fn refuse_unknown(fields: &UnknownFields) -> Result<()> {
    match fields.first_in_use() {
        Some(name) => Err(unsupported(name)),
        None => Ok(()),
    }
}

pub(super) fn http_status(kind: Kind) -> StatusCode {
    match kind {
        Kind::Invalid => StatusCode::BAD_REQUEST,
        Kind::Unauthenticated => StatusCode::UNAUTHORIZED,
        Kind::Forbidden => StatusCode::FORBIDDEN,
        Kind::NotFound => StatusCode::NOT_FOUND,
        Kind::Conflict | Kind::LostRace => StatusCode::CONFLICT,
        Kind::Quota | Kind::Busy => StatusCode::TOO_MANY_REQUESTS,
        Kind::Capacity | Kind::Outage => StatusCode::SERVICE_UNAVAILABLE,
        Kind::Unsupported => StatusCode::NOT_IMPLEMENTED,
        Kind::Unreachable => StatusCode::BAD_GATEWAY,
        Kind::Deadline => StatusCode::GATEWAY_TIMEOUT,
        Kind::GuestDiskFull => StatusCode::INSUFFICIENT_STORAGE,
        Kind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

/// Describes an error for the caller. An internal error is also logged.
pub(super) fn report(refusal: Refusal) -> Problem {
    if refusal.kind == Kind::Internal {
        tracing::error!(error = refusal.message, "a request failed");
    }
    let message = refusal.full_message();
    let detail = Some(refusal.message).filter(|own| *own != message);
    Problem { code: http_status(refusal.kind).as_u16(), message, detail }
}

/// Why a request did not reach a sandbox's port.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PortProblem {
    #[serde(flatten)]
    problem: Problem,
    sandbox_id: String,
    port: u16,
}

pub(super) fn port_response(refusal: Refusal, sandbox_id: String, port: u16) -> Response {
    respond(refusal.kind, PortProblem { problem: report(refusal), sandbox_id, port })
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        respond(self.kind, report(self))
    }
}

fn respond(kind: Kind, body: impl Serialize) -> Response {
    // The metrics count the extension, and `forwarding` reads it to learn why a resume failed.
    let mut response = (http_status(kind), Extension(kind), Json(body)).into_response();
    if kind == Kind::Unauthenticated {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    if kind == Kind::Busy {
        response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}
