//! Lets an administrator make a call as another tenant, or across all tenants.
//!
//! The handler gets a copy of the caller's key that names the other tenant, so no handler needs to know.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderValue, Method};
use axum::middleware::Next;
use axum::response::Response;

use super::Api;
use super::extract::{percent_decode, query_bytes};
use super::history::owner_of;
use crate::daemon::{Key, Kind, Result};
use crate::schema::{ALL_TENANTS, TENANT_HEADER};
use crate::text::check_name;

/// Stands for the header where a client cannot send one, as in a browser's WebSocket.
const TENANT_PARAMETER: &str = "tenant";

/// What a route does when it is asked to cover all tenants.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum AcrossTenants {
    Refuses,
    /// The route is about the sandbox in its path, and acts as that sandbox's tenant.
    FollowsSandbox,
    /// The handler filters with [`Key::sees`].
    Lists,
}

impl AcrossTenants {
    pub(super) fn default_for(path: &str) -> Self {
        if path.trim_start_matches("/v2").starts_with("/sandboxes/{id}") {
            return Self::FollowsSandbox;
        }
        Self::Refuses
    }
}

enum Scope {
    Tenant(String),
    All,
}

/// The scope that the request asks for, if `key` may have it.
fn requested(key: &Key, request: &Request) -> Result<Option<Scope>> {
    let in_header = request.headers().get(TENANT_HEADER).map(|value| value.as_bytes().to_vec());
    let Some(bytes) = in_header.or_else(|| query_bytes(request.uri(), TENANT_PARAMETER)) else {
        return Ok(None);
    };
    let name = String::from_utf8_lossy(&bytes).trim().to_ascii_lowercase();
    if !key.admin && name != key.tenant {
        return Err(Kind::Forbidden.because("only an administrator's key can act for other tenants"));
    }
    if name == ALL_TENANTS {
        return Ok(Some(Scope::All));
    }
    Ok(Some(Scope::Tenant(check_name("a tenant", &name)?.into())))
}

/// The one tenant that a request acts as, for the choice of a cluster's node.
pub(super) fn acting_tenant(key: &Key, request: &Request) -> Result<String> {
    match requested(key, request)? {
        Some(Scope::Tenant(tenant)) => Ok(tenant),
        Some(Scope::All) | None => Ok(key.tenant.clone()),
    }
}

/// Runs the handler in the scope that the request asks for. The access check has come first.
pub(super) async fn apply(
    api: Arc<Api>,
    across: AcrossTenants,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let Some(key) = request.extensions().get::<Arc<Key>>().cloned() else {
        return Ok(next.run(request).await);
    };
    let Some(scope) = requested(&key, &request)? else { return Ok(next.run(request).await) };
    let mut scoped = Key::clone(&key);
    match (scope, across) {
        (Scope::Tenant(tenant), _) => scoped.tenant = tenant,
        (Scope::All, AcrossTenants::Lists) => scoped.sees_all_tenants = true,
        (Scope::All, AcrossTenants::FollowsSandbox) => {
            let id = sandbox_in(request.uri().path());
            // The handler says that an unknown sandbox was not found.
            if let Ok(Some(tenant)) = owner_of(&api, &key, &id).await {
                scoped.tenant = tenant;
            }
        }
        (Scope::All, AcrossTenants::Refuses) => {
            return Err(Kind::Invalid.because("this call cannot cover all tenants; name one tenant"));
        }
    }
    if scoped.tenant != key.tenant && request.method() != Method::GET {
        let method = request.method().as_str();
        let path = request.uri().path();
        tracing::info!(
            key = key.id,
            tenant = scoped.tenant,
            method,
            path,
            "an administrator acts for a tenant"
        );
    }
    request.extensions_mut().insert(Arc::new(scoped));
    let mut response = next.run(request).await;
    // By this a client knows that the daemon is not an older one, which ignores the scope.
    response.headers_mut().insert(TENANT_HEADER, HeaderValue::from_static("applied"));
    Ok(response)
}

fn sandbox_in(path: &str) -> String {
    let mut segments = path.split('/').skip_while(|segment| *segment != "sandboxes");
    percent_decode(segments.nth(1).unwrap_or_default())
}
