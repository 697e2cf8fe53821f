//! Keeps blocking work off a runtime's own threads.

use std::{io, panic, thread};

use tokio::net::UnixStream;
use tokio::task::JoinHandle;

use crate::Error;
use crate::error::Doing;

/// Runs `work` on the runtime's pool of blocking threads. Once begun, it runs to its end even if nobody waits.
pub(super) async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    join(tokio::task::spawn_blocking(work)).await?
}

/// A task's panic goes on in the caller.
pub(super) async fn join<T>(task: JoinHandle<T>) -> Result<T, Error> {
    match task.await {
        Ok(value) => Ok(value),
        Err(error) if error.is_panic() => panic::resume_unwind(error.into_panic()),
        Err(_) => Err(io::Error::other("the runtime is shutting down")).doing("finish a call to the sandbox"),
    }
}

/// For a drop, which may happen with no runtime, or while the pool of blocking threads is full.
pub(super) fn in_background(name: &str, work: impl FnOnce() + Send + 'static) {
    // If there is no thread to be had, `work` is dropped here, and with it what it was to release.
    let _ = thread::Builder::new().name(name.into()).spawn(work);
}

pub(super) fn into_async(stream: std::os::unix::net::UnixStream) -> Result<UnixStream, Error> {
    stream.set_nonblocking(true).doing("use a socket")?;
    UnixStream::from_std(stream).doing("use a socket")
}
