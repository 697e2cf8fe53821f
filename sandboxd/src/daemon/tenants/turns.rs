//! Keeps one tenant's calls from taking every CPU of a host that other tenants use too.
//!
//! The kernel shares the CPUs among threads, and so favours whoever makes the most calls at once. Here each tenant gets
//! only a few turns. A call that waits, and so leaves a CPU idle, gives its turn up. A call that finds a turn
//! free gets a head start on those that had to queue for theirs.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, SemaphorePermit, watch};
use tokio::time::timeout;

use super::threads::{ANONYMOUS, Lane};
use crate::daemon::tasks::cpu_count;
use crate::lock;

/// A tenant counts as using the host for this long after a call.
const PRESENCE: Duration = Duration::from_secs(600);
const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// On a host that is always busy, a call that waits must not hold up its tenant's other calls for ever.
const LONGEST_TURN: Duration = Duration::from_secs(5);
/// Long enough for a short command to finish.
const HEAD_START: Duration = Duration::from_millis(10);

struct Visit {
    tenant: String,
    time: Instant,
}

/// The last calls of the last two tenants that have called.
#[derive(Default)]
struct Visits {
    last: Option<Visit>,
    before: Option<Visit>,
}

impl Visits {
    fn add(&mut self, tenant: &str) {
        let time = Instant::now();
        match &mut self.last {
            Some(last) if last.tenant == tenant => last.time = time,
            _ => self.before = self.last.replace(Visit { tenant: tenant.into(), time }),
        }
    }

    fn has_other_than(&self, tenant: &str) -> bool {
        self.last
            .iter()
            .chain(&self.before)
            .any(|visit| visit.tenant != tenant && visit.time.elapsed() < PRESENCE)
    }
}

pub(crate) struct Turns {
    cpus: usize,
    visits: Mutex<Visits>,
    lanes: Mutex<BTreeMap<(String, Lane), Arc<Semaphore>>>,
    /// Has a receiver for each call that is within its head start. Nothing is ever sent.
    head_starts: watch::Sender<()>,
}

impl Turns {
    pub(super) fn new() -> Self {
        Self {
            cpus: cpu_count(),
            visits: Mutex::default(),
            lanes: Mutex::default(),
            head_starts: watch::Sender::new(()),
        }
    }

    /// Begins `work` when the tenant has a turn free. A tenant that has the host to itself never waits.
    pub(crate) async fn run<T>(&self, tenant: &str, lane: Lane, work: impl Future<Output = T>) -> T {
        let Some(turns) = self.turns_if_shared(tenant, lane) else { return work.await };
        let mut work = pin!(work);
        let turn = match turns.try_acquire() {
            Ok(turn) => {
                let _head_start = self.head_starts.subscribe();
                if let Ok(output) = timeout(HEAD_START, &mut work).await {
                    return output;
                }
                turn
            }
            Err(_) => self.queue_for(&turns).await,
        };
        tokio::select! {
            output = &mut work => return output,
            _ = timeout(LONGEST_TURN, self.wait_for_an_idle_cpu()) => drop(turn),
        }
        work.await
    }

    fn turns_if_shared(&self, tenant: &str, lane: Lane) -> Option<Arc<Semaphore>> {
        let mut visits = lock(&self.visits);
        if tenant != ANONYMOUS {
            visits.add(tenant);
        }
        if !visits.has_other_than(tenant) {
            return None;
        }
        drop(visits);
        let new_lane = || Arc::new(Semaphore::new(self.cpus.div_ceil(2)));
        Some(Arc::clone(lock(&self.lanes).entry((tenant.into(), lane)).or_insert_with(new_lane)))
    }

    async fn queue_for<'a>(&self, turns: &'a Semaphore) -> SemaphorePermit<'a> {
        let turn = turns.acquire().await.expect("nothing closes it");
        // With a limit, as head starts can follow one another for ever.
        let _ = timeout(HEAD_START, self.head_starts.closed()).await;
        turn
    }

    async fn wait_for_an_idle_cpu(&self) {
        loop {
            tokio::time::sleep(IDLE_CHECK_INTERVAL).await;
            // The count includes this thread.
            if runnable_threads().is_none_or(|count| count <= self.cpus) {
                return;
            }
        }
    }
}

fn runnable_threads() -> Option<usize> {
    // For example: 0.20 0.18 0.12 1/80 11206
    let load = std::fs::read_to_string("/proc/loadavg").ok()?;
    let (runnable, _total) = load.split(' ').nth(3)?.split_once('/')?;
    runnable.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn only_a_tenant_that_shares_the_host_waits_for_a_turn_and_not_for_ever() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let _context = runtime.enter();
        let turns = Turns { cpus: 2, ..Turns::new() };
        let begins_at_once = |tenant, lane| turns.run(tenant, lane, ready(())).now_or_never().is_some();
        let endless = || {
            let mut call = Box::pin(turns.run("busy", Lane::Changes, pending::<()>()));
            assert!((&mut call).now_or_never().is_none());
            call
        };

        let _alone = endless();
        assert!(begins_at_once(ANONYMOUS, Lane::Traffic));
        assert!(begins_at_once("busy", Lane::Changes));

        assert!(begins_at_once("other", Lane::Changes));
        let sharing = endless();
        assert!(!begins_at_once("busy", Lane::Changes));
        assert!(begins_at_once("busy", Lane::Traffic));
        assert!(begins_at_once("other", Lane::Changes));
        runtime.block_on(async {
            tokio::select! {
                () = sharing => unreachable!(),
                () = turns.run("busy", Lane::Changes, ready(())) => {}
            }
        });
    }

    #[test]
    fn a_call_that_had_to_queue_lets_one_that_did_not_finish_first() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        // Time passes only while the runtime is driven, and here it never is.
        let _context = runtime.enter();
        let turns = Turns { cpus: 2, ..Turns::new() };
        turns.run("other", Lane::Traffic, ready(())).now_or_never().unwrap();
        let begin = |tenant| {
            let mut call = Box::pin(turns.run(tenant, Lane::Traffic, pending::<()>()));
            assert!((&mut call).now_or_never().is_none());
            call
        };

        let first = begin("busy");
        let mut queued = Box::pin(turns.run("busy", Lane::Traffic, ready(())));
        assert!((&mut queued).now_or_never().is_none());
        let others = begin("other");
        drop(first);
        assert!((&mut queued).now_or_never().is_none());
        drop(others);
        assert!(queued.now_or_never().is_some());
    }
}
