//! A copy-on-write view of a host's folder. The changes are kept in a folder of the guest's own, the store.
//!
//! The store has two trees. [`CHANGED`] has each file that the guest has changed or made, and [`ORIGINAL`] has what the
//! host had at each such path, at the first change. Their difference is the guest's work.
//!
//! | In `original` | In `changed` | The path |
//! |---|---|---|
//! | No | No | Is the host's, as that is now, unless a directory above it is new or removed |
//! | Yes | No | Was removed |
//! | No | Yes | Is new |
//! | Yes | Yes | Was changed. If both are directories, the host's other entries still show |

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Read;
use std::sync::{Arc, Mutex, PoisonError};

use crate::files::{Contents, Located, copy};
use crate::protocol::{Access, Attributes, Change, Entry, Handle, IfExists, NewTime, Reply, Request, Target};
use crate::{Errno, Files, Folder, Result, path};

pub const CHANGED: &[u8] = b"changed";
pub const ORIGINAL: &[u8] = b"original";
/// Of a larger original, only the size, the mode and the times are kept.
pub const MAX_ORIGINAL_BYTES: u64 = 16 << 20;

// Copies wait under these names until they are whole.
const STAGED_CHANGED: &[u8] = b"staged-changed";
const STAGED_ORIGINAL: &[u8] = b"staged-original";
/// Marks the id of a file that the guest made, to keep it apart from the host's ids. JavaScript's numbers still hold it.
const NEW_FILE: u64 = 1 << 52;

#[derive(Clone, Copy, PartialEq)]
enum Layer {
    Host,
    Store,
}

/// A file of the host's that is open for reading.
struct HostHandle {
    /// `None` once the guest has removed the file.
    path: Option<Vec<u8>>,
    id: u64,
}

pub struct Cow {
    host: Box<dyn Files>,
    store: Folder,
    host_handles: BTreeMap<Handle, HostHandle>,
    /// The id in the store of each file that is open there.
    store_handles: BTreeMap<Handle, u64>,
    /// The id that each copy took over from the host's file, by the copy's id in the store.
    inherited_ids: BTreeMap<u64, u64>,
    /// Every id that a copy has ever had. The host may give such an id to another file.
    taken_ids: BTreeSet<u64>,
    /// The directory in which an entry was last made, if nothing of the host's shows in it.
    new_dir: Option<Vec<u8>>,
}

fn changed(path: &[u8]) -> Vec<u8> {
    path::join(CHANGED, path)
}

fn original(path: &[u8]) -> Vec<u8> {
    path::join(ORIGINAL, path)
}

fn parent(path: &[u8]) -> Result<&[u8]> {
    path::split(path).map(|(dir, _)| dir).ok_or(Errno::BUSY)
}

impl Cow {
    pub fn new(host: Box<dyn Files>, store: Folder) -> Self {
        Self {
            host,
            store,
            host_handles: BTreeMap::new(),
            store_handles: BTreeMap::new(),
            inherited_ids: BTreeMap::new(),
            taken_ids: BTreeSet::new(),
            new_dir: None,
        }
    }

    /// Takes what the host now has at `path` for the original, as when the change there has been applied.
    pub fn rebase(&mut self, path: &[u8]) -> Result<()> {
        self.new_dir = None;
        let path_of_original = original(path);
        let old = self.store.find(&path_of_original)?;
        let new = self.host.find(path)?;
        if let Some(new) = new
            && new.is_dir()
            && old.is_some_and(|old| old.is_dir())
        {
            let change = Change { mode: Some(new.mode), ..Change::default() };
            self.store.call(Request::Change(Target::Path(&path_of_original), change))?;
            return Ok(());
        }
        if let Some(new) = &new {
            self.stage_original(path, new)?;
        }
        if let Some(old) = old {
            self.store.call(Request::Remove { path: &path_of_original, is_dir: old.is_dir() })?;
        }
        if new.is_some() {
            self.commit(STAGED_ORIGINAL, &path_of_original)?;
        }
        if self.is_copy_needless(path)? {
            for path in [&path_of_original, &changed(path)] {
                self.store.call(Request::Remove { path, is_dir: false })?;
            }
        }
        Ok(())
    }

