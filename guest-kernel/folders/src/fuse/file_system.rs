//! The file system's state, and the requests about names and attributes.

use std::collections::BTreeMap;
use std::time::Instant;

use super::abi::{self, ROOT, set};
use super::cache::{Cache, Dated};
use super::locks::Locks;
use super::nodes::{Name, Nodes};
use super::open_files::OpenFile;
use super::{Owner, PAGE_BYTES, Settings};
use crate::protocol::{Attributes, Change, Entry, Handle, IfExists, NewTime, Reply, Request, Target, Time};
use crate::{Errno, Files, Folder, Result, path};

/// Programs size their buffers by this, and each write is a request to the host.
const PREFERRED_TRANSFER_BYTES: u32 = 128 << 10;
const MAX_NAME: u32 = 255;

pub(super) struct FileSystem {
    pub files: Box<dyn Files>,
    /// Holds each file that was removed while open, under its node's number.
    pub unlinked: Folder,
    owner: Owner,
    pub nodes: Nodes,
    pub cache: Cache,
    pub open_files: BTreeMap<Handle, OpenFile>,
    /// What each open directory held when its reading began.
    pub open_dirs: BTreeMap<Handle, Vec<Entry>>,
    last_handle: Handle,
    pub locks: Locks,
    /// The nodes whose attributes the kernel must forget before it gets the next reply.
    pub stale_nodes: Vec<u64>,
}

/// The name of a node's file in the folder of unlinked files.
pub(super) fn unlinked_path(node: u64) -> Vec<u8> {
    node.to_string().into_bytes()
}

impl FileSystem {
    pub(super) fn new(Settings { files, unlinked, owner, .. }: Settings) -> Self {
        Self {
            files,
            unlinked,
            owner,
            nodes: Nodes::new(),
            cache: Cache::new(),
            open_files: BTreeMap::new(),
            open_dirs: BTreeMap::new(),
            last_handle: 0,
            locks: Locks::default(),
            stale_nodes: Vec::new(),
        }
    }

    pub(super) fn new_handle(&mut self) -> Handle {
        self.last_handle += 1;
        self.last_handle
    }

    pub(super) fn path_in(&self, dir: u64, name: &[u8]) -> Result<Vec<u8>> {
        Ok(path::join(&self.nodes.path(dir)?, name))
    }

    /// Makes a request that the node's attributes answer, by the node's path.
    pub(super) fn call_by_path(
        &mut self,
        node: u64,
        request: impl Fn(&[u8]) -> Request<'_>,
    ) -> Result<Dated<Attributes>> {
        let asked = Instant::now();
        let reply = if self.nodes.get(node)?.is_unlinked {
            self.unlinked.call(request(&unlinked_path(node)))
        } else {
            self.files.call(request(&self.nodes.path(node)?))
        };
        match reply.and_then(Reply::into_attributes) {
            Ok(value) => self.accept(node, Dated { value, asked }),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Err(self.lose_track(node)),
            Err(error) => Err(error),
        }
    }

    /// Checks that the attributes are the node's, and remembers them.
    pub(super) fn accept(
        &mut self,
        number: u64,
        mut attributes: Dated<Attributes>,
    ) -> Result<Dated<Attributes>> {
        let node = self.nodes.get(number)?;
        if node.is_unlinked {
            return Ok(attributes.with(Attributes { id: node.reported.id, links: 0, ..attributes.value }));
        }
        if number == ROOT {
            // An editor replaces a file that is mounted by itself, and the mount goes on with the new file.
            node.reported.id = attributes.value.id;
            attributes.value.links = attributes.value.links.max(1);
        } else if attributes.value.id != node.reported.id
            || attributes.value.file_type() != node.reported.file_type()
        {
            return Err(self.lose_track(number));
        }
        self.cache.put(attributes);
        Ok(attributes)
    }

    /// The host has moved or replaced the node's file. The error makes the kernel look the path up again.
    fn lose_track(&mut self, node: u64) -> Errno {
        if let Ok(node) = self.nodes.get(node) {
            for name in &node.names {
                self.cache.drop_listing(name.dir);
            }
        }
        Errno::STALE
    }

    fn describe(&self, attributes: &Attributes) -> abi::Attr {
        abi::Attr {
            inode: attributes.id,
            size: attributes.size,
            blocks: attributes.blocks,
            atime: attributes.accessed.seconds,
            mtime: attributes.modified.seconds,
            ctime: attributes.changed.seconds,
            atime_nanos: attributes.accessed.nanos,
            mtime_nanos: attributes.modified.nanos,
            ctime_nanos: attributes.changed.nanos,
            mode: attributes.mode,
            links: attributes.links,
            uid: self.owner.uid,
            gid: self.owner.gid,
            block_size: PREFERRED_TRANSFER_BYTES,
            ..Default::default()
        }
    }

