//! Layers on top of one another, read as one.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rangemap::RangeMap;

use crate::error::{Error, corrupt};
use crate::{BLOCK, Layer, to_usize};

/// The layers of a memory or a disk, oldest first. Clones share them.
#[derive(Clone, Debug)]
pub struct Stack {
    size: u64,
    layers: Vec<Arc<Layer>>,
    /// Which extent of which layer is on top.
    view: Arc<RangeMap<u64, (usize, usize)>>,
}

/// The part of an extent that no later layer covers.
#[derive(Clone, Debug)]
pub struct Piece<'a> {
    /// Where it lies in the memory or the disk.
    pub range: Range<u64>,
    /// The file and the offset that its data starts at. `None` means zeros.
    pub data: Option<(&'a File, u64)>,
    /// The number of its layer, and of its extent in that.
    pub extent: (usize, usize),
}

impl Stack {
    pub(crate) fn empty(size: u64) -> Self {
        Self { size, layers: Vec::new(), view: Arc::default() }
    }

    pub(crate) fn new(size: u64, layers: impl IntoIterator<Item = Arc<Layer>>) -> Result<Self, Error> {
        layers.into_iter().try_fold(Self::empty(size), Self::with)
    }

    pub(crate) fn with(mut self, layer: Arc<Layer>) -> Result<Self, Error> {
        if layer.extents().last().is_some_and(|last| last.range.end / BLOCK > self.size.div_ceil(BLOCK)) {
            return Err(corrupt(&layer.path, "it reaches past the end of what it belongs to"));
        }
        let view = Arc::make_mut(&mut self.view);
        for (index, extent) in layer.extents().iter().enumerate() {
            view.insert(extent.range.clone(), (self.layers.len(), index));
        }
        self.layers.push(layer);
        Ok(self)
    }

    /// The size of the memory or the disk, in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Oldest first.
    pub fn layers(&self) -> &[Arc<Layer>] {
        &self.layers
    }

    /// What the layers hold of `range`, in rising order. Between the pieces, no layer has anything.
    pub fn pieces(&self, range: Range<u64>) -> impl Iterator<Item = Piece<'_>> {
        self.view.overlapping(range.clone()).map(move |(visible, &(layer, index))| {
            let range = visible.start.max(range.start)..visible.end.min(range.end);
            let (file, extent) = (self.layers[layer].file(), &self.layers[layer].extents()[index]);
            let data = extent.offset.map(|offset| (file, offset + (range.start - extent.range.start)));
            Piece { range, data, extent: (layer, index) }
        })
    }

    /// Reads the top layers' bytes, and zeros where there are none.
    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        into.fill(0);
        for Piece { range, data, .. } in self.pieces(offset..offset + into.len() as u64) {
            if let Some((file, at)) = data {
                file.read_exact_at(
                    &mut into[to_usize(range.start - offset)..to_usize(range.end - offset)],
                    at,
                )?;
            }
        }
        Ok(())
    }
}
