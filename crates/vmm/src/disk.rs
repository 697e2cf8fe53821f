//! The description of a disk, and opening it.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use devices::FileDisk;

use crate::Error;
use crate::overlay::Overlay;

const SECTOR: u64 = 512;

/// A raw disk image, as a file or a block device, and what the guest may do to it.
#[derive(Clone, Debug)]
pub struct Disk {
    image: PathBuf,
    access: Access,
}

#[derive(Clone, Debug, PartialEq)]
enum Access {
    ReadOnly,
    Writable,
    CopyOnWrite { scratch_dir: PathBuf },
}

impl Disk {
    /// The guest cannot write.
    pub fn read_only(image: impl Into<PathBuf>) -> Self {
        Self { image: image.into(), access: Access::ReadOnly }
    }

    /// The guest's writes change the image.
    pub fn writable(image: impl Into<PathBuf>) -> Self {
        Self { image: image.into(), access: Access::Writable }
    }

    /// The guest's writes go to a nameless file in `scratch_dir` and end with the VM.
    /// The image is only read, so any number of VMs can share it.
    pub fn copy_on_write(image: impl Into<PathBuf>, scratch_dir: impl Into<PathBuf>) -> Self {
        Self { image: image.into(), access: Access::CopyOnWrite { scratch_dir: scratch_dir.into() } }
    }

    pub(crate) fn open(&self) -> Result<Box<dyn devices::Disk>, Error> {
        let blame = |path: &Path| {
            let path = path.to_owned();
            |source| Error::Disk { path, source }
        };
        let (image, size) =
            open_image(&self.image, self.access == Access::Writable).map_err(blame(&self.image))?;
        Ok(match &self.access {
            Access::CopyOnWrite { scratch_dir } => {
                let scratch = tempfile::tempfile_in(scratch_dir).map_err(blame(scratch_dir))?;
                Box::new(Overlay::new(image, size, scratch))
            }
            access => {
                Box::new(FileDisk::new(image, *access == Access::ReadOnly).map_err(blame(&self.image))?)
            }
        })
    }
}

fn open_image(path: &Path, write: bool) -> io::Result<(File, u64)> {
    let invalid = |why: String| Err(io::Error::new(io::ErrorKind::InvalidInput, why));
    // Opening a FIFO would otherwise wait for a writer.
    let mut file = File::options().read(true).write(write).custom_flags(libc::O_NONBLOCK).open(path)?;
    let kind = file.metadata()?.file_type();
    if !kind.is_file() && !kind.is_block_device() {
        return invalid("it is neither a file nor a block device".into());
    }
    match file.seek(SeekFrom::End(0))? {
        0 => invalid("it is empty".into()),
        size if size % SECTOR != 0 => {
            invalid(format!("its size, {size} bytes, is not a multiple of {SECTOR}"))
        }
        size => Ok((file, size)),
    }
}
