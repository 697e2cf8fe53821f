//! What all routes share: reading requests, and the shapes of answers, errors and pages.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::daemon::{Key, Kind, Refusal, Result, unsupported};

const MAX_BODY: usize = 4 << 20;
pub(super) const BODY_PATIENCE: Duration = Duration::from_secs(120);
pub(super) const NEXT_TOKEN: &str = "x-next-token";
const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;

/// The key that the request came with.
pub(super) type Caller = axum::Extension<Arc<Key>>;

pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok().map(str::trim)
}

/// What follows this scheme, in any letter case, in the `Authorization` header.
pub(super) fn credentials<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a str> {
    let (given, rest) = header(headers, "authorization")?.split_once(' ')?;
    given.eq_ignore_ascii_case(scheme).then(|| rest.trim())
}

/// In a time that does not depend on where they differ.
pub(super) fn same_token(given: &str, expected: &str) -> bool {
    blake3::hash(given.as_bytes()) == blake3::hash(expected.as_bytes())
}

pub(super) async fn read_body(body: Body) -> Result<Bytes> {
    match tokio::time::timeout(BODY_PATIENCE, Limited::new(body, MAX_BODY).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) => Err(Kind::Invalid.because(format!("cannot read a body of at most 4 MiB: {error}"))),
        Err(_) => Err(Kind::Invalid.because("the request's body did not come in time")),
    }
}

/// No body at all counts as `{}`.
pub(super) fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let bytes = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes).trim_ascii();
    serde_json::from_slice(if bytes.is_empty() { b"{}" } else { bytes })
        .map_err(|error| Kind::Invalid.because(format!("cannot read the request's JSON: {error}")))
}

/// A JSON body, of a request or an answer.
pub(super) struct Json<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Json<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        parse(&read_body(request.into_body()).await?).map(Self)
    }
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        ([("content-type", "application/json")], serde_json::to_vec(&self.0).unwrap_or_default())
            .into_response()
    }
}

pub(super) struct Query<T>(pub T);

impl<T: DeserializeOwned> Query<T> {
    pub(super) fn of(uri: &Uri) -> Result<Self> {
        let parsed = axum::extract::Query::try_from_uri(uri).map(|query| Self(query.0));
        parsed.map_err(|error| Kind::Invalid.because(error.body_text()))
    }
}

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Self::of(&parts.uri)
    }
}

/// The fields of a request that we do not know. One of them might be meant to protect something.
#[derive(Default, Deserialize, JsonSchema)]
pub(super) struct Rest(BTreeMap<String, Value>);

impl Rest {
    /// A field that asks for nothing does no harm.
    pub(super) fn refuse(&self) -> Result<()> {
        let asks = |value: &Value| match value {
            Value::Null => false,
            Value::Array(items) => !items.is_empty(),
            _ => true,
        };
        self.0.iter().find(|(_, value)| asks(value)).map_or(Ok(()), |(name, _)| Err(unsupported(name)))
    }
}

/// For E2B's switches of which we have only one position.
pub(super) fn only(name: &str, given: Option<bool>, offered: bool) -> Result<()> {
    if given == Some(!offered) { Err(unsupported(&format!("{name}: {}", !offered))) } else { Ok(()) }
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Problem {
    code: u16,
    message: String,
}

impl Refusal {
    pub(super) fn status(&self) -> StatusCode {
        match self.kind {
            Kind::Invalid => StatusCode::BAD_REQUEST,
            Kind::Unauthenticated => StatusCode::UNAUTHORIZED,
            Kind::Forbidden => StatusCode::FORBIDDEN,
            Kind::NotFound => StatusCode::NOT_FOUND,
            Kind::Conflict | Kind::Opposed => StatusCode::CONFLICT,
            Kind::Quota => StatusCode::TOO_MANY_REQUESTS,
            Kind::Capacity | Kind::Outage => StatusCode::SERVICE_UNAVAILABLE,
            Kind::Unsupported => StatusCode::NOT_IMPLEMENTED,
            Kind::Unreachable => StatusCode::BAD_GATEWAY,
            Kind::Deadline => StatusCode::GATEWAY_TIMEOUT,
            Kind::GuestDiskFull => StatusCode::INSUFFICIENT_STORAGE,
            Kind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        if refusal.kind == Kind::Internal {
            tracing::error!(error = refusal.message, "a request failed");
        }
        Self { code: refusal.status().as_u16(), message: refusal.message }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let challenge = (self.kind == Kind::Unauthenticated).then_some([("www-authenticate", "Bearer")]);
        (self.status(), challenge, axum::Extension(self.kind), Json(Problem::from(self))).into_response()
    }
}

pub(crate) fn timestamp(milliseconds: i64) -> String {
    let time = OffsetDateTime::from_unix_timestamp_nanos(i128::from(milliseconds) * 1_000_000);
    time.unwrap_or(OffsetDateTime::UNIX_EPOCH).format(&Rfc3339).unwrap_or_default()
}

pub(super) fn parse_timestamp(text: &str) -> Result<i64> {
    let time = OffsetDateTime::parse(text.trim(), &Rfc3339);
    let time =
        time.map_err(|error| Kind::Invalid.because(format!("{text:?} is not an RFC 3339 time: {error}")))?;
    Ok(time.unix_timestamp() * 1000 + i64::from(time.millisecond()))
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Paging {
    /// 100 by default, and at most 1000.
    limit: Option<usize>,
    /// From the last page's `X-Next-Token` header.
    next_token: Option<String>,
    /// `asc`, or newest first.
    order: Option<String>,
}

impl Paging {
    /// The token is the last item's place, so items that come or go meanwhile shift nothing.
    pub(super) fn page<T, S: Serialize>(
        &self,
        items: Vec<Arc<T>>,
        age: fn(&T) -> (i64, &str),
        show: impl Fn(&T) -> S,
    ) -> Response {
        self.page_of_some(items, false, age, show)
    }

    /// Likewise of the first items of several lists, of which one may have `more`.
    pub(super) fn page_of_some<T, S: Serialize>(
        &self,
        items: Vec<Arc<T>>,
        more: bool,
        age: fn(&T) -> (i64, &str),
        show: impl Fn(&T) -> S,
    ) -> Response {
        let ascending = self.order.as_deref().is_some_and(|order| order.eq_ignore_ascii_case("asc"));
        let mut placed: Vec<_> =
            items.iter().map(|item| (format!("{:016}-{}", age(item).0, age(item).1), item)).collect();
        placed.sort_by(|a, b| if ascending { a.0.cmp(&b.0) } else { b.0.cmp(&a.0) });
        if let Some(last) = self.next_token.as_ref().filter(|token| !token.is_empty()) {
            placed.retain(|(place, _)| if ascending { place > last } else { place < last });
        }
        let limit = self.limit.unwrap_or(DEFAULT_PAGE).clamp(1, MAX_PAGE);
        let mut response =
            Json(Vec::from_iter(placed.iter().take(limit).map(|(_, item)| show(item)))).into_response();
        let last = placed.iter().take(limit).next_back().filter(|_| more || placed.len() > limit);
        if let Some(Ok(token)) = last.map(|(place, _)| HeaderValue::from_str(place)) {
            response.headers_mut().insert(NEXT_TOKEN, token);
        }
        response
    }
}
