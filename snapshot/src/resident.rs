//! Copies parts of a snapshot's memory to a memfd, which unlike most files can be put on huge pages.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, SealFlags};

use crate::error::{At, Error};
use crate::layer::LayerWriter;
use crate::{Snapshot, to_usize};

fn memory_file() -> io::Result<(File, PathBuf)> {
    let file =
        File::from(rustix::fs::memfd_create("snapshot", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    Ok((file, path.into()))
}

/// Makes a memfd immutable. File permissions alone would not keep a worker from reopening it to write.
fn seal(file: &File) -> io::Result<()> {
    Ok(rustix::fs::fcntl_add_seals(file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?)
}

impl Snapshot {
    /// The same snapshot with one more layer, in RAM, which holds a copy of these ascending ranges of its
    /// memory, packed from the file's start. Snapshots that descend from it do not store that layer.
    #[doc(hidden)]
    pub fn with_resident(&self, ranges: &[Range<u64>]) -> Result<Self, Error> {
        let mut contents = self.contents().clone();
        let (file, path) = memory_file().at(self.dir())?;
        let mut writer = LayerWriter::new(file.try_clone().at(&path)?, &path);
        for range in ranges {
            let mut bytes = vec![0; to_usize(range.end - range.start)];
            contents.memory.read_at(range.start, &mut bytes).at(&path)?;
            writer.data(range.start, &bytes).at(&path)?;
        }
        let mut layer = writer.finish(false)?;
        seal(&file).at(&path)?;
        layer.is_copy = true;
        contents.memory = contents.memory.with(Arc::new(layer))?;
        Self::unstored(self.dir(), contents, self.state().into(), self.note().into(), |manifest| {
            let (mut file, path) = memory_file()?;
            file.write_all(manifest)?;
            seal(&file)?;
            File::open(path)
        })
    }
}
