//! Carries out requests on a real directory, and on nothing outside it. The requests are hostile.

mod entries;
mod locks;
mod open_files;
mod place;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{
    self, AtFlags, FallocateFlags, FileType, Mode, OFlags, SeekFrom, Stat, Timespec, Timestamps,
};
use rustix::io::ReadWriteFlags;
use serde::{Deserialize, Serialize};

use self::open_files::OpenFiles;
use crate::protocol::{
    Access, Attributes, Change, Handle, MAX_DATA, NewTime, Reply, Request, Space, Target, Time,
};
use crate::{Errno, Files, Result};

/// What a file may keep of the mode that a client gives it: neither set-user-ID nor set-group-ID.
const FILE_PERMISSIONS: u32 = 0o1777;
/// On a directory, set-group-ID only passes its group on.
const DIR_PERMISSIONS: u32 = 0o3777;

/// Tells a file from every other on its host.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    device: u64,
    inode: u64,
}

impl Identity {
    pub fn of(stat: &Stat) -> Self {
        Self { device: stat.st_dev, inode: stat.st_ino }
    }
}

/// What a client may do. The default lets it read the whole folder.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rules {
    pub is_writable: bool,
    /// The client sees this one entry of the directory, in place of the directory.
    pub only: Option<Vec<u8>>,
    /// Directories that the client can neither see nor enter.
    pub hidden: Vec<Identity>,
    /// The directories that lead to the hidden ones. They stay where they are, so that no other can take their place.
    pub pinned: Vec<Identity>,
    /// Whether a quota measures the folder. Then the owner can list every directory, and only a file with a name can grow.
    pub is_metered: bool,
}

/// Is asked for room for so many bytes, and grants at least that much, or else nothing.
pub type Allowance = Box<dyn FnMut(u64) -> u64 + Send>;

/// The modes of new files are those that the client asks for only if the thread's umask is 0.
pub struct Folder {
    root: OwnedFd,
    root_device: u64,
    /// This process's `/proc/self/fd`. Only through it can a file that is already found be opened, or change its mode.
    descriptors: OwnedFd,
    rules: Rules,
    open_files: OpenFiles,
    allowance: Option<Allowance>,
    /// What is left of the allowance's last grant.
    granted_bytes: u64,
}

