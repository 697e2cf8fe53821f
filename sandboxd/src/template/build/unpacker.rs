//! Has the agent of a build's sandbox make files.

use std::io::{self, BufWriter, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use guest_kernel::files::{Body, FileOp, Item};
use guest_kernel::wire::{self, Reply, Request};

use crate::error::Doing;
use crate::{Error, Sandbox};

/// The longest that the agent may be silent while it reads or writes files.
pub(super) const TIMEOUT: Duration = Duration::from_secs(1800);

/// A request's files all have one owner, so each change of owner starts another.
pub(super) struct Unpacker<'a> {
    sandbox: &'a Sandbox,
    owner: Option<String>,
    request: Option<BufWriter<UnixStream>>,
}

pub(super) fn patient_agent(sandbox: &Sandbox) -> Result<UnixStream, Error> {
    let agent = sandbox.agent()?;
    agent.set_read_timeout(Some(TIMEOUT)).doing("set a timeout")?;
    agent.set_write_timeout(Some(TIMEOUT)).doing("set a timeout")?;
    Ok(agent)
}

impl<'a> Unpacker<'a> {
    /// Makes the files that `add_all` adds.
    pub(super) fn run(
        sandbox: &'a Sandbox,
        add_all: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> Result<(), Error> {
        let mut unpacker = Self { sandbox, owner: None, request: None };
        match add_all(&mut unpacker).map_err(io::Error::downcast::<Error>) {
            Ok(()) => unpacker.end_request(),
            Err(Ok(refusal)) => Err(refusal),
            Err(Err(error)) => Err(error).doing("copy the files"),
        }
    }

    /// Without an owner, the file is the sandbox's own user's.
    pub(super) fn add(
        &mut self,
        owner: Option<String>,
        item: &Item,
        contents: &mut dyn Read,
    ) -> io::Result<()> {
        if owner != self.owner {
            self.end_request().map_err(io::Error::other)?;
            self.owner = owner;
        }
        let sent = self.send(item, contents);
        // An agent that gives up says why before it hangs up.
        if sent.as_ref().is_err_and(wire::is_hang_up) {
            self.end_request().map_err(io::Error::other)?;
        }
        sent
    }

    /// Removes a file or a whole directory, after the files so far are made.
    pub(super) fn remove(&mut self, path: &str) -> io::Result<()> {
        self.end_request().and_then(|()| remove(self.sandbox, path)).map_err(io::Error::other)
    }

    fn send(&mut self, item: &Item, contents: &mut dyn Read) -> io::Result<()> {
        let request = match &mut self.request {
            Some(request) => request,
            None => {
                let agent = patient_agent(self.sandbox).map_err(io::Error::other)?;
                let request = self.request.insert(BufWriter::new(agent));
                wire::send(&mut *request, &Request::Unpack { owner: self.owner.clone() })?;
                request
            }
        };
        wire::send(&mut *request, &Some(item))?;
        if matches!(item.body, Body::File) { wire::send_input(request, contents) } else { Ok(()) }
    }

    fn end_request(&mut self) -> Result<(), Error> {
        let Some(mut request) = self.request.take() else { return Ok(()) };
        if let Err(error) = wire::send(&mut request, &None::<Item>).and_then(|()| request.flush())
            && !wire::is_hang_up(&error)
        {
            return Err(error).doing("copy the files");
        }
        match wire::receive(request.get_ref()).map_err(guest_kernel::Error::from)? {
            Reply::Done => Ok(()),
            refusal => Err(guest_kernel::Error::from(refusal).into()),
        }
    }
}

/// Makes a request whose only answer is that it is done.
pub(super) fn ask(sandbox: &Sandbox, request: &Request) -> Result<(), Error> {
    sandbox.call(Some(TIMEOUT), |agent| {
        wire::send(&agent, request)?;
        match wire::receive(&agent)? {
            Reply::Done => Ok(()),
            refusal => Err(refusal.into()),
        }
    })
}

pub(super) fn remove(sandbox: &Sandbox, path: &str) -> Result<(), Error> {
    ask(sandbox, &Request::File { user: Some("0".into()), path: path.into(), op: FileOp::Remove })
}

/// A directory that is made only if there is none.
pub(super) fn missing_dir(path: &[u8]) -> Item {
    Item { path: path.into(), mode: 0o755, modified: Duration::ZERO, body: Body::Dir { is_kept: true } }
}

pub(super) fn make_dir(sandbox: &Sandbox, dir: &str, owner: Option<String>) -> Result<(), Error> {
    Unpacker::run(sandbox, |unpacker| unpacker.add(owner, &missing_dir(dir.as_bytes()), &mut io::empty()))
}
