//! Compares the two trees of a copy-on-write mount's store.

use std::collections::BTreeMap;
use std::{fmt, io};

use rustix::fs::FileType;
use shared_folders::cow::{CHANGED, MAX_ORIGINAL_BYTES, ORIGINAL};
use shared_folders::protocol::Attributes;
use shared_folders::{Files, Reader, path};

use super::patch::quote;
use crate::sandbox::Failure;

/// The most files that a mount's changes may involve.
const MAX_FILES: usize = 2_000_000;
const MAX_BYTES_OF_PATHS: usize = 512 << 20;
/// For a patch, both sides of a file are held in memory.
const MAX_FILE_BYTES: u64 = 256 << 20;
pub(super) const PERMISSIONS: u32 = 0o777;

/// One path that differs. Each side is a directory, a regular file, a symlink, or absent.
#[derive(Clone)]
pub(crate) struct Change {
    pub path: Vec<u8>,
    pub old: Option<Attributes>,
    pub new: Option<Attributes>,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match (self.old, self.new) {
            (None, _) => "added",
            (_, None) => "removed",
            _ => "changed",
        };
        write!(f, "{verb:7}  {}", self.name())
    }
}

impl Change {
    /// The path, safe to print.
    pub(super) fn name(&self) -> String {
        if self.path.is_empty() { ".".into() } else { quote(&self.path) }
    }

    pub(super) fn side(&self, side: Side) -> Option<Attributes> {
        if side == Side::Old { self.old } else { self.new }
    }

    /// Of a large original, the store has only the size and the time.
    pub(super) fn lacks_original(&self) -> bool {
        self.old.as_ref().is_some_and(is_large)
    }
}

/// Whether a file is told from its other versions by its size and time alone.
pub(super) fn is_large(file: &Attributes) -> bool {
    file.file_type().is_file() && file.size > MAX_ORIGINAL_BYTES
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Old,
    New,
}

impl Side {
    pub(super) fn path_in_store(self, path: &[u8]) -> Vec<u8> {
        path::join(if self == Self::Old { ORIGINAL } else { CHANGED }, path)
    }
}

pub(super) fn is_dir(attributes: Option<Attributes>) -> bool {
    attributes.is_some_and(|attributes| attributes.is_dir())
}

/// Other file systems take these spellings for `.git` too.
fn is_git(name: &[u8]) -> bool {
    let name = String::from_utf8_lossy(name).to_lowercase();
    let is_invisible = |character: char| matches!(character, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    matches!(name.replace(is_invisible, "").trim_end_matches(['.', ' ']), ".git" | "git~1")
}

/// The hash of a regular file's bytes, or of a symlink's target.
pub(super) fn digest(files: &mut dyn Files, path: &[u8], file_type: FileType) -> io::Result<blake3::Hash> {
    if file_type.is_symlink() {
        return Ok(blake3::hash(&files.read_link(path)?));
    }
    Ok(blake3::Hasher::new().update_reader(Reader::open(files, path)?)?.finalize())
}

/// Whether two files can be equal, by their attributes alone.
pub(super) fn look_alike(one: &Attributes, other: &Attributes) -> bool {
    one.file_type() == other.file_type()
        && (one.file_type().is_symlink() || one.mode & PERMISSIONS == other.mode & PERMISSIONS)
        && (one.is_dir() || one.size == other.size)
}

pub(super) struct Store {
    pub files: Box<dyn Files>,
    pub has_left_out_git: bool,
    /// A larger file has no patch.
    pub max_file_bytes: u64,
    bytes_of_paths: usize,
    /// Gets a message for each file of a kind that is left out.
    warn: fn(&str),
}

impl Store {
    pub(super) fn new(files: impl Files + 'static, warn: fn(&str)) -> Self {
        Self {
            files: Box::new(files),
            has_left_out_git: false,
            max_file_bytes: MAX_FILE_BYTES,
            bytes_of_paths: 0,
            warn,
        }
    }

    /// In the order of their paths, so that each directory comes before its contents.
    pub(super) fn collect(&mut self, include_git: bool) -> Result<Vec<Change>, Failure> {
        let top =
            Change { path: Vec::new(), old: self.files.find(ORIGINAL)?, new: self.files.find(CHANGED)? };
        if top.old.map(|old| old.file_type()) != top.new.map(|new| new.file_type()) {
            return Err("the sandbox claims to have replaced the whole mount".into());
        }
        let mut changes = Vec::new();
        let mut waiting = vec![top];
        let mut count = 1;
        while let Some(change) = waiting.pop() {
            let unreadable = |error| format!("cannot read {} in the sandbox: {error}", change.name());
            let children = self.children(&change, include_git).map_err(unreadable)?;
            count += children.len();
            if count > MAX_FILES {
                return Err(format!("the changes involve more than {MAX_FILES} files").into());
            }
            waiting.extend(children.into_iter().rev());
            let is_top_dir = change.path.is_empty() && is_dir(change.new);
            if !is_top_dir && self.differs(&change).map_err(unreadable)? {
                changes.push(change);
            }
        }
        Ok(changes)
    }

    fn children(&mut self, dir: &Change, include_git: bool) -> io::Result<Vec<Change>> {
        let mut children = BTreeMap::new();
        for side in [Side::Old, Side::New].into_iter().filter(|&side| is_dir(dir.side(side))) {
            for entry in self.files.list(&side.path_in_store(&dir.path))? {
                let path = path::join(&dir.path, &entry.name);
                if path.len() > path::MAX_LENGTH {
                    return Err(io::ErrorKind::InvalidFilename.into());
                }
                self.bytes_of_paths += path.len();
                if self.bytes_of_paths > MAX_BYTES_OF_PATHS {
                    return Err(io::Error::other("the changed files' paths come to more than 512 MiB"));
                }
                if !include_git && is_git(&entry.name) {
                    self.has_left_out_git = true;
                    continue;
                }
                if !matches!(
                    entry.attributes.file_type(),
                    FileType::Directory | FileType::RegularFile | FileType::Symlink
                ) {
                    (self.warn)(&format!(
                        "left out {}, which is not a file, a directory or a symlink",
                        quote(&path)
                    ));
                    continue;
                }
                let child = children.entry(entry.name).or_insert(Change { path, old: None, new: None });
                *(if side == Side::Old { &mut child.old } else { &mut child.new }) = Some(entry.attributes);
            }
        }
        Ok(children.into_values().collect())
    }

    fn differs(&mut self, change: &Change) -> io::Result<bool> {
        match (&change.old, &change.new) {
            (None, None) => Ok(false),
            (Some(old), Some(new)) if look_alike(old, new) => Ok(match old.file_type() {
                FileType::Directory => false,
                _ if change.lacks_original() => old.modified != new.modified,
                _ => self.digest(change, Side::Old)? != self.digest(change, Side::New)?,
            }),
            _ => Ok(true),
        }
    }

    pub(super) fn digest(&mut self, change: &Change, side: Side) -> io::Result<blake3::Hash> {
        let file_type = change.side(side).unwrap_or_default().file_type();
        digest(&mut *self.files, &side.path_in_store(&change.path), file_type)
    }
}
