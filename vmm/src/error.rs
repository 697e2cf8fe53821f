//! Why a VM could not be made or reached.

use std::io;
use std::path::PathBuf;

/// Why a VM could not be made or reached. A VM that stops is no error: see [`Exit`](crate::Exit).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is out of range or conflicts with another setting.
    #[error("{0}")]
    Config(String),
    /// The kernel cannot be booted.
    #[error("cannot boot the kernel {}: {reason}", path.display())]
    #[non_exhaustive]
    Kernel {
        /// The kernel's file.
        path: PathBuf,
        /// What is wrong with the file.
        reason: String,
    },
    /// A disk cannot be used.
    #[error("cannot use {} for a disk", path.display())]
    #[non_exhaustive]
    Disk {
        /// The image, or the scratch directory.
        path: PathBuf,
        /// Why the path cannot be used.
        source: io::Error,
    },
    /// A snapshot cannot be read or written.
    #[error(transparent)]
    Snapshot(#[from] crate::SnapshotError),
    /// This host, or this version, cannot run what a snapshot holds.
    #[error("cannot restore the snapshot: {0}")]
    Incompatible(String),
    /// A system call on the host failed.
    #[error("cannot {action}")]
    #[non_exhaustive]
    Host {
        /// What was tried.
        action: String,
        /// The error from the host.
        source: io::Error,
    },
    /// A thread could not be jailed, so no guest code ran.
    #[error("cannot jail the VM's threads")]
    Jail(#[source] Box<dyn std::error::Error + Send + Sync>),
    /// The VM is no longer running.
    #[error("the VM has stopped: {0}")]
    Stopped(crate::Exit),
    /// The guest did not answer in time.
    #[error("the guest did not connect to vsock port {port} in time")]
    #[non_exhaustive]
    Timeout {
        /// The port that was listened on.
        port: u32,
    },
}

/// Turns an error from the host into an [`Error::Host`], which reads "cannot {action}".
pub(crate) trait Doing<T> {
    fn doing(self, action: &str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, action: &str) -> Result<T, Error> {
        self.map_err(|source| Error::Host { action: action.to_owned(), source: source.into() })
    }
}
