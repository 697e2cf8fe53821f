//! The protocol with a worker, over a Unix stream.
//!
//! A message is its length in four bytes, a head encoded with postcard, and then raw bytes. It may carry descriptors.
//!
//! A daemon adopts the workers of earlier releases, so a released message never changes: add a variant at the end of
//! its enum, and raise the version in `sandbox/custody.rs`.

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

/// The kernel's limit on the descriptors of one message.
const MAX_FDS: usize = 253;
const MAX_LENGTH: usize = 8 << 20;

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// The message's bytes are the VM's plan, and its descriptors are the plan's files.
    Start,
    Accept {
        port: u32,
        timeout: Duration,
    },
    /// Connects the socket in the message to a port of the guest. There is no reply: a failure closes the socket.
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
    /// Makes the guest's writes wait, rather than leave less than this free on the host's disk. There is no reply.
    ReserveDisk {
        bytes: u64,
    },
    /// Makes the worker outlive this connection, and wait for a daemon on the listener in the message. There is no
    /// reply.
    Outlive(Terms),
    /// Replaces the descriptors that the worker keeps for the next daemon with those in the message. There is no reply.
    Hold,
    /// The first request on a connection to the listener. The message holds a new exit notifier, and the reply holds
    /// the descriptors that the worker has kept.
    Adopt(Terms),
    /// Maps a snapshot, whose files are in the message, in place of the RAM. The VM has been paused since its capture.
    ShareMemory,
}

/// Who may adopt a worker, and for how long.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Terms {
    /// Known only to the worker, and to whoever can read the daemon's data directory.
    pub key: [u8; 32],
    /// A worker ends after this long with no daemon.
    pub orphan_timeout: Duration,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    /// Lists the protections that the jail lacks.
    Jailed(Vec<Protection>),
    /// The request succeeded. The message holds the socket that was accepted, or the state that was captured.
    Done,
    /// Part of a capture; more replies follow. The message's bytes are the changes' data, one after another.
    Changes(Vec<Change>),
    Status {
        exit: Option<Exit>,
        console: String,
    },
    Incompatible(String),
    Failed(String),
}

/// A range of memory or of a disk that has changed.
#[derive(Serialize, Deserialize)]
pub(super) struct Change {
    pub space: Space,
    pub range: Range<u64>,
    /// Without data, the range is all zeros.
    pub has_data: bool,
}

/// A message that was received.
pub(super) struct Message<'a, T> {
    pub head: T,
    pub bytes: &'a [u8],
    pub fds: Vec<OwnedFd>,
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
    for unsent in parts.iter() {
        stream.write_all(unsent)?;
    }
    Ok(())
}

/// The message's bytes borrow `buffer`, which the caller can reuse for the next message.
pub(super) fn receive<'a, T: DeserializeOwned>(
    mut stream: &UnixStream,
    buffer: &'a mut Vec<u8>,
) -> io::Result<Message<'a, T>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut length = [0; 4];
    let mut parts = [IoSliceMut::new(&mut length)];
    let received =
        retry_on_intr(|| rustix::net::recvmsg(stream, &mut parts, &mut control, RecvFlags::CMSG_CLOEXEC))?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    stream.read_exact(&mut length[received.bytes..])?;
    let length = u32::from_le_bytes(length) as usize;
    if length > MAX_LENGTH {
        return Err(io::Error::other(format!(
            "a message of {length} bytes is over the limit of {MAX_LENGTH}"
        )));
    }
    buffer.resize(buffer.len().max(length), 0);
    stream.read_exact(&mut buffer[..length])?;
    let (head, bytes) = postcard::take_from_bytes(&buffer[..length]).map_err(io::Error::other)?;
    Ok(Message { head, bytes, fds })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(message: &impl Serialize) -> Vec<u8> {
        postcard::to_stdvec(message).unwrap()
    }

    #[test]
    fn version_1_keeps_its_bytes() {
        let terms = Terms { key: [7; 32], orphan_timeout: Duration::from_secs(3) };
        let requests = [
            (Request::Attach { port: 9 }, vec![2, 9]),
            (Request::Pause, vec![3]),
            (Request::Resume, vec![4]),
            (Request::Capture { generations: (1, 2), with_memory: true }, vec![5, 1, 2, 1]),
            (Request::Status, vec![6]),
            (Request::ReserveDisk { bytes: 9 }, vec![7, 9]),
            (Request::Hold, vec![9]),
            (Request::Adopt(terms), [&[10][..], &[7; 32], &[3, 0]].concat()),
            (Request::ShareMemory, vec![11]),
        ];
        for (request, expected) in requests {
            assert_eq!(bytes(&request), expected);
        }
        let change = Change { space: Space::Disk(3), range: 4..5, has_data: true };
        let replies = [
            (Reply::Done, vec![1]),
            (Reply::Changes(vec![change]), vec![2, 1, 1, 3, 4, 5, 1]),
            (Reply::Status { exit: Some(Exit::Stopped), console: "a".into() }, vec![3, 1, 6, 1, b'a']),
            (Reply::Failed("a".into()), vec![5, 1, b'a']),
        ];
        for (reply, expected) in replies {
            assert_eq!(bytes(&reply), expected);
        }
    }
}
