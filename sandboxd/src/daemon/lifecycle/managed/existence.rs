//! How a sandbox comes to this host, and how it leaves.

use std::fs;
use std::sync::Arc;

use super::Managed;
use crate::daemon::clock::{self, now};
use crate::daemon::database::Survive;
use crate::daemon::lifecycle::record::{SandboxRecord, WAKE_SECONDS};
use crate::daemon::lifecycle::state::Cause;
use crate::daemon::lifecycle::vm::{GuestSetup, Origin};
use crate::daemon::refusal::{Kind, Result};
use crate::files::remove_all_but;
use crate::lock;
use crate::worker::Adoption;

impl Managed {
    pub(in crate::daemon::lifecycle) fn begin(&self) -> Result<()> {
        let next = self.record().after(Cause::Create)?;
        self.announce(Cause::Create, Arc::new(next));
        Ok(())
    }

    /// Gives a new sandbox its first VM. `origin` is called only once the sandbox has been admitted.
    pub(in crate::daemon::lifecycle) fn start(
        &mut self,
        origin: impl FnOnce() -> Result<Origin>,
        setup: GuestSetup,
        timeout_seconds: u32,
    ) -> Result<Arc<SandboxRecord>> {
        let mut next = self.record().after(Cause::Started)?;
        let admission = Arc::clone(&self.services().admission);
        let _ticket = admission.admit(&next.id, next.claim_with_vm())?;
        let vm = self.start_vm(origin()?, setup)?;
        next.ends = clock::after(timeout_seconds);
        self.commit_with_vm(Cause::Started, next, Survive::DaemonCrash, vm)
    }

    /// Ends a sandbox whose start has failed.
    pub(in crate::daemon::lifecycle) fn abandon_if_starting(&self) {
        let record = self.record();
        if let Some(state) = record.state.after(Cause::StartFailed, now()) {
            self.handle.replace_vm(None);
            self.announce(Cause::StartFailed, Arc::new(SandboxRecord { state, ..(*record).clone() }));
            lock(&self.context.handles).remove(&record.id);
        }
    }

    /// Takes up a stored sandbox. `crash` says why its last daemon did not store the sandbox whole, if it did not.
    pub(in crate::daemon::lifecycle) fn load(&self, crash: Option<&str>, survive: Survive) -> Result<()> {
        let record = self.record();
        if let Some(why) = crash {
            let mut next = record.after(Cause::LoadAfterCrash)?;
            if record.state.is_usable() {
                next.failure = Some(why.into());
            }
            next.extend_timeout(WAKE_SECONDS);
            self.commit(Cause::LoadAfterCrash, next, survive)?;
            return Ok(());
        }
        let mut next = record.after(Cause::Load)?;
        if let Some(since) = record.state.suspended_since()
            && record.state.resume_as().is_some()
        {
            // The time for which we kept the sandbox from running does not count against its timeout.
            next.ends += (now() - since).max(0);
        } else if next.ends == record.ends && self.services().table.get(&record.id).is_some() {
            // Nothing has changed, and a restart should not write thousands of records again.
            self.announce(Cause::Load, record);
            return Ok(());
        }
        self.commit(Cause::Load, next, survive)?;
        Ok(())
    }

