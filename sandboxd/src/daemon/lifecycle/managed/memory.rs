//! Pausing, storing and restoring a sandbox. When one of these fails, the sandbox is as it was.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use snapshot::Draft;

use super::Managed;
use crate::Snapshot;
use crate::daemon::admission::{Admission, Ticket};
use crate::daemon::clock::now;
use crate::daemon::database::Survive;
use crate::daemon::lifecycle::record::{SandboxRecord, WAKE_SECONDS, not_found};
use crate::daemon::lifecycle::state::{Cause, ResumeAs};
use crate::daemon::lifecycle::timeline::{Place, PointKind};
use crate::daemon::lifecycle::vm::{GuestSetup, Origin, Reserve, Vm, VmRequest, has_memory};
use crate::daemon::refusal::{Kind, Refusal, Result};
use crate::sandbox::Scope;

impl Managed {
    pub(in crate::daemon::lifecycle) fn pause(&self) -> Result<()> {
        let next = self.record().after(Cause::Pause)?;
        let vm = self.require_vm()?;
        vm.pause()?;
        if let Err(error) = self.commit(Cause::Pause, next, self.record().durability()) {
            let _ = vm.resume();
            return Err(error);
        }
        Ok(())
    }

    /// Makes the sandbox run for at least `seconds` more.
    pub(in crate::daemon::lifecycle) fn resume(&mut self, seconds: u32) -> Result<Arc<SandboxRecord>> {
        let record = self.record();
        if !record.state.has_vm() {
            return self.wake(seconds, Origin::Snapshot);
        }
        let start = Instant::now();
        let mut next = record.after(Cause::Resume)?;
        let vm = self.require_vm()?;
        let was_paused = !record.state.is_running();
        if was_paused {
            vm.resume()?;
        }
        next.extend_timeout(seconds);
        let committed = self.commit(Cause::Resume, next, record.durability());
        match &committed {
            Ok(_) if was_paused => self.services().metrics.resume.observe(start.elapsed().as_secs_f64()),
            Err(_) if was_paused => _ = vm.pause(),
            Ok(_) | Err(_) => {}
        }
        committed
    }

    /// Like [`resume`](Self::resume), but a sandbox that does not run boots from its disk.
    pub(in crate::daemon::lifecycle) fn reboot(&mut self, seconds: u32) -> Result<Arc<SandboxRecord>> {
        let state = self.record().state;
        if state.is_running() {
            return self.resume(seconds);
        }
        if state.has_vm() {
            self.suspend(Cause::Suspend, Scope::Flushed)?;
        }
        self.wake(seconds, Origin::Disk)
    }

    /// Gives a suspended sandbox a VM.
    fn wake(&mut self, seconds: u32, origin: fn(Snapshot) -> Origin) -> Result<Arc<SandboxRecord>> {
        let start = Instant::now();
        let record = self.record();
        let mut next = record.after(Cause::Resume)?;
        let admission = Arc::clone(&self.services().admission);
        let _ticket = admit_again(&admission, &record)?;
        let origin = origin(self.open_snapshot()?);
        if matches!(origin, Origin::Disk(_)) {
            next.main_pid = None;
        }
        let vm = self.restore_vm(origin).map_err(advise_reboot)?;
        next.extend_timeout(seconds);
        let resumed = self.commit_with_vm(Cause::Resume, next, record.durability(), vm)?;
        self.services().metrics.resume.observe(start.elapsed().as_secs_f64());
        Ok(resumed)
    }

    pub(in crate::daemon::lifecycle) fn suspend(&self, cause: Cause, scope: Scope) -> Result<()> {
        let record = self.record();
        if !record.state.has_vm() {
            return Err(record.refusal());
        }
        let vm = self.require_vm()?;
        vm.pause()?;
        if let Err(error) = self.store(&*vm, cause, scope, Reserve::Use) {
            if record.state.is_running() {
                let _ = vm.resume();
            }
            return Err(error);
        }
        self.handle.replace_vm(None);
        Ok(())
    }

    /// Suspends a sandbox that is in memory, with a note of the state to bring it back to.
    pub(in crate::daemon) fn evacuate(&self) -> Result<()> {
        if !self.record().state.has_vm() {
            return Ok(());
        }
        match self.suspend(Cause::Evacuate, Scope::Flushed) {
            // A VM that has ended by itself leaves nothing to store.
            Err(_) if self.follow_vm_exit()? => Ok(()),
            outcome => outcome,
        }
    }

