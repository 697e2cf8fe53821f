//! The files that the kernel knows by number, and the names by which the server knows them.

use std::collections::BTreeMap;

use super::abi::ROOT;
use super::cache::ListingCost;
use crate::protocol::{Attributes, Handle};
use crate::{Errno, Result, path};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Name {
    /// The directory's node.
    pub dir: u64,
    pub name: Vec<u8>,
}

impl Name {
    pub(super) fn new(dir: u64, name: &[u8]) -> Self {
        Self { dir, name: name.into() }
    }
}

#[derive(Default)]
pub(super) struct Node {
    /// What the kernel was last told.
    pub reported: Attributes,
    /// The attributes at the last open. The kernel's cached pages are no older.
    pub when_opened: Option<Attributes>,
    /// How many references the kernel holds.
    lookups: u64,
    /// The most recently seen comes last.
    pub names: Vec<Name>,
    pub handles: Vec<Handle>,
    /// Whether the file was removed while open, and lives on in the guest's own folder.
    pub is_unlinked: bool,
    pub listing_cost: ListingCost,
}

pub(super) struct Nodes {
    by_number: BTreeMap<u64, Node>,
    by_id: BTreeMap<u64, u64>,
    by_name: BTreeMap<Name, u64>,
    last_number: u64,
}

impl Nodes {
    pub(super) fn new() -> Self {
        let by_number = BTreeMap::from([(ROOT, Node::default())]);
        Self { by_number, by_id: BTreeMap::new(), by_name: BTreeMap::new(), last_number: ROOT }
    }

    pub(super) fn get(&mut self, number: u64) -> Result<&mut Node> {
        self.by_number.get_mut(&number).ok_or(Errno::STALE)
    }

    pub(super) fn named(&self, name: &Name) -> Option<u64> {
        self.by_name.get(name).copied()
    }

    pub(super) fn path(&self, number: u64) -> Result<Vec<u8>> {
        let mut names = Vec::new();
        let mut current = number;
        while current != ROOT {
            let node = self.by_number.get(&current).ok_or(Errno::STALE)?;
            let is_reachable = |name: &&Name| self.by_number.contains_key(&name.dir);
            let name = node.names.iter().rfind(is_reachable).ok_or(Errno::NOENT)?;
            // The host's renames can leave what we know in a circle.
            if names.len() > path::MAX_LENGTH {
                return Err(Errno::LOOP);
            }
            names.push(&name.name[..]);
            current = name.dir;
        }
        names.reverse();
        Ok(names.join(&b'/'))
    }

    /// Counts a reference that the kernel is about to get, to the file that has this name now.
    pub(super) fn enter(&mut self, name: Name, attributes: Attributes) -> u64 {
        let has_same_type =
            |number: &u64| self.by_number[number].reported.file_type() == attributes.file_type();
        let number = self.by_id.get(&attributes.id).copied().filter(has_same_type).unwrap_or_else(|| {
            self.last_number += 1;
            self.by_id.insert(attributes.id, self.last_number);
            self.last_number
        });
        let node = self.by_number.entry(number).or_default();
        node.lookups += 1;
        node.reported = attributes;
        if node.names.last() != Some(&name) {
            if attributes.is_dir() || attributes.links == 1 {
                self.drop_names(number);
            }
            self.give_name(number, name);
        }
        number
    }

    pub(super) fn give_name(&mut self, number: u64, name: Name) {
        self.take_name(&name);
        if let Some(node) = self.by_number.get_mut(&number) {
            node.names.push(name.clone());
            self.by_name.insert(name, number);
        }
    }

    /// Returns the node that had the name.
    pub(super) fn take_name(&mut self, name: &Name) -> Option<u64> {
        let number = self.by_name.remove(name)?;
        self.by_number.get_mut(&number)?.names.retain(|known| known != name);
        Some(number)
    }

    fn drop_names(&mut self, number: u64) {
        let Some(node) = self.by_number.get_mut(&number) else { return };
        for name in node.names.drain(..) {
            self.by_name.remove(&name);
        }
    }

    /// Call it when a file's last link has gone, as the server may then give its id to another file.
    pub(super) fn free_id(&mut self, number: u64) {
        if let Some(node) = self.by_number.get(&number)
            && self.by_id.get(&node.reported.id) == Some(&number)
        {
            self.by_id.remove(&node.reported.id);
        }
    }

    /// Returns the node if the kernel has now given up its last reference.
    pub(super) fn forget(&mut self, number: u64, lookups: u64) -> Option<Node> {
        let node = self.by_number.get_mut(&number)?;
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups > 0 || number == ROOT {
            return None;
        }
        self.drop_names(number);
        self.free_id(number);
        self.by_number.remove(&number)
    }
}
