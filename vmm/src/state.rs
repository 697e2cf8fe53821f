//! A VM's saved state, apart from its memory and disks. It is untrusted input when it is read back.

use devices::{DeviceState, SerialState};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::error::Doing;
use crate::plan::Card;
use crate::x86_64::MachineState;

/// A change to any type in here, the devices' included, needs a new version and a reader for the old.
const VERSION: u8 = 1;

/// A VM's optional devices. Every VM also has vsock, entropy and a serial port.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct DeviceSet {
    pub read_only_disks: Vec<bool>,
    pub card: Option<Card>,
    pub balloon: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct State {
    pub device_set: DeviceSet,
    pub machine: MachineState,
    pub virtio: Vec<DeviceState>,
    pub serial: SerialState,
}

impl State {
    pub(crate) fn encode(&self) -> Result<Vec<u8>, Error> {
        postcard::to_stdvec(&(VERSION, self)).map_err(std::io::Error::other).doing("encode the VM's state")
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, Error> {
        match bytes {
            [VERSION, rest @ ..] => postcard::from_bytes(rest).map_err(|error| corrupt(&error)),
            [newer, ..] if *newer > VERSION => Err(Error::Incompatible(format!(
                "its machine state has the newer format {newer}; upgrade to read it"
            ))),
            _ => Err(corrupt(&"it has no version")),
        }
    }
}

pub(crate) fn corrupt(fault: &dyn std::fmt::Display) -> Error {
    Error::Incompatible(format!("its machine state is corrupt: {fault}"))
}
