//! Shows a host's folder to a guest. It is a part of sandboxd, and has no stable API.
//!
//! ```text
//! guest:  program ─► kernel ─► fuse ─► [Cow ─►] Remote ──vsock──► serve ─► Folder  :host
//! ```
//!
//! Requests name files by their paths, and the server remembers only which files are open. Everything else is kept in
//! the guest, and so in its snapshots. After a restore or a fork, a new server takes over with nothing to learn.
//!
//! ```
//! use shared_folders::{Files, Folder, Rules};
//!
//! # let dir = tempfile::tempdir()?;
//! std::fs::write(dir.path().join("note"), "hello")?;
//! let mut folder = Folder::open(dir.path(), Rules::default())?;
//! assert_eq!(folder.stat(b"note")?.size, 5);
//! assert!(folder.stat(b"../note").is_err());
//! # Ok::<(), std::io::Error>(())
//! ```
#![expect(missing_docs)]

pub mod cow;
mod files;
mod folder;
pub mod fuse;
mod held_locks;
pub mod path;
pub mod protocol;
mod remote;
mod server;

pub use files::{Files, Reader};
pub use folder::{Allowance, Folder, Identity, Rules};
pub use remote::{Reconnecting, Remote};
pub use rustix::io::{Errno, Result};
pub use server::serve;
