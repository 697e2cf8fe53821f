//! Pauses, snapshots and forks.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use egressd::Access;
use guest_kernel::Setup;
use guest_kernel::wire::UNREADABLE_REQUEST;
use snapshot::Draft;
use vmm::worker::Lineage;

#[cfg(feature = "cli")]
use super::custody::Custody;
use super::{AGENT_TIMEOUT, Metadata, Sandbox, network};
use crate::error::Doing;
use crate::{Error, Options, Snapshot, lock, random};

const MAX_CHILDREN: usize = 100;
/// The shortest timeout that a socket accepts.
const NO_WAIT: Duration = Duration::from_nanos(1);
/// How long an adoption waits for the guest to thaw. A slower guest thaws all the same.
#[cfg(feature = "cli")]
const THAW_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a guest gets to write its files to its disk, if the snapshot can do without, and if it cannot.
const OPTIONAL_FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
const REQUIRED_FLUSH_TIMEOUT: Duration = Duration::from_secs(120);

/// What a snapshot holds. The disk has no journal, so only a flushed disk is whole without the memory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scope {
    /// Memory and disk as they are, which is the quickest.
    AsIs,
    /// Memory and disk, flushed if the guest does that in time.
    Flushed,
    /// Like `Flushed`, but it fails if the guest does not answer.
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only the daemon asks for it"))]
    Strict,
    /// The flushed disk alone.
    DiskOnly,
}

/// The state that pauses, snapshots and changes of access share. Its lock makes them run one at a time.
pub(super) struct Lifecycle {
    pub lineage: Lineage,
    /// `Some` if the VM outlives this process.
    #[cfg(feature = "cli")]
    pub custody: Option<Custody>,
    pub metadata: Metadata,
    pub options: Options,
    /// `Some` while the sandbox is paused.
    pub paused: Option<Frozen>,
    pub last_standstill: Duration,
}

/// The guest's processes, frozen by the agent.
pub(super) struct Frozen {
    /// The connection that carried the freeze. A thaw on the same connection cannot overtake the freeze.
    agent: UnixStream,
    has_answered: bool,
}

impl Frozen {
    fn thaw(self) {
        let _ = Setup::new().thaw().apply(&self.agent);
    }
}

impl Sandbox {
    /// Stops the vCPUs, and keeps the memory. Calls that need the guest wait until the sandbox is resumed.
    pub fn pause(&self) -> Result<(), Error> {
        let mut lifecycle = lock(&self.lifecycle);
        if lifecycle.paused.is_none() {
            lifecycle.paused = Some(self.freeze()?);
        }
        self.worker.pause().map_err(|error| self.explain(error))
    }

    /// Lets a paused sandbox continue.
    pub fn resume(&self) -> Result<(), Error> {
        let mut lifecycle = lock(&self.lifecycle);
        self.worker.resume().map_err(|error| self.explain(error))?;
        if let Some(frozen) = lifecycle.paused.take() {
            frozen.thaw();
        }
        Ok(())
    }

    /// Pauses or resumes a VM that may be in either state, with its processes frozen or not.
    #[cfg(feature = "cli")]
    pub(super) fn force_state(&self, is_paused: bool) -> Result<(), Error> {
        let frozen = Frozen { agent: self.agent()?, has_answered: true };
        let timeout = if is_paused { AGENT_TIMEOUT } else { THAW_TIMEOUT };
        frozen.agent.set_read_timeout(Some(timeout)).doing("set a timeout")?;
        lock(&self.lifecycle).paused = Some(frozen);
        if is_paused { self.pause() } else { self.resume() }
    }

    /// Stores the sandbox, with its processes, in the new directory `dir`. The sandbox then continues, unless
    /// it was paused.
    ///
    /// Only what has changed since the sandbox's last snapshot takes space. To suspend a sandbox, pause it,
    /// take a snapshot and drop the sandbox. To roll back, [`restore`](Self::restore) an earlier snapshot.
    pub fn snapshot(&self, dir: impl AsRef<Path>) -> Result<Snapshot, Error> {
        self.snapshot_with(dir.as_ref(), |draft| draft)
    }

