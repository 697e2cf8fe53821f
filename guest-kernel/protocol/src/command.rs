//! A command to run in the guest, and how it ended.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde::{Deserialize, Serialize};

/// A command to run in the guest. No shell reads any part of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[must_use]
#[non_exhaustive]
pub struct Command {
    #[doc(hidden)]
    pub argv: Vec<Vec<u8>>,
    #[doc(hidden)]
    pub env: Vec<(Vec<u8>, Vec<u8>)>,
    #[doc(hidden)]
    pub user: Option<String>,
    #[doc(hidden)]
    pub dir: Option<Vec<u8>>,
    #[doc(hidden)]
    pub terminal: Option<WindowSize>,
}

fn bytes(text: impl AsRef<OsStr>) -> Vec<u8> {
    text.as_ref().as_bytes().to_vec()
}

impl Command {
    /// Runs `program`, found on the guest's `PATH`, in the home of the account `user`, or of root if the
    /// guest has no such account.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self::default().arg(program)
    }

    /// Adds an argument.
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.argv.push(bytes(argument));
        self
    }

    /// Adds arguments.
    pub fn args(self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        arguments.into_iter().fold(self, Self::arg)
    }

    /// Sets a variable. `PATH`, `HOME`, `USER`, `LOGNAME`, `SHELL` and `LANG` have defaults.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.env.push((bytes(name), bytes(value)));
        self
    }

    /// Runs as `USER` or `USER:GROUP`, each a name or a number.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.user = Some(user.into());
        self
    }

    /// Runs in this directory. A relative path starts from the user's home.
    pub fn current_dir(mut self, dir: impl AsRef<OsStr>) -> Self {
        self.dir = Some(bytes(dir));
        self
    }

    /// Runs on a terminal of this size, whose output all arrives as stdout.
    pub fn terminal(mut self, size: WindowSize) -> Self {
        self.terminal = Some(size);
        self
    }
}

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    /// The height.
    pub rows: u16,
    /// The width.
    pub columns: u16,
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Status {
    /// The process exited with this code.
    Exited(u8),
    /// This signal ended the process.
    Signalled(u8),
    /// The guest ran out of memory, and its kernel killed the process or the child that it waited for.
    OutOfMemory,
}

impl Status {
    /// Whether the process exited with 0.
    pub fn success(self) -> bool {
        self == Self::Exited(0)
    }

    /// The code that a shell would give: 128 plus the signal, if a signal ended the process.
    pub fn code(self) -> u8 {
        match self {
            Self::Exited(code) => code,
            Self::Signalled(signal) => 128 | signal,
            Self::OutOfMemory => 137,
        }
    }
}
