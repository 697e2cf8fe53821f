//! The entropy device (virtio 1.2, section 5.4).

use event_manager::EventOps;
use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use crate::GuestRam;
use crate::device::{Device, Fault, Identity, Model, Turn};
use crate::virtqueue::Virtqueue;

const MAX_REQUEST_BYTES: usize = 4096;
const REQUESTS_PER_TURN: usize = 64;

/// Gives the guest random bytes from the host's kernel, at most 4 KiB a request.
#[derive(Default)]
#[non_exhaustive]
pub struct Rng;

impl Rng {
    /// An entropy device.
    pub fn new() -> Self {
        Self
    }
}

impl From<Rng> for Device {
    fn from(rng: Rng) -> Self {
        Self(Box::new(rng))
    }
}

impl Model for Rng {
    fn identity(&self) -> Identity {
        Identity { device_type: VIRTIO_ID_RNG, features: 0, queues: 1, config: Vec::new() }
    }

    fn serve(
        &mut self,
        queues: &mut [Virtqueue],
        ram: &GuestRam,
        _: &mut EventOps<'_>,
    ) -> Result<Turn, Fault> {
        let requests = &mut queues[0];
        let mut bytes = [0; MAX_REQUEST_BYTES];
        for _ in 0..REQUESTS_PER_TURN {
            let Some((head, buffers)) = requests.pop_writable(ram)? else { return Ok(Turn::Idle) };
            let wanted = buffers.len().min(MAX_REQUEST_BYTES);
            let len = retry_on_intr(|| getrandom(&mut bytes[..wanted], GetRandomFlags::empty()))
                .map_err(|errno| Fault::Host("get random bytes", errno.into()))?;
            requests.complete(ram, head, buffers.write(0, &bytes[..len]))?;
        }
        Ok(Turn::Unfinished)
    }
}
