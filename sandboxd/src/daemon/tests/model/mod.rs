//! Seeded random runs of racing calls, failing VMs and restarts, checked against a model.
//!
//! A run is a series of rounds. The calls of one round all start at once, on several threads. Afterwards, for each
//! sandbox, some order of its calls must explain both their answers and what the sandbox has become. The seed fixes
//! the random choices; the order in which threads run is the operating system's.

mod calls;
mod observe;
mod spec;

use std::collections::BTreeMap;
use std::sync::Arc;

use self::calls::{Caller, Outcome, Saved, SecretRemoval, is_vm_failure};
use self::observe::{EventChecker, observe};
use self::spec::{Answer, Call, Model, Phase};
use super::host::{BLANK, Host, SECRET, SIZES, TENANT, new_sandbox_with_secret};
use crate::daemon::admission::Usage;
use crate::daemon::tests::host::new_secret;
use crate::daemon::{Kind, NewSandbox, SandboxRecord};
use crate::template::names::names_in;

/// With so few sandboxes, most calls race with another call on the same sandbox.
const SANDBOXES: usize = 4;
const MAX_CALLS_PER_ROUND: usize = 6;
const ROUNDS_PER_RESTART: u32 = 200;

/// What the model or the checks found wrong.
type Verdict = Result<(), String>;

#[derive(Default)]
struct Plan {
    /// Each call, with the id of its sandbox.
    calls: Vec<(String, Call)>,
    create: Option<NewSandbox>,
    /// Whether the secret is removed if it exists, or else made again.
    toggles_secret: bool,
    failure_percent: u32,
}

struct Results {
    /// In the order of the plan's calls.
    outcomes: Vec<Outcome>,
    created: Option<crate::daemon::Result<Arc<SandboxRecord>>>,
}

struct Run {
    host: Host,
    events: Arc<EventChecker>,
    rng: fastrand::Rng,
    secret_removal: SecretRemoval,
    /// The oldest sandbox first.
    models: Vec<(String, Model)>,
    has_secret: bool,
    saved: Saved,
    /// The calls that have been made.
    steps: usize,
    /// How often each kind of answer has come, which shows that a run is not all refusals.
    answers: BTreeMap<&'static str, usize>,
}

impl Run {
    fn new(seed: u64, secret_removal: SecretRemoval) -> Self {
        let host = Host::standalone(seed);
        Self {
            events: EventChecker::subscribe(&host),
            host,
            rng: fastrand::Rng::with_seed(seed),
            secret_removal,
            models: Vec::new(),
            has_secret: false,
            saved: Saved { id: BLANK.into(), memory: 0 },
            steps: 0,
            answers: BTreeMap::new(),
        }
    }

    fn run(&mut self, steps: usize) -> Verdict {
        while self.steps < steps {
            let verdict = if self.rng.u32(..ROUNDS_PER_RESTART) == 0 { self.restart() } else { self.round() };
            verdict.map_err(|fault| format!("after {} steps: {fault}", self.steps))?;
        }
        Ok(())
    }

    fn round(&mut self) -> Verdict {
        self.let_guests_work();
        let plan = self.plan();
        let results = self.race(&plan);
        self.steps += plan.calls.len() + usize::from(plan.create.is_some());
        self.has_secret ^= plan.toggles_secret;
        self.check_calls(&plan, &results.outcomes)?;
        self.add_what_was_made(&plan, results)?;
        self.check_everything()
    }

    /// Gives each running guest a memory that no guest has had, so that a stale snapshot shows.
    fn let_guests_work(&mut self) {
        for (id, model) in &mut self.models {
            if model.phase == Phase::Running {
                let memory = self.rng.u64(..);
                self.host.vms.set_memory(id, memory);
                model.memory = Some(memory);
            }
        }
    }

