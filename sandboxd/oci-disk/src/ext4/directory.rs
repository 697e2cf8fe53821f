//! A directory's blocks.

use super::{BLOCK, Record, narrow};

const HEADER_SIZE: usize = 8;

/// No entry crosses a block's end, and each block's last entry reaches that end.
#[derive(Default)]
pub(super) struct Listing {
    bytes: Vec<u8>,
    /// Where the last entry starts.
    last: usize,
}

impl Listing {
    pub(super) fn add(&mut self, name: &[u8], inode: u32, type_code: u8) {
        let length = (HEADER_SIZE + name.len()).next_multiple_of(4);
        if self.bytes.len() % BLOCK + length > BLOCK {
            self.close_block();
        }
        let mut header = Record::<HEADER_SIZE>::new();
        header.u32(0, inode).u16(4, narrow(length)).put(6, &[narrow(name.len()), type_code]);
        self.last = self.bytes.len();
        self.bytes.extend(header.0);
        self.bytes.extend(name);
        self.bytes.resize(self.last + length, 0);
    }

    pub(super) fn finish(mut self) -> Vec<u8> {
        self.close_block();
        self.bytes
    }

    /// Stretches the last entry to its block's end.
    fn close_block(&mut self) {
        self.bytes.resize(self.bytes.len().next_multiple_of(BLOCK), 0);
        let length: u16 = narrow(self.bytes.len() - self.last);
        self.bytes[self.last + 4..self.last + 6].copy_from_slice(&length.to_le_bytes());
    }
}
