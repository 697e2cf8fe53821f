//! Records the commands that one connection to a guest's agent carries.

use std::borrow::Cow;
use std::sync::Arc;

use guest_kernel::wire::{self, Fault, Reply, Request};

use crate::daemon::{Daemon, Ending, RunRecorder, SandboxRecord};
use crate::mcp::IN_BEST_SHELL;

/// Longer than the stored text and any secret that begins within it.
const MAX_LINE_BYTES: usize = 128 << 10;

pub(in crate::api) struct CommandTap {
    daemon: Arc<Daemon>,
    sandbox: Arc<SandboxRecord>,
    /// The command that the connection has asked for or attached to.
    recorder: Option<RunRecorder>,
    /// Whether the last request starts a command, and has had no reply yet.
    is_starting: bool,
}

impl CommandTap {
    pub(in crate::api) fn new(daemon: &Arc<Daemon>, sandbox: &Arc<SandboxRecord>) -> Self {
        Self { daemon: Arc::clone(daemon), sandbox: Arc::clone(sandbox), recorder: None, is_starting: false }
    }

    pub(super) fn is_following(&self) -> bool {
        self.recorder.is_some()
    }

    pub(in crate::api) fn on_request(&mut self, request: &Request) {
        let (command, timeout) = match request {
            Request::Run(command) | Request::RunServer(command) => (command, None),
            Request::Start { command, timeout, .. } | Request::RunJob { command, timeout, .. } => {
                (command, *timeout)
            }
            Request::Attach { pid } => {
                self.recorder = RunRecorder::for_process(&self.daemon, &self.sandbox, *pid);
                return;
            }
            _ => return,
        };
        let text = || Some(command_line(&command.argv));
        let user = command.user.as_deref();
        self.recorder = RunRecorder::for_command(&self.daemon, &self.sandbox, text, user, timeout);
        self.is_starting = true;
    }

    /// For a request that is too long to read. The reply shows whether it was a command.
    pub(super) fn on_unread_request(&mut self) {
        self.recorder = RunRecorder::for_command(&self.daemon, &self.sandbox, || None, None, None);
    }

    /// The agent's own words for a failure are not stored, as they repeat parts of the command.
    pub(in crate::api) fn on_reply(&mut self, reply: &Reply) {
        let Some(mut recorder) = self.recorder.take() else { return };
        let was_starting = std::mem::take(&mut self.is_starting);
        let failure = match reply {
            Reply::Started { pid } => {
                recorder.start(Some(*pid));
                self.recorder = Some(recorder);
                return;
            }
            Reply::Exited(status) => return recorder.end(Ending::Command(*status)),
            // The client asks again, in a way that an older agent knows.
            Reply::Failed(why) if why.starts_with(wire::UNREADABLE_REQUEST) => return,
            Reply::NotFound(_) => "program not found",
            Reply::NotExecutable(_) => "program not executable",
            Reply::Refused { fault: Fault::UnknownUser, .. } => "unknown user",
            _ => "could not start",
        };
        if was_starting {
            recorder.end(Ending::Error(failure.into()));
        }
    }
}

/// The command as its user would type it. For a script that the SDKs or MCP give to a shell, that is the script.
fn command_line(argv: &[Vec<u8>]) -> String {
    let script = match argv {
        [shell, login, option, script] if shell == b"/bin/bash" && login == b"-l" && option == b"-c" => {
            Some(script)
        }
        [_, _, wrapper, script] if wrapper == IN_BEST_SHELL.as_bytes() => Some(script),
        _ => None,
    };
    if let Some(script) = script {
        return start_of(script).into_owned();
    }
    let mut line = String::new();
    for argument in argv {
        if line.len() > MAX_LINE_BYTES {
            break;
        }
        if !line.is_empty() {
            line.push(' ');
        }
        // Nothing is escaped, so that a secret can still be found in the line.
        let quote =
            if argument.is_empty() || argument.iter().any(u8::is_ascii_whitespace) { "'" } else { "" };
        line.extend([quote, &start_of(argument), quote]);
    }
    line
}

fn start_of(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_LINE_BYTES)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_reads_as_it_was_typed() {
        let line =
            |argv: &[&str]| command_line(&Vec::from_iter(argv.iter().map(|word| word.as_bytes().to_vec())));
        assert_eq!(line(&["/bin/bash", "-l", "-c", "ls | wc"]), "ls | wc");
        assert_eq!(line(&["/bin/sh", "-c", IN_BEST_SHELL, "ls | wc"]), "ls | wc");
        assert_eq!(line(&["grep", "a b", "", "file"]), "grep 'a b' '' file");
    }
}
