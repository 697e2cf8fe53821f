//! All the sandboxes of this host, and the calls that callers make on them.

use std::sync::{Arc, Weak};

use super::context::{Context, Services};
use super::egress::Egress;
use super::handle::{Handle, Reply};
use super::hooks::{Fence, Listener};
use super::managed::Managed;
use super::record::{Ingress, SandboxRecord, WAKE_SECONDS, not_found};
use super::state::{Cause, ResumeAs, State};
use super::task;
use super::vm::{GuestSetup, Origin, Vm};
use crate::daemon::clock;
use crate::daemon::database::{Survive, Table};
use crate::daemon::refusal::{Kind, Result};
use crate::daemon::tasks::{blocking, for_each_sandbox, to_completion};
use crate::files::remove_all_but;
use crate::{Snapshot, lock, random};

const MAX_FORKS: u32 = 100;

/// The answer to a resume.
pub(crate) struct Resumed {
    pub record: Arc<SandboxRecord>,
    pub was_running: bool,
}

/// A sandbox at the moment of a fork.
struct Parent {
    record: Arc<SandboxRecord>,
    snapshot: Snapshot,
}

#[derive(Clone)]
pub(crate) struct Sandboxes {
    context: Arc<Context>,
}

/// Finding sandboxes.
impl Sandboxes {
    pub(crate) fn get(&self, id: &str) -> Option<Arc<SandboxRecord>> {
        Some(self.handle(id)?.record()).filter(|record| record.state.is_listed())
    }

    /// The sandboxes of all tenants, the lost ones too.
    pub(crate) fn all(&self) -> Vec<Arc<SandboxRecord>> {
        let handles = lock(&self.context.handles);
        handles.values().map(Handle::record).filter(|record| record.state.is_listed()).collect()
    }

    /// Refuses a lost sandbox. Another tenant's sandbox is one that does not exist.
    pub(crate) fn find(&self, tenant: &str, id: &str) -> Result<Arc<SandboxRecord>> {
        let record = self.tenants_handle(tenant, id)?.record();
        if !record.state.is_usable() {
            return Err(record.refusal());
        }
        Ok(record)
    }

    /// Also finds a sandbox that is still starting, or is being removed.
    pub(in crate::daemon) fn handle(&self, id: &str) -> Option<Handle> {
        lock(&self.context.handles).get(id).cloned()
    }

    pub(in crate::daemon) fn handles(&self) -> Vec<Handle> {
        lock(&self.context.handles).values().cloned().collect()
    }

    fn tenants_handle(&self, tenant: &str, id: &str) -> Result<Handle> {
        self.handle(id).filter(|handle| handle.record().tenant == tenant).ok_or_else(|| not_found(id))
    }
}

fn unless_lost<T>(
    operation: impl FnOnce(&mut Managed) -> Result<T>,
) -> impl FnOnce(&mut Managed) -> Result<T> {
    move |sandbox| {
        let record = sandbox.record();
        if !record.state.is_usable() {
            return Err(record.refusal());
        }
        operation(sandbox)
    }
}

