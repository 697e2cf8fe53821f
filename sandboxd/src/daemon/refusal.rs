//! Why the daemon did not do what a caller asked.

use std::io;

use rusqlite::ErrorCode;

use crate::error::is_exhaustion_code;
use crate::{Error, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Invalid,
    Unauthenticated,
    Forbidden,
    NotFound,
    Conflict,
    /// Another node changed the same entry of the ledger first. Another try may succeed.
    LostRace,
    /// The tenant's quota is used up.
    Quota,
    /// Too many calls wait already. The same call may succeed a moment later.
    Busy,
    /// The host is short of memory, disk or descriptors.
    Capacity,
    /// The object store or the cluster is unavailable.
    Outage,
    Unsupported,
    /// The guest is gone, or does not answer.
    Unreachable,
    Deadline,
    GuestDiskFull,
    Internal,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Refusal {
    pub kind: Kind,
    pub message: String,
    /// What E2B's services say in the same case. SDKs and frameworks branch on these words, so the API puts them first.
    e2b_words: Option<String>,
}

impl Refusal {
    pub(crate) fn in_e2b_words(self, words: impl Into<String>) -> Self {
        Self { e2b_words: Some(words.into()), ..self }
    }

    /// E2B's words, if there are any, and then ours.
    pub(crate) fn full_message(&self) -> String {
        match &self.e2b_words {
            Some(words) => format!("{words}: {}", self.message),
            None => self.message.clone(),
        }
    }
}

pub(crate) type Result<T> = std::result::Result<T, Refusal>;

impl Kind {
    pub(crate) fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { kind: self, message: message.into(), e2b_words: None }
    }
}

pub(crate) fn unsupported(what: &str) -> Refusal {
    Kind::Unsupported.because(format!("sandboxd does not offer {what}"))
}

pub(super) fn panicked() -> Refusal {
    Kind::Internal.because("the daemon failed; its log says more")
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let kind = match &error {
            _ if error.is_exhaustion() => Kind::Capacity,
            Error::Invalid(_) | Error::Image(_) | Error::Egress(_) => Kind::Invalid,
            Error::NotFound(_) => Kind::NotFound,
            Error::Incompatible(_) => Kind::Conflict,
            Error::Agent(_) | Error::Stopped { .. } => Kind::Unreachable,
            _ => Kind::Internal,
        };
        kind.because(text::explain(&error))
    }
}

impl From<egressd::Error> for Refusal {
    fn from(error: egressd::Error) -> Self {
        Error::from(error).into()
    }
}

impl From<snapshot::Error> for Refusal {
    fn from(error: snapshot::Error) -> Self {
        Error::from(error).into()
    }
}

/// The conversion must directly follow the call that failed, as it reads the thread's `errno`.
impl From<rusqlite::Error> for Refusal {
    fn from(error: rusqlite::Error) -> Self {
        // SQLite's own codes tell only a write's ENOSPC from other failures. `sqlite3_system_errno` is this value too.
        let cause = io::Error::last_os_error();
        let message = format!("cannot use the database: {error}");
        match error.sqlite_error_code() {
            Some(ErrorCode::DiskFull) => Kind::Capacity.because(message),
            Some(ErrorCode::SystemIoFailure | ErrorCode::CannotOpen) if is_exhaustion_code(&cause) => {
                Kind::Capacity.because(format!("{message}: {cause}"))
            }
            _ => Kind::Internal.because(message),
        }
    }
}

impl From<cluster::Error> for Refusal {
    fn from(error: cluster::Error) -> Self {
        let kind = match error {
            cluster::Error::Conflict => Kind::LostRace,
            cluster::Error::Unavailable(_) => Kind::Outage,
            cluster::Error::Invalid(_) => Kind::Invalid,
            cluster::Error::Unreadable(_) => Kind::Internal,
        };
        kind.because(error.to_string())
    }
}

impl From<cluster::Undelivered> for Refusal {
    fn from(error: cluster::Undelivered) -> Self {
        Kind::Unreachable.because(error.to_string())
    }
}
