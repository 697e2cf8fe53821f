//! The settings of an emulated host.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::sync::Arc;
use std::{env, fmt};

use crate::error::{During, Error, Result};
use crate::forward::Forward;
use crate::kernel::Kernel;
use crate::qemu::Machine;
use crate::{outside, tools};

const MIN_MEMORY_MIB: u32 = 256;

/// `$SANDBOXD_CACHE_DIR`, else `$XDG_CACHE_HOME/sandboxd`, else `~/.cache/sandboxd`.
pub fn default_cache_dir() -> PathBuf {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(dir) = variable("SANDBOXD_CACHE_DIR") {
        return dir;
    }
    let in_home = || env::home_dir().unwrap_or_default().join(".cache");
    variable("XDG_CACHE_HOME").unwrap_or_else(in_home).join("sandboxd")
}

/// An emulated KVM host. Each [`run`](Self::run) boots a fresh one.
#[derive(Clone)]
#[must_use]
pub struct Host {
    cache_dir: PathBuf,
    kernel_package: Option<String>,
    progress: Arc<dyn Fn(&str) + Send + Sync>,
    pub(crate) machine: Machine,
    pub(crate) terminal: bool,
    pub(crate) forwards: Vec<Forward>,
    pub(crate) outward_ports: Vec<u16>,
    pub(crate) may_publish: bool,
    pub(crate) variables: Vec<(OsString, OsString)>,
}

impl Host {
    /// A host that keeps its kernel in the `emulator` directory of `cache_dir`.
    pub fn new(cache_dir: impl Into<PathBuf>) -> Self {
        Self {
            cache_dir: cache_dir.into(),
            kernel_package: None,
            progress: Arc::new(|_| {}),
            machine: Machine { memory_mib: 2048, swap_mib: 0, counted: false },
            terminal: false,
            forwards: Vec::new(),
            outward_ports: Vec::new(),
            may_publish: false,
            variables: Vec::new(),
        }
    }

    /// Sets the host's memory: 2048 MiB by default, and at least 256. Only what is touched is allocated.
    pub fn memory_mib(mut self, mib: u32) -> Self {
        self.machine.memory_mib = mib;
        self
    }

    /// Gives the host this much swap space, on its scratch disk. It has none by default.
    pub fn swap_mib(mut self, mib: u32) -> Self {
        self.machine.swap_mib = mib;
        self
    }

    /// Boots the kernel that this meta package of apt's depends on, such as `linux-image-amd64`.
    pub fn kernel_package(mut self, name: impl Into<String>) -> Self {
        self.kernel_package = Some(name.into());
        self
    }

    /// Runs one CPU whose clock advances 1 ns per instruction and skips idle waits.
    pub fn counted(mut self, counted: bool) -> Self {
        self.machine.counted = counted;
        self
    }

    /// Gives the command a PTY that follows our window, and keeps our terminal raw meanwhile.
    pub fn terminal(mut self, terminal: bool) -> Self {
        self.terminal = terminal;
        self
    }

    /// Passes TCP connections to a port of the caller's 127.0.0.1 on to a port of the inner 127.0.0.1.
    pub fn forward(mut self, host_loopback_port: u16, inner_port: u16) -> Self {
        self.forwards.push(Forward { local_port: host_loopback_port, remote_port: inner_port });
        self
    }

    /// Passes TCP connections to this port of the inner 127.0.0.1 on to the same port of the caller's 127.0.0.1.
    pub fn reach(mut self, port: u16) -> Self {
        self.outward_ports.push(port);
        self
    }

    /// Lets the command listen on the caller's addresses, through [`Published`](crate::Published).
    #[doc(hidden)]
    pub fn publishing(mut self) -> Self {
        self.may_publish = true;
        self
    }

    /// Sets a variable for the command alone.
    #[doc(hidden)]
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// Receives one line for each slow step of the first use.
    pub fn on_progress(mut self, progress: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.progress = Arc::new(progress);
        self
    }

    /// Fetches the host's kernel now, if it is not cached. Otherwise [`run`](Self::run) does so.
    pub fn prepare(&self) -> Result<()> {
        self.kernel()?;
        Ok(())
    }

    /// Runs a command with our files, identity, environment and standard streams, and returns its exit
    /// code as a shell would: 128 plus the signal that killed it, or 126 or 127 if it could not be run.
    ///
    /// SIGINT, SIGTERM, SIGHUP and SIGQUIT are passed on to the command. They do not regain their
    /// default actions afterwards, so a caller that goes on running should handle them itself.
    pub fn run(
        &self,
        program: impl AsRef<OsStr>,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<u8> {
        if self.machine.memory_mib < MIN_MEMORY_MIB {
            return Err(Error::TooLittleMemory { given: self.machine.memory_mib, least: MIN_MEMORY_MIB });
        }
        let args = args.into_iter().map(|arg| arg.as_ref().into()).collect();
        outside::run(self, program.as_ref().into(), args)
    }

    pub(crate) fn cache(&self) -> Result<PathBuf> {
        std::path::absolute(self.cache_dir.join("emulator")).during("find the current directory")
    }

    /// The packages that this machine lacks to run the host and to get its kernel, by Debian's names.
    #[doc(hidden)]
    pub fn missing_packages(&self) -> Vec<&'static str> {
        let mut missing = tools::missing_packages();
        if self.kernel_package.is_none() && self.cache().is_ok_and(|cache| Kernel::must_be_built(&cache)) {
            missing.extend(guest_kernel::missing_packages());
            missing.sort_unstable();
            missing.dedup();
        }
        missing
    }

    pub(crate) fn kernel(&self) -> Result<Kernel> {
        let missing = self.missing_packages();
        if !missing.is_empty() {
            return Err(Error::MissingPackages(missing));
        }
        Kernel::obtain(&self.cache()?, self.kernel_package.as_deref(), &*self.progress)
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Host")
            .field("cache_dir", &self.cache_dir)
            .field("kernel_package", &self.kernel_package)
            .field("machine", &self.machine)
            .field("terminal", &self.terminal)
            .field("forwards", &self.forwards)
            .finish_non_exhaustive()
    }
}
