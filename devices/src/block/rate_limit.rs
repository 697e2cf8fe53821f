//! Limits a disk's bytes a second.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

/// A disk may run this far ahead of its rate.
const BURST: Duration = Duration::from_millis(250);

pub(super) struct RateLimit {
    bytes_per_second: NonZeroU64,
    /// When the bytes charged so far would have been transferred at exactly the rate.
    paid_until: Instant,
}

impl RateLimit {
    pub fn new(bytes_per_second: NonZeroU64) -> Self {
        Self { bytes_per_second, paid_until: Instant::now() }
    }

    /// When the next request may start, or `None` if it may start now.
    pub fn blocked_until(&self) -> Option<Instant> {
        if self.paid_until > Instant::now() + BURST { Some(self.paid_until - BURST) } else { None }
    }

    pub fn charge(&mut self, bytes: usize) {
        let duration = Duration::from_nanos(bytes as u64 * 1_000_000_000 / self.bytes_per_second);
        self.paid_until = Instant::now().max(self.paid_until) + duration;
    }
}
