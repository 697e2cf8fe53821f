//! The host's side. Each call takes a fresh connection to [`AGENT_PORT`](crate::AGENT_PORT), and blocks:
//! a timeout set on the stream bounds how long a silent guest can hold up the call.

use std::io::{self, BufReader, Write};
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant, SystemTime};

use crate::wire::{self, Kind, Reply, Request, Setting};
use crate::{Command, Status, WindowSize};

/// The most that [`Command::output`] collects.
const MAX_OUTPUT: usize = 256 << 20;
/// The most characters of the agent's text that an error repeats.
const MAX_QUOTE: usize = 1024;

/// Why the agent did not do what was asked. The guest's text in it has its control characters escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The program does not exist.
    #[error("{0}")]
    NotFound(String),
    /// The program exists but cannot be executed.
    #[error("{0}")]
    NotExecutable(String),
    /// The agent refused, or failed.
    #[error("{0}")]
    Failed(String),
    /// The connection ended, as it does when the VM stops.
    #[error("the connection to the guest's agent ended early")]
    Disconnected,
    /// The connection failed or timed out, or the agent broke the protocol.
    #[error("cannot talk to the guest's agent")]
    Connection(#[source] io::Error),
    /// There was more output than [`Command::output`] collects.
    #[error("the command wrote more than {} MiB; use spawn to stream it", MAX_OUTPUT >> 20)]
    TooMuchOutput,
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match error.kind() {
            BrokenPipe | ConnectionReset | UnexpectedEof => Self::Disconnected,
            _ => Self::Connection(error),
        }
    }
}

impl From<Reply> for Error {
    fn from(reply: Reply) -> Self {
        match reply {
            Reply::NotFound(why) => Self::NotFound(quote(&why)),
            Reply::NotExecutable(why) => Self::NotExecutable(quote(&why)),
            Reply::Failed(why) | Reply::Refused { why, .. } => Self::Failed(quote(&why)),
            other => {
                let reply = quote(&format!("{other:?}"));
                Self::Connection(io::Error::other(format!("it answered {reply} out of turn")))
            }
        }
    }
}

/// Shortens the guest's text and escapes its control characters, so that it is safe to print.
fn quote(text: &str) -> String {
    let mut quoted = String::new();
    for character in text.chars().take(MAX_QUOTE) {
        if character.is_control() {
            quoted.extend(character.escape_default());
        } else {
            quoted.push(character);
        }
    }
    quoted
}

/// Begins no read once the stream's read timeout has passed in all, since an agent could answer a byte at a time.
struct UntilTimeout<'a> {
    stream: &'a UnixStream,
    deadline: Option<Instant>,
}

impl io::Read for UntilTimeout<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.deadline.is_some_and(|deadline| Instant::now() > deadline) {
            // As when one read times out.
            return Err(io::ErrorKind::WouldBlock.into());
        }
        self.stream.read(buffer)
    }
}

fn ask(stream: &UnixStream, request: &Request) -> Result<(), Error> {
    wire::send(stream, request)?;
    let deadline = stream.read_timeout()?.and_then(|timeout| Instant::now().checked_add(timeout));
    match wire::receive(UntilTimeout { stream, deadline })? {
        Reply::Done => Ok(()),
        other => Err(other.into()),
    }
}

/// Sends a signal to a running command's process group. SIGKILL ends all the command's descendants.
pub fn signal(stream: &UnixStream, pid: u32, signal: i32) -> Result<(), Error> {
    ask(stream, &Request::Signal { pid, signal })
}

/// Changes the size of a running command's terminal.
pub fn resize(stream: &UnixStream, pid: u32, size: WindowSize) -> Result<(), Error> {
    ask(stream, &Request::Resize { pid, size })
}

/// Changes to the guest as a whole, made in the order given.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Setup(Vec<Setting>);

impl Setup {
    /// An empty list of changes.
    pub fn new() -> Self {
        Self::default()
    }

    fn with(mut self, setting: Setting) -> Self {
        self.0.push(setting);
        self
    }

    /// Sets the guest's host name.
    pub fn hostname(self, name: impl Into<String>) -> Self {
        self.with(Setting::Hostname(name.into()))
    }

    /// Brings `eth0` up, with an address and a default route.
    pub fn network(self, address: Ipv4Addr, prefix: u8, gateway: Ipv4Addr) -> Self {
        self.with(Setting::Network { address, prefix, gateway })
    }

    /// Freezes every command, as before a snapshot. The commands get no signal.
    pub fn freeze(self) -> Self {
        self.with(Setting::Frozen(true))
    }

