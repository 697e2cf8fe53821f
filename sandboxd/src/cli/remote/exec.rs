//! `exec`, `shell`, `ps` and `attach`.

use std::ffi::OsString;
use std::io::{IsTerminal, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};

use signal_hook::consts::SIGKILL;

use super::client::{Client, sandbox_path};
use super::jobs::{self, JobInput};
use crate::cli::Failure;
use crate::cli::flags::{CommandFlags, StreamFlags};
use crate::cli::output::{self, Printer};
use crate::cli::session::{self, Guest, Streams};
use crate::schema::process::Config;
use crate::schema::sandboxes::{Sandbox, State};
use crate::{Command, Error, Process};

/// A sandbox in a daemon, and the one command in it that this process follows.
struct RemoteGuest {
    client: Client,
    id: String,
    /// The command's process ID, once `attach` can find the command.
    listed_pid: OnceLock<u32>,
    /// Whether this process started the command, and so may kill it unasked.
    owns_command: bool,
}

impl Guest for RemoteGuest {
    fn agent(&self) -> Result<UnixStream, Error> {
        self.client.agent(&self.id).map_err(jobs::unreachable)
    }

    fn explain(&self, error: Error) -> Error {
        if !matches!(error, Error::Agent(guest_kernel::Error::Disconnected)) {
            return error;
        }
        let why = "the sandbox was suspended, or has ended, or the connection to the daemon was cut";
        let id = self.id.trim();
        Error::Vm(match self.listed_pid.get() {
            Some(pid) => {
                format!("{why}; if the command still runs, `sandboxd attach {id} {pid}` goes on with it")
            }
            None => why.into(),
        })
    }

    fn abandon(&self, pid: u32) {
        if self.owns_command {
            let _ = session::signal(self, pid, SIGKILL);
        }
    }
}

/// Fails unless the sandbox's agent can be reached.
pub(super) fn reachable_sandbox(client: &Client, id: &str) -> Result<Sandbox, Failure> {
    let sandbox: Sandbox = client.get(&sandbox_path(id))?;
    if sandbox.state != State::Running && !sandbox.lifecycle.auto_resume {
        return Err(format!("the sandbox is {}; `sandboxd resume` lets it go on", sandbox.status).into());
    }
    Ok(sandbox)
}

fn command(
    client: &Client,
    id: &str,
    flags: &CommandFlags,
    tty: bool,
    argv: &[OsString],
) -> Result<Command, Failure> {
    let sandbox = reachable_sandbox(client, id)?;
    // The flags override the sandbox's defaults.
    let mut command = Command::default().args(argv);
    if let Some(user) = &sandbox.connection.user {
        command = command.user(user);
    }
    if let Some(workdir) = &sandbox.connection.workdir {
        command = command.current_dir(workdir);
    }
    let secret_names: Vec<_> = sandbox.network.secrets.iter().map(|secret| secret.name.as_str()).collect();
    flags.apply(command, tty, &secret_names)
}

/// Returns the command's process ID.
pub(super) fn start_detached(
    client: &Client,
    id: &str,
    flags: &CommandFlags,
    streams: StreamFlags,
    argv: &[OsString],
) -> Result<u32, Failure> {
    let command = command(client, id, flags, streams.tty, argv)?;
    jobs::start_detached(&client.agent(id)?, command, streams.interactive, flags.timeout())
}

/// Returns the command's exit code.
pub(super) fn exec(
    client: Client,
    id: String,
    flags: &CommandFlags,
    streams: StreamFlags,
    argv: &[OsString],
) -> Result<u8, Failure> {
    if streams.detach {
        output::line(start_detached(&client, &id, flags, streams, argv)?)?;
        return Ok(0);
    }
    let tty = streams.tty;
    let command = command(&client, &id, flags, tty, argv)?;
    let timeout = flags.timeout();

    let guest = Arc::new(RemoteGuest { client, id, listed_pid: OnceLock::new(), owns_command: true });
    let remote = Arc::clone(&guest);
    let start = move || {
        let started = jobs::start(&remote.client, &remote.id, command, timeout)?;
        if started.is_listed {
            remote.listed_pid.get_or_init(|| started.process.pid());
        }
        Streams::of(started.process)
    };
    session::follow_to_end(guest, start, tty, timeout)
}

/// Runs the user's login shell, on a terminal if stdin is a terminal.
pub(super) fn shell(client: Client, id: String, flags: &CommandFlags) -> Result<u8, Failure> {
    let argv = ["sh", "-c", r#"exec "$SHELL" -l"#].map(OsString::from);
    exec(
        client,
        id,
        flags,
        StreamFlags { tty: std::io::stdin().is_terminal(), ..StreamFlags::default() },
        &argv,
    )
}

pub(super) fn list(client: &Client, out: &Printer, id: &str) -> Result<(), Failure> {
    reachable_sandbox(client, id)?;
    let jobs = jobs::list(&client.agent(id)?)?;
    out.table(&jobs, ["PID", "TTY", "TAG", "COMMAND"], |job| {
        [
            job.pid.to_string(),
            if job.label.terminal { "yes" } else { "no" }.to_owned(),
            job.label.tag.clone().unwrap_or_else(|| "-".into()),
            command_line(&job.label.config),
        ]
    })?;
    Ok(())
}

/// The program and its arguments on one line, as a table would show only the last line of a script.
fn command_line(config: &Config) -> String {
    format!("{} {}", config.cmd, config.args.join(" ")).replace('\n', " ")
}

/// Returns the command's exit code.
pub(super) fn attach(client: Client, id: String, pid: u32, sends_input: bool) -> Result<u8, Failure> {
    reachable_sandbox(&client, &id)?;
    let agent = client.agent(&id)?;
    let Some(job) = jobs::list(&agent)?.into_iter().find(|job| job.pid == pid) else {
        return Err(
            format!("no command with process ID {pid} is running; `sandboxd ps {id}` lists them").into()
        );
    };
    let takes_terminal = job.label.terminal && sends_input && std::io::stdin().is_terminal();

    let guest = Arc::new(RemoteGuest { client, id, listed_pid: pid.into(), owns_command: false });
    let remote = Arc::clone(&guest);
    let connect = move || {
        let process = Process::attach(agent, pid)?;
        if takes_terminal {
            session::pass_window_size(&*remote, pid);
        }
        let mut input: Option<Box<dyn Write + Send>> = None;
        if sends_input {
            input = Some(Box::new(JobInput::new(remote.agent()?, &job)));
        }
        Ok(Streams { process, input })
    };
    session::follow_to_end(guest, connect, takes_terminal, None)
}
