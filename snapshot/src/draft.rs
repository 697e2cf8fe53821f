//! Writes a VM's changes into a new snapshot.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::compact::{first_small_layer, first_wasteful_layer, visible_bytes, write_merged};
use crate::error::{At, Error};
use crate::folder::Folder;
use crate::layer::{CHUNK, LayerWriter};
use crate::snapshot::MAX_LAYERS;
use crate::{BLOCK, Contents, Snapshot, Stack, to_usize};

const BLOCK_LEN: usize = to_usize(BLOCK);
/// A run of memory this long is stored whole if most of it is new data.
const MIN_DENSE_BLOCKS: usize = 16;
static ZEROS: [u8; BLOCK_LEN] = [0; BLOCK_LEN];

/// What a block belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Space {
    /// The guest's RAM, without its holes.
    Memory,
    /// The disk with this index.
    Disk(u8),
}

/// Takes what may have changed in a VM: whole blocks, in ascending order within each space.
pub trait Sink {
    /// These bytes are now at `offset`.
    fn data(&mut self, space: Space, offset: u64, bytes: &[u8]) -> io::Result<()>;
    /// This range is now zeros.
    fn zeros(&mut self, space: Space, range: Range<u64>) -> io::Result<()>;
    /// Whether the sink takes memory. If not, it is given only the disks.
    fn wants_memory(&self) -> bool {
        true
    }
}

/// How a block that a VM offers is stored.
#[derive(Clone, Copy, PartialEq)]
enum BlockKind {
    /// Equal to the parent's block, and so left out.
    Unchanged,
    Zeros,
    Data,
}

/// A snapshot that is being written. Nothing appears at its path before it is published.
///
/// Memory that equals the parent's is left out, apart from short gaps in new data, so a VM may offer more than has changed.
pub struct Draft {
    folder: Folder,
    parent: Contents,
    writers: BTreeMap<Space, LayerWriter>,
    /// A buffer for comparing memory with the parent's; `None` if memory is not compared.
    compare_buffer: Option<Vec<u8>>,
    flat: bool,
    durable: bool,
    reserve: u64,
}

impl Draft {
    /// Starts a snapshot at `dir`, which must not exist, of changes to `parent`.
    pub fn new(dir: impl AsRef<Path>, parent: Contents) -> Result<Self, Error> {
        Ok(Self {
            folder: Folder::create(dir.as_ref())?,
            parent,
            writers: BTreeMap::new(),
            compare_buffer: Some(vec![0; CHUNK]),
            flat: false,
            durable: true,
            reserve: 0,
        })
    }

    /// Merges each stack into one layer, shared with no other snapshot.
    #[must_use]
    pub fn flat(mut self) -> Self {
        self.flat = true;
        self
    }

    /// Makes the snapshot last only while it is open: nothing is hashed, synced or left at its path.
    #[must_use]
    pub fn transient(mut self) -> Self {
        self.durable = false;
        self
    }

    /// Stores all offered memory without comparing it with the parent's. Use it when little would match.
    pub fn assume_changed(&mut self) {
        self.compare_buffer = None;
    }

    /// Builds on other contents of the same VM. Call it before the first change is offered.
    #[doc(hidden)]
    pub fn set_parent(&mut self, parent: Contents) {
        self.parent = parent;
    }

    /// Makes the snapshot fail as on a full disk, rather than leave much less than this many bytes free.
    #[doc(hidden)]
    pub fn keep_free(&mut self, bytes: u64) {
        self.reserve = bytes;
    }

    /// Whether the snapshot will be stored, and so is not [`transient`](Self::transient).
    pub fn is_durable(&self) -> bool {
        self.durable
    }

    /// Leaves out the memory and the machine's state, for disks that another VM is to boot from.
    #[must_use]
    pub fn disks_only(mut self) -> Self {
        self.parent.memory = Stack::empty(0);
        self
    }

