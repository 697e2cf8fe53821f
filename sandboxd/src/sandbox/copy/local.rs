//! Writes what a guest sends to this machine. Nothing that the guest sends reaches outside the destination.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use guest_kernel::files::{Body, Item, Packed};
use guest_kernel::tree::Visit;
use rustix::fs::FileType;
use shared_folders::protocol::{Change, IfExists, NewTime, Request, Target, Time};
use shared_folders::{Errno, Files, Folder, Rules, path};

use super::Whole;
use crate::error::Doing;
use crate::random;
use crate::sandbox::Failure;

/// Where the copy goes.
#[derive(Clone, Copy)]
pub(super) struct Top<'a> {
    pub path: &'a Path,
    /// Whether a directory there keeps its mode.
    pub is_kept: bool,
    /// Whether a symlink there is followed. An earlier copy may have left one of the guest's.
    pub is_followed: bool,
    /// Whether the user has asked for a symlink to be copied as one.
    pub may_be_symlink: bool,
}

struct Destination<'a> {
    top: Top<'a>,
    /// The directory that holds the top, or the top itself once that is known to be a directory.
    folder: Option<Folder>,
    /// Their modes and times are set last, as entries are still being made in them.
    dirs: BTreeMap<Vec<u8>, Item>,
}

/// Makes the files that `produce` gives.
pub(super) fn write(
    top: Top<'_>,
    produce: impl FnOnce(&mut Visit<'_>) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let mut destination = Destination { top, folder: None, dirs: BTreeMap::new() };
    let top = top.path;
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
        for dir in destination.dirs.values().rev() {
            set_attributes(folder, &dir.path, dir).on("write in", top)?;
        }
    }
    Ok(())
}

fn writable(dir: &Path) -> io::Result<Folder> {
    Folder::open(dir, Rules { is_writable: true, ..Rules::default() })
}

impl Destination<'_> {
    fn place_top(&mut self, mut item: Item, contents: &mut dyn Read) -> io::Result<()> {
        let Top { path, is_kept, is_followed, may_be_symlink } = self.top;
        let old = if is_followed { path.metadata() } else { path.symlink_metadata() };
        match (&item.body, old) {
            (Body::Dir { .. }, Ok(old)) if old.is_symlink() => Err(through_symlink()),
            (Body::Dir { .. }, old) => {
                fs::create_dir_all(path)?;
                self.folder = Some(writable(path)?);
                if !(is_kept && old.is_ok()) {
                    self.dirs.insert(Vec::new(), Item { path: Vec::new(), ..item });
                }
                Ok(())
            }
            (Body::HardLink(_), _) => Err(Errno::PROTO.into()),
            (Body::Symlink(_), _) if !may_be_symlink => {
                Err(io::Error::other("the source is a symlink to nothing; -P copies the link"))
            }
            (Body::File, Ok(old)) if old.is_file() => overwrite(path, &item, contents),
            // A device or a FIFO.
            (Body::File, Ok(old)) if !old.is_symlink() => {
                io::copy(contents, &mut File::create(path)?).map(|_| ())
            }
            _ => {
                let path = std::path::absolute(path)?;
                item.path = path.file_name().ok_or(Errno::ISDIR)?.as_bytes().into();
                place(&mut writable(&path.with_file_name(""))?, &item, contents)
            }
        }
    }

    fn place_below(&mut self, item: Item, contents: &mut dyn Read) -> io::Result<()> {
        let folder = self.folder.as_mut().ok_or(Errno::NOTDIR)?;
        place(folder, &item, contents)?;
        if matches!(item.body, Body::Dir { .. }) {
            self.dirs.insert(item.path.clone(), item);
        }
        Ok(())
    }
}

fn through_symlink() -> io::Error {
    io::Error::other("will not write through a symlink")
}

/// Writes in place, as the file may be a mount or have other links, but only once all of it has arrived.
fn overwrite(path: &Path, item: &Item, contents: &mut dyn Read) -> io::Result<()> {
    let beside = tempfile::tempfile_in(std::path::absolute(path)?.with_file_name(""));
    // The directory may be closed to new files.
    let mut arrived = beside.or_else(|_| tempfile::tempfile())?;
    io::copy(contents, &mut arrived)?;
    arrived.rewind()?;
    let mut file = File::create(path)?;
    io::copy(&mut arrived, &mut file)?;
    file.set_permissions(fs::Permissions::from_mode(item.mode & 0o777))?;
    file.set_modified(UNIX_EPOCH.checked_add(item.modified).unwrap_or(UNIX_EPOCH))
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
            Some(FileType::Symlink) => Err(through_symlink()),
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
            let outcome = receive(&dir.path().join(number.to_string()), true, attack, 0);
            assert!(outcome.is_err(), "{number}");
            assert_eq!(fs::read_to_string(&beside).unwrap(), "whole");
        }
    }

    /// Each file is empty, whatever its `size` claims.
    fn receive(path: &Path, is_followed: bool, items: Vec<(&str, Body)>, size: u64) -> Result<(), Failure> {
        write(Top { path, is_kept: false, is_followed, may_be_symlink: false }, |visit| {
            for (path, body) in items {
                let item = Item { path: path.into(), mode: 0o4777, modified: Duration::ZERO, body };
                visit(Packed::Item { item, size, uid: 0, gid: 0 }, &mut io::empty())?;
            }
            Ok(())
        })
    }

    #[test]
    fn an_old_file_outlasts_a_failed_copy_and_a_symlink_that_an_earlier_copy_left() {
        let dir = tempfile::tempdir().unwrap();
        let [old, link, dir_link] = ["old", "link", "dir-link"].map(|name| dir.path().join(name));
        fs::write(&old, "whole").unwrap();
        assert!(receive(&link, true, vec![("", Body::Symlink(b"old".into()))], 0).is_err());
        std::os::unix::fs::symlink("old", &link).unwrap();
        std::os::unix::fs::symlink(".", &dir_link).unwrap();
        receive(&link, false, vec![("", Body::File)], 0).unwrap();
        let tree = vec![("", Body::Dir { is_kept: false }), ("old", Body::File)];
        assert!(receive(&dir_link, false, tree, 0).is_err());
        assert!(receive(&old, true, vec![("", Body::File)], 5).is_err());
        assert_eq!(fs::read_to_string(&old).unwrap(), "whole");
    }
}
