//! Receives a file from the host. An upload that fails leaves the old file whole, and no new one.
//!
//! The new contents wait in a nameless file, which then gets the name or is copied over the old file. A rename would
//! be cheaper, but would break hard links and bind mounts, and a watcher would see a new file where it expects a write.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use guest_protocol::wire::{self, Reply};
use rustix::fs::{AtFlags, CWD, FallocateFlags, XattrFlags};

use crate::account::Account;
use crate::files::{METADATA_PREFIX, metadata_names, open, receive_bytes};

const PIECE_BYTES: u64 = 1 << 20;

/// What an uploaded file gets, beside its contents.
pub struct Attributes<'a> {
    pub account: &'a Account,
    pub mode: Option<u32>,
    pub metadata: &'a [(String, String)],
}

pub fn receive(host: &File, path: &Path, attributes: &Attributes<'_>) -> io::Result<()> {
    // Opened now, so that a file that cannot be written is refused before the upload.
    let old = match open(path, File::options().write(true)) {
        Ok(file) => Some(file),
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        Err(error) => return Err(error),
    };
    let Some(staged) = staging_file(path, old.as_ref())? else {
        let file = open_emptied(path, attributes)?;
        wire::send(host, &Reply::Done)?;
        return receive_bytes(host, &file);
    };
    // Before the upload, so that bad metadata is refused while the old file is unchanged.
    attributes.apply(&staged)?;
    wire::send(host, &Reply::Done)?;
    receive_bytes(host, &staged)?;

    // This fails if the path exists, as it may by now even if it was new, or lies in a host's folder.
    if rustix::fs::linkat(&staged, "", CWD, path, AtFlags::EMPTY_PATH).is_ok() {
        // This changes nothing, but tells watchers of a write. They would not hear of one through `staged`.
        return open(path, File::options().write(true))?.set_len(staged.metadata()?.len());
    }
    move_contents(&staged, &open_emptied(path, attributes)?)
}

/// Opens or creates the file at `path`, with no contents and the upload's attributes in place of its own.
fn open_emptied(path: &Path, attributes: &Attributes<'_>) -> io::Result<File> {
    let file = open(path, File::options().write(true).create(true))?;
    for name in metadata_names(path) {
        rustix::fs::fremovexattr(&file, &name)?;
    }
    attributes.apply(&file)?;
    // Emptied last, so that the contents stay if an attribute is refused.
    if file.metadata()?.is_file() {
        file.set_len(0)?;
    }
    Ok(file)
}

/// A nameless file on the file system of `path`. `None` for a device, or a file system like /proc that has none.
fn staging_file(path: &Path, old: Option<&File>) -> io::Result<Option<File>> {
    let existing = match old {
        Some(file) if !file.metadata()?.is_file() => return Ok(None),
        Some(_) => path,
        None => path.parent().unwrap_or(path),
    };
    // The watchers of a directory hear of writes to its nameless files too, so this keeps away from `path`.
    let Some(top) = top_of_file_system(existing) else { return Ok(None) };
    match File::options().read(true).write(true).custom_flags(libc::O_TMPFILE).open(top) {
        Ok(staged) => Ok(Some(staged)),
        Err(error) if error.kind() == io::ErrorKind::StorageFull => Err(error),
        Err(_) => Ok(None),
    }
}

fn top_of_file_system(path: &Path) -> Option<PathBuf> {
    // A host's folder has no nameless files, so the root disk stands in.
    if rustix::fs::statfs(path).ok()?.f_type == libc::FUSE_SUPER_MAGIC {
        return Some("/".into());
    }
    let device = path.metadata().ok()?.dev();
    let is_on_device = |dir: &&Path| dir.metadata().is_ok_and(|dir| dir.is_dir() && dir.dev() == device);
    path.canonicalize().ok()?.ancestors().filter(is_on_device).last().map(Path::to_owned)
}

/// Frees each piece of `staged` before it writes that piece, so the copy needs no room of its own.
fn move_contents(mut staged: &File, mut file: &File) -> io::Result<()> {
    staged.rewind()?;
    let mut piece = Vec::new();
    let mut offset = 0;
    loop {
        piece.clear();
        let count = staged.take(PIECE_BYTES).read_to_end(&mut piece)? as u64;
        if count < PIECE_BYTES {
            // The last piece. This is cheaper than a hole, which has the piece written to the disk first.
            staged.set_len(0)?;
            return file.write_all(&piece);
        }
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // If that is not possible, there may still be room for both copies.
        let _ = rustix::fs::fallocate(staged, punch, offset, count);
        file.write_all(&piece)?;
        offset += count;
    }
}

impl Attributes<'_> {
    fn apply(&self, file: &File) -> io::Result<()> {
        let found = file.metadata()?;
        // /proc/sys refuses even a change of owner that changes nothing.
        let has_other_owner = found.uid() != self.account.uid || found.gid() != self.account.gid;
        if found.is_file() && has_other_owner {
            fchown(file, Some(self.account.uid), Some(self.account.gid))?;
        }
        if let Some(mode) = self.mode {
            file.set_permissions(fs::Permissions::from_mode(mode))?;
        }
        for (key, value) in self.metadata {
            let name = format!("{METADATA_PREFIX}{key}");
            rustix::fs::fsetxattr(file, name, value.as_bytes(), XattrFlags::empty())?;
        }
        Ok(())
    }
}
