//! Writes a file whole, and clears a folder.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use crate::Error;
use crate::error::Doing;

/// Replaces a file, whole or not at all, with one that only this user can read.
pub(crate) fn write_private(path: &Path, bytes: &[u8]) -> Result<(), Error> {
    let write = || {
        let dir = path.parent().unwrap_or(Path::new("."));
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(bytes).and_then(|()| file.as_file().sync_all())?;
        file.persist(path)?;
        File::open(dir)?.sync_all()
    };
    write().on("write", path)
}

/// Returns how many it removed.
pub(crate) fn remove_all_but(dir: &Path, keep: impl Fn(&str) -> bool) -> usize {
    let strays = fs::read_dir(dir)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| !keep(&entry.file_name().to_string_lossy()));
    strays
        .filter(|entry| fs::remove_dir_all(entry.path()).or_else(|_| fs::remove_file(entry.path())).is_ok())
        .count()
}
