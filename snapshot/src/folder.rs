//! A snapshot's folder while it is written: hidden until it is whole, and gone if it is abandoned.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD};

use crate::contents::Fingerprint;
use crate::error::{At, Error};
use crate::layer::CHUNK;
use crate::{Image, Layer};

/// Nobody may write to it but through the descriptor returned.
pub(crate) fn create_file(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create_new(true).mode(0o444).open(path)
}

pub(crate) struct Folder {
    pub(crate) destination: PathBuf,
    hidden: Option<PathBuf>,
    /// Locked, which tells a live writer's folder from one that a crash left.
    handle: File,
}

impl Folder {
    pub(crate) fn create(destination: &Path) -> Result<Self, Error> {
        let exists = || Error::Exists(destination.to_owned());
        let destination = std::path::absolute(destination).at(destination)?;
        let name =
            destination.file_name().filter(|_| destination.symlink_metadata().is_err()).ok_or_else(exists)?;
        let hidden =
            destination.with_file_name(OsString::from_iter([".".as_ref(), name, ".partial".as_ref()]));
        // Guest memory is for its owner's eyes.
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

    /// An older layer is linked by its descriptor, as its folder may be gone. Another file system needs a copy.
    pub(crate) fn add_layer(&self, name: &str, layer: &Layer) -> Result<(), Error> {
        let path = self.path(name);
        if layer.path.parent() == path.parent() {
            return fs::rename(&layer.path, &path).at(&path);
        }
        link(&layer.file, &path).or_else(|_| copy(&layer.file, layer.length, &path).map(drop)).at(&path)
    }

    /// An image is too large to copy while it can be pointed to.
    pub(crate) fn add_image(&self, name: &str, image: &Image) -> Result<(), Error> {
        let path = self.path(name);
        let added = link(&image.file, &path).or_else(|_| {
            match File::open(&image.origin).and_then(|file| Fingerprint::of(&file)) {
                Ok(found) if found == image.fingerprint => std::os::unix::fs::symlink(&image.origin, &path),
                _ => copy(&image.file, image.size(), &path).map(drop),
            }
        });
        added.at(&path)
    }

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
        self.hidden = None;
        let parent = self.destination.parent().unwrap_or(Path::new("/"));
        File::open(parent).and_then(|parent| parent.sync_all()).at(parent)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // What cannot be removed now goes with the next snapshot of this name.
        let _ = self.hidden.as_ref().map(fs::remove_dir_all);
    }
}

fn link(file: &File, path: &Path) -> io::Result<()> {
    // 9p knows an open file by one of its paths, and loses the others when that one is removed.
    if rustix::fs::fstatfs(file)?.f_type == 0x0102_1997 {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let source = format!("/proc/self/fd/{}", file.as_raw_fd());
    Ok(rustix::fs::linkat(CWD, source, CWD, path, AtFlags::SYMLINK_FOLLOW)?)
}

/// Leaves holes where the source has zeros.
pub(crate) fn copy(source: &File, length: u64, path: &Path) -> io::Result<File> {
    let (target, mut buffer, zeros) = (create_file(path)?, vec![0; CHUNK], vec![0; CHUNK]);
    let mut offset = 0;
    while offset < length {
        offset = match rustix::fs::seek(source, rustix::fs::SeekFrom::Data(offset)) {
            Err(rustix::io::Errno::NXIO) => break,
            found => found.unwrap_or(offset),
        };
        let chunk = &mut buffer[..crate::to_usize(length.saturating_sub(offset)).min(CHUNK)];
        source.read_exact_at(chunk, offset)?;
        if *chunk != zeros[..chunk.len()] {
            target.write_all_at(chunk, offset)?;
        }
        offset += CHUNK as u64;
    }
    target.set_len(length).map(|()| target)
}
