//! What a disk would hold of a folder. It promises no more than POSIX: a sync of a file makes that file's bytes
//! durable, and a sync of a directory makes that directory's entries durable.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fastrand::Rng;

use crate::daemon::ballast::{BALLAST_BYTES, BALLAST_FILE};

const PAGE: usize = 4096;

/// What a power cut does with the changes that were not synced.
#[derive(Clone, Copy, Debug)]
pub(super) enum Unsynced {
    Dropped,
    /// Directories are as they were last seen, but files' bytes are dropped, as with a journal of metadata.
    EntriesKept,
    /// Each entry and each page is kept or dropped by chance.
    SomeKept,
}

/// An index into [`Disk::nodes`].
type NodeId = usize;
type Entries = BTreeMap<OsString, NodeId>;

#[derive(Clone)]
enum Node {
    File {
        durable: Vec<u8>,
        cached: Vec<u8>,
        /// The pages that a failed sync dropped. Linux counts them as clean, so no later sync writes them.
        dropped_pages: BTreeSet<usize>,
    },
    Dir {
        durable: Entries,
        cached: Entries,
    },
}

#[derive(Clone, Default)]
pub(super) struct Disk {
    /// The first is the folder itself.
    nodes: Vec<Node>,
    /// The folder is on tmpfs, which does not reuse an inode's number.
    by_inode: BTreeMap<u64, NodeId>,
}

impl Disk {
    /// A disk on which all that `root` now holds is durable.
    pub(super) fn holding(root: &Path) -> Self {
        let mut disk = Self::default();
        disk.scan(root);
        for node in &mut disk.nodes {
            node.sync();
        }
        disk
    }

    fn node_of(&mut self, metadata: &Metadata) -> NodeId {
        *self.by_inode.entry(metadata.ino()).or_insert_with(|| {
            self.nodes.push(if metadata.is_dir() {
                Node::Dir { durable: Entries::new(), cached: Entries::new() }
            } else {
                Node::File { durable: Vec::new(), cached: Vec::new(), dropped_pages: BTreeSet::new() }
            });
            self.nodes.len() - 1
        })
    }

    /// Notes what one file or directory now holds. Returns `None` if another thread has just removed it.
    fn read(&mut self, path: &Path) -> Option<NodeId> {
        let id = self.node_of(&fs::metadata(path).ok()?);
        let mut entries = Entries::new();
        if let Node::Dir { .. } = self.nodes[id] {
            for entry in fs::read_dir(path).ok()?.flatten() {
                if let Ok(metadata) = entry.metadata() {
                    entries.insert(entry.file_name(), self.node_of(&metadata));
                }
            }
        }
        match &mut self.nodes[id] {
            Node::Dir { cached, .. } => *cached = entries,
            // Its megabytes of zeros would only slow the test.
            Node::File { .. } if path.ends_with(BALLAST_FILE) => {}
            Node::File { cached, .. } => *cached = fs::read(path).ok()?,
        }
        Some(id)
    }

    /// Notes all that is now under `path`, as the page cache has it.
    pub(super) fn scan(&mut self, path: &Path) {
        let Some(id) = self.read(path) else { return };
        if let Node::Dir { cached, .. } = &self.nodes[id] {
            for name in cached.clone().keys() {
                self.scan(&path.join(name));
            }
        }
    }

    pub(super) fn sync(&mut self, path: &Path) {
        let id = self.read(path).expect("the file is open");
        self.nodes[id].sync();
    }

    pub(super) fn fail_sync(&mut self, path: &Path) {
        let id = self.read(path).expect("the file is open");
        if let Node::File { durable, cached, dropped_pages } = &mut self.nodes[id] {
            let pages = 0..cached.len().div_ceil(PAGE);
            dropped_pages.extend(pages.filter(|&index| page(cached, index) != page(durable, index)));
        }
    }

