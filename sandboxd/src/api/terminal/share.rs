//! Limits each tenant's terminals: how many are open, and how much of a CPU their screens take.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::daemon::{Kind, Result};
use crate::lock;

const MAX_TERMINALS: usize = 32;
/// After this much work, a tenant's screens rest for as long. So together they take at most half a CPU.
const WORK_BEFORE_REST: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(in crate::api) struct Shares {
    by_tenant: Mutex<BTreeMap<String, Arc<TenantShare>>>,
}

struct TenantShare {
    terminals: Arc<Semaphore>,
    work_since_rest: tokio::sync::Mutex<Duration>,
}

/// Counts as an open terminal until it is dropped.
pub(super) struct Share {
    tenant: Arc<TenantShare>,
    _open: OwnedSemaphorePermit,
}

impl Shares {
    pub(super) fn take(&self, tenant: &str) -> Result<Share> {
        let new = || {
            let terminals = Arc::new(Semaphore::new(MAX_TERMINALS));
            Arc::new(TenantShare { terminals, work_since_rest: tokio::sync::Mutex::default() })
        };
        let tenant = Arc::clone(lock(&self.by_tenant).entry(tenant.into()).or_insert_with(new));
        let Ok(permit) = Arc::clone(&tenant.terminals).try_acquire_owned() else {
            return Err(
                Kind::Busy.because(format!("this tenant has {MAX_TERMINALS} terminals open; close one"))
            );
        };
        Ok(Share { tenant, _open: permit })
    }
}

impl Share {
    /// Does one short step of work on a screen. A few bytes from a guest can ask for milliseconds of it.
    pub(super) async fn work<T>(&self, step: impl FnOnce() -> T) -> T {
        let mut work_since_rest = self.tenant.work_since_rest.lock().await;
        if *work_since_rest >= WORK_BEFORE_REST {
            tokio::time::sleep(std::mem::take(&mut *work_since_rest)).await;
        }
        let start = Instant::now();
        let outcome = step();
        *work_since_rest += start.elapsed();
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_with_all_its_terminals_open_takes_none_of_anothers() {
        let shares = Shares::default();
        let mut open = Vec::from_iter((0..MAX_TERMINALS).map(|_| shares.take("a").unwrap()));
        assert!(shares.take("a").is_err());
        assert!(shares.take("b").is_ok());
        open.pop();
        assert!(shares.take("a").is_ok());
    }
}
