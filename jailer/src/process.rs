//! The jail of a whole process, which is forked into it without an exec.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{DumpableBehavior, Resource, Rlimit};
use seccompiler::{BackendError, BpfProgram, SeccompAction, SeccompFilter, TargetArch};

use crate::{AllowList, Error, Protection, ThreadJail};

const MAX_DESCRIPTORS: u64 = 4096;
/// Room for the files of a VM with the longest stacks of layers, held twice, and for its connections.
const INITIAL_DESCRIPTORS: u32 = 512;
const CLONE_INTO_CGROUP: u64 = 1 << 33;
const OWN_NAMESPACES: i32 = libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWUTS;
/// Each kind of namespace, with its name in the sysctl that limits how many there may be.
const NAMESPACE_KINDS: [(i32, &str); 7] = [
    (libc::CLONE_NEWUSER, "user"),
    (libc::CLONE_NEWNS, "mnt"),
    (libc::CLONE_NEWNET, "net"),
    (libc::CLONE_NEWPID, "pid"),
    (libc::CLONE_NEWIPC, "ipc"),
    (libc::CLONE_NEWUTS, "uts"),
    (libc::CLONE_NEWCGROUP, "cgroup"),
];
/// These fail with `ENOSYS` in place of killing, as glibc tries them and has a fallback: `clone3` to start
/// a thread, and `openat` of a file in /proc when it frees memory.
const PRETEND_ABSENT: [i64; 2] = [libc::SYS_clone3, libc::SYS_openat];

/// The system calls needed to start a thread and jail it.
const THREADS: &[i64] = &[
    libc::SYS_capset,
    libc::SYS_exit_group,
    libc::SYS_landlock_create_ruleset,
    libc::SYS_landlock_restrict_self,
    libc::SYS_rseq,
    libc::SYS_rt_sigaction,
    libc::SYS_sched_getaffinity,
    libc::SYS_seccomp,
    libc::SYS_set_robust_list,
];

/// A zygote: a single-threaded process that has given up its file system, and forks jailed children.
#[derive(Debug)]
pub struct Nursery {
    proc: File,
    /// The `clone` flags for a child's namespaces; 0 if the host does not allow them.
    namespaces: i32,
    enosys_filter: BpfProgram,
    jail: ThreadJail,
}

impl Nursery {
    /// Turns the calling process into a zygote, permanently. Where the host allows, its root becomes empty.
    /// Its children may make the `allowed` calls, and start and jail threads.
    pub fn new(allowed: AllowList) -> Result<Self, Error> {
        let thread = libc::CLONE_THREAD.cast_unsigned();
        let allowed = allowed
            .calls(THREADS)
            .calls(&PRETEND_ABSENT)
            .call_with_bits(libc::SYS_clone, 0, thread, thread)
            .call_with(libc::SYS_prctl, &[(0, libc::PR_SET_NAME.cast_unsigned())])
            .call_with(libc::SYS_prctl, &[(0, libc::PR_SET_NO_NEW_PRIVS.cast_unsigned())]);
        let filter = allowed
            .compile(SeccompAction::KillProcess)
            .map_err(Error::during("compile the seccomp filter"))?;
        let enosys_filter = enosys_filter().map_err(Error::during("compile the seccomp filter"))?;
        let proc = File::open("/proc").map_err(Error::during("open /proc"))?;
        let hard_limit = rustix::process::getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
        set_limit(Resource::Core, 0)?;
        set_limit(Resource::Memlock, 0)?;
        set_limit(Resource::Nofile, hard_limit.min(MAX_DESCRIPTORS))?;
        // SAFETY: no handler is installed. The kernel then reaps the children.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
        let own_user = if enter_user_namespace().is_ok() { libc::CLONE_NEWUSER } else { 0 };
        let namespaces = if empty_the_root().is_ok() { OWN_NAMESPACES | own_user } else { 0 };
        Ok(Self { proc, namespaces, enosys_filter, jail: ThreadJail { filter } })
    }

    /// Runs `body` in a new jailed process, and returns a pidfd of it.
    ///
    /// The child keeps only the standard streams and `keep` open. `body` is given `keep`, the child's own
    /// `/proc/self/pagemap`, and the protections that the child lacks.
    pub fn fork(
        &self,
        cgroup: Option<BorrowedFd<'_>>,
        keep: OwnedFd,
        body: impl FnOnce(OwnedFd, File, Vec<Protection>),
    ) -> Result<OwnedFd, Error> {
        fork_and_run(self.namespaces, cgroup, || {
            let (pagemap, missing) = self.confine(&keep).ok()?;
            body(keep, pagemap, missing);
            Some(())
        })
    }

