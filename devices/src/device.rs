//! What the transport asks of a device model.

use std::io;
use std::time::Instant;

use event_manager::{EventOps, Events};

use crate::GuestRam;
use crate::state::{ModelState, StateError};
use crate::virtqueue::Virtqueue;

/// Any virtio device, ready for [`Mmio::new`](crate::Mmio::new).
pub struct Device(pub(crate) Box<dyn Model>);

/// What a driver sees of a device before it starts it. This never changes.
pub(crate) struct Identity {
    pub device_type: u32,
    pub features: u64,
    pub queues: usize,
    pub config: Vec<u8>,
}

/// How a device's turn on the event loop ended. A device with several queues returns the greatest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Turn {
    /// Nothing can be done until the driver or the back end signals.
    Idle,
    /// The device is over its rate limit, and wants a turn at this time.
    Later(Instant),
    /// The turn's budget ran out; the device wants another turn after the other devices.
    Unfinished,
}

/// Why a device stopped.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("the driver broke the protocol: {0}")]
    Driver(&'static str),
    #[error("the driver's virtqueue is malformed: {0}")]
    Queue(#[from] virtio_queue::Error),
    #[error("the driver named memory outside RAM: {0}")]
    Memory(#[from] vm_memory::GuestMemoryError),
    #[error("cannot {0}: {1}")]
    Host(&'static str, io::Error),
}

/// The logic of one kind of virtio device.
///
/// `start`, `stop`, `on_event` and `serve` run on the device thread alone, so only they may do I/O.
pub(crate) trait Model: Send {
    fn identity(&self) -> Identity;

    /// The back end's descriptor, for the event loop to watch from the start.
    fn source(&self) -> Option<Events> {
        None
    }

    /// Records an edge-triggered event of a watched descriptor, whether or not the driver is up.
    fn on_event(&mut self, _events: Events, _ops: &mut EventOps<'_>) {}

    /// The driver is up and has accepted `features`.
    fn start(&mut self, _features: u64) -> Result<(), Fault> {
        Ok(())
    }

    /// Does a bounded amount of work, and completes or puts back every chain that it takes.
    fn serve(
        &mut self,
        queues: &mut [Virtqueue],
        ram: &GuestRam,
        ops: &mut EventOps<'_>,
    ) -> Result<Turn, Fault>;

    /// The device was reset or has faulted.
    fn stop(&mut self, _ops: &mut EventOps<'_>) {}

    fn save(&self) -> ModelState {
        ModelState::Stateless
    }

    fn restore(&mut self, state: &ModelState) -> Result<(), StateError> {
        match state {
            ModelState::Stateless => Ok(()),
            ModelState::Vsock(_) => Err(StateError::Invalid("vsock state for another kind of device")),
        }
    }
}

pub(crate) const fn feature(bit: u32) -> u64 {
    1 << bit
}

pub(crate) fn epoll_error(error: event_manager::Error) -> io::Error {
    match error {
        event_manager::Error::Epoll(errno) => errno.into(),
        other => io::Error::other(other),
    }
}