impl Folder {
    pub fn open(dir: &Path, rules: Rules) -> io::Result<Self> {
        Self::at(fs::open(dir, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?, rules)
    }

    pub fn at(root: OwnedFd, rules: Rules) -> io::Result<Self> {
        Self::new(root, File::open("/proc/self/fd")?.into(), rules)
    }

    /// `descriptors` is this process's `/proc/self/fd`.
    pub fn new(root: OwnedFd, descriptors: OwnedFd, rules: Rules) -> io::Result<Self> {
        let root_device = fs::fstat(&root)?.st_dev;
        let open_files = OpenFiles::default();
        Ok(Self { root, root_device, descriptors, rules, open_files, allowance: None, granted_bytes: 0 })
    }

    /// Limits what the client may add.
    pub fn limit(&mut self, allowance: Allowance) {
        self.allowance = Some(allowance);
    }

    /// Opens a regular file or a directory for reading.
    pub fn open_to_read(&self, path: &[u8]) -> Result<File> {
        let (found, stat) = self.open_path(path)?;
        if !matches!(FileType::from_raw_mode(stat.st_mode), FileType::RegularFile | FileType::Directory) {
            return Err(Errno::INVAL);
        }
        self.reopen(&found, OFlags::RDONLY)
    }

    fn describe(&self, stat: &Stat) -> Attributes {
        let time = |seconds, nanos| Time { seconds, nanos: u32::try_from(nanos).unwrap_or(0) };
        // Each file system that is mounted within the folder numbers its inodes by itself.
        let device_bits = (stat.st_dev ^ self.root_device).reverse_bits() >> 1;
        Attributes {
            id: stat.st_ino ^ device_bits,
            mode: stat.st_mode,
            links: u32::try_from(stat.st_nlink).unwrap_or(u32::MAX),
            size: stat.st_size.cast_unsigned(),
            blocks: stat.st_blocks.cast_unsigned(),
            accessed: time(stat.st_atime, stat.st_atime_nsec),
            modified: time(stat.st_mtime, stat.st_mtime_nsec),
            changed: time(stat.st_ctime, stat.st_ctime_nsec),
        }
    }

    fn stat_target(&mut self, target: Target<'_>) -> Result<Reply> {
        let stat = match target {
            Target::Path(path) => self.stat_place(&self.place(path)?)?,
            Target::Handle(handle) => fs::fstat(self.open_files.get(handle)?)?,
        };
        // The folder has been removed, and would look merely empty.
        if stat.st_nlink == 0 && matches!(target, Target::Path([])) {
            return Err(Errno::STALE);
        }
        Ok(Reply::Attributes(self.describe(&stat)))
    }

    fn check_writable(&self) -> Result<()> {
        if self.rules.is_writable { Ok(()) } else { Err(Errno::ROFS) }
    }

    /// Overwriting is charged too. That only makes the next grant come sooner, and each grant starts from the truth.
    fn charge(&mut self, bytes: u64) -> Result<()> {
        self.check_writable()?;
        if let Some(allowance) = &mut self.allowance {
            if self.granted_bytes < bytes {
                self.granted_bytes = allowance(bytes);
            }
            self.granted_bytes = self.granted_bytes.checked_sub(bytes).ok_or(Errno::NOSPC)?;
        }
        Ok(())
    }

    /// Charges for bytes that are to be added to an open file.
    fn charge_file(&mut self, handle: Handle, bytes: u64) -> Result<()> {
        if self.rules.is_metered && fs::fstat(self.open_files.get(handle)?)?.st_nlink == 0 {
            return Err(Errno::NOSPC);
        }
        self.charge(bytes)
    }

    fn permissions(&self, file_type: FileType, mode: u32) -> Mode {
        match file_type {
            FileType::Directory if self.rules.is_metered => {
                Mode::from_raw_mode(mode & DIR_PERMISSIONS) | Mode::RUSR | Mode::XUSR
            }
            FileType::Directory => Mode::from_raw_mode(mode & DIR_PERMISSIONS),
            _ => Mode::from_raw_mode(mode & FILE_PERMISSIONS),
        }
    }

    fn reopen(&self, found: &OwnedFd, flags: OFlags) -> Result<File> {
        let name = found.as_raw_fd().to_string();
        Ok(fs::openat(&self.descriptors, name, flags | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    fn set_mode(&self, found: impl AsFd, mode: Mode) -> Result<()> {
        fs::chmodat(&self.descriptors, found.as_fd().as_raw_fd().to_string(), mode, AtFlags::empty())
    }

    /// Opens a regular file. Nothing else is ever opened, as opening a device or a FIFO has effects of its own.
    fn open_regular(&self, path: &[u8], access: Access) -> Result<File> {
        if access != Access::Read {
            self.check_writable()?;
        }
        let (found, stat) = self.open_path(path)?;
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => {}
            FileType::Directory => return Err(Errno::ISDIR),
            FileType::Symlink => return Err(Errno::LOOP),
            _ => return Err(Errno::NXIO),
        }
        let flags = match access {
            Access::Read => OFlags::RDONLY,
            Access::Write => OFlags::RDWR,
            Access::Truncate => OFlags::RDWR | OFlags::TRUNC,
        };
        match self.reopen(&found, flags) {
            // The guest has checked the mode. Its root may pass, and so may a file that was open before a restore.
            Err(Errno::ACCESS) if self.rules.is_writable => {
                let mode = self.permissions(FileType::RegularFile, stat.st_mode);
                self.set_mode(&found, mode | Mode::RUSR | Mode::WUSR).map_err(|_| Errno::ACCESS)?;
                let opened = self.reopen(&found, flags);
                self.set_mode(&found, mode)?;
                opened
            }
            opened => opened,
        }
    }

    fn open_handle(&mut self, path: &[u8], handle: Handle, access: Access) -> Result<Reply> {
        let file = self.open_regular(path, access)?;
        self.open_files.insert(handle, file)?;
        self.stat_target(Target::Handle(handle))
    }

    fn read(&mut self, handle: Handle, offset: u64, length: u32) -> Result<Reply> {
        if length > MAX_DATA {
            return Err(Errno::INVAL);
        }
        let file = self.open_files.get(handle)?;
        let mut bytes = Vec::with_capacity(length as usize);
        // To the guest's kernel, a short read means the end of the file.
        while bytes.len() < length as usize {
            let position = offset.saturating_add(bytes.len() as u64);
            if rustix::io::pread(file, rustix::buffer::spare_capacity(&mut bytes), position)? == 0 {
                break;
            }
        }
        bytes.truncate(length as usize);
        Ok(Reply::Bytes(bytes))
    }

    fn write(&mut self, handle: Handle, offset: Option<u64>, mut bytes: &[u8]) -> Result<Reply> {
        // Each write may take up a block of its own.
        self.charge_file(handle, (bytes.len() as u64).next_multiple_of(entries::BLOCK_BYTES))?;
        let file = self.open_files.get(handle)?;
        match offset {
            Some(offset) => {
                file.write_all_at(bytes, offset)
                    .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
            }
            None => {
                while !bytes.is_empty() {
                    let count =
                        rustix::io::pwritev2(file, &[io::IoSlice::new(bytes)], 0, ReadWriteFlags::APPEND)?;
                    bytes = &bytes[count..];
                }
            }
        }
        self.stat_target(Target::Handle(handle))
    }

    fn allocate(&mut self, handle: Handle, flags: u32, offset: u64, length: u64) -> Result<Reply> {
        let flags = FallocateFlags::from_bits_retain(flags);
        let known = FallocateFlags::KEEP_SIZE | FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE;
        if !known.contains(flags) {
            return Err(Errno::OPNOTSUPP);
        }
        self.charge_file(handle, if flags.contains(FallocateFlags::PUNCH_HOLE) { 0 } else { length })?;
        fs::fallocate(self.open_files.get(handle)?, flags, offset, length)?;
        self.stat_target(Target::Handle(handle))
    }

    fn change(&mut self, target: Target<'_>, change: Change) -> Result<Reply> {
        self.check_writable()?;
        let times = Timestamps {
            last_access: timespec(change.accessed),
            last_modification: timespec(change.modified),
        };
        let changes_times = change.accessed.is_some() || change.modified.is_some();
        match target {
            Target::Handle(handle) => {
                let mode = change.mode.map(|mode| self.permissions(FileType::RegularFile, mode));
                let file = self.open_files.get(handle)?;
                if let Some(size) = change.size {
                    fs::ftruncate(file, size)?;
                }
                if let Some(mode) = mode {
                    fs::fchmod(file, mode)?;
                }
                if changes_times {
                    fs::futimens(file, &times)?;
                }
            }
            Target::Path(path) => {
                let (found, stat) = self.open_path(path)?;
                if let Some(size) = change.size {
                    fs::ftruncate(self.open_regular(path, Access::Write)?, size)?;
                }
                match (change.mode, FileType::from_raw_mode(stat.st_mode)) {
                    (None, _) => {}
                    (Some(_), FileType::Symlink) => return Err(Errno::OPNOTSUPP),
                    (Some(_), FileType::BlockDevice | FileType::CharacterDevice) => return Err(Errno::PERM),
                    (Some(mode), file_type) => self.set_mode(found, self.permissions(file_type, mode))?,
                }
                if changes_times {
                    let place = self.place(path)?;
                    fs::utimensat(&place.dir, place.name, &times, AtFlags::SYMLINK_NOFOLLOW)?;
                }
            }
        }
        self.stat_target(target)
    }

    fn space(&self) -> Result<Reply> {
        let disk = fs::fstatvfs(&self.root)?;
        Ok(Reply::Space(Space {
            total_bytes: disk.f_blocks.saturating_mul(disk.f_frsize),
            free_bytes: disk.f_bavail.saturating_mul(disk.f_frsize),
            total_files: disk.f_files,
            free_files: disk.f_ffree,
        }))
    }
}

impl Files for Folder {
    fn call(&mut self, request: Request<'_>) -> Result<Reply> {
        let done = |()| Reply::Done;
        match request {
            Request::Stat(target) => self.stat_target(target),
            Request::List { path, cookie } => self.list_page(path, cookie),
            Request::ReadLink { path } => {
                let place = self.place(path)?;
                Ok(Reply::Bytes(fs::readlinkat(&place.dir, place.name, Vec::new())?.into_bytes()))
            }
            Request::Open { path, handle, access } => self.open_handle(path, handle, access),
            Request::Create { path, handle, mode } => self.create(path, handle, mode),
            Request::Close(handle) => {
                self.open_files.remove(handle);
                Ok(Reply::Done)
            }
            Request::Read { handle, offset, length } => self.read(handle, offset, length),
            Request::Write { handle, offset, bytes } => self.write(handle, offset, bytes),
            Request::Sync(Target::Handle(handle)) => fs::fsync(self.open_files.get(handle)?).map(done),
            Request::Sync(Target::Path(path)) => fs::fsync(self.open_to_read(path)?).map(done),
            Request::Allocate { handle, flags, offset, length } => {
                self.allocate(handle, flags, offset, length)
            }
            Request::Seek { handle, offset, to_hole } => {
                let wanted = if to_hole { SeekFrom::Hole(offset) } else { SeekFrom::Data(offset) };
                fs::seek(self.open_files.get(handle)?, wanted).map(Reply::Offset)
            }
            Request::Make { path, mode } => self.make(path, mode),
            Request::Symlink { path, target } => self.symlink(path, target),
            Request::Link { from, path } => self.link(from, path),
            Request::Remove { path, is_dir } => self.remove(path, is_dir),
            Request::Rename { from, to, if_exists } => self.rename(from, to, if_exists).map(done),
            Request::Change(target, change) => self.change(target, change),
            Request::Space => self.space(),
            Request::Lock(handle, lock) => self.open_files.lock(handle, lock).map(done),
            Request::TestLock(handle, lock) => {
                locks::test(self.open_files.get(handle)?, lock).map(Reply::Conflict)
            }
        }
    }
}

fn timespec(time: Option<NewTime>) -> Timespec {
    match time {
        None => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
        Some(NewTime::Now) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
        Some(NewTime::At(Time { seconds, nanos })) => Timespec { tv_sec: seconds, tv_nsec: nanos.into() },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{Lock, LockKind, LockRange};

    #[test]
    fn locks_are_limited_and_a_metered_file_grows_only_while_it_has_a_name() {
        let dir = tempfile::tempdir().unwrap();
        let rules = Rules { is_writable: true, is_metered: true, ..Rules::default() };
        let mut folder = Folder::open(dir.path(), rules).unwrap();
        folder.call(Request::Create { path: b"file", handle: 1, mode: 0o600 }).unwrap();
        let mut lock = |kind, byte| {
            folder
                .call(Request::Lock(1, Lock { kind, range: Some(LockRange { first: byte, last: byte }) }))
                .err()
        };
        assert_eq!(
            (0..5000).position(|index| lock(LockKind::Shared, index * 2) == Some(Errno::NOLCK)),
            Some(4096)
        );
        assert_eq!([lock(LockKind::Unlocked, 0), lock(LockKind::Shared, 99_999)], [None; 2]);

        let write = Request::Write { handle: 1, offset: None, bytes: b"x" };
        folder.call(write).unwrap();
        folder.call(Request::Remove { path: b"file", is_dir: false }).unwrap();
        assert_eq!(folder.call(write).err(), Some(Errno::NOSPC));
    }
}
