//! One VM, from its assembly to its end.

use std::collections::BTreeMap;
use std::fmt;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use devices::{Block, Device, EventLoop, Mmio, Rng, Serial, Vsock, VsockHandle};
use kvm_ioctls::Kvm;

use crate::bus::Bus;
use crate::control::{Control, lock};
use crate::error::Doing;
use crate::ram::Machine;
use crate::threads::{Kind, Threads};
use crate::{Config, Error, Exit, Protection, kick, vcpu, x86_64};

/// A running VM. It can be shared between threads.
///
/// Dropping it stops the guest and releases everything, which takes KVM some milliseconds: an async
/// service drops it on a blocking thread.
pub struct Vm {
    /// Declared first, so that the threads have ended before the rest goes.
    threads: Threads,
    /// Only the threads own the devices, so their sockets close as soon as the guest stops.
    bus: Weak<Bus>,
    serial: Arc<Mutex<Serial>>,
    vsock: VsockHandle,
    listeners: BTreeMap<u32, Mutex<Receiver<UnixStream>>>,
    _machine: Machine,
}

impl Vm {
    /// Makes the VM and starts it. Returns when the guest begins to run, not when it has booted.
    pub fn boot(config: Config) -> Result<Self, Error> {
        config.check()?;
        let mut kernel = x86_64::Kernel::open(&config.kernel)?;
        let mut models: Vec<Device> = Vec::new();
        for (index, disk) in config.disks.iter().enumerate() {
            models.push(Block::new(disk.open()?, &format!("disk{index}")).into());
        }
        if let Some(net) = config.net {
            models.push(net.open()?.into());
        }
        let (vsock_device, vsock) = Vsock::new().doing("create the vsock device")?;
        models.extend([vsock_device.into(), Rng::new().into()]);
        let mut listeners = BTreeMap::new();
        for &port in &config.listeners {
            listeners.insert(port, Mutex::new(vsock.listen(port).doing("listen on a vsock port")?));
        }
        let cmdline = x86_64::cmdline(models.len(), config.console, &config.cmdline)?;

        let kvm = Kvm::new().doing("open /dev/kvm (is KVM enabled, and is this user in the group kvm?)")?;
        // Memory comes before the interrupt controller: the other order waits out an RCU grace period.
        let machine = Machine::new(&kvm, u64::from(config.memory_mib) << 20)?;
        let entry = x86_64::load(&machine.ram, &mut kernel, &config.initrd, &cmdline, config.vcpus)?;
        let vcpus = x86_64::create_vcpus(&kvm, &machine.fd, config.vcpus, entry)?;

        let virtio = models.into_iter().map(|model| Mmio::new(model, machine.ram.clone()));
        let virtio = virtio.collect::<Result<Vec<_>, _>>().doing("create a virtio device")?;
        let mut events = EventLoop::new(&virtio).doing("create the devices' event loop")?;
        let serial = Arc::new(Mutex::new(Serial::new().doing("create the serial port")?));
        let bus = Arc::new(Bus { virtio, serial: Arc::clone(&serial), ram: machine.ram.clone() });
        bus.wire(&machine.fd)?;

        let jail = |kind: Kind| config.jail.then(|| kind.jail()).transpose();
        let mut threads = Threads::new(Control::new(vcpus.len() + 1, events.waker()));
        threads.start(Kind::Devices, "vmm-devices".into(), jail(Kind::Devices)?, move || {
            events.run().err().map(|error| Exit::VmmError(format!("the devices' event loop ended: {error}")))
        })?;
        let vcpu_jail = jail(Kind::Vcpu)?;
        for (index, mut fd) in vcpus.into_iter().enumerate() {
            kick::arm(&fd).doing("set a vCPU's signal mask")?;
            let bus = Arc::clone(&bus);
            threads.start(Kind::Vcpu, format!("vmm-vcpu{index}"), vcpu_jail.clone(), move || {
                vcpu::run(&mut fd, &bus)
            })?;
        }
        threads.control.pause()?;
        threads.control.resume();
        Ok(Self { threads, bus: Arc::downgrade(&bus), serial, vsock, listeners, _machine: machine })
    }

    /// Connects to a vsock port in the guest, without waiting. If the guest refuses, the stream just ends.
    /// At most 1024 connections are open at once.
    pub fn connect(&self, port: u32) -> Result<UnixStream, Error> {
        let (ours, theirs) = UnixStream::pair().doing("create a socket pair")?;
        let attached = self.vsock.attach(port, theirs).doing("connect to the guest");
        self.wait_timeout(Duration::ZERO).map_or(attached.map(|()| ours), |exit| Err(Error::Stopped(exit)))
    }

    /// Waits for the guest to connect to a port that was given to [`Config::listen`].
    pub fn accept(&self, port: u32, timeout: Duration) -> Result<UnixStream, Error> {
        let unknown = || Error::Config(format!("vsock port {port} was not given to Config::listen"));
        lock(self.listeners.get(&port).ok_or_else(unknown)?).recv_timeout(timeout).map_err(
            |error| match error {
                RecvTimeoutError::Timeout => Error::Timeout(port),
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
