//! Finds what a path names. All containment is here.
//!
//! A path's directory is opened first, through no symlink and with no `..`. Each operation then acts on one name in
//! that open directory, and does not follow it. So no rename, however timed, can turn a request outwards.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, AtFlags, Mode, OFlags, ResolveFlags, Stat};

use super::{Folder, Identity};
use crate::{Errno, Result, path};

/// A name in an open directory.
pub(super) struct Place<'a> {
    pub dir: Dir<'a>,
    pub name: &'a [u8],
}

pub(super) enum Dir<'a> {
    Root(&'a OwnedFd),
    Below(OwnedFd),
}

impl AsFd for Dir<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Root(dir) => dir.as_fd(),
            Self::Below(dir) => dir.as_fd(),
        }
    }
}

impl Folder {
    pub(super) fn place<'a>(&'a self, path: &'a [u8]) -> Result<Place<'a>> {
        if path.len() > path::MAX_LENGTH {
            return Err(Errno::NAMETOOLONG);
        }
        if !path::names(path).all(path::is_name) {
            return Err(Errno::INVAL);
        }
        match (path::split(path), &self.rules.only) {
            (None, only) => Ok(Place { dir: Dir::Root(&self.root), name: only.as_deref().unwrap_or(b".") }),
            (Some(_), Some(_)) => Err(Errno::NOTDIR),
            (Some((dir, name)), None) => Ok(Place { dir: self.open_dir(dir)?, name }),
        }
    }

    /// The place of an entry that is to be made, removed or renamed.
    pub(super) fn place_to_change<'a>(&'a self, path: &'a [u8]) -> Result<Place<'a>> {
        self.check_writable()?;
        if path.is_empty() {
            return Err(Errno::BUSY);
        }
        let place = self.place(path)?;
        if !self.rules.hidden.is_empty()
            && let Ok(stat) = fs::statat(&place.dir, place.name, AtFlags::SYMLINK_NOFOLLOW)
            && (self.is_hidden(&stat) || self.rules.pinned.contains(&Identity::of(&stat)))
        {
            return Err(Errno::BUSY);
        }
        Ok(place)
    }

    fn open_dir(&self, path: &[u8]) -> Result<Dir<'_>> {
        let open = |from: &Dir<'_>, path| {
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
            fs::openat2(from, path, flags, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS)
        };
        let mut dir = Dir::Root(&self.root);
        if self.rules.hidden.is_empty() && !path.is_empty() {
            return Ok(Dir::Below(open(&dir, path)?));
        }
        for name in path::names(path) {
            dir = Dir::Below(open(&dir, name)?);
            self.unless_hidden(fs::fstat(&dir)?)?;
        }
        Ok(dir)
    }

    pub(super) fn is_hidden(&self, stat: &Stat) -> bool {
        self.rules.hidden.contains(&Identity::of(stat))
    }

    fn unless_hidden(&self, stat: Stat) -> Result<Stat> {
        if self.is_hidden(&stat) { Err(Errno::NOENT) } else { Ok(stat) }
    }

    pub(super) fn stat_place(&self, place: &Place<'_>) -> Result<Stat> {
        self.unless_hidden(fs::statat(&place.dir, place.name, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// A descriptor that only names the file, which may be of any type.
    pub(super) fn open_path(&self, path: &[u8]) -> Result<(OwnedFd, Stat)> {
        let place = self.place(path)?;
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let found = fs::openat(&place.dir, place.name, flags, Mode::empty())?;
        let stat = self.unless_hidden(fs::fstat(&found)?)?;
        Ok((found, stat))
    }
}
