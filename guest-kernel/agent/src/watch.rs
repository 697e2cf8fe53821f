//! Tells the host of changes in a folder, until it hangs up.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use guest_protocol::files::Change;
use guest_protocol::wire::{self, Reply};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::account::Names;
use crate::files::describe;

const CHANGES: [(ReadFlags, Change); 6] = [
    (ReadFlags::CREATE, Change::Create),
    (ReadFlags::MOVED_TO, Change::Create),
    (ReadFlags::MODIFY, Change::Write),
    (ReadFlags::DELETE, Change::Remove),
    (ReadFlags::MOVED_FROM, Change::Rename),
    (ReadFlags::ATTRIB, Change::Chmod),
];

struct Watches {
    inotify: OwnedFd,
    dirs: BTreeMap<i32, PathBuf>,
}

impl Watches {
    /// Returns what it found below `top`.
    fn add(&mut self, top: &Path, recursive: bool) -> io::Result<Vec<PathBuf>> {
        let flags = CHANGES
            .iter()
            .fold(WatchFlags::ONLYDIR, |all, (flag, _)| all | WatchFlags::from_bits_retain(flag.bits()));
        let (mut waiting, mut found) = (vec![top.to_owned()], Vec::new());
        while let Some(dir) = waiting.pop() {
            match inotify::add_watch(&self.inotify, &dir, flags) {
                Err(rustix::io::Errno::NOENT) if dir != top => continue,
                watch => self.dirs.insert(watch?, dir.clone()),
            };
            for entry in recursive.then(|| fs::read_dir(&dir)).into_iter().flatten().flatten().flatten() {
                waiting.extend(entry.file_type().is_ok_and(|kind| kind.is_dir()).then(|| entry.path()));
                found.push(entry.path());
            }
        }
        Ok(found)
    }
}

pub fn run(host: &File, root: &Path, recursive: bool) -> io::Result<()> {
    let mut watches = Watches { inotify: inotify::init(CreateFlags::CLOEXEC)?, dirs: BTreeMap::new() };
    watches.add(root, recursive)?;
    wire::send(host, &Reply::Done)?;
    let (source, names, mut buffer) =
        (watches.inotify.try_clone()?, Names::read(), [MaybeUninit::uninit(); 8192]);
    let tell = |path: &Path, change| {
        let name = path.strip_prefix(root).unwrap_or(path).to_string_lossy().into_owned();
        wire::send(host, &Reply::Changed { name, change, entry: describe(path, &names).ok() })
    };
    let mut events = inotify::Reader::new(&source, &mut buffer);
    loop {
        if events.is_buffer_empty() {
            let mut ready = [PollFd::new(host, PollFlags::IN), PollFd::new(&source, PollFlags::IN)];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut ready, None))?;
            if !ready[0].revents().is_empty() {
                return Ok(());
            }
        }
        let event = events.next()?;
        if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
            return Err(io::Error::other("changes came faster than they were read, and some were lost"));
        }
        if event.events().contains(ReadFlags::IGNORED) {
            watches.dirs.remove(&event.wd());
        }
        let change = CHANGES.iter().find(|(flag, _)| event.events().contains(*flag));
        let (Some(dir), Some(name), Some(&(_, change))) =
            (watches.dirs.get(&event.wd()), event.file_name(), change)
        else {
            continue;
        };
        let path = dir.join(OsStr::from_bytes(name.to_bytes()));
        tell(&path, change)?;
        if recursive && matches!(change, Change::Create) && event.events().contains(ReadFlags::ISDIR) {
            // What was made in the new folder before its watch began.
            watches
                .add(&path, true)
                .unwrap_or_default()
                .iter()
                .try_for_each(|path| tell(path, Change::Create))?;
        }
    }
}
