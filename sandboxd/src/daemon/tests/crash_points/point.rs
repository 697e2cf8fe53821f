//! One fault at one step of one operation, and the checks that follow.

use fastrand::Rng;
use rustix::io::Errno;

use super::calls::Step;
use super::disk::{Disk, Unsynced};
use super::machine::Machine;
use super::operations::Operation;
use super::scene::{Scene, Stage};
use super::supervisor::{Crash, Fault, Trace};
use super::world::{Class, Ids, World};
use crate::daemon::Kind;

const CRASHES: [Crash; 4] = [
    Crash::Daemon,
    Crash::PowerCut(Unsynced::Dropped),
    Crash::PowerCut(Unsynced::EntriesKept),
    Crash::PowerCut(Unsynced::SomeKept),
];
const ERRORS: [Errno; 3] = [Errno::NOSPC, Errno::IO, Errno::MFILE];

/// `Err` says what was lost.
type Verdict = Result<(), String>;

/// What comes between an error and the crash that ends the point.
#[derive(Clone, Copy, Debug)]
pub(super) enum Sequel {
    Nothing,
    /// Another change, which is acknowledged. It also stands in for a repeat of an operation that has not failed.
    Change,
    CollectGarbage,
    Repeat,
    /// The crash comes at this step of the repeat.
    RepeatUntil(usize),
}

impl Sequel {
    pub(super) fn all(repeat_steps: usize) -> [Self; 5] {
        [Self::Nothing, Self::Change, Self::CollectGarbage, Self::Repeat, Self::RepeatUntil(repeat_steps)]
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Point {
    pub operation: Operation,
    /// The number of steps before the fault. A crash after the last step follows the acknowledgement.
    pub step: usize,
    pub fault: Fault,
    pub sequel: Sequel,
    /// Follows an error and its sequel.
    pub later_crash: Crash,
    /// Decides what a power cut keeps.
    pub seed: u64,
}

/// The steps that `operation` takes when nothing fails.
pub(super) fn steps_of(
    operation: Operation,
    machine: &mut Machine,
    stage: &Stage,
    rng: &mut Rng,
) -> Vec<Step> {
    let mut scene = stage.set(machine, operation, rng);
    let perform = |machine: &mut Machine| operation.perform(&mut machine.host, &mut scene.ids).unwrap();
    let ((), trace) = machine.trace(Trace::default(), perform);
    trace.steps
}

pub(super) struct Outcome {
    /// False for an error whose step did not come. Random ids change the order of some operations' steps.
    pub has_struck: bool,
    pub verdict: Verdict,
}

impl Point {
    /// Each fault that can strike at each of the operation's steps.
    pub(super) fn all_of(operation: Operation, steps: &[Step], rng: &mut Rng) -> Vec<Self> {
        let mut points = Vec::new();
        let mut add = |step, fault| {
            let sequels = Sequel::all(rng.usize(..steps.len()));
            let sequel = rng.choice(sequels).unwrap();
            let later_crash = rng.choice(CRASHES).unwrap();
            points.push(Self { operation, step, fault, sequel, later_crash, seed: rng.u64(..) });
        };
        for step in 0..=steps.len() {
            let action = steps.get(step).map(|step| step.action);
            if action.is_none_or(|action| action.is_change()) {
                for crash in CRASHES {
                    add(step, Fault::Crash(crash));
                }
            }
            for errno in ERRORS {
                if action.is_some_and(|action| action.can_fail_with(errno)) {
                    add(step, Fault::Error(errno));
                    add(step, Fault::LastingError(errno));
                }
            }
        }
        points
    }

    pub(super) fn run(self, machine: &mut Machine, stage: &Stage) -> Outcome {
        let mut rng = Rng::with_seed(self.seed);
        let Scene { world: before, mut ids } = stage.set(machine, self.operation, &mut rng);
        let mut after = before.clone();
        self.operation.apply(&mut after);

        let perform = |machine: &mut Machine| self.operation.perform(&mut machine.host, &mut ids);
        let (answer, trace) = machine.trace(Trace::with_fault(self.fault, self.step), perform);
        let is_acknowledged = answer.is_ok() && trace.disk_at_crash.is_none();
        let allowed = if is_acknowledged { vec![after] } else { vec![before, after] };
        let mut run = Run { machine, rng, ids, allowed, exempt: None };

        let verdict = match self.fault {
            Fault::Crash(crash) => {
                let disk = trace.disk_at_crash.unwrap_or_else(|| run.machine.disk());
                run.machine.crash_with(disk, crash, &mut run.rng);
                run.check_recovery(crash)
            }
            Fault::Error(_) | Fault::LastingError(_) => {
                run.check_after_error(self, answer.as_ref().err().map(|refusal| refusal.kind))
            }
        };
        Outcome {
            has_struck: trace.struck.is_some() || matches!(self.fault, Fault::Crash(_)),
            verdict: verdict
                .map_err(|why| format!("{self:?} at {:?}, answered {answer:?}: {why}", trace.struck)),
        }
    }
}

/// A point after its fault.
struct Run<'a> {
    machine: &'a mut Machine,
    rng: Rng,
    ids: Ids,
    /// The worlds that the host may be in: before the operation, unless it has been acknowledged, and after it.
    allowed: Vec<World>,
    /// A sandbox that is not checked.
    exempt: Option<&'static str>,
}

impl Run<'_> {
    fn observe(&self, when: &str) -> Result<World, String> {
        let mut found = World::observe(&self.machine.host, &self.ids);
        if let Some(name) = self.exempt {
            found.remove(Class::Sandbox, name);
        }
        found.check(&self.allowed).map_err(|why| format!("{when}, {why}"))?;
        Ok(found)
    }

