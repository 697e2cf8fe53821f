//! A running command and its streams. None of this holds a thread while it waits for the guest.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use guest_kernel::wire::{self, Collector, Kind, Reply, Request};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::runtime::Handle;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::AbortHandle;

use super::FrameReader;
use super::threads::{in_background, into_async, join, unblock};
use crate::{AgentError, Error, Event, Output, Sandbox};

/// A command that runs in the guest. It is held up while its events are not read, so read them while writing its input.
///
/// Dropping this hangs up. The command runs on, its output is thrown away, and input that has not been flushed may be lost.
#[derive(Debug)]
pub struct AsyncProcess {
    pid: u32,
    reader: OwnedReadHalf,
    frames: FrameReader,
    /// `None` once the input has been taken, or if the connection takes no input.
    writer: Option<OwnedWriteHalf>,
    /// The task that sends the input.
    feeder: Option<AbortHandle>,
    runtime: Handle,
    /// Says why a connection has ended. A process does not keep its sandbox alive.
    sandbox: Weak<Sandbox>,
}

/// A process that nobody has been given yet.
pub(super) struct Started {
    process: AsyncProcess,
    killer: Killer,
}

/// Kills a command when dropped, unless it has been disarmed.
struct Killer {
    sandbox: Weak<Sandbox>,
    /// `None` once it has been disarmed.
    pid: Option<u32>,
}

impl Drop for Killer {
    fn drop(&mut self) {
        let Some(pid) = self.pid else { return };
        let sandbox = self.sandbox.clone();
        in_background("kill-command", move || {
            if let Some(sandbox) = sandbox.upgrade() {
                // The command may have ended by itself.
                let _ = sandbox.signal(pid, libc::SIGKILL);
            }
        });
    }
}

impl Started {
    /// Sends a request that the agent answers with a process's events.
    pub(super) async fn open(sandbox: &Arc<Sandbox>, request: Request) -> Result<Self, Error> {
        let connecting = Arc::clone(sandbox);
        let stream = into_async(unblock(move || connecting.agent()).await?)?;
        let sandbox = Arc::downgrade(sandbox);
        // The task outlives a cancelled call, learns the process ID, and so can kill a command that nobody wants.
        let handshake = tokio::spawn(Self::handshake(stream, request, sandbox.clone()));
        match join(handshake).await? {
            Ok(started) => Ok(started),
            Err(error) => Err(explain(sandbox, error).await),
        }
    }

    async fn handshake(
        mut stream: UnixStream,
        request: Request,
        sandbox: Weak<Sandbox>,
    ) -> Result<Self, AgentError> {
        let mut frame = Vec::new();
        wire::send(&mut frame, &request)?;
        stream.write_all(&frame).await?;
        let mut frames = FrameReader::default();
        let (Kind::Message, payload) = frames.read(&mut stream).await? else {
            return Err(io::Error::other("it sent output before the command had started").into());
        };
        let pid = match wire::decode(&payload)? {
            Reply::Started { pid } => pid,
            other => return Err(other.into()),
        };
        let is_ours = !matches!(request, Request::Attach { .. });
        let (reader, writer) = stream.into_split();
        let writer = if is_ours {
            Some(writer)
        } else {
            // The agent would take a shutdown for a hang-up.
            writer.forget();
            None
        };
        let killer = Killer { sandbox: sandbox.clone(), pid: is_ours.then_some(pid) };
        let process =
            AsyncProcess { pid, reader, frames, writer, feeder: None, runtime: Handle::current(), sandbox };
        Ok(Self { process, killer })
    }

    /// From now on the command is the caller's to end.
    pub(super) fn into_process(mut self) -> AsyncProcess {
        self.killer.pid = None;
        self.process
    }

    /// Gives the command no input. The command is killed unless this sees its end.
    pub(super) async fn into_output(mut self) -> Result<Output, Error> {
        if let Some(writer) = &mut self.process.writer {
            // A command that has already ended needs no notice.
            let _ = send_input(writer, &[]).await;
        }
        let mut collector = Collector::default();
        loop {
            if let Some(output) = collector.add(self.process.next_event().await?)? {
                self.killer.pid = None;
                return Ok(output);
            }
        }
    }
}

