//! Receives a file from the host. An upload that fails leaves the old file whole, and no new one.
//!
//! The new contents wait in a nameless file, and are then copied over the old ones. A rename would be cheaper, but
//! would break hard links and bind mounts, and a watcher would see a new file where it expects a write.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

use guest_protocol::wire::{self, Reply};
use rustix::fs::{FallocateFlags, XattrFlags};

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
    let is_new = path.symlink_metadata().is_err();
    let file = open(path, File::options().write(true).create(true))?;
    if is_new {
        return receive_in_place(host, path, &file, attributes).inspect_err(|_| _ = fs::remove_file(path));
    }
    let Some(staged) = staging_file(path, &file)? else {
        let file = open(path, File::options().write(true).truncate(true))?;
        return receive_in_place(host, path, &file, attributes);
    };
    wire::send(host, &Reply::Done)?;
    receive_bytes(host, &staged)?;
    attributes.apply(path, &file)?;
    file.set_len(0)?;
    move_contents(&staged, &file)
}

fn receive_in_place(host: &File, path: &Path, file: &File, attributes: &Attributes<'_>) -> io::Result<()> {
    attributes.apply(path, file)?;
    wire::send(host, &Reply::Done)?;
    receive_bytes(host, file)
}

/// A nameless file on the file system of `file`. `None` for a device, or a file system like /proc that has none.
fn staging_file(path: &Path, file: &File) -> io::Result<Option<File>> {
    let found = file.metadata()?;
    if !found.is_file() {
        return Ok(None);
    }
    // In the file system's top directory, as the watchers of a directory hear of writes to its nameless files too.
    let real_path = path.canonicalize()?;
    let is_same_device =
        |dir: &&Path| dir.metadata().is_ok_and(|dir| dir.is_dir() && dir.dev() == found.dev());
    let Some(top) = real_path.ancestors().filter(is_same_device).last() else { return Ok(None) };
    match File::options().read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE).open(top) {
        Ok(staged) => Ok(Some(staged)),
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(None),
        Err(error) => Err(error),
    }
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
    fn apply(&self, path: &Path, file: &File) -> io::Result<()> {
        let found = file.metadata()?;
        // /proc/sys refuses even a change of owner that changes nothing.
        let has_other_owner = found.uid() != self.account.uid || found.gid() != self.account.gid;
        if found.is_file() && has_other_owner {
            fchown(file, Some(self.account.uid), Some(self.account.gid))?;
        }
        if let Some(mode) = self.mode {
            file.set_permissions(fs::Permissions::from_mode(mode))?;
        }
        for name in metadata_names(path) {
            rustix::fs::fremovexattr(file, &name)?;
        }
        for (key, value) in self.metadata {
            let name = format!("{METADATA_PREFIX}{key}");
            rustix::fs::fsetxattr(file, name, value.as_bytes(), XattrFlags::empty())?;
        }
        Ok(())
    }
}