    /// Like [`snapshot`](Self::snapshot), of the disk alone, which suits any host's CPU. The guest
    /// first writes out its files. [`reboot`](Self::reboot) makes a sandbox of such a snapshot.
    pub fn snapshot_disk(&self, dir: impl AsRef<Path>) -> Result<Snapshot, Error> {
        self.save(dir.as_ref(), Scope::DiskOnly, false)
    }

    /// Like [`snapshot`](Self::snapshot), of `scope`. With `uses_reserve`, it may use the disk's reserve.
    pub(crate) fn save(&self, dir: &Path, scope: Scope, uses_reserve: bool) -> Result<Snapshot, Error> {
        self.seal(dir, |draft| draft, scope, uses_reserve)
    }

    /// Makes up to 100 copies while the sandbox continues. Each has the sandbox's processes and a new hostname.
    pub fn fork(&self, count: usize) -> Result<Vec<Self>, Error> {
        if count > MAX_CHILDREN {
            return Err(Error::Invalid(format!("a fork makes at most {MAX_CHILDREN} copies, not {count}")));
        }
        let snapshot = self.transient_snapshot()?;
        let options = lock(&self.lifecycle).options.clone();
        (0..count).map(|_| Self::restore(&snapshot, &options.clone().hostname(random::id()))).collect()
    }

    /// Replaces what the sandbox may reach, and ends the connections that `access` does not allow.
    pub fn set_access(&self, access: Access) -> Result<(), Error> {
        let mut lifecycle = lock(&self.lifecycle);
        let placeholders_before = lifecycle.metadata.placeholders.len();
        let (access, setup) = network::keep_placeholders(access, &mut lifecycle.metadata, Setup::new())?;
        self.link.update(access.clone());
        lifecycle.options.access = access;
        let told = if lifecycle.metadata.placeholders.len() == placeholders_before {
            Ok(())
        } else if lifecycle.paused.is_some() {
            // A paused guest cannot reply. It takes the request when it is resumed.
            let _ = self.call(Some(NO_WAIT), |agent| setup.apply(&agent));
            Ok(())
        } else {
            self.call(Some(AGENT_TIMEOUT), |agent| setup.apply(&agent))
        };
        #[cfg(feature = "cli")]
        if let Lifecycle { custody: Some(custody), metadata, .. } = &mut *lifecycle {
            custody.record_placeholders(metadata)?;
        }
        told
    }

    /// How long the sandbox's processes were frozen for its last snapshot or fork.
    #[doc(hidden)]
    pub fn last_standstill(&self) -> Duration {
        lock(&self.lifecycle).last_standstill
    }

    /// A snapshot that lasts only as long as it is open. The sandbox shares its memory with those restored from it.
    pub(crate) fn transient_snapshot(&self) -> Result<Snapshot, Error> {
        let mut lifecycle = lock(&self.lifecycle);
        let scratch_dir = &lifecycle.options.scratch_dir;
        let dir = tempfile::tempdir_in(scratch_dir).on("write in", scratch_dir)?;
        let keep_free = lifecycle.options.disk_reserve.unwrap_or(0);
        let Lifecycle { lineage, metadata, paused, last_standstill, .. } = &mut *lifecycle;
        let mut capture_and_share = || {
            // From here on the RAM stays equal to the snapshot.
            self.worker.pause()?;
            let snapshot =
                lineage.seal(&dir.path().join("fork"), Draft::transient, |generations, draft| {
                    draft.keep_free(keep_free);
                    self.capture(generations, draft, metadata, false)
                })?;
            // After a failure the sandbox has kept its own pages, or has stopped and says why at its next call.
            let _ = self.worker.share_memory(&snapshot);
            Ok(snapshot)
        };
        let is_paused = paused.is_some();
        self.while_frozen(paused.as_ref(), last_standstill, |_| {
            let snapshot = capture_and_share();
            if !is_paused {
                self.worker.resume()?;
            }
            snapshot
        })
    }

    /// Takes a snapshot of the kind that `configure` chooses, such as [`Draft::disks_only`].
    pub(crate) fn snapshot_with(&self, dir: &Path, configure: fn(Draft) -> Draft) -> Result<Snapshot, Error> {
        self.seal(dir, configure, Scope::AsIs, false)
    }

