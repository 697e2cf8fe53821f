//! What can go wrong with templates and sandboxes.

use std::io;
use std::path::Path;

#[cfg(feature = "cli")]
use rustix::io::Errno;

/// What can go wrong with templates and sandboxes.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A name, size or other input is invalid.
    #[error("{0}")]
    Invalid(String),
    /// What was named does not exist.
    #[error("{0}")]
    NotFound(String),
    /// The host lacks these packages, by Debian's names.
    #[error("this needs more packages: {}", guest_kernel::install_commands(.0))]
    MissingPackages(Vec<&'static str>),
    /// The guest's kernel could not be built.
    #[error(transparent)]
    Kernel(#[from] guest_kernel::BuildError),
    /// A template could not be built.
    #[error("cannot build the template: {0}")]
    Build(String),
    /// A container image cannot be read, or cannot be used.
    #[error("{0}")]
    Image(String),
    /// The VM could not be made or reached.
    #[error("{0}")]
    Vm(String),
    /// A snapshot cannot be read or written.
    #[error(transparent)]
    Snapshot(#[from] vmm::SnapshotError),
    /// This host, or this version, cannot run what a snapshot holds.
    #[error("cannot restore the snapshot: {0}")]
    Incompatible(String),
    /// The guest's agent refused a request, or did not answer.
    #[error(transparent)]
    Agent(#[from] guest_kernel::Error),
    /// Files could not be copied, compared or applied.
    #[error("{0}")]
    Transfer(String),
    /// A mount's changes were not applied, as the host has changed the same files.
    #[error("{0}")]
    Conflict(String),
    /// A policy, a secret or the gateway is at fault.
    #[error(transparent)]
    Egress(#[from] egressd::Error),
    /// The guest is no longer running.
    #[error("{exit}{}{console}", if console.is_empty() { "" } else { "; its last words:\n" })]
    #[non_exhaustive]
    Stopped {
        /// Why the guest stopped.
        exit: vmm::Exit,
        /// The end of the guest's console, with control characters escaped.
        console: String,
    },
    /// An operation on the host failed.
    #[error("cannot {action}")]
    #[non_exhaustive]
    Host {
        /// What was tried.
        action: String,
        /// The host's error.
        source: io::Error,
    },
}

/// The errors by which Linux says that the host has run out of something.
#[cfg(feature = "cli")]
const EXHAUSTED: [Errno; 5] = [Errno::NOSPC, Errno::DQUOT, Errno::NOMEM, Errno::MFILE, Errno::NFILE];

#[cfg(feature = "cli")]
impl Error {
    /// Whether the host has run out of disk, memory or descriptors.
    pub(crate) fn is_exhaustion(&self) -> bool {
        let causes = std::iter::successors(Some(self as &dyn std::error::Error), |error| (*error).source());
        causes.filter_map(|cause| cause.downcast_ref::<io::Error>()).any(is_exhaustion_code)
    }
}

#[cfg(feature = "cli")]
pub(crate) fn is_exhaustion_code(error: &io::Error) -> bool {
    Errno::from_io_error(error).is_some_and(|code| EXHAUSTED.contains(&code))
}

impl From<vmm::Error> for Error {
    fn from(error: vmm::Error) -> Self {
        match error {
            vmm::Error::Config(why) => Self::Invalid(why),
            vmm::Error::Incompatible(why) => Self::Incompatible(why),
            vmm::Error::Snapshot(error) => Self::Snapshot(error),
            vmm::Error::Host { action, source, .. } => Self::Host { action, source },
            vmm::Error::Disk { path, source, .. } => {
                Self::Host { action: format!("use {} for a disk", path.display()), source }
            }
            other => Self::Vm(explain(&other)),
        }
    }
}

/// An error and all of its causes, on one line.
pub(crate) fn explain(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// Turns an I/O error into an [`Error::Host`] that says what was tried.
pub(crate) trait Doing<T>: Sized {
    /// The message is "cannot `action`".
    fn doing(self, action: &str) -> Result<T, Error>;

    /// The message is "cannot `verb` `path`".
    fn on(self, verb: &str, path: &Path) -> Result<T, Error> {
        self.doing(&format!("{verb} {}", path.display()))
    }
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, action: &str) -> Result<T, Error> {
        self.map_err(|source| Error::Host { action: action.to_owned(), source: source.into() })
    }
}
