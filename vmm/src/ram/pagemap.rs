//! Finds the pages that are private to this process, by reading an entry of `/proc/self/pagemap` for each page.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use snapshot::BLOCK;

use super::to_usize;

// Bits of an entry.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;

/// How many entries are read at a time.
const WINDOW: usize = 1024;

/// The runs of pages among `addresses` that no longer come from a file.
pub(super) fn private_pages(pagemap: &File, addresses: Range<u64>) -> io::Result<Vec<Range<u64>>> {
    let mut found = Vec::new();
    let mut entries = vec![[0; 8]; WINDOW];
    let untouched = vec![[0; 8]; WINDOW];
    for mut start in addresses.clone().step_by(WINDOW * to_usize(BLOCK)) {
        let count = to_usize((addresses.end - start) / BLOCK).min(WINDOW);
        let entries = &mut entries[..count];
        pagemap.read_exact_at(entries.as_flattened_mut(), start / BLOCK * 8)?;
        // One comparison skips a window that was never touched, as most are.
        if *entries == untouched {
            continue;
        }
        for run in entries.chunk_by(|a, b| is_private(a) == is_private(b)) {
            let end = start + run.len() as u64 * BLOCK;
            if is_private(&run[0]) {
                found.push(start..end);
            }
            start = end;
        }
    }
    Ok(found)
}

fn is_private(entry: &[u8; 8]) -> bool {
    let entry = u64::from_ne_bytes(*entry);
    entry & SWAPPED != 0 || entry & (PRESENT | FILE_BACKED) == PRESENT
}
