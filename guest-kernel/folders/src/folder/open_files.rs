//! The files that a client has open. It may have any number, as the least recently used are closed behind its back.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;

use super::locks;
use crate::held_locks::with_lock;
use crate::protocol::{Handle, Lock};
use crate::{Errno, Result};

/// Beyond this many, a file is closed if its client could open it again.
const USUAL_LIMIT: usize = 128;
/// The limit with the files that must stay open: those that have locks, or no name.
const HARD_LIMIT: usize = 1024;
/// Each takes some of the host kernel's memory.
const MAX_LOCKED_RANGES: usize = 4096;

struct OpenFile {
    file: File,
    last_used: u64,
    must_stay: bool,
    ranges: Vec<Lock>,
}

#[derive(Default)]
pub(super) struct OpenFiles {
    by_handle: BTreeMap<Handle, OpenFile>,
    uses: u64,
}

impl OpenFiles {
    pub(super) fn insert(&mut self, handle: Handle, file: File) -> Result<()> {
        self.make_room()?;
        self.uses += 1;
        self.by_handle
            .insert(handle, OpenFile { file, last_used: self.uses, must_stay: false, ranges: Vec::new() });
        Ok(())
    }

    pub(super) fn make_room(&mut self) -> Result<()> {
        while self.by_handle.values().filter(|open| !open.must_stay).count() >= USUAL_LIMIT {
            let closable = self.by_handle.iter_mut().filter(|(_, open)| !open.must_stay);
            let Some((&handle, oldest)) = closable.min_by_key(|(_, open)| open.last_used) else { break };
            oldest.must_stay = oldest.file.metadata().is_ok_and(|metadata| metadata.nlink() == 0);
            if !oldest.must_stay {
                self.remove(handle);
            }
        }
        if self.by_handle.len() < HARD_LIMIT { Ok(()) } else { Err(Errno::NFILE) }
    }

    pub(super) fn get(&mut self, handle: Handle) -> Result<&File> {
        Ok(&self.touch(handle)?.file)
    }

    /// The file then stays open until its client closes it.
    pub(super) fn lock(&mut self, handle: Handle, lock: Lock) -> Result<()> {
        let all_ranges: usize = self.by_handle.values().map(|open| open.ranges.len()).sum();
        let open = self.touch(handle)?;
        open.must_stay = true;
        if lock.range.is_none() {
            return locks::set(&open.file, lock);
        }
        let ranges = with_lock(&open.ranges, lock);
        if all_ranges - open.ranges.len() + ranges.len() > MAX_LOCKED_RANGES {
            return Err(Errno::NOLCK);
        }
        locks::set(&open.file, lock)?;
        open.ranges = ranges;
        Ok(())
    }

    fn touch(&mut self, handle: Handle) -> Result<&mut OpenFile> {
        let open = self.by_handle.get_mut(&handle).ok_or(Errno::BADF)?;
        self.uses += 1;
        open.last_used = self.uses;
        Ok(open)
    }

    pub(super) fn remove(&mut self, handle: Handle) {
        self.by_handle.remove(&handle);
    }
}
