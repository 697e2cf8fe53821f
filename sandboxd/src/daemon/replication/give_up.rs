//! Ends a batch of work early, when the rest of it could not succeed either.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use crate::daemon::refusal::{Kind, Refusal, Result};

/// Begins no more work after a deadline, or once a service that all of the work needs has failed.
pub(super) struct GiveUp {
    deadline: Option<Instant>,
    outage: OnceLock<Refusal>,
}

impl GiveUp {
    pub(super) fn after(timeout: Option<Duration>) -> Self {
        Self { deadline: timeout.map(|timeout| Instant::now() + timeout), outage: OnceLock::new() }
    }

    pub(super) async fn attempt(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        if let Some(outage) = self.outage.get() {
            return Err(outage.clone());
        }
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Err(Kind::Outage.because("there was no time for it"));
        }
        let outcome = work.await;
        if let Err(error) = &outcome
            && error.kind == Kind::Outage
        {
            self.outage.get_or_init(|| error.clone());
        }
        outcome
    }
}
