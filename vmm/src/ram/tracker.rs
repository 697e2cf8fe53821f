//! Has the kernel track which pages are written, whether by the guest, by a device or by KVM itself.
//!
//! This is userfaultfd's asynchronous write protection: a write to a protected page lifts the protection and goes on.
//! No thread of ours takes part, and nothing is ever read from the descriptor.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use jailer::AllowList;
use linux_raw_sys::general::{
    PAGE_IS_FILE, PAGE_IS_PRESENT, PAGE_IS_SWAPPED, PAGE_IS_WRITTEN, UFFD_API, UFFD_FEATURE_WP_ASYNC,
    UFFD_USER_MODE_ONLY, UFFDIO_REGISTER_MODE_WP, page_region, pm_scan_arg, uffdio_api, uffdio_range,
    uffdio_register, uffdio_writeprotect,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_WRITEPROTECT};
use rustix::mm::UserfaultfdFlags;

const PAGEMAP_SCAN: u32 = rustix::ioctl::opcode::read_write::<pm_scan_arg>(b'f', 16);
const UFFDIO_WRITEPROTECT_MODE_WP: u64 = 1;
/// With `UFFD_USER_MODE_ONLY` the descriptor needs no privilege, and cannot be used to stall the kernel.
const FLAGS: u32 = UFFD_USER_MODE_ONLY | libc::O_CLOEXEC.cast_unsigned();
/// How many runs of pages one scan returns.
const RUNS_PER_SCAN: usize = 64;
/// Scanning this many bytes costs less than another call.
const SHORT_GAP: u64 = 256 << 10;

pub(super) struct Tracker(OwnedFd);

impl Tracker {
    /// Fails before Linux 6.7, and where a container forbids userfaultfd.
    pub(super) fn new() -> io::Result<Self> {
        Self::with_features(UFFD_FEATURE_WP_ASYNC.into())
    }

    /// For older kernels: it can register pages, but must protect none, as nobody would lift the protection.
    pub(super) fn for_registering_only() -> io::Result<Self> {
        Self::with_features(0)
    }

    fn with_features(features: u64) -> io::Result<Self> {
        // SAFETY: the descriptor is used only to protect pages, which changes no memory.
        let fd = unsafe { rustix::mm::userfaultfd(UserfaultfdFlags::from_bits_retain(FLAGS)) }?;
        let mut api = uffdio_api { api: UFFD_API.into(), features, ioctls: 0 };
        // SAFETY: the argument has the request's type.
        unsafe { ioctl(&fd, UFFDIO_API, &mut api) }?;
        // Early releases of Linux 6.1 accept features that they do not know.
        if api.features & features != features {
            return Err(io::ErrorKind::Unsupported.into());
        }
        Ok(Self(fd))
    }

    /// Allows these pages to be protected. It may be repeated, and must be once they are mapped anew.
    pub(super) fn register(&self, addresses: &Range<u64>) -> io::Result<()> {
        let mode = UFFDIO_REGISTER_MODE_WP.into();
        let mut register = uffdio_register { range: to_uffdio(addresses), mode, ioctls: 0 };
        // SAFETY: the argument has the request's type.
        unsafe { ioctl(&self.0, UFFDIO_REGISTER, &mut register) }?;
        Ok(())
    }

    /// Makes the next write to each of these pages show in [`written_pages`].
    ///
    /// A scan could do this too, but would make KVM drop its mappings of all RAM, and the guest fault on every page.
    pub(super) fn protect(&self, addresses: &Range<u64>) -> io::Result<()> {
        let mut protect =
            uffdio_writeprotect { range: to_uffdio(addresses), mode: UFFDIO_WRITEPROTECT_MODE_WP };
        // SAFETY: the argument has the request's type.
        unsafe { ioctl(&self.0, UFFDIO_WRITEPROTECT, &mut protect) }?;
        Ok(())
    }
}

/// Which pages a scan finds, by their categories.
#[derive(Clone, Copy)]
struct Filter {
    all_of: u32,
    none_of: u32,
    any_of: u32,
}

/// To the kernel, "written" means only "not protected", which holds for pages that were never touched too.
const UNPROTECTED: Filter = Filter { all_of: PAGE_IS_WRITTEN, none_of: 0, any_of: 0 };
const WRITTEN: Filter =
    Filter { all_of: PAGE_IS_WRITTEN, none_of: PAGE_IS_FILE, any_of: PAGE_IS_PRESENT | PAGE_IS_SWAPPED };

/// The runs of private pages among `addresses` that were never protected, or have been written since.
pub(super) fn written_pages(pagemap: &File, addresses: Range<u64>) -> io::Result<Vec<Range<u64>>> {
    // The kernel has a short cut for the first filter, which passes over protected pages many times quicker.
    let unprotected = scan(pagemap, addresses, UNPROTECTED)?;
    let mut found = Vec::new();
    for close_runs in unprotected.chunk_by(|before, after| after.start - before.end <= SHORT_GAP) {
        let span = close_runs[0].start..close_runs[close_runs.len() - 1].end;
        found.extend(scan(pagemap, span, WRITTEN)?);
    }
    Ok(found)
}

fn scan(pagemap: &File, addresses: Range<u64>, filter: Filter) -> io::Result<Vec<Range<u64>>> {
    let mut found = Vec::new();
    let mut runs = [page_region { start: 0, end: 0, categories: 0 }; RUNS_PER_SCAN];
    let mut start = addresses.start;
    while start < addresses.end {
        let mut scan = pm_scan_arg {
            size: size_of::<pm_scan_arg>() as u64,
            flags: 0,
            start,
            end: addresses.end,
            walk_end: 0,
            vec: runs.as_mut_ptr() as u64,
            vec_len: runs.len() as u64,
            max_pages: 0,
            category_mask: (filter.all_of | filter.none_of).into(),
            category_inverted: filter.none_of.into(),
            category_anyof_mask: filter.any_of.into(),
            return_mask: PAGE_IS_WRITTEN.into(),
        };
        // SAFETY: the argument has the request's type, and `runs` has room for `vec_len` results.
        let count = unsafe { ioctl(pagemap, PAGEMAP_SCAN, &mut scan) }?;
        found.extend(runs[..count].iter().map(|run| run.start..run.end));
        start = scan.walk_end;
    }
    Ok(found)
}

/// Whether this host can track writes. If not, each snapshot compares all that the guest has ever written.
pub fn can_track_writes() -> bool {
    Tracker::new().is_ok()
}

/// Adds the system calls that tracking makes.
pub(crate) fn allow_tracking(list: AllowList) -> AllowList {
    list.call_with(libc::SYS_userfaultfd, &[(0, FLAGS)])
        .ioctl(UFFDIO_API)
        .ioctl(UFFDIO_REGISTER)
        .ioctl(UFFDIO_WRITEPROTECT)
        .ioctl(PAGEMAP_SCAN)
}

fn to_uffdio(addresses: &Range<u64>) -> uffdio_range {
    uffdio_range { start: addresses.start, len: addresses.end - addresses.start }
}

/// # Safety
///
/// `argument` must be what `request` takes.
unsafe fn ioctl<T>(fd: impl AsFd, request: u32, argument: &mut T) -> io::Result<usize> {
    // SAFETY: the caller ensures it.
    let result = unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), request as _, std::ptr::from_mut(argument)) };
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}
