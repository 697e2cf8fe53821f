//! Makes a sandbox from a template.

use super::Template;
use super::servers::READY_TIMEOUT;
use crate::sandbox::{Metadata, OpenMounts};
use crate::{Error, Options, Sandbox};

impl Sandbox {
    /// Makes a sandbox, and returns once it can run commands.
    ///
    /// The first sandbox of each size boots the template and takes a snapshot. Later ones restore that snapshot.
    pub fn create(template: &Template, options: &Options) -> Result<Self, Error> {
        let options = template.spec().sized(options.clone(), options.chosen_cpus, options.chosen_memory_mib);
        options.check()?;
        if !options.cold {
            return template.with_snapshot(&options, |snapshot| Self::restore(snapshot, &options));
        }
        let mounts = OpenMounts::of(&options, &Metadata::default())?;
        let sandbox = Self::boot(template.prepare_boot(&options), &options)?;
        template.start_servers(&sandbox, READY_TIMEOUT)?;
        sandbox.add_mounts(mounts)?;
        Ok(sandbox)
    }
}
