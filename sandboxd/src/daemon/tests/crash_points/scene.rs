//! The sandboxes, snapshots, secrets and keys that a host has when an operation begins.

use fastrand::Rng;

use super::disk::{Disk, Unsynced};
use super::machine::Machine;
use super::operations::{OLD, Operation, PAUSED, RUNNING, SUSPENDED, UNSTORED};
use super::supervisor::Crash;
use super::world::{Class, Ids, Item, World};
use crate::daemon::tests::host::{BLANK, Host, wait_until};
use crate::daemon::tests::stand_in::write_snapshot;

/// The model of a host, with the ids that its daemon chose.
#[derive(Clone, Default)]
pub(super) struct Scene {
    pub world: World,
    pub ids: Ids,
}

impl Scene {
    fn perform(&mut self, host: &mut Host, operation: Operation) {
        operation.perform(host, &mut self.ids).unwrap();
        operation.apply(&mut self.world);
    }

    fn set_memory(&mut self, host: &Host, sandbox: &str, memory: u64) {
        host.vms.set_memory(&self.ids[sandbox], memory);
        self.world.sandbox(sandbox).memory = memory;
    }
}

/// The disks that all points begin from, so that no point need fill a host again.
pub(super) struct Stage {
    empty_disk: Disk,
    /// Of a daemon that has stopped.
    filled_disk: Disk,
    filled: Scene,
}

impl Stage {
    /// `machine` must be new.
    pub(super) fn build(machine: &mut Machine) -> Self {
        let empty_disk = machine.disk();
        let host = &mut machine.host;
        let mut scene = Scene::default();
        scene.perform(host, Operation::FirstStart);
        host.add_blank_snapshot();
        scene.ids.insert(BLANK, BLANK.into());
        scene.world.set(Class::Snapshot, BLANK, Item::Snapshot { memory: 0 });
        scene.perform(host, Operation::CreateSecret(OLD));
        scene.perform(host, Operation::CreateKey(OLD));

        for (name, memory) in [(RUNNING, 1), (PAUSED, 2), (SUSPENDED, 3)] {
            scene.perform(host, Operation::Create(name));
            scene.set_memory(host, name, memory);
        }
        // The sandbox and this snapshot share a layer from now on.
        scene.perform(host, Operation::Snapshot { sandbox: RUNNING, name: OLD });
        scene.set_memory(host, RUNNING, 4);
        scene.perform(host, Operation::Pause(PAUSED));
        scene.perform(host, Operation::Suspend(SUSPENDED));
        scene.perform(host, Operation::Stop);
        host.crash();
        Self { empty_disk, filled_disk: machine.disk(), filled: scene }
    }

    /// Puts `machine` in the state in which `operation` begins.
    pub(super) fn set(&self, machine: &mut Machine, operation: Operation, rng: &mut Rng) -> Scene {
        let power_cut = Crash::PowerCut(Unsynced::Dropped);
        if operation == Operation::FirstStart {
            machine.crash_with(self.empty_disk.clone(), power_cut, rng);
            return Scene::default();
        }
        machine.crash_with(self.filled_disk.clone(), power_cut, rng);
        let mut scene = self.filled.clone();
        if operation == Operation::StartAfterStop {
            return scene;
        }

        // Each VM gets memory that no snapshot has. The fork also leaves an unsynced write in the database.
        let host = &mut machine.host;
        scene.perform(host, Operation::StartAfterStop);
        scene.set_memory(host, RUNNING, 5);
        scene.perform(host, Operation::Fork { parent: RUNNING, child: UNSTORED });
        scene.set_memory(host, RUNNING, 6);
        scene.set_memory(host, PAUSED, 7);
        scene.set_memory(host, UNSTORED, 8);

        if matches!(operation, Operation::CollectGarbage | Operation::StartAfterCrash) {
            leave_garbage(host, &scene.ids[RUNNING]);
        }
        if operation == Operation::StartAfterCrash {
            machine.crash(Crash::Daemon, rng);
            scene.world.crash();
        }
        scene
    }
}

/// Leaves a lost sandbox, and folders that no record names.
fn leave_garbage(host: &Host, sandbox: &str) {
    let lost = host.create(9);
    host.vms.crash(&lost);
    wait_until("the sandbox is lost", || !host.daemon().sandboxes.get(&lost).unwrap().state.is_usable());
    for stray in ["snapshots/stray", "sandboxes/stray/0", &format!("sandboxes/{sandbox}/99")] {
        write_snapshot(&host.data_dir().join(stray), 0).unwrap();
    }
}
