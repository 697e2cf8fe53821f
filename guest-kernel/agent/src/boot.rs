//! From the initramfs to a system that programs can run on.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;

use rustix::fs::{CWD, FileType, makedev, mknodat};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount, mount_move};
use rustix::process::{Resource, Rlimit};

use crate::{Doing, network};

/// The cgroup of every command. The agent stays outside it.
pub const WORKLOAD: &str = "/sys/fs/cgroup/workload";

const ROOT_DISK: &str = "/dev/vda";
/// As in Docker's containers.
const MAX_OPEN_FILES: u64 = 1 << 20;

pub fn prepare() -> io::Result<()> {
    mount("dev", "/dev", "devtmpfs", MountFlags::NOSUID, None).doing("mount /dev")?;
    mount_root().doing("mount the first disk as ext4")?;
    std::env::set_current_dir("/root")?;
    make_dir("dev")?;
    mount_move("/dev", "dev").doing("move /dev")?;
    // Moved rather than only entered, since a process in a mere chroot may not create user namespaces.
    mount_move(".", "/").doing("move the root disk into place")?;
    rustix::process::chroot(".").doing("enter the root disk")?;

    let plain = MountFlags::NOSUID | MountFlags::NODEV;
    for (kind, path, flags, options) in [
        ("proc", "/proc", plain | MountFlags::NOEXEC, c""),
        ("sysfs", "/sys", plain | MountFlags::NOEXEC, c""),
        ("cgroup2", "/sys/fs/cgroup", plain | MountFlags::NOEXEC, c"favordynmods"),
        ("devpts", "/dev/pts", MountFlags::NOSUID | MountFlags::NOEXEC, c"gid=5,mode=620,ptmxmode=666"),
        ("tmpfs", "/dev/shm", plain, c""),
    ] {
        make_dir(path)?;
        mount(kind, path, kind, flags, options).doing(&format!("mount {path}"))?;
    }
    for (link, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{link}"))
            .doing("link the standard streams")?;
    }
    for device in ["/dev/fuse", "/dev/net/tun"] {
        rustix::fs::chmod(device, 0o666.into()).doing(&format!("open up {device}"))?;
    }
    // A kernel that is not ours may have no POSIX queues, or have made the device itself.
    make_dir("/dev/mqueue")?;
    let _ = mount("mqueue", "/dev/mqueue", "mqueue", plain | MountFlags::NOEXEC, None);
    // Opening this device loads its module.
    let _ = mknodat(CWD, "/dev/loop-control", FileType::CharacterDevice, 0o600.into(), makedev(10, 237));
    make_dir(WORKLOAD)?;
    rustix::process::setrlimit(
        Resource::Nofile,
        Rlimit { current: Some(MAX_OPEN_FILES), maximum: Some(MAX_OPEN_FILES) },
    )?;
    network::bring_up_loopback()
}

fn mount_root() -> Result<(), Errno> {
    // No background work on the disk's tables: it would wake an idle guest and dirty its memory.
    // Discards give what a guest deletes back to the host.
    let options = c"noinit_itable,no_prefetch_block_bitmaps,noblock_validity,discard";
    match mount(ROOT_DISK, "/root", "ext4", MountFlags::NOATIME, options) {
        Err(Errno::ACCESS | Errno::ROFS) => mount(ROOT_DISK, "/root", "ext4", MountFlags::RDONLY, options),
        result => result,
    }
}

fn make_dir(path: &str) -> io::Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result.doing(&format!("create {path}")),
    }
}
