//! A volume's files, for callers that use them without a sandbox. No path is followed through a symlink.

use std::fs::File;

use rustix::fs::{FileType, XattrFlags};
use shared_folders::protocol::{Attributes, Change, Handle, IfExists, Request, Target};
use shared_folders::{Errno, Files, Folder, path};

use super::trees;
use crate::daemon::refusal::{Kind, Refusal, Result};
use crate::error::Doing;
use crate::{Mount, random};

/// Holds `UID:GID` as a caller gave them. They are only reported back: a sandbox's user owns every file that it mounts.
const OWNER_ATTRIBUTE: &str = "user.sandboxd.owner";
const MAX_LISTED: usize = 100_000;
const UPLOAD: Handle = 1;

pub(crate) struct Contents(Folder);

pub(crate) struct Described {
    pub path: Vec<u8>,
    pub attributes: Attributes,
    pub uid: u32,
    pub gid: u32,
    pub link_target: Option<Vec<u8>>,
}

#[derive(Clone, Copy)]
pub(crate) struct NewAttributes {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
}

fn refusal(path: &[u8]) -> impl Fn(Errno) -> Refusal {
    move |error| {
        let (kind, why) = match error {
            Errno::NOENT => (Kind::NotFound, "was not found".into()),
            Errno::EXIST => (Kind::Conflict, "exists already".into()),
            Errno::LOOP => (Kind::Invalid, "is a symlink, or lies behind one".into()),
            Errno::NOSPC | Errno::DQUOT => {
                (Kind::Quota, "does not fit in the storage quota, or on the disk".into())
            }
            Errno::IO | Errno::MFILE | Errno::NOMEM => (Kind::Internal, format!("cannot be used: {error}")),
            _ => (Kind::Invalid, format!("cannot be used: {error}")),
        };
        kind.because(format!("/{:.1000} {why}", path.escape_ascii().to_string()))
    }
}

impl Contents {
    pub(in crate::daemon) fn open(volume: &Mount) -> Result<Self> {
        let source = volume.open()?;
        let mut folder = Folder::at(source.dir, source.rules).doing("open the volume")?;
        if let Some(allowance) = &volume.allowance {
            folder.limit(allowance());
        }
        Ok(Self(folder))
    }

    /// A path as a caller typed it, from the top of the volume.
    pub(crate) fn parse_path(typed: &[u8]) -> Result<Vec<u8>> {
        let mut names = Vec::new();
        for name in typed.split(|&byte| byte == b'/') {
            match name {
                b"" | b"." => {}
                b".." => {
                    _ = names.pop().ok_or_else(|| Kind::Invalid.because("the path leaves the volume"))?
                }
                name => names.push(name),
            }
        }
        Ok(names.join(&b'/'))
    }

    pub(crate) fn describe(&mut self, path: &[u8]) -> Result<Described> {
        let attributes = self.0.stat(path).map_err(refusal(path))?;
        let [uid, gid] = self.owner(path).unwrap_or_default();
        let link_target =
            if attributes.file_type().is_symlink() { self.0.read_link(path).ok() } else { None };
        Ok(Described { path: path.into(), attributes, uid, gid, link_target })
    }

    fn owner(&self, path: &[u8]) -> Option<[u32; 2]> {
        let mut value = [0; 32];
        let length =
            rustix::fs::fgetxattr(self.0.open_to_read(path).ok()?, OWNER_ATTRIBUTE, &mut value).ok()?;
        let (uid, gid) = str::from_utf8(&value[..length]).ok()?.split_once(':')?;
        Some([uid.parse().ok()?, gid.parse().ok()?])
    }

    /// Each directory comes before its contents.
    pub(crate) fn list(&mut self, top: &[u8], depth: u32) -> Result<Vec<Described>> {
        let mut listed = Vec::new();
        let mut level = vec![top.to_vec()];
        for _ in 0..depth.max(1) {
            for dir in std::mem::take(&mut level) {
                for entry in self.0.list(&dir).map_err(refusal(&dir))? {
                    let path = path::join(&dir, &entry.name);
                    // The file may have been removed meanwhile.
                    listed.extend(self.describe(&path));
                    if listed.len() > MAX_LISTED {
                        return Err(Kind::Quota.because(format!("a list has at most {MAX_LISTED} entries")));
                    }
                    if entry.attributes.is_dir() {
                        level.push(path);
                    }
                }
            }
            if level.is_empty() {
                break;
            }
        }
        listed.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(listed)
    }

