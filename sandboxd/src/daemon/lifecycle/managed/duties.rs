//! What a sandbox's task does with no caller: at its deadlines, and when its VM ends.

use super::Managed;
use crate::daemon::clock::{millis, now};
use crate::daemon::database::Survive;
use crate::daemon::lifecycle::state::{Cause, State};
use crate::daemon::refusal::Result;
use crate::sandbox::Scope;

#[derive(Clone, Copy)]
enum Duty {
    Timeout,
    Checkpoint,
    EndOfRetention,
    /// Removes the record of a lost sandbox.
    EndOfLostRecord,
    /// Repeats a removal that the database refused.
    Removal,
}

impl Managed {
    /// Of the duties that are due together, the first is done.
    fn duties(&self) -> &'static [Duty] {
        match self.record().state {
            State::Running { .. } => &[Duty::Timeout, Duty::Checkpoint],
            State::Paused { .. } => &[Duty::Timeout],
            State::Suspended { .. } => &[Duty::EndOfRetention],
            State::Lost => &[Duty::Removal, Duty::EndOfLostRecord],
            State::Starting | State::Gone => &[],
        }
    }

    fn deadline(&self, duty: Duty) -> Option<i64> {
        let record = self.record();
        match duty {
            Duty::Timeout if self.is_timeout_held => None,
            Duty::Timeout | Duty::EndOfLostRecord => Some(record.ends),
            Duty::Checkpoint => Some(self.last_checkpoint + millis(record.checkpoint_seconds?)),
            Duty::EndOfRetention => record.expires(),
            Duty::Removal => Some(self.removal_failed? + millis(1)),
        }
    }

    pub(in crate::daemon::lifecycle) fn next_deadline(&self) -> Option<i64> {
        self.duties().iter().filter_map(|&duty| self.deadline(duty)).min()
    }

    /// Commits the VM's end, if the VM has ended. Returns whether it had.
    pub(super) fn follow_vm_exit(&self) -> Result<bool> {
        let Some(why) = self.vm().and_then(|vm| vm.exit_reason()) else { return Ok(false) };
        let mut next = self.record().after(Cause::VmExited)?;
        next.failure = Some(self.handle.end_reason().unwrap_or(why));
        self.commit(Cause::VmExited, next, Survive::DaemonCrash)?;
        self.handle.replace_vm(None);
        Ok(true)
    }

    fn suspend_at_timeout(&self) -> Result<()> {
        // If the guest does not write out its files, they are whole only with its memory.
        if self.record().auto_pause_drops_memory
            && self.suspend(Cause::TimeoutSuspend, Scope::DiskOnly).is_ok()
        {
            return Ok(());
        }
        self.suspend(Cause::TimeoutSuspend, Scope::Flushed)
    }

    /// Acts on the VM's end, or on a deadline that has passed.
    pub(in crate::daemon::lifecycle) fn attend(&mut self) -> Result<()> {
        if self.is_daemon_stopping() {
            return Ok(());
        }
        if self.follow_vm_exit()? {
            return Ok(());
        }
        let is_due = |duty: &&Duty| self.deadline(**duty).is_some_and(|deadline| deadline <= now());
        match self.duties().iter().find(is_due) {
            Some(Duty::Timeout) if self.record().auto_pause => self.suspend_at_timeout(),
            Some(Duty::Timeout) => self.kill(Cause::TimeoutKill),
            Some(Duty::EndOfRetention | Duty::EndOfLostRecord) => self.kill(Cause::RetentionExpired),
            Some(Duty::Removal) => self.remove(Cause::Kill),
            Some(Duty::Checkpoint) => {
                // A failure is not returned, as the timeout must not wait for a retry.
                if let Err(error) = self.checkpoint() {
                    tracing::warn!(sandbox = self.record().id, %error, "no checkpoint");
                }
                Ok(())
            }
            None => Ok(()),
        }
    }
}
