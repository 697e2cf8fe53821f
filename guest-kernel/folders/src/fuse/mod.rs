//! The guest's file system: answers the kernel's FUSE requests from some [`Files`], one request at a time.

mod abi;
mod cache;
mod dirs;
mod file_system;
mod locks;
mod nodes;
mod open_files;

use std::fs::File;
use std::io::{self, IoSlice, Read, Write};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{FileType, RenameFlags};
use zerocopy::{Immutable, IntoBytes};

use self::abi::{Arguments, feature, opcode};
use self::file_system::FileSystem;
use self::locks::Waiter;
use crate::protocol::{IfExists, MAX_DATA, Request};
use crate::{Errno, Files, Folder, Result};

const PAGE_BYTES: u32 = 4096;

/// The guest's user, who is shown as the owner of every file.
#[derive(Clone, Copy)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

pub struct Settings {
    pub files: Box<dyn Files>,
    /// A folder of the guest's own, for files that are removed while they are open.
    pub unlinked: Folder,
    pub owner: Owner,
    /// Whether locks go to `files`. If not, the guest's kernel keeps them.
    pub passes_locks: bool,
}

/// Serves the mount of `device`, an open `/dev/fuse`, until it is unmounted.
pub fn run(device: &File, settings: Settings) -> io::Result<()> {
    let passes_locks = settings.passes_locks;
    let mut session = Session { device, passes_locks, file_system: FileSystem::new(settings) };
    let mut buffer = vec![0; (MAX_DATA + PAGE_BYTES) as usize];
    loop {
        session.tend_locks_until_request()?;
        match (&mut &*device).read(&mut buffer) {
            Ok(length) => session.answer(Arguments(&buffer[..length]))?,
            // The second means that the request was withdrawn.
            Err(error) if matches!(error.kind(), io::ErrorKind::Interrupted | io::ErrorKind::NotFound) => {}
            Err(error) => return Err(error),
        }
    }
}

struct Session<'a> {
    device: &'a File,
    passes_locks: bool,
    file_system: FileSystem,
}

fn bytes(value: impl IntoBytes + Immutable) -> Vec<u8> {
    value.as_bytes().to_vec()
}

