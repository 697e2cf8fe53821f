//! Boots a sandbox from a snapshot's disk, as from a template. Its files stay, and its processes are gone.

use std::time::Duration;

use egressd::Access;
use guest_kernel::Setup;

use super::{Root, Template};
use crate::error::Doing;
use crate::sandbox::{Metadata, OpenMounts, network};
use crate::{Cache, Error, Options, Sandbox, Snapshot, SnapshotError};

/// The sandbox's user may have broken the template's servers, and must still get at the files.
const SERVERS_TIMEOUT: Duration = Duration::from_secs(5 * 60);
/// A boot writes a few files, even on a disk that was full.
const MIN_FREE_MIB: u32 = 4;

impl Sandbox {
    /// Boots a sandbox from the disk of any snapshot. Its files, variables and hostname stay, its processes are gone,
    /// and its template's servers start again. It has the snapshot's vCPUs and memory, unless `options` sets others.
    ///
    /// `cache` has the kernel, and its progress gets a line for each thing that the sandbox goes on without.
    pub fn reboot(snapshot: &Snapshot, cache: &Cache, options: &Options) -> Result<Self, Error> {
        let stored = Metadata::of(snapshot)?;
        let cpus = options.chosen_cpus.unwrap_or(stored.cpus);
        let memory_mib = options.chosen_memory_mib.unwrap_or(stored.memory_mib);
        let options = &options.clone().cpus(cpus).memory_mib(memory_mib);
        options.check()?;
        let disk = if stored.is_flushed { snapshot.clone() } else { flushed_disk(snapshot, cache, options)? };
        let mounts = OpenMounts::for_reboot(options, &stored)?;
        // What the servers print is the guest's to choose, and has no limit.
        let silent_cache = cache.clone().on_progress(|_| {});
        let template =
            Template::new(&silent_cache, String::new(), Root::Layers(disk), stored.startup.into())?;

        let mut options = options.clone();
        options.env.splice(0..0, stored.env);
        let mut boot = template.prepare_boot(&options);
        boot.setup = network::configure(boot.setup);
        let used_mib = template.layers_mib().saturating_sub(stored.template_mib);
        if let Some(quota) = stored.disk_mib {
            boot.setup = boot.setup.disk_quota_mib(quota.saturating_sub(used_mib).max(MIN_FREE_MIB));
        }
        boot.metadata = Metadata {
            authority: stored.authority,
            disk_mib: stored.disk_mib,
            hostname: stored.hostname,
            placeholders: stored.placeholders,
            lists_hostname: stored.lists_hostname,
            template_mib: stored.template_mib,
            ..boot.metadata
        };
        let sandbox = Self::boot(boot, &options)?;
        if template.start_servers(&sandbox, SERVERS_TIMEOUT).is_err() {
            if let Some(end) = sandbox.ended() {
                return Err(end);
            }
            cache.report("going on without the template's servers, which did not become ready");
        }
        sandbox.add_mounts(mounts)?;
        Ok(sandbox)
    }
}

/// The snapshot's disk with the writes that were still in its memory. If that memory is of no use, the disk as it is.
fn flushed_disk(snapshot: &Snapshot, cache: &Cache, options: &Options) -> Result<Snapshot, Error> {
    let flush = || {
        let options = options.clone().access(Access::default());
        let sandbox = Sandbox::restore_with(snapshot, &options, Setup::new().settle())?;
        let dir = tempfile::tempdir_in(&options.scratch_dir).on("write in", &options.scratch_dir)?;
        sandbox.snapshot_with(&dir.path().join("disk"), |draft| draft.disks_only().transient())
    };
    match flush() {
        Err(
            Error::Incompatible(_)
            | Error::Agent(_)
            | Error::Stopped { .. }
            | Error::Snapshot(SnapshotError::Corrupt { .. }),
        ) => {
            cache.report("booting a disk that was not flushed, as its memory cannot be used");
            Ok(snapshot.clone())
        }
        flushed => flushed,
    }
}
