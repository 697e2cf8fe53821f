//! The bodies of ledger entries, and writes that race for an entry.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::daemon::refusal::{Kind, Result};

const MAX_ATTEMPTS: usize = 8;

pub(super) fn parse_body<T: DeserializeOwned>(body: &Value) -> Result<T> {
    // The parser's message could quote a secret.
    T::deserialize(body)
        .map_err(|_| Kind::Internal.because("a shared record is malformed, or from a later release"))
}

pub(super) fn to_body(record: &impl Serialize) -> Result<Value> {
    serde_json::to_value(record).map_err(|_| Kind::Internal.because("cannot encode a record"))
}

fn lost_race<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().is_err_and(|refusal| refusal.kind == Kind::LostRace)
}

/// Repeats `attempt`, a few times, while another node changes the same entry first.
pub(super) async fn retry_lost_races<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    for _ in 1..MAX_ATTEMPTS {
        let outcome = attempt().await;
        if !lost_race(&outcome) {
            return outcome;
        }
    }
    attempt().await
}

/// [`retry_lost_races`] for an attempt that blocks.
pub(super) fn retry_lost_races_blocking<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 1..MAX_ATTEMPTS {
        let outcome = attempt();
        if !lost_race(&outcome) {
            return outcome;
        }
    }
    attempt()
}
