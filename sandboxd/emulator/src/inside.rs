//! The inner half of the relay: the emulated host's PID 1, which runs the command.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{fchown, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::{env, thread};

use rustix::io::Errno;
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};
use rustix::time::{ClockId, Timespec, clock_settime};

use crate::error::{During, Error, Result};
use crate::forward::{self, Forward, Forwards};
use crate::link::Link;
use crate::publish::Desk;
use crate::spawn;
use crate::terminal::{self, Pty};
use crate::wire::{FIRST_OUTWARD_CONNECTION, Launch, Message, STDERR, STDIN, STDOUT};

/// The argument that `init.sh` starts us with.
const MARKER: &str = "--inside-emulated-host";

/// Serves as the emulated host's PID 1 if this process was started as such; otherwise returns `None`.
///
/// Every executable that calls [`Host::run`](crate::Host::run) must call this first in `main`, and
/// exit with the code if there is one.
pub fn serve_if_inside() -> Option<ExitCode> {
    if std::process::id() != 1 || env::args_os().nth(1)? != MARKER {
        return None;
    }
    let error = match crate::steady::prevent_code_patching().and_then(|()| open_port()) {
        Ok(port) => serve(&Link::new(port)),
        Err(error) => error,
    };
    // Our stderr is the console, whose tail the outer half reports.
    eprintln!("the relay failed: {error}");
    Some(ExitCode::FAILURE)
}

/// For a process on the emulated host: where to find an absolute path's file as it is now on the real machine.
pub fn uncached(path: &Path) -> PathBuf {
    let is_shared = !["/dev", "/proc", "/sys"].iter().any(|own| path.starts_with(own));
    match path.strip_prefix("/") {
        Ok(relative) if is_shared => Path::new("/dev/uncached").join(relative),
        _ => path.to_owned(),
    }
}

fn open_port() -> io::Result<File> {
    // The driver adds the port in the background. No timeout: the counted clock would skip past it.
    loop {
        for device in fs::read_dir("/dev")? {
            let device = device?;
            if device.file_name().as_encoded_bytes().starts_with(b"vport") {
                return File::options().read(true).write(true).open(device.path());
            }
        }
        thread::yield_now();
    }
}

fn serve(link: &Arc<Link>) -> io::Error {
    // A read returns nothing until the outer end is connected, whereas a write waits for it.
    link.send(Message::Ready);
    let mut running: Option<Running> = None;
    link.listen(|message| match (message, &running) {
        (Message::Launch(launch), None) => match start(link, &launch) {
            Ok(started) => running = started,
            Err(Error::Io { action, source }) => {
                link.send(Message::Failed(format!("cannot {action}: {source}")));
            }
            Err(error) => link.send(Message::Failed(error.to_string())),
        },
        (Message::Signal(number), Some(running)) => running.signal(number),
        (Message::Resize(size), Some(Running { pty: Some(pty), .. })) => {
            let _ = terminal::resize(pty, size);
        }
        (Message::Published(id, outcome), Some(Running { desk: Some(desk), .. })) => {
            desk.answer(id, &outcome)
        }
        (Message::Connect(id, port), _) => forward::connect(link, id, port),
        _ => {}
    })
}

struct Running {
    pid: Pid,
    pty: Option<OwnedFd>,
    desk: Option<Desk>,
    _outward: Forwards,
}

impl Running {
    fn signal(&self, number: i32) {
        // A terminal sends its signals to the whole job; `kill` sends SIGTERM to one process.
        // Either fails only if the command has just ended.
        let _ = match Signal::from_named_raw(number) {
            Some(Signal::TERM) => process::kill_process(self.pid, Signal::TERM),
            Some(signal) => process::kill_process_group(self.pid, signal),
            None => Ok(()),
        };
    }
}

