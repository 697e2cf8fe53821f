//! A sandbox's task. It runs one job at a time, and acts when a deadline passes or the VM ends. Nothing is polled.

use std::future::pending;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use super::handle::Job;
use super::managed::Managed;
use crate::daemon::clock::now;
use crate::daemon::tenants::Lane;

const RETRY_AFTER: Duration = Duration::from_secs(30);
/// A timer does not follow the wall clock when the clock is set, so a long wait is taken in steps.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// Returns when the sandbox is gone.
pub(super) async fn run(mut sandbox: Managed, mut queue: mpsc::Receiver<Job>) {
    let threads = sandbox.threads();
    let tenant = sandbox.record().tenant.clone();
    loop {
        let job = tokio::select! {
            biased;
            Some(job) = queue.recv() => Some(job),
            () = needs_attention(&sandbox) => None,
        };
        // A thread is taken only while the step runs.
        let running = threads.run(&tenant, Lane::Changes, move || {
            step(&mut sandbox, job);
            Ok(sandbox)
        });
        match running.await {
            Ok(returned) if returned.record().state.is_listed() => sandbox = returned,
            _ => break,
        }
    }
    // Dropping a job tells its caller. Dropping only the queue would miss a job that is just being sent.
    queue.close();
    while queue.recv().await.is_some() {}
}

/// The duties come first, as a job must not act on a VM that has ended, or on a sandbox whose time is up.
fn step(sandbox: &mut Managed, job: Option<Job>) {
    if sandbox.retry_at.is_none_or(|retry_at| retry_at <= Instant::now()) {
        // Set first, so that a panic is not repeated at once either.
        sandbox.retry_at = Some(Instant::now() + RETRY_AFTER);
        survive_panic(|| match sandbox.attend() {
            Ok(()) => sandbox.retry_at = None,
            Err(error) => tracing::warn!(sandbox = sandbox.record().id, %error, "will try again"),
        });
    }
    if let Some(job) = job
        && !sandbox.record().state.is_gone()
    {
        survive_panic(|| job(sandbox));
        sandbox.abandon_if_starting();
    }
}

/// One panic must not take the sandbox with it. The panic hook has logged the cause.
fn survive_panic(work: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(work));
}

async fn needs_attention(sandbox: &Managed) {
    if sandbox.is_daemon_stopping() {
        return pending().await;
    }
    if let Some(retry_at) = sandbox.retry_at {
        sleep_until(retry_at).await;
    }
    let deadline = wait_until(sandbox.next_deadline());
    let Some(exited) = sandbox.vm().map(|vm| vm.exited()) else { return deadline.await };
    tokio::select! {
        () = exited => {}
        () = deadline => {}
    }
}

async fn wait_until(deadline: Option<i64>) {
    let Some(deadline) = deadline else { return pending().await };
    while now() < deadline {
        let left = Duration::from_millis(deadline.abs_diff(now()));
        sleep(left.min(LONGEST_WAIT)).await;
    }
}
