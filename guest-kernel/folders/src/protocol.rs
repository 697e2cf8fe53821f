//! What a guest asks of a file server. A frame is a little-endian `u32` length and a message in postcard.
//!
//! This is version 1, which the agent's `Mount` request selects. Snapshots hold running clients, so a released message
//! never changes: add a variant at the end of its enum instead.

use std::io::{self, Read};

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

/// The most that one request reads or writes.
pub const MAX_DATA: u32 = 1 << 20;
const MAX_FRAME: usize = MAX_DATA as usize + (64 << 10);
const LENGTH_BYTES: usize = size_of::<u32>();

/// The number of an open file, which the client chooses.
///
/// A server may forget a handle at any time, and then answers `EBADF`. The client opens the file again.
pub type Handle = u64;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Target<'a> {
    Path(&'a [u8]),
    Handle(Handle),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Access {
    Read,
    /// Reading too.
    Write,
    /// As `Write`, and the file is emptied.
    Truncate,
}

/// No request follows a symlink, anywhere in its path.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Request<'a> {
    /// Answered by `Attributes`, as are `Open`, `Write`, `Allocate` and `Change`.
    Stat(#[serde(borrow)] Target<'a>),
    /// Answered by `Listing`. The first page has the cookie 0.
    List {
        path: &'a [u8],
        cookie: u64,
    },
    ReadLink {
        path: &'a [u8],
    },
    Open {
        path: &'a [u8],
        handle: Handle,
        access: Access,
    },
    /// Makes a regular file, and opens it for writing. Answered by `Made`, as are `Make`, `Symlink` and `Link`.
    Create {
        path: &'a [u8],
        handle: Handle,
        mode: u32,
    },
    /// The only request that has no answer.
    Close(Handle),
    Read {
        handle: Handle,
        offset: u64,
        length: u32,
    },
    /// Without an offset, it appends.
    Write {
        handle: Handle,
        offset: Option<u64>,
        #[serde(with = "serde_bytes")]
        bytes: &'a [u8],
    },
    Sync(#[serde(borrow)] Target<'a>),
    /// `flags` are those of `fallocate`.
    Allocate {
        handle: Handle,
        flags: u32,
        offset: u64,
        length: u64,
    },
    /// Finds the next hole, or the next data.
    Seek {
        handle: Handle,
        offset: u64,
        to_hole: bool,
    },
    /// Makes a directory, a FIFO, a socket or an empty file, by the type in `mode`.
    Make {
        path: &'a [u8],
        mode: u32,
    },
    Symlink {
        path: &'a [u8],
        target: &'a [u8],
    },
    Link {
        from: &'a [u8],
        path: &'a [u8],
    },
    /// Answered by the `Attributes` of the parent directory.
    Remove {
        path: &'a [u8],
        is_dir: bool,
    },
    Rename {
        from: &'a [u8],
        to: &'a [u8],
        if_exists: IfExists,
    },
    Change(#[serde(borrow)] Target<'a>, Change),
    Space,
    /// Never waits: a conflict is `EAGAIN`. Each handle is an owner of its own.
    Lock(Handle, Lock),
    /// Answered by `Conflict`.
    TestLock(Handle, Lock),
}

/// What a rename does with a file that has the new name.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum IfExists {
    Replace,
    Refuse,
    Exchange,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub mode: Option<u32>,
    pub size: Option<u64>,
    pub accessed: Option<NewTime>,
    pub modified: Option<NewTime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum NewTime {
    Now,
    At(Time),
}

/// Since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Time {
    pub seconds: i64,
    pub nanos: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lock {
    pub kind: LockKind,
    /// `None` for a lock of `flock`'s kind, which knows nothing of locks on ranges.
    pub range: Option<LockRange>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum LockKind {
    Shared,
    Exclusive,
    Unlocked,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LockRange {
    pub first: i64,
    /// `i64::MAX` reaches to the end of the file, however that grows.
    pub last: i64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Attributes(Attributes),
    Made {
        entry: Attributes,
        parent: Attributes,
    },
    /// `next` is the cookie of the next page, if there is one.
    Listing {
        entries: Vec<Entry>,
        next: Option<u64>,
    },
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
    Offset(u64),
    Space(Space),
    Conflict(Option<Lock>),
}

/// A file has no owner here: each side's user owns everything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attributes {
    /// Tells the files of one folder apart, as an inode's number does on one file system.
    pub id: u64,
    /// The type and the permissions, as in `st_mode`.
    pub mode: u32,
    pub links: u32,
    pub size: u64,
    /// In units of 512 bytes.
    pub blocks: u64,
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
}

impl Attributes {
    pub fn file_type(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub fn is_dir(&self) -> bool {
        self.file_type().is_dir()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    #[serde(with = "serde_bytes")]
    pub name: Vec<u8>,
    pub attributes: Attributes,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub total_files: u64,
    pub free_files: u64,
}

/// A reply, or Linux's number for the error.
pub(crate) type Answer = Result<Reply, i32>;

/// Appends the frame of `message` to `frames`.
pub fn encode(message: &impl Serialize, frames: &mut Vec<u8>) -> io::Result<()> {
    let start = frames.len();
    frames.extend([0; LENGTH_BYTES]);
    postcard::to_io(message, &mut *frames).map_err(io::Error::other)?;
    let length = u32::try_from(frames.len() - start - LENGTH_BYTES).map_err(io::Error::other)?;
    frames[start..][..LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
    Ok(())
}

/// Reads one frame. The message may borrow from `buffer`, which only ever grows.
pub(crate) fn receive<'a, T: Deserialize<'a>>(
    mut stream: impl Read,
    buffer: &'a mut Vec<u8>,
) -> io::Result<T> {
    let mut length = [0; LENGTH_BYTES];
    stream.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > MAX_FRAME {
        let why = format!("a message of {length} bytes is over the limit of {MAX_FRAME}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, why));
    }
    buffer.resize(length.max(buffer.len()), 0);
    stream.read_exact(&mut buffer[..length])?;
    postcard::from_bytes(&buffer[..length]).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_keeps_its_bytes() {
        let mut frames = Vec::new();
        encode(&Request::Write { handle: 3, offset: Some(300), bytes: b"hi" }, &mut frames).unwrap();
        encode(&Request::Rename { from: b"a", to: b"b", if_exists: IfExists::Exchange }, &mut frames)
            .unwrap();
        encode(&Answer::Ok(Reply::Conflict(None)), &mut frames).unwrap();
        assert_eq!(
            frames,
            b"\x08\0\0\0\x07\x03\x01\xac\x02\x02hi\x06\0\0\0\x0f\x01a\x01b\x02\x03\0\0\0\0\x07\0"
        );
    }
}
