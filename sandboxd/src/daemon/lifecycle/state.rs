//! The states of a sandbox, and the one function that moves between them.
//!
//! No `match` on a state has a wildcard, and `State` has no `==` outside tests. So a new state does not compile until
//! each place that depends on the state has been told what to do with it.

use serde::{Deserialize, Serialize};

/// Snapshots are numbered for each sandbox, and each is a folder of that name. Times are in milliseconds since 1970.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(PartialEq))]
#[serde(from = "StoredState", into = "StoredState")]
pub(crate) enum State {
    /// The sandbox has a task but no VM yet. Callers cannot see it, and it is not in the database.
    Starting,
    /// `checkpoint` is the snapshot that the sandbox goes back to if its VM ends.
    Running { checkpoint: Option<u64> },
    /// In memory, with its vCPUs stopped.
    Paused { checkpoint: Option<u64> },
    /// In files. `resume_as` is set if the daemon suspended the sandbox unasked, and so must bring it back.
    Suspended { snapshot: u64, since: i64, resume_as: Option<ResumeAs> },
    /// Its VM ended with no checkpoint to go back to.
    Lost,
    /// Not on this host: before the create, and after the end.
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ResumeAs {
    Running,
    Paused,
}

/// What makes a sandbox change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// A caller asked for a new sandbox, or for a fork.
    Create,
    Started,
    StartFailed,
    Pause,
    Resume,
    Suspend,
    /// The daemon is stopping, or the node is draining.
    Evacuate,
    /// The host is short of memory, and this sandbox has the most.
    Shed,
    Checkpoint,
    RollBack,
    /// A setting changed, such as the timeout or the network rules.
    Amend,
    Kill,
    /// The timeout passed, and the sandbox had asked to be suspended then.
    TimeoutSuspend,
    TimeoutKill,
    RetentionExpired,
    VmExited,
    /// The stored record was loaded after a restart, or taken from another node.
    Load,
    /// Like `Load`, but the sandbox's last daemon died before it had stored the sandbox.
    LoadAfterCrash,
    /// The VM has outlived its last daemon, and this daemon has taken it over.
    Adopt,
    /// The sandbox now belongs to another node.
    Moved,
    /// The VM and the files are gone, but the database would not let go of the record.
    RemovalFailed,
}

impl State {
    /// The state that `cause` leads to at the time `now`, or `None` if `cause` cannot happen in this state.
    pub(crate) fn after(self, cause: Cause, now: i64) -> Option<Self> {
        use Cause::*;

        let suspended = |snapshot, resume_as| Self::Suspended { snapshot, since: now, resume_as };
        let fall_back = |checkpoint: Option<u64>, resume_as| match checkpoint {
            Some(snapshot) => suspended(snapshot, resume_as),
            None => Self::Lost,
        };
        let next_snapshot = self.next_snapshot();

        match self {
            Self::Gone => match cause {
                Create => Some(Self::Starting),
                Started | StartFailed | Pause | Resume | Suspend | Evacuate | Checkpoint | RollBack
                | Amend | Kill | TimeoutSuspend | TimeoutKill | RetentionExpired | VmExited | Load
                | LoadAfterCrash | Moved | RemovalFailed | Shed | Adopt => None,
            },
            Self::Starting => match cause {
                Started => Some(Self::Running { checkpoint: None }),
                StartFailed => Some(Self::Gone),
                Create | Pause | Resume | Suspend | Evacuate | Checkpoint | RollBack | Amend | Kill
                | TimeoutSuspend | TimeoutKill | RetentionExpired | VmExited | Load | LoadAfterCrash
                | Moved | RemovalFailed | Shed | Adopt => None,
            },
            Self::Running { checkpoint } => match cause {
                Pause => Some(Self::Paused { checkpoint }),
                Resume | Amend | Adopt => Some(self),
                Suspend | TimeoutSuspend | Shed => Some(suspended(next_snapshot, None)),
                Evacuate => Some(suspended(next_snapshot, Some(ResumeAs::Running))),
                Checkpoint => Some(Self::Running { checkpoint: Some(next_snapshot) }),
                // The rollback's snapshot becomes the checkpoint, so a crash does not bring back what it undid.
                RollBack => Some(Self::Running { checkpoint: Some(next_snapshot) }),
                VmExited => Some(fall_back(checkpoint, None)),
                LoadAfterCrash => Some(fall_back(checkpoint, Some(ResumeAs::Running))),
                Kill | TimeoutKill | Moved => Some(Self::Gone),
                RemovalFailed => Some(Self::Lost),
                Create | Started | StartFailed | RetentionExpired | Load => None,
            },
            Self::Paused { checkpoint } => match cause {
                Resume => Some(Self::Running { checkpoint }),
                Amend | Adopt => Some(self),
                Suspend | TimeoutSuspend | Shed => Some(suspended(next_snapshot, None)),
                Evacuate => Some(suspended(next_snapshot, Some(ResumeAs::Paused))),
                Checkpoint => Some(Self::Paused { checkpoint: Some(next_snapshot) }),
                RollBack => Some(Self::Running { checkpoint: Some(next_snapshot) }),
                VmExited => Some(fall_back(checkpoint, None)),
                LoadAfterCrash => Some(fall_back(checkpoint, Some(ResumeAs::Paused))),
                Kill | TimeoutKill | Moved => Some(Self::Gone),
                RemovalFailed => Some(Self::Lost),
                Create | Started | StartFailed | Pause | RetentionExpired | Load => None,
            },
            Self::Suspended { snapshot, resume_as, since: _ } => match cause {
                Resume => Some(Self::Running { checkpoint: Some(snapshot) }),
                RollBack => Some(Self::Running { checkpoint: Some(next_snapshot) }),
                Amend => Some(self),
                // The retention runs on across a restart, unless the daemon is to bring the sandbox back.
                Load if resume_as.is_none() => Some(self),
                Load | LoadAfterCrash => Some(suspended(snapshot, resume_as)),
                Kill | RetentionExpired | Moved => Some(Self::Gone),
                RemovalFailed => Some(Self::Lost),
                Create | Started | StartFailed | Pause | Suspend | Evacuate | Checkpoint | TimeoutSuspend
                | TimeoutKill | VmExited | Shed | Adopt => None,
            },
            Self::Lost => match cause {
                Amend | Load | LoadAfterCrash | RemovalFailed => Some(self),
                Kill | RetentionExpired | Moved => Some(Self::Gone),
                Create | Started | StartFailed | Pause | Resume | Suspend | Evacuate | Checkpoint
                | RollBack | TimeoutSuspend | TimeoutKill | VmExited | Shed | Adopt => None,
            },
        }
    }

