//! A minimal KVM virtual machine monitor that lives in your process.
//!
//! It boots a Linux kernel directly, on threads that are jailed before the guest's first instruction.
//! It never execs, forks, exits or prints, and installs no signal handler. Dropping a [`Vm`] releases all
//! of its threads, descriptors and mappings.
//!
//! ```no_run
//! use std::time::Duration;
//! use vmm::{Config, Disk, Exit, Vm};
//!
//! let config = Config::new("vmlinux")
//!     .initrd(std::fs::read("initrd.cpio")?)
//!     .cmdline("tsc=reliable no_timer_check")
//!     .disk(Disk::copy_on_write("root.ext4", std::env::temp_dir()))
//!     .listen(1025);
//! let vm = Vm::boot(config)?;
//! // A program in the guest connects to this vsock port once it is ready.
//! let _stream = vm.accept(1025, Duration::from_secs(300))?;
//! vm.stop();
//! assert_eq!(vm.wait(), Exit::Stopped);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Any event loop can watch [`Vm::exit_notifier`]. The feature `tokio` adds `Vm::wait_async`, `Vm::accept_async` and
//! `Vm::connect_async`.
//!
//! Change user (`setuid`) before the first VM: jailed threads have no capabilities to make the same change,
//! and glibc aborts a process whose threads get different results.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("vmm runs on x86-64 Linux only");

mod assembly;
#[cfg(feature = "tokio")]
mod asynchronous;
mod bus;
mod capture;
mod config;
mod control;
mod disk;
mod error;
mod exit;
mod kick;
mod lineage;
mod overlay;
mod plan;
mod ram;
mod restore;
mod state;
mod threads;
mod vcpu;
mod vm;
#[doc(hidden)]
pub mod worker;
mod x86_64;

pub use config::{Config, Net};
pub use disk::Disk;
pub use error::Error;
pub use exit::Exit;
pub use jailer::Protection;
pub use restore::Restore;
pub use snapshot::{Error as SnapshotError, Snapshot};
pub use vm::Vm;