    pub(crate) fn change(&mut self, path: &[u8], new: NewAttributes) -> Result<Described> {
        let old = self.describe(path)?;
        if new.uid.is_some() || new.gid.is_some() {
            let owner = format!("{}:{}", new.uid.unwrap_or(old.uid), new.gid.unwrap_or(old.gid));
            // Setting an attribute takes the right to write.
            self.set_mode(path, old.attributes.mode | 0o600)?;
            let set =
                |file| rustix::fs::fsetxattr(file, OWNER_ATTRIBUTE, owner.as_bytes(), XattrFlags::empty());
            let outcome = self.0.open_to_read(path).and_then(set);
            self.set_mode(path, old.attributes.mode)?;
            outcome.map_err(refusal(path))?;
        }
        if let Some(mode) = new.mode {
            self.set_mode(path, mode)?;
        }
        self.describe(path)
    }

    fn set_mode(&mut self, path: &[u8], mode: u32) -> Result<()> {
        let change = Change { mode: Some(mode), ..Change::default() };
        self.0.call(Request::Change(Target::Path(path), change)).map_err(refusal(path))?;
        Ok(())
    }

    /// With `with_parents`, the directory may exist already.
    pub(crate) fn make_dir(
        &mut self,
        path: &[u8],
        new: NewAttributes,
        with_parents: bool,
    ) -> Result<Described> {
        if with_parents {
            self.make_missing_dirs(path)?;
        } else {
            self.make_one_dir(path)?;
        }
        self.change(path, new)
    }

    fn make_one_dir(&mut self, path: &[u8]) -> Result<()> {
        let mode = FileType::Directory.as_raw_mode() | 0o755;
        self.0.call(Request::Make { path, mode }).map_err(refusal(path))?;
        self.set_mode(path, mode)
    }

    fn make_missing_dirs(&mut self, path: &[u8]) -> Result<()> {
        let dirs: Vec<_> = path::ancestors(path).collect();
        for dir in dirs.into_iter().rev() {
            // Another caller may make it at any time.
            if let Err(refusal) = self.make_one_dir(dir)
                && !self.0.stat(dir).is_ok_and(|found| found.is_dir())
            {
                return Err(refusal);
            }
        }
        Ok(())
    }

    pub(crate) fn remove(&mut self, path: &[u8]) -> Result<()> {
        if path.is_empty() {
            return Err(Kind::Invalid.because("the top of a volume cannot be removed; remove the volume"));
        }
        let is_dir = self.0.stat(path).map_err(refusal(path))?.is_dir();
        if is_dir {
            trees::empty(&mut self.0, path).map_err(refusal(path))?;
        }
        self.0.call(Request::Remove { path, is_dir }).map_err(refusal(path))?;
        Ok(())
    }

    pub(crate) fn open_file(&mut self, path: &[u8]) -> Result<File> {
        match self.0.stat(path).map_err(refusal(path))?.file_type() {
            FileType::Directory => Err(Errno::ISDIR),
            FileType::Symlink => Err(Errno::LOOP),
            _ => self.0.open_to_read(path),
        }
        .map_err(refusal(path))
    }

    pub(crate) fn begin_upload(mut self, path: Vec<u8>, with_parents: bool) -> Result<Upload> {
        let (dir, _) = path::split(&path).ok_or(Errno::ISDIR).map_err(refusal(&path))?;
        if with_parents {
            self.make_missing_dirs(dir)?;
        }
        let arriving = path::join(dir, format!(".upload-{}", random::id()).as_bytes());
        self.0
            .call(Request::Create { path: &arriving, handle: UPLOAD, mode: 0o600 })
            .map_err(refusal(&path))?;
        Ok(Upload { contents: self, arriving, path })
    }
}

/// A file that is arriving. If it is dropped unfinished, an old file of its name is whole.
pub(crate) struct Upload {
    contents: Contents,
    arriving: Vec<u8>,
    path: Vec<u8>,
}

impl Upload {
    pub(crate) fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.contents
            .0
            .call(Request::Write { handle: UPLOAD, offset: None, bytes })
            .map_err(refusal(&self.path))?;
        Ok(())
    }

    /// What `new` leaves out stays as the old file had it.
    pub(crate) fn finish(mut self, new: NewAttributes) -> Result<Described> {
        let Self { contents, arriving, path } = &mut self;
        let old = contents.describe(path).ok().filter(|old| old.attributes.file_type().is_file());
        let [old_uid, old_gid] = contents.owner(path).map_or([None; 2], |owner| owner.map(Some));
        let mode = new.mode.or(old.map(|old| old.attributes.mode)).or(Some(0o644));
        contents
            .change(arriving, NewAttributes { uid: new.uid.or(old_uid), gid: new.gid.or(old_gid), mode })?;
        let dir = path::split(path).unwrap_or_default().0;
        for request in [
            Request::Sync(Target::Handle(UPLOAD)),
            Request::Rename { from: arriving, to: path, if_exists: IfExists::Replace },
            Request::Sync(Target::Path(dir)),
        ] {
            contents.0.call(request).map_err(refusal(path))?;
        }
        contents.describe(path)
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        // After a success there is nothing to remove.
        let _ = self.contents.0.call(Request::Remove { path: &self.arriving, is_dir: false });
    }
}
