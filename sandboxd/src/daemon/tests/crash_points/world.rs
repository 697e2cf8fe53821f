//! The model: all that callers have been told is there, and how to read the same back from a daemon.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use crate::Snapshot;
use crate::daemon::lifecycle::ResumeAs;
use crate::daemon::tests::host::{Host, TENANT};
use crate::daemon::tests::stand_in::memory_of;
use crate::daemon::{KEY_FILE, Result, SandboxRecord, State, now};

/// Timeouts are compared in whole days, as the time that a run takes wears them down.
pub(super) const DAY_SECONDS: u32 = 24 * 3600;
/// The name of a sandbox or a snapshot that the operation under test makes.
pub(super) const NEW: &str = "new";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    Running,
    Paused,
    Suspended,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Sandbox {
    /// A sandbox that the daemon has suspended unasked counts as being in the phase that it is to come back to.
    pub phase: Phase,
    pub memory: u64,
    /// The memory in its last snapshot.
    pub stored: Option<u64>,
    pub timeout_days: u32,
    pub retention_seconds: Option<u32>,
    pub allow_out: Vec<String>,
}

impl Sandbox {
    pub(super) fn new(memory: u64) -> Self {
        let phase = Phase::Running;
        Self { phase, memory, stored: None, timeout_days: 1, retention_seconds: None, allow_out: Vec::new() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Class {
    Sandbox,
    Snapshot,
    Secret,
    /// A key is named by its tenant.
    Key,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Item {
    Sandbox(Sandbox),
    Snapshot {
        memory: u64,
    },
    Secret {
        value: String,
    },
    Key,
    /// Listed, but not usable. The model never has this.
    Damaged(String),
}

/// A lost sandbox counts as absent.
#[derive(Clone, Default)]
pub(super) struct World(BTreeMap<(Class, String), Item>);

/// The ids of sandboxes and snapshots, by the test's names for them.
pub(super) type Ids = BTreeMap<&'static str, String>;

impl World {
    pub(super) fn get(&self, class: Class, name: &str) -> Option<&Item> {
        self.0.get(&(class, name.into()))
    }

    pub(super) fn set(&mut self, class: Class, name: &str, item: Item) {
        self.0.insert((class, name.into()), item);
    }

    pub(super) fn remove(&mut self, class: Class, name: &str) {
        self.0.remove(&(class, name.into()));
    }

    pub(super) fn sandbox(&mut self, name: &str) -> &mut Sandbox {
        match self.0.get_mut(&(Class::Sandbox, name.into())) {
            Some(Item::Sandbox(sandbox)) => sandbox,
            _ => panic!("the model has no sandbox {name}"),
        }
    }

    /// A stop stores every sandbox.
    pub(super) fn stop(&mut self) {
        for item in self.0.values_mut() {
            if let Item::Sandbox(sandbox) = item {
                sandbox.stored = Some(sandbox.memory);
            }
        }
    }

    /// Each sandbox goes back to its last snapshot, or is lost if it has none.
    pub(super) fn crash(&mut self) {
        self.0.retain(|_, item| {
            let Item::Sandbox(sandbox) = item else { return true };
            let Some(stored) = sandbox.stored else { return false };
            sandbox.memory = stored;
            true
        });
    }

    /// Each item must be wholly as it is in one of the `allowed` worlds.
    pub(super) fn check(&self, allowed: &[Self]) -> std::result::Result<(), String> {
        let names: BTreeSet<_> = allowed.iter().chain([self]).flat_map(|world| world.0.keys()).collect();
        for name in names {
            let found = self.0.get(name);
            let wanted: Vec<_> = allowed.iter().map(|world| world.0.get(name)).collect();
            if !wanted.contains(&found) {
                return Err(format!("{name:?} is {found:?}, but should be one of {wanted:?}"));
            }
        }
        Ok(())
    }

    /// Reads what the daemon, its VMs and its files have.
    pub(super) fn observe(host: &Host, ids: &Ids) -> Self {
        let daemon = host.daemon();
        let mut world = Self::default();
        let mut add = |class, name: &str, item: Result<Item>| {
            let item = match world.get(class, name) {
                Some(_) => Item::Damaged("there are two".into()),
                None => item.unwrap_or_else(|refusal| Item::Damaged(refusal.message)),
            };
            world.set(class, name, item);
        };
        let name_of = |id: &str| ids.iter().find(|(_, known)| *known == id).map_or(NEW, |(name, _)| name);

        for record in daemon.sandboxes.all() {
            if record.state.is_usable() {
                add(Class::Sandbox, name_of(&record.id), observe_sandbox(host, &record));
            }
        }
        for record in daemon.catalog.snapshots.of_tenant(TENANT) {
            let memory = verified_memory(&daemon.catalog.snapshots.dir_of(&record.id));
            add(Class::Snapshot, name_of(&record.id), memory.map(|memory| Item::Snapshot { memory }));
        }
        for secret in daemon.tenants.secrets.of_tenant(TENANT) {
            add(Class::Secret, &secret.name, Ok(Item::Secret { value: secret.value.clone() }));
        }
        for key in daemon.tenants.keys.all() {
            add(Class::Key, &key.tenant, if key.admin { observe_first_key(host) } else { Ok(Item::Key) });
        }
        world
    }
}

fn observe_sandbox(host: &Host, record: &SandboxRecord) -> Result<Item> {
    let phase = match (record.state, record.state.resume_as()) {
        (State::Running { .. }, _) | (_, Some(ResumeAs::Running)) => Phase::Running,
        (State::Paused { .. }, _) | (_, Some(ResumeAs::Paused)) => Phase::Paused,
        _ => Phase::Suspended,
    };
    let dir = host.data_dir().join("sandboxes").join(&record.id);
    let stored = record.state.snapshot().map(|number| verified_memory(&dir.join(number.to_string())));
    let stored = stored.transpose()?;
    let memory = match (&host.vms.guests(&record.id)[..], stored) {
        ([guest], _) if record.state.has_vm() && guest.is_paused == (phase == Phase::Paused) => guest.memory,
        ([], Some(stored)) if !record.state.has_vm() => stored,
        (guests, _) => {
            return Ok(Item::Damaged(format!("it is {:?}, with the VMs {guests:?}", record.state)));
        }
    };
    let seconds_left = u32::try_from((record.ends - now()) / 1000).unwrap_or(0);
    Ok(Item::Sandbox(Sandbox {
        phase,
        memory,
        stored,
        timeout_days: (seconds_left + DAY_SECONDS / 2) / DAY_SECONDS,
        retention_seconds: record.retention_seconds,
        allow_out: record.egress.allow_out.clone(),
    }))
}

fn verified_memory(dir: &Path) -> Result<u64> {
    let snapshot = Snapshot::open(dir)?;
    snapshot.verify()?;
    memory_of(&snapshot)
}

/// The administrator's key is of use only while its file has its text.
fn observe_first_key(host: &Host) -> Result<Item> {
    let text = fs::read_to_string(host.data_dir().join(KEY_FILE)).unwrap_or_default();
    host.daemon().tenants.keys.authenticate(&text)?;
    Ok(Item::Key)
}
