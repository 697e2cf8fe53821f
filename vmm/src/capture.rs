//! Takes snapshots of a VM, and forks it.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};

use kvm_ioctls::{Kvm, VcpuFd};
use snapshot::{Contents, Draft, Sink, Snapshot, Space};

use crate::control::lock;
use crate::error::Doing;
use crate::overlay::Overlay;
use crate::ram::{self, Changes, Machine};
use crate::state::{DeviceSet, State};
use crate::x86_64::{CpuModel, MachineState};
use crate::{Error, Restore, Vm};

/// The parts of a VM that a snapshot reads, apart from the devices on its bus.
pub(crate) struct Parts {
    pub device_set: DeviceSet,
    pub overlays: Vec<Arc<Mutex<Overlay>>>,
    pub ram_changes: Changes,
    pub cpu: CpuModel,
    pub vcpus: Vec<Arc<Mutex<VcpuFd>>>,
    pub kvm: Kvm,
    pub machine: Machine,
}

/// The parent of a VM's next snapshot.
///
/// Changes are numbered by generation, and each capture begins a new generation. The parent advances
/// only when a snapshot is complete, so the changes in a failed snapshot go into the next snapshot.
pub struct Lineage {
    /// The last snapshot, or what the VM started from.
    contents: Contents,
    /// The first generation of changes that `contents` lacks.
    since: u64,
    /// The generation that changes now belong to.
    latest: u64,
}

impl Lineage {
    /// The lineage of a VM that has just started from `contents`.
    pub fn new(contents: Contents) -> Self {
        Self { contents, since: 0, latest: 0 }
    }

    /// The lineage of a running VM, from any earlier [`parent`](Self::parent) and [`since`](Self::since) of that VM.
    ///
    /// Generations that a later capture has used may be used again. That only makes a capture offer more.
    pub fn continued(parent: Contents, since: u64) -> Self {
        Self { contents: parent, since, latest: since }
    }

    /// What the next snapshot builds on.
    pub fn parent(&self) -> &Contents {
        &self.contents
    }

    /// The first generation of changes that the parent lacks.
    pub fn since(&self) -> u64 {
        self.since
    }

    /// Writes a snapshot to `dir`, and makes it the parent of the next if it is durable.
    ///
    /// `configure` sets the draft's options. `capture` is given the first generation of changes to
    /// include and the generation to begin. It fills the draft, and returns the machine state and metadata.
    pub fn seal<E: From<snapshot::Error>>(
        &mut self,
        dir: &Path,
        configure: fn(Draft) -> Draft,
        capture: impl FnOnce((u64, u64), &mut Draft) -> Result<(Vec<u8>, Vec<u8>), E>,
    ) -> Result<Snapshot, E> {
        let mut draft = configure(Draft::new(dir, self.contents.clone())?);
        // No later snapshot can link to the layers of a transient snapshot.
        let durable = draft.is_durable();
        if !durable && self.since == 0 {
            // The VM offers only pages written since `contents`, so comparing them would find little.
            draft.assume_changed();
        }
        self.latest += 1;
        let (state, metadata) = capture((self.since, self.latest), &mut draft)?;
        let snapshot = draft.publish(state, metadata)?;
        if durable {
            self.contents = snapshot.contents().clone();
            self.since = self.latest;
        }
        Ok(snapshot)
    }
}

impl Vm {
    /// Stores the VM in the new directory `dir`. The guest is paused while its changes are copied, and
    /// then continues unless it was already paused.
    ///
    /// Only what has changed since the VM's last snapshot, or its start, takes space. The rest is shared
    /// by hard links, so snapshots can be deleted in any order. A failure leaves nothing at `dir`.
    pub fn snapshot(&self, dir: impl AsRef<Path>) -> Result<Snapshot, Error> {
        self.seal(dir.as_ref(), |draft| draft)
    }

