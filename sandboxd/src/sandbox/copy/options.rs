//! The settings of a copy that the library makes.

use std::fs::{File, Permissions};
use std::io::{self, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path};

use super::meter::Limit;
use super::{Copier, is_stream};
use crate::error::Doing;
use crate::sandbox::files::GuestFiles;
use crate::sandbox::{Connect, Failure};

/// The settings of [`Sandbox::copy_in`](crate::Sandbox::copy_in) and [`Sandbox::copy_out`](crate::Sandbox::copy_out).
#[derive(Clone, Debug)]
#[must_use]
pub struct CopyOptions {
    user: Option<String>,
    follow_symlink: bool,
    tar: bool,
    limit_mib: u32,
}

impl Default for CopyOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl CopyOptions {
    /// The defaults of `sandboxd cp`, and a limit of 10 GiB.
    pub fn new() -> Self {
        Self { user: None, follow_symlink: true, tar: false, limit_mib: 10 << 10 }
    }

    /// The guest's `USER` or `USER:GROUP` who owns what is copied in, and from whose home a relative path starts.
    /// By default, the user that commands run as.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.user = Some(user.into());
        self
    }

    /// Whether a source that is itself a symlink stands for its target, as it does by default. No symlink below the
    /// source is ever followed.
    pub fn follow_symlink(mut self, follow: bool) -> Self {
        self.follow_symlink = follow;
        self
    }

    /// Whether the host's path is a tar archive, which in a blocking call may be a FIFO. An archive that goes in may be
    /// compressed, and needs a directory that exists.
    pub fn tar(mut self, tar: bool) -> Self {
        self.tar = tar;
        self
    }

    /// Fails a copy that is larger than this. Each file counts for its size and about 4 KiB.
    pub fn limit_mib(mut self, mib: u32) -> Self {
        self.limit_mib = mib;
        self
    }

    fn copier<'a>(&self, connect: Connect<'a>, limit: &'a Limit) -> Copier<'a> {
        let guest = GuestFiles { connect, user: self.user.clone() };
        Copier { guest, follows_source: self.follow_symlink, meter: limit }
    }

    pub(crate) fn copy_in(
        &self,
        connect: Connect<'_>,
        source: &Path,
        destination: &Path,
    ) -> Result<(), Failure> {
        let limit = Limit::new(self.limit_mib);
        let copier = self.copier(connect, &limit);
        if !self.tar {
            return copier.tree_in(source, destination);
        }
        let archive = File::open(source).on("read", source)?;
        copier.tar_in(&mut BufReader::new(archive), destination)
    }

    pub(crate) fn copy_out(
        &self,
        connect: Connect<'_>,
        source: &Path,
        destination: &Path,
    ) -> Result<(), Failure> {
        let limit = Limit::new(self.limit_mib);
        let copier = self.copier(connect, &limit);
        if !self.tar {
            return copier.tree_out(source, destination);
        }
        if is_stream(destination) {
            return copier.tar_out(source, File::create(destination).on("write", destination)?);
        }
        // An archive that is there already stays whole until the new one is. So does a symlink to it.
        let path = destination.canonicalize().or_else(|_| path::absolute(destination))?;
        let mut builder = tempfile::Builder::new();
        builder.permissions(path.metadata().map_or(Permissions::from_mode(0o666), |old| old.permissions()));
        let mut archive = builder.tempfile_in(path.with_file_name("")).on("write", destination)?;
        copier.tar_out(source, &mut archive)?;
        archive.persist(&path).map_err(io::Error::from).on("write", destination)?;
        Ok(())
    }
}
