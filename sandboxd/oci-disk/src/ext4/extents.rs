//! The extent tree, which maps a file to its blocks.

use std::ops::Range;

use super::inode::INLINE;
use super::{BLOCK, Disk, Record, narrow};
use crate::Result;

const MAGIC: u16 = 0xf30a;
const LONGEST_EXTENT: u16 = 32768;
/// The size of a node's header, and of each of its entries.
const ENTRY_SIZE: usize = 12;

type Entry = [u8; ENTRY_SIZE];

/// Returns the tree's root, which goes in the inode, and adds the file's and the tree's blocks to `used`.
///
/// Four extents fit in the root, and one more block holds those of the largest file.
pub(super) fn write(disk: &mut Disk<'_>, blocks: Range<u32>, used: &mut Vec<Range<u32>>) -> Result<Vec<u8>> {
    let mut extents = Vec::new();
    for start in blocks.clone().step_by(LONGEST_EXTENT.into()) {
        let length = u16::try_from(blocks.end - start).unwrap_or(u16::MAX).min(LONGEST_EXTENT);
        let block_in_file = start - blocks.start;
        let mut extent = Record::new();
        extent.u32(0, block_in_file).u16(4, length).u32(8, start);
        extents.push(extent.0);
    }
    used.push(blocks);
    if extents.len() <= capacity(INLINE.len()) {
        return Ok(node(&extents, INLINE.len(), 0));
    }
    let leaf = disk.store(&node(&extents, BLOCK, 0)[..])?;
    let mut index = Record::new();
    index.u32(4, leaf.blocks.start);
    used.push(leaf.blocks);
    Ok(node(&[index.0], INLINE.len(), 1))
}

/// How many entries fit in a node of `size` bytes, after its header.
fn capacity(size: usize) -> usize {
    size / ENTRY_SIZE - 1
}

fn node(entries: &[Entry], size: usize, depth: u16) -> Vec<u8> {
    let mut header = Record::<ENTRY_SIZE>::new();
    header.u16(0, MAGIC).u16(2, narrow(entries.len())).u16(4, narrow(capacity(size))).u16(6, depth);
    [&header.0, entries.as_flattened()].concat()
}
