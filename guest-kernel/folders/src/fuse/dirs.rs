//! The requests that read directories.

use std::time::Instant;

use zerocopy::IntoBytes;

use super::abi;
use super::cache::Dated;
use super::file_system::FileSystem;
use super::nodes::Name;
use crate::protocol::{Entry, Handle, Request, Target};
use crate::{Errno, Result};

/// The type of a directory's entry is the top of a mode.
const TYPE_SHIFT: u32 = 12;

impl FileSystem {
    pub(super) fn open_dir(&mut self) -> abi::OpenOut {
        abi::OpenOut { handle: self.new_handle(), ..Default::default() }
    }

    pub(super) fn release_dir(&mut self, handle: Handle) {
        self.open_dirs.remove(&handle);
    }

    pub(super) fn sync_dir(&mut self, dir: u64) -> Result<()> {
        self.files.call(Request::Sync(Target::Path(&self.nodes.path(dir)?)))?;
        Ok(())
    }

    pub(super) fn fetch_listing(&mut self, dir: u64) -> Result<Vec<Entry>> {
        let asked = Instant::now();
        let listed = self.files.list(&self.nodes.path(dir)?);
        self.nodes.get(dir)?.listing_cost.count_listing(asked.elapsed());
        let entries = listed?;
        self.cache.put_listing(dir, Dated { value: &entries, asked });
        Ok(entries)
    }

    fn all_entries(&mut self, dir: u64) -> Result<Vec<Entry>> {
        let entries = match self.cache.listing(dir) {
            Some(cached) => cached,
            None => self.fetch_listing(dir)?,
        };
        let node = self.nodes.get(dir)?;
        let own = Entry { name: b".".into(), attributes: node.reported };
        let parent = node.names.last().map_or(dir, |name| name.dir);
        let above = Entry { name: b"..".into(), attributes: self.nodes.get(parent)?.reported };
        Ok([own, above].into_iter().chain(entries).collect())
    }

    /// With `with_attributes`, each entry also serves the kernel as a lookup.
    pub(super) fn read_dir(
        &mut self,
        dir: u64,
        request: &abi::TransferIn,
        with_attributes: bool,
    ) -> Result<Vec<u8>> {
        let entries = match self.open_dirs.remove(&request.handle) {
            Some(entries) if request.offset > 0 => entries,
            _ => self.all_entries(dir)?,
        };
        let fixed_length =
            size_of::<abi::Dirent>() + if with_attributes { size_of::<abi::EntryOut>() } else { 0 };
        let first = usize::try_from(request.offset).map_err(|_| Errno::INVAL)?;
        let mut reply = Vec::with_capacity(request.size as usize);
        for (index, Entry { name, attributes }) in entries.iter().enumerate().skip(first) {
            let end = (reply.len() + fixed_length + name.len()).next_multiple_of(size_of::<u64>());
            if end > request.size as usize {
                break;
            }
            if with_attributes {
                // The entry may have changed since the reading began.
                let entry = match self.cache.look_up(dir, name) {
                    Some(found @ Dated { value: Some(_), .. }) => self.enter(Name::new(dir, name), found),
                    _ => abi::EntryOut::default(),
                };
                reply.extend(entry.as_bytes());
            }
            let dirent = abi::Dirent {
                inode: attributes.id,
                next_offset: index as u64 + 1,
                name_length: u32::try_from(name.len()).map_err(|_| Errno::NAMETOOLONG)?,
                file_type: attributes.mode >> TYPE_SHIFT,
            };
            reply.extend(dirent.as_bytes());
            reply.extend(name);
            reply.resize(end, 0);
        }
        self.open_dirs.insert(request.handle, entries);
        Ok(reply)
    }
}
