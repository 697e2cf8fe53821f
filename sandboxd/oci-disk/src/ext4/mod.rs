//! Writes an ext4 file system in one pass, by the kernel's documentation of its layout.
//!
//! mke2fs takes files only from a directory, which an image must never be unpacked into. Here all tables lie at
//! the disk's start, and files follow in the order that they come. As in `base`, there is no journal and no
//! checksum.

mod directory;
mod extents;
mod inode;
mod tables;
mod xattrs;

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::FallocateFlags;

use self::tables::{BLOCKS, FIRST_DATA_BLOCK};
use crate::tree::Tree;
use crate::{Result, refuse};

const BLOCK: usize = 4096;
/// The most that all layers together may unpack to. The other half of the disk is for the guest.
pub(crate) const MAX_CONTENT: u64 = 32 << 30;
const CHUNK: usize = 256 << 10;

/// A file's bytes, in contiguous blocks.
#[derive(Clone)]
pub(crate) struct Content {
    blocks: Range<u32>,
    size: u64,
}

pub(crate) struct Disk<'a> {
    file: &'a File,
    /// The first block that is still free.
    next: u32,
    buffer: Vec<u8>,
}

fn offset(block: u32) -> u64 {
    u64::from(block) * BLOCK as u64
}

/// Converts a number that the limits keep small enough for `T`.
fn narrow<T: TryFrom<usize> + Default>(number: usize) -> T {
    number.try_into().unwrap_or_default()
}

/// A structure of the disk, whose numbers are little-endian.
struct Record<const N: usize>([u8; N]);

impl<const N: usize> Record<N> {
    fn new() -> Self {
        Self([0; N])
    }

    fn put(&mut self, at: usize, bytes: &[u8]) -> &mut Self {
        self.0[at..at + bytes.len()].copy_from_slice(bytes);
        self
    }

    fn u16(&mut self, at: usize, value: u16) -> &mut Self {
        self.put(at, &value.to_le_bytes())
    }

    fn u32(&mut self, at: usize, value: u32) -> &mut Self {
        self.put(at, &value.to_le_bytes())
    }

    /// Puts a number whose halves lie apart, as its high half was added to the format later.
    fn halves(&mut self, low_at: usize, high_at: usize, bytes: &[u8]) -> &mut Self {
        let (low, high) = bytes.split_at(bytes.len() / 2);
        self.put(low_at, low).put(high_at, high)
    }
}

impl<'a> Disk<'a> {
    pub(crate) fn new(file: &'a File) -> io::Result<Self> {
        file.set_len(offset(BLOCKS))?;
        Ok(Self { file, next: FIRST_DATA_BLOCK, buffer: Vec::new() })
    }

    /// Long runs of zeros stay holes in the host's file.
    pub(crate) fn store(&mut self, mut reader: impl Read) -> Result<Content> {
        let first = self.next;
        let mut size = 0;
        loop {
            self.buffer.clear();
            let length = reader.by_ref().take(CHUNK as u64).read_to_end(&mut self.buffer)?;
            if self.buffer.iter().any(|&byte| byte != 0) {
                self.file.write_all_at(&self.buffer, offset(self.next))?;
            }
            self.next += narrow::<u32>(length.div_ceil(BLOCK));
            size += length as u64;
            if offset(self.next - FIRST_DATA_BLOCK) > MAX_CONTENT {
                return refuse(format!(
                    "the image unpacks to more than the limit of {} GiB",
                    MAX_CONTENT >> 30
                ));
            }
            if length < CHUNK {
                return Ok(Content { blocks: first..self.next, size });
            }
        }
    }

    /// Stores extended attributes, each a name and a value. Returns their block, if ext4 keeps any of them.
    pub(crate) fn store_xattrs(&mut self, xattrs: &[(&[u8], &[u8])]) -> Result<Option<u32>> {
        let Some(block) = xattrs::encode(xattrs)? else { return Ok(None) };
        let content = self.store(&block[..])?;
        Ok(Some(content.blocks.start))
    }

    /// Writes the directories and the tables. `id` becomes the file system's identity.
    pub(crate) fn finish(mut self, tree: &Tree, id: [u8; 32]) -> Result<()> {
        let mut usage = inode::write_all(&mut self, tree)?;
        usage.blocks.push(0..FIRST_DATA_BLOCK);
        usage.blocks.retain(|blocks| !blocks.is_empty());
        usage.blocks.sort_by_key(|blocks| blocks.start);
        // The gaps hold files that later layers replaced.
        for pair in usage.blocks.windows(2) {
            self.discard(pair[0].end..pair[1].start);
        }
        Ok(tables::write(self.file, &usage, id)?)
    }

    /// Gives the blocks' space back to the host, if its file system can punch holes.
    fn discard(&self, blocks: Range<u32>) {
        if blocks.is_empty() {
            return;
        }
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ =
            rustix::fs::fallocate(self.file, flags, offset(blocks.start), offset(blocks.end - blocks.start));
    }
}
