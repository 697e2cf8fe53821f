//! Decides what `apply` must write, and finds every conflict before anything is written.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use shared_folders::protocol::Attributes;
use shared_folders::{Files, Folder, path};

use super::collect::{Change, Side, Store, digest, is_dir, is_large, look_alike};
use crate::sandbox::Failure;
use crate::{Error, Mount, MountMode};

const MAX_NAMED_CONFLICTS: usize = 100;

/// A mount's source, which no path leaves: no symlink is followed, whoever made it.
pub(crate) struct HostFolder {
    pub(super) folder: Folder,
    source: PathBuf,
    /// For a file that is mounted by itself, its name in `folder`. Otherwise empty.
    name: Vec<u8>,
}

impl HostFolder {
    pub(crate) fn open(mount: &Mount) -> Result<Self, Failure> {
        let mut source = mount.clone().mode(MountMode::ReadWrite).open_through(Path::to_owned)?;
        let name = source.rules.only.take().unwrap_or_default();
        Ok(Self { folder: Folder::at(source.dir, source.rules)?, source: mount.source.clone(), name })
    }

    /// Where a path of the mount is in `folder`.
    pub(super) fn locate(&self, path: &[u8]) -> Vec<u8> {
        path::join(&self.name, path)
    }

    pub(super) fn find(&mut self, path: &[u8]) -> io::Result<Option<Attributes>> {
        Ok(self.folder.find(&self.locate(path))?)
    }

    /// Whether the host has exactly what this side of the change has.
    pub(super) fn has(&mut self, store: &mut Store, change: &Change, side: Side) -> io::Result<bool> {
        match (self.find(&change.path)?, change.side(side)) {
            (None, None) => Ok(true),
            (Some(found), Some(expected)) if found.is_dir() && expected.is_dir() => {
                Ok(side == Side::Old || look_alike(&found, &expected))
            }
            (Some(found), Some(expected)) if look_alike(&found, &expected) => {
                if side == Side::Old && change.lacks_original() {
                    return Ok(found.modified == expected.modified);
                }
                let path = self.locate(&change.path);
                Ok(digest(&mut self.folder, &path, found.file_type())? == store.digest(change, side)?)
            }
            _ => Ok(false),
        }
    }
}

/// A change that the host does not have yet.
pub(super) struct Step<'a> {
    pub change: &'a Change,
    /// What the host has there.
    pub found: Option<Attributes>,
}

/// Removals come first, the deepest first. Then each directory comes before its contents.
pub(super) fn in_order_of_writing(changes: &[Change]) -> Vec<&Change> {
    let removals = changes.iter().rev().filter(|change| change.new.is_none());
    removals.chain(changes.iter().filter(|change| change.new.is_some())).collect()
}

pub(super) fn plan<'a>(
    store: &mut Store,
    host: &mut HostFolder,
    changes: &'a [Change],
) -> Result<Vec<Step<'a>>, Failure> {
    let mut planner = Planner { store, host, removed: BTreeSet::new(), dirs: BTreeSet::new() };
    let mut steps = Vec::new();
    let mut conflicts = Vec::new();
    for change in in_order_of_writing(changes) {
        match planner.decide(change).map_err(|error| format!("cannot compare {}: {error}", change.name()))? {
            Decision::Write(found) => steps.push(Step { change, found }),
            Decision::Skip => {}
            Decision::Conflict => conflicts.push(change),
        }
    }
    if conflicts.is_empty() { Ok(steps) } else { Err(refusal(&conflicts)) }
}

pub(super) fn refusal(conflicts: &[&Change]) -> Failure {
    let mut names: Vec<_> = conflicts.iter().take(MAX_NAMED_CONFLICTS).map(|change| change.name()).collect();
    names.sort();
    if conflicts.len() > names.len() {
        names.push(format!("and {} more", conflicts.len() - names.len()));
    }
    let why = format!("nothing was applied, as these have changed on the host too: {}", names.join(", "));
    Error::Conflict(why).into()
}

enum Decision {
    Write(Option<Attributes>),
    Skip,
    Conflict,
}

struct Planner<'a> {
    store: &'a mut Store,
    host: &'a mut HostFolder,
    /// What the steps so far remove.
    removed: BTreeSet<Vec<u8>>,
    /// The directories that the steps so far make.
    dirs: BTreeSet<Vec<u8>>,
}

impl Planner<'_> {
    fn decide(&mut self, change: &Change) -> io::Result<Decision> {
        let found = self.host.find(&change.path)?;
        // Both sides may make a directory, whatever its mode.
        let is_made_by_both = is_dir(found) && is_dir(change.new) && !is_dir(change.old);
        if is_made_by_both || self.host.has(self.store, change, Side::New)? {
            let lacks_time = found
                .zip(change.new)
                .is_some_and(|(found, new)| is_large(&new) && found.modified != new.modified);
            return Ok(if lacks_time { Decision::Write(found) } else { Decision::Skip });
        }
        if !self.host.has(self.store, change, Side::Old)? {
            return Ok(Decision::Conflict);
        }
        if is_dir(found) && !is_dir(change.new) && !self.will_be_empty(&change.path)? {
            // What the host has added there stays, as does a `.git` that was left out.
            return Ok(if change.new.is_none() { Decision::Skip } else { Decision::Conflict });
        }
        if found.is_none() && !self.has_room_for(&change.path)? {
            return Ok(Decision::Conflict);
        }
        match change.new {
            None => _ = self.removed.insert(change.path.clone()),
            Some(new) if new.is_dir() => _ = self.dirs.insert(change.path.clone()),
            Some(_) => {}
        }
        Ok(Decision::Write(found))
    }

    fn will_be_empty(&mut self, dir: &[u8]) -> io::Result<bool> {
        let entries = self.host.folder.list(&self.host.locate(dir))?;
        Ok(entries.iter().all(|entry| self.removed.contains(&path::join(dir, &entry.name))))
    }

    /// Whether a new file's directory will be there, and its name is not that of a hidden directory.
    fn has_room_for(&mut self, path: &[u8]) -> io::Result<bool> {
        let Some((dir, _)) = path::split(path) else { return Ok(false) };
        if self.dirs.contains(dir) {
            return Ok(true);
        }
        Ok(is_dir(self.host.find(dir)?)
            && self.host.source.join(OsStr::from_bytes(path)).symlink_metadata().is_err())
    }
}
