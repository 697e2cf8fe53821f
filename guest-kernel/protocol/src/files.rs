//! The messages about files. Not part of the public API.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Done as root, with relative paths in the user's home and new files owned by the user.
#[derive(Debug, Serialize, Deserialize)]
pub enum FileOp {
    Stat,
    /// Answered by any number of `Entries`, then `Done`.
    List {
        depth: u32,
    },
    MakeDir,
    Move {
        to: String,
    },
    Remove,
    /// Answered by the entry, then `Stdout` frames up to an empty one.
    Read {
        offset: u64,
    },
    /// Answered by `Done`; then takes `Stdin` frames up to an empty one, and answers with the entry.
    Write {
        mode: Option<u32>,
        metadata: Vec<(String, String)>,
    },
    /// Answered by `Done`, then a `Changed` for each change until the host hangs up.
    Watch {
        recursive: bool,
    },
    /// Like `Watch`, but the watch ends only when the host sends a byte. After a hang-up, the same `id` goes on with it.
    KeepWatch {
        id: String,
        recursive: bool,
        /// How many of the watch's changes the host has had.
        received: u64,
    },
}

/// Describes a file. A symlink is described by its target, if the target exists.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub path: String,
    /// The permissions and the file type, as in `st_mode`.
    pub mode: u32,
    pub size: u64,
    pub owner: String,
    pub group: String,
    /// Since 1970.
    pub modified: Duration,
    /// The resolved, absolute path; for a dangling symlink, its own. The first release's agent gives the link's text.
    pub link_target: Option<String>,
    pub metadata: Vec<(String, String)>,
}

impl Entry {
    pub fn is_dir(&self) -> bool {
        self.mode & 0o170_000 == 0o040_000
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Change {
    Create,
    Write,
    Remove,
    Rename,
    Chmod,
}

/// One file of an [`Unpack`](crate::wire::Request::Unpack).
#[derive(Debug, Serialize, Deserialize)]
pub struct Item {
    pub path: Vec<u8>,
    pub mode: u32,
    /// Since 1970.
    pub modified: Duration,
    pub body: Body,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Body {
    Dir {
        /// Whether an existing directory keeps its owner and mode.
        is_kept: bool,
    },
    /// The file's bytes follow, in `Stdin` frames up to an empty one.
    File,
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    Fifo,
    /// A regular file that exists, and only takes the item's time.
    Existing,
}

/// One file of a [`Pack`](crate::wire::Request::Pack). Paths start from what is packed, whose own path is empty.
#[derive(Debug, Serialize, Deserialize)]
pub enum Packed {
    /// A directory comes before its contents. A file has exactly `size` bytes.
    Item { item: Item, size: u64, uid: u32, gid: u32 },
    /// A socket or a device.
    LeftOut(Vec<u8>),
}

/// A folder or a file of the host's, for the guest to mount.
#[derive(Debug, Serialize, Deserialize)]
pub struct Mount {
    pub path: String,
    pub is_file: bool,
    pub is_read_only: bool,
    pub is_copy_on_write: bool,
    /// The owner of every file; `None` for the default user.
    pub user: Option<String>,
}
