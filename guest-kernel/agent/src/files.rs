//! Reads, writes and lists files for the host.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown, fchown, lchown, symlink};
use std::path::Path;
use std::time::SystemTime;

use guest_protocol::files::{Body, Entry, FileOp, Item};
use guest_protocol::wire::{self, Kind, Reply};
use rustix::fs::XattrFlags;

use crate::account::{Account, Names};
use crate::{Doing, watch};

const METADATA_PREFIX: &str = "user.e2b.";
const MAX_ATTRIBUTE: usize = 4096;
const ENTRIES_PER_REPLY: usize = 256;

/// Returns the last reply, and sends any before it.
pub fn perform(host: &File, account: &Account, path: &Path, op: FileOp) -> io::Result<Reply> {
    let names = Names::read();
    let described = |path: &Path| Ok(Reply::Entries(vec![describe(path, &names)?]));
    let outcome = match op {
        FileOp::Stat => described(path),
        FileOp::List { depth } => list(host, path, depth, &names).map(|()| Reply::Done),
        FileOp::MakeDir if path.is_dir() => Err(ErrorKind::AlreadyExists.into()),
        FileOp::MakeDir => make_dirs(path, account).and_then(|()| described(path)),
        FileOp::Move { to } => {
            let to = account.resolve(to.as_ref());
            let moved = path
                .symlink_metadata()
                .and_then(|_| make_parents(&to, account))
                .and_then(|()| fs::rename(path, &to));
            moved.and_then(|()| described(&to))
        }
        FileOp::Remove => match path.symlink_metadata() {
            Ok(found) if found.is_dir() => fs::remove_dir_all(path),
            Ok(_) => fs::remove_file(path),
            Err(_) => Ok(()),
        }
        .map(|()| Reply::Done),
        FileOp::Read { offset } => read(host, path, offset, &names).map(|()| Reply::Done),
        FileOp::Write { mode, metadata } => {
            write(host, path, account, mode, &metadata).and_then(|()| described(path))
        }
        FileOp::Watch { recursive } => watch::run(host, path, recursive).map(|()| Reply::Done),
    };
    outcome.doing(&format!("use {}", path.display()))
}

pub fn describe(path: &Path, names: &Names) -> io::Result<Entry> {
    let found = path.metadata().or_else(|_| path.symlink_metadata())?;
    let metadata = metadata_names(path).into_iter().filter_map(|name| {
        let mut value = [0; MAX_ATTRIBUTE];
        let length = rustix::fs::getxattr(path, &name, &mut value).ok()?;
        Some((
            name[METADATA_PREFIX.len()..].to_owned(),
            String::from_utf8_lossy(&value[..length]).into_owned(),
        ))
    });
    Ok(Entry {
        path: path.to_string_lossy().into_owned(),
        mode: found.mode(),
        size: found.len(),
        owner: names.user(found.uid()),
        group: names.group(found.gid()),
        modified: found.modified()?.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default(),
        link_target: path.read_link().ok().map(|target| target.to_string_lossy().into_owned()),
        metadata: metadata.collect(),
    })
}

fn metadata_names(path: &Path) -> Vec<String> {
    let mut list = [0; MAX_ATTRIBUTE];
    let length = rustix::fs::listxattr(path, &mut list).unwrap_or(0);
    let list = String::from_utf8_lossy(&list[..length]);
    list.split('\0').filter(|name| name.starts_with(METADATA_PREFIX)).map(String::from).collect()
}

/// Each folder comes before what it holds. Links are not followed.
fn list(host: &File, dir: &Path, depth: u32, names: &Names) -> io::Result<()> {
    let children = |dir: &Path, depth: u32| {
        let mut paths: Vec<_> = fs::read_dir(dir)?.flatten().map(|entry| (entry.path(), depth)).collect();
        paths.sort_by(|a, b| b.cmp(a));
        io::Result::Ok(paths)
    };
    let (mut waiting, mut batch) = (children(dir, 1)?, Vec::new());
    while let Some((path, level)) = waiting.pop() {
        // It may have been removed meanwhile.
        batch.extend(describe(&path, names));
        if level < depth && !path.is_symlink() {
            waiting.extend(children(&path, level + 1).unwrap_or_default());
        }
        if batch.len() == ENTRIES_PER_REPLY || waiting.is_empty() {
            wire::send(host, &Reply::Entries(std::mem::take(&mut batch)))?;
        }
    }
    Ok(())
}

