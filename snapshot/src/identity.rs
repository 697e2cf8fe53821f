//! Tells one open file from another.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

/// The kernel's identity of a file or a socket. It is unique for as long as the file exists.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileId {
    device: u64,
    inode: u64,
}

impl FileId {
    pub fn of(file: &File) -> io::Result<Self> {
        Ok(Self::from(&file.metadata()?))
    }

    /// A new descriptor of the one among `files` that has this identity.
    pub fn find(self, files: &[File]) -> io::Result<File> {
        for file in files {
            if Self::of(file)? == self {
                return file.try_clone();
            }
        }
        Err(io::Error::new(io::ErrorKind::NotFound, "it is not among the files that were handed over"))
    }
}

impl From<&std::fs::Metadata> for FileId {
    fn from(metadata: &std::fs::Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino() }
    }
}
