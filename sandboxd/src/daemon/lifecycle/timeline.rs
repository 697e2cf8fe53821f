//! Where a sandbox came from, and what has been saved of it since. It is part of the sandbox's record.

use serde::{Deserialize, Serialize};

use crate::daemon::clock::now;
use crate::daemon::refusal::{Kind, Result};
use crate::random;

const MAX_KEPT_CHECKPOINTS: u32 = 100;
/// Of each kind of point, beside those that have files.
const MAX_MARKERS: usize = 32;
/// A record names this many, so that a family stays whole when the sandboxes in its middle have ended.
const MAX_ANCESTORS: usize = 16;

/// The saved states that a moment of a sandbox's life comes after.
///
/// A checkpoint is forgotten with its sandbox, and a snapshot is not. So both are named.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Place {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<String>,
    /// Set only if the checkpoint is newer than the snapshot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<String>,
}

impl Place {
    pub(in crate::daemon) fn of_snapshot(id: &str) -> Self {
        Self { snapshot: Some(id.into()), checkpoint: None }
    }

    pub(in crate::daemon) fn is_start(&self) -> bool {
        *self == Self::default()
    }
}

/// A sandbox that another sandbox came from.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ancestor {
    pub sandbox: String,
    /// Where in the ancestor's life the child began.
    #[serde(default, skip_serializing_if = "Place::is_start")]
    pub place: Place,
    /// False if the child was started from a snapshot or a checkpoint.
    pub by_fork: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum PointKind {
    Checkpoint,
    /// The checkpoint that a suspend stores.
    Suspend,
    Snapshot,
    Fork,
}

/// One time that the sandbox was saved or copied.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Point {
    /// A checkpoint's id, a snapshot's id, or the id of the sandbox that a fork made.
    pub id: String,
    pub kind: PointKind,
    pub created: i64,
    #[serde(default, skip_serializing_if = "Place::is_start")]
    pub parent: Place,
    /// The number of the sandbox's folder that holds the checkpoint. Without a folder, the point is only a marker.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<u64>,
}

