//! The virtio-mmio transport, version 2 (virtio 1.2, section 4.2).

mod transport;

use std::io;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use event_manager::{EventOps, Events};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use vmm_sys_util::eventfd::EventFd;

use self::transport::Transport;
use crate::GuestRam;
use crate::device::{Device, Identity, Turn, epoll_error, feature};
use crate::signal::Signal;
use crate::state::{DeviceState, StateError};

/// The size of a device's window in the guest's address space.
pub const MMIO_SIZE: u64 = 0x1000;
/// The register that a driver writes when it has added to a queue.
pub const QUEUE_NOTIFY_OFFSET: u64 = 0x50;

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;
const VENDOR: u32 = u32::from_le_bytes(*b"sbxd");
const TRANSPORT_FEATURES: u64 =
    feature(VIRTIO_F_VERSION_1) | feature(VIRTIO_RING_F_EVENT_IDX) | feature(VIRTIO_RING_F_INDIRECT_DESC);

/// A virtio device behind its registers. Clones are the same device.
///
/// [`read`](Self::read) and [`write`](Self::write) make no system call beyond writing an eventfd, waiting
/// for a lock and allocating.
#[derive(Clone)]
pub struct Mmio(Arc<Shared>);

struct Shared {
    wiring: Wiring,
    /// Held throughout I/O, so that once a reset returns the device no longer touches guest RAM.
    transport: Mutex<Transport>,
}

/// The part of a device that needs no lock.
struct Wiring {
    identity: Identity,
    ram: GuestRam,
    notifier: Signal,
    interrupt: Signal,
    interrupt_status: AtomicU32,
}

impl Wiring {
    fn raise_interrupt(&self, reasons: u32) {
        self.interrupt_status.fetch_or(reasons, Ordering::SeqCst);
        self.interrupt.raise();
    }
}

impl Mmio {
    /// Puts `device` on the transport, in its reset state.
    pub fn new(device: impl Into<Device>, ram: GuestRam) -> io::Result<Self> {
        let Device(model) = device.into();
        let mut identity = model.identity();
        identity.features |= TRANSPORT_FEATURES;
        let transport = Mutex::new(Transport::new(model, identity.queues));
        let notifier = Signal::new()?;
        let interrupt = Signal::new()?;
        let wiring = Wiring { identity, ram, notifier, interrupt, interrupt_status: AtomicU32::new(0) };
        Ok(Self(Arc::new(Shared { wiring, transport })))
    }

    /// Serves a guest's read at `offset` in the window. What does not exist reads as zero.
    pub fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        let wiring = &self.0.wiring;
        let Ok(offset) = u32::try_from(offset) else { return };
        if let Some(start) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            let config = wiring.identity.config.get(start as usize..).unwrap_or_default();
            for (to, from) in data.iter_mut().zip(config) {
                *to = *from;
            }
        } else if let Ok(data) = <&mut [u8; 4]>::try_from(data) {
            *data = u32::to_le_bytes(match offset {
                VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
                VIRTIO_MMIO_VERSION => VERSION,
                VIRTIO_MMIO_DEVICE_ID => wiring.identity.device_type,
                VIRTIO_MMIO_VENDOR_ID => VENDOR,
                VIRTIO_MMIO_INTERRUPT_STATUS => wiring.interrupt_status.load(Ordering::SeqCst),
                // A length of all ones says that there is no shared memory region.
                VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => u32::MAX,
                _ => self.transport().read(wiring, offset),
            });
        }
    }

    /// Serves a guest's write at `offset` in the window. Writes to anything but a register are ignored.
    pub fn write(&self, offset: u64, data: &[u8]) {
        let wiring = &self.0.wiring;
        if offset == QUEUE_NOTIFY_OFFSET {
            wiring.notifier.raise();
            return;
        }
        let Ok(offset) = u32::try_from(offset) else { return };
        let Ok(value) = data.try_into().map(u32::from_le_bytes) else { return };
        if offset == VIRTIO_MMIO_INTERRUPT_ACK {
            wiring.interrupt_status.fetch_and(!value, Ordering::SeqCst);
        } else {
            self.transport().write(wiring, offset, value);
        }
    }

    /// The eventfd that makes the device check all its queues.
    /// Register it as an ioeventfd at [`QUEUE_NOTIFY_OFFSET`].
    pub fn notifier(&self) -> &EventFd {
        self.0.wiring.notifier.eventfd()
    }

    /// The eventfd that is written once for each interrupt. Register it as an edge-triggered irqfd.
    pub fn interrupt(&self) -> &EventFd {
        self.0.wiring.interrupt.eventfd()
    }

    /// Why the device has stopped, until the driver resets it.
    pub fn fault(&self) -> Option<String> {
        self.transport().fault().map(str::to_owned)
    }

    /// Copies the device's state. It matches guest RAM if vCPUs and the event loop are parked.
    pub fn save(&self) -> DeviceState {
        self.transport().save(&self.0.wiring)
    }

    /// Makes a new device continue from `state`, and repeats an interrupt that was pending.
    pub fn restore(&self, state: &DeviceState) -> Result<(), StateError> {
        self.transport().restore(&self.0.wiring, state)
    }

    pub(crate) fn watch(&self, ops: &mut EventOps<'_>) -> io::Result<()> {
        ops.add(self.0.wiring.notifier.edges()).map_err(epoll_error)?;
        let transport = self.transport();
        if let Some(source) = transport.source() {
            ops.add(source).map_err(epoll_error)?;
        }
        Ok(())
    }

    pub(crate) fn take_turn(&self, events: &[Events], ops: &mut EventOps<'_>) -> Turn {
        self.transport().take_turn(&self.0.wiring, events, ops)
    }

    fn transport(&self) -> MutexGuard<'_, Transport> {
        // Ignores poisoning, so that a back end's panic on the device thread does not spread to the vCPUs.
        self.0.transport.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