    fn seal(
        &self,
        dir: &Path,
        configure: fn(Draft) -> Draft,
        scope: Scope,
        uses_reserve: bool,
    ) -> Result<Snapshot, Error> {
        let mut lifecycle = lock(&self.lifecycle);
        let keep_free = if uses_reserve { 0 } else { lifecycle.options.disk_reserve.unwrap_or(0) };
        let Lifecycle { lineage, metadata, paused, last_standstill, .. } = &mut *lifecycle;
        let parent = lineage.parent().clone();
        #[cfg(feature = "cli")]
        let since = lineage.since();
        let fill = |generations, draft: &mut Draft| {
            draft.keep_free(keep_free);
            self.while_frozen(paused.as_ref(), last_standstill, |frozen| {
                let is_flushed = self.flush(scope, frozen, paused.is_some())?;
                self.capture(generations, draft, metadata, is_flushed)
            })
        };
        let snapshot = match scope {
            Scope::DiskOnly => lineage.seal_disks(dir, fill)?,
            Scope::AsIs | Scope::Flushed | Scope::Strict => lineage.seal(dir, configure, fill)?,
        };
        if let Some(checked) = &lifecycle.options.checked_layers {
            checked.trust_new(snapshot.contents(), &parent);
        }
        #[cfg(feature = "cli")]
        if lifecycle.lineage.since() != since {
            // The snapshot is whole even if this fails.
            let _ = self.record_lineage(&mut lifecycle);
        }
        Ok(snapshot)
    }

    /// Has the guest write its files to its disk, as far as `scope` asks. Returns whether it has.
    fn flush(&self, scope: Scope, frozen: &Frozen, is_paused: bool) -> Result<bool, Error> {
        let timeout = match scope {
            Scope::AsIs => return Ok(false),
            Scope::Flushed | Scope::Strict => OPTIONAL_FLUSH_TIMEOUT,
            Scope::DiskOnly => REQUIRED_FLUSH_TIMEOUT,
        };
        if !frozen.has_answered {
            let silence = guest_kernel::Error::from(io::Error::from(io::ErrorKind::TimedOut));
            return if scope == Scope::Flushed { Ok(false) } else { Err(silence.into()) };
        }
        // The processes stay frozen meanwhile.
        if is_paused {
            self.worker.resume()?;
        }
        let flushed = self.call(Some(timeout), |agent| Setup::new().flush().apply(&agent));
        if is_paused {
            self.worker.pause()?;
        }
        match flushed {
            Ok(()) => Ok(true),
            Err(_) if scope != Scope::DiskOnly => Ok(false),
            Err(error) if error.to_string().contains(UNREADABLE_REQUEST) => Err(Error::Invalid(
                "the guest is from a release that saved no disk alone; pause it whole, and reboot it".into(),
            )),
            Err(error) => Err(error),
        }
    }

    /// Fills `draft`, and returns the machine's state and the encoded metadata.
    fn capture(
        &self,
        generations: (u64, u64),
        draft: &mut Draft,
        metadata: &Metadata,
        is_flushed: bool,
    ) -> Result<(Vec<u8>, Vec<u8>), Error> {
        let state = self.worker.capture(generations, draft)?;
        let metadata = Metadata { network: self.link.save(), is_flushed, ..metadata.clone() };
        Ok((state, metadata.encode()))
    }

    /// Runs `work` with the guest's processes frozen, as those of a paused guest are already, and times that.
    fn while_frozen<T>(
        &self,
        paused: Option<&Frozen>,
        standstill: &mut Duration,
        work: impl FnOnce(&Frozen) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let start = Instant::now();
        let outcome = match paused {
            Some(frozen) => work(frozen),
            None => {
                let frozen = self.freeze()?;
                let outcome = work(&frozen);
                frozen.thaw();
                outcome
            }
        };
        *standstill = start.elapsed();
        outcome.map_err(|error| self.explain(error))
    }

    fn freeze(&self) -> Result<Frozen, Error> {
        let agent = self.agent()?;
        agent.set_read_timeout(Some(AGENT_TIMEOUT)).doing("set a timeout")?;
        // A failure is ignored, so that a guest cannot prevent a pause or a snapshot by not replying.
        let has_answered = Setup::new().freeze().apply(&agent).is_ok();
        Ok(Frozen { agent, has_answered })
    }
}
