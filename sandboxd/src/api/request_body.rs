//! Keeps a connection usable when the answer comes before the request's body has been read.
//!
//! Left alone, hyper would close such a connection without saying so. The client's next request would fail, and a
//! client that is still sending would get a reset in place of the answer.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame, Incoming, SizeHint};
use tokio::time::timeout;

/// The connection closes if the rest of a body pauses for this long.
const MAX_PAUSE: Duration = Duration::from_secs(10);
/// The connection also closes if the whole rest takes this long.
const MAX_DRAIN: Duration = Duration::from_secs(600);

/// A body whose unread rest is read and discarded once it is dropped.
pub(super) fn drained_on_drop(body: Incoming) -> Body {
    Body::new(DrainedOnDrop { rest: Some(body) })
}

struct DrainedOnDrop {
    /// `None` once the body has ended or failed.
    rest: Option<Incoming>,
}

impl hyper::body::Body for DrainedOnDrop {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some(rest) = &mut self.rest else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(rest).poll_frame(context));
        if !matches!(frame, Some(Ok(_))) {
            self.rest = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.rest.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.rest.as_ref().map_or(SizeHint::with_exact(0), Incoming::size_hint)
    }
}

impl Drop for DrainedOnDrop {
    fn drop(&mut self) {
        if let Some(rest) = self.rest.take()
            && !rest.is_end_stream()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(timeout(MAX_DRAIN, discard(rest)));
        }
    }
}

async fn discard(mut body: Incoming) {
    while let Ok(Some(Ok(_))) = timeout(MAX_PAUSE, body.frame()).await {}
}
