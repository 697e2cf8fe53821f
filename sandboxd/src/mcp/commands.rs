//! The tools `run_command` and `start_server`.

use std::num::NonZeroU16;
use std::time::Duration;

use guest_kernel::wire::{self, Reply, Request};
use rmcp::model::ContentBlock;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use signal_hook::consts::SIGKILL;
use tokio::time::{sleep, timeout};

use super::Failure;
use super::agent::{Agent, Frame, unexpected};
use super::call::{Call, DEFAULT_TIMEOUT, Outcome, Stop, cancelled, silent_agent, timeout_or};
use super::results::{Clipped, result};
use crate::schema::INTERPRETER_PORT;
use crate::schema::process::Label;
use crate::{Command, Status};

/// Runs `$0` with bash, or with sh in an image that has no bash.
pub(crate) const IN_BEST_SHELL: &str = r#"[ -x /bin/bash ] && exec /bin/bash -c "$0"; exec /bin/sh -c "$0""#;
/// The agent enforces a command's timeout this much later than we do, in case we have gone.
const TIMEOUT_GRACE: Duration = Duration::from_secs(2);
/// How long the agent has to start or to kill a command. A cancellation cuts neither short.
const AGENT_TIMEOUT: Duration = Duration::from_secs(120);
const DEFAULT_SERVER_TIMEOUT: Duration = Duration::from_secs(60);
const PORT_CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// A command that exits with 0 may have left a server behind, which has this long to listen.
const BACKGROUND_GRACE: Duration = Duration::from_secs(5);
/// The daemon itself answers on this port of every sandbox.
const GUEST_API_PORT: u16 = 49983;

