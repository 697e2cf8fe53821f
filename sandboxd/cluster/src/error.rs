//! Why shared state could not be read or changed.

/// The result of a call to the store or the Kubernetes API server.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why shared state could not be read or changed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The entry has changed since it was read.
    #[error("another node changed it at the same time")]
    Conflict,
    /// The call may succeed later. A write may have taken effect despite this error.
    #[error("{0}")]
    Unavailable(String),
    /// A setting is wrong, or a record is too large.
    #[error("{0}")]
    Invalid(String),
    /// The stored data is damaged, in a newer format, or sealed with another key.
    #[error("{0}")]
    Unreadable(String),
}

/// An error's message, followed by each of its sources that the message does not already quote.
pub(crate) fn explain(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for source in std::iter::successors(error.source(), |error| error.source()) {
        let source = source.to_string();
        if !text.contains(&source) {
            text = format!("{text}: {source}");
        }
    }
    text
}
