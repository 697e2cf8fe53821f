//! Why something shared could not be read or changed.

/// The result of a call to a shared service.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something shared could not be read or changed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The entry is no longer as it was read.
    #[error("another node changed it at the same time")]
    Conflict,
    /// It may work later. A write may have taken effect all the same.
    #[error("{0}")]
    Unavailable(String),
    /// A setting or a size is at fault.
    #[error("{0}")]
    Invalid(String),
    /// What is stored is damaged, newer, or sealed with another key.
    #[error("{0}")]
    Unreadable(String),
}

/// An error and those of its causes that it does not already quote.
pub(crate) fn explain(error: &dyn std::error::Error) -> String {
    std::iter::successors(error.source(), |error| error.source()).fold(error.to_string(), |text, cause| {
        let cause = cause.to_string();
        if text.contains(&cause) { text } else { format!("{text}: {cause}") }
    })
}