#[derive(Deserialize, JsonSchema)]
pub(super) struct RunCommand {
    /// The command for bash to run, in a new shell each time.
    command: String,
    /// The directory to run in.
    cwd: Option<String>,
    /// The command is killed after this many seconds: 300 by default.
    timeout_seconds: Option<u32>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct CommandResult {
    /// Null if the command has not exited by itself.
    exit_code: Option<u8>,
    /// Whether the command was killed at its timeout.
    timed_out: bool,
    /// Whether the command was killed because the sandbox ran out of memory.
    out_of_memory: bool,
    /// The first and last 32 KiB of the standard output.
    stdout: String,
    /// The first and last 32 KiB of the standard error.
    stderr: String,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct StartServer {
    /// The command for bash to run. To read the server's later output, send that output to a file.
    command: String,
    /// The TCP port that the server will listen on, at 127.0.0.1 or at every address.
    port: NonZeroU16,
    /// The directory to run in.
    cwd: Option<String>,
    /// The command is killed if the port is not open after this many seconds: 60 by default.
    timeout_seconds: Option<u32>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct ServerResult {
    /// Where the user reaches the server, from outside the sandbox. Null if the server did not start.
    url: Option<String>,
    /// The Host header that requests need, if the URL cannot name the sandbox.
    host_header: Option<String>,
    /// The command's process ID, which is also its process group's.
    pid: u32,
    #[serde(flatten)]
    command: CommandResult,
}

impl CommandResult {
    /// `heading`, and then each stream that is not empty.
    fn under(&self, heading: String) -> Vec<ContentBlock> {
        let mut text = heading;
        for (name, stream) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            if !stream.is_empty() {
                text += &format!("\n{name}:\n{stream}");
            }
        }
        vec![ContentBlock::text(text)]
    }
}

/// A command that has started, and what is known of it so far.
struct Job {
    agent: Agent,
    pid: u32,
    stdout: Clipped,
    stderr: Clipped,
    status: Option<Status>,
}

impl Job {
    /// `fallback` is for an agent that is too old for `request`.
    async fn start(call: &Call, request: Request, fallback: Option<Request>) -> Result<Self, Failure> {
        let start = async {
            let mut agent = call.agent().await?;
            let mut reply = agent.ask(&request).await?;
            if let Some(fallback) = fallback
                && matches!(&reply, Reply::Failed(why) if why.starts_with(wire::UNREADABLE_REQUEST))
            {
                agent = call.agent().await?;
                reply = agent.ask(&fallback).await?;
            }
            let Reply::Started { pid } = reply else { return Err(unexpected(reply)) };
            Ok(Self { agent, pid, stdout: Clipped::default(), stderr: Clipped::default(), status: None })
        };
        timeout(AGENT_TIMEOUT, start).await.map_err(|_| silent_agent())?
    }

    /// Collects the output until the command exits.
    async fn wait(&mut self, call: &Call) -> Result<Status, Failure> {
        loop {
            let (stream, bytes) = match self.agent.next_frame().await? {
                Frame::Stdout(bytes) => (&mut self.stdout, bytes),
                Frame::Stderr(bytes) => (&mut self.stderr, bytes),
                Frame::Reply(Reply::Exited(status)) => return Ok(*self.status.insert(status)),
                Frame::Reply(other) => return Err(unexpected(other)),
            };
            stream.add(&bytes);
            call.show(&bytes);
        }
    }

    /// Leaves the command running, if it still is.
    fn into_result(self) -> CommandResult {
        CommandResult {
            exit_code: self.status.map(Status::code),
            timed_out: false,
            out_of_memory: self.status == Some(Status::OutOfMemory),
            stdout: self.stdout.text(),
            stderr: self.stderr.text(),
        }
    }

    /// Kills the command and its descendants. Only a timeout has a result.
    async fn stop(self, call: &Call, why: Stop) -> Result<CommandResult, Failure> {
        let request = Request::Signal { pid: self.pid, signal: SIGKILL };
        // This hangs up first, so that the agent is not held up by output that nobody reads.
        let result = self.into_result();
        // The command may have just ended by itself.
        let _ = timeout(AGENT_TIMEOUT, async { call.agent().await?.ask(&request).await }).await;
        match why {
            Stop::TimedOut => Ok(CommandResult { timed_out: true, ..result }),
            Stop::Cancelled => Err(cancelled()),
        }
    }
}

fn in_shell(call: &Call, script: &str, cwd: Option<String>) -> Command {
    let mut command = Command::new("/bin/sh").args(["-c", IN_BEST_SHELL, script]);
    if let Some(user) = &call.sandbox.user {
        command = command.user(user);
    }
    if let Some(dir) = cwd.as_ref().or(call.sandbox.workdir.as_ref()) {
        command = command.current_dir(dir);
    }
    command
}

fn describe(status: Status) -> String {
    match status {
        Status::OutOfMemory => "killed: the sandbox ran out of memory".into(),
        _ => format!("exit code {}", status.code()),
    }
}

pub(super) async fn run_command(call: Call, arguments: RunCommand) -> Outcome {
    let limit = timeout_or(arguments.timeout_seconds, DEFAULT_TIMEOUT);
    let command = in_shell(&call, &arguments.command, arguments.cwd);
    let label = Label::of(&command).encode();
    let request = Request::RunJob { command: command.clone(), label, timeout: Some(limit + TIMEOUT_GRACE) };
    let mut job = Job::start(&call, request, Some(Request::Run(command))).await?;
    // Closes the command's stdin. A command that has already ended needs no notice.
    let _ = job.agent.send_input(&[]).await;

    match call.within(limit, job.wait(&call)).await {
        Ok(status) => {
            let status = status?;
            let output = job.into_result();
            result(!status.success(), output.under(describe(status)), &output)
        }
        Err(why) => {
            let output = job.stop(&call, why).await?;
            result(true, output.under(format!("killed after {limit:?}")), &output)
        }
    }
}

pub(super) async fn start_server(call: Call, arguments: StartServer) -> Outcome {
    let port = arguments.port.get();
    if [GUEST_API_PORT, INTERPRETER_PORT].contains(&port) {
        return Err(format!("port {port} is reserved; choose another").into());
    }
    // Another program's port would pass for the new server's.
    if call.with_agent(is_open(&call, port)).await? {
        return Err(
            format!("port {port} is in use already; end the program that has it, or choose another").into()
        );
    }
    let limit = timeout_or(arguments.timeout_seconds, DEFAULT_SERVER_TIMEOUT);
    let command = in_shell(&call, &arguments.command, arguments.cwd);
    let label = Label::of(&command).encode();
    // Some development servers exit at the end of their input, so it stays open.
    let mut job =
        Job::start(&call, Request::Start { command, label, stdin: true, timeout: None }, None).await?;
    let pid = job.pid;

    let (heading, command) = match call.within(limit, wait_for_server(&call, &mut job, port)).await {
        Ok(Ok(None)) => {
            let address = match call.session.urls.open(&call.session.daemon, &call.sandbox.id, port) {
                Ok(address) => address,
                Err(failure) => {
                    let _ = job.stop(&call, Stop::Cancelled).await;
                    return Err(failure);
                }
            };
            let mut heading = format!("{}\npid {pid}", address.url);
            if let Some(host) = &address.host_header {
                heading += &format!("\nrequests need the header `Host: {host}`");
            }
            let command = job.into_result();
            let server =
                ServerResult { url: Some(address.url), host_header: address.host_header, pid, command };
            return result(false, server.command.under(heading), &server);
        }
        Ok(Ok(Some(status))) => (
            format!("the command ended before port {port} was open: {}", describe(status)),
            job.into_result(),
        ),
        Ok(Err(failure)) => {
            let _ = job.stop(&call, Stop::Cancelled).await;
            return Err(failure);
        }
        Err(why) => {
            (format!("killed after {limit:?}, as port {port} was not open"), job.stop(&call, why).await?)
        }
    };
    let server = ServerResult { url: None, host_header: None, pid, command };
    result(true, server.command.under(heading), &server)
}

/// Returns `None` once the port is open, or else the status of a command that ended first.
async fn wait_for_server(call: &Call, job: &mut Job, port: u16) -> Result<Option<Status>, Failure> {
    let ended = async {
        let status = job.wait(call).await?;
        if status.success() {
            sleep(BACKGROUND_GRACE).await;
        }
        Ok(Some(status))
    };
    let opened = async {
        while !is_open(call, port).await? {
            sleep(PORT_CHECK_INTERVAL).await;
        }
        Ok(None)
    };
    tokio::select! {
        outcome = ended => outcome,
        outcome = opened => outcome,
    }
}

async fn is_open(call: &Call, port: u16) -> Result<bool, Failure> {
    Ok(Agent::dial(&call.session.daemon, &call.sandbox.id, port).await?.is_some())
}
