//! Lists, makes, removes and renames the entries of directories.

use std::mem::MaybeUninit;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RawDir, RenameFlags, SeekFrom};

use super::Folder;
use super::place::Place;
use crate::protocol::{Entry, Handle, IfExists, Reply};
use crate::{Errno, Result, path};

/// What a new entry, or the least write, is taken to cost.
pub(super) const BLOCK_BYTES: u64 = 4096;
/// With the longest names, a page of a listing still fits in a frame.
const ENTRIES_PER_PAGE: usize = 2048;

impl Folder {
    pub(super) fn list_page(&self, path: &[u8], cookie: u64) -> Result<Reply> {
        let (found, stat) = self.open_path(path)?;
        if !FileType::from_raw_mode(stat.st_mode).is_dir() {
            return Err(Errno::NOTDIR);
        }
        let dir =
            fs::openat(found, ".", OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        if cookie != 0 {
            fs::seek(&dir, SeekFrom::Start(cookie))?;
        }
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = RawDir::new(&dir, &mut buffer);
        let mut entries = Vec::new();
        while let Some(found) = reader.next().transpose()? {
            let name = found.file_name().to_bytes();
            if !path::is_name(name) {
                continue;
            }
            // The entry may have been removed meanwhile.
            if let Ok(stat) = fs::statat(&dir, found.file_name(), AtFlags::SYMLINK_NOFOLLOW)
                && !self.is_hidden(&stat)
            {
                entries.push(Entry { name: name.into(), attributes: self.describe(&stat) });
            }
            if entries.len() == ENTRIES_PER_PAGE {
                return Ok(Reply::Listing { entries, next: Some(found.next_entry_cookie()) });
            }
        }
        Ok(Reply::Listing { entries, next: None })
    }

    fn place_to_make<'a>(&'a self, path: &'a [u8]) -> Result<Place<'a>> {
        self.place_to_change(path).map_err(|error| if error == Errno::BUSY { Errno::EXIST } else { error })
    }

    fn made(&self, place: &Place<'_>) -> Result<Reply> {
        let entry = self.describe(&self.stat_place(place)?);
        Ok(Reply::Made { entry, parent: self.describe(&fs::fstat(&place.dir)?) })
    }

    pub(super) fn create(&mut self, path: &[u8], handle: Handle, mode: u32) -> Result<Reply> {
        self.charge(BLOCK_BYTES)?;
        self.open_files.make_room()?;
        let place = self.place_to_make(path)?;
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
        let file = fs::openat(&place.dir, place.name, flags, self.permissions(FileType::RegularFile, mode))?;
        let entry = self.describe(&fs::fstat(&file)?);
        let parent = self.describe(&fs::fstat(place.dir)?);
        self.open_files.insert(handle, file.into())?;
        Ok(Reply::Made { entry, parent })
    }

    pub(super) fn make(&mut self, path: &[u8], mode: u32) -> Result<Reply> {
        self.charge(BLOCK_BYTES)?;
        let place = self.place_to_make(path)?;
        let file_type = FileType::from_raw_mode(mode);
        let permissions = self.permissions(file_type, mode);
        match file_type {
            FileType::Directory => fs::mkdirat(&place.dir, place.name, permissions)?,
            FileType::RegularFile | FileType::Fifo | FileType::Socket => {
                fs::mknodat(&place.dir, place.name, file_type, permissions, 0)?;
            }
            _ => return Err(Errno::PERM),
        }
        self.made(&place)
    }

    pub(super) fn symlink(&mut self, path: &[u8], target: &[u8]) -> Result<Reply> {
        self.charge(BLOCK_BYTES)?;
        let place = self.place_to_make(path)?;
        fs::symlinkat(target, &place.dir, place.name)?;
        self.made(&place)
    }

    pub(super) fn link(&mut self, from: &[u8], path: &[u8]) -> Result<Reply> {
        self.charge(BLOCK_BYTES)?;
        let source = self.place(from)?;
        let place = self.place_to_make(path)?;
        // A link would keep such a file alive after its owner has removed it.
        let mode = self.stat_place(&source)?.st_mode;
        let is_device =
            matches!(FileType::from_raw_mode(mode), FileType::BlockDevice | FileType::CharacterDevice);
        if is_device || Mode::from_raw_mode(mode).intersects(Mode::SUID | Mode::SGID) {
            return Err(Errno::PERM);
        }
        fs::linkat(&source.dir, source.name, &place.dir, place.name, AtFlags::empty())?;
        self.made(&place)
    }

    pub(super) fn remove(&self, path: &[u8], is_dir: bool) -> Result<Reply> {
        let place = self.place_to_change(path)?;
        fs::unlinkat(&place.dir, place.name, if is_dir { AtFlags::REMOVEDIR } else { AtFlags::empty() })?;
        Ok(Reply::Attributes(self.describe(&fs::fstat(&place.dir)?)))
    }

    pub(super) fn rename(&self, from: &[u8], to: &[u8], if_exists: IfExists) -> Result<()> {
        let from = self.place_to_change(from)?;
        let to = self.place_to_change(to)?;
        let flags = match if_exists {
            IfExists::Replace => RenameFlags::empty(),
            IfExists::Refuse => RenameFlags::NOREPLACE,
            IfExists::Exchange => RenameFlags::EXCHANGE,
        };
        fs::renameat_with(&from.dir, from.name, &to.dir, to.name, flags)
    }
}
