//! How sandboxes pass from one daemon to the next: stored and loaded, or left running and adopted.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use super::Sandboxes;
use crate::daemon::database::Survive;
use crate::daemon::lifecycle::handle::Handle;
use crate::daemon::lifecycle::managed::Managed;
use crate::daemon::lifecycle::record::{SandboxRecord, not_found};
use crate::daemon::lifecycle::task;
use crate::daemon::refusal::{Kind, Result};
use crate::daemon::tasks::{blocking, cpu_count, for_each_at_most, for_each_sandbox};
use crate::lock;
use crate::worker::Adoption;

const CRASHED: &str = "the daemon or its host crashed";
const DETACH_TIMEOUT: Duration = Duration::from_secs(10);
/// For work that may wait on a guest, so that a few slow guests do not hold up all others.
const MANY_AT_ONCE: usize = 64;

impl Sandboxes {
    /// Removes what an earlier stay left of a sandbox that is about to be loaded from another host. It blocks.
    pub(in crate::daemon) fn clear_for_arrival(&self, id: &str) -> Result<()> {
        if self.handle(id).is_some() {
            return Err(Kind::LostRace.because("this host is still removing its last copy of the sandbox"));
        }
        let _ = std::fs::remove_dir_all(self.context.services.dir.join(id));
        Ok(())
    }

    /// Gives a stored sandbox its task. It may block, and no two callers may load the same sandbox at once.
    ///
    /// `crash` says why the sandbox's last daemon did not store it whole, if it did not.
    pub(in crate::daemon) fn load(
        &self,
        record: SandboxRecord,
        crash: Option<&str>,
        survive: Survive,
    ) -> Result<()> {
        self.give_task(record, |sandbox| sandbox.load(crash, survive))
    }

    /// Starts the task of a stored sandbox, unless `take_up` fails.
    fn give_task(
        &self,
        record: SandboxRecord,
        take_up: impl FnOnce(&mut Managed) -> Result<()>,
    ) -> Result<()> {
        let id = record.id.clone();
        let (handle, queue) = Handle::new(record);
        let mut sandbox = Managed::new(Arc::clone(&self.context), handle.clone());
        take_up(&mut sandbox)?;
        lock(&self.context.handles).insert(id, handle);
        tokio::spawn(task::run(sandbox, queue));
        Ok(())
    }

    /// Adopts each VM that a record names, and ends each other VM that an earlier daemon has left.
    ///
    /// After a failure the daemon must not start, since it would take a sandbox that still runs for a lost one.
    pub(in crate::daemon) async fn adopt_all(&self) -> Result<()> {
        let mut orphans = self.context.services.hypervisor.orphans()?;
        let mut ids = Vec::new();
        for record in self.stored_records().filter(|record| record.state.has_vm()) {
            if record.worker.as_ref().is_some_and(|worker| orphans.remove(worker)) {
                ids.push(record.id.clone());
            }
        }
        // A crash came before the record named such a worker, or after the record had let go of it.
        let end = |worker: String| {
            let hypervisor = Arc::clone(&self.context.services.hypervisor);
            blocking(move || hypervisor.end_orphan(&worker))
        };
        for_each_sandbox(orphans.into_iter().collect(), end).await;

        let adopt = |id: String| {
            let sandboxes = self.clone();
            blocking(move || sandboxes.adopt(&id))
        };
        let failures = for_each_at_most(MANY_AT_ONCE, ids, adopt).await;
        match failures.first() {
            Some(first) => {
                Err(first.kind.because(format!("cannot adopt {} running sandboxes: {first}", failures.len())))
            }
            None => Ok(()),
        }
    }

    /// A sandbox whose VM is gone goes back to its checkpoint. It blocks.
    fn adopt(&self, id: &str) -> Result<()> {
        let record = self.stored_records().get(id).ok_or_else(|| not_found(id))?;
        let Some(worker) = &record.worker else { return Ok(()) };
        self.give_task(SandboxRecord::clone(&record), |sandbox| match sandbox.adopt(worker)? {
            Adoption::Adopted(()) => Ok(()),
            Adoption::Gone(why) => {
                self.context.services.hypervisor.end_orphan(worker)?;
                sandbox.load(Some(&format!("{CRASHED}, and {why}")), Survive::DaemonCrash)
            }
        })
    }

    /// Loads every sandbox in the database that has no task yet. It blocks.
    pub(in crate::daemon) fn load_all(&self) -> Result<()> {
        for record in self.stored_records().all() {
            if self.handle(&record.id).is_none() {
                let crash = record.state.has_vm().then_some(CRASHED);
                self.load(SandboxRecord::clone(&record), crash, Survive::DaemonCrash)?;
            }
        }
        Ok(())
    }

    /// Brings back the sandboxes that a stop or a crash suspended. One that cannot be resumed stays suspended.
    pub(in crate::daemon) async fn revive_all(&self) {
        let waiting = self.all().into_iter().filter(|record| record.state.resume_as().is_some());
        self.run_on_each(cpu_count(), waiting.map(|record| record.id.clone()).collect(), Managed::revive)
            .await;
    }

    /// Suspends every sandbox, to be revived at the next start. Returns how many could not be suspended.
    pub(in crate::daemon) async fn stop(&self) -> usize {
        // No VM starts after this. One that has been admitted already has a task, and so is evacuated below.
        self.context.services.admission.stop();
        let ids: Vec<_> = lock(&self.context.handles).keys().cloned().collect();
        let mut left = self.run_on_each(MANY_AT_ONCE, ids.clone(), |sandbox| sandbox.evacuate()).await;
        // Each suspend frees descriptors and memory, with which a failed one may succeed if it has them to itself.
        while left > 0 {
            let failures = self.run_on_each(1, ids.clone(), |sandbox| sandbox.evacuate()).await;
            if failures >= left {
                break;
            }
            left = failures;
        }
        left
    }

    /// Call it when the daemon is about to serve. Until then no adopted sandbox times out.
    pub(in crate::daemon) async fn release_timeouts(&self) {
        let adopted = self.all().into_iter().filter(|record| record.state.has_vm());
        let ids = adopted.map(|record| record.id.clone()).collect();
        self.run_on_each(MANY_AT_ONCE, ids, Managed::release_timeout).await;
    }

    /// Lets the calls that are under way end, for a few seconds at most, and leaves the VMs to the next daemon.
    pub(in crate::daemon) async fn detach(&self) {
        self.context.services.admission.stop();
        let handles = self.handles();
        let idle = join_all(handles.iter().map(|handle| handle.call(|_| Ok(()))));
        // What is cut off is safe too, as after a crash.
        let _ = tokio::time::timeout(DETACH_TIMEOUT, idle).await;
    }

    /// Returns for how many sandboxes `operation` failed. A sandbox that has ended meanwhile is no failure.
    async fn run_on_each(
        &self,
        at_once: usize,
        ids: Vec<String>,
        operation: fn(&mut Managed) -> Result<()>,
    ) -> usize {
        let run = |id: String| {
            let handle = self.handle(&id);
            async move {
                if let Some(handle) = handle {
                    handle.call_unless_gone(operation).await?;
                }
                Ok(())
            }
        };
        for_each_at_most(at_once, ids, run).await.len()
    }
}
