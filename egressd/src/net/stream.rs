//! A guest's TCP connection, as an asynchronous stream.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::{Buf, Bytes};
use smoltcp::socket::tcp::{RecvError, State};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

use super::Stack;
use super::packet::Key;
use crate::lock;

/// Names a connection for as long as it lasts.
#[derive(Clone)]
pub struct Handle {
    stack: Arc<Mutex<Stack>>,
    key: Key,
    id: u64,
}

impl Handle {
    /// Resets the connection, and drops whatever is on its way.
    pub fn abort(&self) {
        let mut stack = lock(&self.stack);
        if stack.get(self.key, self.id).is_some() {
            stack.abort(self.key);
        }
    }
}

/// If it is dropped without a shutdown, the guest gets what was written and then a reset.
pub struct Stream {
    pub handle: Handle,
    put_back: Bytes,
    read_throttle: Throttle,
    write_throttle: Throttle,
}

impl Stream {
    pub(super) fn new(stack: Arc<Mutex<Stack>>, key: Key, id: u64) -> Self {
        Self {
            handle: Handle { stack, key, id },
            put_back: Bytes::new(),
            read_throttle: Throttle::default(),
            write_throttle: Throttle::default(),
        }
    }

    /// Answers the guest's SYN.
    pub fn accept(&self) {
        lock(&self.handle.stack).accept(self.handle.key, self.handle.id);
    }

    /// Makes these bytes the next to be read.
    pub fn put_back(&mut self, bytes: Vec<u8>) {
        self.put_back = bytes.into();
    }
}

/// The wait that keeps a sandbox within its bandwidth.
#[derive(Default)]
struct Throttle {
    pause: Option<Pin<Box<Sleep>>>,
}

impl Throttle {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if let Some(sleep) = &mut self.pause {
            ready!(sleep.as_mut().poll(context));
            self.pause = None;
        }
        Poll::Ready(())
    }

    fn charge(&mut self, stack: &mut Stack, count: usize) {
        let wait = stack.bandwidth.take(count, Instant::now());
        self.pause = (!wait.is_zero()).then(|| Box::pin(sleep(wait)));
    }
}

fn reset_error() -> io::Error {
    ErrorKind::ConnectionReset.into()
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { handle, put_back, read_throttle, .. } = self.get_mut();
        if !put_back.is_empty() || buffer.remaining() == 0 {
            let count = put_back.len().min(buffer.remaining());
            buffer.put_slice(&put_back[..count]);
            put_back.advance(count);
            return Poll::Ready(Ok(()));
        }
        ready!(read_throttle.poll(context));
        let mut stack = lock(&handle.stack);
        let connection = stack.get(handle.key, handle.id).ok_or_else(reset_error)?;
        let socket = connection.tcp.as_mut().ok_or_else(reset_error)?.socket();
        let read = socket.recv(|data| {
            let count = data.len().min(buffer.remaining());
            buffer.put_slice(&data[..count]);
            (count, count)
        });
        match read {
            Ok(count @ 1..) => {
                read_throttle.charge(&mut stack, count);
                stack.schedule(handle.key);
                Poll::Ready(Ok(()))
            }
            Err(RecvError::Finished) => Poll::Ready(Ok(())),
            Err(_) if socket.state() != State::SynReceived => Poll::Ready(Err(reset_error())),
            _ => {
                connection.reader = Some(context.waker().clone());
                Poll::Pending
            }
        }
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { handle, write_throttle, .. } = self.get_mut();
        ready!(write_throttle.poll(context));
        let mut stack = lock(&handle.stack);
        let connection = stack.get(handle.key, handle.id).ok_or_else(reset_error)?;
        let socket = connection.tcp.as_mut().ok_or_else(reset_error)?.socket();
        if socket.state() == State::SynReceived || (socket.may_send() && !socket.can_send()) {
            connection.writer = Some(context.waker().clone());
            return Poll::Pending;
        }
        // Once one part has filled the buffer, the rest add nothing.
        let mut count = 0;
        for part in parts {
            count += socket.send_slice(part).map_err(|_| reset_error())?;
        }
        write_throttle.charge(&mut stack, count);
        stack.schedule(handle.key);
        Poll::Ready(Ok(count))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut stack = lock(&self.handle.stack);
        let connection = stack.get(self.handle.key, self.handle.id).ok_or_else(reset_error)?;
        let socket = connection.tcp.as_mut().ok_or_else(reset_error)?.socket();
        if socket.state() == State::SynReceived {
            connection.writer = Some(context.waker().clone());
            return Poll::Pending;
        }
        socket.close();
        stack.schedule(self.handle.key);
        Poll::Ready(Ok(()))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let mut stack = lock(&self.handle.stack);
        let Some(connection) = stack.get(self.handle.key, self.handle.id) else { return };
        connection.orphaned = true;
        if connection.tcp.is_some() { stack.schedule(self.handle.key) } else { stack.abort(self.handle.key) }
    }
}
