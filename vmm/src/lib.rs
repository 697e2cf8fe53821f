//! A minimal KVM virtual machine monitor that lives in your process.
//!
//! It boots a Linux kernel directly, on threads that are jailed before the guest's first instruction.
//! It never execs, forks, exits or prints, and installs no signal handler. Dropping a [`Vm`] releases all
//! of its threads, descriptors and mappings.
//!
//! ```no_run
//! use vmm::{Config, Disk, Vm};
//!
//! let config = Config::new("vmlinux")
//!     .memory_mib(256)
//!     .disk(Disk::copy_on_write("root.ext4", "/var/tmp"))
//!     .cmdline("root=/dev/vda rw init=/sbin/init");
//! let vm = Vm::boot(config)?;
//! println!("{}: {}", vm.wait(), vm.console_tail());
//! # Ok::<(), vmm::Error>(())
//! ```
//!
//! Change user (`setuid`) before the first VM: jailed threads have no capabilities to make the same change,
//! and glibc aborts a process whose threads get different results.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("vmm runs on x86-64 Linux only");

mod assembly;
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
