//! Repeats a request whose failure may pass.

use std::time::Duration;

use crate::{Error, Result, refuse};

const ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);

pub(super) enum Failure {
    /// Another attempt might succeed.
    Transient(Error),
    Permanent(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Permanent(error)
    }
}

pub(super) type Attempt<T> = std::result::Result<T, Failure>;

/// The pause doubles after each transient failure.
pub(super) fn with_retries<T>(mut attempt: impl FnMut() -> Attempt<T>) -> Result<T> {
    let mut attempts = 0;
    let mut pause = FIRST_PAUSE;
    loop {
        attempts += 1;
        match attempt() {
            Ok(done) => return Ok(done),
            Err(Failure::Permanent(error)) => return Err(error),
            Err(Failure::Transient(error)) if attempts == ATTEMPTS => {
                return refuse(format!("{error} (tried {ATTEMPTS} times)"));
            }
            Err(Failure::Transient(_)) => {
                std::thread::sleep(pause);
                pause *= 2;
            }
        }
    }
}
