//! What each tool does. `id` is always a sandbox of the session, which has just been resumed.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use guest_kernel::files::FileOp;
use guest_kernel::wire;
use reqwest::Method;
use rmcp::model::CallToolResult;
use serde::Serialize;
use signal_hook::consts::SIGKILL;

use super::results::{self, Cell, CommandOutput, text_result};
use super::session::Session;
use super::{Fork, Nothing, ReadFile, Rollback, RunCode, RunCommand, WriteFile};
use crate::cli::Failure;
use crate::cli::remote::client::{StreamEnd, sandbox_path};
use crate::cli::remote::files::GuestFiles;
use crate::cli::remote::jobs::{self, Started};
use crate::schema::INTERPRETER_PORT;
use crate::schema::lifecycle::{self, Forked};
use crate::schema::snapshots::{NewSnapshot, Snapshot};
use crate::{Command, Event, Process, Status};

const DEFAULT_TIMEOUT_SECONDS: u32 = 300;
/// A read stops after this many bytes, so a larger image is not returned as an image.
const MAX_FILE: usize = 4 << 20;
/// Runs `$0` with bash, or with sh in an image that has no bash.
const IN_BEST_SHELL: &str = r#"[ -x /bin/bash ] && exec /bin/bash -c "$0"; exec /bin/sh -c "$0""#;

pub(super) type Outcome = Result<CallToolResult, Failure>;

/// A request to the code interpreter.
#[derive(Serialize)]
struct Execute {
    code: String,
    language: Option<String>,
}

fn timeout_or_default(seconds: Option<u32>) -> Duration {
    let seconds = seconds.filter(|&seconds| seconds > 0).unwrap_or(DEFAULT_TIMEOUT_SECONDS);
    Duration::from_secs(seconds.into())
}

pub(super) fn run_command(session: &Session, id: &str, arguments: RunCommand) -> Outcome {
    let client = session.client()?;
    let sandbox = session.sandbox(id)?;
    let timeout = timeout_or_default(arguments.timeout_seconds);
    let mut command = Command::new("/bin/sh").args(["-c", IN_BEST_SHELL, &arguments.command]);
    if let Some(user) = sandbox.user {
        command = command.user(user);
    }
    if let Some(workdir) = arguments.cwd.or(sandbox.workdir) {
        command = command.current_dir(workdir);
    }

    let Started { mut process, agent, .. } = jobs::start(&client, id, command, Some(timeout))?;
    let deadline = Instant::now() + timeout;
    // Closes the command's stdin.
    drop(process.input()?);
    let mut output = CommandOutput::default();
    if let Some(status) = collect_output(&mut process, &agent, deadline, &mut output)? {
        return Ok(output.exited(status));
    }
    let _ = guest_kernel::signal(&client.agent(id)?, process.pid(), SIGKILL);
    Ok(output.timed_out(timeout))
}

/// Returns the command's status, or `None` at the deadline. `agent` is the socket that `process` reads.
fn collect_output(
    process: &mut Process,
    agent: &UnixStream,
    deadline: Instant,
    output: &mut CommandOutput,
) -> Result<Option<Status>, Failure> {
    loop {
        let time_left = deadline.saturating_duration_since(Instant::now());
        if time_left.is_zero() {
            return Ok(None);
        }
        agent.set_read_timeout(Some(time_left))?;
        match process.next_event() {
            Ok(Event::Stdout(bytes)) => output.stdout.add(&bytes),
            Ok(Event::Stderr(bytes)) => output.stderr.add(&bytes),
            Ok(Event::Exit(status)) => return Ok(Some(status)),
            Ok(_) => {}
            // This is how the read's timeout shows.
            Err(guest_kernel::Error::Connection(_)) => return Ok(None),
            Err(error) => return Err(error.into()),
        }
    }
}