    /// Whether callers can see the sandbox, and the database has its record.
    pub(crate) fn is_listed(self) -> bool {
        match self {
            Self::Running { .. } | Self::Paused { .. } | Self::Suspended { .. } | Self::Lost => true,
            Self::Starting | Self::Gone => false,
        }
    }

    pub(in crate::daemon) fn is_lost(self) -> bool {
        match self {
            Self::Lost => true,
            Self::Starting
            | Self::Running { .. }
            | Self::Paused { .. }
            | Self::Suspended { .. }
            | Self::Gone => false,
        }
    }

    pub(crate) fn is_gone(self) -> bool {
        match self {
            Self::Gone => true,
            Self::Starting
            | Self::Running { .. }
            | Self::Paused { .. }
            | Self::Suspended { .. }
            | Self::Lost => false,
        }
    }

    /// Whether the sandbox runs, or can be made to.
    pub(crate) fn is_usable(self) -> bool {
        match self {
            Self::Running { .. } | Self::Paused { .. } | Self::Suspended { .. } => true,
            Self::Starting | Self::Lost | Self::Gone => false,
        }
    }

    pub(crate) fn has_vm(self) -> bool {
        match self {
            Self::Running { .. } | Self::Paused { .. } => true,
            Self::Starting | Self::Suspended { .. } | Self::Lost | Self::Gone => false,
        }
    }

    pub(crate) fn is_running(self) -> bool {
        match self {
            Self::Running { .. } => true,
            Self::Starting | Self::Paused { .. } | Self::Suspended { .. } | Self::Lost | Self::Gone => false,
        }
    }

    /// The snapshot that the sandbox goes on from, or goes back to.
    pub(crate) fn snapshot(self) -> Option<u64> {
        match self {
            Self::Running { checkpoint } | Self::Paused { checkpoint } => checkpoint,
            Self::Suspended { snapshot, .. } => Some(snapshot),
            Self::Starting | Self::Lost | Self::Gone => None,
        }
    }

    /// The number that the sandbox's next snapshot gets.
    pub(super) fn next_snapshot(self) -> u64 {
        self.snapshot().map_or(0, |last| last + 1)
    }

    pub(crate) fn suspended_since(self) -> Option<i64> {
        match self {
            Self::Suspended { since, .. } => Some(since),
            Self::Starting | Self::Running { .. } | Self::Paused { .. } | Self::Lost | Self::Gone => None,
        }
    }

    /// The state that the daemon must bring the sandbox back to.
    pub(crate) fn resume_as(self) -> Option<ResumeAs> {
        match self {
            Self::Suspended { resume_as, .. } => resume_as,
            Self::Starting | Self::Running { .. } | Self::Paused { .. } | Self::Lost | Self::Gone => None,
        }
    }

    /// The same state with another snapshot, for a record that comes from a host that numbered its own.
    pub(in crate::daemon) fn with_snapshot(self, snapshot: Option<u64>) -> Self {
        StoredState { stored: snapshot, ..self.into() }.into()
    }
}

/// The fields that stand for a [`State`] in a stored record.
#[derive(Serialize, Deserialize)]
struct StoredState {
    state: StoredName,
    /// When the sandbox was suspended.
    suspended: i64,
    /// The number of its snapshot.
    stored: Option<u64>,
    resume_as: Option<ResumeAs>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum StoredName {
    Running,
    Paused,
    Suspended,
    Lost,
}

impl From<StoredState> for State {
    fn from(StoredState { state, suspended, stored, resume_as }: StoredState) -> Self {
        match (state, stored) {
            (StoredName::Running, checkpoint) => Self::Running { checkpoint },
            (StoredName::Paused, checkpoint) => Self::Paused { checkpoint },
            (StoredName::Suspended, Some(snapshot)) => {
                Self::Suspended { snapshot, since: suspended, resume_as }
            }
            (StoredName::Suspended, None) | (StoredName::Lost, _) => Self::Lost,
        }
    }
}

impl From<State> for StoredState {
    fn from(state: State) -> Self {
        let name = match state {
            State::Running { .. } => StoredName::Running,
            State::Paused { .. } => StoredName::Paused,
            State::Suspended { .. } => StoredName::Suspended,
            // A sandbox that is starting or gone is never stored, but the size of its record is checked.
            State::Lost | State::Starting | State::Gone => StoredName::Lost,
        };
        Self {
            state: name,
            suspended: state.suspended_since().unwrap_or(0),
            stored: state.snapshot(),
            resume_as: state.resume_as(),
        }
    }
}
