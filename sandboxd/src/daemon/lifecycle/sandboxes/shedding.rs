//! Takes memory back from sandboxes while the host is short of it, before the kernel picks a victim.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use super::Sandboxes;
use crate::daemon::lifecycle::handle::Handle;
use crate::daemon::lifecycle::managed::Managed;
use crate::daemon::lifecycle::state::Cause;
use crate::lock;
use crate::sandbox::Scope;

/// A further suspend begins beside those under way only once this much more memory has gone.
const STEP_MIB: u64 = 16;

/// How far a suspend has come.
#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Queued,
    /// The guest is paused, and so takes no more memory.
    Storing,
}

pub(in crate::daemon) struct Shedder {
    sandboxes: Sandboxes,
    /// The suspends that are under way, by the sandbox's id.
    suspending: Arc<Mutex<BTreeMap<String, Progress>>>,
    /// The sandboxes that could not be suspended during this shortage.
    failed: Arc<Mutex<BTreeSet<String>>>,
    available_at_last_suspend: u64,
}

impl Shedder {
    pub(in crate::daemon) fn new(sandboxes: Sandboxes) -> Self {
        Self { sandboxes, suspending: Arc::default(), failed: Arc::default(), available_at_last_suspend: 0 }
    }

    /// Call it while the host has enough memory.
    pub(in crate::daemon) fn relax(&self) {
        lock(&self.failed).clear();
    }

    /// Begins to suspend the largest sandbox, unless the suspends that are under way have stopped the decline.
    pub(in crate::daemon) fn suspend_largest(&mut self, available_mib: u64) {
        let mut spared: BTreeSet<_> = lock(&self.suspending).keys().cloned().collect();
        let is_further = !spared.is_empty();
        if is_further && available_mib + STEP_MIB > self.available_at_last_suspend {
            return;
        }
        spared.extend(lock(&self.failed).iter().cloned());
        let Some(Candidate { handle, mib }) = self.largest(&spared) else { return };
        // So small a sandbox has not caused the decline, which may come from those that are being paused and stored.
        if is_further && mib < STEP_MIB {
            return;
        }
        self.available_at_last_suspend = available_mib;
        let id = handle.record().id.clone();
        lock(&self.suspending).insert(id.clone(), Progress::Queued);

        let suspending = Arc::clone(&self.suspending);
        let suspend = move |sandbox: &mut Managed| {
            // A guest can delay its pause, and must not be spared meanwhile.
            sandbox.require_vm()?.pause()?;
            lock(&suspending).insert(sandbox.record().id.clone(), Progress::Storing);
            sandbox.suspend(Cause::Shed, Scope::AsIs)
        };
        let suspending = Arc::clone(&self.suspending);
        let failed = Arc::clone(&self.failed);
        tokio::spawn(async move {
            if let Err(error) = handle.call_unless_gone(suspend).await {
                tracing::warn!(sandbox = id, %error, "cannot be suspended to free memory");
                lock(&failed).insert(id.clone());
            }
            lock(&suspending).remove(&id);
        });
    }

    /// Ends the largest VM that is not being stored. It blocks until the host has the memory back.
    pub(in crate::daemon) fn end_largest(&self) {
        let mut storing = lock(&self.suspending).clone();
        storing.retain(|_, progress| *progress == Progress::Storing);
        if let Some(Candidate { handle, .. }) = self.largest(&storing.into_keys().collect()) {
            handle.end_vm("it was ended, as its host had run out of memory");
        }
    }

    /// The largest sandbox of the tenant that has the most memory. The `spared` sandboxes do not count.
    fn largest(&self, spared: &BTreeSet<String>) -> Option<Candidate> {
        let mut by_tenant = BTreeMap::<String, Vec<Candidate>>::new();
        for handle in self.sandboxes.handles() {
            let record = handle.record();
            if let Some(vm) = handle.vm()
                && handle.end_reason().is_none()
                && !spared.contains(&record.id)
            {
                let mib = vm.private_mib().unwrap_or(record.memory_mib.into());
                by_tenant.entry(record.tenant.clone()).or_default().push(Candidate { handle, mib });
            }
        }
        let total_mib = |own: &Vec<Candidate>| own.iter().map(|candidate| candidate.mib).sum::<u64>();
        let of_largest_tenant = by_tenant.into_values().max_by_key(total_mib)?;
        of_largest_tenant.into_iter().max_by_key(|candidate| candidate.mib)
    }
}

struct Candidate {
    handle: Handle,
    mib: u64,
}
