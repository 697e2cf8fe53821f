//! Makes entries of commands and interpreter cells. It never sees their variables, input or output.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Journal;
use super::queue::Pending;
use crate::daemon::Daemon;
use crate::daemon::lifecycle::SandboxRecord;
use crate::schema::history::{Details, Outcome, Run};
use crate::{Status, random};

const MAX_TEXT_BYTES: usize = 256;
/// For a user's, a language's or an exception's name.
const MAX_NAME_BYTES: usize = 64;
const MASK: &str = "[secret]";
const SIGKILL: u8 = 9;

/// How a command or a cell ended.
pub(crate) enum Ending {
    Command(Status),
    /// A cell ran to its end.
    Ok,
    /// The name of a cell's exception, or why a command or a cell did not start.
    Error(String),
}

/// Records one command or cell. If it is dropped between the start and the end, the end is `disconnected`.
pub(crate) struct RunRecorder {
    journal: Arc<Journal>,
    sandbox: Arc<SandboxRecord>,
    /// `Details::Command` or `Details::Cell`.
    details: fn(Run) -> Details,
    run: Run,
    /// When the run was asked for. `None` for a process that a client has only attached to.
    since: Option<Instant>,
    timeout: Option<Duration>,
    is_under_way: bool,
}

impl RunRecorder {
    /// `None`, here and below, if the history is off. `text` is called only if the text is kept.
    pub(crate) fn for_command(
        daemon: &Daemon,
        sandbox: &Arc<SandboxRecord>,
        text: impl FnOnce() -> Option<String>,
        user: Option<&str>,
        timeout: Option<Duration>,
    ) -> Option<Self> {
        let mut recorder = Self::new(daemon, sandbox, Details::Command, text)?;
        recorder.run.user = user.map(short_name);
        recorder.timeout = timeout;
        Some(recorder)
    }

    /// For a process that is running already, of which only the end can be seen.
    pub(crate) fn for_process(daemon: &Daemon, sandbox: &Arc<SandboxRecord>, pid: u32) -> Option<Self> {
        let mut recorder = Self::new(daemon, sandbox, Details::Command, || None)?;
        recorder.run.pid = Some(pid);
        recorder.since = None;
        Some(recorder)
    }

    pub(crate) fn for_cell(
        daemon: &Daemon,
        sandbox: &Arc<SandboxRecord>,
        code: Option<String>,
        language: Option<&str>,
    ) -> Option<Self> {
        let mut recorder = Self::new(daemon, sandbox, Details::Cell, || code)?;
        recorder.run.language = language.map(short_name);
        Some(recorder)
    }

    fn new(
        daemon: &Daemon,
        sandbox: &Arc<SandboxRecord>,
        details: fn(Run) -> Details,
        text: impl FnOnce() -> Option<String>,
    ) -> Option<Self> {
        let journal = Arc::clone(daemon.journal.as_ref()?);
        let mut run = Run { run: random::id(), ..Run::default() };
        if journal.keeps_text
            && let Some(text) = text()
        {
            let secrets = daemon.creator.access.secret_values(&sandbox.tenant, &sandbox.egress);
            run.text = Some(masked_start(&text, &secrets));
        }
        let sandbox = Arc::clone(sandbox);
        let since = Some(Instant::now());
        Some(Self { journal, sandbox, details, run, since, timeout: None, is_under_way: false })
    }

    /// `pid` is a command's process ID.
    pub(crate) fn start(&mut self, pid: Option<u32>) {
        if self.since.is_some() && !self.is_under_way {
            self.run.pid = pid;
            self.is_under_way = true;
            self.add(self.run.clone());
        }
    }

    pub(crate) fn end(mut self, ending: Ending) {
        let outcome = match ending {
            Ending::Command(Status::Exited(code)) => {
                self.run.exit_code = Some(code);
                Outcome::Exited
            }
            Ending::Command(Status::Signalled(SIGKILL)) if self.has_timed_out() => Outcome::TimedOut,
            Ending::Command(Status::Signalled(signal)) => {
                self.run.signal = Some(signal);
                Outcome::Signalled
            }
            Ending::Command(_) => Outcome::OutOfMemory,
            Ending::Ok => Outcome::Ok,
            Ending::Error(error) => {
                self.run.error = Some(short_name(&error));
                Outcome::Error
            }
        };
        self.add_end(outcome);
    }

    /// A client's clock starts before ours, so the client hangs up a little before the timeout.
    fn has_timed_out(&self) -> bool {
        let (Some(since), Some(timeout)) = (self.since, self.timeout) else { return false };
        let lead = (timeout / 10).min(Duration::from_secs(1));
        since.elapsed() >= timeout - lead
    }

    fn add_end(&mut self, outcome: Outcome) {
        self.is_under_way = false;
        let mut run = std::mem::take(&mut self.run);
        run.outcome = Some(outcome);
        run.duration_ms = self.since.and_then(|since| since.elapsed().as_millis().try_into().ok());
        self.add(run);
    }

    fn add(&self, run: Run) {
        self.journal.add(Pending::new(&self.sandbox.tenant, &self.sandbox.id, (self.details)(run)));
    }
}

impl Drop for RunRecorder {
    fn drop(&mut self) {
        if self.is_under_way {
            self.add_end(if self.has_timed_out() { Outcome::TimedOut } else { Outcome::Disconnected });
        }
    }
}

fn short_name(name: &str) -> String {
    name[..name.floor_char_boundary(MAX_NAME_BYTES)].into()
}

/// The start of `text`, with a mask in place of each of `secrets`. A secret is masked even if the cut falls within it.
pub(super) fn masked_start(text: &str, secrets: &[String]) -> String {
    let mut kept = String::new();
    // The end of the last secret that has been found. Secrets may overlap.
    let mut masked_until = 0;
    for (index, character) in text.char_indices() {
        if index + character.len_utf8() > MAX_TEXT_BYTES {
            kept.push('…');
            break;
        }
        let found = secrets.iter().filter(|secret| text[index..].starts_with(secret.as_str()));
        let length = found.map(String::len).max().unwrap_or(0);
        if length > 0 && index >= masked_until {
            kept.push_str(MASK);
        }
        masked_until = masked_until.max(index + length);
        if index >= masked_until {
            kept.push(character);
        }
    }
    kept
}
