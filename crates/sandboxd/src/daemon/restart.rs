//! The daemon's own stop and start, and clearing up after a crash.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::lifecycle::WOKEN_SECONDS;
use super::refusal::Result;
use super::store::Survive;
use super::{Daemon, SandboxRecord, State, now};
use crate::cache::remove_all_but;
use crate::lock;

/// Does `work` for each on a few threads, and returns how many failed.
fn in_parallel(
    records: Vec<Arc<SandboxRecord>>,
    work: impl Fn(&SandboxRecord) -> Result<()> + Sync,
) -> usize {
    let (waiting, failures) = (Mutex::new(records), AtomicUsize::new(0));
    let next = || lock(&waiting).pop();
    let runtime = tokio::runtime::Handle::current();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                let _context = runtime.enter();
                for record in std::iter::from_fn(next) {
                    if let Err(error) = work(&record) {
                        tracing::error!(sandbox = record.id, %error, "failed");
                        failures.fetch_add(1, Ordering::Relaxed);
                    }
                }
            });
        }
    });
    failures.into_inner()
}

impl Daemon {
    /// Suspends every sandbox, to be resumed at the next start. Returns how many could not be.
    pub(crate) fn stop(&self) -> usize {
        self.stopping.store(true, Ordering::SeqCst);
        while lock(&self.starting).values().any(|claim| !claim.is_build) {
            std::thread::sleep(Duration::from_millis(10));
        }
        in_parallel(self.sandboxes.filter(SandboxRecord::in_memory), |found| {
            let suspended = self.operate(&found.tenant, &found.id, |record, live| {
                if record.in_memory() {
                    self.suspend_locked(&record, live, Some(record.state))
                } else {
                    Ok(())
                }
            });
            suspended.or_else(|error| self.sandboxes.get(&found.id).map_or(Ok(()), |_| Err(error)))
        })
    }

    /// Brings back what was running. One that cannot be resumed stays suspended.
    pub(super) fn recover(&self) -> Result<()> {
        for record in self.sandboxes.filter(SandboxRecord::in_memory) {
            if self.mourn(&record.id, "the daemon or its host crashed".into())?.state == State::Suspended {
                self.sandboxes.update(&record.id, Survive::DaemonCrash, |crashed| {
                    crashed.resume_as = Some(record.state);
                    crashed.ends = crashed.ends.max(crashed.suspended + i64::from(WOKEN_SECONDS) * 1000);
                })?;
            }
        }
        for record in self.sandboxes.filter(|_| true) {
            self.audit.open(&record.id);
            if record.resume_as.is_some() {
                // The time that the daemon was down does not count against it.
                self.sandboxes.update(&record.id, Survive::DaemonCrash, |record| {
                    (record.ends, record.suspended) =
                        (record.ends + (now() - record.suspended).max(0), now());
                })?;
            }
            self.supervise(&record.id, Arc::default());
        }
        self.remove_strays();
        in_parallel(self.sandboxes.filter(|record| record.resume_as.is_some()), |record| {
            self.resume(&record.tenant, &record.id, 0)?;
            if record.resume_as == Some(State::Paused) {
                self.pause(&record.tenant, &record.id)
            } else {
                Ok(())
            }
        });
        Ok(())
    }

    /// Forgets the lost sandboxes, and removes what no record names. Returns how many of each.
    pub(crate) fn collect_garbage(&self) -> Result<(usize, usize)> {
        let lost = self.sandboxes.filter(|record| record.state == State::Lost);
        let forgotten = lost.iter().filter(|record| self.kill(&record.tenant, &record.id).is_ok()).count();
        Ok((forgotten, self.remove_strays() + self.prune_templates()?))
    }

    fn remove_strays(&self) -> usize {
        let mut removed = {
            let _alone = self.collecting.write();
            remove_all_but(&self.dir.join("snapshots"), |name| self.snapshots.get(name).is_some())
        };
        removed += remove_all_but(&self.dir.join("sandboxes"), |name| self.sandboxes.get(name).is_some());
        for found in self.sandboxes.filter(|_| true) {
            let Ok(live) = self.live(&found.id) else { continue };
            let _alone = lock(&live.operation);
            let kept = self.sandboxes.get(&found.id).and_then(|record| Some(record.stored?.to_string()));
            removed += remove_all_but(&self.sandbox_dir(&found.id), |name| Some(name) == kept.as_deref());
        }
        removed
    }
}
