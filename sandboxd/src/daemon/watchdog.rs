//! A thread that watches the host's free memory and disk.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use tokio::runtime::Handle;

use super::admission::{Admission, HostLimits};
use super::host_memory::available_mib;
use super::lifecycle::{Sandboxes, Shedder};
use super::refusal::Result;
use crate::error::Doing;

/// With less memory than this, the kernel is about to kill.
const LAST_MIB: u64 = 64;
/// The next check comes before guests that take memory at this rate could use up what is spare.
const FASTEST_MIB_PER_MS: u64 = 4;
const MIN_INTERVAL_MS: u64 = 50;
const MAX_INTERVAL_MS: u64 = 1000;
/// A write waits if it does not fit above the reserve, and a guest's kernel writes at most this much at once.
const LARGEST_WRITE_MIB: u64 = 4;

/// The thread ends when this is dropped.
pub(super) struct Watchdog {
    _alive: mpsc::Sender<()>,
}

impl Watchdog {
    /// Needs the context of a tokio runtime. `None` on a host that keeps no reserve.
    pub(super) fn start(
        limits: HostLimits,
        admission: &Arc<Admission>,
        sandboxes: &Sandboxes,
    ) -> Result<Option<Self>> {
        if limits.reserve_memory_mib == 0 && limits.reserve_disk_mib == 0 {
            return Ok(None);
        }
        let mut watch = Watch {
            limits,
            admission: Arc::clone(admission),
            shedder: Shedder::new(sandboxes.clone()),
            is_disk_short: false,
        };
        let runtime = Handle::current();
        let (alive, dropped) = mpsc::channel();
        // A thread of its own, as the runtime's threads may all be busy when it matters.
        let body = move || {
            let _context = runtime.enter();
            while !watch.admission.is_stopping() {
                watch.check_disk();
                if dropped.recv_timeout(watch.check_memory()) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
            }
        };
        thread::Builder::new().name("watchdog".into()).spawn(body).doing("start a thread")?;
        Ok(Some(Self { _alive: alive }))
    }
}

struct Watch {
    limits: HostLimits,
    admission: Arc<Admission>,
    shedder: Shedder,
    is_disk_short: bool,
}

impl Watch {
    /// Returns when the next check is due.
    fn check_memory(&mut self) -> Duration {
        let available = available_mib().unwrap_or(u64::MAX);
        let suspend_below = self.limits.reserve_memory_mib / 2;
        if available < LAST_MIB.min(self.limits.reserve_memory_mib / 8) {
            self.shedder.end_largest();
        } else if available < suspend_below {
            self.shedder.suspend_largest(available);
        } else {
            self.shedder.relax();
        }
        let spare_ms = available.saturating_sub(suspend_below) / FASTEST_MIB_PER_MS;
        Duration::from_millis(spare_ms.clamp(MIN_INTERVAL_MS, MAX_INTERVAL_MS))
    }

    /// Only logs: each worker keeps its own guest out of the reserve, even while no daemon runs.
    fn check_disk(&mut self) {
        let Ok(free_mib) = self.admission.free_disk_mib() else { return };
        let is_short = free_mib < self.limits.reserve_disk_mib.saturating_add(LARGEST_WRITE_MIB);
        if is_short && !self.is_disk_short {
            tracing::warn!(
                free_mib,
                "the disk is down to its reserve; a guest that writes more has its disk paused"
            );
        } else if !is_short && self.is_disk_short {
            tracing::info!(free_mib, "the disk has room again; guests' disks go on");
        }
        self.is_disk_short = is_short;
    }
}
