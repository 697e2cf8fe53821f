//! Inodes, their extents, and folders' entries.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::tables::{INODE_TABLES, INODES_PER_GROUP};
use super::{BLOCK, Content, Disk, Record, narrow, offset};
use crate::tree::{Body, Node, ROOT, Tree};
use crate::{Result, refuse};

pub(super) const SIZE: usize = 256;
pub(super) const EXTRA_SIZE: u16 = 32;
const ROOT_INODE: u32 = 2;
/// Those before it are reserved.
pub(super) const FIRST: u32 = 11;
const MAX_LINKS: u32 = 65000;
const USES_EXTENTS: u32 = 0x8_0000;
const LONGEST_EXTENT: u16 = 32768;
/// Where an inode holds its extents, a short link's target, or a device's numbers.
const INLINE: Range<usize> = 40..100;

/// What the inodes take.
#[derive(Default)]
pub(super) struct Inodes {
    pub count: u32,
    pub blocks: Vec<Range<u32>>,
    pub dirs_by_group: BTreeMap<u32, u16>,
}

#[derive(Clone, Copy, Default)]
struct Place {
    number: u32,
    parent: u32,
    links: u32,
}

/// The type's bits in an inode's mode, and its code in a folder's entry.
fn kind(body: &Body) -> (u16, u8) {
    match body {
        Body::File(_) => (0o100_000, 1),
        Body::Dir(_) => (0o040_000, 2),
        Body::Char(_) => (0o020_000, 3),
        Body::Block(_) => (0o060_000, 4),
        Body::Fifo => (0o010_000, 5),
        Body::Symlink(_) => (0o120_000, 7),
    }
}

/// Returns the nodes that can be reached, in the order of their numbers, and each node's place.
fn number(tree: &Tree) -> (Vec<usize>, Vec<Place>) {
    let (mut order, mut places, mut visited) = (vec![ROOT], vec![Place::default(); tree.nodes.len()], 0);
    places[ROOT] = Place { number: ROOT_INODE, parent: ROOT_INODE, links: 1 };
    while let Some(&node) = order.get(visited) {
        visited += 1;
        let Body::Dir(children) = &tree.nodes[node].body else { continue };
        // For its "." and for the ".." of each folder in it.
        places[node].links += 1;
        for child in children.values().map(|child| child.node) {
            if places[child].links == 0 {
                let number = FIRST + narrow::<u32>(order.len() - 1);
                places[child] = Place { number, parent: places[node].number, links: 0 };
                order.push(child);
            }
            places[child].links += 1;
            places[node].links += u32::from(matches!(tree.nodes[child].body, Body::Dir(_)));
        }
    }
    (order, places)
}

pub(super) fn write_all(disk: &mut Disk<'_>, tree: &Tree) -> Result<Inodes> {
    let ((order, places), mut inodes) = (number(tree), Inodes::default());
    for index in order {
        let (node, place) = (&tree.nodes[index], places[index]);
        let content = match &node.body {
            Body::File(content) => Some(content.clone()),
            Body::Symlink(target) if target.len() >= INLINE.len() => Some(disk.store(&target[..])?),
            Body::Dir(children) => {
                *inodes.dirs_by_group.entry((place.number - 1) / INODES_PER_GROUP).or_default() += 1;
                let own = [(&b"."[..], place.number, 2), (b"..", place.parent, 2)];
                let children = children.iter().map(|(name, child)| {
                    (&name[..], places[child.node].number, kind(&tree.nodes[child.node].body).1)
                });
                Some(disk.store(&listing(own.into_iter().chain(children))[..])?)
            }
            _ => None,
        };
        let inode = encode(disk, node, place.links, content, &mut inodes.blocks)?;
        disk.file.write_all_at(&inode, offset(INODE_TABLES) + u64::from(place.number - 1) * SIZE as u64)?;
        inodes.count = place.number.max(FIRST - 1);
    }
    Ok(inodes)
}

