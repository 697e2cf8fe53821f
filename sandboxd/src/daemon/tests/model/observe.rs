//! Reads back from a daemon, its VMs and its files what the model predicts.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::spec::{Model, Phase};
use crate::daemon::lifecycle::{Cause, Event, Listener, State};
use crate::daemon::tests::host::Host;
use crate::daemon::tests::stand_in::memory_of;
use crate::template::names::names_in;
use crate::{Snapshot, lock};

/// Returns the fault that it found, if the sandbox's state, VMs, record and files disagree with one another.
pub(super) fn observe(host: &Host, id: &str, auto_pause: bool, has_secret: bool) -> Result<Model, String> {
    let sandboxes = &host.daemon().sandboxes;
    let state = sandboxes.get(id).map_or(State::Gone, |record| record.state);
    let phase = match state {
        State::Running { .. } => Phase::Running,
        State::Paused { .. } => Phase::Paused,
        State::Suspended { .. } => Phase::Suspended,
        State::Lost => Phase::Lost,
        State::Starting | State::Gone => Phase::Gone,
    };

    let in_database = sandboxes.stored_records().get(id).map_or(State::Gone, |record| record.state);
    if in_database != state {
        return Err(format!("it is {state:?}, but the database says {in_database:?}"));
    }

    let guests = host.vms.guests(id);
    if guests.len() != usize::from(state.has_vm()) {
        return Err(format!("it is {state:?}, but has {} VMs", guests.len()));
    }
    if let Some(guest) = guests.first() {
        if guest.is_paused != (phase == Phase::Paused) {
            return Err(format!("it is {state:?}, but its VM is {guest:?}"));
        }
        if guest.has_secret != has_secret {
            return Err(format!("its VM has missed a change of the secret: {guest:?}"));
        }
    }

    let dir = host.data_dir().join("sandboxes").join(id);
    let folders = names_in(&dir);
    if folders != Vec::from_iter(state.snapshot().map(|number| number.to_string())) {
        return Err(format!("it is {state:?}, but has the snapshots {folders:?}"));
    }
    let stored = folders.first().map(|name| memory_of(&Snapshot::open(dir.join(name)).unwrap()).unwrap());
    Ok(Model { phase, memory: guests.first().map(|guest| guest.memory), stored, auto_pause })
}

/// Follows the events, to check that they tell each sandbox's whole story, in order.
#[derive(Default)]
pub(super) struct EventChecker {
    states: Mutex<BTreeMap<String, State>>,
    fault: Mutex<Option<String>>,
}

impl EventChecker {
    /// Subscribes a new checker, which starts from the sandboxes that the daemon has loaded.
    pub(super) fn subscribe(host: &Host) -> std::sync::Arc<Self> {
        let sandboxes = &host.daemon().sandboxes;
        let checker = std::sync::Arc::new(Self::default());
        lock(&checker.states).extend(sandboxes.all().iter().map(|record| (record.id.clone(), record.state)));
        sandboxes.subscribe(&checker);
        checker
    }

    pub(super) fn check(&self, host: &Host) -> Result<(), String> {
        if let Some(fault) = lock(&self.fault).take() {
            return Err(fault);
        }
        let listed = host.daemon().sandboxes.all();
        let actual: BTreeMap<_, _> = listed.iter().map(|record| (record.id.clone(), record.state)).collect();
        let told = lock(&self.states);
        if *told != actual {
            return Err(format!("the events led to {told:?}, but the sandboxes are {actual:?}"));
        }
        Ok(())
    }
}

impl Listener for EventChecker {
    fn on_event(&self, Event { from, cause, record, .. }: &Event) {
        let mut states = lock(&self.states);
        let last = states.remove(&record.id).unwrap_or(State::Gone);
        if last != *from {
            *lock(&self.fault) =
                Some(format!("{cause:?} came from {from:?}, but the last event led to {last:?}"));
        }
        if record.state.is_listed() || *cause == Cause::Create {
            states.insert(record.id.clone(), record.state);
        }
    }
}