impl Session<'_> {
    fn tend_locks_until_request(&mut self) -> io::Result<()> {
        while let Some(interval) = self.file_system.lock_check_interval() {
            if self.wait_for_request(interval)? {
                break;
            }
            self.file_system.check_server();
            self.retry_waiters();
        }
        Ok(())
    }

    fn wait_for_request(&self, timeout: Duration) -> io::Result<bool> {
        let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
        let mut watched = [PollFd::new(self.device, PollFlags::IN)];
        Ok(rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, Some(&timeout)))? > 0)
    }

    fn retry_waiters(&mut self) {
        for (unique, outcome) in self.file_system.retry_waiters() {
            self.reply(unique, outcome.map(|()| Vec::new()));
        }
    }

    fn answer(&mut self, mut arguments: Arguments<'_>) -> Result<()> {
        let header: abi::InHeader = arguments.take()?;
        let file_system = &mut self.file_system;
        match header.opcode {
            opcode::FORGET => file_system.forget(header.node, arguments.take()?),
            opcode::BATCH_FORGET => {
                for _ in 0..arguments.take::<abi::BatchForgetIn>()?.count {
                    let abi::ForgetOne { node, lookups } = arguments.take()?;
                    file_system.forget(node, lookups);
                }
            }
            // Only a wait for a lock can be interrupted. Any other request has been answered by now.
            opcode::INTERRUPT => {
                let unique = arguments.take()?;
                if file_system.stop_waiting(unique) {
                    self.reply(unique, Err(Errno::INTR));
                }
            }
            opcode::SETLKW => {
                let request = arguments.take()?;
                match file_system.set_lock(header.node, &request) {
                    Err(Errno::AGAIN) => {
                        file_system.wait(Waiter { unique: header.unique, node: header.node, request })
                    }
                    outcome => self.reply(header.unique, outcome.map(|()| Vec::new())),
                }
            }
            _ => {
                let outcome = self.perform(&header, arguments);
                self.reply(header.unique, outcome);
            }
        }
        self.file_system.restore_locks();
        if self.file_system.are_waiters_due() {
            self.retry_waiters();
        }
        Ok(())
    }

    fn perform(&mut self, header: &abi::InHeader, mut arguments: Arguments<'_>) -> Result<Vec<u8>> {
        let file_system = &mut self.file_system;
        let node = header.node;
        let empty = |()| Vec::new();
        match header.opcode {
            opcode::INIT => Ok(bytes(self.features())),
            opcode::LOOKUP => file_system.look_up(node, arguments.name()?).map(bytes),
            opcode::GETATTR => file_system.get_attributes(node).map(bytes),
            opcode::SETATTR => file_system.set_attributes(node, &arguments.take()?).map(bytes),
            opcode::READLINK => file_system.read_link(node),
            opcode::STATFS => file_system.space().map(bytes),

            opcode::SYMLINK => {
                let name = arguments.name()?;
                let path = &file_system.path_in(node, name)?;
                file_system.make(node, name, Request::Symlink { path, target: arguments.name()? }).map(bytes)
            }
            opcode::MKNOD | opcode::MKDIR => {
                let mode = match header.opcode {
                    opcode::MKNOD => arguments.take::<abi::MknodIn>()?.mode,
                    _ => arguments.take::<abi::MkdirIn>()?.mode | FileType::Directory.as_raw_mode(),
                };
                let name = arguments.name()?;
                let path = &file_system.path_in(node, name)?;
                file_system.make(node, name, Request::Make { path, mode }).map(bytes)
            }
            opcode::LINK => {
                let from = &file_system.nodes.path(arguments.take()?)?;
                let name = arguments.name()?;
                let path = &file_system.path_in(node, name)?;
                file_system.make(node, name, Request::Link { from, path }).map(bytes)
            }
            opcode::UNLINK => file_system.remove(node, arguments.name()?, false).map(empty),
            opcode::RMDIR => file_system.remove(node, arguments.name()?, true).map(empty),
            opcode::RENAME | opcode::RENAME2 => {
                let request = match header.opcode {
                    opcode::RENAME => abi::Rename2In { new_dir: arguments.take()?, ..Default::default() },
                    _ => arguments.take()?,
                };
                let if_exists = match RenameFlags::from_bits_retain(request.flags) {
                    RenameFlags::NOREPLACE => IfExists::Refuse,
                    RenameFlags::EXCHANGE => IfExists::Exchange,
                    flags if flags.is_empty() => IfExists::Replace,
                    _ => return Err(Errno::INVAL),
                };
                let from = nodes::Name::new(node, arguments.name()?);
                let to = nodes::Name::new(request.new_dir, arguments.name()?);
                file_system.rename(&from, &to, if_exists).map(empty)
            }

            opcode::OPEN => file_system.open(node, arguments.take()?).map(bytes),
            opcode::CREATE => {
                let request = arguments.take()?;
                let (entry, opened) = file_system.create(node, arguments.name()?, &request)?;
                Ok([entry.as_bytes(), opened.as_bytes()].concat())
            }
            opcode::READ => file_system.read(&arguments.take()?),
            opcode::WRITE => file_system.write(&arguments.take()?, arguments.0).map(bytes),
            opcode::FALLOCATE => file_system.allocate(&arguments.take()?).map(empty),
            opcode::LSEEK => file_system.seek(&arguments.take()?).map(bytes),
            opcode::FSYNC => file_system.sync(arguments.take()?).map(empty),
            // Writes are never held back, so a close matters only to locks.
            opcode::FLUSH if self.passes_locks => {
                file_system.release_locks_of(node, arguments.take::<abi::FlushIn>()?.lock_owner);
                Ok(Vec::new())
            }
            opcode::RELEASE => {
                file_system.release(arguments.take()?);
                Ok(Vec::new())
            }
            opcode::GETLK => file_system.test_lock(node, &arguments.take()?).map(bytes),
            opcode::SETLK => file_system.set_lock(node, &arguments.take()?).map(empty),

            opcode::OPENDIR => Ok(bytes(file_system.open_dir())),
            opcode::READDIR => file_system.read_dir(node, &arguments.take()?, false),
            opcode::READDIRPLUS => file_system.read_dir(node, &arguments.take()?, true),
            opcode::FSYNCDIR => file_system.sync_dir(node).map(empty),
            opcode::RELEASEDIR => {
                file_system.release_dir(arguments.take()?);
                Ok(Vec::new())
            }
            // The kernel does not ask again.
            _ => Err(Errno::NOSYS),
        }
    }

    fn features(&self) -> abi::InitOut {
        let mut flags = feature::ASYNC_READ
            | feature::ATOMIC_O_TRUNC
            | feature::BIG_WRITES
            | feature::AUTO_INVAL_DATA
            | feature::DO_READDIRPLUS
            | feature::READDIRPLUS_AUTO
            | feature::MAX_PAGES;
        if self.passes_locks {
            flags |= feature::POSIX_LOCKS | feature::FLOCK_LOCKS;
        }
        abi::InitOut {
            major: abi::MAJOR,
            minor: abi::MINOR,
            max_readahead: MAX_DATA,
            flags,
            max_write: MAX_DATA,
            time_granularity: 1,
            max_pages: u16::try_from(MAX_DATA / PAGE_BYTES).unwrap_or(u16::MAX),
            ..Default::default()
        }
    }

    /// The kernel first hears of the attributes that have turned out to be stale.
    fn reply(&mut self, unique: u64, outcome: Result<Vec<u8>>) {
        for node in std::mem::take(&mut self.file_system.stale_nodes) {
            // The negative offset spares the pages. Dropping those would wait for reads that only we can answer.
            self.send(
                0,
                abi::NOTIFY_INVAL_INODE,
                abi::InvalInodeOut { node, offset: -1, length: 0 }.as_bytes(),
            );
        }
        match outcome {
            Ok(body) => self.send(unique, 0, &body),
            Err(error) => self.send(unique, -error.raw_os_error(), &[]),
        }
    }

    fn send(&mut self, unique: u64, error: i32, body: &[u8]) {
        let length = u32::try_from(size_of::<abi::OutHeader>() + body.len()).unwrap_or(u32::MAX);
        let header = abi::OutHeader { length, error, unique };
        // This fails if nobody waits for the answer any more.
        let _ = self.device.write_vectored(&[IoSlice::new(header.as_bytes()), IoSlice::new(body)]);
    }
}
