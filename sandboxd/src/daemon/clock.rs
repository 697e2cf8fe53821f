//! The daemon's times: milliseconds since 1970, by the wall clock.

use std::time::SystemTime;

pub(crate) fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis().try_into().unwrap_or(i64::MAX)
}

/// The time `seconds` from now.
pub(super) fn after(seconds: u32) -> i64 {
    now() + millis(seconds)
}

pub(super) fn millis(seconds: u32) -> i64 {
    i64::from(seconds) * 1000
}
