//! The requests about open files. A file that the server has forgotten is opened again, by its name.

use std::time::Instant;

use rustix::fs::OFlags;

use super::abi;
use super::cache::Dated;
use super::file_system::{FileSystem, unlinked_path};
use super::nodes::Name;
use crate::files::{Contents, Located, MAX_REOPENINGS, copy};
use crate::protocol::{Access, Attributes, Handle, Reply, Request, Target};
use crate::{Errno, Files, Result};

/// A larger file that is removed while open is not copied. It lasts only as long as its server.
const MAX_UNLINKED_BYTES: u64 = 256 << 20;

pub(super) struct OpenFile {
    pub node: u64,
    pub access: Access,
    /// Whether the handle is one of the folder of unlinked files.
    pub is_unlinked: bool,
}

fn access_of(flags: u32) -> Access {
    let flags = OFlags::from_bits_retain(flags);
    if flags.contains(OFlags::TRUNC) {
        Access::Truncate
    } else if flags.intersects(OFlags::WRONLY | OFlags::RDWR) {
        Access::Write
    } else {
        Access::Read
    }
}

fn has_same_data(one: &Attributes, other: &Attributes) -> bool {
    one.size == other.size && one.modified == other.modified && one.changed == other.changed
}

impl FileSystem {
    /// Opens `handle` on the server. It need not be known yet.
    pub(super) fn open_as(&mut self, handle: Handle, node: u64, access: Access) -> Result<Attributes> {
        let is_unlinked = self.nodes.get(node)?.is_unlinked;
        let opened = self.call_by_path(node, |path| Request::Open { path, handle, access });
        // Another file may have been opened.
        let attributes = opened.inspect_err(|_| _ = self.files.call(Request::Close(handle)))?;
        let access = if access == Access::Truncate { Access::Write } else { access };
        self.open_files.insert(handle, OpenFile { node, access, is_unlinked });
        Ok(attributes.value)
    }

    /// Fails with `EBADF` if the server has forgotten the handle.
    pub(super) fn try_handle(&mut self, handle: Handle, request: Request<'_>) -> Result<Reply> {
        let open = self.open_files.get(&handle).ok_or(Errno::BADF)?;
        if open.is_unlinked { self.unlinked.call(request) } else { self.files.call(request) }
    }

    pub(super) fn reopen(&mut self, handle: Handle) -> Result<()> {
        let &OpenFile { node, access, .. } = self.open_files.get(&handle).ok_or(Errno::BADF)?;
        match self.open_as(handle, node, access) {
            Err(Errno::NOENT) => Err(Errno::STALE),
            opened => opened.map(|_| ()),
        }
    }

    fn use_handle(&mut self, handle: Handle, request: Request<'_>) -> Result<Reply> {
        for _ in 0..MAX_REOPENINGS {
            match self.try_handle(handle, request) {
                Err(Errno::BADF) => self.reopen(handle)?,
                outcome => return outcome,
            }
        }
        Err(Errno::BADF)
    }

    /// Makes a request that the file's attributes answer.
    pub(super) fn call_on_handle(
        &mut self,
        handle: Handle,
        request: Request<'_>,
    ) -> Result<Dated<Attributes>> {
        let asked = Instant::now();
        let value = self.use_handle(handle, request)?.into_attributes()?;
        let node = self.open_files.get(&handle).ok_or(Errno::BADF)?.node;
        self.accept(node, Dated { value, asked })
    }

    /// An open always sees what was written before it, whatever the caches hold.
    pub(super) fn open(&mut self, number: u64, flags: u32) -> Result<abi::OpenOut> {
        let handle = self.new_handle();
        let attributes = self.open_as(handle, number, access_of(flags))?;
        let node = self.nodes.get(number)?;
        node.handles.push(handle);
        if !has_same_data(&node.reported, &attributes) {
            self.stale_nodes.push(number);
        }
        let is_unchanged =
            node.when_opened.replace(attributes).is_some_and(|last| has_same_data(&last, &attributes));
        Ok(abi::OpenOut { handle, flags: if is_unchanged { abi::OPEN_KEEP_CACHE } else { 0 }, padding: 0 })
    }

    pub(super) fn create(
        &mut self,
        dir: u64,
        name: &[u8],
        request: &abi::CreateIn,
    ) -> Result<(abi::EntryOut, abi::OpenOut)> {
        let handle = self.new_handle();
        let path = &self.path_in(dir, name)?;
        let entry = match self.make(dir, name, Request::Create { path, handle, mode: request.mode }) {
            Err(Errno::EXIST) if !OFlags::from_bits_retain(request.flags).contains(OFlags::EXCL) => {
                return self.open_existing(dir, name, request.flags);
            }
            made => made?,
        };
        self.nodes.get(entry.node)?.handles.push(handle);
        self.open_files
            .insert(handle, OpenFile { node: entry.node, access: Access::Write, is_unlinked: false });
        Ok((entry, abi::OpenOut { handle, ..Default::default() }))
    }

