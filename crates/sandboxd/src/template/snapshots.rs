//! A template's snapshots: one of the booted guest for each size, made on first use.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use egressd::Access;
use snapshot::Draft;

use super::Template;
use crate::cache::remove_all_but;
use crate::sandbox::network;
use crate::{Command, Error, Options, Sandbox, Snapshot, lock, random};

/// Changes with whatever else shapes the guest that is stored.
const RECIPE: u32 = 1;

/// What these read is then in the snapshot's page cache, which all its sandboxes share.
const WARM_UP: [&[&str]; 3] = [&["/bin/bash", "-lc", ":"], &["python3", "-c", ""], &["/bin/true"]];
const WARM_UP_PATIENCE: Duration = Duration::from_secs(120);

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
        sandbox.seal(dir, Draft::flat).map(drop)
    }
}