    /// Completes the snapshot with the machine's state, and the caller's own metadata (`note`).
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
            if let Some(levels) = self.levels_to_merge(&stack) {
                stack = self.merge(&stack, space, levels)?;
            }
            *contents.stack_mut(space) = stack;
        }
        let state = if self.wants_memory() { state } else { Vec::new() };
        Snapshot::store(self.folder, &contents, state, note, self.durable)
    }

    /// The layers that must become one, or `None` if the stack can stay as it is.
    fn levels_to_merge(&self, stack: &Stack) -> Option<Range<usize>> {
        let layers = stack.layers();
        if self.flat && !layers.is_empty() {
            return Some(0..layers.len());
        }
        // A transient snapshot's layer gets its checksum by being merged.
        let unchecked = layers.iter().position(|layer| self.durable && !layer.has_checksum());
        let visible = visible_bytes(stack);
        let too_many = (layers.len() > MAX_LAYERS).then(|| first_small_layer(&visible));
        // What a resident copy covers is no waste, as the copy is never stored.
        let has_copy_on_top = layers.last().is_some_and(|top| top.is_copy);
        let wasteful = if has_copy_on_top { None } else { first_wasteful_layer(stack, &visible) };
        let first = [unchecked, too_many, wasteful].into_iter().flatten().min()?;
        // The top layer wastes nothing, so a merge for space alone does not copy it.
        let spares_top = unchecked.is_none() && too_many.is_none();
        Some(first..layers.len() - usize::from(spares_top))
    }

    fn merge(&self, stack: &Stack, space: Space, levels: Range<usize>) -> Result<Stack, Error> {
        let path = self.folder.path(&format!("merged-{space:?}"));
        let merged =
            write_merged(stack, space, &levels, &path, self.reserve).at(&path)?.finish(self.durable)?;
        let below = &stack.layers()[..levels.start];
        let above = &stack.layers()[levels.end..];
        if above.is_empty() {
            // The new layer, if there is one, is now part of the merged layer.
            let _ = std::fs::remove_file(self.folder.path(&format!("new-{space:?}")));
        }
        Stack::new(stack.size(), [below, &[Arc::new(merged)], above].concat())
    }

    /// The parent's stack for `space`. Fails unless `range` is whole blocks within that stack.
    fn parent_stack(&self, space: Space, range: &Range<u64>) -> io::Result<&Stack> {
        let aligned = (range.start | range.end).is_multiple_of(BLOCK);
        let fits =
            |stack: &Stack| range.start <= range.end && range.end / BLOCK <= stack.size().div_ceil(BLOCK);
        match self.parent.stacks().find(|&(candidate, _)| candidate == space) {
            Some((_, stack)) if aligned && fits(stack) => Ok(stack),
            _ => Err(io::Error::other(format!("{range:?} is no part of {space:?}"))),
        }
    }

    /// Decides how to store each block of `chunk`, which is at most `CHUNK` bytes long.
    fn classify(&mut self, space: Space, offset: u64, chunk: &[u8]) -> io::Result<Vec<BlockKind>> {
        let mut before = None;
        if space == Space::Memory
            && let Some(buffer) = &mut self.compare_buffer
        {
            let buffer = &mut buffer[..chunk.len()];
            self.parent.memory.read_at(offset, buffer)?;
            before = Some(&*buffer);
        }
        let kinds = chunk.chunks(BLOCK_LEN).enumerate().map(|(index, block)| {
            if before.is_some_and(|before| before[index * BLOCK_LEN..][..BLOCK_LEN] == *block) {
                BlockKind::Unchanged
            } else if block == ZEROS {
                BlockKind::Zeros
            } else {
                BlockKind::Data
            }
        });
        let mut kinds: Vec<_> = kinds.collect();
        // A heap has a page of zeros here and there. Each would end an extent, and a restore can map only so many.
        let data_blocks = kinds.iter().filter(|&&kind| kind == BlockKind::Data).count();
        if space == Space::Memory && kinds.len() >= MIN_DENSE_BLOCKS && data_blocks > kinds.len() / 2 {
            kinds.fill(BlockKind::Data);
        }
        Ok(kinds)
    }

    fn writer(&mut self, space: Space) -> io::Result<&mut LayerWriter> {
        Ok(match self.writers.entry(space) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(LayerWriter::create(&self.folder.path(&format!("new-{space:?}")), self.reserve)?)
            }
        })
    }
}

impl Sink for Draft {
    fn wants_memory(&self) -> bool {
        self.parent.memory.size() > 0
    }

    fn data(&mut self, space: Space, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.parent_stack(space, &(offset..offset.saturating_add(bytes.len() as u64)))?;
        let mut position = offset;
        for chunk in bytes.chunks(CHUNK) {
            let kinds = self.classify(space, position, chunk)?;
            let mut remaining = chunk;
            for run in kinds.chunk_by(PartialEq::eq) {
                let (blocks, rest) = remaining.split_at(run.len() * BLOCK_LEN);
                let end = position + blocks.len() as u64;
                match run[0] {
                    BlockKind::Unchanged => {}
                    BlockKind::Zeros => self.zeros(space, position..end)?,
                    BlockKind::Data => self.writer(space)?.data(position, blocks)?,
                }
                position = end;
                remaining = rest;
            }
        }
        Ok(())
    }

    fn zeros(&mut self, space: Space, range: Range<u64>) -> io::Result<()> {
        let parent = self.parent_stack(space, &range)?;
        let ranges = match space {
            // Memory is already zeros wherever the parent has no data.
            Space::Memory => {
                parent.pieces(range).filter(|piece| piece.data.is_some()).map(|piece| piece.range).collect()
            }
            Space::Disk(_) => vec![range],
        };
        for range in ranges {
            if !range.is_empty() {
                self.writer(space)?.zeros(range)?;
            }
        }
        Ok(())
    }
}
