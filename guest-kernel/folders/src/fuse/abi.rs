//! The part of Linux's FUSE protocol, version 7.38, that we use. `<linux/fuse.h>` and fuse(4) define it.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{Errno, Result};

pub const MAJOR: u32 = 7;
pub const MINOR: u32 = 38;
pub const ROOT: u64 = 1;

pub mod opcode {
    pub const LOOKUP: u32 = 1;
    pub const FORGET: u32 = 2;
    pub const GETATTR: u32 = 3;
    pub const SETATTR: u32 = 4;
    pub const READLINK: u32 = 5;
    pub const SYMLINK: u32 = 6;
    pub const MKNOD: u32 = 8;
    pub const MKDIR: u32 = 9;
    pub const UNLINK: u32 = 10;
    pub const RMDIR: u32 = 11;
    pub const RENAME: u32 = 12;
    pub const LINK: u32 = 13;
    pub const OPEN: u32 = 14;
    pub const READ: u32 = 15;
    pub const WRITE: u32 = 16;
    pub const STATFS: u32 = 17;
    pub const RELEASE: u32 = 18;
    pub const FSYNC: u32 = 20;
    pub const FLUSH: u32 = 25;
    pub const INIT: u32 = 26;
    pub const OPENDIR: u32 = 27;
    pub const READDIR: u32 = 28;
    pub const RELEASEDIR: u32 = 29;
    pub const FSYNCDIR: u32 = 30;
    pub const GETLK: u32 = 31;
    pub const SETLK: u32 = 32;
    pub const SETLKW: u32 = 33;
    pub const CREATE: u32 = 35;
    pub const INTERRUPT: u32 = 36;
    pub const BATCH_FORGET: u32 = 42;
    pub const FALLOCATE: u32 = 43;
    pub const READDIRPLUS: u32 = 44;
    pub const RENAME2: u32 = 45;
    pub const LSEEK: u32 = 46;
}

/// The flags of `InitOut`.
pub mod feature {
    pub const ASYNC_READ: u32 = 1 << 0;
    pub const POSIX_LOCKS: u32 = 1 << 1;
    pub const ATOMIC_O_TRUNC: u32 = 1 << 3;
    pub const BIG_WRITES: u32 = 1 << 5;
    pub const FLOCK_LOCKS: u32 = 1 << 10;
    pub const AUTO_INVAL_DATA: u32 = 1 << 12;
    pub const DO_READDIRPLUS: u32 = 1 << 13;
    pub const READDIRPLUS_AUTO: u32 = 1 << 14;
    pub const MAX_PAGES: u32 = 1 << 22;
}

/// The fields of `SetattrIn` that are to be set.
pub mod set {
    pub const MODE: u32 = 1 << 0;
    pub const SIZE: u32 = 1 << 3;
    pub const ATIME: u32 = 1 << 4;
    pub const MTIME: u32 = 1 << 5;
    pub const HANDLE: u32 = 1 << 6;
    pub const ATIME_NOW: u32 = 1 << 7;
    pub const MTIME_NOW: u32 = 1 << 8;
}

pub const OPEN_KEEP_CACHE: u32 = 1 << 1;
/// The write is of pages that were changed through `mmap`.
pub const WRITE_CACHE: u32 = 1 << 0;
pub const LOCK_IS_FLOCK: u32 = 1 << 0;
pub const NOTIFY_INVAL_INODE: i32 = 2;

/// Each structure's fields are in the kernel's order, with no padding between them.
macro_rules! structures {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

structures! {
    InHeader { length: u32, opcode: u32, unique: u64, node: u64, uid: u32, gid: u32, pid: u32, padding: u32 }
    OutHeader { length: u32, error: i32, unique: u64 }
    InitOut {
        major: u32, minor: u32, max_readahead: u32, flags: u32, max_background: u16, congestion_threshold: u16,
        max_write: u32, time_granularity: u32, max_pages: u16, map_alignment: u16, unused: [u32; 8],
    }
    Attr {
        inode: u64, size: u64, blocks: u64, atime: i64, mtime: i64, ctime: i64,
        atime_nanos: u32, mtime_nanos: u32, ctime_nanos: u32,
        mode: u32, links: u32, uid: u32, gid: u32, device: u32, block_size: u32, flags: u32,
    }
    EntryOut {
        node: u64, generation: u64, entry_valid: u64, attr_valid: u64, entry_valid_nanos: u32, attr_valid_nanos: u32,
        attr: Attr,
    }
    AttrOut { valid: u64, valid_nanos: u32, padding: u32, attr: Attr }
    SetattrIn {
        valid: u32, padding: u32, handle: u64, size: u64, lock_owner: u64, atime: i64, mtime: i64, ctime: i64,
        atime_nanos: u32, mtime_nanos: u32, ctime_nanos: u32, mode: u32, unused: [u32; 4],
    }
    ForgetOne { node: u64, lookups: u64 }
    BatchForgetIn { count: u32, padding: u32 }
    MknodIn { mode: u32, device: u32, umask: u32, padding: u32 }
    MkdirIn { mode: u32, umask: u32 }
    Rename2In { new_dir: u64, flags: u32, padding: u32 }
    CreateIn { flags: u32, mode: u32, umask: u32, open_flags: u32 }
    OpenOut { handle: u64, flags: u32, padding: u32 }
    FlushIn { handle: u64, unused: u32, padding: u32, lock_owner: u64 }
    TransferIn { handle: u64, offset: u64, size: u32, flags: u32, lock_owner: u64, open_flags: u32, padding: u32 }
    WriteOut { size: u32, padding: u32 }
    FallocateIn { handle: u64, offset: u64, length: u64, flags: u32, padding: u32 }
    LseekIn { handle: u64, offset: u64, whence: i32, padding: u32 }
    StatfsOut {
        blocks: u64, free_blocks: u64, available_blocks: u64, files: u64, free_files: u64,
        block_size: u32, max_name: u32, fragment_size: u32, unused: [u32; 7],
    }
    FileLock { first: i64, last: i64, kind: i32, pid: u32 }
    LockIn { handle: u64, owner: u64, lock: FileLock, flags: u32, padding: u32 }
    Dirent { inode: u64, next_offset: u64, name_length: u32, file_type: u32 }
    InvalInodeOut { node: u64, offset: i64, length: i64 }
}

/// What is left to read of a request.
pub struct Arguments<'a>(pub &'a [u8]);

impl<'a> Arguments<'a> {
    pub fn take<T: FromBytes>(&mut self) -> Result<T> {
        let (value, rest) = T::read_from_prefix(self.0).map_err(|_| Errno::INVAL)?;
        self.0 = rest;
        Ok(value)
    }

    pub fn name(&mut self) -> Result<&'a [u8]> {
        let name = std::ffi::CStr::from_bytes_until_nul(self.0).map_err(|_| Errno::INVAL)?.to_bytes();
        self.0 = &self.0[name.len() + 1..];
        Ok(name)
    }
}