/// A tenant's calls.
impl Sandboxes {
    /// Runs `operation` in the task of a tenant's sandbox, unless the sandbox is lost by then.
    pub(in crate::daemon) async fn call<T: Send + 'static>(
        &self,
        tenant: &str,
        id: &str,
        operation: impl FnOnce(&mut Managed) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.tenants_handle(tenant, id)?.call_unless_busy(unless_lost(operation)).await
    }

    pub(crate) async fn pause(&self, tenant: &str, id: &str) -> Result<()> {
        self.call(tenant, id, |sandbox| sandbox.pause()).await
    }

    pub(crate) async fn suspend(&self, tenant: &str, id: &str) -> Result<()> {
        self.call(tenant, id, |sandbox| sandbox.suspend(Cause::Suspend)).await
    }

    pub(crate) async fn checkpoint(&self, tenant: &str, id: &str) -> Result<()> {
        self.call(tenant, id, Managed::checkpoint).await
    }

    /// Makes the sandbox run for at least `seconds` more.
    pub(crate) async fn resume(&self, tenant: &str, id: &str, seconds: u32) -> Result<Resumed> {
        let resume = move |sandbox: &mut Managed| {
            let was_running = sandbox.record().state.is_running();
            Ok(Resumed { record: sandbox.resume(seconds)?, was_running })
        };
        self.call(tenant, id, resume).await
    }

    /// Also removes a lost sandbox. A kill is never refused for a full queue.
    pub(crate) async fn kill(&self, tenant: &str, id: &str) -> Result<()> {
        let handle = self.tenants_handle(tenant, id)?;
        to_completion(async move { handle.call(|sandbox| sandbox.kill(Cause::Kill)).await }).await
    }

    pub(crate) async fn set_timeout(&self, tenant: &str, id: &str, seconds: u32) -> Result<()> {
        let change = move |record: &mut SandboxRecord| record.ends = clock::after(seconds);
        self.call(tenant, id, move |sandbox| sandbox.amend(sandbox.record().durability(), change)).await
    }

    pub(crate) async fn set_retention(&self, tenant: &str, id: &str, seconds: Option<u32>) -> Result<()> {
        let change = move |record: &mut SandboxRecord| record.retention_seconds = seconds;
        self.call(tenant, id, move |sandbox| sandbox.amend(sandbox.record().durability(), change)).await
    }

    /// `change` makes the new rules from the current rules.
    pub(crate) async fn set_egress(
        &self,
        tenant: &str,
        id: &str,
        change: impl FnOnce(&Egress) -> Egress + Send + 'static,
    ) -> Result<()> {
        self.call(tenant, id, |sandbox| sandbox.set_egress(change(&sandbox.record().egress))).await
    }

    /// The VM, for traffic. A sandbox is woken for that if it asked to be, or if the daemon itself suspended it.
    pub(crate) async fn running_vm(&self, record: &SandboxRecord) -> Result<Arc<dyn Vm>> {
        let unreachable = |advice| Kind::Unreachable.because(format!("{}{advice}", not_found(&record.id)));
        if !record.state.is_running() {
            if !record.auto_resume && record.state.resume_as() != Some(ResumeAs::Running) {
                return Err(unreachable(" among those that are running; connect to it first"));
            }
            let seconds = if record.auto_resume { WAKE_SECONDS } else { 0 };
            let wake = unless_lost(move |sandbox| sandbox.resume(seconds));
            // A burst of traffic waits for the wake, and is not refused.
            self.tenants_handle(&record.tenant, &record.id)?.call(wake).await?;
        }
        self.handle(&record.id).and_then(|handle| handle.vm()).ok_or_else(|| unreachable(""))
    }

    /// Each child succeeds or fails by itself.
    pub(crate) async fn fork(
        &self,
        tenant: &str,
        id: &str,
        count: u32,
        timeout_seconds: u32,
    ) -> Result<Vec<Result<Arc<SandboxRecord>>>> {
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Kind::Invalid.because(format!("count must be from 1 to {MAX_FORKS}")));
        }
        let capture = |sandbox: &mut Managed| {
            Ok(Parent { record: sandbox.record(), snapshot: sandbox.snapshot_for_forks()? })
        };
        let parent = self.call(tenant, id, capture).await?;
        let sandboxes = self.clone();
        to_completion(async move {
            let mut children = Vec::new();
            for _ in 0..count {
                children.push(sandboxes.start_child(&parent, timeout_seconds).await);
            }
            Ok(children)
        })
        .await
    }

    async fn start_child(&self, parent: &Parent, timeout_seconds: u32) -> Result<Arc<SandboxRecord>> {
        let record = self.child_of(&parent.record);
        let origin = Origin::Snapshot(parent.snapshot.clone());
        let started = self.launch(record, || Ok(origin), GuestSetup::default(), timeout_seconds)?;
        started.wait().await
    }

    fn child_of(&self, parent: &SandboxRecord) -> SandboxRecord {
        let id = self.context.services.deployment.new_id();
        let token = parent.ingress.token.as_ref().map(|_| random::token());
        SandboxRecord {
            access_token: SandboxRecord::new_access_token(&id),
            id,
            ingress: Ingress { token, host: parent.ingress.host.clone() },
            idempotency: None,
            state: State::Gone,
            started: clock::now(),
            failure: None,
            epoch: None,
            ..parent.clone()
        }
    }

    /// Returns once every VM of the tenant has the tenant's secrets as they are now.
    ///
    /// A sandbox that is starting may have read the old secrets, so it gets the job too, behind its start.
    pub(in crate::daemon) async fn refresh_access(&self, tenant: &str) {
        for handle in self.handles() {
            let record = handle.record();
            if record.tenant == tenant && record.egress.may_use_stored_secrets() {
                // The sandbox may have ended meanwhile.
                let _ = handle.call(|sandbox| sandbox.refresh_access()).await;
            }
        }
    }
}

/// The daemon's own calls.
impl Sandboxes {
    pub(in crate::daemon) fn new(services: Services) -> Self {
        Self { context: Context::new(services) }
    }