    /// Runs `body` in a new process, which must enter a [`FolderJail`](crate::FolderJail) by itself.
    ///
    /// The child keeps only the standard streams and `keep` open. `body` is given `keep`, and the child's own
    /// `/proc/self/fd`.
    #[doc(hidden)]
    pub fn fork_for_folder<const N: usize>(
        &self,
        keep: [OwnedFd; N],
        body: impl FnOnce([OwnedFd; N], OwnedFd),
    ) -> Result<OwnedFd, Error> {
        fork_and_run(0, None, || {
            let descriptors = rustix::fs::openat(&self.proc, "self/fd", OFlags::PATH, Mode::empty()).ok()?;
            close_all_but(keep.iter().chain([&descriptors])).ok()?;
            rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).ok()?;
            rustix::process::umask(Mode::empty());
            body(keep, descriptors);
            Some(())
        })
    }

    /// Jails a new child. Returns its pagemap, and the protections that it lacks.
    fn confine(&self, keep: &OwnedFd) -> Result<(File, Vec<Protection>), Box<dyn std::error::Error>> {
        // Opened while the process is still dumpable: afterwards the file belongs to root.
        let pagemap = rustix::fs::openat(&self.proc, "self/pagemap", OFlags::RDONLY, Mode::empty())?;
        close_all_but([keep, &pagemap])?;
        size_descriptor_table(INITIAL_DESCRIPTORS);
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        seccompiler::apply_filter(&self.enosys_filter)?;
        let mut missing = self.jail.enter()?;
        if self.namespaces == 0 {
            missing.push(Protection::Namespaces);
        }
        Ok((pagemap.into(), missing))
    }
}

/// Returns a pidfd of the child, which ends when `child` returns.
fn fork_and_run(
    namespaces: i32,
    cgroup: Option<BorrowedFd<'_>>,
    child: impl FnOnce() -> Option<()>,
) -> Result<OwnedFd, Error> {
    let forked = fork(namespaces, cgroup).map_err(|error| name_the_limit(namespaces, error));
    if let Some(pidfd) = forked.map_err(Error::during("fork a jailed process"))? {
        return Ok(pidfd);
    }
    let status = match catch_unwind(AssertUnwindSafe(child)) {
        Ok(Some(())) => libc::EXIT_SUCCESS,
        Ok(None) | Err(_) => libc::EXIT_FAILURE,
    };
    // SAFETY: the child ends here, so nothing uses the descriptors that were closed under their owners.
    unsafe { libc::_exit(status) }
}

/// A limit on namespaces reads as "No space left on device". This finds the kind by trying each alone, as a user
/// namespace does not show the limits of those around it.
fn name_the_limit(namespaces: i32, error: io::Error) -> io::Error {
    let is_over_limit = |error: &io::Error| error.raw_os_error() == Some(libc::ENOSPC);
    if !is_over_limit(&error) {
        return error;
    }
    for (flag, kind) in NAMESPACE_KINDS {
        if namespaces & flag == 0 {
            continue;
        }
        match fork(flag, None) {
            // SAFETY: the child ends at once, having used nothing.
            Ok(None) => unsafe { libc::_exit(libc::EXIT_SUCCESS) },
            Err(error) if is_over_limit(&error) => {
                return io::Error::other(format!(
                    "the host allows no more {kind} namespaces; raise the sysctl user.max_{kind}_namespaces"
                ));
            }
            Ok(Some(_)) | Err(_) => {}
        }
    }
    io::Error::other("the host allows no more namespaces; raise the sysctls user.max_*_namespaces")
}

/// In a new child, closes every descriptor but the standard streams and `kept`.
fn close_all_but<'a>(kept: impl IntoIterator<Item = &'a OwnedFd>) -> io::Result<()> {
    let mut kept: Vec<_> = kept.into_iter().map(AsRawFd::as_raw_fd).collect();
    kept.sort_unstable();
    let mut first = 3;
    for next_kept in kept.into_iter().chain([i32::MAX]) {
        // SAFETY: the owners of these descriptors are never used or dropped in the child.
        if first < next_kept && unsafe { libc::syscall(libc::SYS_close_range, first, next_kept - 1, 0) } != 0
        {
            return Err(io::Error::last_os_error());
        }
        first = next_kept.saturating_add(1).max(first);
    }
    Ok(())
}

