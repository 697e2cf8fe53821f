//! Opens the files of a folder that is to be sent, and creates a received folder atomically.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// An open file, which stays readable even if its folder is removed.
#[derive(Debug)]
pub struct SourceFile {
    pub(crate) name: String,
    pub(crate) path: PathBuf,
    pub(crate) file: File,
}

impl SourceFile {
    /// Opens the file at `path`. The receiver will call the file `name`.
    pub fn open(name: &str, path: &Path) -> io::Result<Self> {
        let path = path.canonicalize()?;
        let file = File::open(&path)?;
        Ok(Self { name: name.into(), path, file })
    }
}

/// Opens the files of `dir`, sorted by name. Symlinks are followed.
pub fn open_folder(dir: &Path) -> io::Result<Vec<SourceFile>> {
    let mut sources = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        sources.push(SourceFile::open(&entry.file_name().to_string_lossy(), &entry.path())?);
    }
    sources.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(sources)
}

/// Lets `fill` write the files of a temporary folder under `work`, then syncs that folder and renames it to `dir`.
/// `work` and `dir` must be on the same file system.
pub(crate) fn create_atomically(
    work: &Path,
    dir: &Path,
    fill: impl FnOnce(&Path) -> io::Result<()>,
) -> io::Result<()> {
    let parent = dir.parent().unwrap_or(work);
    fs::create_dir_all(parent)?;
    let draft = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir_in(work)?;
    fill(draft.path())?;
    File::open(draft.path())?.sync_all()?;
    match fs::rename(draft.path(), dir) {
        Ok(()) => File::open(parent)?.sync_all(),
        // Another caller created the folder first, with the same files.
        Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(()),
        Err(error) => Err(error),
    }
}
