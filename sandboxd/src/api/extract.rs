//! Reads the parts of a request: its headers, its query and its JSON body.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Uri};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use serde::Serialize;
use serde::de::DeserializeOwned;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::daemon::{Key, Kind, Refusal, Result};

const MAX_BODY_BYTES: usize = 4 << 20;
pub(super) const BODY_TIMEOUT: Duration = Duration::from_secs(120);
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// The API key that the request came with.
pub(super) type Caller = axum::Extension<Arc<Key>>;

/// A header's value, trimmed. A value that is not ASCII counts as absent.
pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok().map(str::trim)
}

/// The credentials in the `Authorization` header, if the header has this scheme in any letter case.
pub(super) fn credentials<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a str> {
    let (given_scheme, credentials) = header(headers, "authorization")?.split_once(' ')?;
    given_scheme.eq_ignore_ascii_case(scheme).then_some(credentials.trim())
}

/// Compares two tokens in a time that does not depend on where they differ.
pub(super) fn same_token(given: &str, expected: &str) -> bool {
    blake3::hash(given.as_bytes()) == blake3::hash(expected.as_bytes())
}

pub(super) fn percent_decode(text: &str) -> String {
    percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// Parses an RFC 3339 time into milliseconds since 1970.
pub(super) fn parse_timestamp(text: &str) -> Result<i64> {
    let time = OffsetDateTime::parse(text.trim(), &Rfc3339)
        .map_err(|error| Kind::Invalid.because(format!("{text:?} is not an RFC 3339 time: {error}")))?;
    Ok(time.unix_timestamp() * 1000 + i64::from(time.millisecond()))
}

pub(super) async fn read_body(body: Body) -> Result<Bytes> {
    match tokio::time::timeout(BODY_TIMEOUT, Limited::new(body, MAX_BODY_BYTES).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) => Err(Kind::Invalid.because(format!("cannot read a body of at most 4 MiB: {error}"))),
        Err(_) => Err(Kind::Invalid.because("the request's body did not come in time")),
    }
}

/// Parses a request's body. An empty body counts as `{}`.
pub(super) fn parse_json<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let mut json = body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body).trim_ascii();
    if json.is_empty() {
        json = b"{}";
    }
    // Serde would take an array's items for a struct's fields, in their order.
    if !json.starts_with(b"{") {
        return Err(Kind::Invalid.because("the request's JSON must be an object"));
    }
    serde_json::from_slice(json)
        .map_err(|error| Kind::Invalid.because(format!("cannot read the request's JSON: {error}")))
}

pub(super) fn parse_query<T: DeserializeOwned>(uri: &Uri) -> Result<T> {
    match axum::extract::Query::try_from_uri(uri) {
        Ok(axum::extract::Query(query)) => Ok(query),
        Err(error) => Err(Kind::Invalid.because(error.body_text())),
    }
}

/// A query parameter as bytes, since a file's name need not be UTF-8.
pub(super) fn query_bytes(uri: &Uri, name: &str) -> Option<Vec<u8>> {
    let value = uri.query()?.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))?;
    Some(percent_encoding::percent_decode_str(&value.replace('+', " ")).collect())
}

/// The JSON body of a request or an answer. Unlike axum's `Json`, it accepts any content type, and its errors
/// have the API's shape.
pub(super) struct Json<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Json<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let body = read_body(request.into_body()).await?;
        parse_json(&body).map(Self)
    }
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        let body = serde_json::to_vec(&self.0).unwrap_or_default();
        ([("content-type", "application/json")], body).into_response()
    }
}

/// A request's query parameters. Unlike axum's `Query`, its errors have the API's shape.
pub(super) struct Query<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        parse_query(&parts.uri).map(Self)
    }
}
