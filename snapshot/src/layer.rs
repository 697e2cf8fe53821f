//! One immutable file of changed blocks: their data, an index, and the index's offset.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::envelope::{self, Checksum};
use crate::error::{At, Error, corrupt};
use crate::{BLOCK, to_usize};

const MAGIC: [u8; 8] = *b"sbxlayer";
pub(crate) const CHUNK: usize = 256 << 10;
/// The size of the write buffer. Longer runs go straight to the file.
const BUFFER: usize = 64 << 10;
/// The disk's free space is measured after each so many bytes.
const RESERVE_STEP: u64 = 2 << 20;
const NO_CHECKSUM: Checksum = [0; 32];

#[derive(Serialize, Deserialize)]
struct Index {
    data_checksum: Checksum,
    runs: Vec<Run>,
}

/// Consecutive blocks that are all data or all zeros. The runs' data is packed from the file's start.
#[derive(Serialize, Deserialize)]
struct Run {
    /// The number of blocks between the previous run and this run.
    gap: u64,
    /// The number of blocks in this run.
    length: u64,
    has_data: bool,
}

/// A range of bytes that a layer changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Where the extent lies in the memory or the disk.
    pub range: Range<u64>,
    /// Where the extent's data starts in the layer's file. `None` means zeros.
    pub offset: Option<u64>,
}

/// An open layer, whose index has been checked.
#[derive(Debug)]
pub struct Layer {
    pub(crate) file: File,
    pub(crate) path: PathBuf,
    pub(crate) id: Checksum,
    pub(crate) length: u64,
    /// Whether the layer only repeats the layers under it, as a resident copy does.
    pub(crate) is_copy: bool,
    pub(crate) data_length: u64,
    data_checksum: Checksum,
    extents: Arc<[Extent]>,
}

impl Layer {
    pub(crate) fn open(file: File, path: PathBuf) -> Result<Self, Error> {
        let length = file.metadata().at(&path)?.len();
        let mut word = [0; 8];
        file.read_exact_at(&mut word, length.saturating_sub(8)).at(&path)?;
        let data_length = u64::from_le_bytes(word);
        if data_length >= length {
            return Err(corrupt(&path, "it has no index"));
        }
        let (index, id): (Index, _) = envelope::unwrap(MAGIC, &file, data_length, &path)?;
        let extents = match locate(&index.runs) {
            Some((extents, total)) if total == data_length => extents,
            _ => return Err(corrupt(&path, "its index does not fit its data")),
        };
        Ok(Self {
            file,
            path,
            id,
            length,
            is_copy: false,
            data_length,
            data_checksum: index.data_checksum,
            extents: extents.into(),
        })
    }

    /// Opens a link to this layer, or a copy of it, without reading the index again.
    pub(crate) fn reopen(&self, path: PathBuf) -> Result<Self, Error> {
        let file = File::open(&path).at(&path)?;
        Ok(Self { file, path, is_copy: false, extents: Arc::clone(&self.extents), ..*self })
    }

    /// The layer's file, open for reading only.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// The ranges that the layer changes, in ascending order. They never overlap.
    pub fn extents(&self) -> &[Extent] {
        &self.extents
    }

    pub(crate) fn has_checksum(&self) -> bool {
        self.data_checksum != NO_CHECKSUM
    }

    pub(crate) fn verify(&self) -> Result<(), Error> {
        if checksum(&self.file, self.data_length).at(&self.path)? != self.data_checksum {
            return Err(corrupt(&self.path, "its data's checksum is wrong"));
        }
        Ok(())
    }
}

/// The extents, and the length of their data. `None` if a run is empty or a sum overflows.
fn locate(runs: &[Run]) -> Option<(Vec<Extent>, u64)> {
    let mut extents = Vec::with_capacity(runs.len());
    let mut end = 0_u64;
    let mut data = 0;
    for run in runs {
        let start = end.checked_add(run.gap.checked_mul(BLOCK)?)?;
        end = start.checked_add(run.length.checked_mul(BLOCK)?)?;
        if end == start {
            return None;
        }
        extents.push(Extent { range: start..end, offset: run.has_data.then_some(data) });
        if run.has_data {
            data += end - start;
        }
    }
    Some((extents, data))
}

