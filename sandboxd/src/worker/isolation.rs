//! Where workers run: on threads of this process, or in processes of their own.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};

use jailer::{Cgroups, Limits};
use vmm::Protection;

use super::process::WorkerProcess;
use super::serve::serve;
use super::zygote::Zygote;
use super::{VmSize, Worker, file_server};
use crate::error::Doing;
use crate::{Error, lock, text};

// What a worker may use beyond its guest's share: for the devices' thread, buffers, page tables and KVM's task.
const EXTRA_CPU_PERCENT: u32 = 50;
const EXTRA_MEMORY_MIB: u64 = 384;
const EXTRA_TASKS: u32 = 6;

/// How strongly VMs are isolated from this process. The default is [`thread`](Self::thread).
#[derive(Clone, Debug, Default)]
pub struct Isolation {
    /// `None` if workers are threads.
    forker: Option<Arc<Forker>>,
}

impl Isolation {
    /// Each VM runs on jailed threads of this process, and so shares this process's memory.
    pub fn thread() -> Self {
        Self { forker: None }
    }

    /// Each VM runs in a jailed process of its own, forked from `program`, which is `sandboxd` of this
    /// same version. Make one `Isolation` and clone it.
    ///
    /// If this process is alone in a cgroup that is delegated to it, it moves to a child of that cgroup.
    pub fn process(program: impl Into<PathBuf>) -> Result<Self, Error> {
        let program = program.into();
        let cgroups = Cgroups::claim();
        let zygote = Mutex::new(Zygote::start(&program)?);
        Ok(Self { forker: Some(Arc::new(Forker { program, cgroups, zygote })) })
    }

    /// Tries the jail without a VM, and returns the protections that this host lacks.
    pub fn missing_protections(&self) -> Result<Vec<Protection>, Error> {
        if self.forker.is_none() {
            return jailer::missing_protections().map_err(|error| Error::Vm(text::explain(&error)));
        }
        let mut worker = Worker::spawn(self, VmSize { cpus: 1, memory_mib: 0 })?;
        worker.receive_jail_report()?;
        Ok(worker.missing_protections.clone())
    }

    /// Starts a worker that serves `socket`.
    pub(super) fn run(&self, socket: UnixStream, size: VmSize) -> Result<Runner, Error> {
        match &self.forker {
            Some(forker) => forker.fork(&socket, size),
            None => spawn_thread(socket),
        }
    }

    pub(super) fn run_file_server(
        &self,
        settings: file_server::Settings,
        fds: [OwnedFd; 3],
    ) -> Result<(), Error> {
        match &self.forker {
            Some(forker) => forker.zygote()?.fork_file_server(&settings, &fds),
            None => file_server::spawn_thread(settings, fds),
        }
    }
}

fn spawn_thread(socket: UnixStream) -> Result<Runner, Error> {
    let pagemap = File::open("/proc/self/pagemap").doing("open /proc/self/pagemap")?;
    let body = move || {
        // A failure closes the socket, which is how the other end learns of it.
        let _ = serve(socket, &pagemap, Vec::new());
    };
    let thread =
        thread::Builder::new().name("worker".into()).spawn(body).doing("start a thread for the VM")?;
    Ok(Runner::Thread(thread))
}

/// Makes worker processes, each in a cgroup of its own where the host allows that.
#[derive(Debug)]
struct Forker {
    program: PathBuf,
    cgroups: Option<Cgroups>,
    zygote: Mutex<Zygote>,
}

impl Forker {
    fn fork(&self, socket: &UnixStream, size: VmSize) -> Result<Runner, Error> {
        let limits = limits_for(size);
        let cgroup = match &self.cgroups {
            // The cause stays in the error's chain, where the daemon looks for a host that has run out of something.
            Some(cgroups) => Some(cgroups.create(limits).map_err(io::Error::other).doing("limit the VM")?),
            None => None,
        };
        let pidfd = self.zygote()?.fork(socket, cgroup.as_ref().map(AsFd::as_fd))?;
        Ok(Runner::Process(WorkerProcess { pidfd, cgroup }))
    }

    fn zygote(&self) -> Result<MutexGuard<'_, Zygote>, Error> {
        let mut zygote = lock(&self.zygote);
        if zygote.needs_replacing() {
            *zygote = Zygote::start(&self.program)?;
        }
        Ok(zygote)
    }
}

pub(super) fn limits_for(size: VmSize) -> Limits {
    Limits {
        cpu_percent: size.cpus.saturating_mul(100).saturating_add(EXTRA_CPU_PERCENT),
        memory: (u64::from(size.memory_mib) * 101 / 100 + EXTRA_MEMORY_MIB) << 20,
        tasks: size.cpus.saturating_add(EXTRA_TASKS),
    }
}

/// A worker's thread or process.
#[derive(Debug)]
pub(super) enum Runner {
    Thread(JoinHandle<()>),
    Process(WorkerProcess),
}

impl Runner {
    /// The protections that are known to be missing before the worker has reported on its jail.
    pub(super) fn missing_protections(&self) -> Vec<Protection> {
        match self {
            Self::Process(WorkerProcess { cgroup: None, .. }) => vec![Protection::Cgroup],
            Self::Process(WorkerProcess { cgroup: Some(cgroup), .. }) => cgroup.missing_limits().to_vec(),
            Self::Thread(_) => Vec::new(),
        }
    }

    /// Waits for the worker to end. A process is killed, and a thread ends when its socket closes.
    pub(super) fn end(self) {
        match self {
            Self::Thread(thread) => _ = thread.join(),
            Self::Process(process) => process.kill(),
        }
    }
}