    /// The disk works again, so `operation` must succeed.
    fn perform(&mut self, operation: Operation) -> Verdict {
        let answer = operation.perform(&mut self.machine.host, &mut self.ids);
        answer.map_err(|refusal| format!("{operation:?} then fails: {refusal}"))
    }

    /// The daemon must have kept its VMs, must go on working, and must then survive a crash.
    fn check_after_error(&mut self, point: Point, refusal: Option<Kind>) -> Verdict {
        let is_exhausted = matches!(point.fault, Fault::LastingError(Errno::NOSPC | Errno::MFILE));
        // SQLite hides why it cannot create its journal, which it needs only once.
        let knows_cause = point.operation != Operation::FirstStart;
        if is_exhausted && knows_cause && refusal.is_some_and(|kind| kind != Kind::Capacity) {
            return Err("the refusal does not say that the host is out of room".into());
        }
        if let (Operation::Kill(name), Some(Kind::Capacity)) = (point.operation, refusal) {
            // A kill makes room on a full disk by removing the files first. If the record still cannot be removed, a
            // crash leaves the sandbox listed with no files.
            self.exempt = Some(name);
        }
        if !self.machine.host.is_up() {
            self.machine.host.crash();
            self.perform(point.operation)?;
            self.allowed.remove(0);
        }
        let found = self.observe("after the error")?;
        // A kill that failed has ended the sandbox, but has yet to remove the record.
        let is_undone =
            found.check(&self.allowed[..1]).is_ok() || matches!(point.operation, Operation::Kill(_));
        let can_repeat = refusal.is_some() && !point.operation.is_start() && is_undone;
        let crash = point.later_crash;
        let mut disk_at_crash = None;
        match point.sequel {
            Sequel::Nothing => {}
            Sequel::Repeat if can_repeat => {
                self.perform(point.operation)?;
                self.allowed.remove(0);
            }
            Sequel::RepeatUntil(step) if can_repeat => {
                disk_at_crash = self.repeat(point.operation, Trace::with_fault(Fault::Crash(crash), step))?;
            }
            Sequel::Change | Sequel::Repeat | Sequel::RepeatUntil(_) => {
                self.change(Operation::CreateSecret("later"))?
            }
            Sequel::CollectGarbage => self.change(Operation::CollectGarbage)?,
        }
        let disk = disk_at_crash.unwrap_or_else(|| self.machine.disk());
        self.machine.crash_with(disk, crash, &mut self.rng);
        self.check_recovery(crash)
    }

    /// Performs another operation than the one under test.
    fn change(&mut self, operation: Operation) -> Verdict {
        for world in &mut self.allowed {
            operation.apply(world);
        }
        self.perform(operation)
    }

    /// Returns the disk at the crash that `trace` has, unless the repeat has ended by then.
    fn repeat(&mut self, operation: Operation, trace: Trace) -> Result<Option<Disk>, String> {
        let repeat = |machine: &mut Machine| operation.perform(&mut machine.host, &mut self.ids);
        let (answer, trace) = self.machine.trace(trace, repeat);
        answer.map_err(|refusal| format!("the repeat fails: {refusal}"))?;
        Ok(trace.disk_at_crash)
    }

    /// Starts the next daemon on what `crash` has left.
    fn check_recovery(&mut self, crash: Crash) -> Verdict {
        for world in &mut self.allowed {
            world.crash();
            // Any start completes a first start that did not end.
            Operation::FirstStart.apply(world);
        }
        self.perform(Operation::StartAfterCrash)?;
        let found = self.observe(&format!("after {crash:?}"))?;
        if let Crash::PowerCut(_) = crash {
            return Ok(());
        }
        // This daemon has read unsynced writes, and acted on them. What it has shown must now be durable.
        self.allowed = vec![found];
        let power_cut = self.rng.choice(&CRASHES[1..]).copied().unwrap();
        self.machine.crash(power_cut, &mut self.rng);
        self.check_recovery(power_cut).map_err(|why| format!("after the daemon's crash and {why}"))
    }
}
