//! The disk's geometry, and what describes it: the superblock, the groups and their bitmaps.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::inode::{self, Usage};
use super::{BLOCK, Record, narrow, offset};

const GROUPS: u32 = 512;
const BLOCKS_PER_GROUP: u32 = 32768;
pub(super) const BLOCKS: u32 = GROUPS * BLOCKS_PER_GROUP;
pub(super) const INODES_PER_GROUP: u32 = 4096;
const TABLE_BLOCKS: u32 = 256;

// The first block of each table.
const DESCRIPTORS: u32 = 1;
const BLOCK_BITMAPS: u32 = 5;
const INODE_BITMAPS: u32 = BLOCK_BITMAPS + GROUPS;
pub(super) const INODE_TABLES: u32 = INODE_BITMAPS + GROUPS;
pub(super) const FIRST_DATA_BLOCK: u32 = INODE_TABLES + GROUPS * TABLE_BLOCKS;

/// ext_attr, dir_index and sparse_super2, which with no groups named means no spare superblocks.
const COMPATIBLE: u32 = 0x8 | 0x20 | 0x200;
/// filetype, extent and flex_bg.
const INCOMPATIBLE: u32 = 0x2 | 0x40 | 0x200;
/// sparse_super, large_file, huge_file, dir_nlink and extra_isize.
const READ_ONLY_COMPATIBLE: u32 = 0x1 | 0x2 | 0x8 | 0x20 | 0x40;

fn set_bit(bitmap: &mut [u8], bit: u32) {
    bitmap[bit as usize / 8] |= 1 << (bit % 8);
}

fn count_clear_bits(bitmap: &[u8]) -> u16 {
    narrow(bitmap.iter().map(|byte| byte.count_zeros() as usize).sum())
}

pub(super) fn write(file: &File, usage: &Usage, id: [u8; 32]) -> io::Result<()> {
    let block_bitmaps = block_bitmaps(usage);
    let inode_bitmaps = inode_bitmaps(usage);
    let mut descriptors = Vec::new();
    let mut free_blocks = 0;
    for group in 0..GROUPS {
        let start = group as usize * BLOCK;
        let free_blocks_in_group = count_clear_bits(&block_bitmaps[start..start + BLOCK]);
        let free_inodes_in_group = count_clear_bits(&inode_bitmaps[start..start + BLOCK]);
        free_blocks += u32::from(free_blocks_in_group);
        let mut descriptor = Record::<32>::new();
        descriptor
            .u32(0, BLOCK_BITMAPS + group)
            .u32(4, INODE_BITMAPS + group)
            .u32(8, INODE_TABLES + group * TABLE_BLOCKS)
            .u16(12, free_blocks_in_group)
            .u16(14, free_inodes_in_group)
            .u16(16, usage.dirs_by_group.get(&group).copied().unwrap_or(0));
        descriptors.extend(descriptor.0);
    }
    file.write_all_at(&descriptors, offset(DESCRIPTORS))?;
    file.write_all_at(&block_bitmaps, offset(BLOCK_BITMAPS))?;
    file.write_all_at(&inode_bitmaps, offset(INODE_BITMAPS))?;
    file.write_all_at(&superblock(free_blocks, usage.inodes, id), 1024)
}

/// One block for each group.
fn block_bitmaps(usage: &Usage) -> Vec<u8> {
    let mut bitmaps = vec![0; BLOCKS as usize / 8];
    for block in usage.blocks.iter().cloned().flatten() {
        set_bit(&mut bitmaps, block);
    }
    bitmaps
}

/// One block for each group.
fn inode_bitmaps(usage: &Usage) -> Vec<u8> {
    // Past a group's last inode, the bits are set.
    let mut empty = vec![0xff; BLOCK];
    empty[..INODES_PER_GROUP as usize / 8].fill(0);
    let mut bitmaps = empty.repeat(GROUPS as usize);
    for index in 0..usage.inodes {
        let group = (index / INODES_PER_GROUP) as usize;
        set_bit(&mut bitmaps[group * BLOCK..], index % INODES_PER_GROUP);
    }
    bitmaps
}

fn superblock(free_blocks: u32, used_inodes: u32, id: [u8; 32]) -> [u8; 1024] {
    let mut block = Record::new();
    block
        .u32(0, GROUPS * INODES_PER_GROUP) // All inodes
        .u32(4, BLOCKS)
        .u32(12, free_blocks)
        .u32(16, GROUPS * INODES_PER_GROUP - used_inodes) // Free inodes
        .u32(24, 2) // Blocks of 1024 << 2
        .u32(28, 2) // Clusters of 1024 << 2
        .u32(32, BLOCKS_PER_GROUP)
        .u32(36, BLOCKS_PER_GROUP) // Clusters per group
        .u32(40, INODES_PER_GROUP)
        .u16(54, u16::MAX) // No check after some number of mounts
        .u16(56, 0xef53) // The magic number
        .u16(58, 1) // Clean
        .u16(60, 1) // Go on after errors
        .u32(76, 1) // The revision with features
        .u32(84, inode::FIRST)
        .u16(88, narrow(inode::SIZE))
        .u32(92, COMPATIBLE)
        .u32(96, INCOMPATIBLE)
        .u32(100, READ_ONLY_COMPATIBLE)
        .put(104, &id[..16]) // The UUID
        .put(236, &id[16..]) // The seed of names' hashes
        .put(252, &[1]) // Half MD4
        .u32(256, 0x4 | 0x8) // Mount with user_xattr and acl
        .u16(348, inode::EXTRA_SIZE)
        .u16(350, inode::EXTRA_SIZE)
        .u32(352, 1) // Names are hashed as signed bytes
        .put(372, &[4]); // 16 groups to a flexible one
    block.0
}
