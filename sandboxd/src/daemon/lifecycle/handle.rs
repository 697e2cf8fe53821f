//! How the rest of the daemon reaches one sandbox's task.

use std::sync::{Arc, Mutex};

use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, oneshot};

use super::managed::Managed;
use super::record::{SandboxRecord, not_found};
use super::vm::Vm;
use crate::daemon::refusal::{Kind, Result, panicked};
use crate::lock;

/// The jobs that may wait for one sandbox.
const QUEUE_LENGTH: usize = 256;

/// A message to a sandbox's task.
pub(super) type Job = Box<dyn FnOnce(&mut Managed) + Send>;

/// What the task has last published, so that reads and traffic need not queue behind a slow job.
struct Published {
    record: Arc<SandboxRecord>,
    vm: Option<Arc<dyn Vm>>,
    /// Why the daemon itself has ended that VM, if it has.
    end_reason: Option<String>,
}

#[derive(Clone)]
pub(in crate::daemon) struct Handle {
    jobs: mpsc::Sender<Job>,
    published: Arc<Mutex<Published>>,
}

/// The answer to a job that is in a sandbox's queue. The job runs even if this is dropped.
pub(in crate::daemon) struct Reply<T> {
    handle: Handle,
    answer: oneshot::Receiver<Result<T>>,
    /// The first job always runs, even though the sandbox may be gone after it.
    is_first_job: bool,
}

impl<T> Reply<T> {
    pub(in crate::daemon) async fn wait(self) -> Result<T> {
        match self.answer.await {
            Ok(answer) => answer,
            Err(_) if self.is_first_job || self.handle.record().state.is_listed() => Err(panicked()),
            // The task ended before the job's turn came.
            Err(_) => Err(not_found(&self.handle.record().id)),
        }
    }
}

impl Handle {
    pub(super) fn new(record: SandboxRecord) -> (Self, mpsc::Receiver<Job>) {
        let (jobs, queue) = mpsc::channel(QUEUE_LENGTH);
        let published = Published { record: Arc::new(record), vm: None, end_reason: None };
        (Self { jobs, published: Arc::new(Mutex::new(published)) }, queue)
    }

    pub(in crate::daemon) fn record(&self) -> Arc<SandboxRecord> {
        Arc::clone(&lock(&self.published).record)
    }

    pub(in crate::daemon) fn vm(&self) -> Option<Arc<dyn Vm>> {
        lock(&self.published).vm.clone()
    }

    /// Runs `operation` in the sandbox's task, after the jobs that are already waiting. `operation` may block.
    /// If the queue is full, this waits for a place, and holds no thread meanwhile.
    pub(in crate::daemon) async fn call<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&mut Managed) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (job, reply) = self.job(operation);
        // If the task has ended, the job is dropped, and the reply says so.
        let _ = self.jobs.send(job).await;
        reply.wait().await
    }

    /// Like [`call`](Self::call), but a full queue refuses the job.
    pub(super) async fn call_unless_busy<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&mut Managed) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (job, reply) = self.job(operation);
        if let Err(TrySendError::Full(_)) = self.jobs.try_send(job) {
            let why = format!("{QUEUE_LENGTH} calls are waiting for this sandbox already; try again later");
            return Err(Kind::Busy.because(why));
        }
        reply.wait().await
    }

    /// Like [`call`](Self::call), but a sandbox that has ended meanwhile is no failure: the answer is then `None`.
    pub(in crate::daemon) async fn call_unless_gone<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&mut Managed) -> Result<T> + Send + 'static,
    ) -> Result<Option<T>> {
        match self.call(operation).await {
            Ok(answer) => Ok(Some(answer)),
            Err(_) if !self.record().state.is_listed() => Ok(None),
            Err(refusal) => Err(refusal),
        }
    }

    /// Queues the job that comes before all others, while nobody else has the handle.
    pub(super) fn queue_first<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&mut Managed) -> Result<T> + Send + 'static,
    ) -> Result<Reply<T>> {
        let (job, reply) = self.job(operation);
        self.jobs.try_send(job).map_err(|_| Kind::Internal.because("a new sandbox's queue is full"))?;
        Ok(Reply { is_first_job: true, ..reply })
    }

    fn job<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&mut Managed) -> Result<T> + Send + 'static,
    ) -> (Job, Reply<T>) {
        let (sender, answer) = oneshot::channel();
        let job = move |sandbox: &mut Managed| {
            // The caller may have hung up.
            let _ = sender.send(operation(sandbox));
        };
        (Box::new(job), Reply { handle: self.clone(), answer, is_first_job: false })
    }

    /// Stops the VM at once, ahead of any job. Only for a sandbox that another node has taken, and that must not run
    /// on here while a slow job ends. It may block.
    pub(in crate::daemon) fn halt(&self) {
        self.replace_vm(None);
    }

    /// Ends the VM at once, ahead of any job. The task then treats that like any other end of a VM. It may block.
    pub(super) fn end_vm(&self, why: &str) {
        let mut published = lock(&self.published);
        let Some(vm) = published.vm.clone() else { return };
        published.end_reason = Some(why.into());
        drop(published);
        vm.stop();
    }

    pub(super) fn end_reason(&self) -> Option<String> {
        lock(&self.published).end_reason.clone()
    }

    pub(super) fn publish(&self, record: Arc<SandboxRecord>) {
        lock(&self.published).record = record;
    }

    /// Stops the VM that the sandbox had, whoever else still refers to that VM.
    pub(super) fn replace_vm(&self, new: Option<Arc<dyn Vm>>) {
        let has_successor = new.is_some();
        let mut published = lock(&self.published);
        let old = std::mem::replace(&mut published.vm, new);
        published.end_reason = None;
        drop(published);
        match old {
            // A rollback's caller wants the new VM, and the old one takes longer to end the more memory it has.
            Some(old) if has_successor => old.stop_without_waiting(),
            Some(old) => old.stop(),
            None => {}
        }
    }
}
