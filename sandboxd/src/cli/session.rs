//! Makes a command in a sandbox behave as a local one: streams, signals, the terminal and the exit code.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use emulator::terminal::{self, RawMode};
use rustix::event::{PollFd, PollFlags};
use signal_hook::consts::{SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use signal_hook::iterator::Signals;

use super::{Failure, say};
use crate::error::Doing;
use crate::{Command, Error, Event, Process, Sandbox, Status, WindowSize};

const PATIENCE: Duration = Duration::from_secs(30);
const TIMED_OUT: u8 = 124;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

pub(super) fn window_size() -> WindowSize {
    let size = terminal::window_size();
    WindowSize { rows: size.rows, columns: size.columns }
}

/// A sandbox, in this process or a daemon's.
pub(super) trait Guest: Send + Sync {
    fn agent(&self) -> Result<UnixStream, Error>;
    /// Puts the sandbox's end in place of an error that it caused.
    fn explain(&self, error: Error) -> Error;
    /// Nobody waits for this command any more.
    fn abandon(&self, pid: u32);
}

impl Guest for Sandbox {
    fn agent(&self) -> Result<UnixStream, Error> {
        self.agent()
    }

    fn explain(&self, error: Error) -> Error {
        self.explain(error)
    }

    /// The whole sandbox is about to end.
    fn abandon(&self, _: u32) {}
}

fn patient_agent(guest: &dyn Guest) -> Result<UnixStream, Error> {
    let agent = guest.agent()?;
    agent.set_read_timeout(Some(PATIENCE)).doing("set a time-out").map(|()| agent)
}

pub(super) fn signal(guest: &dyn Guest, pid: u32, signal: i32) -> Result<(), Error> {
    Ok(guest_kernel::signal(&patient_agent(guest)?, pid, signal)?)
}

/// Runs the command to its end, and returns the exit code. Its threads end with the process.
pub(super) fn attend(
    guest: Arc<dyn Guest>,
    command: Command,
    tty: bool,
    limit: Option<Duration>,
) -> Result<u8, Failure> {
    let raw_mode = if tty { RawMode::enter()? } else { None };
    let ((ended, end), (started, start)) = (mpsc::channel(), mpsc::channel());
    let relayed = Arc::clone(&guest);
    thread::spawn(move || ended.clone().send(relay(&relayed, command, &started, ended)));
    let outcome = end.recv_timeout(limit.unwrap_or(Duration::MAX));
    drop(raw_mode);
    if let (Err(_), Ok(pid)) = (&outcome, start.try_recv()) {
        guest.abandon(pid);
    }
    let (code, complaint) = match outcome {
        Ok(Ok(Status::OutOfMemory)) => {
            (Status::OutOfMemory.code(), "the sandbox ran out of memory; give it more with --memory".into())
        }
        Ok(Ok(status)) => return Ok(status.code()),
        Ok(Err(Error::Agent(guest_kernel::Error::NotFound(why)))) => (NOT_FOUND, why),
        Ok(Err(Error::Agent(guest_kernel::Error::NotExecutable(why)))) => (NOT_EXECUTABLE, why),
        Ok(Err(error)) => return Err(error.into()),
        Err(_) => (TIMED_OUT, format!("the command timed out after {:?}", limit.unwrap_or_default())),
    };
    say(&complaint);
    Ok(code)
}

type Ended = mpsc::Sender<Result<Status, Error>>;

fn relay(
    guest: &Arc<dyn Guest>,
    command: Command,
    started: &mpsc::Sender<u32>,
    ended: Ended,
) -> Result<Status, Error> {
    // Caught before the command starts, so that none that is meant for it gets lost.
    let signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH])
        .doing("catch signals")?;
    let mut process = command.spawn(guest.agent()?).map_err(|error| guest.explain(error.into()))?;
    let (pid, input, target) = (process.pid(), process.input()?, Arc::clone(guest));
    let _ = started.send(pid);
    thread::spawn(move || pass_signals(signals, &*target, pid, &ended));
    thread::spawn(move || pass_input(input));
    pass_output(&**guest, &mut process)
}

fn pass_signals(mut signals: Signals, guest: &dyn Guest, pid: u32, ended: &Ended) {
    for number in signals.forever() {
        if number == SIGWINCH {
            // The command may have no terminal.
            let _ = patient_agent(guest).map(|agent| guest_kernel::resize(&agent, pid, window_size()));
        } else if let Err(Error::Agent(guest_kernel::Error::Connection(_)) | Error::Vm(_)) =
            signal(guest, pid, number)
        {
            // A guest that hangs or is paused must not make us deaf.
            let _ = ended.send(Ok(Status::Signalled(number.to_le_bytes()[0])));
        }
    }
}

fn pass_input(mut input: impl Write) -> io::Result<()> {
    let mut stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut buffer = vec![0; 64 << 10];
    loop {
        wait_for(stdin.as_fd(), PollFlags::IN)?;
        if terminal::would_stop_reader(stdin.as_fd()) {
            // What is typed is for the job in the foreground.
            thread::sleep(Duration::from_millis(200));
            continue;
        }
        match stdin.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(length) => input.write_all(&buffer[..length])?,
            Err(error) if matches!(error.kind(), io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock) => {}
            Err(error) => return Err(error),
        }
    }
}

fn pass_output(guest: &dyn Guest, process: &mut Process) -> Result<Status, Error> {
    loop {
        let written = match process.next_event().map_err(|error| guest.explain(error.into()))? {
            Event::Stdout(bytes) => emulator::terminal::write_all(io::stdout().as_fd(), &bytes),
            Event::Stderr(bytes) => emulator::terminal::write_all(io::stderr().as_fd(), &bytes),
            Event::Exit(status) => return Ok(status),
            _ => Ok(()),
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                guest.abandon(process.pid());
                return Ok(Status::Signalled(SIGPIPE.to_le_bytes()[0]));
            }
            Err(source) => return Err(Error::Host { action: "write the command's output".into(), source }),
            Ok(()) => {}
        }
    }
}

fn wait_for(stream: BorrowedFd<'_>, ready: PollFlags) -> io::Result<()> {
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut [PollFd::from_borrowed_fd(stream, ready)], None))?;
    Ok(())
}
