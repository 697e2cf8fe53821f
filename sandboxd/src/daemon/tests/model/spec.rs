//! What each call should do to one sandbox, written without the daemon's own states or transitions.

use crate::daemon::Kind;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Call {
    Pause,
    Resume,
    Suspend,
    Checkpoint,
    /// Takes a snapshot into the catalog.
    Snapshot,
    Fork,
    /// Goes back to a snapshot that has this memory.
    RollBack(u64),
    Kill,
    /// Sets the timeout to zero.
    Expire,
    /// Not a call of the daemon: the sandbox's VM ends by itself.
    Crash,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Answer {
    Done,
    /// A snapshot or a fork was made, and has this memory.
    Copied(u64),
    Refused(Kind),
    /// The stand-in failed, on purpose or because the VM had crashed. Nothing may have changed.
    VmFailed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    Running,
    Paused,
    Suspended,
    Lost,
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Model {
    pub phase: Phase,
    /// The memory of its VM; `None` if it has no VM.
    pub memory: Option<u64>,
    /// The memory in its last checkpoint or suspend.
    pub stored: Option<u64>,
    pub auto_pause: bool,
}

impl Model {
    pub(super) fn running(memory: u64, auto_pause: bool) -> Self {
        Self { phase: Phase::Running, memory: Some(memory), stored: None, auto_pause }
    }

    /// Applies a call whose VM does not fail.
    fn apply(&mut self, call: Call) -> Answer {
        let has_vm = self.memory.is_some();
        match (call, self.phase) {
            (Call::Crash, _) => self.lose_vm(),
            (Call::Kill, Phase::Lost) => self.end(),
            (_, Phase::Lost | Phase::Gone) => return Answer::Refused(Kind::NotFound),
            (Call::Pause, Phase::Running) => self.phase = Phase::Paused,
            (Call::Suspend, _) if has_vm => self.suspend(),
            (Call::Pause | Call::Suspend, _) => return Answer::Refused(Kind::Conflict),
            (Call::Resume, _) => {
                self.phase = Phase::Running;
                self.memory = self.memory.or(self.stored);
            }
            (Call::Checkpoint, _) => self.stored = self.memory.or(self.stored),
            (Call::Snapshot | Call::Fork, _) => return Answer::Copied(self.memory.or(self.stored).unwrap()),
            (Call::RollBack(memory), _) => {
                *self = Self { stored: Some(memory), ..Self::running(memory, self.auto_pause) }
            }
            (Call::Expire, _) if !has_vm => {}
            (Call::Expire, _) if self.auto_pause => self.suspend(),
            (Call::Expire | Call::Kill, _) => self.end(),
        }
        Answer::Done
    }

    fn suspend(&mut self) {
        self.phase = Phase::Suspended;
        self.stored = self.memory.take();
    }

    fn end(&mut self) {
        *self = Self { phase: Phase::Gone, memory: None, stored: None, ..*self };
    }

    fn lose_vm(&mut self) {
        if self.memory.take().is_some() {
            self.phase = if self.stored.is_some() { Phase::Suspended } else { Phase::Lost };
        }
    }

    /// A stop stores the sandbox, and the next start brings it back as it was.
    pub(super) fn restart_after_stop(&mut self) {
        self.stored = self.memory.or(self.stored);
    }

    /// After a crash the sandbox comes back as it was, but with the memory of its checkpoint.
    pub(super) fn restart_after_crash(&mut self) {
        if self.memory.is_some() {
            self.memory = self.stored;
            if self.stored.is_none() {
                self.phase = Phase::Lost;
            }
        }
    }

    /// Whether the calls, taken one at a time in some order, give these answers and end in `observed`.
    pub(super) fn can_reach(self, observed: Self, calls: &[(Call, Answer)]) -> bool {
        if calls.is_empty() {
            return self == observed;
        }
        (0..calls.len()).any(|first| {
            let mut rest = calls.to_vec();
            let (call, answer) = rest.remove(first);
            if answer == Answer::VmFailed {
                return self.can_reach(observed, &rest);
            }
            let mut next = self;
            next.apply(call) == answer && next.can_reach(observed, &rest)
        })
    }
}