    /// Someone else has made the file since the kernel last looked.
    fn open_existing(&mut self, dir: u64, name: &[u8], flags: u32) -> Result<(abi::EntryOut, abi::OpenOut)> {
        let found = self.fetch_entry(dir, name)?;
        match found.value {
            // It is hidden, or has gone again.
            None => return Err(Errno::EXIST),
            Some(attributes) if !attributes.file_type().is_file() => return Err(Errno::STALE),
            Some(_) => {}
        }
        let mut entry = self.enter(Name::new(dir, name), found);
        // The open may change the size.
        entry.attr_valid_nanos = 0;
        let opened = self.open(entry.node, flags).inspect_err(|_| self.forget(entry.node, 1))?;
        Ok((entry, opened))
    }

    pub(super) fn close(&mut self, handle: Handle) -> Option<OpenFile> {
        let _ = self.try_handle(handle, Request::Close(handle));
        self.open_files.remove(&handle)
    }

    pub(super) fn release(&mut self, handle: Handle) {
        self.release_locks_through(handle);
        if let Some(open) = self.close(handle)
            && let Ok(node) = self.nodes.get(open.node)
        {
            node.handles.retain(|&other| other != handle);
        }
    }

    pub(super) fn read(&mut self, request: &abi::TransferIn) -> Result<Vec<u8>> {
        let &abi::TransferIn { handle, offset, size, .. } = request;
        self.use_handle(handle, Request::Read { handle, offset, length: size })?.into_bytes()
    }

    pub(super) fn write(&mut self, request: &abi::TransferIn, bytes: &[u8]) -> Result<abi::WriteOut> {
        let &abi::TransferIn { handle, offset, size, flags, open_flags, .. } = request;
        // Only the server knows where the file ends, if others write to it too.
        let appends =
            OFlags::from_bits_retain(open_flags).contains(OFlags::APPEND) && flags & abi::WRITE_CACHE == 0;
        self.call_on_handle(handle, Request::Write { handle, offset: (!appends).then_some(offset), bytes })?;
        Ok(abi::WriteOut { size, padding: 0 })
    }

    pub(super) fn allocate(&mut self, request: &abi::FallocateIn) -> Result<()> {
        let &abi::FallocateIn { handle, offset, length, flags, .. } = request;
        self.call_on_handle(handle, Request::Allocate { handle, flags, offset, length })?;
        Ok(())
    }

    pub(super) fn seek(&mut self, request: &abi::LseekIn) -> Result<u64> {
        let &abi::LseekIn { handle, offset, whence, .. } = request;
        match self.use_handle(handle, Request::Seek { handle, offset, to_hole: whence == libc::SEEK_HOLE })? {
            Reply::Offset(found) => Ok(found),
            _ => Err(Errno::PROTO),
        }
    }

    pub(super) fn sync(&mut self, handle: Handle) -> Result<()> {
        self.use_handle(handle, Request::Sync(Target::Handle(handle)))?;
        Ok(())
    }

    /// Once its last name has gone, no new server could open the file again. So the guest takes a copy beforehand.
    pub(super) fn copy_to_unlinked(&mut self, node: u64) -> Result<()> {
        let attributes = self.call_by_path(node, |path| Request::Stat(Target::Path(path)))?.value;
        if attributes.size > MAX_UNLINKED_BYTES {
            return Err(Errno::FBIG);
        }
        let from = Located { files: &mut *self.files, path: &self.nodes.path(node)? };
        let to = Located { files: &mut self.unlinked, path: &unlinked_path(node) };
        copy(from, &attributes, to, Contents::Whole).inspect_err(|_| self.drop_unlinked_copy(node))
    }

    pub(super) fn drop_unlinked_copy(&mut self, node: u64) {
        let _ = self.unlinked.call(Request::Remove { path: &unlinked_path(node), is_dir: false });
    }

    /// The next use of each of the node's handles opens the copy.
    pub(super) fn switch_to_unlinked(&mut self, number: u64) -> Result<()> {
        let node = self.nodes.get(number)?;
        node.is_unlinked = true;
        for &handle in &node.handles {
            let _ = self.files.call(Request::Close(handle));
        }
        Ok(())
    }
}
