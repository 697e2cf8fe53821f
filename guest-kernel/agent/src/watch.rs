//! Tells the host of changes in a directory, until the host hangs up.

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
    /// By watch descriptor.
    dirs: BTreeMap<i32, PathBuf>,
}

impl Watches {
    /// Watches `top`. With `recursive`, also watches the directories below it, and returns every path found there.
    fn add(&mut self, top: &Path, recursive: bool) -> io::Result<Vec<PathBuf>> {
        // Files that have no name, such as an upload that is still arriving, are not reported.
        let mut flags = WatchFlags::ONLYDIR | WatchFlags::EXCL_UNLINK;
        for (flag, _) in CHANGES {
            flags |= WatchFlags::from_bits_retain(flag.bits());
        }
        let mut waiting = vec![top.to_owned()];
        let mut found = Vec::new();
        while let Some(dir) = waiting.pop() {
            let watch = match inotify::add_watch(&self.inotify, &dir, flags) {
                Ok(watch) => watch,
                Err(rustix::io::Errno::NOENT) if dir != top => continue,
                Err(error) => return Err(error.into()),
            };
            self.dirs.insert(watch, dir.clone());
            if recursive && let Ok(entries) = fs::read_dir(&dir) {
                for entry in entries.flatten() {
                    if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                        waiting.push(entry.path());
                    }
                    found.push(entry.path());
                }
            }
        }
        Ok(found)
    }
}

pub fn run(host: &File, root: &Path, recursive: bool) -> io::Result<()> {
    let mut watches = Watches { inotify: inotify::init(CreateFlags::CLOEXEC)?, dirs: BTreeMap::new() };
    watches.add(root, recursive)?;
    wire::send(host, &Reply::Done)?;
    let source = watches.inotify.try_clone()?;
    let names = Names::read();
    let mut buffer = [MaybeUninit::uninit(); 8192];
    let report = |path: &Path, change| {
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
        let Some(dir) = watches.dirs.get(&event.wd()) else { continue };
        let Some(name) = event.file_name() else { continue };
        let Some(&(_, change)) = CHANGES.iter().find(|(flag, _)| event.events().contains(*flag)) else {
            continue;
        };
        let path = dir.join(OsStr::from_bytes(name.to_bytes()));
        report(&path, change)?;
        if recursive && matches!(change, Change::Create) && event.events().contains(ReadFlags::ISDIR) {
            // These were made in the new directory before its watch began.
            for missed in watches.add(&path, true).unwrap_or_default() {
                report(&missed, Change::Create)?;
            }
        }
    }
}
