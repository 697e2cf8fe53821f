//! Pauses, snapshots and forks.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use egressd::Access;
use guest_kernel::Setup;
use snapshot::Draft;
use vmm::worker::Lineage;

use super::{AGENT_TIMEOUT, Note, Sandbox, network};
use crate::error::Doing;
use crate::{Error, Options, Snapshot, lock, random};

const MAX_CHILDREN: usize = 100;

/// Its lock puts these operations in order.
pub(super) struct Lifecycle {
    pub lineage: Lineage,
    pub note: Note,
    pub options: Options,
    pub paused: Option<Frozen>,
    pub standstill: Duration,
}

/// The connection that froze the workload. Thawing on the same one cannot overtake the freeze.
pub(super) struct Frozen(UnixStream);

impl Sandbox {
    /// Stops its CPUs, and keeps its memory. Calls that need the guest wait until it is resumed.
    pub fn pause(&self) -> Result<(), Error> {
        let mut lifecycle = lock(&self.lifecycle);
        if lifecycle.paused.is_none() {
            lifecycle.paused = Some(self.freeze()?);
        }
        self.worker.pause().map_err(|error| self.explain(error))
    }

    /// Lets a paused sandbox go on.
    pub fn resume(&self) -> Result<(), Error> {
        let mut lifecycle = lock(&self.lifecycle);
        self.worker.resume().map_err(|error| self.explain(error))?;
        lifecycle.paused.take().into_iter().for_each(Frozen::thaw);
        Ok(())
    }

    /// Stores the sandbox, with its processes, in the new folder `dir`, and lets it go on unless it was paused.
    ///
    /// Only what has changed since its last snapshot takes space. To suspend a sandbox, pause it, take a
    /// snapshot and drop it. To roll back, [`restore`](Self::restore) an earlier one.
    pub fn snapshot(&self, dir: impl AsRef<Path>) -> Result<Snapshot, Error> {
        self.seal(dir.as_ref(), |draft| draft)
    }

    /// Makes up to 100 copies, with its processes and each with its own hostname, while it goes on.
    pub fn fork(&self, count: usize) -> Result<Vec<Self>, Error> {
        if count > MAX_CHILDREN {
            return Err(Error::Invalid(format!("a fork makes at most {MAX_CHILDREN} copies, not {count}")));
        }
        let snapshot = self.transient_snapshot()?;
        let options = lock(&self.lifecycle).options.clone();
        (0..count).map(|_| Self::restore(&snapshot, &options.clone().hostname(random::id()))).collect()
    }

    /// Replaces what it may reach, and ends the connections that are no longer allowed.
    pub fn set_access(&self, access: Access) -> Result<(), Error> {
        let mut lifecycle = lock(&self.lifecycle);
        let known = lifecycle.note.placeholders.len();
        let (access, setup) = network::keep_placeholders(access, &mut lifecycle.note, Setup::new())?;
        self.link.update(access.clone());
        lifecycle.options.access = access;
        if lifecycle.note.placeholders.len() == known {
            return Ok(());
        }
        // A paused guest takes the request when it goes on.
        let patience = if lifecycle.paused.is_some() { Duration::from_nanos(1) } else { AGENT_TIMEOUT };
        self.call(Some(patience), |agent| setup.apply(&agent))
            .or_else(|error| lifecycle.paused.as_ref().map(drop).ok_or(error))
    }

    /// How long its processes stood still for its last snapshot or fork.
    #[doc(hidden)]
    pub fn last_standstill(&self) -> Duration {
        lock(&self.lifecycle).standstill
    }

    /// A snapshot that lasts only as long as it is open.
    pub(crate) fn transient_snapshot(&self) -> Result<Snapshot, Error> {
        let scratch = lock(&self.lifecycle).options.scratch_dir.clone();
        let dir = tempfile::tempdir_in(&scratch).on("write in", &scratch)?;
        self.seal(&dir.path().join("fork"), Draft::transient)
    }

    pub(crate) fn seal(&self, dir: &Path, style: fn(Draft) -> Draft) -> Result<Snapshot, Error> {
        let Lifecycle { lineage, note, paused, standstill, .. } = &mut *lock(&self.lifecycle);
        lineage.seal(dir, style, |generations, draft| {
            let start = Instant::now();
            let frozen = paused.is_none().then(|| self.freeze()).transpose()?;
            let state = self.worker.capture(generations, draft);
            let note = Note { network: self.link.save(), ..note.clone() };
            frozen.into_iter().for_each(Frozen::thaw);
            *standstill = start.elapsed();
            Ok((state.map_err(|error| self.explain(error))?, note.encode()))
        })
    }

    /// A guest that does not answer cannot keep itself from being paused or stored.
    fn freeze(&self) -> Result<Frozen, Error> {
        let agent = self.agent()?;
        agent.set_read_timeout(Some(AGENT_TIMEOUT)).doing("set a time-out")?;
        let _ = Setup::new().freeze().apply(&agent);
        Ok(Frozen(agent))
    }
}

impl Frozen {
    fn thaw(self) {
        let _ = Setup::new().thaw().apply(&self.0);
    }
}
