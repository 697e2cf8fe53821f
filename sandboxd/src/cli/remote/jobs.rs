//! A sandbox's processes, through its agent. `exec`, `ps` and `attach` share this.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use guest_kernel::wire::{self, Reply, Request};

use super::client::Client;
use crate::cli::Failure;
pub(super) use crate::sandbox::jobs::list;
use crate::sandbox::jobs::send_input;
use crate::sandbox::receive_reply;
use crate::schema::process::{Job, Label};
use crate::{Command, Error, Process, text};

/// The caller enforces a timeout, and reports it. The agent does so this much later, in case the caller has gone.
const TIMEOUT_GRACE: Duration = Duration::from_secs(2);

/// A command that has just started.
pub(super) struct Started {
    pub process: Process,
    /// False if the sandbox's agent is too old to list the command.
    pub is_listed: bool,
}

/// Starts a command that the daemon can list, and that clients can connect to.
pub(super) fn start(
    client: &Client,
    id: &str,
    command: Command,
    timeout: Option<Duration>,
) -> Result<Started, Error> {
    // The end of a terminal's input is a key, which would make a shell exit.
    let connection = if command.terminal.is_some() { client.agent(id) } else { client.agent_for_command(id) };
    let agent = connection.map_err(unreachable)?;
    let label = Label::of(&command).encode();
    let timeout = timeout.map(|timeout| timeout.saturating_add(TIMEOUT_GRACE));
    if let Some(process) = command.clone().spawn_job(agent, label, timeout)? {
        return Ok(Started { process, is_listed: true });
    }
    let agent = client.agent(id).map_err(unreachable)?;
    let process = command.spawn(agent)?;
    Ok(Started { process, is_listed: false })
}

/// Starts a command that nobody listens to, and returns its process ID.
pub(super) fn start_detached(
    agent: &UnixStream,
    command: Command,
    keeps_stdin: bool,
    timeout: Option<Duration>,
) -> Result<u32, Failure> {
    let label = Label::of(&command).encode();
    let stdin = keeps_stdin || command.terminal.is_some();
    wire::send(agent, &Request::Start { command, label, stdin, timeout })?;
    match receive_reply(agent)? {
        Reply::Started { pid } => Ok(pid),
        other => Err(guest_kernel::Error::from(other).into()),
    }
}

/// Why the daemon gave no connection to the agent, as the library's error.
#[expect(clippy::needless_pass_by_value, reason = "for map_err")]
pub(super) fn unreachable(failure: Failure) -> Error {
    Error::Vm(text::explain(&*failure))
}

/// The standard input of a process that another connection started. Dropping this ends the input.
pub(super) struct JobInput {
    agent: UnixStream,
    pid: u32,
    on_terminal: bool,
    at_line_start: bool,
}

impl JobInput {
    pub(super) fn new(agent: UnixStream, job: &Job) -> Self {
        Self { agent, pid: job.pid, on_terminal: job.label.terminal, at_line_start: true }
    }

    fn send(&self, bytes: &[u8]) -> io::Result<()> {
        send_input(&self.agent, self.pid, bytes).map_err(io::Error::other)
    }
}

impl Write for JobInput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !bytes.is_empty() {
            self.send(bytes)?;
            self.at_line_start = wire::ends_line(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for JobInput {
    fn drop(&mut self) {
        let end = if self.on_terminal { wire::end_of_file_keys(self.at_line_start) } else { &[] };
        // A command that has already ended needs no notice.
        let _ = self.send(end);
    }
}
