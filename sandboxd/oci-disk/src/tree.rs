//! The files of an image, merged from its layers. Their bytes are already on the disk.

use std::collections::BTreeMap;

use crate::entries::MAX_NAME;
use crate::ext4::Content;
use crate::{Result, refuse};

pub(crate) const ROOT: usize = 0;
const MAX_ENTRIES: usize = 2_000_000;
const MAX_SYMLINK_BYTES: usize = 256 << 20;
/// Names looked up for a whole image, which symlinks could otherwise multiply.
const MAX_STEPS: usize = 200_000_000;
/// Symlinks followed for one path, as in Linux.
const MAX_HOPS: usize = 40;

#[derive(Clone, Copy)]
pub(crate) struct Attributes {
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub time: Timestamp,
    /// The block that holds the extended attributes.
    pub xattr_block: Option<u32>,
}

/// Since 1970.
#[derive(Clone, Copy, Default)]
pub(crate) struct Timestamp {
    pub seconds: i64,
    pub nanoseconds: u32,
}

#[derive(Clone, Copy)]
pub(crate) struct Device {
    pub major: u32,
    pub minor: u32,
}

pub(crate) struct Node {
    pub attributes: Attributes,
    pub body: Body,
}

impl Node {
    pub(crate) fn is_dir(&self) -> bool {
        matches!(self.body, Body::Dir(_))
    }
}

pub(crate) enum Body {
    Dir(BTreeMap<Vec<u8>, Child>),
    File(Content),
    Symlink(Vec<u8>),
    Char(Device),
    Block(Device),
    Fifo,
}

#[derive(Clone, Copy)]
pub(crate) struct Child {
    pub node: usize,
    /// The last layer that had this entry, or something under it. A whiteout spares its own layer.
    layer: usize,
}

/// A node that nothing names any more stays in the list.
pub(crate) struct Tree {
    pub nodes: Vec<Node>,
    layer: usize,
    entries: usize,
    steps: usize,
    symlink_bytes: usize,
}

/// What a walk does when a directory on its path does not exist.
#[derive(Clone, Copy, PartialEq)]
enum IfMissing {
    Create,
    Stop,
}

/// A directory that a layer uses, but does not list.
fn implied_dir() -> Node {
    let attributes =
        Attributes { mode: 0o755, uid: 0, gid: 0, time: Timestamp::default(), xattr_block: None };
    Node { attributes, body: Body::Dir(BTreeMap::new()) }
}

impl Tree {
    pub(crate) fn new() -> Self {
        Self { nodes: vec![implied_dir()], layer: 0, entries: 0, steps: 0, symlink_bytes: 0 }
    }

    pub(crate) fn begin_layer(&mut self) {
        self.layer += 1;
    }

    /// A directory keeps its entries when another directory replaces it.
    pub(crate) fn add(&mut self, path: &[&[u8]], node: Node) -> Result<()> {
        let Some((name, parent)) = path.split_last() else {
            if !node.is_dir() {
                return refuse("the root must be a directory");
            }
            self.nodes[ROOT].attributes = node.attributes;
            return Ok(());
        };
        if let Body::Symlink(target) = &node.body {
            self.symlink_bytes += target.len();
        }
        let parent = self.make_dir(parent)?;
        let index = match self.child(parent, name) {
            Some(old) if self.nodes[old].is_dir() && node.is_dir() => {
                self.nodes[old].attributes = node.attributes;
                old
            }
            _ => self.push(node),
        };
        self.set_entry(parent, name, index)
    }

    /// Makes `path` a hard link to `target`.
    pub(crate) fn link(&mut self, path: &[&[u8]], target: &[&[u8]]) -> Result<()> {
        const NO_TARGET: &str = "it is a hard link to no file of the image";
        let Some(node) = self.find_file(target)? else { return refuse(NO_TARGET) };
        let Some((name, parent)) = path.split_last() else { return refuse(NO_TARGET) };
        let parent = self.make_dir(parent)?;
        self.set_entry(parent, name, node)
    }

    /// The node at `path`, unless it is a directory. A symlink at the path's end is not followed.
    fn find_file(&mut self, path: &[&[u8]]) -> Result<Option<usize>> {
        let Some((name, parent)) = path.split_last() else { return Ok(None) };
        let Some(parent) = self.walk(parent, IfMissing::Stop)? else { return Ok(None) };
        Ok(self.child(parent, name).filter(|&node| !self.nodes[node].is_dir()))
    }

