//! Describes open contents so that another process can rebuild them from the same open files, even nameless ones.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::{At, Error};
use crate::{Contents, Disk, FileId, Image, Layer, Stack};

/// Which file is which in some [`Contents`]. It holds only while those files stay open somewhere.
#[doc(hidden)]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inventory {
    memory_size: u64,
    memory: Vec<LayerEntry>,
    disks: Vec<DiskEntry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct LayerEntry {
    file: FileId,
    /// Only for errors.
    path: String,
    is_copy: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct DiskEntry {
    image: FileId,
    origin: Vec<u8>,
    layers: Vec<LayerEntry>,
}

impl Inventory {
    pub fn of(contents: &Contents) -> io::Result<Self> {
        let mut disks = Vec::new();
        for Disk { image, changes } in &contents.disks {
            disks.push(DiskEntry {
                image: FileId::of(&image.file)?,
                origin: image.origin.as_os_str().as_bytes().into(),
                layers: list_layers(changes)?,
            });
        }
        Ok(Self { memory_size: contents.memory.size(), memory: list_layers(&contents.memory)?, disks })
    }

    /// Picks the listed files out of `files`, which need not be trusted.
    pub fn open(&self, files: &[File]) -> Result<Contents, Error> {
        let mut disks = Vec::new();
        for disk in &self.disks {
            let origin = Path::new(OsStr::from_bytes(&disk.origin));
            let image = disk.image.find(files).and_then(|file| Image::new(file, origin)).at(origin)?;
            let changes = open_stack(image.size(), &disk.layers, files)?;
            disks.push(Disk { image: Arc::new(image), changes });
        }
        Ok(Contents { memory: open_stack(self.memory_size, &self.memory, files)?, disks })
    }
}

fn list_layers(stack: &Stack) -> io::Result<Vec<LayerEntry>> {
    let mut entries = Vec::new();
    for layer in stack.layers() {
        let path = layer.path.display().to_string();
        entries.push(LayerEntry { file: FileId::of(&layer.file)?, path, is_copy: layer.is_copy });
    }
    Ok(entries)
}

fn open_stack(size: u64, entries: &[LayerEntry], files: &[File]) -> Result<Stack, Error> {
    let mut stack = Stack::empty(size);
    for entry in entries {
        let path = PathBuf::from(&entry.path);
        let mut layer = Layer::open(entry.file.find(files).at(&path)?, path)?;
        layer.is_copy = entry.is_copy;
        stack = stack.with(Arc::new(layer))?;
    }
    Ok(stack)
}
