//! Limits the calls of each tenant and key, the failed authentications from each address, and anonymous calls.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};
use std::num::NonZeroU64;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use egressd::Rate;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::keys::Key;
use super::quotas::QuotaTable;
use crate::daemon::refusal::{Kind, Refusal, Result};
use crate::lock;

/// The calls of one tenant that may be under way at once.
const MAX_CALLS: usize = 4096;
/// A key may use this much of its rate at once.
const KEY_BURST: Duration = Duration::from_secs(2);
const FAILURES_PER_SECOND: u64 = 10;
const FAILURE_BURST: Duration = Duration::from_secs(10);
const ANONYMOUS_PER_SECOND: u64 = 20;
const ANONYMOUS_BURST: Duration = Duration::from_secs(5);
/// Short enough for any health probe, and long enough that a client which repeats its call at once costs little.
const ANONYMOUS_DELAY: Duration = Duration::from_millis(100);
/// Beyond this many keys or addresses, all start afresh.
const MAX_TRACKED: usize = 65_536;

struct KeyRate {
    per_second: NonZeroU64,
    bucket: Rate,
}

pub(crate) struct Calls {
    quotas: Arc<QuotaTable>,
    /// By tenant.
    under_way: Mutex<BTreeMap<String, Arc<Semaphore>>>,
    /// By the key's id.
    rates: Mutex<BTreeMap<String, KeyRate>>,
    failures: Mutex<BTreeMap<IpAddr, Rate>>,
    anonymous: Mutex<Rate>,
}

impl Calls {
    pub(super) fn new(quotas: Arc<QuotaTable>) -> Self {
        Self {
            quotas,
            under_way: Mutex::default(),
            rates: Mutex::default(),
            failures: Mutex::default(),
            anonymous: Mutex::new(Rate::new(ANONYMOUS_PER_SECOND, ANONYMOUS_BURST)),
        }
    }

    /// The call is under way until the permit is dropped.
    pub(crate) fn admit(&self, key: &Key) -> Result<OwnedSemaphorePermit> {
        if let Some(per_second) = self.quotas.of(&key.tenant).rate {
            self.check_rate(key, per_second)?;
        }
        let new_queue = || Arc::new(Semaphore::new(MAX_CALLS));
        let queue = Arc::clone(lock(&self.under_way).entry(key.tenant.clone()).or_insert_with(new_queue));
        queue.try_acquire_owned().map_err(|_| {
            Kind::Busy
                .because(format!("{MAX_CALLS} calls of this tenant are under way already; try again later"))
        })
    }

    fn check_rate(&self, key: &Key, per_second: NonZeroU64) -> Result<()> {
        let full = || KeyRate { per_second, bucket: Rate::new(per_second.get(), KEY_BURST) };
        let mut rates = lock(&self.rates);
        if rates.len() >= MAX_TRACKED {
            rates.clear();
        }
        let rate = rates.entry(key.id.clone()).or_insert_with(full);
        if rate.per_second != per_second {
            *rate = full();
        }
        if !rate.bucket.admit(Instant::now()) {
            let why = format!("this key may make {per_second} calls a second; try again later");
            return Err(Kind::Busy.because(why));
        }
        Ok(())
    }

    /// Delays a call that shows no key or token, if there are many such calls. It never refuses.
    pub(crate) async fn pace_anonymous(&self) {
        let is_within_rate = lock(&self.anonymous).admit(Instant::now());
        if !is_within_rate {
            tokio::time::sleep(ANONYMOUS_DELAY).await;
        }
    }

    /// Refuses an address that has used up its failures.
    pub(crate) fn check_failures(&self, address: IpAddr) -> Result<()> {
        match lock(&self.failures).get(&network_of(address)) {
            Some(bucket) if !bucket.has_token(Instant::now()) => Err(too_many_failures()),
            _ => Ok(()),
        }
    }

    /// Counts a failed authentication, and refuses an address that has used up its failures.
    pub(crate) fn count_failure(&self, address: IpAddr) -> Result<()> {
        let mut failures = lock(&self.failures);
        if failures.len() >= MAX_TRACKED {
            failures.clear();
        }
        let full = || Rate::new(FAILURES_PER_SECOND, FAILURE_BURST);
        if !failures.entry(network_of(address)).or_insert_with(full).admit(Instant::now()) {
            return Err(too_many_failures());
        }
        Ok(())
    }
}

fn too_many_failures() -> Refusal {
    Kind::Busy.because("too many calls from this address had a wrong API key; try again later")
}

/// One IPv6 host has a whole /64 to choose from.
fn network_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        v4 => v4,
    }
}
