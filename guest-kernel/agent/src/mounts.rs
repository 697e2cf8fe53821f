//! Mounts the host's folders. Each mount's file system runs on the thread of the connection that asked for it.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};

use guest_protocol::files::Mount;
use guest_protocol::wire::{self, Reply};
use rustix::fs::{AtFlags, CWD, FileType, StatxFlags};
use rustix::mount::MountFlags;
use shared_folders::cow::Cow;
use shared_folders::protocol::MAX_DATA;
use shared_folders::{Files, Folder, Reconnecting, Remote, Rules, fuse};

use crate::account::Account;
use crate::{Doing, files, lock, sys};

/// Holds a numbered directory for each mount, with what the mount keeps on the guest's own disk.
const STATE_DIR: &str = "/.mounts";
const UNLINKED: &str = "unlinked";

/// What other connections need of a mount.
struct Registered {
    offers: Sender<Option<Remote>>,
    cow: Option<Arc<Mutex<Cow>>>,
    state_dir: PathBuf,
}

/// By their paths.
static MOUNTS: Mutex<BTreeMap<String, Registered>> = Mutex::new(BTreeMap::new());

/// A mount whose requests nobody answers yet.
pub struct Mounted {
    device: File,
    settings: fuse::Settings,
}

pub fn mount(host: &File, mount: &Mount, account: &Account) -> io::Result<Mounted> {
    let path = Path::new(&mount.path);
    make_mount_point(path, mount.is_file, account).doing(&format!("make the mount point {}", mount.path))?;
    let state_dir = make_state_dir().doing(&format!("write in {STATE_DIR}"))?;
    sys::clear_own_umask()?;
    let own_folder = |name| {
        let dir = state_dir.join(name);
        fs::create_dir_all(&dir)?;
        Folder::open(&dir, Rules { is_writable: true, ..Rules::default() })
    };

    let (offers, offered) = mpsc::channel();
    let mut files: Box<dyn Files> = Box::new(Reconnecting::new(Remote::new(host.try_clone()?), offered));
    let mut cow = None;
    if mount.is_copy_on_write {
        let view = Arc::new(Mutex::new(Cow::new(files, own_folder("store")?)));
        cow = Some(Arc::clone(&view));
        files = Box::new(view);
    }
    let settings = fuse::Settings {
        files,
        unlinked: own_folder(UNLINKED)?,
        owner: fuse::Owner { uid: account.uid, gid: account.gid },
        passes_locks: !mount.is_copy_on_write,
    };
    let device = mount_fuse(mount).doing(&format!("mount {}", mount.path))?;
    lock(&MOUNTS).insert(mount.path.clone(), Registered { offers, cow, state_dir });
    Ok(Mounted { device, settings })
}

impl Mounted {
    /// Returns when the file system is unmounted.
    pub fn serve(self, host: File) -> io::Result<()> {
        wire::send(&host, &Reply::Done)?;
        // The file system has its own copy, which it closes when it has done with this connection.
        drop(host);
        fuse::run(&self.device, self.settings)
    }
}

fn make_mount_point(path: &Path, is_file: bool, account: &Account) -> io::Result<()> {
    if !is_file {
        return files::make_dirs(path, account);
    }
    files::make_parents(path, account)?;
    match path.metadata() {
        Ok(found) if found.is_dir() => Err(ErrorKind::IsADirectory.into()),
        Ok(_) => Ok(()),
        Err(_) => File::create(path).map(|_| ()),
    }
}

/// After a reboot the host mounts in the same order, so each mount finds the changes that it has kept.
fn make_state_dir() -> io::Result<PathBuf> {
    let dir = Path::new(STATE_DIR).join(lock(&MOUNTS).len().to_string());
    DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
    // Files that were removed while they were open before a reboot.
    let _ = fs::remove_dir_all(dir.join(UNLINKED));
    Ok(dir)
}

/// Returns the device that the mount's requests come from.
fn mount_fuse(mount: &Mount) -> io::Result<File> {
    let device = File::options().read(true).write(true).open("/dev/fuse")?;
    let root_type = if mount.is_file { FileType::RegularFile } else { FileType::Directory };
    let options = CString::new(format!(
        "fd={},rootmode={:o},user_id=0,group_id=0,allow_other,default_permissions",
        device.as_raw_fd(),
        root_type.as_raw_mode()
    ))?;
    let mut flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOATIME;
    flags.set(MountFlags::RDONLY, mount.is_read_only);
    rustix::mount::mount("host", &mount.path, "fuse.sandboxd", flags, &*options)?;
    // Asking for no field makes no request, which nobody would answer yet.
    let root = rustix::fs::statx(CWD, &mount.path, AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
    let read_ahead = format!("/sys/class/bdi/{}:{}/read_ahead_kb", root.stx_dev_major, root.stx_dev_minor);
    // A failure costs only speed.
    let _ = fs::write(read_ahead, (MAX_DATA >> 10).to_string());
    Ok(device)
}

fn with_mount<T>(path: &str, get: impl FnOnce(&Registered) -> Option<T>) -> io::Result<T> {
    let found = lock(&MOUNTS).get(path).and_then(get);
    found.ok_or_else(|| io::Error::new(ErrorKind::NotFound, format!("there is no such mount at {path}")))
}

/// Without a connection, the mount's files fail.
pub fn reconnect(path: &str, host: Option<File>) -> io::Result<()> {
    with_mount(path, |mount| mount.offers.send(host.map(Remote::new)).ok())
}

/// The changes of a copy-on-write mount, to be read.
pub fn store_of(path: &str) -> io::Result<Folder> {
    let dir = with_mount(path, |mount| mount.cow.as_ref().map(|_| mount.state_dir.join("store")))?;
    Folder::open(&dir, Rules::default())
}

pub fn serve_store(host: &File, mut store: Folder) -> io::Result<()> {
    wire::send(host, &Reply::Done)?;
    shared_folders::serve(host, &mut store, None)
}

pub fn rebase(path: &str, files: &[Vec<u8>]) -> io::Result<()> {
    let cow = with_mount(path, |mount| mount.cow.clone())?;
    sys::clear_own_umask()?;
    for file in files {
        lock(&cow).rebase(file).doing(&format!("read the host's {}", file.escape_ascii()))?;
    }
    Ok(())
}
