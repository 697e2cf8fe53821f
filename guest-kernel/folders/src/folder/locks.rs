//! Locks that belong to an open file, and not to this process, so that each handle is an owner of its own.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use rustix::fs::FlockOperation;

use crate::protocol::{Lock, LockKind, LockRange};
use crate::{Errno, Result};

// `F_RDLCK`, `F_WRLCK` and `F_UNLCK`, in the type of the field that takes them.
const SHARED: i16 = 0;
const EXCLUSIVE: i16 = 1;
const UNLOCKED: i16 = 2;

pub(super) fn set(file: &File, lock: Lock) -> Result<()> {
    let Some(range) = lock.range else {
        let operation = match lock.kind {
            LockKind::Shared => FlockOperation::NonBlockingLockShared,
            LockKind::Exclusive => FlockOperation::NonBlockingLockExclusive,
            LockKind::Unlocked => FlockOperation::NonBlockingUnlock,
        };
        return rustix::fs::flock(file, operation);
    };
    control(file, libc::F_OFD_SETLK, lock.kind, range)?;
    Ok(())
}

/// A lock that stands in the way of `lock`.
pub(super) fn test(file: &File, lock: Lock) -> Result<Option<Lock>> {
    let found = control(file, libc::F_OFD_GETLK, lock.kind, lock.range.ok_or(Errno::INVAL)?)?;
    let kind = match found.l_type {
        SHARED => LockKind::Shared,
        EXCLUSIVE => LockKind::Exclusive,
        _ => return Ok(None),
    };
    let last = if found.l_len == 0 { i64::MAX } else { found.l_start.saturating_add(found.l_len - 1) };
    Ok(Some(Lock { kind, range: Some(LockRange { first: found.l_start, last }) }))
}

fn control(file: &File, command: i32, kind: LockKind, range: LockRange) -> Result<libc::flock> {
    if !(0..=range.last).contains(&range.first) {
        return Err(Errno::INVAL);
    }
    let mut request = libc::flock {
        l_type: match kind {
            LockKind::Shared => SHARED,
            LockKind::Exclusive => EXCLUSIVE,
            LockKind::Unlocked => UNLOCKED,
        },
        // From the start of the file.
        l_whence: 0,
        l_start: range.first,
        l_len: if range.last == i64::MAX { 0 } else { range.last - range.first + 1 },
        l_pid: 0,
    };
    // SAFETY: both commands take a pointer to a `flock`, which is live and ours alone.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut request) } < 0 {
        return Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO));
    }
    Ok(request)
}
