//! A sandbox's changes of state. Each runs under the sandbox's lock, and may block.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::record::Live;
use super::refusal::{Kind, Refusal, Result};
use super::remote::Delivery;
use super::store::{Record, Survive};
use super::{Daemon, SandboxRecord, State, now};
use crate::{Sandbox, Snapshot, lock};

/// How long traffic keeps a sandbox that it woke.
pub(super) const WOKEN_SECONDS: u32 = 300;

/// E2B's SDKs look for these words.
pub(crate) fn not_found(id: &str) -> Refusal {
    Kind::NotFound.because(format!("the sandbox {id:?} was not found"))
}

impl Daemon {
    /// Another tenant's sandbox is one that does not exist.
    pub(crate) fn find(&self, tenant: &str, id: &str) -> Result<Arc<SandboxRecord>> {
        match self.sandboxes.get(id).filter(|record| record.tenant == tenant) {
            Some(record) if record.state == State::Lost => {
                let why = record.mishap.as_deref().unwrap_or_default();
                Err(Kind::NotFound.because(format!("{}, as it was lost: {why}", not_found(id))))
            }
            found => found.ok_or_else(|| not_found(id)),
        }
    }

    pub(crate) fn live(&self, id: &str) -> Result<Arc<Live>> {
        lock(&self.live).get(id).cloned().ok_or_else(|| not_found(id))
    }

    pub(super) fn operate<T>(
        &self,
        tenant: &str,
        id: &str,
        operation: impl FnOnce(Arc<SandboxRecord>, &Live) -> Result<T>,
    ) -> Result<T> {
        let live = self.find(tenant, id).and_then(|_| self.live(id))?;
        let _alone = lock(&live.operation);
        Kind::NotFound.unless(!live.is_retired(), || not_found(id).message)?;
        let outcome = operation(self.find(tenant, id)?, &live);
        live.changed.notify_one();
        self.touch(id);
        outcome
    }

    /// The VM, for traffic. It is woken if it asked for that, or if we stopped it ourselves.
    pub(crate) fn running(&self, record: &SandboxRecord) -> Result<Arc<Sandbox>> {
        let gone = |why: &str| Kind::Unreachable.because(format!("{}{why}", not_found(&record.id)));
        if record.state != State::Running {
            if !record.auto_resume && record.resume_as != Some(State::Running) {
                return Err(gone(" among those that are running; connect to it first"));
            }
            self.live(&record.id).iter().for_each(|live| drop(live.moving.blocking_read()));
            self.resume(&record.tenant, &record.id, if record.auto_resume { WOKEN_SECONDS } else { 0 })?;
        }
        self.live(&record.id).ok().and_then(|live| live.vm()).ok_or_else(|| gone(""))
    }

    /// For settings that need no word with the VM.
    pub(crate) fn amend(
        &self,
        tenant: &str,
        id: &str,
        change: impl FnOnce(&mut SandboxRecord),
    ) -> Result<()> {
        self.operate(tenant, id, |_, _| self.sandboxes.update(id, Survive::DaemonCrash, change).map(drop))
    }

    pub(crate) fn pause(&self, tenant: &str, id: &str) -> Result<()> {
        self.operate(tenant, id, |record, live| {
            let vm =
                live.vm().filter(|_| record.state == State::Running).ok_or_else(|| already_paused(id))?;
            vm.pause()?;
            let noted =
                self.sandboxes.update(id, Survive::DaemonCrash, |record| record.state = State::Paused);
            noted.map(drop).inspect_err(|_| drop(vm.resume()))
        })
    }

    pub(crate) fn suspend(&self, tenant: &str, id: &str) -> Result<()> {
        self.operate(tenant, id, |record, live| self.suspend_locked(&record, live, None))
    }

    /// If it fails, the sandbox is as it was.
    pub(super) fn suspend_locked(
        &self,
        record: &SandboxRecord,
        live: &Live,
        resume_as: Option<State>,
    ) -> Result<()> {
        let vm = live.vm().ok_or_else(|| already_paused(&record.id))?;
        vm.pause()?;
        let stored = self.store_vm(record, (live, &vm), |record| {
            (record.state, record.suspended, record.resume_as) = (State::Suspended, now(), resume_as);
        });
        match &stored {
            Ok(()) => {
                live.replace_vm(None);
                tracing::info!(sandbox = record.id, "suspended");
            }
            Err(_) if record.state == State::Running => drop(vm.resume()),
            Err(_) => {}
        }
        stored
    }

    /// Stores what the sandbox goes back to after a crash.
    pub(crate) fn checkpoint(&self, tenant: &str, id: &str) -> Result<()> {
        self.operate(tenant, id, |record, live| self.checkpoint_locked(&record, live))
    }

    pub(super) fn checkpoint_locked(&self, record: &SandboxRecord, live: &Live) -> Result<()> {
        let stored = self
            .check_disk()
            .and_then(|()| live.vm().map_or(Ok(()), |vm| self.store_vm(record, (live, &vm), |_| ())));
        live.last_checkpoint.store(now(), Ordering::Relaxed);
        stored
    }

    /// The old snapshot goes only once the database names the new one.
    fn store_vm(
        &self,
        record: &SandboxRecord,
        (live, vm): (&Live, &Sandbox),
        change: impl FnOnce(&mut SandboxRecord),
    ) -> Result<()> {
        let number = record.stored.map_or(0, |old| old + 1);
        let dir = self.stored_dir(&record.id, number);
        // A crash may have left one that the database never heard of.
        let _ = fs::remove_dir_all(&dir);
        vm.snapshot(&dir)?;
        live.delivery.send_modify(Delivery::begin);
        self.sandboxes.update(&record.id, Survive::HostCrash, |record| {
            record.stored = Some(number);
            change(record);
        })?;
        let _ = record.stored.map(|old| fs::remove_dir_all(self.stored_dir(&record.id, old)));
        Ok(())
    }

