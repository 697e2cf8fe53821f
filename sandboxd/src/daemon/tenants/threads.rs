//! Shares the runtime's blocking threads, so that one tenant's slow work takes no thread that another's needs.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::sync::Semaphore;

use crate::daemon::refusal::{Result, panicked};
use crate::daemon::tasks::blocking;
use crate::lock;

/// The threads that one tenant may hold in each lane.
const THREADS_PER_LANE: usize = 128;
/// The limit for the runtime's pool. Threads exist only while they are needed.
pub(crate) const MAX_BLOCKING_THREADS: usize = 32_768;

/// Stands for all callers that have not shown who they are. No tenant can have this name.
pub(crate) const ANONYMOUS: &str = "";

/// Work in one lane never waits for work in another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lane {
    /// Changes of sandboxes, templates, snapshots and secrets, which may take minutes.
    Changes,
    /// Connections to guests, for commands, files and ports.
    Traffic,
}

#[derive(Default)]
pub(crate) struct Threads {
    lanes: Mutex<BTreeMap<(String, Lane), Arc<Semaphore>>>,
}

impl Threads {
    /// Runs a call that blocks, once the tenant's lane has room. A call that has begun goes on if its caller hangs up.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        tenant: &str,
        lane: Lane,
        call: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let new_lane = || Arc::new(Semaphore::new(THREADS_PER_LANE));
        let lane = Arc::clone(lock(&self.lanes).entry((tenant.into(), lane)).or_insert_with(new_lane));
        let permit = lane.acquire_owned().await.map_err(|_| panicked())?;
        blocking(move || {
            let _permit = permit;
            call()
        })
        .await
    }
}