/// If the guest's end has caused `error`, returns why the guest stopped.
async fn explain(sandbox: Weak<Sandbox>, error: AgentError) -> Error {
    if !matches!(error, AgentError::Disconnected) {
        return error.into();
    }
    let explained = unblock(move || match sandbox.upgrade() {
        Some(sandbox) => Ok(sandbox.explain(error.into())),
        None => Ok(error.into()),
    });
    let (Ok(error) | Err(error)) = explained.await;
    error
}

impl AsyncProcess {
    /// The command's process ID in the guest.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// The command's standard input. `None` if it has been taken already, or if this process comes from
    /// [`attach`](crate::AsyncSandbox::attach).
    pub fn take_input(&mut self) -> Option<AsyncInput> {
        let writer = self.writer.take()?;
        let (input, written) = tokio::io::duplex(wire::CHUNK);
        let (report, sent) = mpsc::unbounded_channel();
        self.feeder = Some(self.runtime.spawn(feed(written, writer, report)).abort_handle());
        Some(AsyncInput { input, unsent: 0, sent, is_end_sent: false })
    }

    /// Waits for the command's next output, or for its end. If the wait is cancelled, no event is lost.
    pub async fn next_event(&mut self) -> Result<Event, Error> {
        match self.frames.read(&mut self.reader).await {
            Ok((kind, payload)) => Ok(Event::from_frame(kind, payload)?),
            Err(error) => Err(explain(self.sandbox.clone(), error.into()).await),
        }
    }
}

impl Drop for AsyncProcess {
    fn drop(&mut self) {
        if let Some(feeder) = &self.feeder {
            feeder.abort();
        }
    }
}

/// Sends whole frames from a task of its own, so that neither a cancelled write nor a drop can cut one short.
/// `report` gets the length of each.
async fn feed(mut written: DuplexStream, mut agent: OwnedWriteHalf, report: UnboundedSender<usize>) {
    let mut chunk = vec![0; wire::CHUNK];
    while let Ok(length) = written.read(&mut chunk).await {
        if send_input(&mut agent, &chunk[..length]).await.is_err() {
            break;
        }
        // The input may have been dropped.
        let _ = report.send(length);
        if length == 0 {
            break;
        }
    }
    // The agent would take a shutdown for a hang-up, and send no more output.
    agent.forget();
}

/// Empty `bytes` end the input.
async fn send_input(agent: &mut OwnedWriteHalf, bytes: &[u8]) -> io::Result<()> {
    let mut frame = Vec::with_capacity(wire::HEADER + bytes.len());
    wire::write_frame(&mut frame, Kind::Stdin, bytes)?;
    agent.write_all(&frame).await
}

/// A command's standard input. Shutting it down or dropping it ends the input, after all that has been written.
///
/// Only what has been flushed or shut down is sure to arrive if the [`AsyncProcess`] is then dropped.
#[derive(Debug)]
pub struct AsyncInput {
    input: DuplexStream,
    /// How much of what has been written the feeder has yet to report.
    unsent: usize,
    sent: UnboundedReceiver<usize>,
    is_end_sent: bool,
}

impl AsyncInput {
    fn note_sent(&mut self, length: usize) {
        self.unsent -= length;
        self.is_end_sent = length == 0;
    }

    fn poll_sent(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let length = ready!(self.sent.poll_recv(context)).ok_or(io::ErrorKind::BrokenPipe)?;
        self.note_sent(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for AsyncInput {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        // Reports would otherwise pile up until the next flush.
        while let Ok(length) = self.sent.try_recv() {
            self.note_sent(length);
        }
        let length = ready!(Pin::new(&mut self.input).poll_write(context, bytes))?;
        self.unsent += length;
        Poll::Ready(Ok(length))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.unsent > 0 {
            ready!(self.poll_sent(context))?;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.input).poll_shutdown(context))?;
        while !self.is_end_sent {
            ready!(self.poll_sent(context))?;
        }
        Poll::Ready(Ok(()))
    }
}
