//! What can go wrong, in words for the user.

use std::io;

/// The result of preparing or running the emulated host.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of the emulated host itself, as opposed to a failure of the command.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// These packages, by Debian's names, are not installed.
    #[error("the emulated host needs more packages: {}", guest_kernel::install_commands(.0))]
    MissingPackages(Vec<&'static str>),
    /// The distribution's kernel could not be fetched or unpacked.
    #[error("cannot get a kernel for the emulated host: {0}")]
    Kernel(String),
    /// The emulated host was given too little memory to boot.
    #[error("the emulated host cannot boot with {given} MiB of memory; give it at least {least}")]
    TooLittleMemory {
        /// What was asked for, in MiB.
        given: u32,
        /// The minimum, in MiB.
        least: u32,
    },
    /// The emulated host ended, or never came up, before the command had finished.
    #[error("the emulated host {what}; its console ended with:\n{console}")]
    Died {
        /// What was seen from outside.
        what: String,
        /// The last lines from QEMU and the inner kernel.
        console: String,
    },
    /// The emulated host came up, but could not set the command up.
    #[error("on the emulated host: {0}")]
    Inside(String),
    /// A system call or a program failed.
    #[error("cannot {action}")]
    Io {
        /// What was being done, and to what.
        action: String,
        /// The system's error.
        source: io::Error,
    },
}

/// Names the action that an I/O error interrupted.
pub(crate) trait During<T> {
    fn during(self, action: impl Into<String>) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: impl Into<String>) -> Result<T> {
        self.map_err(|source| Error::Io { action: action.into(), source: source.into() })
    }
}
