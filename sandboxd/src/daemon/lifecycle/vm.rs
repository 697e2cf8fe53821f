//! The traits between a sandbox's task and its VM, which `kvm.rs` implements.

use std::collections::BTreeSet;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;

use egressd::Access;

use super::record::SandboxRecord;
use crate::daemon::labels::Labels;
use crate::daemon::refusal::Result;
use crate::sandbox::{Consumption, Scope};
use crate::worker::Adoption;
use crate::{Mount, Snapshot, Template};

/// What a VM starts from.
pub(crate) enum Origin {
    /// With `cold`, the template is booted, and its snapshot is not used.
    Template { template: Template, cold: bool },
    /// A snapshot that lacks its memory is booted.
    Snapshot(Snapshot),
    /// The snapshot's disk is booted.
    Disk(Snapshot),
}

pub(super) fn has_memory(snapshot: &Snapshot) -> bool {
    snapshot.contents().memory.size() > 0
}

pub(crate) struct VmRequest<'a> {
    pub record: &'a SandboxRecord,
    pub origin: Origin,
    pub access: Access,
    pub mounts: Vec<Mount>,
    pub setup: GuestSetup,
}

/// What a create asks of its guest. A fork or a resume asks nothing, as its snapshot has all of this.
#[derive(Default)]
pub(crate) struct GuestSetup {
    /// Variables for the guest's commands, beside those that a snapshot already has.
    pub env: Labels,
    /// A user that the guest must have.
    pub user: Option<String>,
    /// A directory that is made for the user if it is missing.
    pub workdir: Option<String>,
}

pub(crate) trait Hypervisor: Send + Sync {
    /// Blocks until the VM can run commands.
    fn start(&self, request: VmRequest<'_>) -> Result<Arc<dyn Vm>>;

    /// The names of the workers that earlier daemons have left. Some may have ended since.
    fn orphans(&self) -> Result<BTreeSet<String>>;

    /// Takes over the VM of `record`, and leaves it paused or running as the record says. It blocks. After an error
    /// the VM runs on. A mount of the guest's that is not among `mounts` fails from now on.
    fn adopt(
        &self,
        worker: &str,
        record: &SandboxRecord,
        access: Access,
        mounts: Vec<Mount>,
    ) -> Result<Adoption<Arc<dyn Vm>>>;

    /// Ends a worker that an earlier daemon has left. It blocks.
    fn end_orphan(&self, worker: &str) -> Result<()>;
}

/// What a snapshot does about the space that the operator keeps free on the disk.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reserve {
    Keep,
    Use,
}

pub(crate) type Exited = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Every call but `worker`, `consumption`, `exit_reason` and `exited` may block.
pub(crate) trait Vm: Send + Sync {
    /// The name by which the next daemon can adopt the VM. `None` if the VM ends with this daemon.
    fn worker(&self) -> Option<String>;

    /// The memory that the host gets back when the VM ends. `None` if that cannot be measured.
    fn private_mib(&self) -> Option<u64>;

    /// What the VM uses of the host. The guest is not asked.
    fn consumption(&self) -> Consumption;

    /// Pausing a paused VM does nothing.
    fn pause(&self) -> Result<()>;

    fn resume(&self) -> Result<()>;

    /// Stores the VM in the new folder `dir`. A running VM runs on.
    fn snapshot(&self, dir: &Path, scope: Scope, reserve: Reserve) -> Result<()>;

    /// A snapshot that lasts only while it is open, for forks.
    fn transient_snapshot(&self) -> Result<Snapshot>;

    /// Replaces what the guest may reach, and the secrets that the gateway adds for it.
    fn set_access(&self, access: Access) -> Result<()>;

    fn connect_to_agent(&self) -> Result<UnixStream>;

    /// Ends the VM, even while others refer to it. Dropping a VM that has a worker's name does not end it.
    fn stop(&self);

    /// Like [`stop`](Self::stop), but need not wait while the host takes the VM's memory back.
    fn stop_without_waiting(&self) {
        self.stop();
    }

    /// Why the VM has ended, if it has.
    fn exit_reason(&self) -> Option<String>;

    /// Completes when the VM has ended.
    fn exited(&self) -> Exited;
}
