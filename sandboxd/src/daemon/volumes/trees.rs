//! Measures and removes trees that a guest has shaped, and so may be of any depth and have any modes.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::FileType;
use shared_folders::protocol::{Change, IfExists, Request, Target};
use shared_folders::{Files, Folder, Rules, path};
use snapshot::FileId;

use crate::random;

/// What a directory counts for whose path is too long to be read: more than any quota, so that nothing can hide there.
const UNMEASURABLE_BYTES: u64 = 1 << 60;

/// A file with several links counts once.
pub(super) fn measure(top: &Path) -> u64 {
    let mut bytes = 0_u64;
    let mut linked = BTreeSet::new();
    let mut waiting = vec![top.to_owned()];
    while let Some(dir) = waiting.pop() {
        let entries = match fs::read_dir(&dir) {
            Ok(entries) => entries,
            Err(error) if error.kind() == ErrorKind::InvalidFilename => return UNMEASURABLE_BYTES,
            // It has been removed meanwhile.
            Err(_) => continue,
        };
        for entry in entries.flatten() {
            let Ok(metadata) = entry.metadata() else { continue };
            if metadata.is_dir() {
                waiting.push(entry.path());
            }
            // An empty file takes an inode, of which a disk has only so many.
            if metadata.nlink() == 1 || linked.insert(FileId::from(&metadata)) {
                bytes = bytes.saturating_add((metadata.blocks() * 512).max(4096));
            }
        }
    }
    bytes
}

pub(super) fn remove(top: &Path) -> io::Result<()> {
    let mut folder = Folder::open(top, Rules { is_writable: true, ..Rules::default() })?;
    empty(&mut folder, b"")?;
    fs::remove_dir(top)
}

/// Removes all that is in `top`. Each directory is first moved up into `top`, so no path grows long.
pub(super) fn empty(folder: &mut Folder, top: &[u8]) -> shared_folders::Result<()> {
    let mut waiting = vec![top.to_vec()];
    while let Some(dir) = waiting.pop() {
        unlock(folder, &dir)?;
        for entry in folder.list(&dir)? {
            let from = &path::join(&dir, &entry.name);
            if entry.attributes.file_type() != FileType::Directory {
                folder.call(Request::Remove { path: from, is_dir: false })?;
                continue;
            }
            let to = path::join(top, random::id().as_bytes());
            unlock(folder, from)?;
            folder.call(Request::Rename { from, to: &to, if_exists: IfExists::Replace })?;
            waiting.push(to);
        }
        if dir != top {
            folder.call(Request::Remove { path: &dir, is_dir: true })?;
        }
    }
    Ok(())
}

fn unlock(folder: &mut Folder, dir: &[u8]) -> shared_folders::Result<()> {
    folder.call(Request::Change(Target::Path(dir), Change { mode: Some(0o700), ..Change::default() }))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_deeper_than_any_path_counts_as_full_and_can_be_removed() {
        let dir = tempfile::tempdir().unwrap();
        let top = dir.path().join("top");
        fs::create_dir_all(top.join("a")).unwrap();
        fs::write(top.join("a/file"), [7; 10_000]).unwrap();
        assert!((10_000..40_000).contains(&measure(&top)));
        for _ in 0..2100 {
            fs::create_dir(top.join("b")).unwrap();
            fs::rename(top.join("a"), top.join("b/a")).unwrap();
            fs::rename(top.join("b"), top.join("a")).unwrap();
        }
        assert_eq!(measure(&top), UNMEASURABLE_BYTES);
        remove(&top).unwrap();
        assert!(!top.exists());
    }
}
