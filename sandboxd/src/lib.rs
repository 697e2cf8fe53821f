//! Sandboxes for untrusted code: each is a KVM microVM with its own kernel and a throw-away disk.
//!
//! ```no_run
//! use sandboxd::{Cache, Command, Options, Sandbox};
//!
//! let template = Cache::default().template("base")?;
//! let sandbox = Sandbox::create(&template, &Options::new().memory_mib(128))?;
//! sandbox.write_file("answer.py", "print(6 * 7)")?;
//! let copies = sandbox.fork(2)?;
//! let output = copies[1].output(Command::new("python3").arg("answer.py"))?;
//! assert_eq!(output.stdout, b"42\n");
//! # Ok::<(), sandboxd::Error>(())
//! ```
//!
//! [`AsyncSandbox`] has the same calls for tokio. With `default-features = false` this crate is the library alone,
//! without the feature `cli`: the `sandboxd` program, its daemon and all that they depend on.

#[cfg(feature = "cli")]
mod api;
mod asynchronous;
mod cache;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "cli")]
mod daemon;
mod error;
mod files;
#[cfg(feature = "cli")]
mod mcp;
mod packed;
mod random;
mod sandbox;
#[cfg(feature = "cli")]
mod schema;
mod template;
mod text;
mod worker;

pub use asynchronous::{AsyncInput, AsyncProcess, AsyncSandbox};
pub use cache::Cache;
pub use egressd;
pub use error::Error;
pub use guest_kernel::{
    BuildError, Command, Error as AgentError, Event, Input, Output, Process, Status, WindowSize,
};
pub use sandbox::{Applied, ChangeOptions, CopyOptions, FilePatch, Job, Mount, MountMode, Options, Sandbox};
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
