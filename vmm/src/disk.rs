//! The description of a disk, and opening its files.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use snapshot::{Image, Snapshot};

use crate::Error;

const SECTOR: u64 = 512;

/// A raw disk image, as a file or a block device, and what the guest may do to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[must_use]
pub struct Disk {
    pub(crate) image: PathBuf,
    pub(crate) access: Access,
    pub(crate) limit: u64,
    /// Whether `image` is a snapshot's directory. The guest then gets that snapshot's first disk.
    pub(crate) is_stored: bool,
    #[serde(skip)]
    stored: Option<Snapshot>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Access {
    ReadOnly,
    Writable,
    CopyOnWrite { scratch_dir: PathBuf },
}

impl Disk {
    fn new(image: impl Into<PathBuf>, access: Access) -> Self {
        let image = image.into();
        Self {
            image: std::path::absolute(&image).unwrap_or(image),
            access,
            limit: u64::MAX,
            is_stored: false,
            stored: None,
        }
    }

    /// A disk that the guest cannot write to.
    pub fn read_only(image: impl Into<PathBuf>) -> Self {
        Self::new(image, Access::ReadOnly)
    }

    /// A disk whose writes change the image. A VM with such a disk cannot have snapshots.
    pub fn writable(image: impl Into<PathBuf>) -> Self {
        Self::new(image, Access::Writable)
    }

    /// A disk whose writes go to an unnamed file in `scratch_dir`, and outlive the VM only in snapshots.
    /// The image is only read, so any number of VMs can share it.
    pub fn copy_on_write(image: impl Into<PathBuf>, scratch_dir: impl Into<PathBuf>) -> Self {
        Self::new(image, Access::CopyOnWrite { scratch_dir: scratch_dir.into() })
    }

    /// Like [`copy_on_write`](Self::copy_on_write), on top of the first disk in a snapshot.
    #[doc(hidden)]
    pub fn stored(snapshot: &Snapshot, scratch_dir: impl Into<PathBuf>) -> Self {
        Self {
            is_stored: true,
            stored: Some(snapshot.clone()),
            ..Self::copy_on_write(snapshot.dir(), scratch_dir)
        }
    }

    /// Fails the writes that would take a copy-on-write disk's changes over this size.
    pub fn limit_mib(mut self, mib: u32) -> Self {
        self.limit = u64::from(mib) << 20;
        self
    }

    /// Opens the image or the snapshot's files, and then the scratch file of a copy-on-write disk.
    pub(crate) fn open(&self) -> Result<Vec<File>, Error> {
        let files = match &self.stored {
            Some(snapshot) => snapshot.files().into_iter().map(File::try_clone).collect(),
            None => open_image(&self.image, self.access == Access::Writable).map(|image| vec![image]),
        };
        let mut files = files.map_err(blame(&self.image))?;
        if let Access::CopyOnWrite { scratch_dir } = &self.access {
            files.push(scratch_file(scratch_dir)?);
        }
        Ok(files)
    }

    /// The read-only base under the guest's writes. `next` yields the files from [`open`](Self::open).
    pub(crate) fn base(&self, mut next: impl FnMut() -> io::Result<File>) -> Result<snapshot::Disk, Error> {
        if !self.is_stored {
            let image = next().and_then(|file| Image::new(file, &self.image)).map_err(blame(&self.image))?;
            return Ok(snapshot::Disk::blank(Arc::new(image)));
        }
        let snapshot = Snapshot::load(&self.image, &mut |_| next())?;
        match snapshot.contents().disks.first() {
            Some(disk) => Ok(disk.clone()),
            None => Err(Error::Disk {
                path: self.image.clone(),
                source: io::Error::other("the snapshot has no disk"),
            }),
        }
    }
}

/// For `map_err`: turns an I/O error into an [`Error::Disk`] that names `path`.
pub(crate) fn blame(path: &Path) -> impl FnOnce(io::Error) -> Error {
    |source| Error::Disk { path: path.to_owned(), source }
}

pub(crate) fn scratch_file(dir: &Path) -> Result<File, Error> {
    tempfile::tempfile_in(dir).map_err(blame(dir))
}

fn open_image(path: &Path, write: bool) -> io::Result<File> {
    let invalid = |why: String| Err(io::Error::new(io::ErrorKind::InvalidInput, why));
    // Opening a FIFO would otherwise wait for a writer.
    let mut file = File::options().read(true).write(write).custom_flags(libc::O_NONBLOCK).open(path)?;
    let kind = file.metadata()?.file_type();
    if !kind.is_file() && !kind.is_block_device() {
        return invalid("it is neither a file nor a block device".into());
    }
    let size = file.seek(SeekFrom::End(0))?;
    if size == 0 {
        return invalid("it is empty".into());
    }
    if !size.is_multiple_of(SECTOR) {
        return invalid(format!("its size, {size} bytes, is not a multiple of {SECTOR}"));
    }
    Ok(file)
}
