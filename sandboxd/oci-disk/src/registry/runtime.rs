//! Runs futures for a caller that blocks.
//!
//! `block_on` panics on a thread that drives a tokio runtime, and so does reqwest's blocking client. A library
//! may be called from any thread, so futures run on a thread of our own, and the caller waits on a channel.

use std::io;
use std::sync::mpsc;

use tokio::runtime::{Builder, Runtime};

/// The runtime is `None` only during `drop`.
pub(super) struct Background(Option<Runtime>);

impl Background {
    pub(super) fn start() -> io::Result<Self> {
        let runtime =
            Builder::new_multi_thread().worker_threads(1).thread_name("image-pull").enable_all().build()?;
        Ok(Self(Some(runtime)))
    }

    pub(super) fn wait_for<T: Send + 'static>(
        &self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> io::Result<T> {
        let (sender, receiver) = mpsc::channel();
        if let Some(runtime) = &self.0 {
            runtime.spawn(async move {
                let _ = sender.send(future.await);
            });
        }
        receiver.recv().map_err(|_| io::Error::other("the HTTP client's task panicked"))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // Dropping a runtime waits for its threads, which also panics inside another runtime.
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
