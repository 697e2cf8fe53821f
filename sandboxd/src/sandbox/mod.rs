//! One sandbox: a VM, and the agent in it.

mod lifecycle;
pub(crate) mod network;
mod note;
mod options;
mod start;

use std::fmt;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use guest_kernel::AGENT_PORT;

use self::lifecycle::Lifecycle;
pub(crate) use self::note::Note;
pub use self::options::Options;
use crate::error::Doing;
use crate::worker::Worker;
use crate::{Command, Error, Output, Process, WindowSize};

const AGENT_TIMEOUT: Duration = Duration::from_secs(30);
/// A guest that stops closes its connections a moment before its reason is known.
const EXIT_GRACE: Duration = Duration::from_secs(1);

/// A running sandbox, which can be shared between threads. Dropping it ends it, with all that is not in a
/// snapshot.
pub struct Sandbox {
    worker: Worker,
    link: egressd::Link,
    hostname: String,
    /// The connection that woke it, which saves its first call from making one.
    spare: Mutex<Option<UnixStream>>,
    lifecycle: Mutex<Lifecycle>,
}

impl Sandbox {
    /// Starts a command.
    pub fn spawn(&self, command: Command) -> Result<Process, Error> {
        self.call(None, |stream| command.spawn(stream))
    }

    /// Runs a command with no input, and collects up to 256 MiB of its output.
    pub fn output(&self, command: Command) -> Result<Output, Error> {
        self.call(None, |stream| command.output(stream))
    }

    /// Sends a signal to a command's process group.
    pub fn signal(&self, pid: u32, signal: i32) -> Result<(), Error> {
        self.call(Some(AGENT_TIMEOUT), |stream| guest_kernel::signal(&stream, pid, signal))
    }

    /// Changes the size of a command's terminal.
    pub fn resize(&self, pid: u32, size: WindowSize) -> Result<(), Error> {
        self.call(Some(AGENT_TIMEOUT), |stream| guest_kernel::resize(&stream, pid, size))
    }

    /// The name that it was given.
    pub fn hostname(&self) -> &str {
        &self.hostname
    }

    /// The parts of the jail that this host lacks.
    pub fn missing_protections(&self) -> Vec<vmm::Protection> {
        self.worker.missing.clone()
    }

    /// Ends it as dropping it would, while others still refer to it.
    pub(crate) fn end(&self) {
        self.worker.stop();
    }

    /// Why its VM has ended, if it has.
    pub(crate) fn ended(&self) -> Option<Error> {
        self.worker.end(Duration::ZERO)
    }

    /// A non-blocking socket that becomes readable when its VM ends.
    pub(crate) fn bell(&self) -> std::io::Result<UnixStream> {
        self.worker.bell.try_clone().and_then(|bell| bell.set_nonblocking(true).map(|()| bell))
    }

    pub(crate) fn agent(&self) -> Result<UnixStream, Error> {
        let spare = crate::lock(&self.spare).take();
        spare.map_or_else(|| self.worker.connect(AGENT_PORT), Ok)
    }

    pub(crate) fn call<T>(
        &self,
        timeout: Option<Duration>,
        request: impl FnOnce(UnixStream) -> Result<T, guest_kernel::Error>,
    ) -> Result<T, Error> {
        let stream = self.agent()?;
        stream.set_read_timeout(timeout).doing("set a time-out")?;
        request(stream).map_err(|error| self.explain(error.into()))
    }

    /// Puts the guest's end, if it has ended, in place of an error that it caused.
    pub(crate) fn explain(&self, error: Error) -> Error {
        let cut_off = matches!(error, Error::Vm(_) | Error::Agent(guest_kernel::Error::Disconnected));
        cut_off.then(|| self.worker.end(EXIT_GRACE)).flatten().unwrap_or(error)
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sandbox").field("hostname", &self.hostname()).finish_non_exhaustive()
    }
}
