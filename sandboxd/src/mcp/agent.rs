//! One connection to a sandbox's agent, through the daemon. The agent is not trusted, so callers set a timeout.

use std::io;

use axum::http::header::{CONNECTION, UPGRADE};
use bytes::Bytes;
use guest_kernel::wire::{self, Fault, Kind, Reply, Request};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};

use super::Failure;
use super::daemon::Daemon;

pub(super) enum Frame {
    Reply(Reply),
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
}

pub(super) struct Agent {
    pub stream: BufReader<TokioIo<Upgraded>>,
}

impl Agent {
    pub(super) async fn connect(daemon: &Daemon, id: &str) -> Result<Self, Failure> {
        let request = hyper::Request::get(format!("/sandboxes/{id}/agent"))
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, "sandboxd-agent")
            .body(Bytes::new())?;
        let response = daemon.send(request).await?;
        let upgraded = hyper::upgrade::on(response).await?;
        Ok(Self { stream: BufReader::new(TokioIo::new(upgraded)) })
    }

    /// A connection that carries a TCP stream to the sandbox's port; `None` if nothing listens there.
    pub(super) async fn dial(daemon: &Daemon, id: &str, port: u16) -> Result<Option<Self>, Failure> {
        let mut agent = Self::connect(daemon, id).await?;
        match agent.ask(&Request::Dial { port }).await? {
            Reply::Done => Ok(Some(agent)),
            Reply::Refused { fault: Fault::ClosedPort, .. } => Ok(None),
            other => Err(unexpected(other)),
        }
    }

    /// Returns the first reply, which may be a refusal.
    pub(super) async fn ask(&mut self, request: &Request) -> Result<Reply, Failure> {
        let mut frame = Vec::new();
        wire::send(&mut frame, request)?;
        self.write(&frame).await.map_err(guest_kernel::Error::from)?;
        self.reply().await
    }

    /// Sends all of a command's input, or of a file's contents.
    pub(super) async fn send_input(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut frames = Vec::new();
        wire::send_input(&mut frames, bytes)?;
        self.write(&frames).await
    }

    async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes).await?;
        self.stream.flush().await
    }

    pub(super) async fn reply(&mut self) -> Result<Reply, Failure> {
        match self.next_frame().await? {
            Frame::Reply(reply) => Ok(reply),
            Frame::Stdout(_) | Frame::Stderr(_) => Err(out_of_turn()),
        }
    }

    /// The connection is of no more use if this is dropped halfway.
    pub(super) async fn next_frame(&mut self) -> Result<Frame, Failure> {
        let (kind, payload) = self.read_frame().await.map_err(guest_kernel::Error::from)?;
        match kind {
            Kind::Message => Ok(Frame::Reply(wire::decode(&payload)?)),
            Kind::Stdout => Ok(Frame::Stdout(payload)),
            Kind::Stderr => Ok(Frame::Stderr(payload)),
            Kind::Stdin => Err(out_of_turn()),
        }
    }

    async fn read_frame(&mut self) -> io::Result<(Kind, Vec<u8>)> {
        let mut header = [0; wire::HEADER];
        self.stream.read_exact(&mut header).await?;
        let (kind, length) = wire::parse_header(header)?;
        let mut payload = vec![0; length];
        self.stream.read_exact(&mut payload).await?;
        Ok((kind, payload))
    }
}

/// The error for a refusal, or for any other reply that the caller did not expect.
pub(super) fn unexpected(reply: Reply) -> Failure {
    guest_kernel::Error::from(reply).into()
}

pub(super) fn out_of_turn() -> Failure {
    "the sandbox's agent answered out of turn".into()
}
