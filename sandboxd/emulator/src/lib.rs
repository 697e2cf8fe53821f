//! Runs a command on an emulated KVM host, as if it ran locally.
//!
//! QEMU's software CPU implements AMD-V, so the distribution's kernel, booted in it, offers a real
//! `/dev/kvm` on any machine. The command sees the caller's files, environment and standard streams.
//!
//! ```no_run
//! use std::process::ExitCode;
//!
//! fn main() -> Result<ExitCode, emulator::Error> {
//!     // This same executable is the emulated host's PID 1.
//!     if let Some(code) = emulator::serve_if_inside() {
//!         return Ok(code);
//!     }
//!     let host = emulator::Host::new(emulator::default_cache_dir()).memory_mib(1024);
//!     host.run("ls", ["-l", "/dev/kvm"]).map(ExitCode::from)
//! }
//! ```

mod error;
mod forward;
mod host;
mod initramfs;
mod inside;
mod kernel;
mod link;
mod outside;
mod probe;
mod publish;
mod qemu;
mod spawn;
mod steady;
#[doc(hidden)]
pub mod terminal;
mod tools;
mod wire;

pub use error::{Error, Result};
pub use host::{Host, default_cache_dir};
pub use inside::serve_if_inside;
#[doc(hidden)]
pub use inside::uncached;
pub use probe::{Kvm, probe_kvm};
#[doc(hidden)]
pub use publish::Published;
#[doc(hidden)]
pub use tools::has_apt;
pub use tools::missing_packages;
