//! One sandbox: a VM, and the agent in it.
//!
//! This module knows nothing of templates, which are themselves made by running sandboxes. So
//! [`Sandbox::create`] is in `template/create.rs`.

pub(crate) mod changes;
#[cfg(feature = "cli")]
mod consumption;
pub(crate) mod copy;
#[cfg(feature = "cli")]
mod custody;
mod exchange;
pub(crate) mod files;
mod guest_files;
pub(crate) mod jobs;
pub(crate) mod labels;
mod lifecycle;
mod metadata;
pub(crate) mod mount;
mod mounting;
pub(crate) mod network;
mod options;
pub(crate) mod ports;
mod start;
pub(crate) mod trust;
#[cfg(feature = "cli")]
mod workers_dir;

use std::fmt;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use guest_kernel::AGENT_PORT;
#[cfg(feature = "cli")]
use guest_kernel::files::FileOp;
#[cfg(feature = "cli")]
use guest_kernel::wire::{self, Fault, Reply, Request};

pub use self::changes::{Applied, ChangeOptions, FilePatch};
#[cfg(feature = "cli")]
pub(crate) use self::consumption::Consumption;
pub use self::copy::CopyOptions;
pub(crate) use self::exchange::{Canceller, Connect, Failure, receive_reply};
pub use self::jobs::Job;
use self::lifecycle::Lifecycle;
#[cfg(feature = "cli")]
pub(crate) use self::lifecycle::Scope;
pub(crate) use self::metadata::{Metadata, PageRun, Startup};
pub use self::mount::{Mount, MountMode};
pub(crate) use self::mounting::OpenMounts;
use self::mounting::Served;
pub use self::options::Options;
pub(crate) use self::start::Boot;
#[cfg(feature = "cli")]
pub(crate) use self::workers_dir::{WorkerFiles, WorkersDir};
use crate::error::Doing;
use crate::worker::{Isolation, Worker};
use crate::{Command, Error, Output, Process, WindowSize, lock};

const AGENT_TIMEOUT: Duration = Duration::from_secs(30);
/// A guest that stops closes its connections a moment before the reason for the stop is known.
const EXIT_GRACE: Duration = Duration::from_secs(1);

/// A running sandbox, which can be shared between threads. Dropping it ends the VM, and discards all that is
/// not in a snapshot.
///
/// Every call blocks, and so does the drop; [`AsyncSandbox`](crate::AsyncSandbox) has the same calls for tokio. A call
/// about files, changes, ports or a job's input fails once the guest has been silent for 10 minutes.
pub struct Sandbox {
    worker: Worker,
    link: egressd::Link,
    hostname: String,
    /// The connection over which the guest was set up. The first call reuses it, to save making one.
    spare_connection: Mutex<Option<UnixStream>>,
    lifecycle: Mutex<Lifecycle>,
    /// Where the mounts' file servers run.
    isolation: Isolation,
    mounts: Mutex<Vec<Served>>,
    /// The unnamed file that takes the guest's writes, kept open to be measured. It is closed before the worker is
    /// stopped, so that freeing its blocks is the worker's job.
    #[cfg(feature = "cli")]
    scratch_file: Mutex<Option<std::sync::Arc<std::fs::File>>>,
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

    /// Sends a signal to a command's process group. SIGKILL ends all the command's descendants.
    pub fn signal(&self, pid: u32, signal: i32) -> Result<(), Error> {
        self.call(Some(AGENT_TIMEOUT), |stream| guest_kernel::signal(&stream, pid, signal))
    }

    /// Changes the size of a command's terminal.
    pub fn resize(&self, pid: u32, size: WindowSize) -> Result<(), Error> {
        self.call(Some(AGENT_TIMEOUT), |stream| guest_kernel::resize(&stream, pid, size))
    }

    /// The hostname that the guest was given when the sandbox started.
    pub fn hostname(&self) -> &str {
        &self.hostname
    }

    /// The parts of the jail that this host lacks.
    pub fn missing_protections(&self) -> Vec<vmm::Protection> {
        self.worker.missing_protections.clone()
    }

    /// Makes a directory for a user, unless the directory exists. Fails if the guest has no such user.
    #[cfg(feature = "cli")]
    pub(crate) fn ensure_dir(&self, user: Option<String>, path: String) -> Result<(), Error> {
        let request = Request::File { user, path: path.into(), op: FileOp::MakeDir };
        let reply = self.call(Some(AGENT_TIMEOUT), |stream| {
            wire::send(&stream, &request)?;
            Ok(wire::receive(&stream)?)
        })?;
        match reply {
            Reply::Entries(_) | Reply::Refused { fault: Fault::Exists, .. } => Ok(()),
            refusal => Err(Error::Invalid(guest_kernel::Error::from(refusal).to_string())),
        }
    }

    /// Ends the VM as dropping the sandbox would, while others still refer to the sandbox.
    pub(crate) fn end(&self) {
        #[cfg(feature = "cli")]
        lock(&self.scratch_file).take();
        self.worker.stop();
        lock(&self.mounts).clear();
        self.link.close_journal();
    }

    /// Ends the VM, so that [`end`](Self::end) has nothing left to wait for.
    #[cfg(feature = "cli")]
    pub(crate) fn begin_to_end(&self) {
        lock(&self.scratch_file).take();
        self.worker.stop_without_waiting();
    }

    /// The memory that the host gets back when the VM ends. `None` if that cannot be measured.
    #[cfg(feature = "cli")]
    pub(crate) fn private_mib(&self) -> Option<u64> {
        self.worker.private_mib()
    }

    /// Why the VM has ended; `None` while it runs.
    pub(crate) fn ended(&self) -> Option<Error> {
        self.worker.wait_for_exit(Duration::ZERO)
    }

    /// A non-blocking socket that becomes readable when the VM ends.
    #[cfg(feature = "cli")]
    pub(crate) fn exit_notifier(&self) -> std::io::Result<UnixStream> {
        let notifier = self.worker.exit_notifier.try_clone()?;
        notifier.set_nonblocking(true)?;
        Ok(notifier)
    }

    /// A connection to the guest's agent.
    pub(crate) fn agent(&self) -> Result<UnixStream, Error> {
        self.mend_mounts();
        let spare = lock(&self.spare_connection).take();
        match spare {
            Some(connection) => Ok(connection),
            None => self.worker.connect(AGENT_PORT),
        }
    }

    /// Makes `request` over a connection to the agent. `timeout` applies to each read.
    pub(crate) fn call<T>(
        &self,
        timeout: Option<Duration>,
        request: impl FnOnce(UnixStream) -> Result<T, guest_kernel::Error>,
    ) -> Result<T, Error> {
        let stream = self.agent()?;
        stream.set_read_timeout(timeout).doing("set a timeout")?;
        request(stream).map_err(|error| self.explain(error.into()))
    }

    /// If `error` came about because the guest has stopped, returns why the guest stopped. Otherwise returns
    /// `error`.
    pub(crate) fn explain(&self, error: Error) -> Error {
        let is_cut_off = matches!(error, Error::Vm(_) | Error::Agent(guest_kernel::Error::Disconnected));
        if !is_cut_off {
            return error;
        }
        self.worker.wait_for_exit(EXIT_GRACE).unwrap_or(error)
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sandbox").field("hostname", &self.hostname()).finish_non_exhaustive()
    }
}
