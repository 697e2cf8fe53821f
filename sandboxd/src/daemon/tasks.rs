//! Ways to run the daemon's work on the tokio runtime.

use std::fmt::Display;
use std::num::NonZero;

use tokio::task::JoinSet;

use super::refusal::{Refusal, Result, panicked};

/// Runs a call that blocks, on a thread that may. The call goes on to its end even if the caller hangs up.
pub(crate) async fn blocking<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(call).await.unwrap_or_else(|_| Err(panicked()))
}

/// Runs work of several steps, which must not stop halfway when the caller hangs up.
pub(crate) async fn to_completion<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work).await.unwrap_or_else(|_| Err(panicked()))
}

/// Runs `work` for each sandbox, as many at once as the host has CPUs. Logs the failures, and returns them.
pub(super) async fn for_each_sandbox<I, F>(ids: Vec<I>, work: impl Fn(I) -> F) -> Vec<Refusal>
where
    I: Display + Clone + Send + Sync + 'static,
    F: Future<Output = Result<()>> + Send + 'static,
{
    for_each_at_most(cpu_count(), ids, work).await
}

pub(super) fn cpu_count() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

/// Like [`for_each_sandbox`], with `limit` at once.
pub(super) async fn for_each_at_most<I, F>(limit: usize, ids: Vec<I>, work: impl Fn(I) -> F) -> Vec<Refusal>
where
    I: Display + Clone + Send + Sync + 'static,
    F: Future<Output = Result<()>> + Send + 'static,
{
    let mut waiting = ids.into_iter();
    let mut running = JoinSet::new();
    let mut failures = Vec::new();
    loop {
        for id in waiting.by_ref().take(limit - running.len()) {
            let work = work(id.clone());
            running.spawn(async move {
                work.await.inspect_err(|error| tracing::error!(sandbox = %id, %error, "failed"))
            });
        }
        match running.join_next().await {
            Some(Ok(Ok(()))) => {}
            Some(Ok(Err(refusal))) => failures.push(refusal),
            Some(Err(_)) => failures.push(panicked()),
            None => return failures,
        }
    }
}
