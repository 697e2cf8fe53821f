//! Numbers the tree's nodes, and writes their inodes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::directory::Listing;
use super::tables::{INODE_TABLES, INODES_PER_GROUP};
use super::{BLOCK, Content, Disk, Record, extents, narrow, offset};
use crate::tree::{Body, Device, Node, ROOT, Timestamp, Tree};
use crate::{Result, refuse};

pub(super) const SIZE: usize = 256;
pub(super) const EXTRA_SIZE: u16 = 32;
const ROOT_INODE: u32 = 2;
/// The first inode that is not reserved.
pub(super) const FIRST: u32 = 11;
const MAX_LINKS: u32 = 65000;
const USES_EXTENTS: u32 = 0x8_0000;
/// Where an inode holds its extents, a short symlink's target, or a device's numbers.
pub(super) const INLINE: Range<usize> = 40..100;

/// The offsets of an inode's fields.
mod field {
    pub const MODE: usize = 0;
    pub const UID_LOW: usize = 2;
    pub const SIZE_LOW: usize = 4;
    pub const ATIME: usize = 8;
    pub const CTIME: usize = 12;
    pub const MTIME: usize = 16;
    pub const GID_LOW: usize = 24;
    pub const LINKS: usize = 26;
    pub const SECTORS: usize = 28;
    pub const FLAGS: usize = 32;
    pub const XATTR_BLOCK: usize = 104;
    pub const SIZE_HIGH: usize = 108;
    pub const UID_HIGH: usize = 120;
    pub const GID_HIGH: usize = 122;
    pub const EXTRA_SIZE: usize = 128;
    pub const CTIME_EXTRA: usize = 132;
    pub const MTIME_EXTRA: usize = 136;
    pub const ATIME_EXTRA: usize = 140;
}

/// What the files take up of the disk.
#[derive(Default)]
pub(super) struct Usage {
    /// How many inodes are used or reserved.
    pub inodes: u32,
    pub blocks: Vec<Range<u32>>,
    pub dirs_by_group: BTreeMap<u32, u16>,
}

/// A node's inode number, its parent's, and its count of hard links.
#[derive(Clone, Copy, Default)]
struct Place {
    number: u32,
    parent: u32,
    links: u32,
}

struct Numbering {
    /// The nodes that can be reached from the root, in the order of their inode numbers.
    order: Vec<usize>,
    /// Indexed like the tree's nodes.
    places: Vec<Place>,
}

struct FileType {
    mode_bits: u16,
    /// Its code in a directory's entry.
    code: u8,
}

const DIRECTORY: FileType = FileType { mode_bits: 0o040_000, code: 2 };

fn file_type(body: &Body) -> FileType {
    match body {
        Body::File(_) => FileType { mode_bits: 0o100_000, code: 1 },
        Body::Dir(_) => DIRECTORY,
        Body::Char(_) => FileType { mode_bits: 0o020_000, code: 3 },
        Body::Block(_) => FileType { mode_bits: 0o060_000, code: 4 },
        Body::Fifo => FileType { mode_bits: 0o010_000, code: 5 },
        Body::Symlink(_) => FileType { mode_bits: 0o120_000, code: 7 },
    }
}

/// Numbers the nodes breadth first.
fn number(tree: &Tree) -> Numbering {
    let mut order = vec![ROOT];
    let mut places = vec![Place::default(); tree.nodes.len()];
    places[ROOT] = Place { number: ROOT_INODE, parent: ROOT_INODE, links: 1 };
    let mut visited = 0;
    while let Some(&node) = order.get(visited) {
        visited += 1;
        let Body::Dir(children) = &tree.nodes[node].body else { continue };
        // A directory's "." is a link to it, and so is the ".." of each directory in it.
        places[node].links += 1;
        for child in children.values().map(|child| child.node) {
            if places[child].links == 0 {
                let number = FIRST + narrow::<u32>(order.len() - 1);
                places[child] = Place { number, parent: places[node].number, links: 0 };
                order.push(child);
            }
            places[child].links += 1;
            if tree.nodes[child].is_dir() {
                places[node].links += 1;
            }
        }
    }
    Numbering { order, places }
}