    /// The kernel's entry for a name, which counts as a reference. Node 0 says that there is no such file.
    pub(super) fn enter(&mut self, name: Name, found: Dated<Option<Attributes>>) -> abi::EntryOut {
        let nanos = found.validity().subsec_nanos();
        let mut entry =
            abi::EntryOut { entry_valid_nanos: nanos, attr_valid_nanos: nanos, ..Default::default() };
        match found.value {
            Some(attributes) => {
                entry.node = self.nodes.enter(name, attributes);
                entry.attr = self.describe(&attributes);
            }
            None => _ = self.nodes.take_name(&name),
        }
        entry
    }

    pub(super) fn look_up(&mut self, dir: u64, name: &[u8]) -> Result<abi::EntryOut> {
        let node = self.nodes.get(dir)?;
        if !self.cache.has_listing(dir) && node.listing_cost.is_listing_due(&node.reported) {
            // A directory may be closed to listing, and still let its entries be found.
            let _ = self.fetch_listing(dir);
        }
        let found = match self.cache.look_up(dir, name) {
            Some(cached) => {
                self.nodes.get(dir)?.listing_cost.count_hit();
                cached
            }
            None => self.fetch_entry(dir, name)?,
        };
        Ok(self.enter(Name::new(dir, name), found))
    }

    pub(super) fn fetch_entry(&mut self, dir: u64, name: &[u8]) -> Result<Dated<Option<Attributes>>> {
        let asked = Instant::now();
        let value = self.files.find(&self.path_in(dir, name)?)?;
        self.nodes.get(dir)?.listing_cost.count_lookup(asked.elapsed());
        self.cache.set_name(&Name::new(dir, name), value.map(|found| found.id));
        if let Some(value) = value {
            self.cache.put(Dated { value, asked });
        }
        Ok(Dated { value, asked })
    }

    pub(super) fn forget(&mut self, number: u64, lookups: u64) {
        if self.nodes.forget(number, lookups).is_some_and(|node| node.is_unlinked) {
            let _ = self.unlinked.call(Request::Remove { path: &unlinked_path(number), is_dir: false });
        }
    }

    fn report(&mut self, node: u64, attributes: Dated<Attributes>) -> Result<abi::AttrOut> {
        self.nodes.get(node)?.reported = attributes.value;
        let valid_nanos = attributes.validity().subsec_nanos();
        Ok(abi::AttrOut { valid_nanos, attr: self.describe(&attributes.value), ..Default::default() })
    }

    /// A handle reaches its file whatever has become of the name. A mounted file is whichever has the name.
    fn any_handle(&mut self, node: u64) -> Result<Option<Handle>> {
        Ok(self.nodes.get(node)?.handles.last().copied().filter(|_| node != ROOT))
    }

    pub(super) fn get_attributes(&mut self, number: u64) -> Result<abi::AttrOut> {
        let node = self.nodes.get(number)?;
        let reported = node.reported;
        let has_name = number == ROOT || !node.names.is_empty();
        let is_unlinked = node.is_unlinked;
        let attributes =
            match (self.cache.attributes(reported.id).filter(|_| has_name), self.any_handle(number)?) {
                (Some(cached), _) => cached,
                (None, Some(handle)) => self.call_on_handle(handle, Request::Stat(Target::Handle(handle)))?,
                (None, None) if has_name || is_unlinked => {
                    self.call_by_path(number, |path| Request::Stat(Target::Path(path)))?
                }
                // Such as a removed directory that a process is still in.
                (None, None) => Dated { value: Attributes { links: 0, ..reported }, asked: Instant::now() },
            };
        self.report(number, attributes)
    }

    /// A change of owner succeeds and does nothing, so that `tar` and `cp -a` work for root.
    pub(super) fn set_attributes(&mut self, node: u64, request: &abi::SetattrIn) -> Result<abi::AttrOut> {
        let has = |flag| request.valid & flag != 0;
        let time = |flag, now_flag, seconds, nanos| {
            has(flag).then(|| if has(now_flag) { NewTime::Now } else { NewTime::At(Time { seconds, nanos }) })
        };
        let change = Change {
            mode: has(set::MODE).then_some(request.mode),
            size: has(set::SIZE).then_some(request.size),
            accessed: time(set::ATIME, set::ATIME_NOW, request.atime, request.atime_nanos),
            modified: time(set::MTIME, set::MTIME_NOW, request.mtime, request.mtime_nanos),
        };
        if change == Change::default() {
            return self.get_attributes(node);
        }
        let handle = match change.size {
            _ if has(set::HANDLE) => Some(request.handle),
            // Another handle may not be open for writing.
            Some(_) => None,
            None => self.any_handle(node)?,
        };
        let attributes = match handle {
            Some(handle) => self.call_on_handle(handle, Request::Change(Target::Handle(handle), change))?,
            None => self.call_by_path(node, |path| Request::Change(Target::Path(path), change))?,
        };
        self.report(node, attributes)
    }

