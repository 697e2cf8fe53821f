//! The mounts that last for one step of a build, and leave no trace on the disk.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_remount, unmount};

use crate::lock;

enum Change {
    Made(PathBuf),
    Mounted(PathBuf),
}

/// The oldest first.
static CHANGES: Mutex<Vec<Change>> = Mutex::new(Vec::new());

pub fn bind(source: &Path, target: &Path) -> io::Result<()> {
    make_missing(target, source.is_dir())?;
    mount_bind(source, target)?;
    lock(&CHANGES).push(Change::Mounted(target.into()));
    Ok(())
}

pub fn make_read_only(target: &Path) -> io::Result<()> {
    Ok(mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, c"")?)
}

pub fn tmpfs(target: &Path, options: String) -> io::Result<()> {
    make_missing(target, true)?;
    mount("tmpfs", target, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, &*CString::new(options)?)?;
    lock(&CHANGES).push(Change::Mounted(target.into()));
    Ok(())
}

/// A directory stays if the step has put files in it, and the step may have undone any of the changes itself.
pub fn undo_all() {
    for change in lock(&CHANGES).drain(..).rev() {
        match change {
            Change::Mounted(path) => _ = unmount(path, UnmountFlags::DETACH),
            Change::Made(path) if path.is_dir() => _ = fs::remove_dir(path),
            Change::Made(path) => _ = fs::remove_file(path),
        }
    }
}

fn make_missing(path: &Path, is_dir: bool) -> io::Result<()> {
    if path.exists() {
        return Ok(());
    }
    if let Some(parent) = path.parent() {
        make_missing(parent, true)?;
    }
    if is_dir {
        fs::create_dir(path)?;
    } else {
        File::create_new(path)?;
    }
    lock(&CHANGES).push(Change::Made(path.into()));
    Ok(())
}
