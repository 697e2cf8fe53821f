//! The route `/files`, for downloads and uploads. A caller shows the sandbox's token, or a URL signed with it.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{Method, Uri};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::signature::{Signature, SignedRequest};
use super::{Guest, download, upload};
use crate::api::Api;
use crate::api::extract::{Json, parse_query, query_bytes};
use crate::daemon::{ANONYMOUS, Daemon, Kind, Lane, Refusal, Result, SandboxRecord, now};

/// A search through all sandboxes needs no API key, so such searches together get one thread.
static SEARCHES: Semaphore = Semaphore::const_new(1);

#[derive(Deserialize)]
struct Parameters {
    #[serde(skip)]
    path: Option<Vec<u8>>,
    username: Option<String>,
    signature: Option<String>,
    /// In seconds since 1970.
    signature_expiration: Option<i64>,
}

impl Parameters {
    fn of(uri: &Uri) -> Result<Self> {
        Ok(Self { path: query_bytes(uri, "path"), ..parse_query(uri)? })
    }

    /// Finds the sandbox whose token signed the URL. Without an `id`, every sandbox's token is tried.
    async fn find_signer(&self, api: &Api, id: Option<&str>, method: &Method) -> Option<Arc<SandboxRecord>> {
        let signed = SignedRequest {
            path: self.path.as_deref().unwrap_or_default(),
            is_write: method == Method::POST,
            user: self.username.as_deref().unwrap_or_default(),
            expiration: self.signature_expiration,
        };
        let signature = Signature::parse(self.signature.as_ref()?, &signed)?;
        let is_signer = move |record: &Arc<SandboxRecord>| signature.is_by(&record.access_token);
        if let Some(id) = id {
            return api.daemon.sandboxes.get(id).filter(is_signer);
        }
        let permit = SEARCHES.acquire().await;
        let search = move |daemon: &Daemon| {
            let _permit = permit;
            Ok(daemon.sandboxes.all().into_iter().find(is_signer))
        };
        let search = api.daemon.blocking(ANONYMOUS, search);
        api.daemon.tenants.turns.run(ANONYMOUS, Lane::Changes, search).await.ok()?
    }
}

/// Finds the sandbox on this node whose token signed a URL.
pub(in crate::api) async fn signer_of(api: &Api, method: &Method, uri: &Uri) -> Option<Arc<SandboxRecord>> {
    let parameters = Parameters::of(uri).ok()?;
    parameters.find_signer(api, None, method).await
}

/// `by_token` is the outcome of checking the request's token. If that failed, the URL's signature is checked.
pub(super) async fn answer(
    api: &Arc<Api>,
    id: Option<&str>,
    by_token: Result<Guest>,
    request: Request,
) -> Result<Response> {
    let (head, body) = request.into_parts();
    let parameters = Parameters::of(&head.uri)?;
    let mut guest = match by_token {
        Ok(guest) => guest,
        Err(refusal) => {
            let Some(record) = parameters.find_signer(api, id, &head.method).await else {
                if parameters.signature.is_some() && refusal.kind == Kind::Unauthenticated {
                    return Err(Kind::Unauthenticated
                        .because("the URL's signature is wrong")
                        .in_e2b_words("invalid signature"));
                }
                return Err(refusal);
            };
            if parameters.signature_expiration.is_some_and(|expiration| expiration < now() / 1000) {
                return Err(Kind::Unauthenticated.because("signature is already expired"));
            }
            Guest { api: Arc::clone(api), user: record.user.clone(), record }
        }
    };
    if let Some(user) = parameters.username
        && !user.is_empty()
    {
        guest.user = Some(user);
    }

    let path = parameters.path.filter(|path| !path.is_empty());
    match head.method {
        Method::HEAD => download::head(&guest, path.ok_or_else(no_path)?).await,
        Method::GET => download::get(&guest, path.ok_or_else(no_path)?, &head.headers).await,
        _ => {
            let files = upload::post(&guest, path, &head.headers, body).await?;
            Ok(Json(files).into_response())
        }
    }
}

pub(super) fn no_path() -> Refusal {
    Kind::Invalid.because("the request names no path")
}
