//! The entries that wait to be written, within limits that keep one sandbox or tenant from crowding out another.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use egressd::Rate;

use crate::daemon::clock::now;
use crate::schema::history::{Cause, Details, Ended};

/// The gateway's decisions that are stored for one sandbox.
const DECISIONS_PER_SECOND: u64 = 100;
const DECISION_BURST: Duration = Duration::from_secs(10);

/// Entries push out only entries of their own class. The numbers are stored.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Class {
    State = 0,
    /// Checkpoints, changes of the timeout and notes of omissions, which may come every few seconds.
    Routine = 1,
    /// Commands and cells.
    Run = 2,
    Network = 3,
}

impl Class {
    fn of(details: &Details) -> Self {
        match details {
            Details::State(change) if matches!(change.cause, Cause::Settings | Cause::Checkpoint) => {
                Self::Routine
            }
            Details::State(_) => Self::State,
            Details::Command(_) | Details::Cell(_) => Self::Run,
            Details::Network { .. } => Self::Network,
            Details::Omitted { .. } => Self::Routine,
        }
    }

    /// How many entries of this class the store keeps for each sandbox.
    pub(super) fn max_stored(self) -> u32 {
        match self {
            Self::State => 500,
            Self::Routine => 100,
            Self::Run => 2000,
            Self::Network => 1000,
        }
    }

    /// How many entries of this class may wait for each tenant.
    pub(super) fn max_waiting(self) -> usize {
        match self {
            // A daemon's start and stop change all of a tenant's sandboxes at once.
            Self::State => 50_000,
            Self::Routine | Self::Run | Self::Network => 5000,
        }
    }
}

pub(super) struct Pending {
    /// In milliseconds since 1970.
    pub time: i64,
    pub tenant: String,
    pub sandbox: String,
    pub class: Class,
    pub details: Details,
    /// Set in the entry of a sandbox's end.
    pub ended: Option<Box<Ended>>,
}

impl Pending {
    pub(super) fn new(tenant: &str, sandbox: &str, details: Details) -> Self {
        let class = Class::of(&details);
        Self { time: now(), tenant: tenant.into(), sandbox: sandbox.into(), class, details, ended: None }
    }
}

/// A sandbox of this host.
struct Source {
    tenant: String,
    decisions: Rate,
    /// The decisions that the rate has dropped since the last that it let through.
    omitted_decisions: u64,
    /// The entries that found the queue full since the last that found room.
    omitted_entries: u64,
}

/// Leave to add one of the gateway's decisions.
pub(super) struct Admitted {
    pub tenant: String,
    /// How many decisions were dropped before this one.
    pub omitted: u64,
}

#[derive(Default)]
pub(super) struct Queue {
    entries: Vec<Pending>,
    /// How many entries wait, by tenant and class.
    waiting: BTreeMap<(String, Class), usize>,
    /// By the sandbox's id.
    sources: BTreeMap<String, Source>,
}

impl Queue {
    pub(super) fn enrol(&mut self, id: &str, tenant: &str) {
        self.sources.entry(id.into()).or_insert_with(|| Source {
            tenant: tenant.into(),
            decisions: Rate::new(DECISIONS_PER_SECOND, DECISION_BURST),
            omitted_decisions: 0,
            omitted_entries: 0,
        });
    }

    pub(super) fn forget(&mut self, id: &str) {
        self.sources.remove(id);
    }

    /// `None` if the decisions come too fast, or if `id` is no sandbox, as for a template's build.
    pub(super) fn admit_decision(&mut self, id: &str, now: Instant) -> Option<Admitted> {
        let source = self.sources.get_mut(id)?;
        if !source.decisions.admit(now) {
            source.omitted_decisions += 1;
            return None;
        }
        Some(Admitted {
            tenant: source.tenant.clone(),
            omitted: std::mem::take(&mut source.omitted_decisions),
        })
    }

    /// Drops an entry that finds no room. A note before the sandbox's next entry says how many were dropped.
    pub(super) fn push(&mut self, entry: Pending) {
        let waiting = self.waiting.entry((entry.tenant.clone(), entry.class)).or_default();
        let source = self.sources.get_mut(&entry.sandbox);
        if *waiting >= entry.class.max_waiting() {
            if let Some(source) = source {
                source.omitted_entries += 1;
            }
            return;
        }
        *waiting += 1;
        let count = source.map_or(0, |source| std::mem::take(&mut source.omitted_entries));
        if count > 0 {
            let note = Pending::new(&entry.tenant, &entry.sandbox, Details::Omitted { count });
            self.entries.push(Pending { time: entry.time, ..note });
        }
        self.entries.push(entry);
    }

    pub(super) fn take(&mut self) -> Vec<Pending> {
        self.waiting.clear();
        std::mem::take(&mut self.entries)
    }
}