/// Returns `None` if the program could not be run, having reported that as a shell would.
fn start(link: &Arc<Link>, launch: &Launch) -> Result<Option<Running>> {
    imitate_caller(launch)?;
    let same_port = |&port: &u16| Forward { local_port: port, remote_port: port };
    let outward = Forwards::bind(launch.outward_ports.iter().map(same_port))?;
    outward.serve(link, FIRST_OUTWARD_CONNECTION);
    let desk =
        launch.may_publish.then(|| Desk::open(link)).transpose().during("listen for ports to publish")?;
    let mut command = Command::new(&launch.program);
    command.args(&launch.args).env_clear().envs(launch.env.iter().cloned());
    spawn::log_in(&mut command, &launch.identity, launch.terminal.is_some());
    let Streams { pty, mut stderr } =
        connect_streams(link, launch, &mut command).during("set up the command's streams")?;

    let link = link.clone();
    match command.spawn() {
        Ok(child) => {
            let pid = Pid::from_child(&child);
            thread::spawn(move || link.send(finish(pid)));
            Ok(Some(Running { pid, pty, desk, _outward: outward }))
        }
        Err(error) => {
            // Should this write fail, the exit code still tells the cause.
            let _ = writeln!(stderr, "cannot run {}: {error}", launch.program.display());
            link.send(Message::Exited(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }));
            Ok(None)
        }
    }
}

/// Takes on the state that the command inherits.
fn imitate_caller(launch: &Launch) -> Result<()> {
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))
            .during(format!("link /dev/{name}"))?;
    }
    let now = Timespec::try_from(launch.since_epoch).map_err(io::Error::other).during("set the clock")?;
    clock_settime(ClockId::Realtime, now).during("set the clock")?;
    rustix::system::sethostname(&launch.hostname).during("set the host name")?;
    process::umask(rustix::fs::Mode::from_raw_mode(launch.umask));
    // The default of fs.nr_open, above which the kernel refuses.
    let cap = |limit: Option<u64>| Some(limit.unwrap_or(u64::MAX).min(1 << 20));
    let limit = Rlimit { current: cap(launch.open_files.soft), maximum: cap(launch.open_files.hard) };
    process::setrlimit(Resource::Nofile, limit).during("set the limit on open files")?;
    env::set_current_dir(&launch.cwd).during(format!(
        "enter {} (run from a directory outside /dev, /proc and /sys, which are not shared)",
        launch.cwd.display()
    ))
}

/// What PID 1 keeps of the command's streams.
struct Streams {
    /// The master, if the command runs on a terminal.
    pty: Option<OwnedFd>,
    /// A copy of the command's stderr, for saying that the command could not be run.
    stderr: File,
}

fn connect_streams(link: &Arc<Link>, launch: &Launch, command: &mut Command) -> io::Result<Streams> {
    let output_pipe = |id| {
        let (reader, writer) = io::pipe()?;
        link.add_source(id, reader).map(|()| OwnedFd::from(writer))
    };
    let mut pty = None;
    let stdin: OwnedFd;
    let stdout: OwnedFd;
    if let Some(size) = launch.terminal {
        let Pty { master, slave } = terminal::open_pty(size)?;
        link.add_sink(STDIN, File::from(master.try_clone()?), |mut master, _| {
            // A terminal cannot be half closed: Ctrl-D stands for the end of input.
            let _ = master.write(b"\x04");
        })?;
        link.add_source(STDOUT, master.try_clone()?)?;
        pty = Some(master);
        stdin = slave.try_clone()?;
        stdout = slave;
    } else {
        let (reader, writer) = io::pipe()?;
        link.add_sink(STDIN, writer, |_, _| {})?;
        stdin = reader.into();
        stdout = output_pipe(STDOUT)?;
    }
    let stderr = if launch.merge_stderr { stdout.try_clone()? } else { output_pipe(STDERR)? };
    // Opening /dev/stdin, /dev/stdout or /dev/stderr checks the owner.
    for stream in [&stdin, &stdout, &stderr] {
        fchown(stream, Some(launch.identity.uid), None)?;
    }
    command.stdin(stdin).stdout(stdout).stderr(stderr.try_clone()?);
    Ok(Streams { pty, stderr: stderr.into() })
}

/// Reaps orphans until the command ends, then kills every other process and syncs the file systems.
fn finish(command: Pid) -> Message {
    let mut code = None;
    loop {
        match process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == command => {
                code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                // Whatever it left running would hold its output open. To kill(2), group 1 is everyone.
                let _ = process::kill_process_group(Pid::INIT, Signal::KILL);
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(_) => break,
        }
    }
    rustix::fs::sync();
    match code.and_then(|code| u8::try_from(code).ok()) {
        Some(code) => Message::Exited(code),
        None => Message::Failed("the command ended without an exit status".into()),
    }
}
