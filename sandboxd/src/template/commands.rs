//! Runs a template's own commands, and reports their output as progress: build steps, start and ready commands.

use std::collections::VecDeque;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use crate::error::Doing;
use crate::{AgentError, Cache, Command, Error, Event, Process, Status, text};

/// A longer line is reported in parts.
const MAX_LINE_BYTES: usize = 4096;
const QUOTED_LINES: usize = 10;

/// How a command ended.
pub(super) enum Outcome {
    Succeeded,
    /// The rest of a sentence, such as "exited with 1", and below it the last lines of output.
    Failed(String),
}

/// Runs `command` for up to `timeout`, and reports each line that it prints to `cache`.
pub(super) fn run_with_progress(
    cache: &Cache,
    command: Command,
    agent: UnixStream,
    timeout: Duration,
) -> Result<Outcome, Error> {
    follow_with_progress(cache, |agent| command.spawn(agent), agent, timeout)
}

/// Like [`run_with_progress`], for the command that `spawn` starts.
pub(super) fn follow_with_progress(
    cache: &Cache,
    spawn: impl FnOnce(UnixStream) -> Result<Process, AgentError>,
    agent: UnixStream,
    timeout: Duration,
) -> Result<Outcome, Error> {
    // The process takes the connection, so its timeout is set through a duplicate.
    let connection = agent.try_clone().doing("share a socket")?;
    set_read_timeout(&connection, timeout)?;
    let mut process = spawn(agent)?;
    let start = Instant::now();
    // This closes the command's standard input.
    drop(process.input()?);

    let mut log = Log { cache, last_lines: VecDeque::new() };
    let mut stdout_line = Vec::new();
    let mut stderr_line = Vec::new();
    let failure = loop {
        set_read_timeout(&connection, timeout.saturating_sub(start.elapsed()))?;
        let event = process.next_event();
        if start.elapsed() >= timeout {
            break Some(format!("was still running after {} minutes", timeout.as_secs() / 60));
        }
        match event? {
            Event::Exit(status) if status.success() => break None,
            Event::Exit(Status::OutOfMemory) => break Some("ran out of memory".into()),
            Event::Exit(status) => break Some(format!("exited with {}", status.code())),
            Event::Stdout(bytes) => log.append(&mut stdout_line, &bytes),
            Event::Stderr(bytes) => log.append(&mut stderr_line, &bytes),
            _ => {}
        }
    };
    log.finish_line(&mut stdout_line);
    log.finish_line(&mut stderr_line);

    let Some(mut failure) = failure else {
        return Ok(Outcome::Succeeded);
    };
    for line in &log.last_lines {
        failure.push_str("\n  ");
        failure.push_str(line);
    }
    Ok(Outcome::Failed(failure))
}

fn set_read_timeout(connection: &UnixStream, timeout: Duration) -> Result<(), Error> {
    // A socket refuses a timeout of zero.
    connection.set_read_timeout(Some(timeout.max(Duration::from_nanos(1)))).doing("set a timeout")
}

/// Reports output line by line, and keeps the last lines for an error message.
struct Log<'a> {
    cache: &'a Cache,
    last_lines: VecDeque<String>,
}

impl Log<'_> {
    /// `line` is the unfinished line of the stream that `bytes` came from.
    fn append(&mut self, line: &mut Vec<u8>, bytes: &[u8]) {
        for &byte in bytes {
            line.push(byte);
            if matches!(byte, b'\n' | b'\r') || line.len() == MAX_LINE_BYTES {
                self.finish_line(line);
            }
        }
    }

    fn finish_line(&mut self, line: &mut Vec<u8>) {
        let shown = text::last_lines(&String::from_utf8_lossy(line).replace('\t', "    "), 1);
        line.clear();
        if shown.is_empty() {
            return;
        }
        self.cache.report(&shown);
        if self.last_lines.len() == QUOTED_LINES {
            self.last_lines.pop_front();
        }
        self.last_lines.push_back(shown);
    }
}
