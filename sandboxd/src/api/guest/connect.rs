//! The Connect RPC protocol, in JSON: unary calls, and streams of enveloped messages.

use std::convert::Infallible;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::Request;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use http_body_util::BodyExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout_at};

use super::channel::{Frame, Frames};
use super::envelopes::{Envelopes, wrap};
use super::{Guest, wording};
use crate::api::errors::http_status;
use crate::api::extract::{Json, header, parse_json, read_body};
use crate::daemon::{Kind, Refusal, Result, unsupported};

const STREAM_CONTENT_TYPE: &str = "application/connect+json";
const NO_FLAGS: u8 = 0;
const END_OF_STREAM_FLAG: u8 = 2;
const DEFAULT_KEEPALIVE_SECONDS: u32 = 90;

/// One call from a client.
pub(super) struct Call {
    pub guest: Guest,
    pub timeout: Option<Duration>,
    deadline: Option<Instant>,
    keepalive_interval: Duration,
    /// Whether the messages in both directions are in envelopes.
    is_streaming: bool,
    body: Body,
    unread: Envelopes,
}

/// A message of a stream to the client.
pub(super) enum StreamItem<T> {
    More(T),
    Last(T),
}

impl Call {
    pub(super) fn new(guest: Guest, request: Request) -> Result<Self> {
        let (head, body) = request.into_parts();
        let headers = &head.headers;
        let content_type = header(headers, "content-type").unwrap_or_default();
        let is_compressed = header(headers, "content-encoding").is_some_and(|coding| coding != "identity");
        if !content_type.contains("json") || is_compressed {
            return Err(unsupported("Connect calls in anything but uncompressed JSON"));
        }
        let timeout = positive_number(headers, "connect-timeout-ms").map(Duration::from_millis);
        let keepalive_seconds = positive_number(headers, "keepalive-ping-interval")
            .and_then(|seconds| seconds.try_into().ok())
            .unwrap_or(DEFAULT_KEEPALIVE_SECONDS);
        Ok(Self {
            guest,
            timeout,
            deadline: timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            keepalive_interval: Duration::from_secs(keepalive_seconds.into()),
            is_streaming: content_type.starts_with(STREAM_CONTENT_TYPE),
            body,
            unread: Envelopes::default(),
        })
    }

    /// Reads the message of a call that has only one.
    pub(super) async fn message<T: DeserializeOwned>(&mut self) -> Result<T> {
        let bytes = read_body(std::mem::take(&mut self.body)).await?;
        if !self.is_streaming {
            return parse_json(&bytes);
        }
        self.unread.push(&bytes);
        self.next_message().await?.ok_or_else(|| Kind::Invalid.because("the request holds no message"))
    }

    /// Reads the next message of the client's stream.
    pub(super) async fn next_message<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            if let Some(message) = self.unread.pop().map_err(|why| Kind::Invalid.because(why))? {
                return parse_json(&message).map(Some);
            }
            match self.body.frame().await {
                Some(Ok(frame)) => self.unread.push(&frame.into_data().unwrap_or_default()),
                None if self.unread.is_empty() => return Ok(None),
                _ => return Err(Kind::Invalid.because("the request ends within a message")),
            }
        }
    }

    /// Answers with one message, or with an error.
    pub(super) fn respond(&self, outcome: Result<impl Serialize>) -> Result<Response> {
        match outcome {
            Ok(message) if self.is_streaming => Ok(stream_response(last_envelopes(&message))),
            Ok(message) => Ok(Json(message).into_response()),
            Err(refusal) => self.fail(refusal),
        }
    }

    /// A stream reports its error in its last envelope. But an unreachable sandbox always gets its HTTP status.
    pub(super) fn fail(&self, refusal: Refusal) -> Result<Response> {
        if !self.is_streaming || refusal.kind == Kind::Unreachable {
            return Err(refusal);
        }
        Ok(stream_response((Extension(refusal.kind), end_envelope(Some(refusal)))))
    }

    /// Answers with a stream: `first`, and then what `translate` makes of each frame from the guest. `keepalive`
    /// is sent whenever the guest is silent. The guest is read no faster than the client takes the messages.
    pub(super) fn respond_with_stream<T: Serialize + 'static>(
        self,
        frames: Frames,
        first: &T,
        keepalive: &T,
        translate: impl Fn(Frame) -> Result<StreamItem<T>> + Send + 'static,
    ) -> Response {
        let relay = Relay {
            sandbox: self.guest.record.id.clone(),
            frames,
            deadline: self.deadline,
            keepalive_interval: self.keepalive_interval,
            keepalive_envelope: envelope(NO_FLAGS, keepalive),
            translate: Box::new(move |frame| match translate(frame) {
                Ok(StreamItem::More(message)) => StreamItem::More(envelope(NO_FLAGS, &message)),
                Ok(StreamItem::Last(message)) => StreamItem::Last(last_envelopes(&message)),
                Err(refusal) => StreamItem::Last(end_envelope(Some(refusal))),
            }),
        };
        // The state is `None` after the last chunk.
        let rest = stream::unfold(Some(relay), |relay| async move {
            let mut relay = relay?;
            match relay.next_chunk().await {
                StreamItem::More(chunk) => Some((chunk, Some(relay))),
                StreamItem::Last(chunk) => Some((chunk, None)),
            }
        });
        let chunks = stream::iter([envelope(NO_FLAGS, first)]).chain(rest);
        stream_response(Body::from_stream(chunks.map(Ok::<_, Infallible>)))
    }
}

