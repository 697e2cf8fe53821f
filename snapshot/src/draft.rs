//! Seals what has changed into a new snapshot.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::compact::compact;
use crate::error::Error;
use crate::folder::Folder;
use crate::layer::{CHUNK, LayerWriter};
use crate::snapshot::MAX_LAYERS;
use crate::{BLOCK, Contents, Snapshot, Stack, to_usize};

const BLOCK_LEN: usize = to_usize(BLOCK);
static ZEROS: [u8; BLOCK_LEN] = [0; BLOCK_LEN];

/// What a block belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Space {
    /// The guest's RAM, without its holes.
    Memory,
    /// The disk of this number.
    Disk(u8),
}

/// Takes what may have changed in a VM: whole blocks, in rising order within each space.
pub trait Sink {
    /// These bytes are now at `offset`.
    fn data(&mut self, space: Space, offset: u64, bytes: &[u8]) -> io::Result<()>;
    /// This range is now zeros.
    fn zeros(&mut self, space: Space, range: Range<u64>) -> io::Result<()>;
    /// If not, it is given the disks alone.
    fn wants_memory(&self) -> bool {
        true
    }
}

/// A snapshot that is being written. Nothing shows at its path before it is published.
///
/// Memory that equals the parent's is left out, so a VM may offer more than has changed.
pub struct Draft {
    folder: Folder,
    parent: Contents,
    writers: BTreeMap<Space, LayerWriter>,
    /// `None` if memory is not compared.
    parents_bytes: Option<Vec<u8>>,
    flat: bool,
    durable: bool,
}

impl Draft {
    /// Starts a snapshot at `dir`, which must not exist, of changes to `parent`.
    pub fn new(dir: impl AsRef<Path>, parent: Contents) -> Result<Self, Error> {
        let (folder, writers) = (Folder::create(dir.as_ref())?, BTreeMap::new());
        Ok(Self { folder, parent, writers, parents_bytes: Some(vec![0; CHUNK]), flat: false, durable: true })
    }

    /// Merges each stack into one layer, shared with no other snapshot.
    #[must_use]
    pub fn flat(mut self) -> Self {
        self.flat = true;
        self
    }

    /// For a snapshot that lasts only while it is open: nothing is hashed, synced or left at its path.
    #[must_use]
    pub fn transient(mut self) -> Self {
        self.durable = false;
        self
    }

    /// Stores all memory that it is given, where a comparison with the parent would find little.
    pub fn assume_changed(&mut self) {
        self.parents_bytes = None;
    }

    /// Whether it is not [`transient`](Self::transient).
    pub fn is_durable(&self) -> bool {
        self.durable
    }

    /// Leaves out the memory and the machine's state, for disks that another VM is to boot from.
    #[must_use]
    pub fn disks_only(mut self) -> Self {
        self.parent.memory = Stack::empty(0);
        self
    }

    /// Completes the snapshot with the machine's state, and a note that is the caller's own.
    pub fn publish(mut self, state: Vec<u8>, note: Vec<u8>) -> Result<Snapshot, Error> {
        let mut contents = self.parent.clone();
        for (space, parent) in self.parent.stacks() {
            let mut stack = parent.clone();
            if self.durable && stack.layers().iter().any(|layer| layer.is_copy) {
                stack =
                    Stack::new(stack.size(), stack.layers().iter().filter(|layer| !layer.is_copy).cloned())?;
            }
            if let Some(writer) = self.writers.remove(&space) {
                stack = stack.with(Arc::new(writer.finish(self.durable)?))?;
            }
            // The bottom layer is usually a template's, and worth sharing.
            let crowded = (stack.layers().len() > MAX_LAYERS).then_some(1);
            // What a transient snapshot wrote gets its checksum by being merged.
            let unchecked = stack.layers().iter().position(|layer| self.durable && !layer.has_checksum());
            let all = (self.flat && !stack.layers().is_empty()).then_some(0);
            if let Some(keep) = [crowded, unchecked, all].into_iter().flatten().min() {
                let path = self.folder.path(&format!("merged-{space:?}"));
                stack = compact(&stack, space, keep, &path)?;
                // It is in the merged one now, if there was one.
                let _ = std::fs::remove_file(self.folder.path(&format!("new-{space:?}")));
            }
            *contents.stack_mut(space) = stack;
        }
        let state = if self.wants_memory() { state } else { Vec::new() };
        Snapshot::store(self.folder, &contents, state, note, self.durable)
    }

    /// The stack that `range` is to go on, if it fits there.
    fn parent_of<'a>(parent: &'a Contents, space: Space, range: &Range<u64>) -> io::Result<&'a Stack> {
        let fits = |stack: &Stack| {
            let aligned = (range.start | range.end).is_multiple_of(BLOCK);
            aligned && range.start <= range.end && range.end / BLOCK <= stack.size().div_ceil(BLOCK)
        };
        let found = parent.stacks().find(|&(its, stack)| its == space && fits(stack));
        found
            .map(|(_, stack)| stack)
            .ok_or_else(|| io::Error::other(format!("{range:?} is no part of {space:?}")))
    }

    fn writer(&mut self, space: Space) -> io::Result<&mut LayerWriter> {
        Ok(match self.writers.entry(space) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(LayerWriter::create(&self.folder.path(&format!("new-{space:?}")))?)
            }
        })
    }
}

impl Sink for Draft {
    fn wants_memory(&self) -> bool {
        self.parent.memory.size() > 0
    }

    fn data(&mut self, space: Space, offset: u64, bytes: &[u8]) -> io::Result<()> {
        Self::parent_of(&self.parent, space, &(offset..offset.saturating_add(bytes.len() as u64)))?;
        let mut parents = self.parents_bytes.take_if(|_| space == Space::Memory);
        let stored = (offset..).step_by(CHUNK).zip(bytes.chunks(CHUNK)).try_for_each(|(mut at, chunk)| {
            let before = parents.as_mut().map(|buffer| &mut buffer[..chunk.len()]);
            let before = before.map(|it| self.parent.memory.read_at(at, it).map(|()| &*it)).transpose()?;
            // Whether each block is zeros, unless it is unchanged.
            let kinds = Vec::from_iter((0..).step_by(BLOCK_LEN).zip(chunk.chunks(BLOCK_LEN)).map(
                |(start, block)| {
                    before
                        .is_none_or(|before| before[start..start + BLOCK_LEN] != *block)
                        .then(|| block == ZEROS)
                },
            ));
            let mut rest = chunk;
            for run in kinds.chunk_by(PartialEq::eq) {
                let blocks = rest.split_off(..run.len() * BLOCK_LEN).unwrap_or_default();
                match run[0] {
                    Some(true) => self.zeros(space, at..at + blocks.len() as u64)?,
                    Some(false) => self.writer(space)?.data(at, blocks)?,
                    None => {}
                }
                at += blocks.len() as u64;
            }
            Ok(())
        });
        self.parents_bytes = self.parents_bytes.take().or(parents);
        stored
    }

    fn zeros(&mut self, space: Space, range: Range<u64>) -> io::Result<()> {
        let parent = Self::parent_of(&self.parent, space, &range)?;
        let ranges = match space {
            Space::Memory => {
                parent.pieces(range).filter(|piece| piece.data.is_some()).map(|piece| piece.range).collect()
            }
            Space::Disk(_) => vec![range],
        };
        ranges
            .into_iter()
            .filter(|range| !range.is_empty())
            .try_for_each(|range| self.writer(space)?.zeros(range))
    }
}