pub(super) fn write_all(disk: &mut Disk<'_>, tree: &Tree) -> Result<Usage> {
    let Numbering { order, places } = number(tree);
    let mut usage = Usage::default();
    for index in order {
        let node = &tree.nodes[index];
        let place = places[index];
        let content = match &node.body {
            Body::File(content) => Some(content.clone()),
            Body::Symlink(target) if target.len() >= INLINE.len() => Some(disk.store(&target[..])?),
            Body::Dir(children) => {
                let group = (place.number - 1) / INODES_PER_GROUP;
                *usage.dirs_by_group.entry(group).or_default() += 1;
                let mut listing = Listing::default();
                listing.add(b".", place.number, DIRECTORY.code);
                listing.add(b"..", place.parent, DIRECTORY.code);
                for (name, child) in children {
                    listing.add(
                        name,
                        places[child.node].number,
                        file_type(&tree.nodes[child.node].body).code,
                    );
                }
                Some(disk.store(&listing.finish()[..])?)
            }
            _ => None,
        };
        let inode = encode(disk, node, place.links, content, &mut usage.blocks)?;
        let position = offset(INODE_TABLES) + u64::from(place.number - 1) * SIZE as u64;
        disk.file.write_all_at(&inode, position)?;
        usage.inodes = place.number.max(FIRST - 1);
    }
    Ok(usage)
}

/// Also adds the inode's blocks to `used`.
fn encode(
    disk: &mut Disk<'_>,
    Node { attributes, body }: &Node,
    links: u32,
    content: Option<Content>,
    used: &mut Vec<Range<u32>>,
) -> Result<[u8; SIZE]> {
    if links > MAX_LINKS {
        return refuse(format!(
            "a file has more than {MAX_LINKS} links, or a directory that many directories"
        ));
    }
    let mut inode = Record::new();
    let first_used = used.len();
    if let Some(Content { blocks, size }) = content {
        let root = extents::write(disk, blocks, used)?;
        inode.u32(field::FLAGS, USES_EXTENTS);
        inode.put(INLINE.start, &root);
        inode.halves(field::SIZE_LOW, field::SIZE_HIGH, &size.to_le_bytes());
    } else if let Body::Symlink(target) = body {
        inode.put(INLINE.start, target);
        inode.u32(field::SIZE_LOW, narrow(target.len()));
    } else if let Body::Char(device) | Body::Block(device) = body {
        inode.u32(INLINE.start + 4, encode_device(*device));
    }
    if let Some(block) = attributes.xattr_block {
        used.push(block..block + 1);
        inode.u32(field::XATTR_BLOCK, block);
    }
    put_times(&mut inode, attributes.time);
    let blocks: usize = used[first_used..].iter().map(ExactSizeIterator::len).sum();
    let permissions = if matches!(body, Body::Symlink(_)) { 0o777 } else { attributes.mode };
    inode
        .u16(field::MODE, file_type(body).mode_bits | permissions)
        .halves(field::UID_LOW, field::UID_HIGH, &attributes.uid.to_le_bytes())
        .halves(field::GID_LOW, field::GID_HIGH, &attributes.gid.to_le_bytes())
        .u16(field::LINKS, narrow(links as usize))
        .u32(field::SECTORS, narrow(blocks * (BLOCK / 512)))
        .u16(field::EXTRA_SIZE, EXTRA_SIZE);
    Ok(inode.0)
}

/// Linux's 32-bit form, in which the major number lies between the two parts of the minor.
fn encode_device(Device { major, minor }: Device) -> u32 {
    (minor & 0xff) | ((major & 0xfff) << 8) | ((minor & 0xf_ff00) << 12)
}

/// A layer has only the time of modification, which serves for all three.
fn put_times(inode: &mut Record<SIZE>, Timestamp { seconds, nanoseconds }: Timestamp) {
    let low = &seconds.to_le_bytes()[..4];
    // Two bits beside the nanoseconds carry times past 2038.
    let epoch = u32::try_from(seconds.saturating_add(1 << 31) >> 32).unwrap_or(0).min(3);
    let extra = (nanoseconds << 2) | epoch;
    inode.put(field::ATIME, low).u32(field::ATIME_EXTRA, extra);
    inode.put(field::CTIME, low).u32(field::CTIME_EXTRA, extra);
    inode.put(field::MTIME, low).u32(field::MTIME_EXTRA, extra);
}
