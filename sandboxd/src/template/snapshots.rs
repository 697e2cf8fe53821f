//! A template's snapshots: one of the booted guest for each size, made on first use.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use egressd::Access;
use snapshot::Draft;

use super::servers::READY_TIMEOUT;
use super::warm_up::{find_hot_pages, warm_up};
use super::{Template, resident};
use crate::files::remove_all_but;
use crate::sandbox::{Metadata, network};
use crate::worker::VmSize;
use crate::{Error, Options, Sandbox, Snapshot, SnapshotError, lock, random};

/// Part of each snapshot's name. Raise it when this code changes the stored guest, so that snapshots are retaken.
const RECIPE_VERSION: u32 = 5;

/// An open snapshot holds files and huge pages. Beyond this many sizes, the snapshots not in use are closed.
const MAX_OPEN_SIZES: usize = 16;
/// Tenants choose sizes, and no quota counts these snapshots. Beyond this many, a daemon removes the closed ones.
const MAX_STORED_SIZES: usize = 32;

/// The snapshots that a template holds open.
#[derive(Debug, Default)]
pub(super) struct OpenSnapshots {
    /// Each slot has its own lock, so that taking one snapshot holds up no other size.
    slots: Mutex<BTreeMap<VmSize, Arc<Mutex<Slot>>>>,
}

#[derive(Debug, Default)]
enum Slot {
    #[default]
    Empty,
    UsedOnce(Snapshot),
    /// On huge pages, where the host has them.
    Reused(Snapshot),
}

impl OpenSnapshots {
    fn slot(&self, size: VmSize) -> Arc<Mutex<Slot>> {
        let mut slots = lock(&self.slots);
        if slots.len() >= MAX_OPEN_SIZES && !slots.contains_key(&size) {
            slots.retain(|_, slot| Arc::strong_count(slot) > 1);
        }
        slots.entry(size).or_default().clone()
    }

    fn size_labels(&self) -> Vec<String> {
        lock(&self.slots).keys().copied().map(size_label).collect()
    }
}

/// The end of a snapshot's name.
fn size_label(size: VmSize) -> String {
    format!("{}x{}", size.cpus, size.memory_mib)
}

impl Template {
    /// Calls `restore` with the snapshot for the size in `options`. A snapshot that is damaged, or that this host
    /// cannot restore, is taken again.
    pub(crate) fn with_snapshot<T>(
        &self,
        options: &Options,
        restore: impl Fn(&Snapshot) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let slot = self.inner.snapshots.slot(options.size());
        let snapshot = self.use_slot(&mut lock(&slot), options)?;
        let restored = restore(&snapshot);
        if !matches!(restored, Err(Error::Incompatible(_) | Error::Snapshot(SnapshotError::Corrupt { .. }))) {
            return restored;
        }
        let retaken = {
            let mut slot = lock(&slot);
            *slot = Slot::Empty;
            let _ = fs::remove_dir_all(snapshot.dir());
            self.use_slot(&mut slot, options)?
        };
        restore(&retaken)
    }

    /// Returns the slot's snapshot, after filling the slot if it is empty.
    fn use_slot(&self, slot: &mut Slot, options: &Options) -> Result<Snapshot, Error> {
        let snapshot = match std::mem::take(slot) {
            Slot::Empty => {
                let snapshot = self.open_or_take_snapshot(options)?;
                *slot = Slot::UsedOnce(snapshot.clone());
                return Ok(snapshot);
            }
            // Huge pages wait for a second sandbox, as making them takes longer than one sandbox would gain.
            Slot::UsedOnce(snapshot) => resident::on_huge_pages(snapshot)?,
            Slot::Reused(snapshot) => snapshot,
        };
        *slot = Slot::Reused(snapshot.clone());
        Ok(snapshot)
    }

    fn open_or_take_snapshot(&self, options: &Options) -> Result<Snapshot, Error> {
        let dir = self.snapshot_dir(options)?;
        if let Ok(snapshot) = Snapshot::open(&dir) {
            return Ok(snapshot);
        }
        // The snapshot is taken under another name and then renamed, as locks do not reach across emulated hosts.
        let draft = dir.with_extension(random::id());
        self.take_snapshot(options, &draft)?;
        if Snapshot::open(&dir).is_err() {
            let _ = fs::remove_dir_all(&dir);
            let _ = fs::rename(&draft, &dir);
        }
        let _ = fs::remove_dir_all(&draft);
        Ok(Snapshot::open(&dir)?)
    }

    /// Where the snapshot for `options` belongs. In a daemon, this also removes the template's unwanted snapshots.
    fn snapshot_dir(&self, options: &Options) -> Result<PathBuf, Error> {
        let key = self.snapshot_key(options)?;
        let parent = self.cache().snapshots_dir().join(self.id());
        if self.cache().own_snapshots.is_some() {
            self.remove_unwanted_snapshots(&parent, &key);
        }
        Ok(parent.join(format!("{key}-{}", size_label(options.size()))))
    }

    /// A hash of all that shapes the stored guest, other than its size.
    fn snapshot_key(&self, options: &Options) -> Result<String, Error> {
        let authority = network::authority_id(&options.chosen_gateway()?);
        let inputs = format!(
            "({RECIPE_VERSION}, {authority:?}, {:?}, {:?}, {:?}){}{}",
            self.kernel(),
            guest_kernel::CMDLINE,
            guest_kernel::INITRD_CHECKSUM,
            self.fingerprint()?,
            vmm::worker::cpu_identity()?,
        );
        Ok(blake3::hash(inputs.as_bytes()).to_hex()[..16].to_owned())
    }

    /// Removes the snapshots with another key and, if too many sizes remain, the sizes that are not open.
    fn remove_unwanted_snapshots(&self, parent: &Path, key: &str) {
        remove_all_but(parent, |name| name.contains(key));
        if fs::read_dir(parent).is_ok_and(|sizes| sizes.count() >= MAX_STORED_SIZES) {
            let open = self.inner.snapshots.size_labels();
            let is_open = |part: &str| open.iter().any(|label| label == part);
            remove_all_but(parent, |name| name.split(['-', '.']).any(is_open));
        }
    }

    fn take_snapshot(&self, options: &Options, dir: &Path) -> Result<(), Error> {
        self.cache().report("booting the template to take its snapshot, once for this size");
        let options = options.for_template().access(Access::new(self.spec().policy.clone()));
        let sandbox = Sandbox::boot_unassigned(self.prepare_boot(&options), &options)?;
        self.start_servers(&sandbox, READY_TIMEOUT)?;
        warm_up(&sandbox, options.size());
        let booted = sandbox.transient_snapshot()?;
        drop(sandbox);
        let metadata = Metadata { hot_pages: find_hot_pages(&booted, &options)?, ..Metadata::of(&booted)? };
        let draft = Draft::new(dir, booted.contents().clone())?.flat();
        draft.publish(booted.state().into(), metadata.encode())?;
        Ok(())
    }
}
