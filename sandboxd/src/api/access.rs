//! Who may call the control plane, and how often.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;

use super::Api;
use super::credential::{credential, key_of};
use crate::daemon::{Key, Kind, Lane, Refusal, Result, to_completion};

/// The daemon's own keys are longer, and cannot be guessed. An operator may choose a shorter key.
const MIN_UNGUESSABLE_LENGTH: usize = 32;
/// A refusal for a limit waits this long, so that a client that retries at once costs little.
const LIMIT_DELAY: Duration = Duration::from_millis(100);

/// Who may call a route.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    Anyone,
    /// The handler checks the volume's token.
    VolumeToken,
    Tenants,
    Administrators,
}

/// The address that a request came from.
#[derive(Clone, Copy)]
pub(super) struct Peer(pub IpAddr);

/// Finds the request's API key. The key may also come as a bearer token, which is all that Prometheus can send.
///
/// An address that has failed too often may still use a key that cannot be guessed. So one client behind a proxy cannot
/// lock the others out.
pub(super) fn authenticate(api: &Api, request: &Request) -> Result<Arc<Key>> {
    let tenants = &api.daemon.tenants;
    let headers = request.headers();
    let Some(&Peer(address)) = request.extensions().get() else { return key_of(api, headers) };
    if credential(headers).len() < MIN_UNGUESSABLE_LENGTH {
        tenants.calls.check_failures(address)?;
    }
    let key = key_of(api, headers);
    if key.is_err() {
        tenants.calls.count_failure(address)?;
    }
    key
}

/// Runs the handler if the caller may call it now. The handler gets the caller's key as its `Caller`.
pub(super) async fn check_access(
    api: Arc<Api>,
    access: Access,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    if access == Access::Anyone {
        api.daemon.tenants.calls.pace_anonymous().await;
        return Ok(next.run(request).await);
    }
    if access == Access::VolumeToken {
        return Ok(next.run(request).await);
    }
    let admitted =
        authenticate(&api, &request).and_then(|key| Ok((api.daemon.tenants.calls.admit(&key)?, key)));
    let (under_way, key) = match admitted {
        Ok(admitted) => admitted,
        Err(refusal) => return Err(delay_if_limited(refusal).await),
    };
    if access == Access::Administrators && !key.admin {
        return Err(Kind::Forbidden.because("this needs an administrator's key"));
    }
    request.extensions_mut().insert(Arc::clone(&key));
    // A call goes on if its caller hangs up, and so must go on counting.
    to_completion(async move {
        let _under_way = under_way;
        Ok(api.daemon.tenants.turns.run(&key.tenant, Lane::Changes, next.run(request)).await)
    })
    .await
}

async fn delay_if_limited(refusal: Refusal) -> Refusal {
    if refusal.kind == Kind::Busy {
        tokio::time::sleep(LIMIT_DELAY).await;
    }
    refusal
}
