//! Why a snapshot cannot be read or written.

use std::io;
use std::path::{Path, PathBuf};

/// Why a snapshot cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says it")]
pub enum Error {
    #[error("the snapshot's file {} is truncated", .0.display())]
    Truncated(PathBuf),
    #[error("the snapshot's file {} is corrupt: {fault}", path.display())]
    #[non_exhaustive]
    Corrupt { path: PathBuf, fault: &'static str },
    #[error("the snapshot's file {} has the newer format {version}; upgrade to read it", path.display())]
    #[non_exhaustive]
    Newer { path: PathBuf, version: u32 },
    #[error("{} already exists, and a snapshot is never overwritten", .0.display())]
    Exists(PathBuf),
    #[error("cannot use {} for a snapshot", path.display())]
    #[non_exhaustive]
    Io { path: PathBuf, source: io::Error },
}

pub(crate) fn corrupt(path: &Path, fault: &'static str) -> Error {
    Error::Corrupt { path: path.to_owned(), fault }
}

/// Names the file behind an error from the host.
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
