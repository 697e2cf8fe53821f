//! Why the daemon did not do what a caller asked.

use crate::{Error, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Invalid,
    Unauthenticated,
    Forbidden,
    NotFound,
    Conflict,
    /// Another node changed the same entry of the ledger.
    Opposed,
    /// The tenant's share is used up.
    Quota,
    /// The host's is.
    Capacity,
    /// The store or the cluster cannot do it just now.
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
}

pub(crate) type Result<T> = std::result::Result<T, Refusal>;

impl Kind {
    pub(crate) fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { kind: self, message: message.into() }
    }

    pub(crate) fn unless(self, holds: bool, message: impl FnOnce() -> String) -> Result<()> {
        if holds { Ok(()) } else { Err(self.because(message())) }
    }
}

pub(crate) fn unsupported(what: &str) -> Refusal {
    Kind::Unsupported.because(format!("sandboxd does not offer {what}"))
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        let code = causes.filter_map(|cause| cause.downcast_ref::<std::io::Error>()?.raw_os_error()).next();
        use rustix::io::Errno;
        let exhausted =
            [Errno::NOSPC, Errno::DQUOT, Errno::NOMEM, Errno::MFILE, Errno::NFILE].map(Errno::raw_os_error);
        let kind = match &error {
            _ if code.is_some_and(|code| exhausted.contains(&code)) => Kind::Capacity,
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

impl From<rusqlite::Error> for Refusal {
    fn from(error: rusqlite::Error) -> Self {
        let full = error.sqlite_error_code() == Some(rusqlite::ErrorCode::DiskFull);
        if full { Kind::Capacity } else { Kind::Internal }
            .because(format!("cannot use the database: {error}"))
    }
}

impl From<cluster::Error> for Refusal {
    fn from(error: cluster::Error) -> Self {
        match error {
            cluster::Error::Conflict => Kind::Opposed,
            cluster::Error::Unavailable(_) => Kind::Outage,
            cluster::Error::Invalid(_) => Kind::Invalid,
            cluster::Error::Unreadable(_) => Kind::Internal,
        }
        .because(error.to_string())
    }
}

impl From<cluster::Undelivered> for Refusal {
    fn from(error: cluster::Undelivered) -> Self {
        Kind::Unreachable.because(error.to_string())
    }
}
