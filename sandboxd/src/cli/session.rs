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

/// How long the guest's agent has to confirm a signal or a new window size.
const AGENT_TIMEOUT: Duration = Duration::from_secs(30);

// The exit codes of `timeout` and of shells.
const TIMED_OUT: u8 = 124;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

pub(super) fn window_size() -> WindowSize {
    let size = terminal::window_size();
    WindowSize { rows: size.rows, columns: size.columns }
}

/// A sandbox, in this process or in a daemon.
pub(super) trait Guest: Send + Sync {
    /// Opens a connection to the guest's agent.
    fn agent(&self) -> Result<UnixStream, Error>;
    /// If the sandbox's end caused `error`, returns why the sandbox ended instead.
    fn explain(&self, error: Error) -> Error;
    /// Gets rid of a command that nobody waits for any more.
    fn abandon(&self, pid: u32);
}

impl Guest for Sandbox {
    fn agent(&self) -> Result<UnixStream, Error> {
        self.agent()
    }

    fn explain(&self, error: Error) -> Error {
        self.explain(error)
    }

    /// Nothing to do, since the whole sandbox is about to end.
    fn abandon(&self, _pid: u32) {}
}

fn agent_with_timeout(guest: &dyn Guest) -> Result<UnixStream, Error> {
    let agent = guest.agent()?;
    agent.set_read_timeout(Some(AGENT_TIMEOUT)).doing("set a timeout")?;
    Ok(agent)
}

pub(super) fn signal(guest: &dyn Guest, pid: u32, signal: i32) -> Result<(), Error> {
    Ok(guest_kernel::signal(&agent_with_timeout(guest)?, pid, signal)?)
}

/// A connection to a running command.
pub(super) struct Streams {
    pub process: Process,
    /// Takes our stdin, and ends the command's input when it is dropped; `None` to leave our stdin unread.
    pub input: Option<Box<dyn Write + Send>>,
}

impl Streams {
    /// The streams of a command whose own connection takes its input.
    pub(super) fn of(process: Process) -> Result<Self, Error> {
        let input = Box::new(process.input()?);
        Ok(Self { process, input: Some(input) })
    }
}

/// Runs the command to its end, and returns the exit code.
pub(super) fn run_to_end(
    guest: Arc<dyn Guest>,
    command: Command,
    tty: bool,
    timeout: Option<Duration>,
) -> Result<u8, Failure> {
    let commands_guest = Arc::clone(&guest);
    let start = move || Streams::of(command.spawn(commands_guest.agent()?)?);
    follow_to_end(guest, start, tty, timeout)
}

/// Follows the command that `connect` starts or finds, and returns the exit code.
///
/// The threads that this starts may block on stdin for ever, so they are left to end with the process.
pub(super) fn follow_to_end(
    guest: Arc<dyn Guest>,
    connect: impl FnOnce() -> Result<Streams, Error> + Send + 'static,
    tty: bool,
    timeout: Option<Duration>,
) -> Result<u8, Failure> {
    let raw_mode = if tty { RawMode::enter()? } else { None };
    let (pid_sender, pid_receiver) = mpsc::channel();
    let (outcome_sender, outcome_receiver) = mpsc::channel();
    let relayed_guest = Arc::clone(&guest);
    thread::spawn(move || {
        let outcome = relay(&relayed_guest, connect, &pid_sender, outcome_sender.clone());
        let _ = outcome_sender.send(outcome);
    });
    let received = outcome_receiver.recv_timeout(timeout.unwrap_or(Duration::MAX));
    drop(raw_mode);
    let Ok(outcome) = received else {
        if let Ok(pid) = pid_receiver.try_recv() {
            guest.abandon(pid);
        }
        say(&format!("the command timed out after {:?}", timeout.unwrap_or_default()));
        return Ok(TIMED_OUT);
    };
    exit_code(outcome)
}

/// Also prints the reason for an exit code that the command did not choose.
fn exit_code(outcome: Result<Status, Error>) -> Result<u8, Failure> {
    match outcome {
        Ok(status) => {
            if matches!(status, Status::OutOfMemory) {
                say("the sandbox ran out of memory; give it more with --memory");
            }
            Ok(status.code())
        }
        Err(Error::Agent(guest_kernel::Error::NotFound(why))) => {
            say(&why);
            Ok(NOT_FOUND)
        }
        Err(Error::Agent(guest_kernel::Error::NotExecutable(why))) => {
            say(&why);
            Ok(NOT_EXECUTABLE)
        }
        Err(error) => Err(error.into()),
    }
}

/// The first outcome that is sent ends the session.
type OutcomeSender = mpsc::Sender<Result<Status, Error>>;

/// Connects to the command, and passes its signals, input and output until it exits.
fn relay(
    guest: &Arc<dyn Guest>,
    connect: impl FnOnce() -> Result<Streams, Error>,
    pid_sender: &mpsc::Sender<u32>,
    outcome_sender: OutcomeSender,
) -> Result<Status, Error> {
    // Signals are caught before the command starts, so that none is lost.
    let signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH])
        .doing("catch signals")?;
    let Streams { mut process, input } = connect().map_err(|error| guest.explain(error))?;
    let pid = process.pid();
    let _ = pid_sender.send(pid);
    let signalled_guest = Arc::clone(guest);
    thread::spawn(move || pass_signals(signals, &*signalled_guest, pid, &outcome_sender));
    if let Some(input) = input {
        thread::spawn(move || pass_input(input));
    }
    pass_output(&**guest, &mut process)
}

fn pass_signals(mut signals: Signals, guest: &dyn Guest, pid: u32, outcome_sender: &OutcomeSender) {
    for number in signals.forever() {
        if number == SIGWINCH {
            pass_window_size(guest, pid);
            continue;
        }
        let sent = signal(guest, pid, number);
        // Ctrl-C must still end the session when the guest hangs or is paused.
        if matches!(sent, Err(Error::Agent(guest_kernel::Error::Connection(_)) | Error::Vm(_))) {
            let _ = outcome_sender.send(Ok(killed_by(number)));
        }
    }
}

pub(super) fn pass_window_size(guest: &dyn Guest, pid: u32) {
    if let Ok(agent) = agent_with_timeout(guest) {
        // This fails for a command that has no terminal.
        let _ = guest_kernel::resize(&agent, pid, window_size());
    }
}

fn killed_by(signal: i32) -> Status {
    Status::Signalled(u8::try_from(signal).unwrap_or_default())
}

fn pass_input(mut input: impl Write) -> io::Result<()> {
    let mut stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut buffer = vec![0; 64 << 10];
    loop {
        wait_until_readable(stdin.as_fd())?;
        if terminal::would_stop_reader(stdin.as_fd()) {
            // This process is in the background, and what is typed belongs to the foreground job.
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
            Event::Stdout(bytes) => terminal::write_all(io::stdout().as_fd(), &bytes),
            Event::Stderr(bytes) => terminal::write_all(io::stderr().as_fd(), &bytes),
            Event::Exit(status) => return Ok(status),
            _ => Ok(()),
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                guest.abandon(process.pid());
                return Ok(killed_by(SIGPIPE));
            }
            Err(source) => return Err(Error::Host { action: "write the command's output".into(), source }),
            Ok(()) => {}
        }
    }
}

fn wait_until_readable(stream: BorrowedFd<'_>) -> io::Result<()> {
    let mut watched = [PollFd::from_borrowed_fd(stream, PollFlags::IN)];
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
    Ok(())
}