    /// The caller keeps `listener` alive.
    pub(in crate::daemon) fn subscribe<L: Listener + 'static>(&self, listener: &Arc<L>) {
        let listener: Weak<L> = Arc::downgrade(listener);
        lock(&self.context.listeners).push(listener);
    }

    /// The caller keeps `fence` alive.
    pub(in crate::daemon) fn set_fence<F: Fence + 'static>(&self, fence: &Arc<F>) {
        let fence: Weak<F> = Arc::downgrade(fence);
        self.context.fence.get_or_init(|| fence);
    }

    /// The records in the database. Once a sandbox has a task, only that task may change its record.
    pub(in crate::daemon) fn stored_records(&self) -> &Table<SandboxRecord> {
        &self.context.services.table
    }

    /// Makes the stored sandboxes count against the quotas before they are loaded.
    pub(in crate::daemon) fn count_stored_records(&self) {
        for record in self.stored_records().all() {
            self.context.services.admission.settle(&record.id, record.claim());
        }
    }

    /// Gives a new sandbox, whose state is still `Gone`, its task. The task's first job starts the VM.
    pub(in crate::daemon) fn launch(
        &self,
        record: SandboxRecord,
        origin: impl FnOnce() -> Result<Origin> + Send + 'static,
        setup: GuestSetup,
        timeout_seconds: u32,
    ) -> Result<Reply<Arc<SandboxRecord>>> {
        self.context.services.deployment.check_storable(&record)?;
        let (handle, queue) = Handle::new(record);
        let started = handle.queue_first(move |sandbox| {
            let started = sandbox.start(origin, setup, timeout_seconds);
            // Before the caller hears of a failure.
            sandbox.abandon_if_starting();
            started
        })?;
        let sandbox = Managed::new(Arc::clone(&self.context), handle.clone());
        sandbox.begin()?;
        lock(&self.context.handles).insert(handle.record().id.clone(), handle);
        tokio::spawn(task::run(sandbox, queue));
        Ok(started)
    }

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
        let id = record.id.clone();
        let (handle, queue) = Handle::new(record);
        let sandbox = Managed::new(Arc::clone(&self.context), handle.clone());
        sandbox.load(crash, survive)?;
        lock(&self.context.handles).insert(id, handle);
        tokio::spawn(task::run(sandbox, queue));
        Ok(())
    }

    /// Loads every sandbox in the database that has no task yet. It blocks.
    pub(in crate::daemon) fn load_all(&self) -> Result<()> {
        for record in self.stored_records().all() {
            if self.handle(&record.id).is_none() {
                let crash = record.state.has_vm().then_some("the daemon or its host crashed");
                self.load(SandboxRecord::clone(&record), crash, Survive::DaemonCrash)?;
            }
        }
        Ok(())
    }

    /// Brings back the sandboxes that a stop or a crash suspended. One that cannot be resumed stays suspended.
    pub(in crate::daemon) async fn revive_all(&self) {
        let waiting = self.all().into_iter().filter(|record| record.state.resume_as().is_some());
        self.run_on_each(waiting.map(|record| record.id.clone()).collect(), Managed::revive).await;
    }

    /// Suspends every sandbox, to be revived at the next start. Returns how many could not be suspended.
    pub(in crate::daemon) async fn stop(&self) -> usize {
        // No VM starts after this. One that has been admitted already has a task, and so is evacuated below.
        self.context.services.admission.stop();
        let ids: Vec<_> = lock(&self.context.handles).keys().cloned().collect();
        let mut left = ids.len();
        loop {
            let failures = self.run_on_each(ids.clone(), |sandbox| sandbox.evacuate()).await;
            // Each suspend frees descriptors and memory, with which a failed one may succeed.
            if failures == 0 || failures >= left {
                return failures;
            }
            left = failures;
        }
    }

    /// Returns for how many sandboxes `operation` failed. A sandbox that has ended meanwhile is no failure.
    async fn run_on_each(&self, ids: Vec<String>, operation: fn(&mut Managed) -> Result<()>) -> usize {
        let run = |id: String| {
            let handle = self.handle(&id);
            async move {
                if let Some(handle) = handle {
                    handle.call_unless_gone(operation).await?;
                }
                Ok(())
            }
        };
        for_each_sandbox(ids, run).await.len()
    }

    /// Removes the folders that no record names. Returns how many there were.
    pub(in crate::daemon) async fn remove_stray_folders(&self) -> Result<usize> {
        let sandboxes = self.clone();
        let mut removed = blocking(move || {
            Ok(remove_all_but(&sandboxes.context.services.dir, |id| sandboxes.handle(id).is_some()))
        })
        .await?;
        for handle in self.handles() {
            removed += handle.call(|sandbox| Ok(sandbox.remove_stray_snapshots())).await.unwrap_or(0);
        }
        Ok(removed)
    }
}
