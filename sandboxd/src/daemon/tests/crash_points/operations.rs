//! The operations under test: what each asks of the daemon, and what it does to the model.

use super::world::{Class, DAY_SECONDS, Ids, Item, NEW, Phase, Sandbox, World};
use crate::daemon::tests::host::new_secret;
use crate::daemon::tests::host::{Host, TENANT, new_sandbox};
use crate::daemon::{Egress, Kind, NewSandbox, Result};
use crate::sandbox::Scope;

/// A running sandbox that has worked on since its checkpoint.
pub(super) const RUNNING: &str = "running";
pub(super) const PAUSED: &str = "paused";
pub(super) const SUSPENDED: &str = "suspended";
/// A running fork that has never been stored. Its first snapshot merges layers, and makes its folder.
pub(super) const UNSTORED: &str = "unstored";
/// A snapshot, a secret and a key's tenant have this name.
pub(super) const OLD: &str = "old";

const NEW_TIMEOUT_DAYS: u32 = 5;
const NEW_RETENTION_SECONDS: Option<u32> = Some(7 * DAY_SECONDS);
const NEW_RULE: &str = "example.com";
const FIRST_VALUE: &str = "first value";
const SECOND_VALUE: &str = "second value";

/// Each string is the name of what the operation acts on, or makes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Operation {
    Create(&'static str),
    Fork {
        parent: &'static str,
        child: &'static str,
    },
    Checkpoint(&'static str),
    Suspend(&'static str),
    Pause(&'static str),
    Resume(&'static str),
    /// To the snapshot [`OLD`].
    RollBack(&'static str),
    Snapshot {
        sandbox: &'static str,
        name: &'static str,
    },
    RemoveSnapshot(&'static str),
    Kill(&'static str),
    SetTimeout(&'static str),
    SetRetention(&'static str),
    SetEgress(&'static str),
    CreateSecret(&'static str),
    UpdateSecret(&'static str),
    RemoveSecret(&'static str),
    CreateKey(&'static str),
    RevokeKey(&'static str),
    CollectGarbage,
    Stop,
    FirstStart,
    StartAfterStop,
    StartAfterCrash,
}

pub(super) const ALL: &[Operation] = &[
    Operation::FirstStart,
    Operation::StartAfterStop,
    Operation::StartAfterCrash,
    Operation::Stop,
    Operation::Create(NEW),
    Operation::Fork { parent: RUNNING, child: NEW },
    Operation::Fork { parent: SUSPENDED, child: NEW },
    Operation::Checkpoint(RUNNING),
    Operation::Checkpoint(UNSTORED),
    Operation::Suspend(RUNNING),
    Operation::Suspend(PAUSED),
    Operation::Suspend(UNSTORED),
    Operation::Pause(RUNNING),
    Operation::Resume(PAUSED),
    Operation::Resume(SUSPENDED),
    Operation::RollBack(RUNNING),
    Operation::RollBack(SUSPENDED),
    Operation::Snapshot { sandbox: RUNNING, name: NEW },
    Operation::Snapshot { sandbox: SUSPENDED, name: NEW },
    Operation::RemoveSnapshot(OLD),
    Operation::Kill(RUNNING),
    Operation::Kill(SUSPENDED),
    Operation::Kill(UNSTORED),
    Operation::SetTimeout(RUNNING),
    Operation::SetRetention(SUSPENDED),
    Operation::SetEgress(RUNNING),
    Operation::CreateSecret(NEW),
    Operation::UpdateSecret(OLD),
    Operation::RemoveSecret(OLD),
    Operation::CreateKey(NEW),
    Operation::RevokeKey(OLD),
    Operation::CollectGarbage,
];

impl Operation {
    pub(super) fn is_start(self) -> bool {
        matches!(self, Self::FirstStart | Self::StartAfterStop | Self::StartAfterCrash)
    }

    /// `Ok` is the acknowledgement. The id of what the operation makes is added to `ids`.
    pub(super) fn perform(self, host: &mut Host, ids: &mut Ids) -> Result<()> {
        if self.is_start() {
            return host.try_start();
        }
        let daemon = host.daemon();
        let sandboxes = &daemon.sandboxes;
        let keys = &daemon.tenants.keys;
        host.run(async {
            match self {
                Self::Create(name) => {
                    let new = NewSandbox { timeout_seconds: DAY_SECONDS, ..new_sandbox() };
                    let record = daemon.creator.create(TENANT, new).await?;
                    ids.insert(name, record.id.clone());
                }
                Self::Fork { parent, child } => {
                    let record = sandboxes.fork(TENANT, &ids[parent], 1, DAY_SECONDS).await?.remove(0)?;
                    ids.insert(child, record.id.clone());
                }
                Self::Checkpoint(name) => _ = sandboxes.checkpoint(TENANT, &ids[name]).await?,
                Self::Suspend(name) => sandboxes.suspend(TENANT, &ids[name], Scope::Flushed).await?,
                Self::Pause(name) => sandboxes.pause(TENANT, &ids[name]).await?,
                Self::Resume(name) => _ = sandboxes.resume(TENANT, &ids[name], DAY_SECONDS).await?,
                Self::RollBack(name) => daemon.roll_back(TENANT, &ids[name], ids[OLD].clone()).await?,
                Self::Snapshot { sandbox, name } => {
                    let record = daemon.take_snapshot(TENANT, &ids[sandbox], None, Scope::Flushed).await?;
                    ids.insert(name, record.id.clone());
                }
                Self::RemoveSnapshot(name) => daemon.catalog.remove(TENANT, &ids[name])?,
                Self::Kill(name) => match sandboxes.kill(TENANT, &ids[name]).await {
                    // The daemon itself repeats a kill that failed, and may have been first.
                    Err(refusal) if refusal.kind == Kind::NotFound => {}
                    answer => answer?,
                },
                Self::SetTimeout(name) => {
                    sandboxes.set_timeout(TENANT, &ids[name], NEW_TIMEOUT_DAYS * DAY_SECONDS).await?;
                }
                Self::SetRetention(name) => {
                    sandboxes.set_retention(TENANT, &ids[name], NEW_RETENTION_SECONDS).await?;
                }
                Self::SetEgress(name) => {
                    let egress = Egress { allow_out: vec![NEW_RULE.into()], ..Egress::default() };
                    sandboxes.set_egress(TENANT, &ids[name], |_| egress).await?;
                }
                Self::CreateSecret(name) => {
                    daemon.create_secret(TENANT, new_secret(name, FIRST_VALUE)).await?;
                }
                Self::UpdateSecret(name) => {
                    daemon.update_secret(TENANT, name.into(), SECOND_VALUE.into(), None).await?;
                }
                Self::RemoveSecret(name) => daemon.remove_secret(TENANT, name.into()).await?,
                Self::CreateKey(tenant) => _ = keys.create(tenant, false, None)?,
                Self::RevokeKey(tenant) => {
                    let key = keys.all().into_iter().find(|key| key.tenant == tenant).unwrap();
                    keys.revoke(&key.id)?;
                }
                Self::CollectGarbage => _ = daemon.collect_garbage().await?,
                Self::Stop => {
                    let failures = daemon.stop().await;
                    if failures > 0 {
                        return Err(Kind::Capacity.because(format!("{failures} sandboxes were not stored")));
                    }
                }
                Self::FirstStart | Self::StartAfterStop | Self::StartAfterCrash => unreachable!(),
            }
            Ok(())
        })
    }

    pub(super) fn apply(self, world: &mut World) {
        match self {
            Self::Create(name) => world.set(Class::Sandbox, name, Item::Sandbox(Sandbox::new(0))),
            Self::Fork { parent, child } => {
                let memory = world.sandbox(parent).memory;
                world.set(Class::Sandbox, child, Item::Sandbox(Sandbox::new(memory)));
            }
            Self::Checkpoint(name) => {
                let sandbox = world.sandbox(name);
                sandbox.stored = Some(sandbox.memory);
            }
            Self::Suspend(name) => {
                let sandbox = world.sandbox(name);
                sandbox.stored = Some(sandbox.memory);
                sandbox.phase = Phase::Suspended;
            }
            Self::Pause(name) => world.sandbox(name).phase = Phase::Paused,
            Self::Resume(name) => world.sandbox(name).phase = Phase::Running,
            Self::RollBack(name) => {
                let Some(&Item::Snapshot { memory }) = world.get(Class::Snapshot, OLD) else {
                    panic!("the model has no snapshot to go back to");
                };
                let sandbox = world.sandbox(name);
                sandbox.memory = memory;
                sandbox.stored = Some(memory);
                sandbox.phase = Phase::Running;
            }
            Self::Snapshot { sandbox, name } => {
                let memory = world.sandbox(sandbox).memory;
                world.set(Class::Snapshot, name, Item::Snapshot { memory });
            }
            Self::RemoveSnapshot(name) => world.remove(Class::Snapshot, name),
            Self::Kill(name) => world.remove(Class::Sandbox, name),
            Self::SetTimeout(name) => world.sandbox(name).timeout_days = NEW_TIMEOUT_DAYS,
            Self::SetRetention(name) => world.sandbox(name).retention_seconds = NEW_RETENTION_SECONDS,
            Self::SetEgress(name) => world.sandbox(name).allow_out = vec![NEW_RULE.into()],
            Self::CreateSecret(name) => {
                world.set(Class::Secret, name, Item::Secret { value: FIRST_VALUE.into() })
            }
            Self::UpdateSecret(name) => {
                world.set(Class::Secret, name, Item::Secret { value: SECOND_VALUE.into() })
            }
            Self::RemoveSecret(name) => world.remove(Class::Secret, name),
            Self::CreateKey(tenant) => world.set(Class::Key, tenant, Item::Key),
            Self::RevokeKey(tenant) => world.remove(Class::Key, tenant),
            Self::Stop => world.stop(),
            Self::FirstStart => world.set(Class::Key, "default", Item::Key),
            Self::CollectGarbage | Self::StartAfterStop | Self::StartAfterCrash => {}
        }
    }
}
