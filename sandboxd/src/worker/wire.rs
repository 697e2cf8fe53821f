//! Messages with descriptors, over a Unix stream: a postcard head, then raw bytes.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use snapshot::Space;
use vmm::{Exit, Protection};

/// The kernel's limit for one message.
const MAX_FDS: usize = 253;
const MAX_LENGTH: usize = 8 << 20;

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// With a plan and its files.
    Start,
    Accept {
        port: u32,
        timeout: Duration,
    },
    /// With a socket. It has no reply: the socket closes if it fails.
    Attach {
        port: u32,
    },
    Pause,
    Resume,
    Capture {
        generations: (u64, u64),
        with_memory: bool,
    },
    Status,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    /// With the protections that are missing.
    Jailed(Vec<Protection>),
    /// With the socket that was accepted, or the state that was captured.
    Done,
    /// With the bytes of the parts that have data, one after another. More replies follow.
    Changes(Vec<Change>),
    Status {
        exit: Option<Exit>,
        console: String,
    },
    Incompatible(String),
    Failed(String),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Change {
    pub space: Space,
    pub range: Range<u64>,
    pub has_data: bool,
}

pub(super) fn send(
    mut stream: &UnixStream,
    head: &impl Serialize,
    bytes: &[u8],
    fds: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let head = postcard::to_stdvec(head).map_err(io::Error::other)?;
    let length = u32::try_from(head.len() + bytes.len()).map_err(io::Error::other)?.to_le_bytes();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(io::Error::other("too many descriptors"));
    }
    let mut parts = &mut [&length[..], &head, bytes].map(IoSlice::new)[..];
    let sent = retry_on_intr(|| rustix::net::sendmsg(stream, parts, &mut control, SendFlags::NOSIGNAL))?;
    IoSlice::advance_slices(&mut parts, sent);
    parts.iter().try_for_each(|part| stream.write_all(part))
}

/// The bytes are in `buffer`, which can serve again.
pub(super) fn receive<'a, T: DeserializeOwned>(
    mut stream: &UnixStream,
    buffer: &'a mut Vec<u8>,
) -> io::Result<(T, &'a [u8], Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let (mut control, mut length) = (RecvAncillaryBuffer::new(&mut space), [0; 4]);
    let mut first = [IoSliceMut::new(&mut length)];
    let got =
        retry_on_intr(|| rustix::net::recvmsg(stream, &mut first, &mut control, RecvFlags::CMSG_CLOEXEC))?
            .bytes;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    stream.read_exact(&mut length[got..])?;
    let length = u32::from_le_bytes(length) as usize;
    if length > MAX_LENGTH {
        return Err(io::Error::other(format!(
            "a message of {length} bytes is over the limit of {MAX_LENGTH}"
        )));
    }
    buffer.resize(buffer.len().max(length), 0);
    stream.read_exact(&mut buffer[..length])?;
    let (head, bytes) = postcard::take_from_bytes(&buffer[..length]).map_err(io::Error::other)?;
    Ok((head, bytes, fds))
}
