//! What a block device stores its sectors in.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::FileTypeExt;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{Errno, retry_on_intr};
use vm_memory::VolatileSlice;

use crate::{buffers, sys};

/// The storage behind a [`Block`](crate::Block).
///
/// Offsets and total lengths are multiples of 512 and within [`size`](Self::size); a single slice may
/// have any length. An error reaches the guest as an I/O error on that request.
pub trait Disk: Send {
    /// The size in bytes, which never changes. The guest does not see a trailing part of a sector.
    fn size(&self) -> u64;
    /// Whether the disk refuses changes. If so, [`write_at`](Self::write_at) and
    /// [`discard`](Self::discard) are never called.
    fn is_read_only(&self) -> bool;
    /// Fills all of `into`.
    fn read_at(&mut self, offset: u64, into: &[VolatileSlice<'_>]) -> io::Result<()>;
    /// Stores all of `from`.
    fn write_at(&mut self, offset: u64, from: &[VolatileSlice<'_>]) -> io::Result<()>;
    /// Whether a write to this range may go ahead now. If not, that write and all later requests wait, and this is
    /// asked again a few times a second.
    fn has_room_for(&mut self, _offset: u64, _len: u64) -> bool {
        true
    }
    /// Makes every earlier write survive a crash of the host.
    fn flush(&mut self) -> io::Result<()>;
    /// The guest no longer needs this range, and expects nothing of its content.
    fn discard(&mut self, offset: u64, len: u64) -> io::Result<()>;
}

/// A raw image in a file or on a host block device.
pub struct FileDisk {
    file: File,
    size: u64,
    read_only: bool,
}

impl FileDisk {
    /// A disk of the file's present size.
    pub fn new(mut file: File, read_only: bool) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let size = if metadata.is_file() {
            metadata.len()
        } else if metadata.file_type().is_block_device() {
            file.seek(SeekFrom::End(0))?
        } else {
            return Err(io::Error::new(ErrorKind::InvalidInput, "a disk must be a file or a block device"));
        };
        Ok(Self { file, size, read_only })
    }
}

impl Disk for FileDisk {
    fn size(&self) -> u64 {
        self.size
    }

    fn is_read_only(&self) -> bool {
        self.read_only
    }

    fn read_at(&mut self, offset: u64, into: &[VolatileSlice<'_>]) -> io::Result<()> {
        read_exact_at(&self.file, offset, into)
    }

    fn write_at(&mut self, offset: u64, from: &[VolatileSlice<'_>]) -> io::Result<()> {
        write_all_at(&self.file, offset, from)
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.read_only { Ok(()) } else { self.file.sync_data() }
    }

    fn discard(&mut self, offset: u64, len: u64) -> io::Result<()> {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        match retry_on_intr(|| fallocate(&self.file, punch, offset, len)) {
            // A discard is a hint, so a file system without holes may keep the data.
            Ok(()) | Err(Errno::OPNOTSUPP) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

/// Fills `into` from `file` at `offset`. Fails with [`ErrorKind::UnexpectedEof`] if the file ends first.
pub fn read_exact_at(file: &File, offset: u64, into: &[VolatileSlice<'_>]) -> io::Result<()> {
    transfer_all(offset, into, ErrorKind::UnexpectedEof, |offset, rest| sys::read_at(file, offset, rest))
}

/// Writes all of `from` to `file` at `offset`.
pub fn write_all_at(file: &File, offset: u64, from: &[VolatileSlice<'_>]) -> io::Result<()> {
    transfer_all(offset, from, ErrorKind::WriteZero, |offset, rest| sys::write_at(file, offset, rest))
}

/// Repeats `transfer` until all of `slices` is done. Fails with `no_progress` if a call moves nothing.
fn transfer_all(
    offset: u64,
    slices: &[VolatileSlice<'_>],
    no_progress: ErrorKind,
    transfer: impl Fn(u64, &[VolatileSlice<'_>]) -> io::Result<usize>,
) -> io::Result<()> {
    let total: usize = slices.iter().map(VolatileSlice::len).sum();
    let mut done = 0;
    while done < total {
        let rest = if done == 0 && slices.len() <= sys::IOV_MAX {
            Cow::Borrowed(slices)
        } else {
            buffers::range(slices, done, usize::MAX).collect()
        };
        let moved = transfer(offset.saturating_add(done as u64), &rest)?;
        if moved == 0 {
            return Err(no_progress.into());
        }
        done += moved;
    }
    Ok(())
}