impl Point {
    /// The place just after a checkpoint.
    pub(super) fn place(&self) -> Place {
        Place { snapshot: self.parent.snapshot.clone(), checkpoint: Some(self.id.clone()) }
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Timeline {
    /// The parent comes first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ancestors: Vec<Ancestor>,
    /// The oldest comes first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub points: Vec<Point>,
    /// What the sandbox's present state comes after.
    #[serde(skip_serializing_if = "Place::is_start")]
    pub head: Place,
    /// Where the head goes if the VM is lost.
    #[serde(skip_serializing_if = "Place::is_start")]
    saved: Place,
    /// Checkpoints' ids count on across hosts, unlike the numbers of their folders.
    checkpoints_taken: u64,
}

/// The sandbox that a checkpoint's id names. `None` if `id` does not have the form `SANDBOX@NUMBER`.
pub(crate) fn sandbox_of_checkpoint(id: &str) -> Option<&str> {
    let (sandbox, number) = id.trim().split_once('@')?;
    (random::is_id(sandbox) && number.parse::<u64>().is_ok()).then_some(sandbox)
}

pub(in crate::daemon) fn check_kept_count(count: u32) -> Result<()> {
    if count > MAX_KEPT_CHECKPOINTS {
        return Err(
            Kind::Invalid.because(format!("a sandbox keeps at most {MAX_KEPT_CHECKPOINTS} checkpoints"))
        );
    }
    Ok(())
}

impl Timeline {
    /// The timeline of a new sandbox. `earlier` are its parent's ancestors.
    pub(in crate::daemon) fn descending_from(parent: Ancestor, earlier: &[Ancestor]) -> Self {
        let mut ancestors = vec![parent];
        ancestors.extend(earlier.iter().take(MAX_ANCESTORS - 1).cloned());
        Self { ancestors, ..Self::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The checkpoint in this folder of the sandbox's.
    pub(in crate::daemon) fn point_in(&self, folder: u64) -> Option<&Point> {
        self.points.iter().find(|point| point.folder == Some(folder))
    }

    pub(super) fn add_checkpoint(&mut self, sandbox: &str, kind: PointKind, folder: u64) {
        self.checkpoints_taken += 1;
        let id = format!("{sandbox}@{}", self.checkpoints_taken);
        let point = Point { id, kind, created: now(), parent: self.head.clone(), folder: Some(folder) };
        self.head = point.place();
        self.saved = point.place();
        self.points.push(point);
    }

    pub(super) fn count_as_checkpoint(&mut self, folder: u64) {
        if let Some(point) = self.points.iter_mut().find(|point| point.folder == Some(folder)) {
            point.kind = PointKind::Checkpoint;
        }
    }

    pub(super) fn add_snapshot(&mut self, id: &str) {
        let parent = std::mem::replace(&mut self.head, Place::of_snapshot(id));
        self.add_marker(Point {
            id: id.into(),
            kind: PointKind::Snapshot,
            created: now(),
            parent,
            folder: None,
        });
    }

    pub(super) fn add_fork(&mut self, child: &str, created: i64, parent: Place) {
        self.add_marker(Point { id: child.into(), kind: PointKind::Fork, created, parent, folder: None });
    }

    fn add_marker(&mut self, point: Point) {
        self.points.push(point);
        self.forget_oldest_markers();
    }

    /// `folder` holds a copy of what `target` names. A checkpoint of this sandbox's own moves there.
    pub(super) fn roll_back(&mut self, target: Place, folder: u64) {
        if let Some(point) =
            self.points.iter_mut().find(|point| target.checkpoint.as_ref() == Some(&point.id))
        {
            point.folder = Some(folder);
        }
        self.saved = target.clone();
        self.head = target;
    }

    /// Call it when the sandbox has lost its VM, and all that was not in its last checkpoint.
    pub(super) fn fall_back(&mut self) {
        if !self.saved.is_start() {
            self.head = self.saved.clone();
        }
    }

    /// Makes a marker of each checkpoint but the last `count`, and the checkpoint in the folder `current`.
    ///
    /// Suspends do not count, or else each restart of the daemon would push a checkpoint out.
    pub(super) fn keep_last(&mut self, count: u32, current: Option<u64>) {
        let mut left = count;
        for point in self.points.iter_mut().rev().filter(|point| point.folder.is_some()) {
            if point.kind == PointKind::Checkpoint && left > 0 {
                left -= 1;
            } else if point.folder != current {
                point.folder = None;
            }
        }
        self.forget_oldest_markers();
    }

    /// For a sandbox that has come from another host with at most one folder, which here has the number 0.
    pub(in crate::daemon) fn arrive_with(&mut self, folder: Option<u64>) {
        for point in &mut self.points {
            point.folder = (folder.is_some() && point.folder == folder).then_some(0);
        }
        self.forget_oldest_markers();
    }

    /// For a record that would otherwise be too large for the object store.
    pub(in crate::daemon) fn forget_points(&mut self) {
        self.points.clear();
    }

    fn forget_oldest_markers(&mut self) {
        for kind in [PointKind::Checkpoint, PointKind::Suspend, PointKind::Snapshot, PointKind::Fork] {
            let is_marker = |point: &Point| point.kind == kind && point.folder.is_none();
            while self.points.iter().filter(|point| is_marker(point)).count() > MAX_MARKERS
                && let Some(oldest) = self.points.iter().position(is_marker)
            {
                self.forget(oldest);
            }
        }
    }

    /// The point's children get its parent, so that the line stays whole.
    fn forget(&mut self, index: usize) {
        let forgotten = self.points.remove(index);
        for point in &mut self.points {
            if point.parent.checkpoint.as_ref() == Some(&forgotten.id) {
                point.parent = forgotten.parent.clone();
            }
        }
    }
}
