//! All the sandboxes of this host, and the calls that callers make on them.

mod restart;
mod shedding;

use std::sync::{Arc, Weak};
use std::time::Instant;

use futures_util::future::join_all;

pub(in crate::daemon) use self::shedding::Shedder;
use super::context::{Context, Services};
use super::egress::Egress;
use super::handle::{Handle, Reply};
use super::hooks::{Fence, Listener};
use super::managed::{Checkpoint, Managed};
use super::record::{Ingress, NOT_RUNNING, SandboxRecord, WAKE_SECONDS, not_found};
use super::state::{Cause, ResumeAs, State};
use super::task;
use super::timeline::sandbox_of_checkpoint;
use super::vm::{GuestSetup, Origin, Vm};
use crate::daemon::clock;
use crate::daemon::database::Table;
use crate::daemon::metrics::Metrics;
use crate::daemon::refusal::{Kind, Result};
use crate::daemon::tasks::{blocking, to_completion};
use crate::files::remove_all_but;
use crate::sandbox::Scope;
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

    pub(crate) fn find_even_if_lost(&self, tenant: &str, id: &str) -> Result<Arc<SandboxRecord>> {
        self.get(id).filter(|record| record.tenant == tenant).ok_or_else(|| not_found(id))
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
        let unless_stopping = |sandbox: &mut Managed| {
            // The stop's own job waits behind this one.
            if sandbox.is_daemon_stopping() {
                return Err(Kind::Capacity.because("the daemon is stopping"));
            }
            unless_lost(operation)(sandbox)
        };
        self.tenants_handle(tenant, id)?.call_unless_busy(unless_stopping).await
    }

    pub(crate) async fn pause(&self, tenant: &str, id: &str) -> Result<()> {
        self.call(tenant, id, |sandbox| sandbox.pause()).await
    }

    pub(crate) async fn suspend(&self, tenant: &str, id: &str, scope: Scope) -> Result<()> {
        self.call(tenant, id, move |sandbox| sandbox.suspend(Cause::Suspend, scope)).await
    }

    /// Returns the checkpoint's id. A suspended sandbox keeps its checkpoint, which has no id if an earlier release took it.
    pub(crate) async fn checkpoint(&self, tenant: &str, id: &str) -> Result<Option<String>> {
        let checkpoint = |sandbox: &mut Managed| {
            sandbox.checkpoint()?;
            let record = sandbox.record();
            let point = record.state.snapshot().and_then(|folder| record.timeline.point_in(folder));
            Ok(point.map(|point| point.id.clone()))
        };
        self.call(tenant, id, checkpoint).await
    }

    pub(crate) async fn keep_checkpoints(&self, tenant: &str, id: &str, count: u32) -> Result<()> {
        self.call(tenant, id, move |sandbox| sandbox.keep_checkpoints(count)).await
    }

    /// `None` if `id` does not have the form of a checkpoint's id.
    pub(in crate::daemon) async fn open_checkpoint(
        &self,
        tenant: &str,
        id: &str,
    ) -> Result<Option<Checkpoint>> {
        let Some(owner) = sandbox_of_checkpoint(id) else { return Ok(None) };
        let id = id.trim().to_owned();
        self.call(tenant, owner, move |sandbox| sandbox.open_checkpoint(&id)).await.map(Some)
    }

    /// Makes the sandbox run for at least `seconds` more.
    pub(crate) async fn resume(&self, tenant: &str, id: &str, seconds: u32) -> Result<Resumed> {
        let resume = move |sandbox: &mut Managed| {
            let was_running = sandbox.record().state.is_running();
            Ok(Resumed { record: sandbox.resume(seconds)?, was_running })
        };
        self.call(tenant, id, resume).await
    }

    /// Like [`resume`](Self::resume), but a sandbox that does not run boots from its disk.
    pub(crate) async fn reboot(&self, tenant: &str, id: &str, seconds: u32) -> Result<Resumed> {
        let reboot = move |sandbox: &mut Managed| {
            let was_running = sandbox.record().state.is_running();
            Ok(Resumed { record: sandbox.reboot(seconds)?, was_running })
        };
        self.call(tenant, id, reboot).await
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

    pub(crate) async fn set_main_pid(&self, tenant: &str, id: &str, pid: u32) -> Result<()> {
        let change = move |record: &mut SandboxRecord| record.main_pid = Some(pid);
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
        if !record.state.is_running() {
            // Traffic is meant for a process, which a boot would not bring back.
            let asked_to_wake = record.auto_resume && !record.awaits_boot();
            if !asked_to_wake && record.state.resume_as() != Some(ResumeAs::Running) {
                let why = format!("the sandbox {} is paused; connect to it first", record.id);
                return Err(Kind::Unreachable.because(why).in_e2b_words(NOT_RUNNING));
            }
            let seconds = if record.auto_resume { WAKE_SECONDS } else { 0 };
            let wake = unless_lost(move |sandbox| sandbox.resume(seconds));
            // A burst of traffic waits for the wake, and is not refused.
            self.tenants_handle(&record.tenant, &record.id)?.call(wake).await?;
        }
        self.handle(&record.id)
            .and_then(|handle| handle.vm())
            .ok_or_else(|| Kind::Unreachable.because(NOT_RUNNING))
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
        let start = Instant::now();
        let parent = self.call(tenant, id, capture).await?;
        let sandboxes = self.clone();
        to_completion(async move {
            let mut children = Vec::new();
            for _ in 0..count {
                children.push(sandboxes.start_child(&parent, timeout_seconds).await);
            }
            let started: Vec<_> = children.iter().flatten().cloned().collect();
            if !started.is_empty() {
                sandboxes.context.services.metrics.fork.observe(start.elapsed().as_secs_f64());
                sandboxes.mark_forks(&parent.record, started).await;
            }
            Ok(children)
        })
        .await
    }

    async fn mark_forks(&self, parent: &SandboxRecord, children: Vec<Arc<SandboxRecord>>) {
        let place = parent.timeline.head.clone();
        let mark = move |sandbox: &mut Managed| {
            sandbox.mark_forks(&place, &children);
            Ok(())
        };
        // The parent may have ended meanwhile. The children's own records name it all the same.
        let _ = self.call(&parent.tenant, &parent.id, mark).await;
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
            ingress: Ingress { token, ..parent.ingress.clone() },
            name: None,
            ports: Vec::new(),
            main_pid: None,
            idempotency: None,
            state: State::Gone,
            is_disk_only: false,
            started: clock::now(),
            failure: None,
            epoch: None,
            worker: None,
            timeline: parent.timeline_of_child(parent.timeline.head.clone(), true),
            ..parent.clone()
        }
    }

    /// Returns once every VM of the tenant has the tenant's secrets as they are now.
    ///
    /// A sandbox that is starting may have read the old secrets, so it gets the job too, behind its start.
    pub(in crate::daemon) async fn refresh_access(&self, tenant: &str) {
        let mut handles = self.handles();
        handles.retain(|handle| {
            let record = handle.record();
            record.tenant == tenant && record.egress.may_use_stored_secrets()
        });
        // All at once, so that a busy sandbox delays no other. A failure means that the sandbox has ended.
        join_all(handles.iter().map(|handle| handle.call(|sandbox| sandbox.refresh_access()))).await;
    }
}

/// The daemon's own calls.
impl Sandboxes {
    pub(in crate::daemon) fn new(services: Services) -> Self {
        Self { context: Context::new(services) }
    }

    /// The caller keeps `listener` alive.
    pub(crate) fn subscribe<L: Listener + 'static>(&self, listener: &Arc<L>) {
        let listener: Weak<L> = Arc::downgrade(listener);
        lock(&self.context.listeners).push(listener);
    }

    /// The caller keeps `fence` alive.
    pub(in crate::daemon) fn set_fence<F: Fence + 'static>(&self, fence: &Arc<F>) {
        let fence: Weak<F> = Arc::downgrade(fence);
        self.context.fence.get_or_init(|| fence);
    }

    pub(in crate::daemon) fn metrics(&self) -> &Metrics {
        &self.context.services.metrics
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
