//! Writes what a guest sends to this machine. Nothing that the guest sends reaches outside the destination.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use guest_kernel::files::{Body, Item, Packed};
use guest_kernel::tree::Visit;
use rustix::fs::FileType;
use shared_folders::protocol::{Change, IfExists, NewTime, Request, Target, Time};
use shared_folders::{Errno, Files, Folder, Rules, path};

use crate::cli::Failure;
use crate::error::Doing;
use crate::random;

struct Destination<'a> {
    /// As the user typed it.
    top: &'a Path,
    keeps_top: bool,
    /// The directory that holds the top, or the top itself once that is known to be a directory.
    folder: Option<Folder>,
    /// Their modes and times are set last, as entries are still being made in them.
    dirs: Vec<Item>,
}

/// Makes the files that `produce` gives, at `top`. With `keeps_top`, a directory there keeps its mode.
pub(super) fn write(
    top: &Path,
    keeps_top: bool,
    produce: impl FnOnce(&mut Visit<'_>) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let mut destination = Destination { top, keeps_top, folder: None, dirs: Vec::new() };
    let mut is_first = true;
    produce(&mut |packed, contents| {
        let Packed::Item { item, size, .. } = packed else { return Ok(()) };
        let name = item.path.escape_ascii().to_string();
        let contents = &mut Whole { contents, missing: size };
        let placed = if std::mem::take(&mut is_first) {
            destination.place_top(item, contents)
        } else {
            destination.place_below(item, contents)
        };
        placed.map_err(|error| {
            io::Error::other(format!(
                "cannot write {}: {error}",
                top.join(name).components().as_path().display()
            ))
        })
    })?;
    if let Some(folder) = &mut destination.folder {
        for dir in destination.dirs.iter().rev() {
            set_attributes(folder, &dir.path, dir).on("write in", top)?;
        }
    }
    Ok(())
}

/// Fails if the file ends early, as it does when the guest cannot read it.
struct Whole<'a> {
    contents: &'a mut dyn Read,
    missing: u64,
}

impl Read for Whole<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.contents.read(buffer)?;
        self.missing = self.missing.saturating_sub(count as u64);
        if count == 0 && self.missing > 0 {
            return Err(io::Error::other("the sandbox could not read all of it"));
        }
        Ok(count)
    }
}

fn writable(dir: &Path) -> io::Result<Folder> {
    Folder::open(dir, Rules { is_writable: true, ..Rules::default() })
}

impl Destination<'_> {
    /// The user chose this path, so symlinks in it are followed.
    fn place_top(&mut self, mut item: Item, contents: &mut dyn Read) -> io::Result<()> {
        match (&item.body, self.top.metadata()) {
            (Body::Dir { .. }, old) => {
                fs::create_dir_all(self.top)?;
                self.folder = Some(writable(self.top)?);
                if !(self.keeps_top && old.is_ok()) {
                    self.dirs.push(Item { path: Vec::new(), ..item });
                }
                Ok(())
            }
            (Body::HardLink(_), _) => Err(Errno::PROTO.into()),
            // It may be a device, or a symlink to the file that is meant.
            (Body::File, Ok(old)) => {
                let mut file = File::create(self.top)?;
                io::copy(contents, &mut file)?;
                if old.is_file() {
                    file.set_permissions(fs::Permissions::from_mode(item.mode & 0o777))?;
                    file.set_modified(UNIX_EPOCH.checked_add(item.modified).unwrap_or(UNIX_EPOCH))?;
                }
                Ok(())
            }
            _ => {
                let top = std::path::absolute(self.top)?;
                item.path = top.file_name().ok_or(Errno::ISDIR)?.as_bytes().into();
                place(&mut writable(&top.with_file_name(""))?, &item, contents)
            }
        }
    }

    fn place_below(&mut self, item: Item, contents: &mut dyn Read) -> io::Result<()> {
        let folder = self.folder.as_mut().ok_or(Errno::NOTDIR)?;
        place(folder, &item, contents)?;
        if matches!(item.body, Body::Dir { .. }) {
            self.dirs.push(item);
        }
        Ok(())
    }
}

