//! A snapshot's manifest, and opening the files that it names.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::contents::Fingerprint;
use crate::envelope::{self, Checksum};
use crate::error::{At, Error, corrupt};
use crate::folder::{Folder, create_file};
use crate::{Contents, Disk, Draft, Image, Layer, Space, Stack};

const MAGIC: [u8; 8] = *b"sbxsnap\n";
const MANIFEST: &str = "manifest";
/// A longer stack is compacted, which bounds the descriptors that a VM holds.
pub(crate) const MAX_LAYERS: usize = 16;
const MAX_DISKS: usize = 8;

#[derive(Serialize, Deserialize)]
struct Manifest {
    #[serde(with = "serde_bytes")]
    state: Vec<u8>,
    /// The metadata of whoever wrote the snapshot.
    #[serde(with = "serde_bytes")]
    note: Vec<u8>,
    memory_size: u64,
    memory: Vec<LayerEntry>,
    disks: Vec<DiskEntry>,
}

#[derive(Serialize, Deserialize)]
struct LayerEntry {
    id: Checksum,
    length: u64,
}

#[derive(Serialize, Deserialize)]
struct DiskEntry {
    image: Fingerprint,
    origin: Vec<u8>,
    layers: Vec<LayerEntry>,
}

fn layer_name(space: Space, level: usize) -> String {
    match space {
        Space::Memory => format!("memory-{level}"),
        Space::Disk(index) => format!("disk{index}-{level}"),
    }
}

/// The name of the base image of disk `index`, in a snapshot's directory.
pub fn image_name(index: u8) -> String {
    format!("disk{index}-image")
}

/// An open snapshot. It stays usable if its directory is deleted, and clones share its files.
#[derive(Clone, Debug)]
pub struct Snapshot(Arc<Opened>);

#[derive(Debug)]
struct Opened {
    dir: PathBuf,
    manifest: File,
    id: Checksum,
    state: Vec<u8>,
    note: Vec<u8>,
    contents: Contents,
}

impl Snapshot {
    /// Opens the snapshot in `dir`, and checks its manifest, its files' lengths and its layers' indexes.
    /// The layers' data is checked by [`verify`](Self::verify).
    pub fn open(dir: impl AsRef<Path>) -> Result<Self, Error> {
        // Opening a FIFO would otherwise wait for a writer.
        let no_waiting = rustix::fs::OFlags::NONBLOCK.bits().cast_signed();
        Self::load(dir.as_ref(), &mut |path| File::options().read(true).custom_flags(no_waiting).open(path))
    }

    /// Reads every layer, and checks it against its checksum.
    pub fn verify(&self) -> Result<(), Error> {
        for layer in self.0.contents.layers() {
            layer.verify()?;
        }
        Ok(())
    }

    /// Writes the same snapshot to `dir`, with one layer for its memory and one for each disk.
    pub fn compact(&self, dir: impl AsRef<Path>) -> Result<Self, Error> {
        Draft::new(dir, self.0.contents.clone())?.flat().publish(self.0.state.clone(), self.0.note.clone())
    }

    /// The directory that the snapshot was opened from.
    pub fn dir(&self) -> &Path {
        &self.0.dir
    }

    /// The checksum of the manifest, which in turn holds the checksum of each layer.
    #[doc(hidden)]
    pub fn id(&self) -> String {
        blake3::Hash::from(self.0.id).to_string()
    }

    /// The VMM's record of vCPUs and devices, which this crate does not interpret.
    #[doc(hidden)]
    pub fn state(&self) -> &[u8] {
        &self.0.state
    }

    /// The metadata that the snapshot's writer stored with it.
    #[doc(hidden)]
    pub fn note(&self) -> &[u8] {
        &self.0.note
    }

    /// The snapshot's memory and disks.
    #[doc(hidden)]
    pub fn contents(&self) -> &Contents {
        &self.0.contents
    }

    /// The snapshot's files, in the order that [`load`](Self::load) asks for them.
    #[doc(hidden)]
    pub fn files(&self) -> Vec<&File> {
        std::iter::once(&self.0.manifest).chain(self.0.contents.files()).collect()
    }

