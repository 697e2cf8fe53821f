//! Copies a tree between this machine, or a tar stream, and a sandbox. Names are bytes throughout.
//!
//! Each side can produce a stream of files, and each can take one.

mod archive;
mod guest;
mod local;
mod meter;
mod options;

use std::fs::File;
use std::io::{self, BufRead, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use guest_kernel::tree;

pub(crate) use self::meter::Meter;
use self::meter::{Metered, metering};
pub use self::options::CopyOptions;
use super::files::GuestFiles;
use super::{Failure, Sandbox};
use crate::Error;
use crate::error::Doing;

impl Sandbox {
    /// Copies a file or a tree of the host's into the sandbox, as `sandboxd cp` does.
    ///
    /// The copy keeps symlinks, hard links, FIFOs, modes and times, and leaves out sockets and devices. The source
    /// goes inside a destination that is a directory, and `DIR/.` means what is in `DIR`.
    pub fn copy_in(
        &self,
        source: impl AsRef<Path>,
        destination: impl AsRef<Path>,
        options: &CopyOptions,
    ) -> Result<(), Error> {
        self.exchange(|connect| options.copy_in(connect, source.as_ref(), destination.as_ref()))
    }

    /// Copies a file or a tree out of the sandbox, by the rules of [`copy_in`](Self::copy_in).
    ///
    /// Nothing that the guest sends reaches outside the destination, and nothing is set-user-ID. The copy's symlinks
    /// may lead anywhere, so take care in reading it.
    pub fn copy_out(
        &self,
        source: impl AsRef<Path>,
        destination: impl AsRef<Path>,
        options: &CopyOptions,
    ) -> Result<(), Error> {
        self.exchange(|connect| options.copy_out(connect, source.as_ref(), destination.as_ref()))
    }
}

pub(crate) struct Copier<'a> {
    pub guest: GuestFiles<'a>,
    /// Whether a source that is itself a symlink stands for its target.
    pub follows_source: bool,
    pub meter: &'a dyn Meter,
}

impl Copier<'_> {
    fn is_guests_dir(&self, path: &Path) -> bool {
        self.guest.stat(path.as_os_str().as_bytes()).is_ok_and(|entry| entry.is_dir())
    }

    pub(crate) fn tar_in(&self, archive: &mut impl BufRead, to: &Path) -> Result<(), Failure> {
        if !self.is_guests_dir(to) {
            let why = format!("a tar stream needs a directory to go into, and {} is none", to.display());
            return Err(why.into());
        }
        guest::write(&self.guest, to, |visit| archive::read(archive, &mut metering(self.meter, visit)))
    }

    pub(crate) fn tree_in(&self, source: &Path, to: &Path) -> Result<(), Failure> {
        source.symlink_metadata().on("read", source)?;
        let top = target_path(source, to, self.is_guests_dir(to));
        if is_stream(source) && self.follows_source {
            let mut stream = File::open(source).on("read", source)?;
            let mode = source.metadata()?.permissions().mode() & 0o777;
            let contents = Metered { contents: &mut stream, meter: self.meter };
            return self.guest.write(top.as_os_str().as_bytes(), Some(mode), contents);
        }
        guest::write(&self.guest, &top, |visit| {
            tree::walk(source, self.follows_source, &mut metering(self.meter, visit))
        })
    }

    pub(crate) fn tree_out(&self, from: &Path, destination: &Path) -> Result<(), Failure> {
        let path = &target_path(from, destination, destination.is_dir());
        let is_kept = means_contents(from);
        let is_followed = path == destination && (is_kept || self.follows_source);
        let top = local::Top { path, is_kept, is_followed, may_be_symlink: !self.follows_source };
        local::write(top, |visit| self.read(from, visit))
    }

    pub(crate) fn tar_out(&self, from: &Path, output: impl Write) -> Result<(), Failure> {
        let name = from.file_name().filter(|_| !means_contents(from)).unwrap_or(".".as_ref());
        archive::write(output, name.as_ref(), |visit| self.read(from, visit))
    }

    fn read(&self, from: &Path, visit: &mut tree::Visit<'_>) -> Result<(), Failure> {
        guest::read(&self.guest, from, self.follows_source, &mut metering(self.meter, visit))
    }
}

/// Such as /dev/stdin, or a shell's `<(CMD)`.
pub(crate) fn is_stream(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| !found.is_dir() && !found.is_file())
}

/// `DIR/.` means what is in DIR.
fn means_contents(source: &Path) -> bool {
    source.as_os_str().as_bytes().ends_with(b"/.") || source.file_name().is_none()
}

/// As with `cp -r`, the source goes inside a destination that is a directory.
fn target_path(source: &Path, destination: &Path, destination_is_dir: bool) -> PathBuf {
    let goes_inside = destination_is_dir || destination.as_os_str().as_bytes().ends_with(b"/");
    match source.file_name() {
        Some(name) if goes_inside && !means_contents(source) => destination.join(name),
        _ => destination.into(),
    }
}

/// Fails if a file ends early, so that it replaces no old one.
struct Whole<'a> {
    contents: &'a mut dyn Read,
    missing: u64,
}

impl Read for Whole<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.contents.read(buffer)?;
        self.missing = self.missing.saturating_sub(count as u64);
        if count == 0 && self.missing > 0 {
            return Err(io::Error::other("the file ends early"));
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_goes_inside_a_directory_unless_it_ends_in_a_dot() {
        let target = |source: &str, destination: &str, is_dir| {
            target_path(source.as_ref(), destination.as_ref(), is_dir)
        };
        assert_eq!(target("a/b", "c", true), Path::new("c/b"));
        assert_eq!(target("a/b", "c/", false), Path::new("c/b"));
        assert_eq!(target("a/b", "c", false), Path::new("c"));
        assert_eq!(target("a/b/.", "c", true), Path::new("c"));
    }
}
