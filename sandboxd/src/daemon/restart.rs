//! The daemon's own stop, and its start after a stop or a crash.

use std::fmt::Display;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::refusal::{Refusal, Result};
use super::store::Survive;
use super::{Daemon, SandboxRecord, State};
use crate::lock;

/// Does `work` for each on a few threads, and returns the failures.
pub(super) fn in_parallel<T: Display + Send + Sync>(
    records: Vec<Arc<T>>,
    work: impl Fn(&T) -> Result<()> + Sync,
) -> Vec<Refusal> {
    let (waiting, failures) = (Mutex::new(records), Mutex::new(Vec::new()));
    let next = || lock(&waiting).pop();
    let runtime = tokio::runtime::Handle::current();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                let _context = runtime.enter();
                for record in std::iter::from_fn(next) {
                    if let Err(error) = work(&record) {
                        tracing::error!(sandbox = %record, %error, "failed");
                        lock(&failures).push(error);
                    }
                }
            });
        }
    });
    failures.into_inner().unwrap_or_default()
}

impl Daemon {
    /// Suspends every sandbox, to be resumed at the next start. Returns how many could not be.
    pub(crate) fn stop(&self) -> usize {
        self.stopping.store(true, Ordering::SeqCst);
        while lock(&self.starting).values().any(|claim| !claim.is_build) {
            std::thread::sleep(Duration::from_millis(10));
        }
        let failures = in_parallel(self.sandboxes.filter(SandboxRecord::in_memory), |found| {
            let suspended = self.suspend_for_now(&found.tenant, &found.id);
            suspended.or_else(|error| self.sandboxes.get(&found.id).map_or(Ok(()), |_| Err(error)))
        });
        self.take_leave();
        failures.len()
    }

    /// Suspends it, if it is in memory, with a note of the state to come back in.
    pub(super) fn suspend_for_now(&self, tenant: &str, id: &str) -> Result<()> {
        self.operate(tenant, id, |record, live| {
            if record.in_memory() { self.suspend_locked(&record, live, Some(record.state)) } else { Ok(()) }
        })
    }

    pub(super) fn bring_back(&self, record: &SandboxRecord) -> Result<()> {
        let (_, was_woken) = self.resume(&record.tenant, &record.id, 0)?;
        if was_woken && record.resume_as == Some(State::Paused) {
            self.pause(&record.tenant, &record.id)
        } else {
            Ok(())
        }
    }

    /// Brings back what was running. One that cannot be resumed stays suspended.
    pub(super) fn recover(&self) -> Result<()> {
        for record in self.sandboxes.filter(|_| true) {
            if self.removals.get(&record.id).is_some() {
                self.sandboxes.remove(&record.id, Survive::DaemonCrash)?;
                continue;
            }
            if record.in_memory() || record.resume_as.is_some() {
                self.sandboxes.update(&record.id, Survive::DaemonCrash, |record| {
                    if record.in_memory() {
                        tracing::warn!(sandbox = record.id, "its VM ended with the daemon");
                        record.outlive_crash("the daemon or its host crashed");
                    }
                    record.skip_downtime();
                })?;
            }
            self.audit.open(&record.id);
            self.supervise(&record.id, Arc::default());
        }
        self.remove_strays();
        in_parallel(self.sandboxes.filter(|record| record.resume_as.is_some()), |record| {
            self.bring_back(record)
        });
        Ok(())
    }
}
