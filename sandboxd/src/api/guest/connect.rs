//! The Connect protocol, in JSON: unary calls, and streams of enveloped messages.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use http_body_util::BodyExt;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::Guest;
use super::channel::{Channel, Frame};
use super::envelopes::{Envelopes, wrap};
use crate::api::exchange::{Json, header, parse, read_body};
use crate::daemon::{Kind, Refusal, Result, unsupported};

const STREAM: &str = "application/connect+json";
const END_OF_STREAM: u8 = 2;
const DEFAULT_KEEPALIVE: u32 = 90;

pub(super) struct Call {
    pub guest: Guest,
    pub timeout: Option<Duration>,
    deadline: Option<Instant>,
    keepalive: Duration,
    streams: bool,
    body: Body,
    unread: Envelopes,
}

impl Call {
    pub(super) async fn read(guest: Guest, request: Request) -> Result<Self> {
        let (parts, body) = request.into_parts();
        let kind = header(&parts.headers, "content-type").unwrap_or_default();
        if !kind.contains("json")
            || header(&parts.headers, "content-encoding").is_some_and(|coding| coding != "identity")
        {
            return Err(unsupported("Connect calls in anything but uncompressed JSON"));
        }
        let number = |name| header(&parts.headers, name)?.parse::<u64>().ok().filter(|&number| number > 0);
        let timeout = number("connect-timeout-ms").map(Duration::from_millis);
        let keepalive = number("keepalive-ping-interval")
            .and_then(|seconds| seconds.try_into().ok())
            .unwrap_or(DEFAULT_KEEPALIVE);
        Ok(Self {
            guest,
            timeout,
            deadline: timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            keepalive: Duration::from_secs(keepalive.into()),
            streams: kind.starts_with(STREAM),
            body,
            unread: Envelopes::default(),
        })
    }

    /// The call's one message.
    pub(super) async fn message<T: DeserializeOwned>(&mut self) -> Result<T> {
        let bytes = read_body(std::mem::take(&mut self.body)).await?;
        if !self.streams {
            return parse(&bytes);
        }
        self.unread.push(&bytes);
        self.next_message().await?.ok_or_else(|| Kind::Invalid.because("the request holds no message"))
    }

    /// The next of a client's stream.
    pub(super) async fn next_message<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            if let Some(message) = self.unread.pop().map_err(|why| Kind::Invalid.because(why))? {
                return parse(&message).map(Some);
            }
            match self.body.frame().await {
                Some(Ok(frame)) => self.unread.push(&frame.into_data().unwrap_or_default()),
                None if self.unread.is_empty() => return Ok(None),
                _ => return Err(Kind::Invalid.because("the request ends within a message")),
            }
        }
    }

    /// A stream's errors go at its end, but a sandbox that is not there gets its status.
    pub(super) fn finish(&self, outcome: Result<Value>) -> Result<Response> {
        match outcome {
            Err(refusal) if !self.streams || refusal.kind == Kind::Unreachable => Err(refusal),
            outcome if self.streams => {
                let first = outcome.as_ref().map(|message| envelope(0, message)).unwrap_or_default();
                Ok(([("content-type", STREAM)], [first, ending(outcome.map(drop))].concat()).into_response())
            }
            outcome => Ok(Json(outcome?).into_response()),
        }
    }

    /// Streams `first`, and then what `translate` makes of each frame, until it says that one is the last.
    /// Nothing is read from the guest faster than the client takes it.
    pub(super) fn stream(
        self,
        channel: Channel,
        [first, keepalive]: [Value; 2],
        translate: impl Fn(Frame) -> Result<(Value, bool)> + Copy + Send + 'static,
    ) -> Response {
        let (deadline, interval) = (self.deadline, self.keepalive);
        let step = move |state: Option<Channel>| {
            let keepalive = keepalive.clone();
            async move {
                let mut channel = state?;
                let wake = (Instant::now() + interval).min(deadline.unwrap_or(Instant::now() + interval));
                let frame = timeout_at(wake, channel.next()).await;
                let outcome = match frame {
                    _ if deadline.is_some_and(|deadline| deadline <= Instant::now()) => {
                        Err(Kind::Deadline.because("the time-out ran out"))
                    }
                    Ok(frame) => frame.and_then(translate),
                    Err(_) => Ok((keepalive, false)),
                };
                Some(match outcome {
                    Ok((message, false)) => (envelope(0, &message), Some(channel)),
                    Ok((message, true)) => ([envelope(0, &message), ending(Ok(()))].concat(), None),
                    Err(refusal) => (ending(Err(refusal)), None),
                })
            }
        };
        let rest = stream::unfold(Some(channel), step);
        let chunks = stream::iter([envelope(0, &first)])
            .chain(rest)
            .map(|chunk| Ok::<_, Infallible>(Bytes::from(chunk)));
        ([("content-type", STREAM)], Body::from_stream(chunks)).into_response()
    }
}

fn envelope(flags: u8, message: &Value) -> Vec<u8> {
    wrap(flags, message.to_string().as_bytes())
}

fn ending(outcome: Result<()>) -> Vec<u8> {
    envelope(
        END_OF_STREAM,
        &outcome.map_or_else(|refusal| json!({ "error": error(refusal) }), |()| json!({})),
    )
}

fn error(refusal: Refusal) -> Value {
    let code = match refusal.kind {
        Kind::Invalid => "invalid_argument",
        Kind::Unauthenticated => "unauthenticated",
        Kind::Forbidden => "permission_denied",
        Kind::NotFound => "not_found",
        Kind::Conflict => "already_exists",
        Kind::Quota | Kind::GuestDiskFull => "resource_exhausted",
        Kind::Capacity | Kind::Opposed | Kind::Outage | Kind::Unreachable => "unavailable",
        Kind::Unsupported => "unimplemented",
        Kind::Deadline => "deadline_exceeded",
        Kind::Internal => "internal",
    };
    json!({ "code": code, "message": refusal.message })
}

pub(super) fn refuse(refusal: Refusal) -> Response {
    (refusal.status(), Json(error(refusal))).into_response()
}