    pub(super) fn read_link(&mut self, node: u64) -> Result<Vec<u8>> {
        match self.files.read_link(&self.nodes.path(node)?) {
            Err(Errno::NOENT | Errno::INVAL) => Err(self.lose_track(node)),
            read => read,
        }
    }

    pub(super) fn space(&mut self) -> Result<abi::StatfsOut> {
        let Reply::Space(space) = self.files.call(Request::Space)? else { return Err(Errno::PROTO) };
        let free_blocks = space.free_bytes / u64::from(PAGE_BYTES);
        Ok(abi::StatfsOut {
            blocks: space.total_bytes / u64::from(PAGE_BYTES),
            free_blocks,
            available_blocks: free_blocks,
            files: space.total_files,
            free_files: space.free_files,
            block_size: PAGE_BYTES,
            max_name: MAX_NAME,
            fragment_size: PAGE_BYTES,
            ..Default::default()
        })
    }

    /// `request` makes the entry `name` of `dir`.
    pub(super) fn make(&mut self, dir: u64, name: &[u8], request: Request<'_>) -> Result<abi::EntryOut> {
        let asked = Instant::now();
        let reply = self.files.call(request).inspect_err(|_| self.cache.drop_listing(dir))?;
        let Reply::Made { entry, parent } = reply else { return Err(Errno::PROTO) };
        let name = Name::new(dir, name);
        self.cache.put(Dated { value: parent, asked });
        self.cache.put(Dated { value: entry, asked });
        self.cache.set_name(&name, Some(entry.id));
        let made = self.enter(name, Dated { value: Some(entry), asked });
        if entry.is_dir() {
            self.cache.put_listing(made.node, Dated { value: &[], asked });
        }
        Ok(made)
    }

    pub(super) fn remove(&mut self, dir: u64, name: &[u8], is_dir: bool) -> Result<()> {
        let path = &self.path_in(dir, name)?;
        let name = Name::new(dir, name);
        let asked = Instant::now();
        let parent = self.unlinking(&name, Request::Remove { path, is_dir })?.into_attributes()?;
        self.cache.put(Dated { value: parent, asked });
        Ok(())
    }

    /// Makes a request that takes `name` from the file that has it.
    fn unlinking(&mut self, name: &Name, request: Request<'_>) -> Result<Reply> {
        let Some(number) = self.nodes.named(name) else {
            self.cache.drop_listing(name.dir);
            return self.files.call(request);
        };
        let node = self.nodes.get(number)?;
        let reported = node.reported;
        let is_last_link = node.names.len() == 1 && (reported.links <= 1 || reported.is_dir());
        let is_copied = is_last_link && !node.handles.is_empty() && self.copy_to_unlinked(number).is_ok();
        let reply = self.files.call(request).inspect_err(|_| {
            self.cache.drop_listing(name.dir);
            self.drop_unlinked_copy(number);
        })?;
        self.nodes.take_name(name);
        self.cache.set_name(name, None);
        self.cache.drop_attributes(reported.id);
        self.nodes.get(number)?.reported.links = reported.links.saturating_sub(1);
        if is_last_link {
            self.nodes.free_id(number);
        }
        if is_copied {
            self.switch_to_unlinked(number)?;
        }
        Ok(reply)
    }

    pub(super) fn rename(&mut self, from: &Name, to: &Name, if_exists: IfExists) -> Result<()> {
        let from_path = self.path_in(from.dir, &from.name)?;
        let to_path = self.path_in(to.dir, &to.name)?;
        let request = Request::Rename { from: &from_path, to: &to_path, if_exists };
        let renamed = match self.nodes.named(to) {
            Some(_) if if_exists == IfExists::Replace => self.unlinking(to, request),
            _ => self.files.call(request),
        };
        renamed.inspect_err(|_| {
            self.cache.drop_listing(from.dir);
            self.cache.drop_listing(to.dir);
        })?;
        let moved = self.nodes.take_name(from);
        let exchanged = self.nodes.take_name(to);
        if moved.is_none() {
            self.cache.drop_listing(to.dir);
        }
        for (number, name) in [(moved, to), (exchanged, from)] {
            let id = number.and_then(|number| Some(self.nodes.get(number).ok()?.reported.id));
            self.cache.set_name(name, id);
            if let Some(number) = number {
                self.nodes.give_name(number, name.clone());
            }
        }
        for number in [moved, exchanged, Some(from.dir), Some(to.dir)].into_iter().flatten() {
            self.cache.drop_attributes(self.nodes.get(number)?.reported.id);
        }
        Ok(())
    }
}
