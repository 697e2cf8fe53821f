//! What the two halves of the relay say to each other. They are one executable, so nothing is versioned.

use std::ffi::OsString;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Names one direction of a byte stream.
pub(crate) type StreamId = u64;

pub(crate) const STDIN: StreamId = 0;
pub(crate) const STDOUT: StreamId = 1;
pub(crate) const STDERR: StreamId = 2;
/// Forwarded connections take their ids from here upwards.
pub(crate) const FIRST_CONNECTION: StreamId = 3;
pub(crate) const FIRST_OUTWARD_CONNECTION: StreamId = 1 << 63;

/// Above the kernel's own limit on arguments and environment.
const MAX_PART_BYTES: usize = 32 << 20;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Frame {
    /// Bytes of a stream, which follow as the frame's payload.
    Data(StreamId),
    /// The stream's source has no more.
    End(StreamId),
    /// The stream's sink has taken this many bytes.
    Taken(StreamId, usize),
    /// The stream's sink will take no more.
    Refused(StreamId),
    Message(Message),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Message {
    // From the outside.
    Launch(Box<Launch>),
    Signal(i32),
    Resize(WindowSize),
    /// The answer to `Publish`: the address that is listened on, or why there is none.
    Published(u32, Result<SocketAddr, String>),

    /// From either side: connect to this loopback port. The stream has the same id in both directions.
    Connect(StreamId, u16),

    // From the inside.
    Ready,
    /// The command has ended and its writes have reached the host. Output may still follow.
    Exited(u8),
    Failed(String),
    /// Listen on this address, and pass its connections on to this loopback port inside.
    Publish {
        id: u32,
        address: SocketAddr,
        inner_port: u16,
    },
    Unpublish(u32),
}

/// The command, and all that it would inherit if it ran locally.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Launch {
    pub(crate) program: OsString,
    pub(crate) args: Vec<OsString>,
    pub(crate) env: Vec<(OsString, OsString)>,
    pub(crate) cwd: OsString,
    pub(crate) identity: Identity,
    pub(crate) outward_ports: Vec<u16>,
    pub(crate) may_publish: bool,
    pub(crate) umask: u32,
    pub(crate) open_files: OpenFilesLimit,
    pub(crate) hostname: Vec<u8>,
    pub(crate) since_epoch: Duration,
    pub(crate) terminal: Option<WindowSize>,
    /// Whether stderr goes where stdout does, in which case one stream keeps their order.
    pub(crate) merge_stderr: bool,
}

/// `None` is no limit.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct OpenFilesLimit {
    pub(crate) soft: Option<u64>,
    pub(crate) hard: Option<u64>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) groups: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

/// The frame and its payload, each behind its length.
pub(crate) fn encode(frame: &Frame, payload: &[u8]) -> io::Result<Vec<u8>> {
    let frame = postcard::to_stdvec(frame).map_err(io::Error::other)?;
    Ok([&frame.len().to_le_bytes(), &frame[..], &payload.len().to_le_bytes(), payload].concat())
}

pub(crate) fn decode(port: &mut impl Read) -> io::Result<(Frame, Vec<u8>)> {
    let frame = postcard::from_bytes(&read_part(port)?).map_err(io::Error::other)?;
    Ok((frame, read_part(port)?))
}

fn read_part(port: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; size_of::<usize>()];
    port.read_exact(&mut length)?;
    let length = usize::from_le_bytes(length);
    if length > MAX_PART_BYTES {
        return Err(io::Error::other(format!("a frame of {length} bytes is too long")));
    }
    let mut part = vec![0; length];
    port.read_exact(&mut part)?;
    Ok(part)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_arrives_with_its_payload() {
        let bytes = encode(&Frame::Data(7), b"\0\xff").unwrap();
        assert_eq!(decode(&mut &bytes[..]).unwrap(), (Frame::Data(7), b"\0\xff".to_vec()));
    }

    #[test]
    fn cut_and_oversized_frames_are_errors() {
        let bytes = encode(&Frame::Data(7), b"abc").unwrap();
        assert!(decode(&mut &bytes[..bytes.len() - 1]).is_err());
        assert!(decode(&mut &[0xff; 16][..]).is_err());
    }
}
