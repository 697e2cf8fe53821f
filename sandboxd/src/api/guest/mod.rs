//! The API that E2B's SDKs expect inside a sandbox. It ends here on the host, which alone holds the tokens.

mod channel;
mod connect;
mod envelopes;
mod filesystem;
mod process;
mod transfer;

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

pub(super) use self::channel::Channel;
use self::connect::Call;
pub(super) use self::filesystem::Watchers;
pub(super) use self::transfer::signer_of;
use super::Api;
use super::exchange::{credentials, header, same_token};
use crate::daemon::{Kind, Result, SandboxRecord, State, not_found, unsupported};

/// A sandbox whose caller has shown its token, and the user to act as.
#[derive(Clone)]
struct Guest {
    api: Arc<Api>,
    record: Arc<SandboxRecord>,
    user: Option<String>,
}

impl Guest {
    async fn channel(&self) -> Result<Channel> {
        Channel::open(&self.api, &self.record).await
    }
}

/// To traffic, a sandbox that is gone is a bad gateway.
pub(super) fn addressed(api: &Api, id: &str) -> Result<Arc<SandboxRecord>> {
    let found = api.daemon.sandboxes.get(id).filter(|record| record.state != State::Lost);
    found.ok_or_else(|| Kind::Unreachable.because(not_found(id).message))
}

fn admit(api: &Arc<Api>, id: Option<&str>, headers: &HeaderMap) -> Result<Guest> {
    let wrong = || Kind::Unauthenticated.because("the sandbox's X-Access-Token is missing or wrong");
    let record = addressed(api, id.ok_or_else(wrong)?)?;
    if !same_token(header(headers, "x-access-token").unwrap_or_default(), &record.access_token) {
        return Err(wrong());
    }
    let named = credentials(headers, "basic").and_then(|encoded| {
        let pair = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
        pair.split(':').next().filter(|name| !name.is_empty()).map(String::from)
    });
    Ok(Guest { api: Arc::clone(api), user: named.or_else(|| record.user.clone()), record })
}

/// Only a signed URL comes without an `id`.
pub(super) async fn answer(api: &Arc<Api>, id: Option<String>, request: Request) -> Response {
    let (id, path) = (id.as_deref(), request.uri().path().to_owned());
    let guest = admit(api, id, request.headers());
    match (request.method(), path.as_str()) {
        (&Method::GET | &Method::HEAD, "/health") => {
            health(api, id.unwrap_or_default(), guest).await.into_response()
        }
        (&Method::GET | &Method::HEAD | &Method::POST, "/files") => {
            transfer::answer(api, id, guest, request).await.into_response()
        }
        (&Method::POST, _) if path.contains('.') => {
            let call = async { Call::read(guest?, request).await };
            let answered = match (call.await, path.rsplit_once('/')) {
                (Ok(call), Some(("/process.Process", method))) => process::answer(method, call).await,
                (Ok(call), Some(("/filesystem.Filesystem", method))) => {
                    filesystem::answer(method, call).await
                }
                (call, _) => call.and(Err(unsupported(&path))),
            };
            answered.unwrap_or_else(connect::refuse)
        }
        (method, _) => {
            guest.map_or_else(|refusal| refusal, |_| unsupported(&format!("{method} {path}"))).into_response()
        }
    }
}

/// It needs no token, but without one it wakes nothing.
async fn health(api: &Api, id: &str, guest: Result<Guest>) -> Result<StatusCode> {
    match guest {
        Ok(Guest { record, .. }) => {
            api.daemon.blocking(move |daemon| daemon.running(&record).map(drop)).await?
        }
        Err(_) => {
            Kind::Unreachable.unless(addressed(api, id)?.state == State::Running, || not_found(id).message)?
        }
    }
    Ok(StatusCode::NO_CONTENT)
}