    fn plan(&mut self) -> Plan {
        let mut plan = Plan { toggles_secret: !self.has_secret || self.rng.u32(..8) == 0, ..Plan::default() };
        if self.models.len() < SANDBOXES {
            plan.create = Some(NewSandbox { auto_pause: self.rng.bool(), ..new_sandbox_with_secret() });
        }
        // A timeout that fails is tried again only after a long pause, so a round has either timeouts or faults.
        let has_faults = self.rng.bool();
        if has_faults {
            plan.failure_percent = 15;
        }
        for _ in 0..self.rng.usize(1..=MAX_CALLS_PER_ROUND) {
            let Some((id, model)) = self.rng.choice(&self.models) else { break };
            let is_crowded = self.models.len() > SANDBOXES;
            let call = match self.rng.u32(..20) {
                ..8 if model.phase == Phase::Lost => Call::Kill,
                ..3 => Call::Pause,
                3..8 => Call::Resume,
                8..11 => Call::Suspend,
                11..13 => Call::Checkpoint,
                13 => Call::Snapshot,
                14 if !is_crowded => Call::Fork,
                14..17 => Call::Kill,
                17 => Call::RollBack(self.saved.memory),
                _ if has_faults => Call::Crash,
                _ => Call::Expire,
            };
            plan.calls.push((id.clone(), call));
        }
        plan
    }

    fn race(&self, plan: &Plan) -> Results {
        let daemon = self.host.daemon();
        let caller =
            Caller { daemon: Arc::clone(daemon), vms: Arc::clone(&self.host.vms), saved: self.saved.clone() };
        self.host.vms.set_failure_percent(plan.failure_percent);
        let results = self.host.run(async {
            let create = plan.create.clone().map(|new| {
                let creator = Arc::clone(&daemon.creator);
                tokio::spawn(async move { creator.create(TENANT, new).await })
            });
            let calls: Vec<_> = plan
                .calls
                .iter()
                .map(|(id, call)| tokio::spawn(caller.clone().make(*call, id.clone())))
                .collect();
            if plan.toggles_secret && self.has_secret {
                self.secret_removal.remove(Arc::clone(daemon)).await.unwrap();
            } else if plan.toggles_secret {
                daemon.create_secret(TENANT, new_secret(SECRET, "value")).await.unwrap();
            }

            let mut results = Results { outcomes: Vec::new(), created: None };
            for call in calls {
                results.outcomes.push(call.await.unwrap());
            }
            if let Some(create) = create {
                results.created = Some(create.await.unwrap());
            }
            // A task acts on a timeout or on its VM's end before it takes its next job.
            for (id, _) in &plan.calls {
                if let Some(handle) = daemon.sandboxes.handle(id) {
                    handle.call_unless_gone(|_| Ok(())).await.unwrap();
                }
            }
            results
        });
        self.host.vms.set_failure_percent(0);
        results
    }

    fn check_calls(&mut self, plan: &Plan, outcomes: &[Outcome]) -> Verdict {
        for (id, model) in &mut self.models {
            let all = plan.calls.iter().zip(outcomes);
            let calls: Vec<_> = all
                .filter(|((of, _), _)| of == id)
                .map(|((_, call), outcome)| (*call, outcome.answer))
                .collect();
            if calls.is_empty() {
                continue;
            }
            let observed = observe(&self.host, id, model.auto_pause, self.has_secret)
                .map_err(|fault| format!("{model:?} after {calls:?}: {fault}"))?;
            if !is_explained(*model, observed, &calls, plan.failure_percent > 0) {
                return Err(format!("no order of {calls:?} leads from {model:?} to {observed:?}"));
            }
            *model = observed;
        }
        self.models.retain(|(_, model)| model.phase != Phase::Gone);
        Ok(())
    }

    fn add_what_was_made(&mut self, plan: &Plan, results: Results) -> Verdict {
        match results.created {
            Some(Ok(record)) => self.models.push((record.id.clone(), Model::running(0, record.auto_pause))),
            Some(Err(refusal)) if is_vm_failure(&refusal) && plan.failure_percent > 0 => {}
            // The create names the secret, which did not exist for a part of the round.
            Some(Err(refusal)) if refusal.kind == Kind::Invalid && plan.toggles_secret => {}
            Some(Err(refusal)) => return Err(format!("a create failed: {refusal}")),
            None => {}
        }
        for ((_, call), Outcome { answer, made }) in plan.calls.iter().zip(results.outcomes) {
            let name = match answer {
                Answer::Done => "done",
                Answer::Copied(_) => "copied",
                Answer::Refused(_) => "refused",
                Answer::VmFailed => "failed",
            };
            *self.answers.entry(name).or_default() += 1;
            let (Answer::Copied(memory), Some(id)) = (answer, made) else { continue };
            let daemon = self.host.daemon();
            if *call == Call::Fork {
                let auto_pause = daemon.sandboxes.get(&id).ok_or("a fork is not listed")?.auto_pause;
                self.models.push((id, Model::running(memory, auto_pause)));
                continue;
            }
            let old = std::mem::replace(&mut self.saved, Saved { id, memory });
            if old.id != BLANK {
                daemon.catalog.remove(TENANT, &old.id).unwrap();
            }
        }
        Ok(())
    }

