//! Answers the daemon's calls on files: counts them, makes them fail, and tells the disk of each sync.

use std::fs::File;
use std::path::PathBuf;

use rustix::io::Errno;

use super::calls::{Action, Step, descriptor_path, is_write_or_sync, report_no_space, written_range};
use super::disk::{Disk, Unsynced};
use super::seccomp::{Answer, Request};
use crate::daemon::ballast::BALLAST_FILE;

#[derive(Clone, Copy, Debug)]
pub(super) enum Crash {
    /// As by kill -9. The page cache survives, and what was not synced is still not durable.
    Daemon,
    PowerCut(Unsynced),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    Crash(Crash),
    /// One call fails.
    Error(Errno),
    /// From this call to the end of the operation, each call fails that can fail with this error.
    LastingError(Errno),
}

/// The steps of one operation, and the fault to inject among them.
#[derive(Default)]
pub(super) struct Trace {
    pub steps: Vec<Step>,
    /// Strikes at the first step from `strike_at` on to which it applies.
    fault: Option<Fault>,
    strike_at: usize,
    /// The step at which the fault has struck.
    pub struck: Option<Step>,
    /// The disk at the moment of a crash. The daemon runs on, but nothing that it does from then on is kept.
    pub disk_at_crash: Option<Disk>,
}

impl Trace {
    pub(super) fn with_fault(fault: Fault, strike_at: usize) -> Self {
        Self { fault: Some(fault), strike_at, ..Self::default() }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Space {
    Ample,
    /// Nothing can be written until the ballast is removed.
    Full,
    /// Writes succeed in the room that the ballast has left, but the disk reports none free.
    BallastOnly,
}

pub(super) struct Supervisor {
    /// Calls on other paths pass unseen.
    root: PathBuf,
    /// This process's memory, in which the calls' paths are.
    memory: File,
    pub disk: Disk,
    pub space: Space,
    /// `Some` while an operation runs.
    pub trace: Option<Trace>,
    /// A planted fault: syncs of the files and directories of this name do nothing.
    pub ignored_sync: Option<&'static str>,
}

impl Supervisor {
    pub(super) fn new(root: PathBuf) -> Self {
        let memory = File::options().read(true).write(true).open("/proc/self/mem").unwrap();
        let disk = Disk::holding(&root);
        Self { root, memory, disk, space: Space::Ample, trace: None, ignored_sync: None }
    }

    pub(super) fn answer(&mut self, request: &Request) -> Answer {
        // Most calls are of no interest, and finding their paths would take much of the test's time.
        if self.trace.is_none() && self.space == Space::Ample && !is_write_or_sync(request) {
            return Answer::Continue;
        }
        let step = Step::decode(request, &self.memory);
        let Some(step) = step.filter(|step| step.path.starts_with(&self.root)) else {
            return Answer::Continue;
        };
        let answer = match self.inject(&step) {
            Some(errno) => Answer::Fail(errno),
            None => self.limit_space(&step, request),
        };
        let file = || descriptor_path(request.arguments[0]);
        match (step.action, answer) {
            (Action::Sync, _) if self.ignored_sync.is_some_and(|name| step.path.ends_with(name)) => {}
            (Action::Sync, Answer::Fail(_)) => self.disk.fail_sync(&file()),
            (Action::Sync, _) => self.disk.sync(&file()),
            (Action::Write, Answer::Continue) => self.disk.note_write(&file(), written_range(request)),
            _ => {}
        }
        answer
    }

    /// Counts the step. Returns the error that it is to fail with.
    fn inject(&mut self, step: &Step) -> Option<Errno> {
        let trace = self.trace.as_mut()?;
        trace.steps.push(step.clone());
        if trace.steps.len() <= trace.strike_at {
            return None;
        }
        let has_struck = trace.struck.is_some();
        let errno = match trace.fault? {
            Fault::Crash(_) | Fault::Error(_) if has_struck => return None,
            Fault::Error(errno) | Fault::LastingError(errno) if !step.action.can_fail_with(errno) => {
                return None;
            }
            Fault::Error(errno) | Fault::LastingError(errno) => Some(errno),
            Fault::Crash(_) => {
                self.disk.scan(&self.root);
                trace.disk_at_crash = Some(self.disk.clone());
                None
            }
        };
        trace.struck.get_or_insert_with(|| step.clone());
        errno
    }

    fn limit_space(&mut self, step: &Step, request: &Request) -> Answer {
        match (self.space, step.action) {
            (Space::Full | Space::BallastOnly, Action::Measure) => {
                report_no_space(request, &self.memory);
                Answer::Succeed
            }
            (Space::Full, Action::Write | Action::AddEntry) => Answer::Fail(Errno::NOSPC),
            (Space::Full, Action::RemoveEntry) if step.path.ends_with(BALLAST_FILE) && step.path.exists() => {
                self.space = Space::BallastOnly;
                Answer::Continue
            }
            _ => Answer::Continue,
        }
    }
}
