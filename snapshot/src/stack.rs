//! Layers on top of one another, read as one.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use crate::error::{Error, corrupt};
use crate::{BLOCK, Extent, Layer, to_usize};

/// The layers of a memory or a disk, oldest first. Clones share them.
#[derive(Clone, Debug)]
pub struct Stack {
    size: u64,
    layers: Vec<Arc<Layer>>,
    /// What shows from above, in ascending order. A sorted list is built many times quicker than a tree.
    view: Arc<[Visible]>,
}

/// A range of bytes, and the topmost extent there.
#[derive(Clone, Debug)]
struct Visible {
    range: Range<u64>,
    layer: usize,
    /// The extent's index within the layer.
    index: usize,
}

/// The part of an extent that no later layer covers.
#[derive(Clone, Debug)]
pub struct Piece<'a> {
    /// Where the piece lies in the memory or the disk.
    pub range: Range<u64>,
    /// The file and the offset at which the piece's data starts. `None` means zeros.
    pub data: Option<(&'a File, u64)>,
    /// The index of the piece's layer in the stack, and the index of its extent in that layer.
    pub extent: (usize, usize),
}

impl Stack {
    pub(crate) fn empty(size: u64) -> Self {
        Self { size, layers: Vec::new(), view: Arc::default() }
    }

    pub(crate) fn new(size: u64, layers: impl IntoIterator<Item = Arc<Layer>>) -> Result<Self, Error> {
        layers.into_iter().try_fold(Self::empty(size), Self::with)
    }

    /// Puts `layer` on top of the stack.
    pub(crate) fn with(mut self, layer: Arc<Layer>) -> Result<Self, Error> {
        if layer.extents().last().is_some_and(|last| last.range.end / BLOCK > self.size.div_ceil(BLOCK)) {
            return Err(corrupt(&layer.path, "it reaches past the end of what it belongs to"));
        }
        self.view = cover(&self.view, layer.extents(), self.layers.len()).into();
        self.layers.push(layer);
        Ok(self)
    }

    /// The same stack, with each level's layer opened anew at its own path.
    pub(crate) fn reopen(&self, path_of: impl Fn(usize) -> PathBuf) -> Result<Self, Error> {
        let mut layers = Vec::new();
        for (level, layer) in self.layers.iter().enumerate() {
            layers.push(Arc::new(layer.reopen(path_of(level))?));
        }
        Ok(Self { size: self.size, layers, view: Arc::clone(&self.view) })
    }

    /// The size of the memory or the disk, in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The layers, oldest first.
    pub fn layers(&self) -> &[Arc<Layer>] {
        &self.layers
    }

    /// What the layers hold of `range`, in ascending order. Between the pieces, no layer has anything.
    pub fn pieces(&self, range: Range<u64>) -> impl Iterator<Item = Piece<'_>> {
        let first = self.view.partition_point(|visible| visible.range.end <= range.start);
        let overlapping =
            self.view[first..].iter().take_while(move |visible| visible.range.start < range.end);
        overlapping.map(move |&Visible { range: ref visible, layer, index }| {
            let range = visible.start.max(range.start)..visible.end.min(range.end);
            let file = self.layers[layer].file();
            let extent = &self.layers[layer].extents()[index];
            let data = extent.offset.map(|offset| (file, offset + (range.start - extent.range.start)));
            Piece { range, data, extent: (layer, index) }
        })
    }

    /// Reads the top layers' bytes, and zeros where there are none.
    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        into.fill(0);
        for Piece { range, data, .. } in self.pieces(offset..offset + into.len() as u64) {
            if let Some((file, file_offset)) = data {
                let part = &mut into[to_usize(range.start - offset)..to_usize(range.end - offset)];
                file.read_exact_at(part, file_offset)?;
            }
        }
        Ok(())
    }
}

/// The view once the extents of the layer at `level` lie on top of `below`.
fn cover(below: &[Visible], extents: &[Extent], level: usize) -> Vec<Visible> {
    let mut view = Vec::with_capacity(below.len() + 2 * extents.len());
    let mut below = below.iter().cloned().peekable();
    for (index, Extent { range, .. }) in extents.iter().enumerate() {
        while let Some(old) = below.peek_mut()
            && old.range.start < range.end
        {
            if old.range.start < range.start {
                view.push(Visible { range: old.range.start..old.range.end.min(range.start), ..*old });
            }
            if old.range.end > range.end {
                old.range.start = range.end;
                break;
            }
            below.next();
        }
        view.push(Visible { range: range.clone(), layer: level, index });
    }
    view.extend(below);
    view
}
