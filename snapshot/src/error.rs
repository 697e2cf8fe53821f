//! Why a snapshot cannot be read or written.

use std::io;
use std::path::{Path, PathBuf};

/// Why a snapshot cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// This file ends too soon.
    #[error("the snapshot's file {} is truncated", .0.display())]
    Truncated(PathBuf),
    /// A file is not as it was written.
    #[error("the snapshot's file {} is corrupt: {fault}", path.display())]
    #[non_exhaustive]
    Corrupt {
        /// The file.
        path: PathBuf,
        /// What is wrong with the file.
        fault: String,
    },
    /// A later release wrote the file, in a format that this release cannot read.
    #[error("the snapshot's file {} has the newer format {version}; upgrade to read it", path.display())]
    #[non_exhaustive]
    Newer {
        /// The file.
        path: PathBuf,
        /// The version of the file's format.
        version: u32,
    },
    /// The snapshot's path already exists, or another snapshot is being written to it.
    #[error("{} already exists, and a snapshot is never overwritten", .0.display())]
    Exists(PathBuf),
    /// A read or a write failed.
    #[error("cannot use {} for a snapshot", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or directory.
        path: PathBuf,
        /// The error from the host.
        source: io::Error,
    },
}

pub(crate) fn corrupt(path: &Path, fault: &str) -> Error {
    Error::Corrupt { path: path.to_owned(), fault: fault.into() }
}

/// Turns an I/O error into an [`Error`] that names the file.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T, Error> {
        self.map_err(|source| match source.into() {
            source if source.kind() == io::ErrorKind::UnexpectedEof => Error::Truncated(path.to_owned()),
            source => Error::Io { path: path.to_owned(), source },
        })
    }
}
