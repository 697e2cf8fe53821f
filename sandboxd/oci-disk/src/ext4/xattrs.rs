//! A file's extended attributes, in one block.

use super::{BLOCK, Record, narrow};
use crate::{Result, refuse};

const MAGIC: u32 = 0xea02_0000;
const HEADER_SIZE: usize = 32;
const ENTRY_SIZE: usize = 16;
/// Four zeros end the list of entries.
const TERMINATOR_SIZE: usize = 4;

const ACCESS_ACL: u8 = 2;
const DEFAULT_ACL: u8 = 3;
/// ext4 stores a name's prefix as a number. Attributes with any other prefix are left out.
const PREFIXES: [(u8, &[u8]); 5] = [
    (1, b"user."),
    (ACCESS_ACL, b"system.posix_acl_access"),
    (DEFAULT_ACL, b"system.posix_acl_default"),
    (4, b"trusted."),
    (6, b"security."),
];

/// The tags of the ACL entries for a named user and for a named group.
const ACL_USER: u8 = 0x2;
const ACL_GROUP: u8 = 0x8;

struct Attribute<'a> {
    prefix: u8,
    /// Without the prefix.
    name: &'a [u8],
    value: Vec<u8>,
}

impl<'a> Attribute<'a> {
    /// `None` for a name that ext4 cannot store.
    fn new(full_name: &'a [u8], value: &[u8]) -> Option<Self> {
        if full_name.contains(&0) {
            return None;
        }
        let &(prefix, text) = PREFIXES.iter().find(|(_, text)| full_name.starts_with(text))?;
        let value = match prefix {
            ACCESS_ACL | DEFAULT_ACL => stored_acl(value),
            _ => value.to_vec(),
        };
        Some(Self { prefix, name: &full_name[text.len()..], value })
    }
}

/// Takes names and values. `None` if ext4 can store none of them.
pub(super) fn encode(xattrs: &[(&[u8], &[u8])]) -> Result<Option<[u8; BLOCK]>> {
    let mut attributes: Vec<_> =
        xattrs.iter().filter_map(|(name, value)| Attribute::new(name, value)).collect();
    if attributes.is_empty() {
        return Ok(None);
    }
    // The kernel searches them in this order.
    attributes.sort_by_key(|attribute| (attribute.prefix, attribute.name.len(), attribute.name));

    let mut block = Record::new();
    block
        .u32(0, MAGIC)
        .u32(4, 1) // One inode refers to it
        .u32(8, 1); // It takes one block

    // Entries grow from the block's start, and values from its end.
    let mut entries_end = HEADER_SIZE;
    let mut values_start = BLOCK;
    for Attribute { prefix, name, value } in attributes {
        let entry = entries_end;
        entries_end += (ENTRY_SIZE + name.len()).next_multiple_of(4);
        let padded_size = value.len().next_multiple_of(4);
        if name.len() > 255 || entries_end + TERMINATOR_SIZE + padded_size > values_start {
            return refuse("its extended attributes are over ext4's limit of 4 KiB");
        }
        values_start -= padded_size;
        block.put(values_start, &value);
        let hash = hash(name, &block.0[values_start..values_start + padded_size]);
        let value_offset = if value.is_empty() { 0 } else { narrow(values_start) };
        block
            .put(entry, &[narrow(name.len()), prefix])
            .u16(entry + 2, value_offset)
            .u32(entry + 8, narrow(value.len()))
            .u32(entry + 12, hash)
            .put(entry + ENTRY_SIZE, name);
    }
    Ok(Some(block.0))
}

fn hash(name: &[u8], padded_value: &[u8]) -> u32 {
    let mut hash = 0_u32;
    for &byte in name {
        hash = hash.rotate_left(5) ^ u32::from(byte);
    }
    let (words, _) = padded_value.as_chunks();
    for &word in words {
        hash = hash.rotate_left(16) ^ u32::from_le_bytes(word);
    }
    hash
}

/// On disk an ACL has version 1, and only the entries for a named user or group have an id.
fn stored_acl(given: &[u8]) -> Vec<u8> {
    let mut stored = 1_u32.to_le_bytes().to_vec();
    let after_version = given.get(4..).unwrap_or_default();
    let (entries, _) = after_version.as_chunks::<8>();
    for entry in entries {
        let has_id = matches!(entry[0], ACL_USER | ACL_GROUP);
        let size = if has_id { 8 } else { 4 };
        stored.extend(&entry[..size]);
    }
    stored
}