    /// Removes what lower layers put at `name` in `dir`.
    pub(crate) fn white_out(&mut self, dir: &[&[u8]], name: &[u8]) -> Result<()> {
        if matches!(name, b"" | b"." | b"..") {
            return refuse("it is a whiteout of no name");
        }
        let Some(dir) = self.walk(dir, IfMissing::Stop)? else { return Ok(()) };
        let Body::Dir(children) = &mut self.nodes[dir].body else { return Ok(()) };
        match children.get(name).copied() {
            Some(child) if child.layer == self.layer => self.hide_lower(child.node),
            _ => {
                children.remove(name);
            }
        }
        Ok(())
    }

    /// Removes all that lower layers put in `dir`.
    pub(crate) fn make_opaque(&mut self, dir: &[&[u8]]) -> Result<()> {
        let dir = self.make_dir(dir)?;
        self.hide_lower(dir);
        Ok(())
    }

    fn hide_lower(&mut self, top: usize) {
        let mut waiting = vec![top];
        while let Some(node) = waiting.pop() {
            if let Body::Dir(children) = &mut self.nodes[node].body {
                children.retain(|_, child| child.layer == self.layer);
                self.steps += children.len();
                waiting.extend(children.values().map(|child| child.node));
            }
        }
    }

    fn push(&mut self, node: Node) -> usize {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    fn child(&self, dir: usize, name: &[u8]) -> Option<usize> {
        let Body::Dir(children) = &self.nodes[dir].body else { return None };
        children.get(name).map(|child| child.node)
    }

    fn set_entry(&mut self, dir: usize, name: &[u8], node: usize) -> Result<()> {
        let Body::Dir(children) = &mut self.nodes[dir].body else {
            return refuse("a part of its path is not a directory");
        };
        let old = children.insert(name.to_owned(), Child { node, layer: self.layer });
        if old.is_none_or(|old| old.node != node) {
            self.entries += 1;
        }
        self.check_size()
    }

    fn check_size(&self) -> Result<()> {
        if self.steps > MAX_STEPS {
            return refuse("its paths and links take too long to follow");
        }
        if self.entries > MAX_ENTRIES || self.symlink_bytes > MAX_SYMLINK_BYTES {
            return refuse(format!(
                "the image is over the limit of {MAX_ENTRIES} files, or of 256 MiB of links"
            ));
        }
        Ok(())
    }

    fn make_dir(&mut self, path: &[&[u8]]) -> Result<usize> {
        let dir = self.walk(path, IfMissing::Create)?;
        Ok(dir.unwrap_or(ROOT))
    }

    /// Finds the node at `path`. It follows symlinks as the guest would, so none leads out of the image.
    fn walk(&mut self, path: &[&[u8]], if_missing: IfMissing) -> Result<Option<usize>> {
        self.check_size()?;
        let mut waiting: Vec<_> = path.iter().rev().map(|name| name.to_vec()).collect();
        let mut ancestors = Vec::new();
        let mut here = ROOT;
        let mut hops = 0;
        while let Some(name) = waiting.pop() {
            self.steps += 1;
            match &name[..] {
                b"" | b"." => continue,
                b".." => {
                    here = ancestors.pop().unwrap_or(ROOT);
                    continue;
                }
                name if name.len() > MAX_NAME => return refuse("a link on its path has too long a name"),
                _ => {}
            }
            let next = match self.child(here, &name) {
                Some(next) => next,
                None if if_missing == IfMissing::Create => self.push(implied_dir()),
                None => return Ok(None),
            };
            if let Body::Symlink(target) = &self.nodes[next].body {
                hops += 1;
                if hops > MAX_HOPS {
                    return refuse("its path has a loop of links");
                }
                if target.starts_with(b"/") {
                    ancestors.clear();
                    here = ROOT;
                }
                waiting.extend(target.rsplit(|&byte| byte == b'/').map(Vec::from));
                continue;
            }
            if if_missing == IfMissing::Create {
                // This also marks an existing directory as part of the current layer.
                self.set_entry(here, &name, next)?;
            }
            ancestors.push(here);
            here = next;
        }
        Ok(Some(here))
    }
}
