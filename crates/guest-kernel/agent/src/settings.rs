//! Changes to the guest as a whole.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use guest_protocol::wire::Setting;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::time::ClockId;

use crate::boot::WORKLOAD;
use crate::{Doing, network, sys};

/// A task in a long wait for I/O stops only when that ends, but before it runs any code of its own.
const FREEZE_PATIENCE: Duration = Duration::from_secs(2);

pub fn apply(setting: Setting) -> io::Result<()> {
    match setting {
        Setting::Hostname(name) => rustix::system::sethostname(name.as_bytes()).doing("set the hostname"),
        Setting::Network { address, prefix, gateway } => network::configure(address, prefix, gateway),
        Setting::Frozen(frozen) => freeze(frozen).doing("freeze or thaw the workload"),
        Setting::Clock(now) => {
            let now = Timespec::try_from(now).map_err(io::Error::other)?;
            rustix::time::clock_settime(ClockId::Realtime, now).doing("set the clock")
        }
        Setting::Entropy(seed) => sys::reseed(seed).doing("reseed the kernel"),
        Setting::DiskQuota { mib } => limit_disk(mib).doing("set the disk's quota"),
    }
}

fn freeze(frozen: bool) -> io::Result<()> {
    match fs::write(format!("{WORKLOAD}/cgroup.freeze"), if frozen { "1" } else { "0" }) {
        // Root may have removed the cgroup, and the sandbox must still wake.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        written if !frozen => return written,
        written => written?,
    }
    let (events, start) = (File::open(format!("{WORKLOAD}/cgroup.events"))?, Instant::now());
    while let Some(left) = FREEZE_PATIENCE.checked_sub(start.elapsed()) {
        let mut text = [0; 64];
        let length = events.read_at(&mut text, 0)?;
        if text[..length].ends_with(b"frozen 1\n") {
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
    match disk.f_bfree.checked_sub((u64::from(mib) << 20) / disk.f_bsize.max(1)) {
        Some(excess) => fs::write("/sys/fs/ext4/vda/reserved_clusters", excess.to_string()),
        None => Ok(()),
    }
}
