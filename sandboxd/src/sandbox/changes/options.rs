//! The settings of the library's `diff` and `apply`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use super::{Changes, FilePatch, HostFolder};
use crate::Mount;
use crate::sandbox::{Connect, Failure};

/// All of a diff is held in memory.
const MAX_DIFF_BYTES: usize = 256 << 20;

/// The settings of [`Sandbox::diff`](crate::Sandbox::diff) and [`Sandbox::apply`](crate::Sandbox::apply).
#[derive(Clone, Debug)]
#[must_use]
pub struct ChangeOptions {
    include_git: bool,
    folder: Option<PathBuf>,
    limit_mib: u32,
}

impl Default for ChangeOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// What [`Sandbox::apply`](crate::Sandbox::apply) has done.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Applied {
    /// The files and directories that were written or removed, by their paths within the mount.
    pub paths: Vec<PathBuf>,
    /// Whether a `.git` was left out. See [`ChangeOptions::include_git`].
    pub has_left_out_git: bool,
}

impl ChangeOptions {
    /// The defaults: the mount's own source, without `.git`, and a limit of 10 GiB.
    pub fn new() -> Self {
        Self { include_git: false, folder: None, limit_mib: 10 << 10 }
    }

    /// Whether to include `.git`, whose hooks and config git would run on the host.
    pub fn include_git(mut self, include: bool) -> Self {
        self.include_git = include;
        self
    }

    /// Another copy of the mount's source, to use in its place. After an `apply` to that, `diff` still has the changes.
    pub fn folder(mut self, dir: impl Into<PathBuf>) -> Self {
        self.folder = Some(dir.into());
        self
    }

    /// Fails an `apply` whose changed files are larger than this together, before it writes any.
    pub fn limit_mib(mut self, mib: u32) -> Self {
        self.limit_mib = mib;
        self
    }

    /// The mount whose source stands for the host's side.
    fn host_side(&self, mount: &Mount) -> Result<Mount, Failure> {
        let Some(folder) = &self.folder else { return Ok(mount.clone()) };
        let mut other = Mount::new(folder, &mount.path)?;
        other.hidden.extend_from_slice(&mount.hidden);
        Ok(other)
    }

    pub(crate) fn diff(&self, connect: Connect<'_>, mount: &Mount) -> Result<Vec<FilePatch>, Failure> {
        let host = HostFolder::open(&self.host_side(mount)?).ok();
        let mut changes = Changes::fetch(connect, &mount.path, self.include_git, |_| {})?;
        let mut patches = Vec::new();
        let mut bytes = 0;
        changes.each_patch(host, &mount.source, false, |patch| {
            bytes += patch.text.len();
            if bytes > MAX_DIFF_BYTES {
                let limit = MAX_DIFF_BYTES >> 20;
                return Err(format!("the diff is over the limit of {limit} MiB").into());
            }
            patches.push(patch);
            Ok(())
        })?;
        Ok(patches)
    }

    pub(crate) fn apply(&self, connect: Connect<'_>, mount: &Mount) -> Result<Applied, Failure> {
        let target = self.host_side(mount)?;
        let mut changes = Changes::fetch(connect, &mount.path, self.include_git, |_| {})?;
        if changes.new_bytes() > u64::from(self.limit_mib) << 20 {
            let limit = self.limit_mib;
            return Err(format!(
                "nothing was applied, as the changed files are over the limit of {limit} MiB"
            )
            .into());
        }
        let written = changes.write_to(&mut HostFolder::open(&target)?)?;
        // Another folder is not the one that the guest compares with.
        if target.source == mount.source {
            changes.rebase(connect)?;
        }
        let paths = written.into_iter().map(|change| OsString::from_vec(change.path).into()).collect();
        Ok(Applied { paths, has_left_out_git: changes.has_left_out_git() })
    }
}
