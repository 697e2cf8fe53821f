//! A sandbox's kept checkpoints, and the markers in its timeline.

use std::sync::Arc;

use super::Managed;
use crate::Snapshot;
use crate::daemon::database::Survive;
use crate::daemon::lifecycle::record::SandboxRecord;
use crate::daemon::lifecycle::timeline::{Place, Timeline, check_kept_count};
use crate::daemon::refusal::{Kind, Result};

/// A checkpoint whose files are open, and so stay readable if the sandbox lets go of the checkpoint.
pub(in crate::daemon) struct Checkpoint {
    /// The sandbox that the checkpoint was taken of.
    pub sandbox: Arc<SandboxRecord>,
    pub place: Place,
    pub snapshot: Snapshot,
}

impl Managed {
    pub(in crate::daemon::lifecycle) fn open_checkpoint(&self, id: &str) -> Result<Checkpoint> {
        let sandbox = self.record();
        let Some(point) = sandbox.timeline.points.iter().find(|point| point.id == id) else {
            let why = format!("the checkpoint {id} was not found; `sandboxd tree` lists the checkpoints");
            return Err(Kind::NotFound.because(why));
        };
        let snapshot = match point.folder {
            // This host may have yet to fetch the current checkpoint.
            Some(_) if point.folder == sandbox.state.snapshot() => self.open_snapshot()?,
            Some(number) => Snapshot::open(self.snapshot_dir(number))?,
            None => {
                let why = format!("the checkpoint {id} is no longer kept; see --keep-checkpoints");
                return Err(Kind::NotFound.because(why));
            }
        };
        Ok(Checkpoint { place: point.place(), sandbox, snapshot })
    }

    /// From now on the sandbox keeps its last `count` checkpoints.
    pub(in crate::daemon::lifecycle) fn keep_checkpoints(&self, count: u32) -> Result<()> {
        check_kept_count(count)?;
        self.change_kept(|record| record.keep_checkpoints = Some(count))
    }

    /// Makes a suspended sandbox's stored state one of its kept checkpoints, which outlast the next suspend.
    pub(super) fn keep_suspend(&self) -> Result<()> {
        let record = self.record();
        let Some(folder) = record.state.snapshot() else { return Ok(()) };
        if record.keep_checkpoints.unwrap_or(0) == 0 {
            return Ok(());
        }
        self.change_kept(|record| record.timeline.count_as_checkpoint(folder))
    }

    /// Files go only once the database no longer names them.
    fn change_kept(&self, change: impl FnOnce(&mut SandboxRecord)) -> Result<()> {
        let earlier = self.record();
        self.amend(Survive::HostCrash, |record| {
            change(record);
            record.let_go_of_old_checkpoints();
        })?;
        self.remove_snapshots_of(&earlier);
        Ok(())
    }

    /// Notes that the catalog is getting a snapshot of the sandbox as it is now.
    pub(in crate::daemon) fn mark_snapshot(&self, id: &str) {
        self.mark(|timeline| timeline.add_snapshot(id));
    }

    /// Notes the sandboxes that a fork at `place` has made.
    pub(in crate::daemon::lifecycle) fn mark_forks(&self, place: &Place, children: &[Arc<SandboxRecord>]) {
        self.mark(|timeline| {
            for child in children {
                timeline.add_fork(&child.id, child.started, place.clone());
            }
        });
    }

    /// A marker is no transition, and names no files. So it is worth no event, no wait for the disk, and no failed call.
    fn mark(&self, change: impl FnOnce(&mut Timeline)) {
        let mut next = SandboxRecord::clone(&self.record());
        change(&mut next.timeline);
        match self.services().table.put(next, Survive::DaemonCrash) {
            Ok(stored) => self.handle.publish(stored),
            Err(error) => tracing::warn!(sandbox = self.record().id, %error, "its tree lacks a marker"),
        }
    }
}
