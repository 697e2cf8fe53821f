//! A device's saved state: plain data, which is untrusted input when it is read back.

use serde::{Deserialize, Serialize};

/// All that a virtio device needs, apart from guest RAM and its back end, to continue after a restore.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceState {
    pub(crate) device_type: u32,
    pub(crate) registers: Registers,
    /// The next entry of each running queue. One index serves both rings, as nothing is ever in flight.
    pub(crate) positions: Vec<u16>,
    pub(crate) interrupt_status: u32,
    pub(crate) fault: Option<String>,
    pub(crate) model: ModelState,
}

/// What the driver has written, unchecked until it starts the device.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Registers {
    pub status: u32,
    pub device_features_select: u32,
    pub driver_features_select: u32,
    pub driver_features: u64,
    pub queue_select: u32,
    pub queues: Vec<QueueLayout>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct QueueLayout {
    pub ready: bool,
    pub size: u32,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ModelState {
    Stateless,
    Vsock(VsockState),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct VsockState {
    /// The connections that the guest believes to be open.
    pub connections: Vec<Ports>,
    pub next_host_port: u32,
}

/// The pair of ports that identifies a vsock connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Ports {
    pub host: u32,
    pub guest: u32,
}

/// Why saved state was refused. The device is left as it was.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StateError {
    /// The state belongs to another kind of device.
    #[error("the state is of virtio device type {saved}, not {actual}; attach devices in the saved order")]
    WrongDevice {
        /// The virtio device type in the state.
        saved: u32,
        /// The virtio device type being restored.
        actual: u32,
    },
    /// The guest relies on these feature bits, which the device does not offer.
    #[error("the guest uses features {0:#x} that this device lacks; give it the same kind of back end")]
    MissingFeatures(u64),
    /// A driver has already begun to set the device up.
    #[error("the device is in use; restore into a new one")]
    InUse,
    /// A saved virtqueue does not fit the guest's RAM or the specification.
    #[error("a saved virtqueue is unusable: {0}")]
    Queue(String),
    /// No device could have saved this state.
    #[error("the device state is corrupt: {0}")]
    Invalid(&'static str),
}
