//! Starts a command as its user, on pipes or on a terminal.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, PipeReader};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process;
use std::sync::Arc;

use guest_protocol::wire::{Fault, PATH, Reply};
use guest_protocol::{Command, WindowSize};
use rustix::fs::{Gid, Uid};
use rustix::io::Errno;
use rustix::pty::OpenptFlags;

use crate::account::Account;
use crate::boot::WORKLOAD;
use crate::{Doing, children, sys};

/// The agent's ends of a command's standard streams. None of them blocks.
pub struct Streams {
    pub stdin: Arc<File>,
    pub stdout: Arc<File>,
    /// A terminal has none.
    pub stderr: Option<Arc<File>>,
}

pub struct Running {
    pub pid: u32,
    pub streams: Streams,
    pub ended: PipeReader,
}

pub fn start(request: &Command) -> Result<Running, Box<Reply>> {
    let account = Account::find(request.user.as_deref())?;
    let refusal = |error: io::Error| Reply::Refused { fault: Fault::Invalid, why: error.to_string() };
    let (mut command, streams) = prepare(request, account).map_err(refusal)?;
    let terminal = request.terminal.map(|_| Arc::clone(&streams.stdout));
    let (pid, ended) = children::spawn(&mut command, terminal).map_err(|error| {
        let program = command.get_program().display();
        match Errno::from_io_error(&error) {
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
    })?;
    Ok(Running { pid, streams, ended })
}

fn prepare(request: &Command, account: Account) -> io::Result<(process::Command, Streams)> {
    let mut argv = request.argv.iter().map(|argument| OsStr::from_bytes(argument));
    let mut command =
        process::Command::new(argv.next().ok_or_else(|| io::Error::other("the command is empty"))?);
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

    let home = Some(Path::new(&account.home)).filter(|home| home.is_dir()).unwrap_or(Path::new("/"));
    let dir =
        request.dir.clone().or_else(|| crate::lock(&crate::settings::DEFAULT_DIR).clone().map(Vec::from));
    let dir = dir.map_or(home.to_owned(), |dir| account.resolve(OsStr::from_bytes(&dir).as_ref()));
    std::fs::read_dir(&dir).doing(&format!("run in the folder {}", dir.display()))?;

    let (theirs, ours) = request.terminal.map_or_else(pipes, terminal)?;
    for end in &theirs {
        // So that the command can open /dev/stdout and the like.
        rustix::fs::fchown(end, Some(Uid::from_raw(account.uid)), None::<Gid>)?;
    }
    let [stdin, stdout, stderr] = theirs;
    command.current_dir(dir).stdin(stdin).stdout(stdout).stderr(stderr);
    // If root has removed the cgroup, commands still run.
    let cgroup = File::options().write(true).open(format!("{WORKLOAD}/cgroup.procs")).ok();
    sys::before_exec(&mut command, &account, cgroup, request.terminal.is_some());
    Ok((command, ours))
}

fn ours(end: impl Into<OwnedFd>) -> io::Result<Arc<File>> {
    let end = end.into();
    rustix::io::ioctl_fionbio(&end, true)?;
    Ok(Arc::new(end.into()))
}

fn pipes() -> io::Result<([OwnedFd; 3], Streams)> {
    let (stdin, stdout, stderr) = (io::pipe()?, io::pipe()?, io::pipe()?);
    let streams = Streams { stdin: ours(stdin.1)?, stdout: ours(stdout.0)?, stderr: Some(ours(stderr.0)?) };
    Ok(([stdin.0.into(), stdout.1.into(), stderr.1.into()], streams))
}

fn terminal(size: WindowSize) -> io::Result<([OwnedFd; 3], Streams)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = ours(rustix::pty::openpt(flags).doing("open a terminal")?)?;
    rustix::pty::unlockpt(&master)?;
    children::set_size(&master, size)?;
    let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    let streams = Streams { stdin: Arc::clone(&master), stdout: master, stderr: None };
    Ok(([slave.try_clone()?, slave.try_clone()?, slave], streams))
}