/// No entry crosses a block's end, and each block's last entry reaches it.
fn listing<'a>(entries: impl Iterator<Item = (&'a [u8], u32, u8)>) -> Vec<u8> {
    let (mut bytes, mut last) = (Vec::new(), 0);
    let close_block = |bytes: &mut Vec<u8>, last: usize| {
        bytes.resize(bytes.len().next_multiple_of(BLOCK), 0);
        let length: u16 = narrow(bytes.len() - last);
        bytes[last + 4..last + 6].copy_from_slice(&length.to_le_bytes());
    };
    for (name, inode, code) in entries {
        let length = (8 + name.len()).next_multiple_of(4);
        if bytes.len() % BLOCK + length > BLOCK {
            close_block(&mut bytes, last);
        }
        last = bytes.len();
        bytes.extend(
            Record::<8>::new().u32(0, inode).u16(4, narrow(length)).put(6, &[narrow(name.len()), code]).0,
        );
        bytes.extend(name);
        bytes.resize(last + length, 0);
    }
    close_block(&mut bytes, last);
    bytes
}

fn encode(
    disk: &mut Disk<'_>,
    Node { attributes, body }: &Node,
    links: u32,
    content: Option<Content>,
    used: &mut Vec<Range<u32>>,
) -> Result<[u8; SIZE]> {
    if links > MAX_LINKS {
        return refuse(format!("a file has more than {MAX_LINKS} links, or a folder that many folders"));
    }
    let (mut inode, first_used) = (Record::new(), used.len());
    match (body, content) {
        (_, Some(Content { blocks, size })) => {
            let root = extents(disk, blocks, used)?;
            inode.u32(32, USES_EXTENTS).put(INLINE.start, &root).split((4, 108), &size.to_le_bytes());
        }
        (Body::Symlink(target), None) => _ = inode.put(INLINE.start, target).u32(4, narrow(target.len())),
        (&Body::Char((major, minor)) | &Body::Block((major, minor)), None) => {
            inode.u32(INLINE.start + 4, minor & 0xff | (major & 0xfff) << 8 | (minor & 0xf_ff00) << 12);
        }
        _ => {}
    }
    used.extend(attributes.xattrs.map(|block| block..block + 1));
    let blocks: usize = used[first_used..].iter().map(ExactSizeIterator::len).sum();
    let (seconds, nanoseconds) = attributes.time;
    // Two bits beside the nanoseconds carry times past 2038.
    let epoch = u32::try_from(seconds.saturating_add(1 << 31) >> 32).unwrap_or(0).min(3);
    for (low, extra) in [(8, 140), (12, 132), (16, 136)] {
        inode.put(low, &seconds.to_le_bytes()[..4]).u32(extra, nanoseconds << 2 | epoch);
    }
    inode
        .u16(0, kind(body).0 | if matches!(body, Body::Symlink(_)) { 0o777 } else { attributes.mode })
        .split((2, 120), &attributes.uid.to_le_bytes())
        .split((24, 122), &attributes.gid.to_le_bytes())
        .u16(26, narrow(links as usize))
        .u32(28, narrow(blocks * (BLOCK / 512)))
        .u32(104, attributes.xattrs.unwrap_or(0))
        .u16(128, EXTRA_SIZE);
    Ok(inode.0)
}

/// Returns the root of the tree. Four extents fit there, and one more block holds those of the largest file.
fn extents(disk: &mut Disk<'_>, blocks: Range<u32>, used: &mut Vec<Range<u32>>) -> Result<Vec<u8>> {
    let node = |entries: &[[u8; 12]], room: usize, depth| {
        let mut header = Record::<12>::new();
        header.u16(0, 0xf30a).u16(2, narrow(entries.len())).u16(4, narrow(room / 12 - 1)).u16(6, depth);
        [&header.0, entries.as_flattened()].concat()
    };
    let leaves = blocks.clone().step_by(LONGEST_EXTENT.into()).map(|start| {
        let length = u16::try_from(blocks.end - start).unwrap_or(u16::MAX).min(LONGEST_EXTENT);
        Record::new().u32(0, start - blocks.start).u16(4, length).u32(8, start).0
    });
    let leaves: Vec<_> = leaves.collect();
    used.push(blocks);
    if leaves.len() <= 4 {
        return Ok(node(&leaves, INLINE.len(), 0));
    }
    let leaf = disk.store(&node(&leaves, BLOCK, 0)[..])?.blocks;
    used.push(leaf.clone());
    Ok(node(&[Record::new().u32(4, leaf.start).0], INLINE.len(), 1))
}
