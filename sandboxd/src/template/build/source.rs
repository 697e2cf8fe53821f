//! The files of one copy, found and ready to be sent.

use std::path::PathBuf;

use super::context::Archive;
use super::copy::Job;
use super::stage_files;
use crate::{Error, Options, Sandbox, Template};

/// Enough for a sandbox whose agent only reads files.
const READER_MEMORY_MIB: u32 = 128;

pub(super) enum Source {
    /// With a scratch directory, each file that the job names and that is itself an archive is unpacked.
    Archive { archive: Archive, unpacks_in: Option<PathBuf> },
    /// A stage's disk, which is booted only if its files are needed.
    Stage { template: Template, options: Box<Options> },
    /// A sandbox that has downloaded the files, and their checksum.
    Downloaded { sandbox: Box<Sandbox>, checksum: String },
}

impl Source {
    pub(super) fn of_stage(template: Template, options: &Options) -> Self {
        let options = options.clone().cpus(1).memory_mib(READER_MEMORY_MIB).cold(true).hostname("build");
        Self::Stage { template, options: options.into() }
    }

    /// Text that changes whenever the files do.
    pub(super) fn cache_key(&self) -> Result<String, Error> {
        match self {
            Self::Archive { archive, unpacks_in: None } => Ok(archive.cache_key.clone()),
            Self::Archive { archive, .. } => Ok(format!("{} unpacked", archive.cache_key)),
            Self::Stage { template, .. } => template.fingerprint(),
            Self::Downloaded { checksum, .. } => Ok(checksum.clone()),
        }
    }

    pub(super) fn copy_to(self, sandbox: &Sandbox, job: &Job) -> Result<(), Error> {
        match self {
            Self::Archive { archive, unpacks_in } => {
                job.copy_archive(sandbox, archive.file, unpacks_in.as_ref())
            }
            Self::Stage { template, options } => {
                stage_files::copy(&Sandbox::create(&template, &options)?, sandbox, job)
            }
            Self::Downloaded { sandbox: from, .. } => stage_files::copy(&from, sandbox, job),
        }
    }
}
