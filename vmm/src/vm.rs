//! One VM, from its assembly to its end.

use std::collections::BTreeMap;
use std::fmt;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use devices::{Mmio, Serial, VsockHandle};

use crate::bus::Bus;
use crate::capture::{Lineage, Parts};
use crate::control::lock;
use crate::error::Doing;
use crate::plan::Plan;
use crate::threads::Threads;
use crate::{Config, Error, Exit, Protection, Restore, Snapshot};

/// A running VM. It can be shared between threads.
///
/// Dropping it stops the guest and releases everything, which takes KVM some milliseconds: an async
/// service drops it on a blocking thread.
pub struct Vm {
    /// Declared first, so that the threads have ended before the rest goes.
    pub(crate) threads: Threads,
    /// Only the threads own the devices, so their sockets close as soon as the guest stops.
    pub(crate) bus: Weak<Bus>,
    pub(crate) serial: Arc<Mutex<Serial>>,
    pub(crate) vsock: VsockHandle,
    pub(crate) listeners: BTreeMap<u32, Mutex<Receiver<UnixStream>>>,
    pub(crate) paused: Mutex<bool>,
    pub(crate) lineage: Mutex<Lineage>,
    pub(crate) parts: Parts,
}

impl Vm {
    /// Makes the VM and starts it. Returns when the guest begins to run, not when it has booted.
    pub fn boot(config: Config) -> Result<Self, Error> {
        Self::start(Plan::boot(config)?.0)
    }

    /// Makes a VM that goes on from `snapshot`, whose memory it maps copy-on-write.
    ///
    /// The guest's vsock connections are reset. Its clock goes on from where it stood, and its random
    /// numbers are those of every other VM from this snapshot, until something in it sees to both.
    pub fn restore(snapshot: &Snapshot, restore: Restore) -> Result<Self, Error> {
        Self::start(Plan::restore(snapshot, restore)?)
    }

    #[doc(hidden)]
    pub fn start(plan: Plan) -> Result<Self, Error> {
        crate::assembly::assemble(plan)
    }

    /// Returns once the vCPUs and the devices stand still. Connections stay open, and time goes on.
    pub fn pause(&self) -> Result<(), Error> {
        let mut paused = lock(&self.paused);
        *paused = true;
        self.threads.control.pause()?;
        // So that its watchdogs do not take the gap for a stall. It fails for a guest without kvmclock.
        self.parts.vcpus.iter().for_each(|vcpu| _ = lock(vcpu).kvmclock_ctrl());
        Ok(())
    }

    /// Lets a paused VM go on.
    pub fn resume(&self) -> Result<(), Error> {
        let mut paused = lock(&self.paused);
        *paused = false;
        self.threads.control.resume();
        self.running()
    }

    fn running(&self) -> Result<(), Error> {
        self.wait_timeout(Duration::ZERO).map_or(Ok(()), |exit| Err(Error::Stopped(exit)))
    }

    /// Connects to a vsock port in the guest, without waiting. If the guest refuses, the stream just ends.
    /// At most 1024 connections are open at once.
    pub fn connect(&self, port: u32) -> Result<UnixStream, Error> {
        let (ours, theirs) = UnixStream::pair().doing("create a socket pair")?;
        self.attach(port, theirs).map(|()| ours)
    }

    /// Like [`connect`](Self::connect), with one end of a pair that the caller made.
    #[doc(hidden)]
    pub fn attach(&self, port: u32, stream: UnixStream) -> Result<(), Error> {
        let attached = self.vsock.attach(port, stream).doing("connect to the guest");
        self.running().and(attached)
    }

    /// Closes `fd` when the VM stops, for a process that polls its peer.
    #[doc(hidden)]
    pub fn close_on_exit(&self, fd: std::os::fd::OwnedFd) {
        self.threads.control.close_on_exit(fd);
    }

    /// Waits for the guest to connect to a port that was given to [`Config::listen`].
    pub fn accept(&self, port: u32, timeout: Duration) -> Result<UnixStream, Error> {
        let unknown = || Error::Config(format!("vsock port {port} was not given to Config::listen"));
        lock(self.listeners.get(&port).ok_or_else(unknown)?).recv_timeout(timeout).map_err(
            |error| match error {
                RecvTimeoutError::Timeout => Error::Timeout { port },
                RecvTimeoutError::Disconnected => Error::Stopped(self.wait()),
            },
        )
    }

    /// Waits for the VM to stop.
    pub fn wait(&self) -> Exit {
        loop {
            if let Some(exit) = self.wait_timeout(Duration::MAX) {
                return exit;
            }
        }
    }

    /// Waits for the VM to stop, or returns `None` if it still runs after `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Exit> {
        self.threads.control.wait(timeout)
    }

    /// Pulls the plug, without waiting. The guest gets no notice.
    pub fn stop(&self) {
        self.threads.control.stop(Exit::Stopped);
    }

    /// The last 64 KiB that the guest wrote to its serial port. The guest chooses this text: escape it
    /// before it reaches a terminal.
    pub fn console_tail(&self) -> String {
        String::from_utf8_lossy(&lock(&self.serial).tail()).into_owned()
    }

    /// Why devices of a running VM have stopped, each for a malformed virtqueue.
    pub fn device_faults(&self) -> Vec<String> {
        self.bus.upgrade().map_or_else(Vec::new, |bus| bus.virtio.iter().filter_map(Mmio::fault).collect())
    }

    /// The parts of the jail that this host lacks.
    pub fn missing_protections(&self) -> Vec<Protection> {
        self.threads.control.missing_protections()
    }
}

impl fmt::Debug for Vm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Vm").field("exit", &self.wait_timeout(Duration::ZERO)).finish_non_exhaustive()
    }
}
