//! Sandboxes for untrusted code: each is a KVM microVM with its own kernel and a throw-away disk.
//!
//! ```no_run
//! use sandboxd::{Cache, Command, Options, Sandbox};
//!
//! let template = Cache::default().template("base")?;
//! let sandbox = Sandbox::create(&template, &Options::new().memory_mib(256))?;
//! let output = sandbox.output(Command::new("python3").args(["-c", "print(6*7)"]))?;
//! assert_eq!(output.stdout, b"42\n");
//! let copies = sandbox.fork(3)?;
//! # Ok::<(), sandboxd::Error>(())
//! ```

mod api;
mod cache;
#[doc(hidden)]
pub mod cli;
mod daemon;
mod error;
mod files;
mod mcp;
mod packed;
mod random;
mod sandbox;
mod schema;
mod template;
mod text;
mod worker;

pub use cache::Cache;
pub use egressd;
pub use error::Error;
pub use guest_kernel::{
    BuildError, Command, Error as AgentError, Event, Input, Output, Process, Status, WindowSize,
};
pub use sandbox::{Mount, MountMode, Options, Sandbox};
pub use template::Template;
pub use vmm::{Exit, Protection, Snapshot, SnapshotError};
pub use worker::Isolation;

/// Locks a mutex even if it is poisoned, so that a panic in one request does not fail every later request.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Whether this process runs on the emulated host.
fn is_emulated() -> bool {
    std::env::var_os("SANDBOXD_EMULATED").is_some()
}
