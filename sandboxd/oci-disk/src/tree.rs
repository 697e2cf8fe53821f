//! The files of an image, merged from its layers. Their bytes are already on the disk.

use std::collections::BTreeMap;

use crate::ext4::Content;
use crate::{Result, refuse};

pub(crate) const ROOT: usize = 0;
const MAX_ENTRIES: usize = 2_000_000;
const MAX_SYMLINK_BYTES: usize = 256 << 20;
/// Names looked up for a whole image, which links could otherwise multiply.
const MAX_STEPS: usize = 200_000_000;
/// As in Linux.
const MAX_HOPS: usize = 40;

#[derive(Clone, Copy)]
pub(crate) struct Attributes {
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    /// Seconds since 1970, and nanoseconds.
    pub time: (i64, u32),
    /// The block that holds them.
    pub xattrs: Option<u32>,
}

pub(crate) struct Node {
    pub attributes: Attributes,
    pub body: Body,
}

pub(crate) enum Body {
    Dir(BTreeMap<Vec<u8>, Child>),
    File(Content),
    Symlink(Vec<u8>),
    /// With its major and minor numbers.
    Char((u32, u32)),
    Block((u32, u32)),
    Fifo,
}

#[derive(Clone, Copy)]
pub(crate) struct Child {
    pub node: usize,
    /// The last layer that had it, or something under it. A whiteout spares its own layer.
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

fn implied_dir() -> Node {
    let attributes = Attributes { mode: 0o755, uid: 0, gid: 0, time: (0, 0), xattrs: None };
    Node { attributes, body: Body::Dir(BTreeMap::new()) }
}

impl Tree {
    pub(crate) fn new() -> Self {
        Self { nodes: vec![implied_dir()], layer: 0, entries: 0, steps: 0, symlink_bytes: 0 }
    }

    pub(crate) fn begin_layer(&mut self) {
        self.layer += 1;
    }

    /// A folder keeps what it holds when another replaces it.
    pub(crate) fn add(&mut self, path: &[&[u8]], node: Node) -> Result<()> {
        let is_dir = |node: &Node| matches!(node.body, Body::Dir(_));
        let Some((name, parent)) = path.split_last() else {
            self.nodes[ROOT].attributes = node.attributes;
            return if is_dir(&node) { Ok(()) } else { refuse("the root must be a folder") };
        };
        if let Body::Symlink(target) = &node.body {
            self.symlink_bytes += target.len();
        }
        let parent = self.make_dir(parent)?;
        let index = match self.child(parent, name) {
            Some(old) if is_dir(&self.nodes[old]) && is_dir(&node) => {
                self.nodes[old].attributes = node.attributes;
                old
            }
            _ => self.push(node),
        };
        self.name(parent, name, index)
    }

    pub(crate) fn link(&mut self, path: &[&[u8]], target: &[&[u8]]) -> Result<()> {
        let found = match target.split_last() {
            Some((name, dir)) => self.walk(dir, false)?.and_then(|dir| self.child(dir, name)),
            None => None,
        };
        match (found.filter(|&node| !matches!(self.nodes[node].body, Body::Dir(_))), path.split_last()) {
            (Some(node), Some((name, parent))) => {
                self.make_dir(parent).and_then(|dir| self.name(dir, name, node))
            }
            _ => refuse("it is a hard link to no file of the image"),
        }
    }

    pub(crate) fn white_out(&mut self, dir: &[&[u8]], name: &[u8]) -> Result<()> {
        if matches!(name, b"" | b"." | b"..") {
            return refuse("it is a whiteout of no name");
        }
        let (layer, Some(dir)) = (self.layer, self.walk(dir, false)?) else { return Ok(()) };
        let Body::Dir(children) = &mut self.nodes[dir].body else { return Ok(()) };
        match children.get(name).copied() {
            Some(child) if child.layer == layer => self.hide_lower(child.node),
            _ => drop(children.remove(name)),
        }
        Ok(())
    }

    pub(crate) fn make_opaque(&mut self, dir: &[&[u8]]) -> Result<()> {
        self.make_dir(dir).map(|dir| self.hide_lower(dir))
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

    fn name(&mut self, dir: usize, name: &[u8], node: usize) -> Result<()> {
        let Body::Dir(children) = &mut self.nodes[dir].body else {
            return refuse("a part of its path is no folder");
        };
        let old = children.insert(name.to_owned(), Child { node, layer: self.layer });
        self.entries += usize::from(old.is_none_or(|old| old.node != node));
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
        self.walk(path, true).map(|found| found.unwrap_or(ROOT))
    }

    /// Follows links as the guest would, so none leads out of the image.
    fn walk(&mut self, path: &[&[u8]], make: bool) -> Result<Option<usize>> {
        self.check_size()?;
        let mut waiting: Vec<_> = path.iter().rev().map(|name| name.to_vec()).collect();
        let (mut above, mut here, mut hops) = (Vec::new(), ROOT, 0);
        while let Some(name) = waiting.pop() {
            self.steps += 1;
            match &name[..] {
                b"" | b"." => continue,
                b".." => {
                    here = above.pop().unwrap_or(ROOT);
                    continue;
                }
                name if name.len() > 255 => return refuse("a link on its path has too long a name"),
                _ => {}
            }
            let next = match self.child(here, &name) {
                Some(next) => next,
                None if make => self.push(implied_dir()),
                None => return Ok(None),
            };
            if let Body::Symlink(target) = &self.nodes[next].body {
                hops += 1;
                if hops > MAX_HOPS {
                    return refuse("its path has a loop of links");
                }
                if target.starts_with(b"/") {
                    (above, here) = (Vec::new(), ROOT);
                }
                waiting.extend(target.rsplit(|&byte| byte == b'/').map(Vec::from));
                continue;
            }
            if make {
                self.name(here, &name, next)?;
            }
            above.push(std::mem::replace(&mut here, next));
        }
        Ok(Some(here))
    }
}