fn place(folder: &mut Folder, item: &Item, contents: &mut dyn Read) -> io::Result<()> {
    let (dir, _) = path::split(&item.path).ok_or(Errno::INVAL)?;
    let old = folder.find(&item.path)?.map(|old| old.file_type());
    if matches!(item.body, Body::Dir { .. }) {
        return match old {
            None => Ok(folder
                .call(Request::Make { path: &item.path, mode: FileType::Directory.as_raw_mode() | 0o700 })
                .map(|_| ())?),
            Some(FileType::Directory) => Ok(()),
            Some(FileType::Symlink) => Err(io::Error::other("will not write through a symlink")),
            Some(_) => Err(Errno::NOTDIR.into()),
        };
    }
    // Under another name at first, so that a failure leaves an old file whole.
    let arriving = &path::join(dir, format!(".sandboxd-{}", random::id()).as_bytes());
    let mut arrive = || {
        match &item.body {
            Body::File => folder.write_new(arriving, 0o600, contents)?,
            Body::Symlink(target) => _ = folder.call(Request::Symlink { path: arriving, target })?,
            Body::HardLink(from) => _ = folder.call(Request::Link { from, path: arriving })?,
            Body::Fifo => {
                _ = folder.call(Request::Make { path: arriving, mode: FileType::Fifo.as_raw_mode() })?
            }
            Body::Dir { .. } | Body::Existing => return Err(Errno::PROTO.into()),
        }
        if !matches!(item.body, Body::HardLink(_)) {
            set_attributes(folder, arriving, item)?;
        }
        folder.call(Request::Rename { from: arriving, to: &item.path, if_exists: IfExists::Replace })?;
        Ok(())
    };
    let arrived = arrive();
    // A rename onto another link to the same file leaves both names.
    if arrived.is_err() || old.is_some() {
        let _ = folder.call(Request::Remove { path: arriving, is_dir: false });
    }
    arrived
}

fn set_attributes(folder: &mut Folder, path: &[u8], item: &Item) -> io::Result<()> {
    let time = Time {
        seconds: item.modified.as_secs().try_into().unwrap_or(0),
        nanos: item.modified.subsec_nanos(),
    };
    let mode = Some(item.mode).filter(|_| !matches!(item.body, Body::Symlink(_)));
    folder.call(Request::Change(
        Target::Path(path),
        Change { mode, modified: Some(NewTime::At(time)), ..Change::default() },
    ))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn nothing_that_a_guest_sends_reaches_outside_the_destination() {
        let dir = tempfile::tempdir().unwrap();
        let beside = dir.path().join("beside");
        fs::write(&beside, "whole").unwrap();
        let outside = || Body::Symlink(dir.path().as_os_str().as_bytes().into());
        let top = || ("", Body::Dir { is_kept: false });
        let attacks = [
            vec![top(), ("../beside", Body::File)],
            vec![top(), (beside.to_str().unwrap(), Body::File)],
            vec![top(), ("link", outside()), ("link/beside", Body::File)],
            vec![top(), ("link", outside()), ("link", Body::Dir { is_kept: false })],
            vec![top(), ("link", Body::HardLink(b"../beside".into()))],
            vec![("", Body::HardLink(b"beside".into()))],
            vec![("", outside()), ("beside", Body::File)],
        ];
        for (number, attack) in attacks.into_iter().enumerate() {
            let outcome = write(&dir.path().join(number.to_string()), false, |visit| {
                for (path, body) in attack {
                    let item = Item { path: path.into(), mode: 0o4777, modified: Duration::ZERO, body };
                    visit(Packed::Item { item, size: 0, uid: 0, gid: 0 }, &mut io::empty())?;
                }
                Ok(())
            });
            assert!(outcome.is_err(), "{number}");
            assert_eq!(fs::read_to_string(&beside).unwrap(), "whole");
        }
    }
}
