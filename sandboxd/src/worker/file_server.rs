//! Serves one of the host's folders to one guest, on a jailed thread or in a jailed process. It is never the VM's worker.
//!
//! A server has a lifeline to the process that started it, and ends when that closes. On the lifeline it reports that it
//! is jailed, and then asks for room when its folder has a limit.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use jailer::{AllowList, FolderJail};
use rustix::event::{PollFd, PollFlags, Timespec};
use serde::{Deserialize, Serialize};
use shared_folders::{Folder, Rules};

use super::{Isolation, wire};
use crate::error::Doing;
use crate::{Error, text};

/// Makes the allowance of one writer, which may block when it is asked.
pub(crate) type Allowance = Arc<dyn Fn() -> shared_folders::Allowance + Send + Sync>;

const READING_CALLS: &[i64] = &[
    libc::SYS_exit_group,
    libc::SYS_flock,
    libc::SYS_fstat,
    libc::SYS_fstatfs,
    libc::SYS_fsync,
    libc::SYS_getdents64,
    libc::SYS_lseek,
    libc::SYS_newfstatat,
    libc::SYS_openat,
    libc::SYS_openat2,
    libc::SYS_ppoll,
    libc::SYS_pread64,
    libc::SYS_readlinkat,
    libc::SYS_recvfrom,
    libc::SYS_sendmsg,
    libc::SYS_sendto,
    libc::SYS_statx,
];
const WRITING_CALLS: &[i64] = &[
    libc::SYS_fallocate,
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    libc::SYS_ftruncate,
    libc::SYS_linkat,
    libc::SYS_mkdirat,
    libc::SYS_mknodat,
    libc::SYS_pwrite64,
    libc::SYS_pwritev2,
    libc::SYS_renameat2,
    libc::SYS_symlinkat,
    libc::SYS_unlinkat,
    libc::SYS_utimensat,
];

#[derive(Serialize, Deserialize)]
pub(super) struct Settings {
    rules: Rules,
    is_limited: bool,
}

/// What a server reports first: that it is jailed, or why it is not.
type Report = Result<(), String>;

/// Dropping it ends the server, once the request that it may be working on is done.
pub(crate) struct FileServer {
    lifeline: UnixStream,
}

impl FileServer {
    pub(crate) fn start(
        isolation: &Isolation,
        guest: UnixStream,
        folder: OwnedFd,
        rules: Rules,
        allowance: Option<Allowance>,
    ) -> Result<Self, Error> {
        let (lifeline, servers_end) = UnixStream::pair().doing("make a socket for the file server")?;
        let settings = Settings { rules, is_limited: allowance.is_some() };
        isolation.run_file_server(settings, [guest.into(), folder, servers_end.into()])?;
        let report: Report = wire::receive(&lifeline, &mut Vec::new()).doing("start the file server")?.head;
        report.map_err(|why| {
            Error::Vm(format!("cannot jail the file server: {}", text::last_lines(&why, 1)))
        })?;
        if let Some(allowance) = allowance {
            let requests = lifeline.try_clone().doing("make a socket for the file server")?;
            let body = move || grant_room(&requests, allowance());
            thread::Builder::new().name("allowance".into()).spawn(body).doing("start a thread")?;
        }
        Ok(Self { lifeline })
    }

    pub(crate) fn has_ended(&self) -> bool {
        let mut watched = [PollFd::new(&self.lifeline, PollFlags::empty())];
        rustix::event::poll(&mut watched, Some(&Timespec::default())).is_ok_and(|count| count > 0)
    }
}

impl Drop for FileServer {
    fn drop(&mut self) {
        let _ = self.lifeline.shutdown(Shutdown::Both);
    }
}

fn grant_room(mut lifeline: &UnixStream, mut allowance: shared_folders::Allowance) -> io::Result<()> {
    loop {
        let wanted = read_number(lifeline)?;
        lifeline.write_all(&allowance(wanted).to_le_bytes())?;
    }
}

fn ask_for_room(mut lifeline: &UnixStream, wanted: u64) -> io::Result<u64> {
    lifeline.write_all(&wanted.to_le_bytes())?;
    read_number(lifeline)
}

fn read_number(mut stream: &UnixStream) -> io::Result<u64> {
    let mut bytes = [0; size_of::<u64>()];
    stream.read_exact(&mut bytes)?;
    Ok(u64::from_le_bytes(bytes))
}

pub(super) fn spawn_thread(settings: Settings, fds: [OwnedFd; 3]) -> Result<(), Error> {
    let descriptors = File::open("/proc/self/fd").doing("open /proc/self/fd")?;
    let body = move || serve(settings, fds, descriptors.into());
    thread::Builder::new()
        .name("file-server".into())
        .spawn(body)
        .doing("start a thread for the file server")?;
    Ok(())
}

/// The server's own side. `descriptors` is its process's `/proc/self/fd`.
pub(super) fn serve(settings: Settings, [guest, root, lifeline]: [OwnedFd; 3], descriptors: OwnedFd) {
    let lifeline = Arc::new(UnixStream::from(lifeline));
    let jailed = enter_jail(&root, settings.rules.is_writable).map_err(|error| text::explain(&error));
    let folder = jailed
        .and_then(|()| Folder::new(root, descriptors, settings.rules).map_err(|error| error.to_string()));
    let report: Report = folder.as_ref().map(|_| ()).map_err(String::clone);
    let (Ok(mut folder), Ok(())) = (folder, wire::send(&lifeline, &report, &[], &[])) else { return };
    if settings.is_limited {
        let lifeline = Arc::clone(&lifeline);
        folder.limit(Box::new(move |wanted| ask_for_room(&lifeline, wanted).unwrap_or(0)));
    }
    // Whatever ends it, both other ends see their sockets close.
    let _ = shared_folders::serve(UnixStream::from(guest), &mut folder, Some(lifeline.as_fd()));
}

/// A protection that is missing here is missing for the VM's worker too, which reports it.
fn enter_jail(root: &OwnedFd, is_writable: bool) -> Result<(), jailer::Error> {
    let mut allowed = AllowList::new().calls(READING_CALLS);
    for command in [libc::F_OFD_GETLK, libc::F_OFD_SETLK] {
        allowed = allowed.call_with(libc::SYS_fcntl, &[(1, command.cast_unsigned())]);
    }
    if is_writable {
        allowed = allowed.calls(WRITING_CALLS);
    }
    FolderJail::new(allowed, is_writable)?.enter(root.as_fd())?;
    Ok(())
}
