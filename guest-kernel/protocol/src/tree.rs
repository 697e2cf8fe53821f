//! Walks a tree of files, for a copy in either direction. Not part of the public API.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::files::{Body, Item, Packed};

/// Takes each file of a tree, with the bytes of a regular file.
pub type Visit<'a> = dyn FnMut(Packed, &mut dyn Read) -> io::Result<()> + 'a;

/// Visits `top` and all that is below it, in the order of their names. No symlink below `top` is followed.
pub fn walk(top: &Path, follows_top: bool, visit: &mut Visit<'_>) -> io::Result<()> {
    let mut first_links = BTreeMap::new();
    let mut waiting = vec![PathBuf::new()];
    while let Some(relative) = waiting.pop() {
        let is_top = relative.as_os_str().is_empty();
        let path = if is_top { top.to_owned() } else { top.join(&relative) };
        let about = |error: io::Error| {
            io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
        };
        let metadata = match path.metadata() {
            Ok(target) if is_top && follows_top => target,
            _ => path.symlink_metadata().map_err(about)?,
        };
        let name = relative.as_os_str().as_bytes().to_vec();
        let Some(body) = body_of(&path, &name, &metadata, &mut first_links).map_err(about)? else {
            visit(Packed::LeftOut(name), &mut io::empty())?;
            continue;
        };
        let mut contents: Box<dyn Read> = Box::new(io::empty());
        let mut size = 0;
        match body {
            Body::File => (contents, size) = open(&path, metadata.len()).map_err(about)?,
            Body::Dir { .. } => {
                let names =
                    fs::read_dir(&path).and_then(|dir| dir.map(|entry| Ok(entry?.file_name())).collect());
                let mut names: Vec<_> = names.map_err(about)?;
                // In reverse, as they are popped from the end.
                names.sort_by(|one, other| other.cmp(one));
                waiting.extend(names.into_iter().map(|name| relative.join(name)));
            }
            _ => {}
        }
        let modified = metadata.modified()?.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let item = Item { path: name, mode: metadata.mode() & 0o7777, modified, body };
        visit(Packed::Item { item, size, uid: metadata.uid(), gid: metadata.gid() }, &mut contents)?;
    }
    Ok(())
}

/// `first_links` has the first name of each file that has several, by its device and inode.
fn body_of(
    path: &Path,
    name: &[u8],
    metadata: &Metadata,
    first_links: &mut BTreeMap<[u64; 2], Vec<u8>>,
) -> io::Result<Option<Body>> {
    if metadata.is_file() && metadata.nlink() > 1 {
        match first_links.entry([metadata.dev(), metadata.ino()]) {
            Entry::Occupied(first) => return Ok(Some(Body::HardLink(first.get().clone()))),
            Entry::Vacant(first) => _ = first.insert(name.into()),
        }
    }
    Ok(match metadata.file_type() {
        kind if kind.is_file() => Some(Body::File),
        kind if kind.is_dir() => Some(Body::Dir { is_kept: false }),
        kind if kind.is_symlink() => Some(Body::Symlink(path.read_link()?.into_os_string().into_vec())),
        kind if kind.is_fifo() => Some(Body::Fifo),
        _ => None,
    })
}

/// The file's bytes and their number, which stays true if the file changes meanwhile.
fn open(path: &Path, size: u64) -> io::Result<(Box<dyn Read>, u64)> {
    /// The files of /proc and /sys do not know their size, and claim no more than a page.
    const UNSURE_BYTES: u64 = 4096;
    const MAX_UNSURE_BYTES: u64 = 64 << 20;
    let file = File::open(path)?;
    if size > UNSURE_BYTES {
        return Ok((Box::new(file.chain(io::repeat(0)).take(size)), size));
    }
    let mut bytes = Vec::new();
    let size = file.take(MAX_UNSURE_BYTES).read_to_end(&mut bytes)? as u64;
    Ok((Box::new(io::Cursor::new(bytes)), size))
}
