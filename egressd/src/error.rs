use std::io;
use std::path::PathBuf;

/// What can go wrong in setting a gateway up. No message holds a secret's value.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Something that the caller wrote cannot be used.
    #[error("invalid {what}: {advice}")]
    #[non_exhaustive]
    Invalid {
        /// The kind of thing, and its text or name.
        what: String,
        /// What is wrong, and what to write instead.
        advice: String,
    },
    /// A file could not be read or written.
    #[error("cannot use {}; check its directory and permissions", path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// The system's error.
        source: io::Error,
    },
    /// A key or certificate could not be made.
    #[error("cannot make a certificate: {0}")]
    Certificate(String),
    /// The kernel gave no random bytes.
    #[error("cannot get random bytes; allow this process the getrandom call")]
    Random,
}

impl Error {
    pub(crate) fn invalid(kind: &str, text: &str, advice: impl Into<String>) -> Self {
        Self::Invalid { what: format!("{kind} {text:?}"), advice: advice.into() }
    }
}
