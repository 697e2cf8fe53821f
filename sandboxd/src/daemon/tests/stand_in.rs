//! VMs with no guest. The "memory" of such a VM is one number, which its snapshots store in real layers.

use std::collections::BTreeSet;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use egressd::Access;
use snapshot::{Contents, Draft, Sink, Space};
use tokio::sync::watch;
use vmm::worker::Lineage;

use crate::daemon::lifecycle::{Exited, Hypervisor, Origin, Reserve, SandboxRecord, Vm, VmRequest};
use crate::daemon::refusal::{Kind, Result, unsupported};
use crate::error::Doing;
use crate::sandbox::{Consumption, Scope};
use crate::worker::Adoption;
use crate::{Snapshot, lock, random};

/// The message of every failure that the stand-in injects.
pub(super) const INJECTED: &str = "an injected failure";

/// Writes a snapshot that has no parent.
pub(super) fn write_snapshot(dir: &Path, memory: u64) -> Result<Snapshot> {
    let mut draft = Draft::new(dir, Contents::blank(1 << 20, Vec::new()))?;
    write_memory(&mut draft, memory)?;
    Ok(draft.publish(Vec::new(), Vec::new())?)
}

/// The number is at the start of the first page.
fn write_memory(draft: &mut Draft, memory: u64) -> Result<()> {
    let mut page = [0; 4096];
    page[..8].copy_from_slice(&memory.to_le_bytes());
    Ok(draft.data(Space::Memory, 0, &page).doing("store the memory")?)
}

pub(super) fn memory_of(snapshot: &Snapshot) -> Result<u64> {
    let mut bytes = [0; 8];
    snapshot.contents().memory.read_at(0, &mut bytes).doing("read the memory")?;
    Ok(u64::from_le_bytes(bytes))
}

/// What can be seen of a VM from outside.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Guest {
    pub memory: u64,
    pub is_paused: bool,
    pub has_secret: bool,
}

/// Decides which operations are slow, and which fail.
struct Chance {
    rng: fastrand::Rng,
    failure_percent: u32,
}

pub(super) struct StandIn {
    /// Where transient snapshots are made.
    scratch: PathBuf,
    chance: Arc<Mutex<Chance>>,
    vms: Mutex<Vec<Arc<StandInVm>>>,
    pub adoptions: AtomicUsize,
}

struct StandInVm {
    sandbox: String,
    worker: String,
    scratch: PathBuf,
    chance: Arc<Mutex<Chance>>,
    guest: Mutex<Guest>,
    lineage: Mutex<Lineage>,
    exit_reason: watch::Sender<Option<String>>,
}

/// Begins an operation. Sometimes it takes a while, so that other threads overtake it, and sometimes it fails.
fn begin(chance: &Mutex<Chance>) -> Result<()> {
    let mut chance = lock(chance);
    let is_slow = chance.rng.u32(..8) == 0;
    let fails = chance.rng.u32(..100) < chance.failure_percent;
    drop(chance);
    if is_slow {
        std::thread::sleep(Duration::from_micros(300));
    }
    if fails { Err(Kind::Internal.because(INJECTED)) } else { Ok(()) }
}

impl StandIn {
    pub(super) fn new(scratch: PathBuf, seed: u64) -> Arc<Self> {
        let chance = Chance { rng: fastrand::Rng::with_seed(seed), failure_percent: 0 };
        Arc::new(Self {
            scratch,
            chance: Arc::new(Mutex::new(chance)),
            vms: Mutex::default(),
            adoptions: AtomicUsize::new(0),
        })
    }

    pub(super) fn set_failure_percent(&self, percent: u32) {
        lock(&self.chance).failure_percent = percent;
    }

    fn live_vms(&self) -> Vec<Arc<StandInVm>> {
        let mut vms = lock(&self.vms);
        vms.retain(|vm| vm.exit_reason().is_none());
        vms.clone()
    }

    fn live_vms_of(&self, sandbox: &str) -> Vec<Arc<StandInVm>> {
        self.live_vms().into_iter().filter(|vm| vm.sandbox == sandbox).collect()
    }

    pub(super) fn vm_count(&self) -> usize {
        self.live_vms().len()
    }

    /// One item for each VM of the sandbox that has not ended.
    pub(super) fn guests(&self, sandbox: &str) -> Vec<Guest> {
        self.live_vms_of(sandbox).iter().map(|vm| *lock(&vm.guest)).collect()
    }

    /// The guest does some work, which changes its memory.
    pub(super) fn set_memory(&self, sandbox: &str, memory: u64) {
        for vm in self.live_vms_of(sandbox) {
            lock(&vm.guest).memory = memory;
        }
    }

    pub(super) fn crash(&self, sandbox: &str) {
        for vm in self.live_vms_of(sandbox) {
            vm.end("it crashed");
        }
    }

    /// Like `crash`, but nobody who waits for the VM's end is woken.
    pub(super) fn crash_silently(&self, sandbox: &str) {
        for vm in self.live_vms_of(sandbox) {
            vm.exit_reason.send_if_modified(|reason| {
                *reason = Some("it crashed".into());
                false
            });
        }
    }

