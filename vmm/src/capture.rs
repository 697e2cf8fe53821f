//! Takes snapshots of a VM, and forks it.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};

use kvm_ioctls::{Kvm, VcpuFd};
use snapshot::{Draft, Sink, Snapshot, Space};

use crate::control::lock;
use crate::error::Doing;
use crate::overlay::Overlay;
use crate::ram::{self, Machine};
use crate::state::{DeviceSet, State};
use crate::x86_64::{CpuModel, MachineState};
use crate::{Error, Exit, Restore, Vm};

/// The parts of a VM that a snapshot reads, apart from the devices on its bus.
pub(crate) struct Parts {
    pub device_set: DeviceSet,
    pub overlays: Vec<Arc<Mutex<Overlay>>>,
    pub cpu: CpuModel,
    pub vcpus: Vec<Arc<Mutex<VcpuFd>>>,
    pub kvm: Kvm,
    pub machine: Machine,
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

    /// Makes a running copy of the VM for each of `children`. The original keeps running. They all share
    /// memory until they write to it. The copies start with the same random number state and the same time.
    pub fn fork(&self, children: impl IntoIterator<Item = Restore>) -> Result<Vec<Vm>, Error> {
        let mut children = children.into_iter().peekable();
        let Some(first) = children.peek() else { return Ok(Vec::new()) };
        let dir = tempfile::tempdir_in(&first.scratch_dir).map_err(crate::disk::blame(&first.scratch_dir))?;
        let snapshot = self.seal_for_fork(&dir.path().join("fork"))?;
        // The snapshot lives on in its open files.
        drop(dir);
        children.map(|child| Self::restore(&snapshot, child)).collect()
    }

    fn seal(&self, dir: &Path, configure: fn(Draft) -> Draft) -> Result<Snapshot, Error> {
        let pagemap = open_pagemap()?;
        lock(&self.lineage).seal(dir, configure, |generations, draft| {
            let state = self.capture(generations, &pagemap, draft)?;
            Ok((state, Vec::new()))
        })
    }

    /// The guest stays paused from the capture until its RAM is shared, so that the two are still equal.
    fn seal_for_fork(&self, dir: &Path) -> Result<Snapshot, Error> {
        let pagemap = open_pagemap()?;
        let mut lineage = lock(&self.lineage);
        self.while_paused(|| {
            let snapshot = lineage.seal(dir, Draft::transient, |(since, next), draft| {
                let state = self.capture_paused(since, next, &pagemap, draft)?;
                Ok::<_, Error>((state.encode()?, Vec::new()))
            })?;
            self.share_paused(&snapshot)?;
            Ok(snapshot)
        })
    }

    /// Gives `sink` all memory and disk blocks that may have changed, and returns the machine's state.
    /// `generations` comes from [`Lineage::seal`](crate::worker::Lineage::seal).
    #[doc(hidden)]
    pub fn capture(
        &self,
        generations: (u64, u64),
        pagemap: &File,
        sink: &mut dyn Sink,
    ) -> Result<Vec<u8>, Error> {
        let (since, next) = generations;
        self.while_paused(|| self.capture_paused(since, next, pagemap, sink))?.encode()
    }

    /// Gives up the VM's own pages for those of `snapshot`, if that frees enough. The VM must have been paused since
    /// its capture for that snapshot.
    #[doc(hidden)]
    pub fn share_memory(&self, snapshot: &Snapshot) -> Result<(), Error> {
        self.while_paused(|| self.share_paused(snapshot))
    }

    fn while_paused<T>(&self, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        // Held throughout, so that nobody resumes the guest meanwhile.
        let paused = lock(&self.paused);
        self.threads.control.pause()?;
        let outcome = work();
        if !*paused {
            self.threads.control.resume();
        }
        outcome
    }

    fn share_paused(&self, snapshot: &Snapshot) -> Result<(), Error> {
        #[allow(unsafe_code)]
        // SAFETY: every thread is parked, and from there it can only end.
        let shared = unsafe { self.parts.machine.share(&snapshot.contents().memory) };
        shared.inspect_err(|error| self.threads.control.stop(Exit::VmmError(error.to_string())))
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
        if parts.overlays.len() != parts.device_set.read_only_disks.len() {
            return Err(Error::Config(
                "a snapshot cannot hold a writable disk; use Disk::copy_on_write".into(),
            ));
        }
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
            unsafe { parts.machine.changes.offer(since, pagemap, sink) }.doing("store the guest's memory")?;
        }
        parts.machine.changes.begin_generation(next);
        for (index, overlay) in (0..).zip(&parts.overlays) {
            let mut overlay = lock(overlay);
            overlay.offer_changes(since, Space::Disk(index), sink).doing("store the guest's disk")?;
            overlay.begin_generation(next);
        }
        Ok(state)
    }
}

fn open_pagemap() -> Result<File, Error> {
    File::open("/proc/self/pagemap").doing("open /proc/self/pagemap")
}