    /// Whether the guest's file is the same as its original and is not in use, so that the host's can show again.
    fn is_copy_needless(&mut self, path: &[u8]) -> Result<bool> {
        let (Some(old), Some(new)) = (self.store.find(&original(path))?, self.store.find(&changed(path))?)
        else {
            return Ok(false);
        };
        let is_in_use = new.links > 1 || self.store_handles.values().any(|&id| id == new.id);
        if is_in_use
            || path.is_empty()
            || !new.file_type().is_file()
            || (old.mode, old.size) != (new.mode, new.size)
        {
            return Ok(false);
        }
        if new.size > MAX_ORIGINAL_BYTES {
            return Ok(old.modified == new.modified);
        }
        let [old, new] = [original(path), changed(path)].map(|path| {
            let mut bytes = Vec::new();
            self.store.open_to_read(&path).ok()?.read_to_end(&mut bytes).ok().map(|_| bytes)
        });
        Ok(old.is_some() && old == new)
    }

    /// Which side answers for `path`. Fails if the guest's changes rule the path out.
    fn layer(&mut self, path: &[u8]) -> Result<Layer> {
        for ancestor in path::ancestors(path) {
            let is_path = ancestor.len() == path.len();
            let new = self.store.find(&changed(ancestor))?;
            if is_path && new.is_some() {
                return Ok(Layer::Store);
            }
            match (self.store.find(&original(ancestor))?, new) {
                (None, None) => {}
                (Some(old), Some(new)) if old.is_dir() && new.is_dir() => break,
                (_, Some(new)) if !new.is_dir() => return Err(Errno::NOTDIR),
                _ => return Err(Errno::NOENT),
            }
        }
        Ok(Layer::Host)
    }

    /// The host's hard links become separate files, as a change through one name is not found under the others.
    fn describe_hosts(&self, path: &[u8], mut attributes: Attributes) -> Attributes {
        let rehash = |id| BuildHasherDefault::<DefaultHasher>::default().hash_one((path, id)) & !NEW_FILE;
        attributes.id &= !NEW_FILE;
        if attributes.links > 1 && !attributes.is_dir() {
            attributes.id = rehash(attributes.id);
            attributes.links = 1;
        }
        while self.taken_ids.contains(&attributes.id) {
            attributes.id = rehash(attributes.id);
        }
        attributes
    }

    fn describe_stored(&self, mut attributes: Attributes) -> Attributes {
        attributes.id = self.inherited_ids.get(&attributes.id).copied().unwrap_or(attributes.id | NEW_FILE);
        if attributes.is_dir() {
            // The count would leave out the host's directories. To programs, 1 means that it is not known.
            attributes.links = 1;
        }
        attributes
    }

    fn call_store(&mut self, request: Request<'_>) -> Result<Reply> {
        let reply = self.store.call(request)?;
        match (request, &reply) {
            (Request::Open { handle, .. }, Reply::Attributes(file))
            | (Request::Create { handle, .. }, Reply::Made { entry: file, .. }) => {
                _ = self.store_handles.insert(handle, file.id)
            }
            (Request::Close(handle), _) => _ = self.store_handles.remove(&handle),
            _ => {}
        }
        Ok(match reply {
            Reply::Attributes(attributes) => Reply::Attributes(self.describe_stored(attributes)),
            Reply::Made { entry, parent } => {
                if !matches!(request, Request::Link { .. }) {
                    // The store may have reused the inode of a copy.
                    self.inherited_ids.remove(&entry.id);
                }
                Reply::Made { entry: self.describe_stored(entry), parent: self.describe_stored(parent) }
            }
            other => other,
        })
    }

    /// Makes a request that changes nothing, on the side that answers for `path`.
    fn read_from_layer(&mut self, path: &[u8], request: impl Fn(&[u8]) -> Request<'_>) -> Result<Reply> {
        if self.is_in_new_dir(path) || self.layer(path)? == Layer::Store {
            return self.call_store(request(&changed(path)));
        }
        Ok(match self.host.call(request(path))? {
            Reply::Attributes(attributes) => Reply::Attributes(self.describe_hosts(path, attributes)),
            other => other,
        })
    }