    /// Like [`open`](Self::open), for a process that is handed the files.
    #[doc(hidden)]
    pub fn load(dir: &Path, open: &mut dyn FnMut(&Path) -> io::Result<File>) -> Result<Self, Error> {
        let path = dir.join(MANIFEST);
        let file = open(&path).at(&path)?;
        let (manifest, id): (Manifest, _) = envelope::unwrap(MAGIC, &file, 0, &path)?;
        let longest =
            manifest.disks.iter().map(|disk| disk.layers.len()).fold(manifest.memory.len(), usize::max);
        if manifest.disks.len() > MAX_DISKS || longest > MAX_LAYERS {
            return Err(corrupt(&path, "it names too many files"));
        }
        // The order of opening must match `files`: the layers of every stack come before the images.
        let mut open_stack = |space, size, entries: &[LayerEntry]| -> Result<Stack, Error> {
            let mut stack = Stack::empty(size);
            for (level, entry) in entries.iter().enumerate() {
                let path = dir.join(layer_name(space, level));
                let file = open(&path).at(&path)?;
                stack = stack.with(Arc::new(open_layer(file, path, entry)?))?;
            }
            Ok(stack)
        };
        let memory = open_stack(Space::Memory, manifest.memory_size, &manifest.memory)?;
        let mut stacks = Vec::new();
        for (index, disk) in (0..).zip(&manifest.disks) {
            stacks.push(open_stack(Space::Disk(index), disk.image.size, &disk.layers)?);
        }
        let mut disks = Vec::new();
        for ((index, entry), changes) in (0..).zip(&manifest.disks).zip(stacks) {
            let path = dir.join(image_name(index));
            let file = open(&path).at(&path)?;
            let image = open_image(file, &path, OsStr::from_bytes(&entry.origin).as_ref(), entry.image)?;
            disks.push(Disk { image, changes });
        }
        let Manifest { state, note, .. } = manifest;
        let contents = Contents { memory, disks };
        Ok(Self(Arc::new(Opened { dir: dir.to_owned(), manifest: file, id, state, note, contents })))
    }

    /// A snapshot that lasts only while it is open. `write_manifest` puts the encoded manifest in a file.
    pub(crate) fn unstored(
        dir: &Path,
        contents: Contents,
        state: Vec<u8>,
        note: Vec<u8>,
        write_manifest: impl FnOnce(&[u8]) -> io::Result<File>,
    ) -> Result<Self, Error> {
        let entries = |stack: &Stack| {
            stack.layers().iter().map(|layer| LayerEntry { id: layer.id, length: layer.length }).collect()
        };
        let disks = contents.disks.iter().map(|Disk { image, changes }| {
            let origin = image.origin.as_os_str().as_bytes().to_vec();
            DiskEntry { image: image.fingerprint, origin, layers: entries(changes) }
        });
        let manifest = Manifest {
            state,
            note,
            memory_size: contents.memory.size(),
            memory: entries(&contents.memory),
            disks: disks.collect(),
        };
        let (bytes, id) = envelope::wrap(MAGIC, &manifest).at(dir)?;
        let file = write_manifest(&bytes).at(&dir.join(MANIFEST))?;
        let Manifest { state, note, .. } = manifest;
        Ok(Self(Arc::new(Opened { dir: dir.to_owned(), manifest: file, id, state, note, contents })))
    }

    /// Fills the directory and publishes it. A snapshot that is not durable keeps only its open files.
    pub(crate) fn store(
        folder: Folder,
        contents: &Contents,
        state: Vec<u8>,
        note: Vec<u8>,
        durable: bool,
    ) -> Result<Self, Error> {
        let path = folder.path(MANIFEST);
        let write_manifest = |bytes: &[u8]| {
            let mut file = create_file(&path)?;
            file.write_all(bytes)?;
            File::open(&path)
        };
        let snapshot = Self::unstored(&folder.destination, contents.clone(), state, note, write_manifest)?;
        if !durable {
            return Ok(snapshot);
        }
        for (space, stack) in contents.stacks() {
            for (level, layer) in stack.layers().iter().enumerate() {
                folder.add_layer(&layer_name(space, level), layer)?;
            }
        }
        for (index, disk) in (0..).zip(&contents.disks) {
            folder.add_image(&image_name(index), &disk.image)?;
        }
        folder.publish()?;
        snapshot.reopen()
    }

    /// This snapshot, with the files in its own directory. Unlike `open`, it takes no time for each extent.
    fn reopen(&self) -> Result<Self, Error> {
        let Opened { dir, id, state, note, contents, .. } = &*self.0;
        let mut reopened = contents.clone();
        for (space, stack) in contents.stacks() {
            *reopened.stack_mut(space) = stack.reopen(|level| dir.join(layer_name(space, level)))?;
        }
        for (index, disk) in (0..).zip(&mut reopened.disks) {
            let path = dir.join(image_name(index));
            let file = File::open(&path).at(&path)?;
            disk.image = open_image(file, &path, &disk.image.origin, disk.image.fingerprint)?;
        }
        Ok(Self(Arc::new(Opened {
            dir: dir.clone(),
            manifest: File::open(dir.join(MANIFEST)).at(dir)?,
            id: *id,
            state: state.clone(),
            note: note.clone(),
            contents: reopened,
        })))
    }
}

fn open_image(file: File, path: &Path, origin: &Path, expected: Fingerprint) -> Result<Arc<Image>, Error> {
    let image = Image::new(file, origin).at(path)?;
    if image.fingerprint != expected {
        return Err(corrupt(path, "the image has changed since the snapshot was taken"));
    }
    Ok(Arc::new(image))
}

fn open_layer(file: File, path: PathBuf, entry: &LayerEntry) -> Result<Layer, Error> {
    if file.metadata().at(&path)?.len() < entry.length {
        return Err(Error::Truncated(path));
    }
    let layer = Layer::open(file, path)?;
    if layer.id != entry.id {
        return Err(corrupt(&layer.path, "it belongs to another snapshot"));
    }
    Ok(layer)
}
