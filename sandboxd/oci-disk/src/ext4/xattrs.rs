//! A file's extended attributes, in one block.

use super::{BLOCK, Record, narrow};
use crate::{Result, refuse};

const HEADER: usize = 32;
const ENTRY: usize = 16;
/// Attributes of other systems have no place here.
const PREFIXES: [(u8, &[u8]); 5] = [
    (1, b"user."),
    (2, b"system.posix_acl_access"),
    (3, b"system.posix_acl_default"),
    (4, b"trusted."),
    (6, b"security."),
];

pub(super) fn encode(all: Vec<(&[u8], &[u8])>) -> Result<Option<[u8; BLOCK]>> {
    let known = all.iter().filter(|(name, _)| !name.contains(&0)).filter_map(|(name, value)| {
        let (index, rest) =
            PREFIXES.iter().find_map(|&(index, prefix)| Some((index, name.strip_prefix(prefix)?)))?;
        Some((
            index,
            rest.len(),
            rest,
            if matches!(index, 2 | 3) { stored_acl(value) } else { value.to_vec() },
        ))
    });
    // The kernel searches them in this order.
    let mut known: Vec<_> = known.collect();
    known.sort();
    if known.is_empty() {
        return Ok(None);
    }
    let (mut block, mut next, mut values) = (Record::new(), HEADER, BLOCK);
    block.u32(0, 0xea02_0000).u32(4, 1).u32(8, 1);
    for (index, length, name, value) in known {
        let (at, padded) = (next, value.len().next_multiple_of(4));
        next += (ENTRY + length).next_multiple_of(4);
        // Four zeros end the list.
        if length > 255 || next + 4 + padded > values {
            return refuse("its extended attributes are over ext4's limit of 4 KiB");
        }
        values -= padded;
        let words = block.put(values, &value).0[values..values + padded].as_chunks().0;
        let hash = name.iter().fold(0_u32, |hash, &byte| hash.rotate_left(5) ^ u32::from(byte));
        let hash = words.iter().fold(hash, |hash, word| hash.rotate_left(16) ^ u32::from_le_bytes(*word));
        block
            .put(at, &[narrow(length), index])
            .u16(at + 2, if value.is_empty() { 0 } else { narrow(values) })
            .u32(at + 8, narrow(value.len()))
            .u32(at + 12, hash)
            .put(at + ENTRY, name);
    }
    Ok(Some(block.0))
}

/// On disk an ACL has version 1, and only the entries for a named user or group have an id.
fn stored_acl(given: &[u8]) -> Vec<u8> {
    let entries = given.get(4..).unwrap_or_default().as_chunks::<8>().0.iter();
    let entries = entries.flat_map(|entry| &entry[..if matches!(entry[0], 0x2 | 0x8) { 8 } else { 4 }]);
    [1, 0, 0, 0].iter().chain(entries).copied().collect()
}
