//! The devices as a guest meets them: through their registers and queues, driven by a mock driver.

mod balloon;
mod block;
mod driver;
mod malformed;
mod net;
mod restore;
mod serial;
mod transport;
mod vsock;
