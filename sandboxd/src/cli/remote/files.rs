//! A sandbox's files, through its agent.

use std::io::Read;
use std::os::unix::net::UnixStream;

use guest_kernel::files::{Entry, FileOp};
use guest_kernel::wire::{self, Fault, Reply, Request};

use super::client::Client;
use crate::cli::Failure;
use crate::error::Doing;

pub(super) struct GuestFiles<'a> {
    pub client: &'a Client,
    /// The sandbox's id.
    pub id: &'a str,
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
        let agent = self.client.agent(self.id)?;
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

pub(super) fn receive_reply(agent: &UnixStream) -> Result<Reply, Failure> {
    check_reply(wire::receive(agent).doing("hear from the sandbox")?)
}

/// Turns a refusal or a failure into an error.
pub(super) fn check_reply(reply: Reply) -> Result<Reply, Failure> {
    match reply {
        // Making a directory that already exists counts as a success.
        Reply::Refused { fault: Fault::Exists, .. } => Ok(Reply::Done),
        Reply::Refused { .. } | Reply::Failed(_) => Err(guest_kernel::Error::from(reply).into()),
        _ => Ok(reply),
    }
}