    /// Brings back a sandbox that an evacuation or a crash suspended. Any other sandbox is left alone.
    pub(in crate::daemon) fn revive(&mut self) -> Result<()> {
        match self.record().state.resume_as() {
            Some(ResumeAs::Running) => _ = self.resume(0)?,
            Some(ResumeAs::Paused) => self.restore_paused()?,
            None => {}
        }
        Ok(())
    }

    /// Commits once, so that neither a crash nor a failed write leaves the sandbox running.
    fn restore_paused(&mut self) -> Result<()> {
        let record = self.record();
        let next = record.after(Cause::Resume)?.after(Cause::Pause)?;
        let admission = Arc::clone(&self.services().admission);
        let _ticket = admit_again(&admission, &record)?;
        let vm = self.restore_vm(Origin::Snapshot(self.open_snapshot()?))?;
        vm.pause().inspect_err(|_| vm.stop())?;
        self.commit_with_vm(Cause::Resume, next, record.durability(), vm)?;
        Ok(())
    }

    /// Stores what the sandbox goes back to after a crash. A suspended sandbox is stored already.
    pub(in crate::daemon) fn checkpoint(&mut self) -> Result<()> {
        let stored = self.check_room().and_then(|()| match self.vm() {
            Some(vm) => self.store(&*vm, Cause::Checkpoint, Scope::AsIs, Reserve::Keep),
            None => self.keep_suspend(),
        });
        self.last_checkpoint = now();
        stored
    }

    /// Refuses to store more than the sandbox must: a suspend alone may use the reserve, or go over the quota.
    fn check_room(&self) -> Result<()> {
        let admission = &self.services().admission;
        admission.check_disk()?;
        admission.check_storage(&self.record().tenant)
    }

    /// Takes the sandbox's next snapshot. An earlier one goes only once the database names the new one.
    fn store(&self, vm: &dyn Vm, cause: Cause, scope: Scope, reserve: Reserve) -> Result<()> {
        let record = self.record();
        let dir = self.clear_next_snapshot_dir()?;
        vm.snapshot(&dir, scope, reserve)?;
        self.services().images.try_to_bring_in(&dir);
        let mut next = record.after(cause)?;
        next.set_disk_only(scope == Scope::DiskOnly);
        let kind = if cause == Cause::Checkpoint { PointKind::Checkpoint } else { PointKind::Suspend };
        next.timeline.add_checkpoint(&record.id, kind, record.state.next_snapshot());
        next.let_go_of_old_checkpoints();
        if cause == Cause::Shed {
            next.failure = Some("it was suspended, as its host was short of memory".into());
        }
        self.commit(cause, next, Survive::HostCrash)?;
        self.remove_snapshots_of(&record);
        Ok(())
    }

    fn clear_next_snapshot_dir(&self) -> Result<PathBuf> {
        // A write that failed may have named this folder.
        self.services().table.settle()?;
        let dir = self.snapshot_dir(self.record().state.next_snapshot());
        // A crash may have left a snapshot that the database never heard of.
        let _ = fs::remove_dir_all(&dir);
        Ok(dir)
    }

    /// Removes the folders that the record `earlier` needed, and that the present record does not.
    pub(super) fn remove_snapshots_of(&self, earlier: &SandboxRecord) {
        for &number in earlier.folders().difference(&self.record().folders()) {
            let _ = fs::remove_dir_all(self.snapshot_dir(number));
        }
    }

    /// Puts the sandbox, under its own id, back to a snapshot, of which a copy becomes the sandbox's checkpoint.
    /// `snapshot` opens what `target` names, and is called only once there is room for the VM.
    pub(in crate::daemon) fn roll_back(
        &mut self,
        target: Place,
        snapshot: impl FnOnce() -> Result<Snapshot>,
    ) -> Result<()> {
        let record = self.record();
        let mut next = record.after(Cause::RollBack)?;
        let admission = Arc::clone(&self.services().admission);
        let _ticket = admit_again(&admission, &record)?;
        let dir = self.clear_next_snapshot_dir()?;
        let checkpoint = copy_snapshot(&snapshot()?, &dir)?;
        next.set_disk_only(!has_memory(&checkpoint));
        next.timeline.roll_back(target, record.state.next_snapshot());
        next.let_go_of_old_checkpoints();
        let vm =
            self.restore_vm(Origin::Snapshot(checkpoint)).inspect_err(|_| _ = fs::remove_dir_all(&dir))?;
        next.extend_timeout(if record.state.has_vm() { 0 } else { WAKE_SECONDS });
        self.commit_with_vm(Cause::RollBack, next, Survive::HostCrash, vm)?;
        self.remove_snapshots_of(&record);
        Ok(())
    }