    /// Lets frozen commands run again.
    pub fn thaw(self) -> Self {
        self.with(Setting::Frozen(false))
    }

    /// Sets the guest's date and time.
    pub fn clock(self, now: SystemTime) -> Self {
        self.with(Setting::Clock(now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()))
    }

    /// Reseeds the kernel's random numbers with these fresh bytes.
    pub fn entropy(self, seed: [u8; 32]) -> Self {
        self.with(Setting::Entropy(seed))
    }

    /// Leaves at most this much of the root disk free, also to root.
    pub fn disk_quota_mib(self, mib: u32) -> Self {
        self.with(Setting::DiskQuota { mib })
    }

    /// Replaces a file, as root, and creates its directory if need be.
    pub fn write_file(self, path: impl Into<String>, bytes: impl Into<Vec<u8>>) -> Self {
        self.with(Setting::File { path: path.into(), bytes: bytes.into(), append: false })
    }

    /// Appends to a file, as root, and creates it if need be.
    pub fn append_to_file(self, path: impl Into<String>, bytes: impl Into<Vec<u8>>) -> Self {
        self.with(Setting::File { path: path.into(), bytes: bytes.into(), append: true })
    }

    /// Sets a variable for every later command.
    pub fn env(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.with(Setting::Env { name: name.into(), value: value.into() })
    }

    /// Sets the user and the directory for requests that name none.
    #[doc(hidden)]
    pub fn defaults(self, user: Option<String>, dir: Option<String>) -> Self {
        self.with(Setting::Defaults { user, dir })
    }

    /// Kills every command, and syncs the root disk.
    #[doc(hidden)]
    pub fn settle(self) -> Self {
        self.with(Setting::Settle)
    }

    /// Syncs the root disk.
    #[doc(hidden)]
    pub fn flush(self) -> Self {
        self.with(Setting::Flush)
    }

    /// Makes the changes. The stream can then carry another request.
    pub fn apply(self, stream: &UnixStream) -> Result<(), Error> {
        ask(stream, &Request::Setup(self.0))
    }
}

impl Command {
    /// Starts the command. It goes on running if the [`Process`] is dropped, with its output thrown away.
    pub fn spawn(self, stream: UnixStream) -> Result<Process, Error> {
        Process::open(stream, &Request::Run(self))
    }

    /// Starts the command as a process that is listed under `label`, and that other connections can reach.
    /// Returns `None`, having started nothing, if the agent is too old for that.
    #[doc(hidden)]
    pub fn spawn_job(
        self,
        stream: UnixStream,
        label: String,
        timeout: Option<Duration>,
    ) -> Result<Option<Process>, Error> {
        match Process::open(stream, &Request::RunJob { command: self, label, timeout }) {
            Err(Error::Failed(why)) if why.starts_with(wire::UNREADABLE_REQUEST) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Starts the command as a template's server, which the guest's OOM killer takes last.
    #[doc(hidden)]
    pub fn spawn_server(self, stream: UnixStream) -> Result<Process, Error> {
        Process::open(stream, &Request::RunServer(self))
    }

    /// Runs the command with no input, and collects up to 256 MiB of its output.
    pub fn output(self, stream: UnixStream) -> Result<Output, Error> {
        let mut process = self.spawn(stream)?;
        // Dropping the input closes the command's stdin.
        drop(process.input()?);
        let mut collector = Collector::default();
        loop {
            if let Some(output) = collector.add(process.next_event()?)? {
                return Ok(output);
            }
        }
    }
}

/// Gathers a command's events into its [`Output`].
#[derive(Default)]
pub struct Collector {
    stdout: Vec<u8>,
    stderr: Vec<u8>,
}

impl Collector {
    /// Returns the output once `event` is the command's end.
    pub fn add(&mut self, event: Event) -> Result<Option<Output>, Error> {
        match event {
            Event::Stdout(bytes) => self.stdout.extend(bytes),
            Event::Stderr(bytes) => self.stderr.extend(bytes),
            Event::Exit(status) => {
                let Self { stdout, stderr } = std::mem::take(self);
                return Ok(Some(Output { status, stdout, stderr }));
            }
        }
        if self.stdout.len() + self.stderr.len() > MAX_OUTPUT {
            return Err(Error::TooMuchOutput);
        }
        Ok(None)
    }
}

/// The status and output of a finished command.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Output {
    /// How the command ended.
    pub status: Status,
    /// The command's standard output.
    pub stdout: Vec<u8>,
    /// The command's standard error.
    pub stderr: Vec<u8>,
}

/// Something that a running command did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The command wrote to its standard output.
    Stdout(Vec<u8>),
    /// The command wrote to its standard error.
    Stderr(Vec<u8>),
    /// The command ended. This is the last event.
    Exit(Status),
}

