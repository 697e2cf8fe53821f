//! One asynchronous connection to a guest's agent. The agent is not trusted.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use guest_kernel::files::Entry;
use guest_kernel::wire::{self, Fault, HEADER, Reply, Request};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use super::wording;
use crate::api::Api;
use crate::api::history::{CommandTap, TappedAgent};
use crate::asynchronous::FrameReader;
use crate::daemon::{Kind, Lane, Refusal, Result, SandboxRecord};
use crate::error::Doing;
use crate::text;

/// The timeout of a reply that depends only on the guest's own work.
const REPLY_TIMEOUT: Duration = Duration::from_secs(600);

pub(in crate::api) enum Frame {
    Reply(Reply),
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
}

/// Has no end: its last item is an error.
pub(super) type Frames = BoxStream<'static, Result<Frame>>;

pub(in crate::api) struct Channel {
    stream: UnixStream,
    frames: FrameReader,
    tap: CommandTap,
}

impl Channel {
    /// Connects to the agent. This resumes a sandbox that is set to resume on traffic.
    pub(in crate::api) async fn open(api: &Api, record: &Arc<SandboxRecord>) -> Result<Self> {
        let vm = api.running_vm(record).await?;
        let connect = move || vm.connect_to_agent();
        let stream = api.daemon.tenants.threads.run(&record.tenant, Lane::Traffic, connect).await?;
        stream.set_nonblocking(true).doing("use a socket")?;
        let stream = UnixStream::from_std(stream).doing("use a socket")?;
        Ok(Self { stream, frames: FrameReader::default(), tap: CommandTap::new(&api.daemon, record) })
    }

    /// Sends a request, and waits for its first reply.
    pub(in crate::api) async fn request(&mut self, request: &Request) -> Result<Reply> {
        let mut frame = Vec::new();
        wire::send(&mut frame, request).map_err(|error| Kind::Invalid.because(error.to_string()))?;
        self.stream.write_all(&frame).await.map_err(connection_lost)?;
        self.tap.on_request(request);
        self.reply().await.map_err(|refusal| wording::for_request(request, refusal))
    }

    /// Sends a chunk of a file. An empty chunk marks the end.
    pub(super) async fn send_data(&mut self, data: &[u8]) -> Result<()> {
        let mut frame = Vec::with_capacity(HEADER + data.len());
        wire::write_frame(&mut frame, wire::Kind::Stdin, data).map_err(connection_lost)?;
        if let Err(error) = self.stream.write_all(&frame).await {
            // An agent that gives up says why before it hangs up, and that is the better error.
            self.reply().await?;
            return Err(connection_lost(error));
        }
        Ok(())
    }

    pub(super) async fn reply(&mut self) -> Result<Reply> {
        let Ok(frame) = tokio::time::timeout(REPLY_TIMEOUT, self.next_frame()).await else {
            return Err(Kind::Deadline.because("the sandbox's agent does not answer"));
        };
        match frame? {
            Frame::Reply(reply) => Ok(reply),
            Frame::Stdout(_) | Frame::Stderr(_) => Err(unexpected_reply()),
        }
    }

    /// Reads the next frame. A reply that reports a failure becomes an error. This method is cancel safe.
    pub(in crate::api) async fn next_frame(&mut self) -> Result<Frame> {
        let (kind, payload) = self.frames.read(&mut self.stream).await.map_err(connection_lost)?;
        match kind {
            wire::Kind::Stdout => Ok(Frame::Stdout(payload)),
            wire::Kind::Stderr => Ok(Frame::Stderr(payload)),
            wire::Kind::Stdin => Err(unexpected_reply()),
            wire::Kind::Message => {
                let reply = wire::decode(&payload).map_err(connection_lost)?;
                self.tap.on_reply(&reply);
                check_reply(reply).map(Frame::Reply)
            }
        }
    }

    /// Each frame that comes from now on.
    pub(super) fn into_frames(self) -> Frames {
        stream::unfold(self, async |mut channel| Some((channel.next_frame().await, channel))).boxed()
    }

    /// Sends one byte if there is room for it, and hangs up.
    pub(super) fn say_goodbye(self) {
        let _ = self.stream.try_write(&[0]);
    }

    pub(in crate::api) fn into_stream(self) -> UnixStream {
        self.stream
    }

    /// The connection, for a client that speaks the agent's protocol itself. Its commands are still recorded.
    pub(in crate::api) fn into_tunnel(self) -> TappedAgent {
        TappedAgent::new(self.stream, self.tap)
    }
}

/// Turns a reply that reports a failure into an error.
fn check_reply(reply: Reply) -> Result<Reply> {
    match reply {
        Reply::Refused { fault, why } => Err(match fault {
            Fault::NotFound => agent_error(Kind::NotFound, &why),
            Fault::Exists => agent_error(Kind::Conflict, &why),
            Fault::UnknownUser => agent_error(Kind::Unauthenticated, &why),
            Fault::DiskFull => agent_error(Kind::GuestDiskFull, &why).in_e2b_words(wording::DISK_FULL),
            Fault::Invalid => agent_error(Kind::Invalid, &why),
            Fault::ClosedPort => Kind::Unreachable.because(wording::CLOSED_PORT),
        }),
        Reply::NotFound(why) | Reply::NotExecutable(why) => Err(agent_error(Kind::Invalid, &why)),
        Reply::Failed(why) if why.starts_with(wire::UNREADABLE_REQUEST) => {
            Err(Kind::Unsupported
                .because("the sandbox's guest is from an older release, which cannot do this"))
        }
        Reply::Failed(why) => Err(agent_error(Kind::Internal, &why)),
        reply => Ok(reply),
    }
}

/// The guest chose the message, so only one line of a limited length is passed on.
fn agent_error(kind: Kind, message: &str) -> Refusal {
    let shortened = format!("{message:.4096}");
    let last_line = text::last_lines(&shortened, 1);
    kind.because(format!("{last_line:.4096}"))
}

fn connection_lost(error: io::Error) -> Refusal {
    Kind::Unreachable
        .because(format!("the connection to the sandbox ended, as when it is paused or killed: {error}"))
}

pub(in crate::api) fn unexpected_reply() -> Refusal {
    Kind::Unreachable.because("the sandbox's agent answered out of turn")
}

/// The entry in a reply about one file.
pub(super) fn single_entry(reply: Reply) -> Result<Entry> {
    match reply {
        Reply::Entries(mut entries) => entries.pop().ok_or_else(unexpected_reply),
        _ => Err(unexpected_reply()),
    }
}
