//! Confines a thread or a process by a function call.
//!
//! A [`ThreadJail`] is seccomp, no capabilities, `no_new_privs` and Landlock. A forbidden call fails with
//! `EPERM` and never kills, since the thread lives in someone else's process. A [`Nursery`] is a zygote: it
//! forks processes that also have their own namespaces, an empty root and a [`Cgroup`]. A forbidden call
//! kills such a process.
//!
//! ```
//! use jailer::{AllowList, ThreadJail};
//!
//! let jail = ThreadJail::new(AllowList::new().call(libc::SYS_write))?;
//! let opened = std::thread::spawn(move || {
//!     jail.enter().unwrap();
//!     std::fs::File::open("/etc/passwd").is_ok()
//! });
//! assert!(!opened.join().unwrap());
//! # Ok::<(), jailer::Error>(())
//! ```

mod allow_list;
mod cgroup;
mod folder;
mod process;
mod shortcut;
mod thread;

use std::fmt;

pub use allow_list::AllowList;
pub use cgroup::{Cgroup, Cgroups, Limits};
#[doc(hidden)]
pub use folder::FolderJail;
pub use process::Nursery;
#[doc(hidden)]
pub use process::size_descriptor_table;
pub use thread::ThreadJail;

/// A protection that a host may lack. The jail works without it, and reports it as missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Protection {
    /// The kernel's Landlock module, which denies files and TCP if a call gets past seccomp.
    Landlock,
    /// A process's own namespaces and empty root, which need user namespaces or root.
    Namespaces,
    /// All limits on a process's CPU, memory and tasks, which need a delegated cgroup v2.
    Cgroup,
    /// The limit on CPU time alone, where the cgroup lacks the `cpu` controller.
    CpuLimit,
    /// The limit on memory alone, where the cgroup lacks the `memory` controller.
    MemoryLimit,
    /// The limit on tasks alone, where the cgroup lacks the `pids` controller.
    TaskLimit,
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Landlock => "Landlock",
            Self::Namespaces => "namespaces",
            Self::Cgroup => "cgroup limits",
            Self::CpuLimit => "a CPU limit",
            Self::MemoryLimit => "a memory limit",
            Self::TaskLimit => "a task limit",
        })
    }
}

/// Tries the jail on a thread of its own, and returns the protections that this host lacks.
pub fn missing_protections() -> Result<Vec<Protection>, Error> {
    let jail = ThreadJail::new(AllowList::new())?;
    let trial =
        std::thread::Builder::new().spawn(move || jail.enter()).map_err(Error::during("start a thread"))?;
    trial.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// A step of jailing failed, so the caller must not run the code that it meant to confine.
#[derive(Debug, thiserror::Error)]
#[error("cannot {step}")]
pub struct Error {
    step: &'static str,
    source: Box<dyn std::error::Error + Send + Sync>,
}

impl Error {
    /// For `map_err`: wraps the error of a step, to read "cannot {step}".
    fn during<E: std::error::Error + Send + Sync + 'static>(step: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self { step, source: Box::new(source) }
    }
}