    fn restart(&mut self) -> Verdict {
        self.let_guests_work();
        let is_crash = self.rng.bool();
        if is_crash {
            self.host.crash();
        } else {
            self.host.stop();
        }
        for (_, model) in &mut self.models {
            if is_crash {
                model.restart_after_crash();
            } else {
                model.restart_after_stop();
            }
        }
        self.host.start();
        self.events = EventChecker::subscribe(&self.host);
        self.check_everything()
    }

    /// Every sandbox is as its model says, and no sandbox, VM, folder or claim is left over.
    fn check_everything(&self) -> Verdict {
        let mut usage = Usage::default();
        for (id, model) in &self.models {
            let observed = observe(&self.host, id, model.auto_pause, self.has_secret)?;
            if observed != *model {
                return Err(format!("a sandbox should be {model:?}, but is {observed:?}"));
            }
            usage += match model.phase {
                Phase::Running | Phase::Paused => Usage::of_one_vm(SIZES),
                Phase::Suspended | Phase::Lost => Usage { sandboxes: 1, ..Usage::default() },
                Phase::Gone => Usage::default(),
            };
        }
        let daemon = self.host.daemon();
        let counted = daemon.admission.usage_by_tenant().remove(TENANT).unwrap_or_default();
        if counted != usage {
            return Err(format!("the quotas count {counted:?}, not {usage:?}"));
        }
        let vms = self.models.iter().filter(|(_, model)| model.memory.is_some()).count();
        if self.host.vms.vm_count() != vms {
            return Err("a VM has no sandbox".into());
        }
        if daemon.sandboxes.all().len() != self.models.len() {
            return Err("a sandbox is left over".into());
        }
        for folder in names_in(&self.host.data_dir().join("sandboxes")) {
            if self.models.iter().all(|(id, _)| *id != folder) {
                return Err("a folder has no sandbox".into());
            }
        }
        self.events.check(&self.host)
    }
}

fn is_explained(before: Model, after: Model, calls: &[(Call, Answer)], has_faults: bool) -> bool {
    if !has_faults && calls.iter().any(|(_, answer)| *answer == Answer::VmFailed) {
        return false;
    }
    if before.can_reach(after, calls) {
        return true;
    }
    // A crash has no effect if it hits a VM that a rollback is about to replace.
    let has_rollback = calls.iter().any(|(call, _)| matches!(call, Call::RollBack(_)));
    let Some(crash) = calls.iter().position(|(call, _)| *call == Call::Crash) else { return false };
    let mut without_crash = calls.to_vec();
    without_crash.remove(crash);
    has_rollback && is_explained(before, after, &without_crash, has_faults)
}

#[test]
fn a_hundred_thousand_racing_steps_agree_with_the_model() {
    const STEPS_PER_SEED: usize = 25_000;
    for seed in 1..=4 {
        let mut run = Run::new(seed, SecretRemoval::Correct);
        assert_eq!(run.run(STEPS_PER_SEED), Ok(()), "seed {seed}");
        for answer in ["done", "copied", "refused", "failed"] {
            assert!(run.answers[answer] > STEPS_PER_SEED / 100, "seed {seed}: {:?}", run.answers);
        }
    }
}

#[test]
fn the_model_catches_a_change_of_secrets_that_misses_a_starting_sandbox() {
    let fault = Run::new(1, SecretRemoval::MissesStartingSandboxes).run(1_000_000).unwrap_err();
    assert!(fault.contains("missed a change of the secret"), "{fault}");
}
