//! The guest's side of a sandbox: our Linux kernel, the agent that is its PID 1, and a client for the agent.
//!
//! Boot [`kernel`] with [`INITRD`] and [`CMDLINE`], and an ext4 file system as the first disk. The agent
//! connects to the host's [`READY_PORT`], and then runs a [`Command`] on each connection to [`AGENT_PORT`].
//!
//! ```no_run
//! let vmlinux = guest_kernel::kernel("cache".as_ref(), &|step| eprintln!("{step}"))?;
//! assert!(vmlinux.is_file());
//! # Ok::<(), guest_kernel::BuildError>(())
//! ```

mod build;
mod packages;
mod source;

pub use build::{BuildError, kernel};
#[doc(hidden)]
pub use build::{kernel_path, plain_kernel};
pub use guest_protocol::{
    AGENT_PORT, Command, Error, Event, Input, Output, Process, READY_PORT, Setup, Status, WindowSize, resize,
    signal,
};
#[doc(hidden)]
pub use guest_protocol::{files, tree, wire};
#[doc(hidden)]
pub use packages::{install_commands, missing_packages};
#[doc(hidden)]
pub use source::source_name;

/// An initramfs that holds the agent.
pub static INITRD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/initrd.cpio"));

/// Tells one build of [`INITRD`] from another.
#[doc(hidden)]
pub const INITRD_CHECKSUM: &str = env!("INITRD_CHECKSUM");

/// The kernel parameters that go with our kernel, on any VMM.
///
/// - Expedited RCU keeps the boot from idling through grace periods.
/// - The TSC is KVM's, so the kernel's checks of the TSC, which wake an idle guest, are off.
/// - A lone vCPU keeps its `lock` prefixes, which cost far less to run than to patch out.
/// - Per-CPU data takes small pages.
/// - Free memory is reported in pieces of 512 KiB. With larger pieces, the first 128 MiB would never be reported.
pub const CMDLINE: &str = "rcupdate.rcu_expedited=1 tsc=reliable no_timer_check noreplace-smp percpu_alloc=page \
    page_reporting.page_reporting_order=7";