fn checksum(file: &File, length: u64) -> io::Result<Checksum> {
    let mut hasher = blake3::Hasher::new();
    let mut buffer = vec![0; CHUNK];
    for offset in (0..length).step_by(CHUNK) {
        let chunk = &mut buffer[..to_usize(length - offset).min(CHUNK)];
        file.read_exact_at(chunk, offset)?;
        hasher.update(chunk);
    }
    Ok(hasher.finalize().into())
}

/// Writes a layer from whole blocks in ascending order.
pub(crate) struct LayerWriter {
    file: BufWriter<File>,
    path: PathBuf,
    runs: Vec<Run>,
    end: u64,
    data_length: u64,
    /// Writing fails, rather than leave less than this many bytes free on the disk.
    reserve: u64,
}

impl LayerWriter {
    pub(crate) fn create(path: &Path, reserve: u64) -> io::Result<Self> {
        let file = crate::folder::create_file(path)?;
        Ok(Self { reserve, ..Self::new(file, path) })
    }

    pub(crate) fn new(file: File, path: &Path) -> Self {
        let file = BufWriter::with_capacity(BUFFER, file);
        Self { file, path: path.to_owned(), runs: Vec::new(), end: 0, data_length: 0, reserve: 0 }
    }

    /// The offset in the memory or the disk just past the last block written.
    pub(crate) fn end(&self) -> u64 {
        self.end
    }

    pub(crate) fn data(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.add(offset..offset + bytes.len() as u64, true)?;
        let steps_before = self.data_length / RESERVE_STEP;
        self.data_length += bytes.len() as u64;
        if self.reserve > 0 && self.data_length / RESERVE_STEP > steps_before {
            self.check_reserve()?;
        }
        self.file.write_all(bytes)
    }

    fn check_reserve(&self) -> io::Result<()> {
        let disk = rustix::fs::fstatvfs(self.file.get_ref())?;
        if disk.f_bavail.saturating_mul(disk.f_frsize) < self.reserve {
            return Err(rustix::io::Errno::NOSPC.into());
        }
        Ok(())
    }

    pub(crate) fn zeros(&mut self, range: Range<u64>) -> io::Result<()> {
        self.add(range, false)
    }

    fn add(&mut self, range: Range<u64>, has_data: bool) -> io::Result<()> {
        if range.start < self.end || range.is_empty() || !(range.start | range.end).is_multiple_of(BLOCK) {
            return Err(io::Error::other("its blocks came out of order or in parts"));
        }
        let gap = (range.start - self.end) / BLOCK;
        let length = (range.end - range.start) / BLOCK;
        match self.runs.last_mut() {
            Some(last) if gap == 0 && last.has_data == has_data => last.length += length,
            _ => self.runs.push(Run { gap, length, has_data }),
        }
        self.end = range.end;
        Ok(())
    }

    /// Writes the index, and opens the layer again on a read-only descriptor.
    /// The checksum is computed only now, so that a paused guest does not wait for it.
    pub(crate) fn finish(self, with_checksum: bool) -> Result<Layer, Error> {
        let Self { file, path, runs, data_length, .. } = self;
        let complete = || {
            let mut file = file.into_inner()?;
            let data_checksum = if with_checksum { checksum(&file, data_length)? } else { NO_CHECKSUM };
            let (index, _) = envelope::wrap(MAGIC, &Index { data_checksum, runs })?;
            file.write_all(&[&index[..], &data_length.to_le_bytes()].concat())?;
            File::open(&path)
        };
        Layer::open(complete().at(&path)?, path)
    }
}
