//! A snapshot's directory while it is written: hidden until it is complete, and removed if it is abandoned.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD};

use crate::contents::Fingerprint;
use crate::error::{At, Error};
use crate::layer::CHUNK;
use crate::{Image, Layer};

/// `f_type` of the 9p file system.
const V9FS_MAGIC: rustix::fs::FsWord = 0x0102_1997;

/// Creates a read-only file, which can be written only through the returned descriptor.
pub(crate) fn create_file(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create_new(true).mode(0o444).open(path)
}

pub(crate) struct Folder {
    pub(crate) destination: PathBuf,
    /// Where the directory is until it is published and durable; `None` after that.
    hidden: Option<PathBuf>,
    /// Holds a lock, which distinguishes a live writer's directory from a directory that a crash left.
    handle: File,
}

impl Folder {
    pub(crate) fn create(destination: &Path) -> Result<Self, Error> {
        let exists = || Error::Exists(destination.to_owned());
        let destination = std::path::absolute(destination).at(destination)?;
        let name = destination.file_name().ok_or_else(exists)?;
        if destination.symlink_metadata().is_ok() {
            return Err(exists());
        }
        let hidden =
            destination.with_file_name(OsString::from_iter([".".as_ref(), name, ".partial".as_ref()]));
        // Only the owner may read a guest's memory.
        DirBuilder::new().recursive(true).mode(0o700).create(&hidden).at(&destination)?;
        let handle = File::open(&hidden).at(&destination)?;
        handle.try_lock().map_err(|_| exists())?;
        for left_over in fs::read_dir(&hidden).at(&hidden)? {
            left_over.and_then(|entry| fs::remove_file(entry.path())).at(&hidden)?;
        }
        Ok(Self { destination, hidden: Some(hidden), handle })
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.hidden.as_ref().unwrap_or(&self.destination).join(name)
    }

    /// Renames a new layer into place. An older layer is linked by its descriptor, as its directory may be
    /// gone, or is copied if it is on another file system.
    pub(crate) fn add_layer(&self, name: &str, layer: &Layer) -> Result<(), Error> {
        let path = self.path(name);
        if layer.path.parent() == path.parent() {
            return fs::rename(&layer.path, &path).at(&path);
        }
        if link(&layer.file, &path).is_err() {
            copy(&layer.file, layer.length, &path).at(&path)?;
        }
        Ok(())
    }

    /// Adds an image as a hard link, or else as a symlink to its origin. Images are large, so a copy is the
    /// last resort.
    pub(crate) fn add_image(&self, name: &str, image: &Image) -> Result<(), Error> {
        let path = self.path(name);
        if link(&image.file, &path).is_ok() {
            return Ok(());
        }
        let at_origin = File::open(&image.origin).and_then(|file| Fingerprint::of(&file));
        if at_origin.is_ok_and(|found| found == image.fingerprint) {
            return std::os::unix::fs::symlink(&image.origin, &path).at(&path);
        }
        copy(&image.file, image.size(), &path).at(&path)?;
        Ok(())
    }

    /// Syncs every file, and renames the directory to its destination.
    pub(crate) fn publish(mut self) -> Result<(), Error> {
        let hidden = self.path("");
        for entry in fs::read_dir(&hidden).at(&hidden)? {
            let path = entry.at(&hidden)?.path();
            if !path.is_symlink() {
                File::open(&path).and_then(|file| file.sync_all()).at(&path)?;
            }
        }
        self.handle.sync_all().at(&hidden)?;
        fs::rename(&hidden, &self.destination).at(&self.destination)?;
        // If a sync fails, nothing stays at the destination.
        self.hidden = Some(self.destination.clone());
        self.sync_ancestors()?;
        self.hidden = None;
        Ok(())
    }

    /// Syncs the entries that lead to the destination on its file system. Any of them may be new: made for this
    /// snapshot, or for another that failed or is still being written.
    fn sync_ancestors(&self) -> Result<(), Error> {
        let device = self.handle.metadata().at(&self.destination)?.dev();
        for ancestor in self.destination.ancestors().skip(1) {
            let handle = match File::open(ancestor) {
                // We did not make a directory that we may not read.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => break,
                opened => opened.at(ancestor)?,
            };
            if handle.metadata().at(ancestor)?.dev() != device {
                break;
            }
            handle.sync_all().at(ancestor)?;
        }
        Ok(())
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if let Some(hidden) = &self.hidden {
            // If this fails, the next snapshot of this name removes the leftovers.
            let _ = fs::remove_dir_all(hidden);
        }
    }
}

fn link(file: &File, path: &Path) -> io::Result<()> {
    // 9p identifies an open file by one path, and loses the file's other links when that path is removed.
    if rustix::fs::fstatfs(file)?.f_type == V9FS_MAGIC {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let source = format!("/proc/self/fd/{}", file.as_raw_fd());
    Ok(rustix::fs::linkat(CWD, source, CWD, path, AtFlags::SYMLINK_FOLLOW)?)
}

/// Copies `length` bytes of `source` to a new file at `path`. Leaves holes where the source has zeros.
pub(crate) fn copy(source: &File, length: u64, path: &Path) -> io::Result<File> {
    let target = create_file(path)?;
    let mut buffer = vec![0; CHUNK];
    let zeros = vec![0; CHUNK];
    let mut offset = 0;
    while offset < length {
        offset = match rustix::fs::seek(source, rustix::fs::SeekFrom::Data(offset)) {
            Ok(next_data) => next_data,
            // The rest of the file is a hole.
            Err(rustix::io::Errno::NXIO) => break,
            // The file system cannot find holes.
            Err(_) => offset,
        };
        let chunk = &mut buffer[..crate::to_usize(length.saturating_sub(offset)).min(CHUNK)];
        source.read_exact_at(chunk, offset)?;
        if *chunk != zeros[..chunk.len()] {
            target.write_all_at(chunk, offset)?;
        }
        offset += CHUNK as u64;
    }
    target.set_len(length)?;
    Ok(target)
}
