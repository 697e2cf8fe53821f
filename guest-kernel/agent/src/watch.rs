//! Tells the host of changes in a directory.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use guest_protocol::files::Change;
use guest_protocol::wire::{self, Reply};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::account::Names;
use crate::files::describe;
use crate::lock;

const CHANGES: [(ReadFlags, Change); 6] = [
    (ReadFlags::CREATE, Change::Create),
    (ReadFlags::MOVED_TO, Change::Create),
    (ReadFlags::MODIFY, Change::Write),
    (ReadFlags::DELETE, Change::Remove),
    (ReadFlags::MOVED_FROM, Change::Rename),
    (ReadFlags::ATTRIB, Change::Chmod),
];

/// A host may never come back for a watch, and each takes one of root's 128 inotify instances.
const MAX_ABANDONED: usize = 32;
/// More changes than fit in the sockets to the host, which lose them at a suspend.
const MAX_REMEMBERED: usize = 8192;

/// The watches that outlast their connections, the oldest first. While one has no host, the kernel queues its changes.
static KEPT: Mutex<Vec<Kept>> = Mutex::new(Vec::new());

struct Kept {
    id: String,
    watches: Arc<Mutex<Watches>>,
}

struct Watches {
    inotify: OwnedFd,
    /// By watch descriptor.
    dirs: BTreeMap<i32, PathBuf>,
    /// The latest changes, and how many came before them.
    log: VecDeque<(PathBuf, Change)>,
    forgotten: u64,
}

impl Watches {
    fn new(root: &Path, recursive: bool) -> io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC)?;
        let mut watches = Self { inotify, dirs: BTreeMap::new(), log: VecDeque::new(), forgotten: 0 };
        watches.add(root, recursive)?;
        Ok(watches)
    }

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

    /// Logs one batch of the changes that are waiting.
    fn read_changes(&mut self, recursive: bool) -> io::Result<()> {
        let source = self.inotify.try_clone()?;
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut events = inotify::Reader::new(&source, &mut buffer);
        loop {
            self.note(&events.next()?, recursive)?;
            if events.is_buffer_empty() {
                return Ok(());
            }
        }
    }

    fn note(&mut self, event: &inotify::Event<'_>, recursive: bool) -> io::Result<()> {
        if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
            return Err(lost_changes());
        }
        if event.events().contains(ReadFlags::IGNORED) {
            self.dirs.remove(&event.wd());
        }
        let Some(dir) = self.dirs.get(&event.wd()) else { return Ok(()) };
        let Some(name) = event.file_name() else { return Ok(()) };
        let Some(&(_, change)) = CHANGES.iter().find(|(flag, _)| event.events().contains(*flag)) else {
            return Ok(());
        };
        let path = dir.join(OsStr::from_bytes(name.to_bytes()));
        self.log.push_back((path.clone(), change));
        if recursive && matches!(change, Change::Create) && event.events().contains(ReadFlags::ISDIR) {
            // These were made in the new directory before its watch began.
            let missed = self.add(&path, true).unwrap_or_default();
            self.log.extend(missed.into_iter().map(|path| (path, Change::Create)));
        }
        Ok(())
    }

    /// Where in the log the changes begin that the host has not had.
    fn position_after(&mut self, received: u64) -> io::Result<usize> {
        // After a rollback or a reboot, the host has had more than this watch knows of.
        self.forgotten = self.forgotten.max(received.saturating_sub(self.log.len() as u64));
        let position = received.checked_sub(self.forgotten).ok_or_else(lost_changes)?;
        usize::try_from(position).map_err(io::Error::other)
    }

    fn forget_old_changes(&mut self) {
        let excess = self.log.len().saturating_sub(MAX_REMEMBERED);
        self.log.drain(..excess);
        self.forgotten += excess as u64;
    }
}

fn lost_changes() -> io::Error {
    io::Error::other("changes came faster than they were read, and some were lost")
}

/// Watches until the host hangs up.
pub fn run(host: &File, root: &Path, recursive: bool) -> io::Result<()> {
    report_changes(host, &mut Watches::new(root, recursive)?, root, recursive, 0)
}

/// Goes on with the watch `id`, or begins it. It ends when the host sends a byte.
pub fn keep(mut host: &File, id: String, root: &Path, recursive: bool, received: u64) -> io::Result<()> {
    let watches = find_or_begin(&id, root, recursive)?;
    let outcome = report_changes(host, &mut lock(&watches), root, recursive, received);
    let has_ended = match &outcome {
        Err(error) if error.kind() == ErrorKind::Other => true,
        _ => host.read_exact(&mut [0]).is_ok(),
    };
    if has_ended {
        lock(&KEPT).retain(|kept| kept.id != id);
    }
    outcome
}

fn find_or_begin(id: &str, root: &Path, recursive: bool) -> io::Result<Arc<Mutex<Watches>>> {
    let mut all = lock(&KEPT);
    if let Some(kept) = all.iter().find(|kept| kept.id == id) {
        return Ok(Arc::clone(&kept.watches));
    }
    let is_abandoned = |kept: &Kept| Arc::strong_count(&kept.watches) == 1;
    if all.iter().filter(|kept| is_abandoned(kept)).count() > MAX_ABANDONED
        && let Some(oldest) = all.iter().position(is_abandoned)
    {
        all.remove(oldest);
    }
    // A large tree takes long to walk.
    drop(all);
    let watches = Arc::new(Mutex::new(Watches::new(root, recursive)?));
    lock(&KEPT).push(Kept { id: id.into(), watches: Arc::clone(&watches) });
    Ok(watches)
}

/// Returns when the host hangs up, or sends anything.
fn report_changes(
    host: &File,
    watches: &mut Watches,
    root: &Path,
    recursive: bool,
    received: u64,
) -> io::Result<()> {
    let mut sent = watches.position_after(received)?;
    wire::send(host, &Reply::Done)?;
    let names = Names::read();
    loop {
        for (path, change) in watches.log.range(sent..) {
            let name = path.strip_prefix(root).unwrap_or(path).to_string_lossy().into_owned();
            wire::send(host, &Reply::Changed { name, change: *change, entry: describe(path, &names).ok() })?;
        }
        watches.forget_old_changes();
        sent = watches.log.len();

        let mut ready = [PollFd::new(host, PollFlags::IN), PollFd::new(&watches.inotify, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut ready, None))?;
        if !ready[0].revents().is_empty() {
            return Ok(());
        }
        watches.read_changes(recursive)?;
    }
}
