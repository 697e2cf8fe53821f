//! The API that E2B's SDKs expect inside a sandbox. The host serves it, so that the tokens stay out of the guest,
//! and turns each call into requests to the guest's agent.

mod channel;
mod connect;
mod download;
mod envelopes;
mod filesystem;
mod process;
mod signature;
mod transfer;
mod upload;
mod watch;
mod wording;

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use guest_kernel::files::{Entry, FileOp};
use guest_kernel::wire::{self, Reply};

use self::channel::single_entry;
pub(super) use self::channel::{Channel, Frame, unexpected_reply};
use self::connect::Call;
pub(super) use self::process::describe_status;
pub(super) use self::transfer::signer_of;
pub(super) use self::watch::Watchers;
use super::Api;
use super::extract::{credentials, header, same_token};
use crate::daemon::{Kind, Lane, NOT_RUNNING, Refusal, Result, SandboxRecord, unsupported};

/// A sandbox that the caller has proved its right to use.
#[derive(Clone)]
struct Guest {
    api: Arc<Api>,
    record: Arc<SandboxRecord>,
    /// The user in the guest to act as.
    user: Option<String>,
}

impl Guest {
    async fn channel(&self) -> Result<Channel> {
        Channel::open(&self.api, &self.record).await
    }

    /// Starts a file operation. Returns the agent's first reply, and the channel that carries the rest.
    async fn start_file_op(&self, path: impl Into<Vec<u8>>, op: FileOp) -> Result<(Channel, Reply)> {
        let mut channel = self.channel().await?;
        let reply =
            channel.request(&wire::Request::File { user: self.user.clone(), path: path.into(), op }).await?;
        Ok((channel, reply))
    }

    /// Does a file operation that the agent answers with one entry.
    async fn file_entry(&self, path: impl Into<Vec<u8>>, op: FileOp) -> Result<Entry> {
        let (_, reply) = self.start_file_op(path, op).await?;
        single_entry(reply)
    }
}

/// Finds the sandbox that traffic is addressed to. For traffic, a missing sandbox is a 502 and not a 404.
pub(super) fn find_for_traffic(api: &Api, id: &str) -> Result<Arc<SandboxRecord>> {
    match api.daemon.sandboxes.get(id) {
        Some(record) if record.state.is_usable() => Ok(record),
        _ => Err(not_running()),
    }
}

fn not_running() -> Refusal {
    Kind::Unreachable.because(NOT_RUNNING)
}

pub(super) fn has_access_token(headers: &HeaderMap, record: &SandboxRecord) -> bool {
    same_token(header(headers, "x-access-token").unwrap_or_default(), &record.access_token)
}

fn authenticate(api: &Arc<Api>, id: Option<&str>, headers: &HeaderMap) -> Result<Guest> {
    let wrong_token = || {
        Kind::Unauthenticated
            .because("the sandbox's X-Access-Token is missing or wrong")
            .in_e2b_words(wording::UNAUTHORIZED)
    };
    let id = id.ok_or_else(wrong_token)?;
    let record = find_for_traffic(api, id)?;
    if !has_access_token(headers, &record) {
        return Err(wrong_token());
    }
    let user = basic_auth_user(headers).or_else(|| record.user.clone());
    Ok(Guest { api: Arc::clone(api), record, user })
}

/// The SDKs name the user to act as in basic authentication, with no password.
fn basic_auth_user(headers: &HeaderMap) -> Option<String> {
    let decoded = BASE64_STANDARD.decode(credentials(headers, "basic")?).ok()?;
    let user_and_password = String::from_utf8(decoded).ok()?;
    let user = user_and_password.split(':').next()?;
    if user.is_empty() { None } else { Some(user.to_owned()) }
}

/// Answers a request for the guest API of the sandbox `id`. Only a signed URL comes without an id.
pub(super) async fn answer(api: &Arc<Api>, id: Option<&str>, request: Request) -> Response {
    let guest = authenticate(api, id, request.headers());
    let Ok(Guest { record, .. }) = &guest else {
        api.daemon.tenants.calls.pace_anonymous().await;
        return route(api, id, guest, request).await;
    };
    let tenant = record.tenant.clone();
    api.daemon.tenants.turns.run(&tenant, Lane::Traffic, route(api, id, guest, request)).await
}

async fn route(api: &Arc<Api>, id: Option<&str>, guest: Result<Guest>, request: Request) -> Response {
    let method = request.method().clone();
    let path = request.uri().path().to_owned();
    match (&method, path.as_str()) {
        (&Method::GET | &Method::HEAD, "/health") => {
            health(api, id.unwrap_or_default(), guest).await.into_response()
        }
        (&Method::GET | &Method::HEAD | &Method::POST, "/files") => {
            transfer::answer(api, id, guest, request).await.into_response()
        }
        (&Method::POST, _) if path.contains('.') => {
            call_service(guest, &path, request).await.unwrap_or_else(connect::error_response)
        }
        _ => match guest {
            Ok(_) => unsupported(&format!("{method} {path}")).into_response(),
            Err(refusal) => refusal.into_response(),
        },
    }
}

/// Answers a call of the Connect protocol, whose path is `/PACKAGE.SERVICE/METHOD`.
async fn call_service(guest: Result<Guest>, path: &str, request: Request) -> Result<Response> {
    let call = Call::new(guest?, request)?;
    match path.rsplit_once('/') {
        Some(("/process.Process", method)) => process::answer(method, call).await,
        Some(("/filesystem.Filesystem", method)) => filesystem::answer(method, call).await,
        _ => Err(unsupported(path)),
    }
}

/// A health check needs no token, but only a check with the token can resume the sandbox.
async fn health(api: &Api, id: &str, guest: Result<Guest>) -> Result<StatusCode> {
    if let Ok(Guest { record, .. }) = guest {
        api.running_vm(&record).await?;
    } else if !find_for_traffic(api, id)?.state.is_running() {
        return Err(not_running());
    }
    Ok(StatusCode::NO_CONTENT)
}
