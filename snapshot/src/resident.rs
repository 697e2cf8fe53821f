//! A copy in RAM of parts of a snapshot's memory, which a host can put on huge pages as it cannot most files.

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

/// Its mode alone would not keep a worker from opening it again to write.
fn seal(file: &File) -> io::Result<()> {
    Ok(rustix::fs::fcntl_add_seals(file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?)
}

impl Snapshot {
    /// The same snapshot with one more layer, which repeats these rising ranges of its memory one after
    /// another. Snapshots that descend from it do not store that layer.
    #[doc(hidden)]
    pub fn with_resident(&self, ranges: &[Range<u64>]) -> Result<Self, Error> {
        let (mut contents, (file, path)) = (self.contents().clone(), memory_file().at(self.dir())?);
        let mut writer = LayerWriter::on(file.try_clone().at(&path)?, &path);
        for range in ranges {
            let mut bytes = vec![0; to_usize(range.end - range.start)];
            contents
                .memory
                .read_at(range.start, &mut bytes)
                .and_then(|()| writer.data(range.start, &bytes))
                .at(&path)?;
        }
        let mut layer = writer.finish(false)?;
        layer.is_copy = seal(&file).map(|()| true).at(&path)?;
        contents.memory = contents.memory.with(Arc::new(layer))?;
        Self::unstored(self.dir(), contents, self.state().into(), self.note().into(), |manifest| {
            let (mut file, path) = memory_file()?;
            file.write_all(manifest).and_then(|()| seal(&file)).and_then(|()| File::open(path))
        })
    }
}