    pub(super) fn crash_all(&self) {
        for vm in self.live_vms() {
            vm.end("its host crashed");
        }
    }
}

impl Hypervisor for StandIn {
    fn start(&self, request: VmRequest<'_>) -> Result<Arc<dyn Vm>> {
        let Origin::Snapshot(snapshot) = &request.origin else { return Err(unsupported("templates")) };
        begin(&self.chance)?;
        let has_secret = !request.access.secrets.is_empty();
        let vm = Arc::new(StandInVm {
            sandbox: request.record.id.clone(),
            worker: random::id(),
            scratch: self.scratch.clone(),
            chance: Arc::clone(&self.chance),
            guest: Mutex::new(Guest { memory: memory_of(snapshot)?, is_paused: false, has_secret }),
            lineage: Mutex::new(Lineage::new(snapshot.contents().clone())),
            exit_reason: watch::Sender::new(None),
        });
        lock(&self.vms).push(Arc::clone(&vm));
        Ok(vm)
    }

    fn orphans(&self) -> Result<BTreeSet<String>> {
        Ok(self.live_vms().iter().map(|vm| vm.worker.clone()).collect())
    }

    fn adopt(
        &self,
        worker: &str,
        record: &SandboxRecord,
        access: Access,
        _: Vec<crate::Mount>,
    ) -> Result<Adoption<Arc<dyn Vm>>> {
        begin(&self.chance)?;
        let Some(vm) = self.live_vms().into_iter().find(|vm| vm.worker == worker) else {
            return Ok(Adoption::Gone("it has ended".into()));
        };
        self.adoptions.fetch_add(1, Ordering::Relaxed);
        lock(&vm.guest).is_paused = !record.state.is_running();
        vm.set_access(access)?;
        Ok(Adoption::Adopted(vm))
    }

    fn end_orphan(&self, worker: &str) -> Result<()> {
        for vm in self.live_vms().iter().filter(|vm| vm.worker == worker) {
            vm.stop();
        }
        Ok(())
    }
}

impl StandInVm {
    fn end(&self, why: &str) {
        self.exit_reason.send_modify(|reason| _ = reason.get_or_insert(why.into()));
    }

    fn check_alive(&self) -> Result<()> {
        match self.exit_reason() {
            Some(why) => Err(Kind::Unreachable.because(why)),
            None => Ok(()),
        }
    }

    /// As for a real VM, the snapshot is a layer on top of the VM's last snapshot.
    fn capture(&self, dir: &Path, configure: fn(Draft) -> Draft) -> Result<Snapshot> {
        begin(&self.chance)?;
        self.check_alive()?;
        let memory = lock(&self.guest).memory;
        lock(&self.lineage).seal(dir, configure, |_, draft| {
            write_memory(draft, memory)?;
            Ok((Vec::new(), Vec::new()))
        })
    }
}

impl Vm for StandInVm {
    fn worker(&self) -> Option<String> {
        Some(self.worker.clone())
    }

    /// A test sets a VM's size by setting its memory.
    fn private_mib(&self) -> Option<u64> {
        Some(lock(&self.guest).memory)
    }

    /// A test sets all of these by setting the VM's memory.
    fn consumption(&self) -> Consumption {
        // The model's memories are random numbers, whose sums would overflow.
        let memory = lock(&self.guest).memory % 1000;
        Consumption {
            cpu_time: Some(Duration::from_secs(memory)),
            memory_bytes: Some(memory << 20),
            disk_bytes: Some(memory << 10),
            received_bytes: memory * 2,
            sent_bytes: memory * 3,
        }
    }

    fn pause(&self) -> Result<()> {
        begin(&self.chance)?;
        self.check_alive()?;
        lock(&self.guest).is_paused = true;
        Ok(())
    }

    /// Like a real VM, it fails to resume only once it has ended.
    fn resume(&self) -> Result<()> {
        self.check_alive()?;
        lock(&self.guest).is_paused = false;
        Ok(())
    }

    fn snapshot(&self, dir: &Path, _: Scope, _: Reserve) -> Result<()> {
        self.capture(dir, |draft| draft)?;
        Ok(())
    }

    fn transient_snapshot(&self) -> Result<Snapshot> {
        self.capture(&self.scratch.join(random::id()), Draft::transient)
    }

    fn set_access(&self, access: Access) -> Result<()> {
        lock(&self.guest).has_secret = !access.secrets.is_empty();
        Ok(())
    }

    fn connect_to_agent(&self) -> Result<UnixStream> {
        Err(unsupported("an agent"))
    }

    fn stop(&self) {
        self.end("it was stopped");
    }

    fn exit_reason(&self) -> Option<String> {
        self.exit_reason.borrow().clone()
    }

    fn exited(&self) -> Exited {
        let mut reason = self.exit_reason.subscribe();
        Box::pin(async move { _ = reason.wait_for(Option::is_some).await })
    }
}
