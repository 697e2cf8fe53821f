//! Serves the files of `sandboxd/console`, which are compiled into the program.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::extract::State;
use axum::http::header::{CONTENT_TYPE, ETAG};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use include_dir::{Dir, include_dir};

use crate::api::extract::header;
use crate::api::{Api, ApiState};
use crate::daemon::{Kind, Result};

static FOLDER: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/console");

/// Only the console's own files run, no string becomes markup or code, and no other host is asked for anything.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self' blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    worker-src 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(&str, &str); 8] = [
    ("content-security-policy", CONTENT_SECURITY_POLICY),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
    // A guest's page may be on the same site. These three keep it from the console's window, files and process.
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("origin-agent-cluster", "?1"),
    // With `no-referrer`, a browser may hide the console's origin from the daemon too.
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-cache"),
];

struct Asset {
    bytes: &'static [u8],
    content_type: &'static str,
    etag: String,
}

/// By path within the folder.
static ASSETS: LazyLock<BTreeMap<&'static str, Asset>> = LazyLock::new(|| {
    let mut assets = BTreeMap::new();
    let mut dirs = vec![&FOLDER];
    while let Some(dir) = dirs.pop() {
        dirs.extend(dir.dirs());
        for file in dir.files() {
            let Some(path) = file.path().to_str() else { continue };
            let Some(content_type) = content_type(path) else { continue };
            let etag = format!("\"{:.32}\"", blake3::hash(file.contents()).to_hex().as_str());
            assets.insert(path, Asset { bytes: file.contents(), content_type, etag });
        }
    }
    assets
});

/// `None` for a file that is not served.
fn content_type(path: &str) -> Option<&'static str> {
    match path.rsplit_once('.')?.1 {
        "html" => Some("text/html; charset=utf-8"),
        "css" => Some("text/css; charset=utf-8"),
        "js" => Some("text/javascript; charset=utf-8"),
        "svg" => Some("image/svg+xml"),
        "png" => Some("image/png"),
        "ico" => Some("image/x-icon"),
        _ => None,
    }
}

/// The files hold nothing of any tenant's, so they need no key.
pub(in crate::api) fn router() -> Router<Arc<Api>> {
    Router::new()
        .route("/console", get(serve))
        .route("/console/", get(serve))
        .route("/console/{*path}", get(serve))
}

async fn serve(State(api): ApiState, uri: Uri, headers: HeaderMap) -> Result<Response> {
    api.daemon.tenants.calls.pace_anonymous().await;
    respond(uri.path(), &headers)
}

fn respond(path: &str, headers: &HeaderMap) -> Result<Response> {
    let name = path.strip_prefix("/console/").filter(|name| !name.is_empty()).unwrap_or("index.html");
    let asset = ASSETS.get(name).ok_or_else(|| Kind::NotFound.because("the console has no such file"))?;
    let etag = [(ETAG, asset.etag.as_str())];
    // A proxy that compresses the file marks the tag as weak.
    if header(headers, "if-none-match").is_some_and(|tags| tags.contains(&asset.etag)) {
        return Ok((StatusCode::NOT_MODIFIED, HEADERS, etag).into_response());
    }
    Ok((HEADERS, etag, [(CONTENT_TYPE, asset.content_type)], asset.bytes).into_response())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_browser_that_has_the_page_is_not_sent_it_again_but_still_gets_the_policy() {
        let first = respond("/console", &HeaderMap::new()).unwrap();
        assert_eq!(first.headers()[CONTENT_TYPE], "text/html; charset=utf-8");
        let conditional =
            HeaderMap::from_iter([("if-none-match".parse().unwrap(), first.headers()[ETAG].clone())]);
        let second = respond("/console/", &conditional).unwrap();
        assert_eq!(second.status(), StatusCode::NOT_MODIFIED);
        assert_eq!(second.headers()["content-security-policy"], CONTENT_SECURITY_POLICY);
    }

    #[test]
    fn only_the_folders_own_files_are_served() {
        for path in
            ["/console/../Cargo.toml", "/console//index.html", "/console/index", "/console/%2e%2e/build.rs"]
        {
            assert_eq!(respond(path, &HeaderMap::new()).unwrap_err().kind, Kind::NotFound, "{path}");
        }
    }
}
