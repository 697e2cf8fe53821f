//! The devices of a microVM: virtio block, net, vsock, entropy and balloon on the MMIO transport, and a
//! serial port.
//!
//! The crate knows nothing of the hypervisor and starts no thread. vCPU threads call [`Mmio::read`] and
//! [`Mmio::write`], and one more thread runs the [`EventLoop`], which does all I/O. A driver that breaks
//! the protocol stops its own device and nothing else.
//!
//! ```
//! use devices::{EventLoop, GuestRam, Mmio, Rng};
//! use vm_memory::GuestAddress;
//!
//! let ram = GuestRam::from_ranges(&[(GuestAddress(0), 1 << 20)])?;
//! let rng = Mmio::new(Rng::new(), ram)?;
//!
//! let mut event_loop = EventLoop::new(&[rng.clone()])?;
//! let waker = event_loop.waker();
//! let device_thread = std::thread::spawn(move || event_loop.run());
//!
//! let mut magic = [0; 4];
//! rng.read(0, &mut magic);
//! assert_eq!(&magic, b"virt");
//!
//! waker.wake();
//! device_thread.join().unwrap()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod balloon;
mod block;
mod buffers;
mod device;
mod event_loop;
mod mmio;
mod net;
mod rng;
mod serial;
mod signal;
mod state;
mod sys;
mod virtqueue;
mod vsock;

pub use balloon::{Balloon, Reclaim};
pub use block::{Block, Disk, FileDisk, read_exact_at, write_all_at};
pub use device::Device;
pub use event_loop::{EventLoop, Waker};
pub use mmio::{MMIO_SIZE, Mmio, QUEUE_NOTIFY_OFFSET};
pub use net::{Net, NetBackend};
pub use rng::Rng;
pub use serial::{Serial, SerialState};
pub use state::{DeviceState, StateError};
pub use vsock::{Vsock, VsockHandle};

/// The guest's memory. Clones share one mapping.
pub type GuestRam = vm_memory::GuestMemoryMmap<()>;
