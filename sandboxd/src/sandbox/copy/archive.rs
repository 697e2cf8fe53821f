//! A tar stream's side of a copy.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use guest_kernel::files::{Body, Item, Packed};
use guest_kernel::tree::Visit;
use shared_folders::path;
use tar::{EntryType, Header};

use super::Whole;
use crate::sandbox::Failure;

/// Fails for a path that leaves its root.
fn relative(path: &[u8]) -> io::Result<Vec<u8>> {
    Ok(oci_disk::entry_path(path).map_err(io::Error::other)?.join(&b'/'))
}

/// Gives `visit` each file of an archive, which may be compressed.
pub(super) fn read(archive: &mut impl BufRead, visit: &mut Visit<'_>) -> io::Result<()> {
    // The user's own stream may expand to any size.
    let mut decompressed = oci_disk::decompress(archive, u32::MAX.into())?;
    oci_disk::each_entry::<io::Error>(&mut decompressed, |entry, _| {
        let path = relative(&entry.path_bytes())?;
        let link = entry.link_name_bytes().unwrap_or_default();
        let body = match entry.header().entry_type() {
            EntryType::Directory => Body::Dir { is_kept: false },
            EntryType::Regular | EntryType::GNUSparse => Body::File,
            EntryType::Symlink => Body::Symlink(link.into()),
            EntryType::Link => Body::HardLink(relative(&link)?),
            EntryType::Fifo => Body::Fifo,
            EntryType::XGlobalHeader => return Ok(()),
            _ => return visit(Packed::LeftOut(path), &mut io::empty()),
        };
        let modified = Duration::from_secs(entry.header().mtime().unwrap_or(0));
        let item = Item { path, mode: entry.header().mode()? & 0o7777, modified, body };
        let size = entry.size();
        visit(Packed::Item { item, size, uid: 0, gid: 0 }, &mut Whole { contents: entry, missing: size })
    })
}

/// Writes the files that `produce` gives, under the name `top`.
pub(super) fn write(
    output: impl Write,
    top: &Path,
    produce: impl FnOnce(&mut Visit<'_>) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let name_of = |path: &[u8]| {
        if !path::names(path).all(path::is_name) {
            return Err(io::Error::other(format!(
                "the guest named {}, which is outside the directory",
                path.escape_ascii()
            )));
        }
        Ok(PathBuf::from(OsStr::from_bytes(&path::join(top.as_os_str().as_bytes(), path))))
    };
    let mut archive = tar::Builder::new(BufWriter::new(output));
    produce(&mut |packed, contents| {
        let Packed::Item { item, size, uid, gid } = packed else { return Ok(()) };
        let name = name_of(&item.path)?;
        let mut header = Header::new_gnu();
        header.set_mode(item.mode & !(libc::S_ISUID | libc::S_ISGID));
        header.set_mtime(item.modified.as_secs());
        header.set_uid(uid.into());
        header.set_gid(gid.into());
        header.set_size(0);
        match item.body {
            Body::File | Body::Existing => {
                header.set_size(size);
                // Any other length would make the rest of the archive mean something else.
                archive.append_data(&mut header, name, contents.chain(io::repeat(0)).take(size))
            }
            Body::Dir { .. } | Body::Fifo => {
                header.set_entry_type(if matches!(item.body, Body::Fifo) {
                    EntryType::Fifo
                } else {
                    EntryType::Directory
                });
                archive.append_data(&mut header, name, io::empty())
            }
            Body::Symlink(target) => {
                header.set_entry_type(EntryType::Symlink);
                append_symlink(&mut archive, header, &name, &target)
            }
            Body::HardLink(other) => {
                header.set_entry_type(EntryType::Link);
                archive.append_link(&mut header, name, name_of(&other)?)
            }
        }
    })?;
    archive.into_inner()?.flush()?;
    Ok(())
}

/// `append_link` would tidy a short target, such as `a/./b/`. It leaves a long one as it is.
fn append_symlink(
    archive: &mut tar::Builder<impl Write>,
    mut header: Header,
    name: &Path,
    target: &[u8],
) -> io::Result<()> {
    match header.set_link_name_literal(target) {
        Ok(()) => archive.append_data(&mut header, name, io::empty()),
        Err(_) => archive.append_link(&mut header, name, OsStr::from_bytes(target)),
    }
}
