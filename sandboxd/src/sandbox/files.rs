//! Reads and writes a guest's files, one at a time.

use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use guest_kernel::files::{Entry, FileOp};
use guest_kernel::wire::{self, Reply, Request};

use super::{Connect, Failure, Sandbox, receive_reply};
use crate::Error;
use crate::packed::Frames;

/// The most that is read into memory.
const MAX_READ_BYTES: u64 = 256 << 20;

impl Sandbox {
    /// Reads a file of up to 256 MiB, as root. A relative path starts from the home of the user that commands run as.
    pub fn read_file(&self, path: impl AsRef<Path>) -> Result<Vec<u8>, Error> {
        self.exchange(|connect| read(connect, path.as_ref()))
    }

    /// Makes or replaces a file, and makes the directories that lead to it. The file belongs to the user that commands
    /// run as, and a relative path starts from that user's home. After a failure, an old file is whole.
    pub fn write_file(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<(), Error> {
        self.exchange(|connect| write(connect, path.as_ref(), contents.as_ref()))
    }
}

pub(crate) fn read(connect: Connect<'_>, path: &Path) -> Result<Vec<u8>, Failure> {
    let guest = GuestFiles { connect, user: None };
    let agent = guest.start(path.as_os_str().as_bytes(), FileOp::Read { offset: 0 })?.agent;
    let mut bytes = Vec::new();
    Frames::new(agent).take(MAX_READ_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_READ_BYTES {
        let limit = MAX_READ_BYTES >> 20;
        return Err(format!("{} is over the limit of {limit} MiB; use copy_out", path.display()).into());
    }
    Ok(bytes)
}

pub(crate) fn write(connect: Connect<'_>, path: &Path, contents: &[u8]) -> Result<(), Failure> {
    GuestFiles { connect, user: None }.write(path.as_os_str().as_bytes(), None, contents)
}

pub(crate) struct GuestFiles<'a> {
    pub connect: Connect<'a>,
    /// The user who acts; `None` for the guest's default user.
    pub user: Option<String>,
}

/// A file operation that the agent has accepted.
pub(super) struct Operation {
    /// Carries the file's bytes, and any further replies.
    pub agent: UnixStream,
    pub first_reply: Reply,
}

impl GuestFiles<'_> {
    pub(super) fn start(&self, path: impl AsRef<[u8]>, op: FileOp) -> Result<Operation, Failure> {
        let agent = (self.connect)()?;
        wire::send(&agent, &Request::File { user: self.user.clone(), path: path.as_ref().into(), op })?;
        let first_reply = receive_reply(&agent)?;
        Ok(Operation { agent, first_reply })
    }

    pub(super) fn stat(&self, path: impl AsRef<[u8]>) -> Result<Entry, Failure> {
        match self.start(path, FileOp::Stat)?.first_reply {
            Reply::Entries(mut entries) if entries.len() == 1 => Ok(entries.remove(0)),
            _ => Err("the sandbox's agent answered out of turn".into()),
        }
    }

    pub(super) fn write(&self, path: &[u8], mode: Option<u32>, content: impl Read) -> Result<(), Failure> {
        let agent = self.start(path, FileOp::Write { mode, metadata: Vec::new() })?.agent;
        // An agent that hangs up has first sent a reply that says why.
        if let Err(error) = wire::send_input(&agent, content)
            && !wire::is_hang_up(&error)
        {
            return Err(format!("cannot copy to {}: {error}", String::from_utf8_lossy(path)).into());
        }
        receive_reply(&agent)?;
        Ok(())
    }
}
