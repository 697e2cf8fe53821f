//! One sandbox: a VM, and the agent in it.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use guest_kernel::{AGENT_PORT, READY_PORT};
use vmm::{Config, Disk, Exit, Vm};

use crate::error::Doing;
use crate::{Command, Error, Output, Process, Template, WindowSize, text};

/// Enough for the largest guest on a busy emulated host.
const BOOT_TIMEOUT: Duration = Duration::from_secs(300);
const AGENT_TIMEOUT: Duration = Duration::from_secs(30);
/// A guest that stops closes its connections a moment before its reason is known.
const EXIT_GRACE: Duration = Duration::from_secs(1);
const CONSOLE_LINES: usize = 30;

/// The size of a sandbox.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    cpus: u32,
    memory_mib: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl Options {
    /// 1 vCPU and 512 MiB.
    pub fn new() -> Self {
        Self { cpus: 1, memory_mib: 512 }
    }

    /// From 1 to 32.
    pub fn cpus(mut self, count: u32) -> Self {
        self.cpus = count;
        self
    }

    /// From 64 MiB to 256 GiB.
    pub fn memory_mib(mut self, mib: u32) -> Self {
        self.memory_mib = mib;
        self
    }
}

/// A running sandbox. Dropping it ends it, with all that it wrote.
#[derive(Debug)]
pub struct Sandbox {
    vm: Vm,
}

impl Sandbox {
    /// Returns once the sandbox can run commands.
    pub fn create(template: &Template, options: &Options) -> Result<Self, Error> {
        // /tmp is often in RAM.
        let scratch = std::env::var_os("TMPDIR").map_or("/var/tmp".into(), PathBuf::from);
        let config = Config::new(template.kernel())
            .initrd(guest_kernel::INITRD)
            .cmdline(guest_kernel::CMDLINE)
            .vcpus(options.cpus)
            .memory_mib(options.memory_mib)
            .disk(Disk::copy_on_write(template.disk(), scratch))
            .listen(READY_PORT);
        let sandbox = Self { vm: Vm::boot(config)? };
        sandbox.vm.accept(READY_PORT, BOOT_TIMEOUT).map_err(|error| sandbox.explain(error.into()))?;
        Ok(sandbox)
    }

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

    /// The parts of the jail that this host lacks.
    pub fn missing_protections(&self) -> Vec<vmm::Protection> {
        self.vm.missing_protections()
    }

    fn call<T>(
        &self,
        timeout: Option<Duration>,
        request: impl FnOnce(UnixStream) -> Result<T, guest_kernel::Error>,
    ) -> Result<T, Error> {
        let stream = self.vm.connect(AGENT_PORT).map_err(|error| self.explain(error.into()))?;
        stream.set_read_timeout(timeout).doing("set a time-out")?;
        request(stream).map_err(|error| self.explain(error.into()))
    }

    /// Puts the guest's end, if it has ended, in place of an error that it caused.
    pub(crate) fn explain(&self, error: Error) -> Error {
        let cut_off = matches!(error, Error::Vm(_) | Error::Agent(guest_kernel::Error::Disconnected));
        match cut_off.then(|| self.vm.wait_timeout(EXIT_GRACE)).flatten() {
            Some(exit @ (Exit::Shutdown | Exit::Reboot | Exit::Stopped)) => {
                Error::Stopped { exit, console: String::new() }
            }
            Some(exit) => {
                Error::Stopped { exit, console: text::last_lines(&self.vm.console_tail(), CONSOLE_LINES) }
            }
            None => error,
        }
    }
}
