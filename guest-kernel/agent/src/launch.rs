//! Starts a command as its user, on pipes or on a terminal.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, PipeReader};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process;
use std::sync::Arc;

use guest_protocol::wire::{Fault, PATH, Reply};
use guest_protocol::{Command, WindowSize};
use rustix::fs::{Gid, Uid};
use rustix::io::Errno;
use rustix::pty::OpenptFlags;

use crate::account::Account;
use crate::family::Family;
use crate::{Doing, children, memory, sys};

/// The agent's ends of a command's standard streams. None of them blocks.
pub struct Streams {
    pub stdin: Arc<File>,
    pub stdout: Arc<File>,
    /// `None` on a terminal, where all output arrives on `stdout`.
    pub stderr: Option<Arc<File>>,
}

/// The command's ends of its standard streams.
struct ChildStreams {
    stdin: OwnedFd,
    stdout: OwnedFd,
    stderr: OwnedFd,
}

pub struct Running {
    pub pid: u32,
    pub streams: Streams,
    pub ended: PipeReader,
    pub family: Option<Arc<Family>>,
}

/// The OOM killer takes a server and its descendants last.
pub fn start(request: &Command, is_server: bool) -> Result<Running, Box<Reply>> {
    let account = Account::find(request.user.as_deref())?;
    let refusal = |error: io::Error| Reply::Refused { fault: Fault::Invalid, why: error.to_string() };
    // If root has removed the workload's cgroup, commands still run.
    let family = Family::new().ok().map(Arc::new);
    let cgroup = family.as_ref().and_then(|family| family.entrance().ok());
    let (mut command, streams) = prepare(request, account, cgroup, is_server).map_err(refusal)?;
    let terminal = request.terminal.map(|_| Arc::clone(&streams.stdout));
    let (pid, ended) = children::spawn(&mut command, terminal, family.clone())
        .map_err(|error| spawn_failure(&command, &error))?;
    Ok(Running { pid, streams, ended, family })
}

fn spawn_failure(command: &process::Command, error: &io::Error) -> Reply {
    let program = command.get_program().display();
    match Errno::from_io_error(error) {
        Some(Errno::NOENT) => Reply::NotFound(format!("{program}: command not found")),
        Some(Errno::AGAIN | Errno::NOMEM | Errno::MFILE) | None => {
            Reply::Failed(format!("cannot start {program}: {error}"))
        }
        Some(sys::CANNOT_ENTER) => {
            let dir = command.get_current_dir().unwrap_or(Path::new("")).display();
            Reply::Failed(format!("the command's user may not enter the folder {dir}"))
        }
        Some(_) => Reply::NotExecutable(format!("{program}: {error}")),
    }
}

fn prepare(
    request: &Command,
    account: Account,
    cgroup: Option<File>,
    is_server: bool,
) -> io::Result<(process::Command, Streams)> {
    let mut argv = request.argv.iter().map(|argument| OsStr::from_bytes(argument));
    let program = argv.next().ok_or_else(|| io::Error::other("the command is empty"))?;
    let mut command = process::Command::new(program);
    command.args(argv).env_clear().envs([
        ("PATH", PATH),
        ("HOME", &account.home),
        ("USER", &account.name),
        ("LOGNAME", &account.name),
        ("SHELL", &account.shell),
        ("LANG", "C.UTF-8"),
    ]);
    if request.terminal.is_some() {
        command.env("TERM", "xterm-256color");
    }
    command.envs(&*crate::lock(&crate::settings::ENV));
    command.envs(request.env.iter().map(|(name, value)| (OsStr::from_bytes(name), OsStr::from_bytes(value))));

    let dir = working_dir(request, &account);
    std::fs::read_dir(&dir).doing(&format!("run in the folder {}", dir.display()))?;

    let (child, streams) = match request.terminal {
        Some(size) => terminal(size)?,
        None => pipes()?,
    };
    for end in [&child.stdin, &child.stdout, &child.stderr] {
        // So that the command can open /dev/stdout and the like.
        rustix::fs::fchown(end, Some(Uid::from_raw(account.uid)), None::<Gid>)?;
    }
    command.current_dir(dir).stdin(child.stdin).stdout(child.stdout).stderr(child.stderr);
    if is_server {
        // First, while the child is still root.
        sys::adjust_oom_score(&mut command, memory::SERVER_OOM_SCORE);
    }
    sys::before_exec(&mut command, &account, cgroup, request.terminal.is_some());
    Ok((command, streams))
}

/// The request's directory, else the default directory, else the account's home, else `/`.
fn working_dir(request: &Command, account: &Account) -> PathBuf {
    let home = Path::new(&account.home);
    let fallback = if home.is_dir() { home } else { Path::new("/") };
    if let Some(dir) = &request.dir {
        return account.resolve(OsStr::from_bytes(dir).as_ref());
    }
    match &*crate::lock(&crate::settings::DEFAULT_DIR) {
        Some(dir) => account.resolve(dir.as_ref()),
        None => fallback.to_owned(),
    }
}

fn nonblocking(end: impl Into<OwnedFd>) -> io::Result<Arc<File>> {
    let end = end.into();
    rustix::io::ioctl_fionbio(&end, true)?;
    Ok(Arc::new(end.into()))
}

fn pipes() -> io::Result<(ChildStreams, Streams)> {
    let (stdin_reader, stdin_writer) = io::pipe()?;
    let (stdout_reader, stdout_writer) = io::pipe()?;
    let (stderr_reader, stderr_writer) = io::pipe()?;
    let streams = Streams {
        stdin: nonblocking(stdin_writer)?,
        stdout: nonblocking(stdout_reader)?,
        stderr: Some(nonblocking(stderr_reader)?),
    };
    let child = ChildStreams {
        stdin: stdin_reader.into(),
        stdout: stdout_writer.into(),
        stderr: stderr_writer.into(),
    };
    Ok((child, streams))
}

fn terminal(size: WindowSize) -> io::Result<(ChildStreams, Streams)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = nonblocking(rustix::pty::openpt(flags).doing("open a terminal")?)?;
    rustix::pty::unlockpt(&master)?;
    children::set_size(&master, size)?;
    let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    let streams = Streams { stdin: Arc::clone(&master), stdout: master, stderr: None };
    let child = ChildStreams { stdin: slave.try_clone()?, stdout: slave.try_clone()?, stderr: slave };
    Ok((child, streams))
}