    /// Stores a copy of the sandbox, which outlives it, in the new folder `dir`.
    pub(in crate::daemon) fn copy_to(&self, dir: &Path, scope: Scope) -> Result<()> {
        self.check_room()?;
        let record = self.record();
        if record.state.has_vm() {
            self.require_vm()?.snapshot(dir, scope, Reserve::Keep)?;
        } else if scope == Scope::DiskOnly && !record.is_disk_only {
            return Err(
                Kind::Conflict.because("resume the sandbox first, to take a snapshot of its disk alone")
            );
        } else {
            copy_snapshot(&self.open_snapshot()?, dir)?;
        }
        self.services().images.try_to_bring_in(dir);
        Ok(())
    }

    pub(in crate::daemon::lifecycle) fn snapshot_for_forks(&self) -> Result<Snapshot> {
        self.services().admission.check_disk()?;
        if self.record().state.has_vm() {
            self.require_vm()?.transient_snapshot()
        } else {
            self.open_snapshot()
        }
    }

    pub(super) fn open_snapshot(&self) -> Result<Snapshot> {
        let record = self.record();
        let number = record.state.snapshot().ok_or_else(|| not_found(&record.id))?;
        let dir = self.snapshot_dir(number);
        if let Some(fence) = self.context.fence()
            && !dir.exists()
        {
            fence.fetch_snapshot(&record, &dir)?;
        }
        Ok(Snapshot::open(dir)?)
    }

    fn restore_vm(&self, origin: Origin) -> Result<Arc<dyn Vm>> {
        if let Some(fence) = self.context.fence() {
            fence.confirm_ownership(&self.record())?;
        }
        self.start_vm(origin, GuestSetup::default())
    }

    pub(super) fn start_vm(&self, origin: Origin, setup: GuestSetup) -> Result<Arc<dyn Vm>> {
        let record = self.record();
        let access = self.services().access.resolve(&record.tenant, &record.egress)?;
        let resolve = |mount| self.services().mounts.resolve(&record.tenant, record.user.as_deref(), mount);
        let mounts = record.mounts.iter().map(resolve).collect::<Result<_>>()?;
        self.services().hypervisor.start(VmRequest { record: &record, origin, access, mounts, setup })
    }

    /// Commits a transition that gives the sandbox the VM `new`. If that fails, `new` is stopped.
    pub(super) fn commit_with_vm(
        &mut self,
        cause: Cause,
        mut next: SandboxRecord,
        survive: Survive,
        new: Arc<dyn Vm>,
    ) -> Result<Arc<SandboxRecord>> {
        next.worker = new.worker();
        let next = self.services().table.put(next, survive).inspect_err(|_| new.stop())?;
        // Whoever reads that the sandbox runs must find its VM.
        self.handle.replace_vm(Some(new));
        self.announce(cause, Arc::clone(&next));
        self.last_checkpoint = now();
        Ok(next)
    }
}

fn advise_reboot(mut refusal: Refusal) -> Refusal {
    if refusal.message.starts_with("cannot restore the snapshot") {
        refusal.message += "; its files can be had by `sandboxd resume --reboot`, or on_resume=\"reboot\"";
    }
    refusal
}

/// Makes the new folder `dir`, which shares the layers of `source` and outlives it.
fn copy_snapshot(source: &Snapshot, dir: &Path) -> Result<Snapshot> {
    Ok(Draft::new(dir, source.contents().clone())?.publish(source.state().into(), source.note().into())?)
}

/// Admits another VM for a sandbox that exists already.
fn admit_again<'a>(admission: &'a Admission, record: &SandboxRecord) -> Result<Ticket<'a>> {
    match record.state.resume_as() {
        Some(_) => admission.admit_moved(&record.id, record.claim_with_vm()),
        None => admission.admit(&record.id, record.claim_with_vm()),
    }
}
