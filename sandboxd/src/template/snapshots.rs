//! A template's snapshots: one of the booted guest for each size, made on first use.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use egressd::Access;
use snapshot::{BLOCK, Draft, Extent};

use super::Template;
use crate::files::remove_all_but;
use crate::sandbox::{Note, network};
use crate::{Command, Error, Options, Sandbox, Snapshot, lock, random};

/// Changes with whatever else shapes the guest that is stored.
const RECIPE: u32 = 2;

/// What these read is then in the snapshot's page cache, which all its sandboxes share. After the sync,
/// none of them has the boot's writes to make.
const WARM_UP: [&[&str]; 4] = [&["/bin/bash", "-lc", ":"], &["python3", "-c", ""], &["sync"], &["/bin/true"]];
/// A template whose servers are busy writes to more, and to other ones each time.
const MAX_HOT_PAGES: u16 = 1024;
/// Each holds files and huge pages. With more, those not in use are closed.
const MAX_OPEN_SIZES: usize = 16;
/// Tenants choose sizes, and no quota counts these. With more, a daemon removes those that are closed.
const MAX_STORED_SIZES: usize = 32;
const WARM_UP_PATIENCE: Duration = Duration::from_secs(120);

impl Template {
    /// Calls `restore` with the snapshot for this size. One that this host cannot restore is made anew.
    pub(crate) fn with_snapshot<T>(
        &self,
        options: &Options,
        restore: impl Fn(&Snapshot) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let slot = {
            let (mut slots, size) = (lock(&self.0.snapshots), (options.cpus, options.memory_mib));
            if slots.len() >= MAX_OPEN_SIZES && !slots.contains_key(&size) {
                slots.retain(|_, slot| Arc::strong_count(slot) > 1);
            }
            slots.entry(size).or_default().clone()
        };
        let obtain = |stale: Option<&Snapshot>| {
            let mut slot = lock(&slot);
            if let Some(stale) = stale {
                *slot = None;
                let _ = fs::remove_dir_all(stale.dir());
            }
            let (snapshot, is_reused) = match slot.take() {
                None => (self.find_snapshot(options)?, false),
                // Only for a second sandbox, as making the huge pages takes longer than one would gain.
                Some((snapshot, false)) => {
                    let faster = vmm::worker::on_huge_pages(&snapshot, &Note::of(&snapshot)?.hot_pages);
                    (faster.unwrap_or(snapshot), true)
                }
                Some(reused) => reused,
            };
            Ok::<_, Error>(slot.insert((snapshot, is_reused)).0.clone())
        };
        let snapshot = obtain(None)?;
        match restore(&snapshot) {
            Err(Error::Incompatible(_)) => restore(&obtain(Some(&snapshot))?),
            result => result,
        }
    }

    fn find_snapshot(&self, options: &Options) -> Result<Snapshot, Error> {
        let dir = self.snapshot_dir(options)?;
        Snapshot::open(&dir).or_else(|_| {
            // Under another name first, as locks do not reach across emulated hosts.
            let draft = dir.with_extension(random::id());
            self.take_snapshot(options, &draft)?;
            if Snapshot::open(&dir).is_err() {
                let _ = fs::remove_dir_all(&dir);
                let _ = fs::rename(&draft, &dir);
            }
            let _ = fs::remove_dir_all(&draft);
            Ok(Snapshot::open(&dir)?)
        })
    }

    fn snapshot_dir(&self, options: &Options) -> Result<PathBuf, Error> {
        let authority = network::authority_id(&options.chosen_gateway()?);
        let guest = (RECIPE, authority, self.kernel(), guest_kernel::CMDLINE, guest_kernel::INITRD_CHECKSUM);
        let inputs = format!("{guest:?}{}{}", self.fingerprint()?, vmm::worker::cpu_identity()?);
        let name = format!(
            "{}-{}x{}",
            &blake3::hash(inputs.as_bytes()).to_hex()[..16],
            options.cpus,
            options.memory_mib
        );
        let dir = self.0.cache.snapshots_dir().join(&self.0.id);
        if self.0.cache.own_snapshots.is_some() {
            remove_all_but(&dir, |other| other.contains(&name[..16]));
            if fs::read_dir(&dir).is_ok_and(|sizes| sizes.count() >= MAX_STORED_SIZES) {
                let open =
                    Vec::from_iter(lock(&self.0.snapshots).keys().map(|(cpus, mib)| format!("{cpus}x{mib}")));
                remove_all_but(&dir, |other| {
                    other.split(['-', '.']).any(|part| open.iter().any(|it| it == part))
                });
            }
        }
        Ok(dir.join(name))
    }

    fn take_snapshot(&self, options: &Options, dir: &Path) -> Result<(), Error> {
        self.0.cache.report("booting the template to take its snapshot, once for this size");
        let (note, setup) = self.outset(options);
        let options = options.for_template().access(Access::new(self.spec().policy.clone()));
        let sandbox = Sandbox::boot(self, note, setup, &options)?;
        self.start_servers(&sandbox)?;
        for argv in WARM_UP {
            // An image need not have any of them, and may have one that never ends.
            let _ = sandbox.call(Some(WARM_UP_PATIENCE), |agent| Command::default().args(argv).output(agent));
        }
        let booted = sandbox.transient_snapshot()?;
        drop(sandbox);
        let note = Note { hot_pages: hot_pages(&booted, &options)?, ..Note::of(&booted)? };
        Ok(Draft::new(dir, booted.contents().clone())?
            .flat()
            .publish(booted.state().into(), note.encode())
            .map(drop)?)
    }
}

/// What a sandbox writes to as it wakes and runs its first command.
fn hot_pages(booted: &Snapshot, options: &Options) -> Result<Vec<(u32, u16)>, Error> {
    let trial = Sandbox::restore(booted, options)?;
    let _ = trial.call(Some(WARM_UP_PATIENCE), |agent| Command::new("/bin/true").output(agent));
    let after = trial.transient_snapshot()?;
    let (new, mut left) =
        (&after.contents().memory.layers()[booted.contents().memory.layers().len()..], MAX_HOT_PAGES);
    let written = new.iter().flat_map(|layer| layer.extents()).filter(|extent| extent.offset.is_some());
    let runs = written.map_while(|Extent { range, .. }| {
        let count = u16::try_from((range.end - range.start) / BLOCK).ok()?;
        left = left.checked_sub(count)?;
        Some((u32::try_from(range.start / BLOCK).ok()?, count))
    });
    Ok(runs.collect())
}
