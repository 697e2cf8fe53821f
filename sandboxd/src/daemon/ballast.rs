//! A file that only holds disk space, which the database takes back when the disk is full.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::fs::FallocateFlags;
use rustix::io::Errno;

pub(super) const BALLAST_FILE: &str = "ballast";
pub(super) const BALLAST_BYTES: u32 = 4 << 20;
/// The ballast is made only with this much free, so that it does not take back the room that it has just given.
const ROOM_TO_MAKE: u64 = 16 << 20;
/// What a daemon's start needs for its few small files.
const ROOM_TO_START: u64 = 1 << 20;

pub(super) struct Ballast {
    dir: PathBuf,
    /// Saves a look at the disk for each write.
    is_whole: bool,
}

impl Ballast {
    /// Takes over the ballast in `dir`, and releases it if the disk is too full for a daemon to start.
    pub(super) fn open(dir: &Path) -> Self {
        let mut ballast = Self { dir: dir.into(), is_whole: false };
        if ballast.free_bytes().is_some_and(|free| free < ROOM_TO_START) {
            ballast.release();
        }
        ballast
    }

    fn path(&self) -> PathBuf {
        self.dir.join(BALLAST_FILE)
    }

    fn free_bytes(&self) -> Option<u64> {
        let disk = rustix::fs::statvfs(&self.dir).ok()?;
        Some(disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// Gives the space back to the file system. This needs no descriptor.
    pub(super) fn release(&mut self) {
        self.is_whole = false;
        if fs::remove_file(self.path()).is_ok() {
            tracing::warn!(dir = %self.dir.display(), "the disk is full; the database now uses its ballast");
        }
    }

    /// Makes the ballast if it is missing and the disk has room. After a failure, the next call tries again.
    pub(super) fn restore(&mut self) {
        if self.is_whole {
            return;
        }
        let path = self.path();
        self.is_whole = fs::metadata(&path).is_ok_and(|file| file.len() == u64::from(BALLAST_BYTES));
        if self.is_whole || self.free_bytes().is_none_or(|free| free < ROOM_TO_MAKE) {
            return;
        }
        self.is_whole = allocate(&path).is_ok();
        if !self.is_whole {
            let _ = fs::remove_file(&path);
        }
    }
}

fn allocate(path: &Path) -> io::Result<()> {
    let mut file = File::create(path)?;
    match rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, BALLAST_BYTES.into()) {
        Err(Errno::OPNOTSUPP) => file.write_all(&vec![0; BALLAST_BYTES as usize]),
        allocated => Ok(allocated?),
    }
}
