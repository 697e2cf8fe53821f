//! Reads, writes and lists files for the host.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, chown};
use std::path::Path;
use std::time::SystemTime;

use guest_protocol::files::{Entry, FileOp};
use guest_protocol::wire::{self, Kind, Reply};

use crate::account::{Account, Names};
use crate::upload::{self, Attributes};
use crate::{Doing, watch};

pub const METADATA_PREFIX: &str = "user.e2b.";
const MAX_ATTRIBUTE: usize = 4096;
const ENTRIES_PER_REPLY: usize = 256;

/// Returns the last reply, and sends any before it.
pub fn perform(host: &File, account: &Account, path: &Path, op: FileOp) -> io::Result<Reply> {
    apply(host, account, path, op).doing(&format!("use {}", path.display()))
}

fn apply(host: &File, account: &Account, path: &Path, op: FileOp) -> io::Result<Reply> {
    let names = Names::read();
    let entry_reply = |path: &Path| Ok(Reply::Entries(vec![describe(path, &names)?]));
    match op {
        FileOp::Stat => entry_reply(path),
        FileOp::List { depth } => list(host, path, depth, &names).map(|()| Reply::Done),
        FileOp::MakeDir if path.is_dir() => Err(ErrorKind::AlreadyExists.into()),
        FileOp::MakeDir => {
            make_dirs(path, account)?;
            entry_reply(path)
        }
        FileOp::Move { to } => {
            let to = account.resolve(to.as_ref());
            // A missing source must fail before any directory is made.
            path.symlink_metadata()?;
            make_parents(&to, account)?;
            fs::rename(path, &to)?;
            entry_reply(&to)
        }
        FileOp::Remove => remove(path).map(|()| Reply::Done),
        FileOp::Read { offset } => read(host, path, offset, &names).map(|()| Reply::Done),
        FileOp::Write { mode, metadata } => {
            make_parents(path, account)?;
            upload::receive(host, path, &Attributes { account, mode, metadata: &metadata })?;
            entry_reply(path)
        }
        FileOp::Watch { recursive } => watch::run(host, path, recursive).map(|()| Reply::Done),
        FileOp::KeepWatch { id, recursive, received } => {
            watch::keep(host, id, path, recursive, received).map(|()| Reply::Done)
        }
    }
}

/// Removing what does not exist succeeds.
fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => refuse_stand_in(path),
    }
}

/// An answer in JSON shows a name that is not UTF-8 with U+FFFD in it. Removing that name must not seem to work.
fn refuse_stand_in(path: &Path) -> io::Result<()> {
    let text = path.to_string_lossy();
    let Some(garbled) = path.ancestors().filter(|path| path.to_string_lossy().contains('\u{fffd}')).last()
    else {
        return Ok(());
    };
    for entry in fs::read_dir(garbled.with_file_name("")).into_iter().flatten().flatten() {
        let other = entry.path();
        if other != garbled && Path::new(&*text).starts_with(&*other.to_string_lossy()) {
            return Err(not_utf8(&other));
        }
    }
    Ok(())
}

fn not_utf8(path: &Path) -> io::Error {
    let why =
        format!("the name of {path:?} is not UTF-8, so JSON cannot hold it; use a command, or `sandboxd cp`");
    io::Error::new(ErrorKind::InvalidFilename, why)
}

pub fn describe(path: &Path, names: &Names) -> io::Result<Entry> {
    let found = path.metadata().or_else(|_| path.symlink_metadata())?;
    let metadata = metadata_names(path).into_iter().filter_map(|name| {
        let mut value = [0; MAX_ATTRIBUTE];
        let length = rustix::fs::getxattr(path, &name, &mut value).ok()?;
        let key = name[METADATA_PREFIX.len()..].to_owned();
        Some((key, String::from_utf8_lossy(&value[..length]).into_owned()))
    });
    let link_target = path.is_symlink().then(|| path.canonicalize().unwrap_or_else(|_| path.into()));
    Ok(Entry {
        path: path.to_string_lossy().into_owned(),
        mode: found.mode(),
        size: found.len(),
        owner: names.user(found.uid()),
        group: names.group(found.gid()),
        modified: found.modified()?.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default(),
        link_target: link_target.map(|target| target.to_string_lossy().into_owned()),
        metadata: metadata.collect(),
    })
}

pub fn metadata_names(path: &Path) -> Vec<String> {
    let mut list = [0; MAX_ATTRIBUTE];
    let length = rustix::fs::listxattr(path, &mut list).unwrap_or(0);
    let list = String::from_utf8_lossy(&list[..length]);
    list.split('\0').filter(|name| name.starts_with(METADATA_PREFIX)).map(String::from).collect()
}

/// Each directory comes before its contents. Symlinks are not followed.
fn list(host: &File, dir: &Path, depth: u32, names: &Names) -> io::Result<()> {
    let children = |dir: &Path, depth: u32| {
        let mut paths: Vec<_> = fs::read_dir(dir)?.flatten().map(|entry| (entry.path(), depth)).collect();
        // In reverse, as they are popped from the end.
        paths.sort_by(|a, b| b.cmp(a));
        io::Result::Ok(paths)
    };
    let mut waiting = children(dir, 1)?;
    let mut batch = Vec::new();
    while let Some((path, level)) = waiting.pop() {
        if path.to_str().is_none() {
            return Err(not_utf8(&path));
        }
        // The file may have been removed meanwhile.
        if let Ok(entry) = describe(&path, names) {
            batch.push(entry);
        }
        if level < depth && !path.is_symlink() {
            waiting.extend(children(&path, level + 1).unwrap_or_default());
        }
        if batch.len() == ENTRIES_PER_REPLY || waiting.is_empty() {
            wire::send(host, &Reply::Entries(std::mem::take(&mut batch)))?;
        }
    }
    Ok(())
}

pub fn make_dirs(dir: &Path, account: &Account) -> io::Result<()> {
    let missing: Vec<_> = dir.ancestors().take_while(|dir| !dir.is_dir()).collect();
    for dir in missing.into_iter().rev() {
        match fs::create_dir(dir) {
            Ok(()) => chown(dir, Some(account.uid), Some(account.gid))?,
            Err(_) if dir.is_dir() => {}
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                return Err(ErrorKind::NotADirectory.into());
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

pub fn make_parents(path: &Path, account: &Account) -> io::Result<()> {
    match path.parent() {
        Some(parent) => make_dirs(parent, account),
        None => Ok(()),
    }
}

/// Opens without blocking, since opening a FIFO would otherwise wait for its other end.
pub fn open(path: &Path, options: &mut fs::OpenOptions) -> io::Result<File> {
    let file = options.custom_flags(libc::O_NONBLOCK).open(path)?;
    if file.metadata()?.is_dir() { Err(ErrorKind::IsADirectory.into()) } else { Ok(file) }
}

fn read(host: &File, path: &Path, offset: u64, names: &Names) -> io::Result<()> {
    let mut file = open(path, File::options().read(true))?;
    let mut buffer = vec![0; wire::CHUNK];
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

pub fn receive_bytes(mut host: impl Read, mut file: &File) -> io::Result<()> {
    loop {
        let (_, bytes) = wire::read_frame(&mut host)?;
        if bytes.is_empty() {
            return Ok(());
        }
        file.write_all(&bytes)?;
    }
}
