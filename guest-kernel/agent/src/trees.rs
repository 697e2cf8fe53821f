//! Sends and receives whole trees of files, in a guest that may have no `tar`.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::Path;
use std::time::Duration;

use guest_protocol::files::{Body, Item, Packed};
use guest_protocol::tree;
use guest_protocol::wire::{self, Reply};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps};

use crate::Doing;
use crate::account::Account;
use crate::files::{make_parents, receive_bytes};

/// The name under which a file arrives, beside the file that it is to replace.
const ARRIVING: &str = ".sandboxd-arriving";

pub fn pack(host: &File, top: &Path, follows_top: bool) -> io::Result<()> {
    top.symlink_metadata().doing(&format!("use {}", top.display()))?;
    let mut host = BufWriter::with_capacity(wire::CHUNK, host);
    wire::send(&mut host, &Reply::Done)?;
    let walked = tree::walk(top, follows_top, &mut |packed, contents| {
        wire::send(&mut host, &Some(&packed))?;
        if let Packed::Item { item: Item { body: Body::File, .. }, .. } = packed {
            // The host sees that the file is short, and reads on to the reason.
            wire::send_input(&mut host, contents)
                .inspect_err(|_| _ = wire::send_input(&mut host, io::empty()))?;
        }
        Ok(())
    });
    wire::send(&mut host, &None::<Packed>)?;
    host.flush()?;
    walked
}

pub fn unpack(host: &File, account: &Account) -> io::Result<()> {
    let mut host = BufReader::with_capacity(wire::CHUNK, host);
    let mut dirs = Vec::new();
    while let Some(mut item) = wire::receive::<Option<Item>>(&mut host)? {
        let path = account.resolve(OsStr::from_bytes(&item.path).as_ref());
        if matches!(item.body, Body::Dir { is_kept } if !(is_kept && path.is_dir())) {
            dirs.push((path.clone(), item.mode, item.modified));
            // In a mount, not even root can write in a directory that is closed to its owner.
            item.mode |= 0o700;
        }
        place(&mut host, account, &path, item).doing(&format!("make {}", path.display()))?;
    }
    // Last, as each new entry changes its directory's time.
    for (dir, mode, modified) in dirs.into_iter().rev() {
        if mode & 0o700 != 0o700 && dir.is_dir() && !dir.is_symlink() {
            fs::set_permissions(&dir, fs::Permissions::from_mode(mode))?;
        }
        if !modified.is_zero() {
            set_modified(&dir, modified)?;
        }
    }
    Ok(())
}

fn place(host: impl Read, account: &Account, path: &Path, item: Item) -> io::Result<()> {
    make_parents(path, account)?;
    let is_in_the_way = match item.body {
        Body::File | Body::Existing => false,
        // A symlink to a directory will do, such as /bin.
        Body::Dir { .. } => !path.is_dir(),
        Body::Symlink(_) | Body::HardLink(_) | Body::Fifo => true,
    };
    if is_in_the_way {
        let _ = fs::remove_file(path);
    }
    match item.body {
        Body::Dir { is_kept } if path.is_dir() && (is_kept || path.is_symlink()) => return Ok(()),
        Body::Dir { .. } => fs::create_dir_all(path)?,
        Body::File => receive_file(host, path)?,
        Body::Symlink(target) => symlink(OsStr::from_bytes(&target), path)?,
        Body::HardLink(other) => {
            return fs::hard_link(account.resolve(OsStr::from_bytes(&other).as_ref()), path);
        }
        Body::Fifo => rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::empty(), 0)?,
        Body::Existing => return set_modified(&path.canonicalize()?, item.modified),
    }
    lchown(path, Some(account.uid), Some(account.gid))?;
    // After the change of owner, which clears the setuid bit.
    if !path.is_symlink() {
        fs::set_permissions(path, fs::Permissions::from_mode(item.mode))?;
    }
    if path.is_symlink() || !path.is_dir() {
        set_modified(path, item.modified)?;
    }
    Ok(())
}

/// If this fails, an old file at `path` is whole, and there is no new one.
fn receive_file(mut host: impl Read, path: &Path) -> io::Result<()> {
    let mut receive_at = |path: &Path| {
        let file = File::create_new(path)?;
        receive_bytes(&mut host, &file).inspect_err(|_| _ = fs::remove_file(path))
    };
    match receive_at(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            let arriving =
                path.with_file_name(format!("{ARRIVING}-{}", rustix::thread::gettid().as_raw_pid()));
            receive_at(&arriving)?;
            fs::rename(&arriving, path).inspect_err(|_| _ = fs::remove_file(&arriving))
        }
        received => received,
    }
}

fn set_modified(path: &Path, since_1970: Duration) -> io::Result<()> {
    let time = Timespec::try_from(since_1970).unwrap_or_default();
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