    fn list_both(&mut self, path: &[u8]) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let mut covered = BTreeSet::new();
        let layer = self.layer(path)?;
        if layer == Layer::Store {
            for Entry { name, attributes } in self.store.list(&changed(path))? {
                covered.insert(name.clone());
                entries.push(Entry { name, attributes: self.describe_stored(attributes) });
            }
            if !self.store.find(&original(path))?.is_some_and(|old| old.is_dir()) {
                return Ok(entries);
            }
            covered.extend(self.store.list(&original(path))?.into_iter().map(|entry| entry.name));
        }
        let hosts = match self.host.list(path) {
            // The guest's changes outlast the host's directory.
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) if layer == Layer::Store => Vec::new(),
            listed => listed?,
        };
        for Entry { name, attributes } in hosts {
            if !covered.contains(&name) {
                let attributes = self.describe_hosts(&path::join(path, &name), attributes);
                entries.push(Entry { name, attributes });
            }
        }
        Ok(entries)
    }

    /// Removes what a copy that failed has left.
    fn clear(&mut self, staged: &[u8]) -> Result<()> {
        if let Some(left) = self.store.find(staged)? {
            self.store.call(Request::Remove { path: staged, is_dir: left.is_dir() })?;
        }
        Ok(())
    }

    fn stage(
        &mut self,
        path: &[u8],
        attributes: &Attributes,
        staged: &[u8],
        contents: Contents,
    ) -> Result<()> {
        self.clear(staged)?;
        let from = Located { files: &mut *self.host, path };
        let copied = copy(from, attributes, Located { files: &mut self.store, path: staged }, contents);
        // On a full disk, this gives the room back.
        copied.inspect_err(|_| _ = self.clear(staged))
    }

    fn stage_original(&mut self, path: &[u8], attributes: &Attributes) -> Result<()> {
        let contents = if attributes.size > MAX_ORIGINAL_BYTES { Contents::Blank } else { Contents::Whole };
        self.stage(path, attributes, STAGED_ORIGINAL, contents)
    }

    fn commit(&mut self, staged: &[u8], to: &[u8]) -> Result<()> {
        self.store.call(Request::Rename { from: staged, to, if_exists: IfExists::Replace })?;
        Ok(())
    }

    /// Brings `path` into the store, with the directories above it.
    fn copy_up(&mut self, path: &[u8], contents: Contents) -> Result<()> {
        let mut missing = Vec::new();
        for ancestor in path::ancestors(path) {
            if self.layer(ancestor)? == Layer::Store {
                break;
            }
            missing.push(ancestor);
        }
        for ancestor in missing.into_iter().rev() {
            // A file may stand where the request expects a directory, and must stay whole.
            self.copy_up_one(ancestor, if ancestor == path { contents } else { Contents::Whole })?;
        }
        Ok(())
    }

    fn copy_up_one(&mut self, path: &[u8], contents: Contents) -> Result<()> {
        let attributes = self.host.stat(path)?;
        self.stage_original(path, &attributes)?;
        self.stage(path, &attributes, STAGED_CHANGED, contents)?;
        let id = self.describe_hosts(path, attributes).id;
        let id_in_store = self.store.stat(STAGED_CHANGED)?.id;
        // In this order, as an original alone would mean that the file was removed.
        self.commit(STAGED_CHANGED, &changed(path))?;
        if let Err(error) = self.commit(STAGED_ORIGINAL, &original(path)) {
            self.clear(&changed(path))?;
            return Err(error);
        }
        self.inherited_ids.insert(id_in_store, id);
        self.taken_ids.insert(id);
        // Their next use opens the copy.
        let outdated: Vec<_> = self.host_handles.extract_if(.., |_, open| open.id == id).collect();
        for (handle, _) in outdated {
            self.host.call(Request::Close(handle))?;
        }
        Ok(())
    }

    fn copy_up_tree(&mut self, top: &[u8]) -> Result<()> {
        self.copy_up(top, Contents::Whole)?;
        let mut waiting = Vec::new();
        if self.stat(top)?.is_dir() {
            waiting.push(top.to_vec());
        }
        while let Some(dir) = waiting.pop() {
            // A new directory has nothing of the host's below it.
            if self.store.find(&original(&dir))?.is_none() {
                continue;
            }
            for entry in self.list_both(&dir)? {
                let path = path::join(&dir, &entry.name);
                self.copy_up(&path, Contents::Whole)?;
                if entry.attributes.is_dir() {
                    waiting.push(path);
                }
            }
        }
        Ok(())
    }

    /// Returns the path in the store at which the new entry is to be made.
    fn prepare_to_make(&mut self, path: &[u8]) -> Result<Vec<u8>> {
        if self.is_in_new_dir(path) {
            return Ok(changed(path));
        }
        match self.stat(path) {
            Ok(_) => return Err(Errno::EXIST),
            Err(Errno::NOENT) => {}
            Err(error) => return Err(error),
        }
        let dir = parent(path)?;
        self.copy_up(dir, Contents::Whole)?;
        self.new_dir = self.store.find(&original(dir))?.is_none().then(|| dir.into());
        Ok(changed(path))
    }

    fn is_in_new_dir(&self, path: &[u8]) -> bool {
        parent(path).is_ok_and(|dir| self.new_dir.as_deref() == Some(dir))
    }

    /// Checks that `path` may make way for, or be removed as, a directory or another kind of file.
    /// Returns whether it is the host's, in which case its original is staged.
    fn prepare_to_remove(&mut self, path: &[u8], is_dir: bool) -> Result<bool> {
        match (self.stat(path)?.is_dir(), is_dir) {
            (true, false) => return Err(Errno::ISDIR),
            (false, true) => return Err(Errno::NOTDIR),
            (true, true) if !self.list_both(path)?.is_empty() => return Err(Errno::NOTEMPTY),
            _ => {}
        }
        if self.layer(path)? == Layer::Store {
            return Ok(false);
        }
        self.copy_up(parent(path)?, Contents::Whole)?;
        let attributes = self.host.stat(path)?;
        self.stage_original(path, &attributes)?;
        Ok(true)
    }

    fn hide_hosts(&mut self, path: &[u8]) -> Result<()> {
        self.commit(STAGED_ORIGINAL, &original(path))?;
        for open in self.host_handles.values_mut() {
            open.path.take_if(|open_path| open_path == path);
        }
        Ok(())
    }

    fn remove(&mut self, path: &[u8], is_dir: bool) -> Result<Reply> {
        self.new_dir = None;
        let dir = parent(path)?;
        if !self.prepare_to_remove(path, is_dir)? {
            return self.call_store(Request::Remove { path: &changed(path), is_dir });
        }
        self.hide_hosts(path)?;
        let change = Change { modified: Some(NewTime::Now), ..Change::default() };
        self.call_store(Request::Change(Target::Path(&changed(dir)), change))
    }

    fn rename(&mut self, from: &[u8], to: &[u8], if_exists: IfExists) -> Result<Reply> {
        self.new_dir = None;
        parent(from)?;
        let source = self.stat(from)?;
        let target = self.find(to)?;
        if target.is_some() && if_exists == IfExists::Refuse {
            return Err(Errno::EXIST);
        }
        if target.is_some_and(|target| target.id == source.id) {
            return Ok(Reply::Done);
        }
        self.copy_up(parent(to)?, Contents::Whole)?;
        self.copy_up_tree(from)?;
        let mut replaces_hosts = false;
        if if_exists == IfExists::Exchange {
            self.copy_up_tree(to)?;
        } else if target.is_some() {
            replaces_hosts = self.prepare_to_remove(to, source.is_dir())?;
        }
        self.store.call(Request::Rename { from: &changed(from), to: &changed(to), if_exists })?;
        if replaces_hosts {
            self.hide_hosts(to)?;
        }
        Ok(Reply::Done)
    }

    fn open(&mut self, path: &[u8], handle: Handle, access: Access) -> Result<Reply> {
        match access {
            Access::Read if self.layer(path)? == Layer::Host => {
                let opened = self.host.call(Request::Open { path, handle, access })?.into_attributes()?;
                let attributes = self.describe_hosts(path, opened);
                self.host_handles.insert(handle, HostHandle { path: Some(path.into()), id: attributes.id });
                return Ok(Reply::Attributes(attributes));
            }
            Access::Read => {}
            Access::Write => self.copy_up(path, Contents::Whole)?,
            Access::Truncate => self.copy_up(path, Contents::Blank)?,
        }
        self.call_store(Request::Open { path: &changed(path), handle, access })
    }

    fn call_on_handle(&mut self, handle: Handle, request: Request<'_>) -> Result<Reply> {
        let Some(HostHandle { path, id }) = self.host_handles.get(&handle) else {
            return self.call_store(request);
        };
        let id = *id;
        match request {
            Request::Change(_, change) => {
                let path = path.clone().ok_or(Errno::NOENT)?;
                self.call(Request::Change(Target::Path(&path), change))
            }
            Request::Sync(_) => Ok(Reply::Done),
            Request::Close(_) => {
                self.host_handles.remove(&handle);
                self.host.call(request)
            }
            _ => Ok(match self.host.call(request)? {
                Reply::Attributes(attributes) => Reply::Attributes(Attributes { id, links: 1, ..attributes }),
                other => other,
            }),
        }
    }
}

