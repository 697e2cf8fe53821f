//! The system calls on files, and what each does to which path.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use libc::c_long;
use rustix::io::Errno;

use super::seccomp::Request;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Open,
    Create,
    /// Of data, entries or metadata.
    Read,
    Write,
    Resize,
    Sync,
    /// Makes a directory or a link, or renames.
    AddEntry,
    RemoveEntry,
    /// Asks for the free space.
    Measure,
}

impl Action {
    /// A crash before any other action is the same as a crash before the next change.
    pub(super) fn is_change(self) -> bool {
        !matches!(self, Self::Open | Self::Read | Self::Measure)
    }

    pub(super) fn can_fail_with(self, errno: Errno) -> bool {
        match errno {
            Errno::MFILE => matches!(self, Self::Open | Self::Create),
            Errno::NOSPC => self.is_change() && self != Self::RemoveEntry,
            _ => true,
        }
    }
}

/// Which arguments name a call's file. For a link or a rename, that is the new name.
#[derive(Clone, Copy)]
enum Target {
    /// The first argument is a descriptor.
    Descriptor,
    Path(usize),
    /// This argument is a directory's descriptor, and the next is a path.
    PathAt(usize),
}

const CALLS: &[(c_long, Action, Target)] = &[
    (libc::SYS_open, Action::Open, Target::Path(0)),
    (libc::SYS_openat, Action::Open, Target::PathAt(0)),
    (libc::SYS_read, Action::Read, Target::Descriptor),
    (libc::SYS_pread64, Action::Read, Target::Descriptor),
    (libc::SYS_getdents64, Action::Read, Target::Descriptor),
    (libc::SYS_statx, Action::Read, Target::PathAt(0)),
    (libc::SYS_write, Action::Write, Target::Descriptor),
    (libc::SYS_writev, Action::Write, Target::Descriptor),
    (libc::SYS_pwrite64, Action::Write, Target::Descriptor),
    (libc::SYS_fallocate, Action::Write, Target::Descriptor),
    (libc::SYS_ftruncate, Action::Resize, Target::Descriptor),
    (libc::SYS_fsync, Action::Sync, Target::Descriptor),
    (libc::SYS_fdatasync, Action::Sync, Target::Descriptor),
    (libc::SYS_mkdir, Action::AddEntry, Target::Path(0)),
    (libc::SYS_mkdirat, Action::AddEntry, Target::PathAt(0)),
    (libc::SYS_link, Action::AddEntry, Target::Path(1)),
    (libc::SYS_linkat, Action::AddEntry, Target::PathAt(2)),
    (libc::SYS_rename, Action::AddEntry, Target::Path(1)),
    (libc::SYS_renameat, Action::AddEntry, Target::PathAt(2)),
    (libc::SYS_renameat2, Action::AddEntry, Target::PathAt(2)),
    (libc::SYS_unlink, Action::RemoveEntry, Target::Path(0)),
    (libc::SYS_unlinkat, Action::RemoveEntry, Target::PathAt(0)),
    (libc::SYS_rmdir, Action::RemoveEntry, Target::Path(0)),
    (libc::SYS_statfs, Action::Measure, Target::Path(0)),
];

pub(super) fn numbers() -> impl Iterator<Item = c_long> {
    CALLS.iter().map(|&(number, ..)| number)
}

/// Whether the call changes which bytes are dirty or durable.
pub(super) fn is_write_or_sync(request: &Request) -> bool {
    CALLS.iter().any(|&(number, action, _)| {
        number == request.number && matches!(action, Action::Write | Action::Sync)
    })
}

/// One call of the daemon on a file.
#[derive(Clone, Debug)]
pub(super) struct Step {
    pub action: Action,
    pub path: PathBuf,
}

impl Step {
    /// `memory` is this process's. Returns `None` if the call has a bad descriptor or pointer.
    pub(super) fn decode(request: &Request, memory: &File) -> Option<Self> {
        let &(_, mut action, target) = CALLS.iter().find(|&&(number, ..)| number == request.number)?;
        let arguments = request.arguments;
        let path = match target {
            Target::Descriptor => fs::read_link(descriptor_path(arguments[0])).ok()?,
            Target::Path(index) => read_path(memory, arguments[index])?,
            Target::PathAt(index) => match read_path(memory, arguments[index + 1])? {
                path if path.is_absolute() => path,
                path => fs::read_link(descriptor_path(arguments[index])).ok()?.join(path),
            },
        };
        let open_flags = match request.number {
            libc::SYS_open => arguments[1],
            libc::SYS_openat => arguments[2],
            _ => 0,
        };
        if open_flags & u64::from(libc::O_CREAT.cast_unsigned()) != 0 && !path.exists() {
            action = Action::Create;
        }
        Some(Self { action, path })
    }
}

/// A path by which the open file can be reached, even if it has been removed.
pub(super) fn descriptor_path(descriptor: u64) -> PathBuf {
    format!("/proc/self/fd/{descriptor}").into()
}

/// The bytes that a write changes: all of them, if the call does not say.
pub(super) fn written_range(request: &Request) -> Range<usize> {
    if request.number != libc::SYS_pwrite64 {
        return 0..usize::MAX;
    }
    let length = usize::try_from(request.arguments[2]).unwrap();
    let offset = usize::try_from(request.arguments[3]).unwrap();
    offset..offset + length
}

/// Fills the result of a `statfs` with zeros, which means that no block is free.
pub(super) fn report_no_space(request: &Request, memory: &File) {
    memory.write_all_at(&[0; size_of::<libc::statfs>()], request.arguments[1]).unwrap();
}

/// Returns `None` for a path that is longer than any of this test's.
fn read_path(memory: &File, address: u64) -> Option<PathBuf> {
    let mut buffer = [0; 256];
    let count = memory.read_at(&mut buffer, address).ok()?;
    let text = std::ffi::CStr::from_bytes_until_nul(&buffer[..count]).ok()?;
    Some(Path::new(OsStr::from_bytes(text.to_bytes())).into())
}