pub(super) fn run_code(session: &Session, id: &str, arguments: RunCode) -> Outcome {
    let client = session.client()?;
    let timeout = timeout_or_default(arguments.timeout_seconds);
    // These headers make the daemon pass the request on to the interpreter's port in the sandbox.
    let request = client
        .request(Method::POST, "/execute")?
        .header("e2b-sandbox-id", id)
        .header("e2b-sandbox-port", INTERPRETER_PORT)
        .header("x-access-token", session.sandbox(id)?.envd_access_token)
        .json(&Execute { code: arguments.code, language: arguments.language });
    let mut cell = Cell::default();
    match client.stream(request, timeout, |event| cell.add(event)) {
        Ok(StreamEnd::Complete) => Ok(cell.finished()),
        Ok(StreamEnd::TimedOut) => Ok(cell.timed_out(timeout)),
        Err(error) if error.to_string().contains("port is not open") => {
            Err("this sandbox's template has no code interpreter; use run_command".into())
        }
        Err(error) => Err(error),
    }
}

pub(super) fn read_file(session: &Session, id: &str, arguments: ReadFile) -> Outcome {
    let client = session.client()?;
    let guest = GuestFiles { client: &client, id, user: session.sandbox(id)?.user };
    let offset = arguments.offset.unwrap_or(0);
    let agent = guest.start(&arguments.path, FileOp::Read { offset })?.agent;
    let mut bytes = Vec::new();
    while bytes.len() <= MAX_FILE {
        let (kind, chunk) = wire::read_frame(&agent)?;
        if !matches!(kind, wire::Kind::Stdout) || chunk.is_empty() {
            break;
        }
        bytes.extend(chunk);
    }
    let is_whole_file = offset == 0 && bytes.len() <= MAX_FILE;
    if is_whole_file && let Some(image) = results::image_file(&bytes) {
        return Ok(image);
    }
    Ok(results::file_part(&bytes, offset))
}

pub(super) fn write_file(session: &Session, id: &str, arguments: WriteFile) -> Outcome {
    let bytes = if arguments.base64 == Some(true) {
        BASE64_STANDARD.decode(arguments.content.replace(char::is_whitespace, ""))?
    } else {
        arguments.content.into_bytes()
    };
    let client = session.client()?;
    let guest = GuestFiles { client: &client, id, user: session.sandbox(id)?.user };
    guest.write(arguments.path.as_bytes(), None, bytes.as_slice())?;
    Ok(text_result(format!("wrote {} bytes", bytes.len())))
}

pub(super) fn snapshot(session: &Session, id: &str, _: Nothing) -> Outcome {
    let path = format!("{}/snapshots", sandbox_path(id));
    let snapshot: Snapshot = session.client()?.post(&path, &NewSnapshot::default())?;
    session.add_snapshot(snapshot.id.clone());
    Ok(text_result(snapshot.id))
}

pub(super) fn fork(session: &Session, id: &str, Fork { count }: Fork) -> Outcome {
    let request = lifecycle::Fork { count, timeout: session.timeout(), ..Default::default() };
    let copies: Vec<Forked> = session.client()?.post(&format!("{}/fork", sandbox_path(id)), &request)?;
    let mut lines = Vec::new();
    for copy in copies {
        match copy {
            Forked::Sandbox(sandbox) => {
                lines.push(sandbox.id.clone());
                session.add_sandbox(sandbox);
            }
            Forked::Error(problem) => lines.push(format!("failed: {}", problem.message)),
        }
    }
    Ok(text_result(lines.join("\n")))
}

pub(super) fn roll_back(session: &Session, id: &str, Rollback { snapshot }: Rollback) -> Outcome {
    let snapshot = snapshot.trim().to_ascii_lowercase();
    session.check_snapshot(&snapshot)?;
    session.client()?.act(&format!("{}/rollback", sandbox_path(id)), &lifecycle::Rollback { snapshot })?;
    Ok(text_result("rolled back"))
}

pub(super) fn kill(session: &Session, id: &str, _: Nothing) -> Outcome {
    session.client()?.delete(&sandbox_path(id))?;
    session.forget_sandbox(id);
    Ok(text_result("ended"))
}
