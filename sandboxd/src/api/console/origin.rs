//! Keeps other origins out of the console, and guests out of the console's origin.
//!
//! A guest's pages have origins of their own, `PORT-ID.DOMAIN`. Under any other host name the console is served.

use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, ORIGIN, VARY, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderMap, HeaderValue};

use crate::api::extract::header;
use crate::daemon::{Kind, Refusal, Result};

/// A scheme, the longest host name and a port.
const MAX_ORIGIN_BYTES: usize = 300;

fn other_origin() -> Refusal {
    Kind::Forbidden.because("this call must come from the console's own origin")
}

/// The origin of a page of this daemon, or `None` for a client that is no browser. Any other page is refused.
pub(in crate::api) fn own_origin(headers: &HeaderMap) -> Result<Option<&str>> {
    if !headers.contains_key(ORIGIN) {
        return Ok(None);
    }
    let origin = header(headers, "origin").filter(|origin| origin.len() <= MAX_ORIGIN_BYTES);
    let origin = origin.ok_or_else(other_origin)?;
    let (_scheme, authority) = origin.split_once("://").ok_or_else(other_origin)?;
    // Browsers send this header only over HTTPS and to loopback. It holds even behind a proxy that changes `Host`.
    let is_own = match header(headers, "sec-fetch-site") {
        Some(site) => site == "same-origin",
        None => header(headers, "host").is_some_and(|host| host.eq_ignore_ascii_case(authority)),
    };
    if is_own { Ok(Some(origin)) } else { Err(other_origin()) }
}

/// A browser names its origin in each change, in each WebSocket, and in any other call across origins.
pub(in crate::api) fn check_session_origin(headers: &HeaderMap, signed_in_at: Option<&str>) -> Result<()> {
    let is_same = |origin: &HeaderValue| origin.to_str().is_ok_and(|origin| Some(origin) == signed_in_at);
    if headers.get_all(ORIGIN).iter().all(is_same) { Ok(()) } else { Err(other_origin()) }
}

/// Keeps a browser from running an answer as a page or a script, unless the answer has a policy of its own.
pub(in crate::api) fn make_inert(headers: &mut HeaderMap) {
    headers.entry(CONTENT_SECURITY_POLICY).or_insert(HeaderValue::from_static("sandbox"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
}

/// Refuses a script or a worker that a guest's port would serve under the console's host name. A browser cannot add the
/// headers that lead there to such a request, but a proxy can.
pub(in crate::api) fn refuse_guests_script(headers: &HeaderMap) -> Result<()> {
    let destination = header(headers, "sec-fetch-dest").unwrap_or_default();
    if headers.contains_key("service-worker") || destination == "script" || destination.contains("worker") {
        return Err(
            Kind::Forbidden.because("a browser gets a sandbox's scripts only from the host PORT-ID.DOMAIN")
        );
    }
    Ok(())
}

/// For what a guest's port answers under the console's host name. The guest has chosen every header.
pub(in crate::api) fn confine_guests_answer(headers: &mut HeaderMap) {
    // Beside the guest's own policy, since each of several policies applies.
    headers.append(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    // No cache may keep the answer, and later pass it off as a file of the console.
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.append(VARY, HeaderValue::from_static("E2b-Sandbox-Id, E2b-Sandbox-Port"));
    let removed: Vec<_> =
        headers.keys().filter(|name| affects_whole_origin(name.as_str())).cloned().collect();
    for name in removed {
        headers.remove(name);
    }
}

/// Whether a header overrides `Cache-Control` in a proxy, or tells a browser something about all of the origin.
fn affects_whole_origin(name: &str) -> bool {
    let is_for_proxy = name.ends_with("-cache-control")
        || matches!(name, "surrogate-control" | "edge-control" | "x-accel-expires" | "x-accel-redirect");
    is_for_proxy || matches!(name, "alt-svc" | "clear-site-data" | "nel" | "service-worker-allowed")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(pairs: &[(&'static str, &'static str)]) -> HeaderMap {
        pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn only_a_page_of_the_same_host_and_port_is_our_own() {
        let is_own = |origin| own_origin(&headers(&[("host", "localhost:7070"), ("origin", origin)])).is_ok();
        assert!(is_own("http://localhost:7070"));
        for origin in ["http://localhost:8080", "http://80-id.localhost:7070", "http://localhost", "null", ""]
        {
            assert!(!is_own(origin), "{origin}");
        }
        assert_eq!(own_origin(&headers(&[("host", "localhost:7070")])).unwrap(), None);
    }

    #[test]
    fn behind_a_proxy_the_browsers_own_word_counts() {
        let from =
            |site| headers(&[("host", "10.0.0.1"), ("origin", "https://a.test"), ("sec-fetch-site", site)]);
        assert_eq!(own_origin(&from("same-origin")).unwrap(), Some("https://a.test"));
        assert!(own_origin(&from("same-site")).is_err());
    }

    #[test]
    fn a_session_that_no_browser_opened_works_in_none() {
        assert!(check_session_origin(&headers(&[]), None).is_ok());
        assert!(check_session_origin(&headers(&[("origin", "http://a.test")]), None).is_err());
        assert!(
            check_session_origin(&headers(&[("origin", "http://a.test")]), Some("http://a.test")).is_ok()
        );
    }
}
