//! The route `/files`, for downloads and uploads. A caller shows the sandbox's token, or a URL signed with it.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{Method, Uri};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use serde::Deserialize;

use super::{Guest, download, upload};
use crate::api::Api;
use crate::api::extract::{Json, parse_query, same_token};
use crate::daemon::{Kind, Refusal, Result, SandboxRecord, now};

#[derive(Deserialize)]
struct Parameters {
    path: Option<String>,
    username: Option<String>,
    signature: Option<String>,
    /// In seconds since 1970.
    signature_expiration: Option<i64>,
}

impl Parameters {
    /// The signature that a sandbox's access token gives these parameters.
    fn expected_signature(&self, method: &Method, access_token: &str) -> String {
        let path = self.path.as_deref().unwrap_or_default();
        let operation = if method == Method::POST { "write" } else { "read" };
        let user = self.username.as_deref().unwrap_or_default();
        let mut signed = format!("{path}:{operation}:{user}:{access_token}");
        if let Some(expiration) = self.signature_expiration {
            signed += &format!(":{expiration}");
        }
        let digest = ring::digest::digest(&ring::digest::SHA256, signed.as_bytes());
        format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest))
    }

    /// Finds the sandbox whose token signed the URL. Without an `id`, every sandbox's token is tried.
    fn find_signer(&self, api: &Api, id: Option<&str>, method: &Method) -> Option<Arc<SandboxRecord>> {
        // A plus sign that the client did not escape has been decoded as a space.
        let signature = self.signature.as_ref()?.replace(' ', "+");
        let candidates = match id {
            Some(id) => Vec::from_iter(api.daemon.sandboxes.get(id)),
            None => api.daemon.sandboxes.all(),
        };
        candidates
            .into_iter()
            .find(|record| same_token(&signature, &self.expected_signature(method, &record.access_token)))
    }
}

/// Finds the sandbox on this node whose token signed a URL.
pub(in crate::api) fn signer_of(api: &Api, method: &Method, uri: &Uri) -> Option<Arc<SandboxRecord>> {
    let parameters: Parameters = parse_query(uri).ok()?;
    parameters.find_signer(api, None, method)
}

/// `by_token` is the outcome of checking the request's token. If that failed, the URL's signature is checked.
pub(super) async fn answer(
    api: &Arc<Api>,
    id: Option<&str>,
    by_token: Result<Guest>,
    request: Request,
) -> Result<Response> {
    let (head, body) = request.into_parts();
    let parameters: Parameters = parse_query(&head.uri)?;
    let mut guest = match by_token {
        Ok(guest) => guest,
        Err(refusal) => {
            let Some(record) = parameters.find_signer(api, id, &head.method) else {
                if parameters.signature.is_some() && refusal.kind == Kind::Unauthenticated {
                    return Err(Kind::Unauthenticated.because("the URL's signature is wrong"));
                }
                return Err(refusal);
            };
            if parameters.signature_expiration.is_some_and(|expiration| expiration < now() / 1000) {
                return Err(Kind::Unauthenticated.because("the URL's signature has expired"));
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
