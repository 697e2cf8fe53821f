//! A token bucket that needs no timer.

use std::time::{Duration, Instant};

/// Limits how much is taken in a second.
#[derive(Debug)]
pub struct Rate {
    per_second: u64,
    burst: Duration,
    /// When the rate will have paid for everything taken so far.
    repaid_at: Instant,
}

impl Rate {
    /// Up to `burst` worth of the rate may be taken at once.
    pub fn new(per_second: u64, burst: Duration) -> Self {
        Self { per_second: per_second.max(1), burst, repaid_at: Instant::now() }
    }

    /// Takes `amount`, on credit if need be, and says how long to wait before taking more.
    pub fn take(&mut self, amount: usize, now: Instant) -> Duration {
        let cost = Duration::from_nanos((amount as u64).saturating_mul(1_000_000_000) / self.per_second);
        self.repaid_at = self.repaid_at.max(now) + cost;
        self.repaid_at.saturating_duration_since(now + self.burst)
    }

    /// Whether [`admit`](Self::admit) would succeed.
    pub fn has_token(&self, now: Instant) -> bool {
        self.repaid_at < now + self.burst
    }

    /// Takes one token, if the bucket has any.
    pub fn admit(&mut self, now: Instant) -> bool {
        let admitted = self.has_token(now);
        if admitted {
            self.take(1, now);
        }
        admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_free_and_the_rest_is_earned() {
        let second = Duration::from_secs(1);
        let mut rate = Rate::new(10, 2 * second);
        let now = Instant::now();
        assert_eq!((0..100).filter(|_| rate.admit(now)).count(), 20);
        assert_eq!((0..100).filter(|_| rate.admit(now + second)).count(), 10);
        assert_eq!(rate.take(30, now + second), 3 * second);
    }
}