/// Makes room for `count` descriptors, or for as many as are allowed. Call it before any thread starts: from then on,
/// each doubling of the table waits out an RCU grace period.
pub fn size_descriptor_table(count: u32) {
    let allowed = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let highest = i32::try_from(allowed.min(count.into())).unwrap_or(i32::MAX) - 1;
    // The table never shrinks, so the copy can close at once. A failure costs only time.
    let _ = rustix::io::fcntl_dupfd_cloexec(io::stderr(), highest);
}

fn set_limit(resource: Resource, value: u64) -> Result<(), Error> {
    let limit = Rlimit { current: Some(value), maximum: Some(value) };
    rustix::process::setrlimit(resource, limit).map_err(Error::during("set resource limits"))
}

fn enosys_filter() -> Result<BpfProgram, BackendError> {
    let calls = BTreeMap::from(PRETEND_ABSENT.map(|call| (call, Vec::new())));
    let absent = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
    SeccompFilter::new(calls, SeccompAction::Allow, absent, TargetArch::x86_64)?.try_into()
}

pub(crate) fn unshare(flags: i32) -> io::Result<()> {
    // SAFETY: none of our flags touches memory or the table of descriptors.
    if unsafe { libc::unshare(flags) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn enter_user_namespace() -> io::Result<()> {
    let uid = rustix::process::geteuid().as_raw();
    let gid = rustix::process::getegid().as_raw();
    unshare(libc::CLONE_NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
    fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))
}

/// Done once in the zygote, so that each child's mount namespace copies only one mount.
fn empty_the_root() -> io::Result<()> {
    unshare(libc::CLONE_NEWNS)?;
    rustix::mount::mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::PRIVATE)?;
    let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    rustix::mount::mount("empty", "/dev", "tmpfs", flags, None)?;
    std::env::set_current_dir("/dev")?;
    rustix::process::pivot_root(".", ".")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")
}

/// The kernel's `struct clone_args`, for `clone3`.
#[derive(Default)]
#[repr(C)]
struct CloneArgs {
    flags: u64,
    pidfd: u64,
    child_tid: u64,
    parent_tid: u64,
    exit_signal: u64,
    stack: u64,
    stack_size: u64,
    tls: u64,
    set_tid: u64,
    set_tid_size: u64,
    cgroup: u64,
}

/// Returns the child's pidfd in the parent, and `None` in the child.
///
/// The fork itself creates the namespaces, since a process that unshares its PID namespace cannot start
/// threads.
fn fork(namespaces: i32, cgroup: Option<BorrowedFd<'_>>) -> io::Result<Option<OwnedFd>> {
    // This fails with `EINVAL` if we have other threads, whose locks would stay locked in the child.
    if unshare(libc::CLONE_THREAD).is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL)) {
        return Err(io::Error::other("the nursery has more than one thread"));
    }
    let mut pidfd = -1;
    let flags = u64::from((namespaces | libc::CLONE_PIDFD).cast_unsigned());
    let exit_signal = libc::SIGCHLD as u64;
    // SAFETY: with one thread and no new stack, this is a plain fork. The kernel writes only `pidfd`.
    let result = unsafe {
        match cgroup {
            // Moving a process into a cgroup later would wait out an RCU grace period.
            Some(cgroup) => {
                let arguments = CloneArgs {
                    flags: flags | CLONE_INTO_CGROUP,
                    pidfd: &raw mut pidfd as u64,
                    exit_signal,
                    cgroup: cgroup.as_raw_fd().cast_unsigned().into(),
                    ..CloneArgs::default()
                };
                libc::syscall(libc::SYS_clone3, &raw const arguments, size_of_val(&arguments))
            }
            // Containers often forbid `clone3`.
            None => libc::syscall(libc::SYS_clone, flags | exit_signal, 0, &raw mut pidfd, 0, 0),
        }
    };
    match result {
        ..0 => Err(io::Error::last_os_error()),
        0 => Ok(None),
        // SAFETY: the kernel has just made this descriptor for us.
        _ => Ok(Some(unsafe { OwnedFd::from_raw_fd(pidfd) })),
    }
}
