//! What the host and the guest's agent say to each other over vsock: wire types, and a client.
//!
//! The client works on any connected stream, and treats the agent as hostile.
//!
//! ```no_run
//! # fn example(stream: std::os::unix::net::UnixStream) -> Result<(), guest_protocol::Error> {
//! let output = guest_protocol::Command::new("uname").arg("-r").output(stream)?;
//! assert!(output.status.success());
//! # Ok(()) }
//! ```

mod client;
mod command;
#[doc(hidden)]
pub mod files;
#[doc(hidden)]
pub mod tree;
#[doc(hidden)]
pub mod wire;

pub use client::{Error, Event, Input, Output, Process, Setup, resize, signal};
pub use command::{Command, Status, WindowSize};

/// The guest's vsock port on which the agent serves.
pub const AGENT_PORT: u32 = 1024;
/// The host's vsock port that the agent connects to, once, when it starts to serve.
/// That connection takes requests like any other.
pub const READY_PORT: u32 = 1025;
