//! Finds the commands in the bytes that the CLI and MCP exchange with a guest's agent. The bytes pass unchanged.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use guest_kernel::wire::{self, HEADER, Kind, Request};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;

use super::CommandTap;

/// A longer command is recorded without its text.
const MAX_REQUEST_BYTES: usize = 256 << 10;
/// Enough for any reply about a command.
const MAX_REPLY_BYTES: usize = 16 << 10;

/// Picks the messages out of one direction of the agent's protocol, however its bytes are split.
struct Scanner {
    max_message_bytes: usize,
    /// What has come of the next frame's header.
    header: Vec<u8>,
    /// The frame whose payload is coming.
    frame: Option<Frame>,
    /// Set by bytes that are no frame.
    is_lost: bool,
}

struct Frame {
    is_message: bool,
    missing_bytes: usize,
    /// `None` if the payload is not kept.
    payload: Option<Vec<u8>>,
}

impl Scanner {
    fn new(max_message_bytes: usize) -> Self {
        Self { max_message_bytes, header: Vec::new(), frame: None, is_lost: false }
    }

    /// Calls `each` for every message that `bytes` complete. It gets `None` for a message that is too long.
    fn scan(&mut self, mut bytes: &[u8], mut each: impl FnMut(Option<&[u8]>)) {
        while !self.is_lost {
            let Some(frame) = &mut self.frame else {
                self.header.extend(take(&mut bytes, HEADER - self.header.len()));
                let Ok(header) = self.header.as_slice().try_into() else { return };
                self.header.clear();
                self.begin_frame(header);
                continue;
            };
            let part = take(&mut bytes, frame.missing_bytes);
            frame.missing_bytes -= part.len();
            if let Some(payload) = &mut frame.payload {
                payload.extend(part);
            }
            if frame.missing_bytes > 0 {
                return;
            }
            if frame.is_message {
                each(frame.payload.as_deref());
            }
            self.frame = None;
        }
    }

    fn begin_frame(&mut self, header: [u8; HEADER]) {
        let Ok((kind, length)) = wire::parse_header(header) else {
            self.is_lost = true;
            return;
        };
        let is_message = kind == Kind::Message;
        let payload = (is_message && length <= self.max_message_bytes).then(Vec::new);
        self.frame = Some(Frame { is_message, missing_bytes: length, payload });
    }
}

/// Splits off up to `count` bytes.
fn take<'a>(bytes: &mut &'a [u8], count: usize) -> &'a [u8] {
    let (taken, rest) = bytes.split_at(count.min(bytes.len()));
    *bytes = rest;
    taken
}

/// A connection to an agent that records the command that it carries.
pub(in crate::api) struct TappedAgent {
    stream: UnixStream,
    tap: CommandTap,
    requests: Scanner,
    replies: Scanner,
    /// False once a request has given the connection to a command, to files or to a port.
    expects_request: bool,
}

impl TappedAgent {
    pub(in crate::api) fn new(stream: UnixStream, tap: CommandTap) -> Self {
        let requests = Scanner::new(MAX_REQUEST_BYTES);
        let replies = Scanner::new(MAX_REPLY_BYTES);
        Self { stream, tap, requests, replies, expects_request: true }
    }

    fn on_sent(&mut self, bytes: &[u8]) {
        if !self.expects_request {
            return;
        }
        self.requests.scan(bytes, |message| {
            if !std::mem::take(&mut self.expects_request) {
                return;
            }
            let Some(message) = message else { return self.tap.on_unread_request() };
            let Ok(request) = wire::decode(message) else { return };
            self.tap.on_request(&request);
            self.expects_request =
                matches!(request, Request::Jobs | Request::Signal { .. } | Request::Resize { .. });
        });
    }

    fn on_received(&mut self, bytes: &[u8]) {
        if !self.expects_request && !self.tap.is_following() {
            return;
        }
        self.replies.scan(bytes, |message| {
            if self.tap.is_following()
                && let Some(Ok(reply)) = message.map(wire::decode)
            {
                self.tap.on_reply(&reply);
            }
        });
    }
}

impl AsyncRead for TappedAgent {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        self.on_received(&buffer.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for TappedAgent {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.stream).poll_write(context, bytes))?;
        self.on_sent(&bytes[..written]);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_found_however_the_bytes_are_split_and_nothing_is_read_after_garbage() {
        let mut bytes = Vec::new();
        for (kind, payload) in [
            (Kind::Message, "one"),
            (Kind::Stdout, "output"),
            (Kind::Stdin, ""),
            (Kind::Message, "too long"),
            (Kind::Message, "two"),
        ] {
            wire::write_frame(&mut bytes, kind, payload.as_bytes()).unwrap();
        }
        bytes.extend(b"no frame at all");
        wire::write_frame(&mut bytes, Kind::Message, b"end").unwrap();

        for size in 1..=bytes.len() {
            let mut scanner = Scanner::new(4);
            let mut found = Vec::new();
            for chunk in bytes.chunks(size) {
                scanner.scan(chunk, |message| found.push(message.map(<[u8]>::to_vec)));
            }
            assert_eq!(found, [Some(b"one".to_vec()), None, Some(b"two".to_vec())], "{size}");
        }
    }
}
