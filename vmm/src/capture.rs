//! Takes snapshots of a VM, and forks it.

use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Mutex};

use kvm_ioctls::{Kvm, VcpuFd};
use snapshot::{Contents, Draft, Sink, Snapshot, Space};

use crate::control::lock;
use crate::error::Doing;
use crate::overlay::Overlay;
use crate::ram::{self, Freed, Machine};
use crate::state::{Fittings, State};
use crate::x86_64::{CpuModel, MachineState};
use crate::{Error, Restore, Vm};

/// What a snapshot reads, beside the devices.
pub(crate) struct Parts {
    pub fittings: Fittings,
    pub overlays: Vec<Arc<Mutex<Overlay>>>,
    pub freed: Freed,
    pub cpu: CpuModel,
    pub vcpus: Vec<Arc<Mutex<VcpuFd>>>,
    pub kvm: Kvm,
    pub machine: Machine,
}

/// What the next snapshot is a change to. It moves on only when one is whole, so a failure forgets nothing.
pub struct Lineage {
    /// The last snapshot, or what the VM started from.
    contents: Contents,
    /// The first generation of disk writes that `contents` lacks.
    since: u64,
    /// The last generation begun.
    latest: u64,
}

impl Lineage {
    /// That of a VM that has just started from `contents`.
    pub fn new(contents: Contents) -> Self {
        Self { contents, since: 0, latest: 0 }
    }

    /// Publishes what `capture` puts in a draft, with the machine's state and the note that it returns.
    /// It is given the first generation that it takes, and the one that it begins.
    pub fn seal<E: From<snapshot::Error>>(
        &mut self,
        dir: &Path,
        style: fn(Draft) -> Draft,
        capture: impl FnOnce((u64, u64), &mut Draft) -> Result<(Vec<u8>, Vec<u8>), E>,
    ) -> Result<Snapshot, E> {
        let mut draft = style(Draft::new(dir, self.contents.clone())?);
        // No later snapshot can link to the layers of a transient one.
        let lasting = draft.is_durable();
        if !lasting && self.since == 0 {
            // The pages on offer are those written since `contents`.
            draft.assume_changed();
        }
        self.latest += 1;
        let (state, note) = capture((self.since, self.latest), &mut draft)?;
        let snapshot = draft.publish(state, note)?;
        if lasting {
            (self.contents, self.since) = (snapshot.contents().clone(), self.latest);
        }
        Ok(snapshot)
    }
}

impl Vm {
    /// Stores the VM in the new folder `dir`. The guest stands still while its changes are copied, and
    /// then goes on unless it was paused.
    ///
    /// Only what has changed since the VM's last snapshot, or its start, takes space. The rest is shared
    /// by hard links, so snapshots can be deleted in any order. A failure leaves nothing at `dir`.
    pub fn snapshot(&self, dir: impl AsRef<Path>) -> Result<Snapshot, Error> {
        self.seal(dir.as_ref(), |draft| draft)
    }

    /// Like [`snapshot`](Self::snapshot), but shares no layer with any other.
    pub fn full_snapshot(&self, dir: impl AsRef<Path>) -> Result<Snapshot, Error> {
        self.seal(dir.as_ref(), Draft::flat)
    }

    /// Makes a running copy of the VM for each of `children`, while it goes on itself. The copies share
    /// memory until they write to it. They start with the same random numbers and the same time.
    pub fn fork(&self, children: impl IntoIterator<Item = Restore>) -> Result<Vec<Vm>, Error> {
        let mut children = children.into_iter().peekable();
        let Some(first) = children.peek() else { return Ok(Vec::new()) };
        let dir = tempfile::tempdir_in(&first.scratch_dir).map_err(crate::disk::blame(&first.scratch_dir))?;
        let snapshot = self.seal(&dir.path().join("fork"), Draft::transient)?;
        drop(dir);
        children.map(|child| Self::restore(&snapshot, child)).collect()
    }

    fn seal(&self, dir: &Path, style: fn(Draft) -> Draft) -> Result<Snapshot, Error> {
        let pagemap = File::open("/proc/self/pagemap").doing("open /proc/self/pagemap")?;
        let capture =
            |generations, draft: &mut Draft| Ok((self.capture(generations, &pagemap, draft)?, Vec::new()));
        lock(&self.lineage).seal(dir, style, capture)
    }

    /// Gives `sink` all that may have changed, and returns the machine's state.
    #[doc(hidden)]
    pub fn capture(
        &self,
        generations: (u64, u64),
        pagemap: &File,
        sink: &mut dyn Sink,
    ) -> Result<Vec<u8>, Error> {
        if self.parts.overlays.len() != self.parts.fittings.read_only_disks.len() {
            return Err(Error::Config(
                "a snapshot cannot hold a writable disk; use Disk::copy_on_write".into(),
            ));
        }
        // Held throughout, so that nobody resumes the guest meanwhile.
        let paused = lock(&self.paused);
        self.threads.control.pause()?;
        let state = self.capture_parked(generations, pagemap, sink);
        if !*paused {
            self.threads.control.resume();
        }
        state?.encode()
    }

    fn capture_parked(
        &self,
        (since, next): (u64, u64),
        pagemap: &File,
        sink: &mut dyn Sink,
    ) -> Result<State, Error> {
        let (parts, bus) = (&self.parts, self.bus.upgrade().ok_or_else(|| Error::Stopped(self.wait()))?);
        let vcpus: Vec<_> = parts.vcpus.iter().map(|vcpu| lock(vcpu)).collect();
        let state = State {
            fittings: parts.fittings.clone(),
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
            unsafe { ram::offer_changes(&parts.freed, pagemap, sink) }.doing("store the guest's memory")?;
        }
        for (index, overlay) in (0..).zip(&parts.overlays) {
            let mut overlay = lock(overlay);
            overlay.offer_changes(since, Space::Disk(index), sink).doing("store the guest's disk")?;
            overlay.begin_generation(next);
        }
        Ok(state)
    }
}
