//! Commands that outlive the connection that started them.

use std::os::unix::net::UnixStream;

use guest_kernel::wire::{self, Reply, Request};

use super::labels::{self, Label};
use super::{Connect, Failure, Sandbox, receive_reply};
use crate::{AgentError, Command, Error, Process};

/// A running command that [`Sandbox::spawn_job`] has started. The guest chooses all of this.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Job {
    /// The command's process ID in the guest.
    pub pid: u32,
    /// The program and about the first 16 KiB of its arguments. Bytes that are not UTF-8 are replaced.
    pub argv: Vec<String>,
}

impl Sandbox {
    /// Starts a command as a job, which is listed until it exits and can be reached by its process ID, also in a fork
    /// or after a restore. A job keeps its input when the [`Process`] is dropped. Output that comes while nobody
    /// listens is discarded, and so is the exit status.
    pub fn spawn_job(&self, command: Command) -> Result<Process, Error> {
        let label = Label::of(&command).encode();
        let started = self.call(None, |agent| command.spawn_job(agent, label, None))?;
        started.ok_or_else(too_old_for_jobs)
    }

    /// Lists the jobs that are running.
    pub fn jobs(&self) -> Result<Vec<Job>, Error> {
        self.exchange(describe_all)
    }

    /// Listens to a job from now on. Its input goes through [`write_input`](Self::write_input), and not through the
    /// [`Process`].
    pub fn attach(&self, pid: u32) -> Result<Process, Error> {
        self.call(None, |agent| Process::attach(agent, pid))
    }

    /// Writes to a job's standard input, and waits until the job has room for all of it.
    pub fn write_input(&self, pid: u32, bytes: impl AsRef<[u8]>) -> Result<(), Error> {
        self.exchange(|connect| write_input(connect, pid, bytes.as_ref()))
    }

    /// Ends a job's standard input. On a terminal, write Ctrl-D instead.
    pub fn close_input(&self, pid: u32) -> Result<(), Error> {
        self.exchange(|connect| send_input(&connect()?, pid, &[]))
    }
}

pub(crate) fn too_old_for_jobs() -> Error {
    Error::Invalid("the snapshot's guest is from a release that had no such jobs; use spawn".into())
}

pub(crate) fn list(agent: &UnixStream) -> Result<Vec<labels::Job>, Failure> {
    wire::send(agent, &Request::Jobs)?;
    match receive_reply(agent)? {
        Reply::Jobs(listed) => Ok(labels::Job::decode_all(listed)),
        other => Err(AgentError::from(other).into()),
    }
}

pub(crate) fn describe_all(connect: Connect<'_>) -> Result<Vec<Job>, Failure> {
    let mut jobs = Vec::new();
    for labels::Job { pid, label } in list(&connect()?)? {
        let mut argv = vec![label.config.cmd];
        argv.extend(label.config.args);
        jobs.push(Job { pid, argv });
    }
    Ok(jobs)
}

pub(crate) fn write_input(connect: Connect<'_>, pid: u32, bytes: &[u8]) -> Result<(), Failure> {
    let agent = connect()?;
    bytes.chunks(wire::CHUNK).try_for_each(|chunk| send_input(&agent, pid, chunk))
}

/// Empty `bytes` end the input.
pub(crate) fn send_input(agent: &UnixStream, pid: u32, bytes: &[u8]) -> Result<(), Failure> {
    wire::send(agent, &Request::Input { pid, bytes: bytes.into() })?;
    match receive_reply(agent)? {
        Reply::Done => Ok(()),
        other => Err(AgentError::from(other).into()),
    }
}