    /// Takes over the VM that outlived the sandbox's last daemon. After an error the VM runs on, with no daemon.
    pub(in crate::daemon::lifecycle) fn adopt(&mut self, worker: &str) -> Result<Adoption<()>> {
        let record = self.record();
        let next = record.after(Cause::Adopt)?;
        // This comes first, as the adoption gives the VM its network back.
        if let Some(fence) = self.context.fence() {
            match fence.confirm_ownership(&record) {
                Err(moved) if moved.kind == Kind::Conflict => return Ok(Adoption::Gone(moved.message)),
                confirmed => confirmed?,
            }
        }
        let access = self.services().access.resolve(&record.tenant, &record.egress)?;
        let mut mounts = Vec::new();
        for mount in &record.mounts {
            match self.services().mounts.resolve(&record.tenant, record.user.as_deref(), mount) {
                Ok(mount) => mounts.push(mount),
                Err(error) => {
                    tracing::warn!(sandbox = record.id, path = mount.path, %error, "a mount is cut off")
                }
            }
        }
        match self.services().hypervisor.adopt(worker, &record, access, mounts)? {
            Adoption::Adopted(vm) => self.handle.replace_vm(Some(vm)),
            Adoption::Gone(why) => return Ok(Adoption::Gone(why)),
        }
        self.is_timeout_held = true;
        // Nothing is written, so that an adoption works on a full disk.
        self.announce(Cause::Adopt, Arc::new(next));
        Ok(Adoption::Adopted(()))
    }

    /// Lets an adopted sandbox time out again. Nobody could extend a timeout that passed while no daemon served.
    pub(in crate::daemon::lifecycle) fn release_timeout(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_timeout_held) && self.record().ends <= now() {
            let mut next = self.record().after(Cause::Amend)?;
            next.extend_timeout(WAKE_SECONDS);
            // The next daemon would do the same, so this need not be stored.
            self.announce(Cause::Amend, Arc::new(next));
        }
        Ok(())
    }

    /// Ends the sandbox for good: on this host, and wherever else a copy is.
    pub(in crate::daemon::lifecycle) fn kill(&mut self, cause: Cause) -> Result<()> {
        let record = self.record();
        let fence = self.context.fence();
        let release = || match &fence {
            Some(fence) => fence.release(&record, cause),
            None => Ok(()),
        };
        let released = release();
        self.remove(cause)?;
        // On a full disk, the removal has just made room.
        released.or_else(|_| release())
    }

    /// Removes this host's copy of a sandbox that now belongs to another node.
    pub(in crate::daemon) fn forget_moved(&mut self) -> Result<()> {
        self.remove(Cause::Moved)
    }

    pub(super) fn remove(&mut self, cause: Cause) -> Result<()> {
        let record = self.record();
        let next = record.after(cause)?;
        // After a crash of the host, a record must not name a snapshot that has been removed.
        let stored = self.services().table.get(&record.id);
        let survive = stored.map_or(Survive::DaemonCrash, |stored| stored.durability());
        let first_try = self.commit(cause, next.clone(), survive);
        self.handle.replace_vm(None);
        // On a full disk, the database needs the room. After any other failure, the files stay with their record.
        if first_try.as_ref().is_err_and(|refusal| refusal.kind == Kind::Capacity) {
            let _ = fs::remove_dir_all(self.dir());
        }
        if let Err(error) = first_try.or_else(|_| self.commit(cause, next, survive)) {
            let mut lost = record.after(Cause::RemovalFailed)?;
            lost.failure = Some(format!("it was ended, but its record could not be removed: {error}"));
            self.announce(Cause::RemovalFailed, Arc::new(lost));
            self.removal_failed = Some(now());
            return Err(error);
        }
        let _ = fs::remove_dir_all(self.dir());
        lock(&self.context.handles).remove(&record.id);
        Ok(())
    }

    /// Removes the snapshots that a crash left behind. Returns how many there were.
    pub(in crate::daemon::lifecycle) fn remove_stray_snapshots(&self) -> usize {
        // After a failed write, the record on the disk may name another snapshot than this record does.
        if self.removal_failed.is_some() || self.services().table.settle().is_err() {
            return 0;
        }
        let number = self.record().state.snapshot();
        // With the record's own snapshot missing, another may be all that is left. `sandboxd fsck` can put it in place.
        if number.is_some_and(|number| !self.snapshot_dir(number).exists()) {
            return 0;
        }
        let needed: Vec<_> = self.record().folders().iter().map(u64::to_string).collect();
        remove_all_but(&self.dir(), |name| needed.iter().any(|folder| folder == name))
    }
}