    /// Makes it run for at least `seconds` more. Also returns whether it had to be woken.
    pub(crate) fn resume(&self, tenant: &str, id: &str, seconds: u32) -> Result<(Arc<SandboxRecord>, bool)> {
        self.operate(tenant, id, |record, live| {
            let (_ticket, restored) = match live.vm() {
                Some(vm) if record.state == State::Paused => vm.resume().map(|()| (None, None))?,
                Some(_) => (None, None),
                None => {
                    (Some(self.admit(&record)?), Some(self.restore(&record, &self.open_stored(&record)?)?))
                }
            };
            let note = || self.sandboxes.update(id, Survive::DaemonCrash, |record| record.run_for(seconds));
            let resumed = match restored {
                Some(vm) => self.adopt_vm(&record, live, vm, note)?,
                None => note()?,
            };
            Ok((resumed, record.state != State::Running))
        })
    }

    /// Puts the sandbox, under its own id, back to a snapshot. If that fails, it is as it was.
    pub(crate) fn roll_back(&self, tenant: &str, id: &str, snapshot: &str) -> Result<()> {
        self.operate(tenant, id, |record, live| {
            let snapshot = self.snapshot_record(tenant, snapshot)?;
            let fits = snapshot.sizes == [record.cpus, record.memory_mib, record.disk_mib];
            Kind::Conflict.unless(fits, || "the snapshot is of a sandbox of another size".into())?;
            let _ticket = self.admit(&record)?;
            let restored = self.restore(&record, &self.open_snapshot(&snapshot)?)?;
            let seconds = if record.in_memory() { 0 } else { WOKEN_SECONDS };
            // A crash must not bring back what was just undone.
            let note = || {
                self.sandboxes.update(id, Survive::HostCrash, |record| {
                    record.stored = None;
                    record.run_for(seconds);
                })
            };
            self.adopt_vm(&record, live, restored, note)?;
            let _ = fs::remove_dir_all(self.sandbox_dir(id));
            Ok(())
        })
    }

    fn restore(&self, record: &SandboxRecord, snapshot: &Snapshot) -> Result<Sandbox> {
        self.confirm_ownership(record)?;
        Ok(Sandbox::restore(snapshot, &self.options(record)?)?)
    }

    /// If `note` fails, the sandbox keeps the VM that it had, or has none.
    fn adopt_vm<T>(
        &self,
        record: &SandboxRecord,
        live: &Live,
        new: Sandbox,
        note: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let noted = if record.in_memory() {
            note().inspect(|_| live.replace_vm(Some(new)))?
        } else {
            // Whoever reads that it runs must find its VM.
            live.replace_vm(Some(new));
            note().inspect_err(|_| live.replace_vm(None))?
        };
        live.last_checkpoint.store(now(), Ordering::Relaxed);
        tracing::info!(sandbox = record.id, "restored");
        Ok(noted)
    }

    /// Also forgets one that was lost.
    pub(crate) fn kill(&self, tenant: &str, id: &str) -> Result<()> {
        let owned =
            || self.sandboxes.get(id).filter(|record| record.tenant == tenant).ok_or_else(|| not_found(id));
        let killed = owned().and_then(|_| self.live(id)).and_then(|live| {
            let _alone = lock(&live.operation);
            Kind::NotFound.unless(!live.is_retired(), || not_found(id).message)?;
            self.kill_locked(&*owned()?, &live, true)
        });
        self.confirm_removal(tenant, id).and(killed)
    }

    pub(super) fn kill_locked(&self, record: &SandboxRecord, live: &Live, is_asked_for: bool) -> Result<()> {
        let noted = self.note_removal(record, is_asked_for);
        self.forget_locked(record, live)?;
        tracing::info!(sandbox = record.id, "killed");
        noted.or_else(|_| self.note_removal(record, is_asked_for))
    }

    /// Removes all that this node has of it.
    pub(super) fn forget_locked(&self, record: &SandboxRecord, live: &Live) -> Result<()> {
        // On a full disk the database needs the room that this frees.
        let survive = if record.stored.is_some() { Survive::HostCrash } else { Survive::DaemonCrash };
        let forgotten = self.sandboxes.remove(&record.id, survive);
        live.replace_vm(None);
        let _ = fs::remove_dir_all(self.sandbox_dir(&record.id));
        forgotten.or_else(|_| self.sandboxes.remove(&record.id, survive))?;
        live.retired.store(true, Ordering::SeqCst);
        lock(&self.live).remove(&record.id);
        self.audit.close(&record.id);
        live.changed.notify_one();
        Ok(())
    }

    pub(super) fn sandbox_dir(&self, id: &str) -> PathBuf {
        self.dir.join("sandboxes").join(id)
    }

    pub(super) fn stored_dir(&self, id: &str, number: u64) -> PathBuf {
        self.sandbox_dir(id).join(number.to_string())
    }

    pub(super) fn open_stored(&self, record: &SandboxRecord) -> Result<Snapshot> {
        let dir = self.stored_dir(&record.id, record.stored.ok_or_else(|| not_found(&record.id))?);
        self.fetch(SandboxRecord::KIND, &record.id, &dir, |_| true)?;
        Ok(Snapshot::open(dir)?)
    }
}

fn already_paused(id: &str) -> Refusal {
    Kind::Conflict.because(format!("the sandbox {id} is already paused"))
}
