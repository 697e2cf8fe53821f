//! Where workers run.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use jailer::{Cgroup, Cgroups, Limits};
use rustix::event::{PollFd, PollFlags};
use rustix::process::Signal;
use vmm::Protection;

use super::Worker;
use super::serve::serve;
use super::zygote::Zygote;
use crate::error::Doing;
use crate::{Error, lock};

/// Beside the guest's own: the devices' thread, buffers and page tables, and KVM's own task.
const EXTRA_CPU_PERCENT: u32 = 50;
const EXTRA_MEMORY_MIB: u64 = 384;
const EXTRA_TASKS: u32 = 6;

/// How strongly VMs are kept from this process. The default is [`thread`](Self::thread).
#[derive(Clone, Debug, Default)]
pub struct Isolation(Option<Arc<Forker>>);

#[derive(Debug)]
struct Forker {
    program: PathBuf,
    cgroups: Option<Cgroups>,
    zygote: Mutex<Zygote>,
}

impl Isolation {
    /// Each VM runs on jailed threads of this process, and so shares its memory.
    pub fn thread() -> Self {
        Self(None)
    }

    /// Each VM runs in a jailed process of its own, forked from `program`, which is `sandboxd` of this
    /// same version. Make one and clone it.
    ///
    /// If this process is alone in a cgroup that is delegated to it, it moves to a child of that cgroup.
    pub fn process(program: impl Into<PathBuf>) -> Result<Self, Error> {
        let (program, cgroups) = (program.into(), Cgroups::claim());
        let zygote = Mutex::new(Zygote::start(&program)?);
        Ok(Self(Some(Arc::new(Forker { program, cgroups, zygote }))))
    }

    /// Tries the jail without a VM, and returns the protections that this host lacks.
    pub fn missing_protections(&self) -> Result<Vec<Protection>, Error> {
        if self.0.is_none() {
            return jailer::missing_protections().map_err(|error| Error::Vm(crate::text::explain(&error)));
        }
        Worker::spawn(self, 1, 0).and_then(|worker| worker.greeted()).map(|worker| worker.missing.clone())
    }

    /// Starts a worker on `socket`. Also returns the protections that are known to be missing.
    pub(super) fn run(
        &self,
        socket: UnixStream,
        cpus: u32,
        memory_mib: u32,
    ) -> Result<(Runner, Vec<Protection>), Error> {
        let Some(forker) = &self.0 else {
            let pagemap = File::open("/proc/self/pagemap").doing("open /proc/self/pagemap")?;
            let body = move || drop(serve(&socket, &pagemap, Vec::new()));
            let thread = thread::Builder::new()
                .name("worker".into())
                .spawn(body)
                .doing("start a thread for the VM")?;
            return Ok((Runner::Thread(Some(thread)), Vec::new()));
        };
        let limits = Limits {
            cpu_percent: cpus.saturating_mul(100).saturating_add(EXTRA_CPU_PERCENT),
            memory: (u64::from(memory_mib) * 101 / 100 + EXTRA_MEMORY_MIB) << 20,
            tasks: cpus.saturating_add(EXTRA_TASKS),
        };
        let cgroup = forker.cgroups.as_ref().map(|cgroups| cgroups.create(limits)).transpose();
        let cgroup = cgroup.map_err(|error| Error::Vm(crate::text::explain(&error)))?;
        let mut zygote = lock(&forker.zygote);
        if zygote.is_spent() {
            *zygote = Zygote::start(&forker.program)?;
        }
        let pidfd = zygote.fork(&socket, cgroup.as_ref().map(AsFd::as_fd))?;
        let missing = Vec::from_iter(cgroup.is_none().then_some(Protection::Cgroup));
        Ok((Runner::Process { pidfd, _cgroup: cgroup }, missing))
    }
}

/// A worker's thread or process. Dropping this waits for its end, which a thread meets when its socket closes.
#[derive(Debug)]
pub(super) enum Runner {
    Thread(Option<JoinHandle<()>>),
    Process { pidfd: OwnedFd, _cgroup: Option<Cgroup> },
}

impl Drop for Runner {
    fn drop(&mut self) {
        match self {
            Self::Thread(thread) => drop(thread.take().map(JoinHandle::join)),
            Self::Process { pidfd, .. } => {
                // It may have ended already.
                let _ = rustix::process::pidfd_send_signal(&pidfd, Signal::KILL);
                let _ = rustix::io::retry_on_intr(|| {
                    rustix::event::poll(&mut [PollFd::new(pidfd, PollFlags::IN)], None)
                });
            }
        }
    }
}
