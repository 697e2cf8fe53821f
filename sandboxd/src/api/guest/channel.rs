//! One connection to a guest's agent, without blocking. The agent is not trusted.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use guest_kernel::wire::{self, Fault, HEADER, Reply, Request};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::api::Api;
use crate::daemon::{Kind, Refusal, Result, SandboxRecord};
use crate::error::Doing;
use crate::text;

/// For an answer that needs no more than the guest's own work.
const PATIENCE: Duration = Duration::from_secs(600);

pub(in crate::api) enum Frame {
    Reply(Reply),
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
}

pub(in crate::api) struct Channel {
    stream: UnixStream,
    /// The frame so far. Nothing past it is read, so that the stream can be handed on.
    partial: BytesMut,
}

fn lost(error: io::Error) -> Refusal {
    Kind::Unreachable
        .because(format!("the connection to the sandbox ended, as when it is paused or killed: {error}"))
}

pub(super) fn out_of_turn() -> Refusal {
    Kind::Unreachable.because("the sandbox's agent answered out of turn")
}

impl Channel {
    pub(in crate::api) async fn open(api: &Api, record: &Arc<SandboxRecord>) -> Result<Self> {
        let record = Arc::clone(record);
        let stream = api.daemon.blocking(move |daemon| Ok(daemon.running(&record)?.agent()?)).await?;
        let stream =
            stream.set_nonblocking(true).and_then(|()| UnixStream::from_std(stream)).doing("use a socket")?;
        Ok(Self { stream, partial: BytesMut::new() })
    }

    pub(in crate::api) async fn ask(&mut self, request: &Request) -> Result<Reply> {
        let mut bytes = Vec::new();
        wire::send(&mut bytes, request).map_err(|error| Kind::Invalid.because(error.to_string()))?;
        self.stream.write_all(&bytes).await.map_err(lost)?;
        self.reply().await
    }

    /// No bytes end the data.
    pub(super) async fn send_data(&mut self, data: &[u8]) -> Result<()> {
        let mut bytes = Vec::with_capacity(HEADER + data.len());
        wire::write_frame(&mut bytes, wire::Kind::Stdin, data).map_err(lost)?;
        match self.stream.write_all(&bytes).await {
            // An agent that gives up says why before it hangs up.
            Err(error) => self.reply().await.and(Err(lost(error))),
            Ok(()) => Ok(()),
        }
    }

    pub(super) async fn reply(&mut self) -> Result<Reply> {
        match tokio::time::timeout(PATIENCE, self.next()).await {
            Ok(Ok(Frame::Reply(reply))) => Ok(reply),
            Ok(other) => other.and(Err(out_of_turn())),
            Err(_) => Err(Kind::Deadline.because("the sandbox's agent does not answer")),
        }
    }

    /// It loses nothing if it is cancelled. The agent's refusals come as errors.
    pub(super) async fn next(&mut self) -> Result<Frame> {
        let kind = loop {
            let header =
                self.partial.first_chunk().copied().map(wire::parse_header).transpose().map_err(lost)?;
            match (header, HEADER + header.map_or(0, |(_, length)| length) - self.partial.len()) {
                (Some((kind, _)), 0) => break kind,
                (_, wanted) => {
                    self.partial.reserve(wanted);
                    if (&mut self.stream)
                        .take(wanted as u64)
                        .read_buf(&mut self.partial)
                        .await
                        .map_err(lost)?
                        == 0
                    {
                        return Err(lost(io::ErrorKind::UnexpectedEof.into()));
                    }
                }
            }
        };
        let mut payload = std::mem::take(&mut self.partial);
        payload.advance(HEADER);
        let refuse = |kind: Kind, why: &str| {
            Err(kind.because(format!("{:.4096}", text::last_lines(&format!("{why:.4096}"), 1))))
        };
        match kind {
            wire::Kind::Stdout => Ok(Frame::Stdout(payload.into())),
            wire::Kind::Stderr => Ok(Frame::Stderr(payload.into())),
            wire::Kind::Stdin => Err(out_of_turn()),
            wire::Kind::Message => match wire::decode(&payload).map_err(lost)? {
                Reply::Refused { fault: Fault::NotFound, why } => refuse(Kind::NotFound, &why),
                Reply::Refused { fault: Fault::Exists, why } => refuse(Kind::Conflict, &why),
                Reply::Refused { fault: Fault::UnknownUser, why } => refuse(Kind::Unauthenticated, &why),
                Reply::Refused { fault: Fault::DiskFull, why } => refuse(Kind::GuestDiskFull, &why),
                Reply::Refused { fault: Fault::ClosedPort, .. } => {
                    refuse(Kind::Unreachable, "the sandbox runs, but the port is not open")
                }
                Reply::Refused { fault: Fault::Invalid, why }
                | Reply::NotFound(why)
                | Reply::NotExecutable(why) => refuse(Kind::Invalid, &why),
                Reply::Failed(why) => refuse(Kind::Internal, &why),
                reply => Ok(Frame::Reply(reply)),
            },
        }
    }

    pub(in crate::api) fn into_stream(self) -> UnixStream {
        self.stream
    }
}
