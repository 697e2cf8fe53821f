//! Finds the data directory, writes a file atomically, syncs a directory, and clears a directory.

use std::fs::{self, File};
use std::io::{self, Write};
#[cfg(feature = "cli")]
use std::os::unix::fs::MetadataExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::Error;
use crate::error::Doing;

/// `$SANDBOXD_DATA_DIR`, else `$XDG_DATA_HOME/sandboxd`, else `~/.local/share/sandboxd`.
pub(crate) fn default_data_dir() -> PathBuf {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(dir) = variable("SANDBOXD_DATA_DIR") {
        return dir;
    }
    match variable("XDG_DATA_HOME") {
        Some(data_home) => data_home.join("sandboxd"),
        None => std::env::home_dir().unwrap_or_default().join(".local/share/sandboxd"),
    }
}

/// A config file or an MCP client passes `~` on as it is, where a shell would not.
#[cfg(feature = "cli")]
pub(crate) fn expand_home(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.to_owned(),
    }
}

/// Replaces a file atomically and durably. Only this user can read the new file.
pub(crate) fn write_private(path: &Path, bytes: &[u8]) -> Result<(), Error> {
    replace(path, bytes).on("write", path)
}

fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let dir = path.parent().unwrap_or(Path::new("."));
    // The crate's own ways to create and write hide the error's code, by which callers tell a full disk.
    let create = |path: &Path| File::options().write(true).create_new(true).mode(0o600).open(path);
    let file = tempfile::Builder::new().make_in(dir, create)?;
    file.as_file().write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(dir)?.sync_all()
}

/// Makes the entries of `dir` durable, and those that lead to `dir` on its file system.
#[cfg(feature = "cli")]
pub(crate) fn sync_dir_and_ancestors(dir: &Path) -> Result<(), Error> {
    let dir = std::path::absolute(dir).on("find", dir)?;
    let device = fs::metadata(&dir).on("sync", &dir)?.dev();
    for ancestor in dir.ancestors() {
        let handle = match File::open(ancestor) {
            // We did not make a directory that we may not read.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => break,
            opened => opened.on("sync", ancestor)?,
        };
        if handle.metadata().on("sync", ancestor)?.dev() != device {
            break;
        }
        handle.sync_all().on("sync", ancestor)?;
    }
    Ok(())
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