impl Event {
    /// The event in a frame from the agent.
    #[doc(hidden)]
    pub fn from_frame(kind: Kind, payload: Vec<u8>) -> Result<Self, Error> {
        match kind {
            Kind::Stdout => Ok(Self::Stdout(payload)),
            Kind::Stderr => Ok(Self::Stderr(payload)),
            Kind::Stdin => Err(io::Error::other("it sent input to the host").into()),
            Kind::Message => match wire::decode(&payload)? {
                Reply::Exited(status) => Ok(Self::Exit(status)),
                other => Err(other.into()),
            },
        }
    }
}

/// A command that runs in the guest. It is held up while its events are not read.
#[derive(Debug)]
pub struct Process {
    pid: u32,
    stream: BufReader<UnixStream>,
}

impl Process {
    /// Sends a request that the agent answers with a process's events.
    fn open(stream: UnixStream, request: &Request) -> Result<Self, Error> {
        wire::send(&stream, request)?;
        let mut stream = BufReader::new(stream);
        match wire::receive(&mut stream)? {
            Reply::Started { pid } => Ok(Self { pid, stream }),
            other => Err(other.into()),
        }
    }

    /// Listens to a listed process from now on. The agent takes no [`input`](Self::input) on this connection.
    #[doc(hidden)]
    pub fn attach(stream: UnixStream, pid: u32) -> Result<Self, Error> {
        Self::open(stream, &Request::Attach { pid })
    }

    /// The command's process ID in the guest.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// The command's standard input, which another thread can write to. Ask for it once.
    pub fn input(&self) -> Result<Input, Error> {
        Ok(Input(self.stream.get_ref().try_clone()?))
    }

    /// Waits for the command's next output, or for its end.
    pub fn next_event(&mut self) -> Result<Event, Error> {
        let (kind, payload) = wire::read_frame(&mut self.stream)?;
        Event::from_frame(kind, payload)
    }
}

/// A command's standard input. Dropping it ends the input.
#[derive(Debug)]
pub struct Input(UnixStream);

impl Write for Input {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(wire::CHUNK)];
        if !chunk.is_empty() {
            wire::write_frame(&self.0, Kind::Stdin, chunk)?;
        }
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        // A command that has already ended needs no notice.
        let _ = wire::write_frame(&self.0, Kind::Stdin, &[]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_agents_text_cannot_drive_a_terminal() {
        let (host, agent) = UnixStream::pair().unwrap();
        wire::send(&agent, &Reply::Failed("é\x1b[2J\n".into())).unwrap();
        assert_eq!(Command::new("x").spawn(host).unwrap_err().to_string(), "é\\u{1b}[2J\\n");
    }

    #[test]
    fn a_released_agents_refusal_of_a_job_is_told_from_a_failure() {
        let spawn = |why: &str| {
            let (host, agent) = UnixStream::pair().unwrap();
            wire::send(&agent, &Reply::Failed(why.into())).unwrap();
            Command::new("x").spawn_job(host, String::new(), None)
        };
        assert!(matches!(spawn("the agent cannot read the request: malformed message"), Ok(None)));
        assert!(matches!(spawn("cannot start x"), Err(Error::Failed(_))));
    }

    #[test]
    fn a_connection_that_ends_before_the_exit_is_an_error() {
        let (host, agent) = UnixStream::pair().unwrap();
        wire::send(&agent, &Reply::Started { pid: 2 }).unwrap();
        agent.shutdown(std::net::Shutdown::Write).unwrap();
        assert!(matches!(Command::new("x").output(host), Err(Error::Disconnected)));
    }

    #[test]
    fn an_answer_that_comes_a_byte_at_a_time_does_not_outlast_the_timeout() {
        let (host, mut agent) = UnixStream::pair().unwrap();
        host.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
        // The header of a message of 4 MiB, which would take half a day.
        agent.write_all(&[1, 0, 0, 0, 0x40, 0]).unwrap();
        std::thread::spawn(move || {
            while agent.write_all(&[0]).is_ok() {
                std::thread::sleep(Duration::from_millis(10));
            }
        });
        assert!(Setup::new().freeze().apply(&host).is_err());
    }
}
