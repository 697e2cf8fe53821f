//! Writes a file atomically, and clears a directory.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use crate::Error;
use crate::error::Doing;

/// Replaces a file atomically and durably. Only this user can read the new file.
pub(crate) fn write_private(path: &Path, bytes: &[u8]) -> Result<(), Error> {
    replace(path, bytes).on("write", path)
}

fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let dir = path.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(dir)?.sync_all()
}

/// Removes each file and directory in `dir` whose name `keep` rejects. Returns how many were removed.
pub(crate) fn remove_all_but(dir: &Path, keep: impl Fn(&str) -> bool) -> usize {
    let Ok(entries) = fs::read_dir(dir) else {
        return 0;
    };
    let mut removed = 0;
    for entry in entries.flatten() {
        if keep(&entry.file_name().to_string_lossy()) {
            continue;
        }
        let path = entry.path();
        if fs::remove_dir_all(&path).is_ok() || fs::remove_file(&path).is_ok() {
            removed += 1;
        }
    }
    removed
}
