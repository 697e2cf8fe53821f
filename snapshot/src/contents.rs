//! The memory and the disks of a VM at one moment.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::envelope::Checksum;
use crate::layer::CHUNK;
use crate::{BLOCK, Layer, Space, Stack, to_usize};

/// The memory and the disks of a VM at one moment, as open files. Clones share them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Contents {
    /// The guest's RAM. Bytes that no layer holds are zeros.
    pub memory: Stack,
    /// The disks, in the order that the guest sees them.
    pub disks: Vec<Disk>,
}

/// One disk.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Disk {
    /// The base image, which supplies the bytes that no layer holds.
    pub image: Arc<Image>,
    /// The guest's changes.
    pub changes: Stack,
}

impl Disk {
    /// A disk with no changes on top of `image`.
    pub fn blank(image: Arc<Image>) -> Self {
        Self { changes: Stack::empty(image.size()), image }
    }

    /// Writes a new raw image that has the changes in it.
    pub fn export(&self, path: &Path) -> io::Result<()> {
        let target = crate::folder::copy(&self.image.file, self.image.size(), path)?;
        let mut buffer = vec![0; CHUNK];
        for piece in self.changes.pieces(0..u64::MAX) {
            for offset in piece.range.clone().step_by(CHUNK) {
                let chunk = &mut buffer[..to_usize(piece.range.end - offset).min(CHUNK)];
                self.changes.read_at(offset, chunk)?;
                target.write_all_at(chunk, offset)?;
            }
        }
        Ok(())
    }
}

impl Contents {
    /// The contents of a VM before it boots.
    pub fn blank(memory_size: u64, images: Vec<Arc<Image>>) -> Self {
        Self { memory: Stack::empty(memory_size), disks: images.into_iter().map(Disk::blank).collect() }
    }

    pub(crate) fn stacks(&self) -> impl Iterator<Item = (Space, &Stack)> {
        let disks = (0..).zip(&self.disks).map(|(index, disk)| (Space::Disk(index), &disk.changes));
        std::iter::once((Space::Memory, &self.memory)).chain(disks)
    }

    pub(crate) fn layers(&self) -> impl Iterator<Item = &Layer> {
        self.stacks().flat_map(|(_, stack)| stack.layers()).map(Arc::as_ref)
    }

    /// The layers of every stack, and then the images.
    #[doc(hidden)]
    pub fn files(&self) -> impl Iterator<Item = &File> {
        let images = self.disks.iter().map(|disk| disk.image.file());
        self.layers().map(Layer::file).chain(images)
    }

    pub(crate) fn stack_mut(&mut self, space: Space) -> &mut Stack {
        match space {
            Space::Memory => &mut self.memory,
            Space::Disk(index) => &mut self.disks[usize::from(index)].changes,
        }
    }
}

/// Tells images apart without reading them whole: a file system's identity and its time of last
/// writing are in its first block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    pub size: u64,
    first_block: Checksum,
}

impl Fingerprint {
    pub(crate) fn of(mut file: &File) -> io::Result<Self> {
        let size = file.seek(SeekFrom::End(0))?;
        let mut block = vec![0; to_usize(size.min(BLOCK))];
        file.read_exact_at(&mut block, 0)?;
        Ok(Self { size, first_block: blake3::hash(&block).into() })
    }
}

/// A raw disk image, which must never change.
#[derive(Debug)]
pub struct Image {
    pub(crate) file: File,
    /// The image's original path. A snapshot on another file system holds a symlink to this path.
    pub(crate) origin: PathBuf,
    pub(crate) fingerprint: Fingerprint,
}

impl Image {
    /// Takes the fingerprint of `file`, which is open for reading. `origin` is the file's absolute path.
    pub fn new(file: File, origin: &Path) -> io::Result<Self> {
        Ok(Self { fingerprint: Fingerprint::of(&file)?, file, origin: origin.to_owned() })
    }

    /// The image's file, open for reading only.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// A name that is the same for every copy of the image.
    #[doc(hidden)]
    pub fn id(&self) -> String {
        format!("{:.32}-{}", blake3::Hash::from(self.fingerprint.first_block).to_hex(), self.size())
    }

    /// The image's size, in bytes.
    pub fn size(&self) -> u64 {
        self.fingerprint.size
    }
}
