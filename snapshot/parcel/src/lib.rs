//! A snapshot's folder in a form that travels: each file compressed, and named by the hash of its content.
//!
//! It is a part of `sandboxd`, with no promise of its own. The formats are described in `docs/cluster.md`.
//!
//! ```
//! # let dir = tempfile::tempdir()?;
//! # let (from, to) = (dir.path().join("from"), dir.path().join("to"));
//! # std::fs::create_dir(&from)?;
//! std::fs::write(from.join("layer"), "bytes")?;
//! let mut bundle = Vec::new();
//! parcel::write_bundle(&mut bundle, "a note", parcel::open_folder(&from)?)?;
//!
//! let bundle = parcel::Bundle::<_, String>::open(&bundle[..])?;
//! assert_eq!(bundle.note(), "a note");
//! bundle.unpack(&to)?;
//! assert_eq!(std::fs::read(to.join("layer"))?, b"bytes");
//! # Ok::<(), std::io::Error>(())
//! ```

mod bundle;
mod packing;
mod shelf;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

pub use bundle::{Bundle, write_bundle};
use serde::{Deserialize, Serialize};
pub use shelf::Shelf;

/// Names one file of a folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    /// Its name in the folder.
    pub name: String,
    /// BLAKE3 of its packed form before compression, in hex.
    pub hash: String,
}

/// An open file, which can be read even if its folder is removed.
#[derive(Debug)]
pub struct Source {
    name: String,
    path: PathBuf,
    file: File,
}

/// An open file with its label.
#[derive(Debug)]
pub struct Parcel {
    /// What it is called, and what it holds.
    pub label: Label,
    file: File,
}

impl Source {
    /// The file at `path`, under this name.
    pub fn open(name: &str, path: &Path) -> io::Result<Self> {
        let path = path.canonicalize()?;
        Ok(Self { name: name.into(), file: File::open(&path)?, path })
    }
}

/// The files of `dir`, in the order of their names. Links are followed.
pub fn open_folder(dir: &Path) -> io::Result<Vec<Source>> {
    let open = |entry: io::Result<fs::DirEntry>| {
        entry.and_then(|entry| Source::open(&entry.file_name().to_string_lossy(), &entry.path()))
    };
    let mut sources = fs::read_dir(dir)?.map(open).collect::<io::Result<Vec<_>>>()?;
    sources.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(sources)
}

impl Label {
    /// Both parts become paths.
    fn check(&self) -> io::Result<()> {
        let is_word = |text: &str| {
            (1..=64).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
        };
        if is_word(&self.name) && is_word(&self.hash) {
            return Ok(());
        }
        Err(damaged(&format!("{:?} cannot name a file", format!("{:.80}", self.name))))
    }
}

fn damaged(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("it is damaged: {why}"))
}

/// Has `fill` make the files of a new folder, which then appears at `dir`, whole and synced. `work` is on the
/// same file system.
fn publish_folder(work: &Path, dir: &Path, fill: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    use std::os::unix::fs::PermissionsExt;
    let parent = dir.parent().unwrap_or(work);
    fs::create_dir_all(parent)?;
    let draft = tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o700)).tempdir_in(work)?;
    fill(draft.path())?;
    File::open(draft.path())?.sync_all()?;
    match fs::rename(draft.path(), dir) {
        // Another caller was quicker, with the same files.
        Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(()),
        renamed => renamed.and_then(|()| File::open(parent)?.sync_all()),
    }
}