fn make_dirs(dir: &Path, account: &Account) -> io::Result<()> {
    let missing: Vec<_> = dir.ancestors().take_while(|dir| !dir.is_dir()).collect();
    missing.into_iter().rev().try_for_each(|dir| match fs::create_dir(dir) {
        Ok(()) => chown(dir, Some(account.uid), Some(account.gid)),
        Err(_) if dir.is_dir() => Ok(()),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(ErrorKind::NotADirectory.into()),
        Err(error) => Err(error),
    })
}

fn make_parents(path: &Path, account: &Account) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| make_dirs(parent, account))
}

/// Opening a FIFO would otherwise wait for its other end.
fn open(path: &Path, options: &mut fs::OpenOptions) -> io::Result<File> {
    let file = options.custom_flags(libc::O_NONBLOCK).open(path)?;
    if file.metadata()?.is_dir() { Err(ErrorKind::IsADirectory.into()) } else { Ok(file) }
}

fn read(host: &File, path: &Path, offset: u64, names: &Names) -> io::Result<()> {
    let (mut file, mut buffer) = (open(path, File::options().read(true))?, vec![0; wire::CHUNK]);
    if offset > 0 {
        file.seek(SeekFrom::Start(offset))?;
    }
    wire::send(host, &Reply::Entries(vec![describe(path, names)?]))?;
    loop {
        let length = file.read(&mut buffer)?;
        wire::write_frame(host, Kind::Stdout, &buffer[..length])?;
        if length == 0 {
            return Ok(());
        }
    }
}

fn write(
    host: &File,
    path: &Path,
    account: &Account,
    mode: Option<u32>,
    metadata: &[(String, String)],
) -> io::Result<()> {
    make_parents(path, account)?;
    let file = open(path, File::options().write(true).create(true).truncate(true))?;
    if file.metadata()?.is_file() {
        fchown(&file, Some(account.uid), Some(account.gid))?;
    }
    mode.map_or(Ok(()), |mode| file.set_permissions(fs::Permissions::from_mode(mode)))?;
    metadata_names(path).iter().try_for_each(|name| rustix::fs::fremovexattr(&file, name))?;
    for (key, value) in metadata {
        rustix::fs::fsetxattr(
            &file,
            format!("{METADATA_PREFIX}{key}"),
            value.as_bytes(),
            XattrFlags::empty(),
        )?;
    }
    wire::send(host, &Reply::Done)?;
    receive_bytes(host, &file)
}

fn receive_bytes(host: &File, mut file: &File) -> io::Result<()> {
    loop {
        match wire::read_frame(host)? {
            (_, bytes) if bytes.is_empty() => return Ok(()),
            (_, bytes) => file.write_all(&bytes)?,
        }
    }
}

/// Makes the files that the host sends, in a guest that may have no `tar`.
pub fn unpack(host: &File, account: &Account) -> io::Result<()> {
    while let Some(item) = wire::receive::<Option<Item>>(host)? {
        let path = account.resolve(OsStr::from_bytes(&item.path).as_ref());
        place(host, account, &path, item).doing(&format!("make {}", path.display()))?;
    }
    Ok(())
}

fn place(host: &File, account: &Account, path: &Path, item: Item) -> io::Result<()> {
    make_parents(path, account)?;
    if !path.is_dir() {
        let _ = fs::remove_file(path);
    }
    let own = || lchown(path, Some(account.uid), Some(account.gid));
    match item.body {
        Body::Dir { is_kept } if path.is_dir() && (is_kept || path.is_symlink()) => return Ok(()),
        Body::Dir { .. } => fs::create_dir_all(path)?,
        Body::File => {
            let file = File::create_new(path)?;
            receive_bytes(host, &file)?;
            SystemTime::UNIX_EPOCH
                .checked_add(item.modified)
                .map_or(Ok(()), |time| file.set_modified(time))?;
        }
        Body::Symlink(target) => return symlink(OsStr::from_bytes(&target), path).and_then(|()| own()),
        Body::HardLink(other) => {
            return fs::hard_link(account.resolve(OsStr::from_bytes(&other).as_ref()), path);
        }
    }
    // In this order, as a change of owner clears the set-user bit.
    own().and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(item.mode)))
}