/// Turns the frames from a guest into the chunks of a response's body.
struct Relay {
    sandbox: String,
    frames: Frames,
    deadline: Option<Instant>,
    keepalive_interval: Duration,
    keepalive_envelope: Vec<u8>,
    translate: Box<dyn Fn(Frame) -> StreamItem<Vec<u8>> + Send>,
}

impl Relay {
    async fn next_chunk(&mut self) -> StreamItem<Vec<u8>> {
        let mut wake_at = Instant::now() + self.keepalive_interval;
        if let Some(deadline) = self.deadline {
            wake_at = wake_at.min(deadline);
        }
        let outcome = timeout_at(wake_at, self.frames.next()).await;
        if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            let late =
                Kind::Deadline.because("the time-out ran out").in_e2b_words("context deadline exceeded");
            return StreamItem::Last(end_envelope(Some(late)));
        }
        match outcome {
            Ok(Some(Ok(frame))) => (self.translate)(frame),
            Ok(Some(Err(refusal))) => {
                StreamItem::Last(end_envelope(Some(wording::for_stream(&self.sandbox, refusal))))
            }
            Ok(None) => StreamItem::Last(end_envelope(None)),
            Err(_) => StreamItem::More(self.keepalive_envelope.clone()),
        }
    }
}

fn positive_number(headers: &HeaderMap, name: &str) -> Option<u64> {
    header(headers, name)?.parse().ok().filter(|&number| number > 0)
}

fn stream_response(body: impl IntoResponse) -> Response {
    ([("content-type", STREAM_CONTENT_TYPE)], body).into_response()
}

fn envelope(flags: u8, message: &impl Serialize) -> Vec<u8> {
    wrap(flags, &serde_json::to_vec(message).unwrap_or_default())
}

/// A stream's last message, and the envelope that ends the stream.
fn last_envelopes(message: &impl Serialize) -> Vec<u8> {
    [envelope(NO_FLAGS, message), end_envelope(None)].concat()
}

fn end_envelope(failure: Option<Refusal>) -> Vec<u8> {
    envelope(END_OF_STREAM_FLAG, &EndOfStream { error: failure.map(ConnectError::from) })
}

#[derive(Serialize)]
struct EndOfStream {
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<ConnectError>,
}

#[derive(Serialize)]
struct ConnectError {
    code: &'static str,
    message: String,
}

impl From<Refusal> for ConnectError {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal.kind {
            Kind::Invalid => "invalid_argument",
            Kind::Unauthenticated => "unauthenticated",
            Kind::Forbidden => "permission_denied",
            Kind::NotFound => "not_found",
            Kind::Conflict => "already_exists",
            Kind::Quota | Kind::Busy | Kind::GuestDiskFull => "resource_exhausted",
            Kind::Capacity | Kind::LostRace | Kind::Outage | Kind::Unreachable => "unavailable",
            Kind::Unsupported => "unimplemented",
            Kind::Deadline => "deadline_exceeded",
            Kind::Internal => "internal",
        };
        Self { code, message: refusal.full_message() }
    }
}

pub(super) fn error_response(refusal: Refusal) -> Response {
    // At E2B this answer comes from a proxy, which knows nothing of Connect.
    if refusal.kind == Kind::Unreachable {
        return refusal.into_response();
    }
    (http_status(refusal.kind), Extension(refusal.kind), Json(ConnectError::from(refusal))).into_response()
}
