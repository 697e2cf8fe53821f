//! The handle of a running VM.

use std::collections::BTreeMap;
use std::fmt;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use devices::{Mmio, Serial, VsockHandle};

use crate::bus::Bus;
use crate::capture::Parts;
use crate::control::lock;
use crate::error::Doing;
use crate::lineage::Lineage;
use crate::plan::Plan;
use crate::threads::Threads;
use crate::{Config, Error, Exit, Protection, Restore, Snapshot};

/// A running VM. It can be shared between threads.
///
/// Dropping it stops the guest and releases everything, which takes KVM some milliseconds: an async
/// service drops it on a blocking thread.
pub struct Vm {
    /// Declared first, so that the threads have ended before the other fields are dropped.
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
        let (plan, _contents) = Plan::boot(config)?;
        Self::start(plan)
    }

    /// Makes a VM that continues from `snapshot`, whose memory it maps copy-on-write.
    ///
    /// The guest's vsock connections are reset. Its clock continues from the time of the snapshot, and it
    /// generates the same random numbers as every other VM from this snapshot, until a program in the guest
    /// sets the clock and reseeds the kernel.
    pub fn restore(snapshot: &Snapshot, restore: Restore) -> Result<Self, Error> {
        Self::start(Plan::restore(snapshot, restore)?)
    }

    /// Makes and starts a VM whose files are already open.
    #[doc(hidden)]
    pub fn start(plan: Plan) -> Result<Self, Error> {
        crate::assembly::assemble(plan)
    }

    /// Returns once the vCPUs and the devices are paused. Connections stay open; the guest's clock runs on.
    pub fn pause(&self) -> Result<(), Error> {
        let mut paused = lock(&self.paused);
        *paused = true;
        self.threads.control.pause()?;
        for vcpu in &self.parts.vcpus {
            // Tells the guest's watchdogs that the gap is not a stall. It fails for a guest without kvmclock.
            let _ = lock(vcpu).kvmclock_ctrl();
        }
        Ok(())
    }

    /// Resumes a paused VM.
    pub fn resume(&self) -> Result<(), Error> {
        let mut paused = lock(&self.paused);
        *paused = false;
        self.threads.control.resume();
        self.check_running()
    }

    fn check_running(&self) -> Result<(), Error> {
        match self.wait_timeout(Duration::ZERO) {
            Some(exit) => Err(Error::Stopped(exit)),
            None => Ok(()),
        }
    }

    /// Connects to a vsock port in the guest, without waiting. If the guest refuses, the stream just ends.
    /// At most 1024 connections are open at once.
    pub fn connect(&self, port: u32) -> Result<UnixStream, Error> {
        let (ours, theirs) = UnixStream::pair().doing("create a socket pair")?;
        self.attach(port, theirs)?;
        Ok(ours)
    }

    /// Like [`connect`](Self::connect), with one end of a pair that the caller made.
    #[doc(hidden)]
    pub fn attach(&self, port: u32, stream: UnixStream) -> Result<(), Error> {
        let attached = self.vsock.attach(port, stream).doing("connect to the guest");
        // If the VM has stopped, its exit says more than the device's error.
        self.check_running()?;
        attached
    }

    /// Closes `fd` when the VM stops, for a process that polls its peer.
    #[doc(hidden)]
    pub fn close_on_exit(&self, fd: OwnedFd) {
        self.threads.control.close_on_exit(fd);
    }

    /// Makes the guest's disks wait, rather than leave less than this free on the file system of their writes.
    #[doc(hidden)]
    pub fn set_disk_reserve(&self, bytes: u64) {
        for overlay in &self.parts.overlays {
            lock(overlay).set_reserve(bytes);
        }
    }

    /// Waits for the guest to connect to a port that was given to [`Config::listen`].
    pub fn accept(&self, port: u32, timeout: Duration) -> Result<UnixStream, Error> {
        let listener = lock(self.listener(port)?);
        match listener.recv_timeout(timeout) {
            Ok(stream) => Ok(stream),
            Err(RecvTimeoutError::Timeout) => Err(Error::Timeout { port }),
            Err(RecvTimeoutError::Disconnected) => Err(Error::Stopped(self.wait())),
        }
    }

    pub(crate) fn listener(&self, port: u32) -> Result<&Mutex<Receiver<UnixStream>>, Error> {
        let unknown = || Error::Config(format!("vsock port {port} was not given to Config::listen"));
        self.listeners.get(&port).ok_or_else(unknown)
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

    /// A descriptor for any event loop, which becomes readable when the VM stops or is dropped, and stays readable.
    /// [`wait`](Self::wait) then returns at once. The descriptor does not block, and there is no need to read it.
    pub fn exit_notifier(&self) -> Result<OwnedFd, Error> {
        self.threads.control.exit_event().doing("make a descriptor for the VM's end")
    }

    /// Stops the VM at once, as a power cut would. It does not wait for the threads to end.
    pub fn stop(&self) {
        self.threads.control.stop(Exit::Stopped);
    }

    /// The last 64 KiB that the guest wrote to its serial port. The guest chooses this text: escape it
    /// before it reaches a terminal.
    pub fn console_tail(&self) -> String {
        String::from_utf8_lossy(&lock(&self.serial).tail()).into_owned()
    }

    /// One message for each device that has stopped on a malformed virtqueue. Empty once the VM has stopped.
    pub fn device_faults(&self) -> Vec<String> {
        let Some(bus) = self.bus.upgrade() else { return Vec::new() };
        bus.virtio.iter().filter_map(Mmio::fault).collect()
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