    /// A write makes its pages dirty again.
    pub(super) fn note_write(&mut self, path: &Path, bytes: Range<usize>) {
        let id = self.node_of(&fs::metadata(path).expect("the file is open"));
        if let Node::File { dropped_pages, .. } = &mut self.nodes[id] {
            let pages = bytes.start / PAGE..bytes.end.div_ceil(PAGE);
            dropped_pages.retain(|index| !pages.contains(index));
        }
    }

    /// Loses the page cache, but for what `unsynced` keeps.
    pub(super) fn cut_power(&mut self, unsynced: Unsynced, rng: &mut Rng) {
        for node in &mut self.nodes {
            match (node, unsynced) {
                (Node::File { durable, cached, .. }, Unsynced::Dropped | Unsynced::EntriesKept) => {
                    cached.clone_from(durable);
                }
                (Node::File { durable, cached, dropped_pages }, Unsynced::SomeKept) => {
                    let length = if rng.bool() { cached.len() } else { durable.len() };
                    let is_kept = |index| rng.bool() && !dropped_pages.contains(&index);
                    *cached = overlay(durable, cached, length, is_kept);
                }
                (Node::Dir { durable, cached }, Unsynced::Dropped) => cached.clone_from(durable),
                (Node::Dir { .. }, Unsynced::EntriesKept) => {}
                (Node::Dir { durable, cached }, Unsynced::SomeKept) => *cached = mix(durable, cached, rng),
            }
        }
    }

    /// Replaces all that is in `root` with what the page cache holds.
    pub(super) fn restore(&mut self, root: &Path) {
        fs::remove_dir_all(root).unwrap();
        self.by_inode.clear();
        self.build(0, root, &mut BTreeMap::new());
    }

    /// `built` has a path of each file that exists already, for its other hard links.
    fn build(&mut self, id: NodeId, path: &Path, built: &mut BTreeMap<NodeId, PathBuf>) {
        match (&self.nodes[id], built.get(&id)) {
            (Node::File { .. }, Some(first)) => fs::hard_link(first, path).unwrap(),
            (Node::File { .. }, None) if path.ends_with(BALLAST_FILE) => {
                File::create(path).unwrap().set_len(BALLAST_BYTES.into()).unwrap();
            }
            (Node::File { cached, .. }, None) => {
                fs::write(path, cached).unwrap();
                built.insert(id, path.into());
            }
            (Node::Dir { cached, .. }, _) => {
                fs::create_dir(path).unwrap();
                for (name, child) in cached.clone() {
                    self.build(child, &path.join(name), built);
                }
            }
        }
        self.by_inode.insert(fs::metadata(path).unwrap().ino(), id);
    }
}

impl Node {
    fn sync(&mut self) {
        match self {
            Self::File { durable, cached, dropped_pages } => {
                *durable = overlay(durable, cached, cached.len(), |index| !dropped_pages.contains(&index));
            }
            Self::Dir { durable, cached } => durable.clone_from(cached),
        }
    }
}

/// Short or empty at the end of the file.
fn page(bytes: &[u8], index: usize) -> &[u8] {
    bytes.chunks(PAGE).nth(index).unwrap_or_default()
}

/// A file of `length` bytes: `old`, with the pages of `new` that `is_written` chooses on top.
fn overlay(old: &[u8], new: &[u8], length: usize, mut is_written: impl FnMut(usize) -> bool) -> Vec<u8> {
    let mut bytes = vec![0; old.len().max(new.len())];
    bytes[..old.len()].copy_from_slice(old);
    for (index, page) in new.chunks(PAGE).enumerate() {
        if is_written(index) {
            bytes[index * PAGE..][..page.len()].copy_from_slice(page);
        }
    }
    bytes.truncate(length);
    bytes
}

/// Each name is as it is in `old` or in `new`, by chance.
fn mix(old: &Entries, new: &Entries, rng: &mut Rng) -> Entries {
    let names: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    let mut mixed = Entries::new();
    for name in names {
        let chosen = if rng.bool() { new } else { old };
        if let Some(&id) = chosen.get(name) {
            mixed.insert(name.clone(), id);
        }
    }
    mixed
}
