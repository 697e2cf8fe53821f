//! What must be checked in, or taken out of, a message's head before it is passed on.

use hyper::header::{
    CONNECTION, CONTENT_LENGTH, HOST, HeaderMap, HeaderName, HeaderValue, TE, TRANSFER_ENCODING, UPGRADE,
};
use hyper::http::request::Parts;

const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "expect",
    "http2-settings",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// Some servers obey these in place of the host or path that was checked.
const ROUTING: [&str; 13] = [
    "forwarded",
    "x-envoy-original-dst-host",
    "x-envoy-original-path",
    "x-forwarded-host",
    "x-forwarded-prefix",
    "x-forwarded-server",
    "x-forwarded-uri",
    "x-host",
    "x-http-host-override",
    "x-original-host",
    "x-original-uri",
    "x-original-url",
    "x-rewrite-url",
];

const METHOD_OVERRIDES: [&str; 3] = ["x-http-method", "x-http-method-override", "x-method-override"];

/// CGI gateways do not tell `_` from `-`.
fn is_among(header: &HeaderName, list: &[&str]) -> bool {
    let with_dashes = || header.as_str().bytes().map(|byte| if byte == b'_' { b'-' } else { byte });
    list.iter().any(|listed| listed.len() == header.as_str().len() && with_dashes().eq(listed.bytes()))
}

fn tokens(headers: &HeaderMap, header: HeaderName) -> impl Iterator<Item = &str> {
    headers
        .get_all(header)
        .into_iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|list| list.split(','))
        .map(str::trim)
}

fn has_token(headers: &HeaderMap, header: HeaderName, wanted: &str) -> bool {
    tokens(headers, header).any(|token| token.eq_ignore_ascii_case(wanted))
}

pub fn is_websocket(headers: &HeaderMap) -> bool {
    has_token(headers, UPGRADE, "websocket") && has_token(headers, CONNECTION, "upgrade")
}

pub fn set_websocket(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

/// Every authority that a request names.
pub fn authorities(head: &Parts) -> Result<Vec<&str>, &'static str> {
    let mut hosts = head.headers.get_all(HOST).into_iter();
    let host = hosts.next().map(HeaderValue::to_str).transpose().map_err(|_| "its Host is not ASCII")?;
    if hosts.next().is_some() {
        return Err("it has several Host headers");
    }
    Ok(head.uri.authority().map(|authority| authority.as_str()).into_iter().chain(host).collect())
}

/// Whether the headers give the body's length in at most one way.
pub fn has_plain_framing(headers: &HeaderMap) -> bool {
    let codings: Vec<_> = headers.get_all(TRANSFER_ENCODING).into_iter().collect();
    match codings[..] {
        [] => headers.get_all(CONTENT_LENGTH).into_iter().count() <= 1,
        [coding] => {
            coding.as_bytes().eq_ignore_ascii_case(b"chunked") && !headers.contains_key(CONTENT_LENGTH)
        }
        _ => false,
    }
}

/// The methods that a server might take the request for, besides its own.
pub fn method_overrides(headers: &HeaderMap) -> impl Iterator<Item = String> {
    let overrides = headers.iter().filter(|(header, _)| is_among(header, &METHOD_OVERRIDES));
    overrides
        .flat_map(|(_, value)| value.as_bytes().split(|byte| *byte == b','))
        .map(|method| String::from_utf8_lossy(method).trim().to_owned())
}

fn remove_where(headers: &mut HeaderMap, unwanted: impl Fn(&HeaderName) -> bool) {
    for header in headers.keys().filter(|header| unwanted(header)).cloned().collect::<Vec<_>>() {
        headers.remove(header);
    }
}

pub fn clean_response(headers: &mut HeaderMap) {
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    let named_in_connection: Vec<HeaderName> =
        tokens(headers, CONNECTION).take(64).filter_map(|token| token.parse().ok()).collect();
    // Alt-Svc would send the guest to UDP, or to another host.
    remove_where(headers, |header| {
        is_among(header, &HOP_BY_HOP) || named_in_connection.contains(header) || header == "alt-svc"
    });
}

pub fn clean_request(headers: &mut HeaderMap) {
    let accepts_trailers = has_token(headers, TE, "trailers");
    clean_response(headers);
    remove_where(headers, |header| is_among(header, &ROUTING) || header == "content_length");
    if accepts_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
}
