//! A template's snapshots: one of the booted guest for each size, made on first use.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use guest_kernel::Setup;
use snapshot::Draft;

use super::Template;
use crate::error::Doing;
use crate::sandbox::{Note, network};
use crate::{Command, Error, Options, Sandbox, Snapshot, lock, random};

/// Changes with whatever else shapes the guest that is stored.
const RECIPE: u32 = 1;

/// What these read is then in the snapshot's page cache, which all its sandboxes share.
const WARM_UP: [&[&str]; 3] = [&["/bin/bash", "-lc", ":"], &["python3", "-c", ""], &["/bin/true"]];

impl Template {
    /// Calls `restore` with the snapshot for this size. One that this host cannot restore is made anew.
    pub(crate) fn with_snapshot<T>(
        &self,
        options: &Options,
        restore: impl Fn(&Snapshot) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let slot = lock(&self.0.snapshots).entry((options.cpus, options.memory_mib)).or_default().clone();
        let obtain = |stale: Option<&Snapshot>| {
            let mut slot = lock(&slot);
            if let Some(stale) = stale {
                *slot = None;
                let _ = fs::remove_dir_all(stale.dir());
            }
            let snapshot = slot.clone().map_or_else(|| self.find_snapshot(options), Ok)?;
            Ok::<_, Error>(slot.insert(snapshot).clone())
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
        let disk = fs::metadata(self.disk()).on("find the image", self.disk())?;
        let authority = network::authority_id(&options.chosen_gateway()?);
        let guest = (RECIPE, authority, self.kernel(), guest_kernel::CMDLINE, guest_kernel::INITRD_CHECKSUM);
        let inputs = format!(
            "{guest:?}{:?}{}",
            (self.disk(), disk.len(), disk.mtime(), disk.mtime_nsec()),
            vmm::worker::cpu_identity()?
        );
        let name = format!(
            "{}-{}x{}",
            &blake3::hash(inputs.as_bytes()).to_hex()[..16],
            options.cpus,
            options.memory_mib
        );
        let Some(own) = &self.0.own_dir else { return Ok(self.0.cache.dir().join("snapshots").join(name)) };
        let entries = fs::read_dir(own).into_iter().flatten().flatten();
        let outdated = entries.filter(|entry| !entry.file_name().to_string_lossy().contains(&name[..16]));
        outdated.for_each(|entry| drop(fs::remove_dir_all(entry.path())));
        Ok(own.join(name))
    }

    fn take_snapshot(&self, options: &Options, dir: &Path) -> Result<(), Error> {
        self.0.cache.report("booting the template to take its snapshot, once for this size");
        let note = Note::new(options.cpus, options.memory_mib);
        let sandbox = Sandbox::boot(self, note, Setup::new(), &options.for_template())?;
        for argv in WARM_UP {
            // An image need not have any of them.
            let _ = sandbox.output(Command::default().args(argv));
        }
        sandbox.seal(dir, Draft::flat, false).map(drop)
    }
}
