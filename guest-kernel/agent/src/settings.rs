//! Changes to the guest as a whole.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use guest_protocol::wire::{ENV_FILE, Setting};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::time::ClockId;

use crate::boot::WORKLOAD;
use crate::{Doing, lock, network, step_mounts, sys};

/// How long to wait for the workload's cgroup to freeze or to empty. Going on after that is safe: a task in a long
/// wait for I/O stops only when the wait ends, but before it runs any code of its own.
const CGROUP_TIMEOUT: Duration = Duration::from_secs(2);

/// The variables that every command gets.
pub static ENV: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

pub static DEFAULT_USER: Mutex<Option<String>> = Mutex::new(None);
pub static DEFAULT_DIR: Mutex<Option<String>> = Mutex::new(None);

pub fn apply_all(settings: Vec<Setting>) -> io::Result<()> {
    let has_variables = settings.iter().any(|setting| matches!(setting, Setting::Env { .. }));
    for setting in settings {
        apply(setting)?;
    }
    if has_variables && Path::new(ENV_FILE).exists() {
        publish_variables().doing("publish the variables")?;
    }
    Ok(())
}

/// The file is renamed into place, so that no reader sees a part of it.
fn publish_variables() -> io::Result<()> {
    // Held until the rename, as all writers share one temporary file.
    let variables = lock(&ENV);
    let temporary = format!("{ENV_FILE}.new");
    let text: String = variables.iter().map(|(name, value)| format!("{name}={value}\0")).collect();
    fs::write(&temporary, text)?;
    fs::rename(&temporary, ENV_FILE)
}

fn apply(setting: Setting) -> io::Result<()> {
    match setting {
        Setting::Hostname(name) => rustix::system::sethostname(name.as_bytes()).doing("set the hostname"),
        Setting::Network { address, prefix, gateway } => network::configure(address, prefix, gateway),
        Setting::Frozen(false) => freeze(false).doing("thaw the workload"),
        Setting::Frozen(true) => {
            freeze(true).doing("freeze the workload")?;
            return_free_space();
            Ok(())
        }
        Setting::Clock(now) => {
            let now = Timespec::try_from(now).map_err(io::Error::other)?;
            rustix::time::clock_settime(ClockId::Realtime, now).doing("set the clock")
        }
        Setting::Entropy(seed) => sys::reseed(seed).doing("reseed the kernel"),
        Setting::DiskQuota { mib } => limit_disk(mib).doing("set the disk's quota"),
        Setting::File { path, bytes, append } => {
            write(path.as_ref(), &bytes, append).doing(&format!("write {path}"))
        }
        Setting::Env { name, value } => {
            lock(&ENV).insert(name, value);
            Ok(())
        }
        Setting::Defaults { user, dir } => {
            // An image may name a directory that it lacks. If it cannot be made, each command says so.
            if let Some(dir) = &dir
                && dir.starts_with('/')
            {
                let _ = fs::create_dir_all(dir);
            }
            *lock(&DEFAULT_USER) = user;
            *lock(&DEFAULT_DIR) = dir;
            Ok(())
        }
        Setting::Settle => {
            fs::write(format!("{WORKLOAD}/cgroup.kill"), "1")?;
            await_event(b"populated 0\n")?;
            sync_root()
        }
        Setting::Flush => {
            sync_root()?;
            // The agent's own threads are not frozen, and may be storing an upload. This fails if root has frozen
            // the disk already.
            let _ = sys::quiesce(&File::open("/")?);
            Ok(())
        }
        Setting::Bind { source, target } => {
            step_mounts::bind(source.as_ref(), target.as_ref()).doing(&format!("mount {target}"))
        }
        Setting::Tmpfs { target, options } => {
            step_mounts::tmpfs(target.as_ref(), options).doing(&format!("mount {target}"))
        }
        Setting::ReadOnly(target) => {
            step_mounts::make_read_only(target.as_ref()).doing(&format!("mount {target}"))
        }
        Setting::Unmount => {
            step_mounts::undo_all();
            Ok(())
        }
    }
}

fn sync_root() -> io::Result<()> {
    rustix::fs::syncfs(File::open("/")?).doing("write the files to the disk")
}

fn write(path: &Path, bytes: &[u8], append: bool) -> io::Result<()> {
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent)?;
    }
    if !append {
        // Removed and not truncated, as it may be a dangling symlink.
        let _ = fs::remove_file(path);
    }
    File::options().create(true).append(true).open(path)?.write_all(bytes)
}

fn freeze(frozen: bool) -> io::Result<()> {
    match fs::write(format!("{WORKLOAD}/cgroup.freeze"), if frozen { "1" } else { "0" }) {
        // Root may have removed the cgroup, and the sandbox must still wake.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
        Ok(()) if frozen => await_event(b"frozen 1\n"),
        Ok(()) => Ok(()),
    }
}

/// Tells the host of what the guest has freed, so that a snapshot that follows leaves it out.
///
/// A failure costs only space, and a kernel that is not ours has no such sysctl.
fn return_free_space() {
    // ext4 discards blocks as it frees them or, if it has a journal, at the commit that this forces.
    if has_journal() {
        let _ = File::open("/").and_then(|root| root.sync_all());
    }
    let _ = fs::write("/proc/sys/vm/report_free_pages", "1");
}

fn has_journal() -> bool {
    fs::read_dir("/proc/fs/jbd2").is_ok_and(|mut journals| journals.next().is_some())
}

/// Waits until the workload's `cgroup.events` has this line. A timeout is no error.
fn await_event(line: &[u8]) -> io::Result<()> {
    let events = File::open(format!("{WORKLOAD}/cgroup.events"))?;
    let start = Instant::now();
    while let Some(left) = CGROUP_TIMEOUT.checked_sub(start.elapsed()) {
        let mut text = [0; 64];
        let length = events.read_at(&mut text, 0)?;
        if text[..length].windows(line.len()).any(|found| found == line) {
            break;
        }
        rustix::event::poll(
            &mut [PollFd::new(&events, PollFlags::PRI)],
            Timespec::try_from(left).ok().as_ref(),
        )?;
    }
    Ok(())
}

/// ext4 keeps its reserved clusters even from root, so programs meet an ordinary full disk.
fn limit_disk(mib: u32) -> io::Result<()> {
    let disk = rustix::fs::statvfs("/")?;
    let allowed_blocks = (u64::from(mib) << 20) / disk.f_bsize.max(1);
    match disk.f_bfree.checked_sub(allowed_blocks) {
        Some(excess) => fs::write("/sys/fs/ext4/vda/reserved_clusters", excess.to_string()),
        None => Ok(()),
    }
}