impl Files for Cow {
    fn call(&mut self, request: Request<'_>) -> Result<Reply> {
        match request {
            Request::Stat(Target::Path(path)) => {
                self.read_from_layer(path, |path| Request::Stat(Target::Path(path)))
            }
            Request::ReadLink { path } => self.read_from_layer(path, |path| Request::ReadLink { path }),
            Request::Sync(Target::Path(path)) if self.layer(path)? == Layer::Host => Ok(Reply::Done),
            Request::Sync(Target::Path(path)) => self.store.call(Request::Sync(Target::Path(&changed(path)))),
            Request::List { path, .. } => Ok(Reply::Listing { entries: self.list_both(path)?, next: None }),
            Request::Open { path, handle, access } => self.open(path, handle, access),
            Request::Create { path, handle, mode } => {
                let path = &self.prepare_to_make(path)?;
                self.call_store(Request::Create { path, handle, mode })
            }
            Request::Make { path, mode } => {
                let path = &self.prepare_to_make(path)?;
                self.call_store(Request::Make { path, mode })
            }
            Request::Symlink { path, target } => {
                let path = &self.prepare_to_make(path)?;
                self.call_store(Request::Symlink { path, target })
            }
            Request::Link { from, path } => {
                self.copy_up(from, Contents::Whole)?;
                let path = &self.prepare_to_make(path)?;
                self.call_store(Request::Link { from: &changed(from), path })
            }
            Request::Remove { path, is_dir } => self.remove(path, is_dir),
            Request::Rename { from, to, if_exists } => self.rename(from, to, if_exists),
            Request::Change(Target::Path(path), change) => {
                self.copy_up(path, if change.size == Some(0) { Contents::Blank } else { Contents::Whole })?;
                self.call_store(Request::Change(Target::Path(&changed(path)), change))
            }
            Request::Space => self.store.call(request),
            Request::Stat(Target::Handle(handle))
            | Request::Sync(Target::Handle(handle))
            | Request::Change(Target::Handle(handle), _)
            | Request::Close(handle)
            | Request::Read { handle, .. }
            | Request::Write { handle, .. }
            | Request::Allocate { handle, .. }
            | Request::Seek { handle, .. } => self.call_on_handle(handle, request),
            // No other sandbox has these files, so the guest's kernel keeps the locks.
            Request::Lock(..) | Request::TestLock(..) => Err(Errno::NOLCK),
        }
    }
}

/// The file system uses the view, while the host may ask for a [`rebase`](Cow::rebase) on another thread.
impl Files for Arc<Mutex<Cow>> {
    fn call(&mut self, request: Request<'_>) -> Result<Reply> {
        self.lock().unwrap_or_else(PoisonError::into_inner).call(request)
    }
}