    /// Like [`snapshot`](Self::snapshot), but shares no layer with any other snapshot.
    pub fn full_snapshot(&self, dir: impl AsRef<Path>) -> Result<Snapshot, Error> {
        self.seal(dir.as_ref(), Draft::flat)
    }

    /// Makes a running copy of the VM for each of `children`. The original keeps running. The copies share
    /// memory until they write to it. They start with the same random number state and the same time.
    pub fn fork(&self, children: impl IntoIterator<Item = Restore>) -> Result<Vec<Vm>, Error> {
        let mut children = children.into_iter().peekable();
        let Some(first) = children.peek() else { return Ok(Vec::new()) };
        let dir = tempfile::tempdir_in(&first.scratch_dir).map_err(crate::disk::blame(&first.scratch_dir))?;
        let snapshot = self.seal(&dir.path().join("fork"), Draft::transient)?;
        // The snapshot lives on in its open files.
        drop(dir);
        children.map(|child| Self::restore(&snapshot, child)).collect()
    }

    fn seal(&self, dir: &Path, configure: fn(Draft) -> Draft) -> Result<Snapshot, Error> {
        let pagemap = File::open("/proc/self/pagemap").doing("open /proc/self/pagemap")?;
        lock(&self.lineage).seal(dir, configure, |generations, draft| {
            let state = self.capture(generations, &pagemap, draft)?;
            Ok((state, Vec::new()))
        })
    }

    /// Gives `sink` all memory and disk blocks that may have changed, and returns the machine's state.
    /// `generations` comes from [`Lineage::seal`].
    #[doc(hidden)]
    pub fn capture(
        &self,
        generations: (u64, u64),
        pagemap: &File,
        sink: &mut dyn Sink,
    ) -> Result<Vec<u8>, Error> {
        if self.parts.overlays.len() != self.parts.device_set.read_only_disks.len() {
            return Err(Error::Config(
                "a snapshot cannot hold a writable disk; use Disk::copy_on_write".into(),
            ));
        }
        // Held throughout, so that nobody resumes the guest meanwhile.
        let paused = lock(&self.paused);
        self.threads.control.pause()?;
        let (since, next) = generations;
        let state = self.capture_paused(since, next, pagemap, sink);
        if !*paused {
            self.threads.control.resume();
        }
        state?.encode()
    }

    /// Where the guest's RAM lies in this process, for tests that compare it with a snapshot.
    #[doc(hidden)]
    pub fn ram_mappings(&self) -> Vec<Range<u64>> {
        ram::mappings(&self.parts.machine.ram).collect()
    }

    fn capture_paused(
        &self,
        since: u64,
        next: u64,
        pagemap: &File,
        sink: &mut dyn Sink,
    ) -> Result<State, Error> {
        let parts = &self.parts;
        let Some(bus) = self.bus.upgrade() else { return Err(Error::Stopped(self.wait())) };
        let vcpus: Vec<_> = parts.vcpus.iter().map(|vcpu| lock(vcpu)).collect();
        let state = State {
            device_set: parts.device_set.clone(),
            machine: MachineState::save(
                &parts.kvm,
                &parts.machine.fd,
                &parts.cpu,
                vcpus.iter().map(|vcpu| &**vcpu),
            )?,
            virtio: bus.virtio.iter().map(devices::Mmio::save).collect(),
            serial: lock(&self.serial).save(),
        };
        if sink.wants_memory() {
            #[allow(unsafe_code)]
            // SAFETY: every thread is parked, and from there it can only end.
            unsafe { parts.ram_changes.offer(since, pagemap, sink) }.doing("store the guest's memory")?;
        }
        parts.ram_changes.begin_generation(next);
        for (index, overlay) in (0..).zip(&parts.overlays) {
            let mut overlay = lock(overlay);
            overlay.offer_changes(since, Space::Disk(index), sink).doing("store the guest's disk")?;
            overlay.begin_generation(next);
        }
        Ok(state)
    }
}
