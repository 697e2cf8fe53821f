//! The stored form of a VM: its machine state, and its memory and disks as stacks of immutable layers.
//!
//! A snapshot is a directory. It shares layers with its ancestors through hard links, so any snapshot can
//! be deleted, moved or copied by itself. The formats are described in `docs/snapshots.md`.
//!
//! ```
//! use snapshot::{Contents, Draft, Sink, Space};
//!
//! # let dir = tempfile::tempdir()?;
//! let mut draft = Draft::new(dir.path().join("first"), Contents::blank(1 << 20, Vec::new()))?;
//! draft.data(Space::Memory, 8192, &[7; 4096])?;
//! let snapshot = draft.publish(b"machine state".to_vec(), Vec::new())?;
//!
//! let mut bytes = [0; 2];
//! snapshot.contents().memory.read_at(8191, &mut bytes)?;
//! assert_eq!(bytes, [0, 7]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod checked;
mod compact;
mod contents;
mod draft;
mod envelope;
mod error;
mod folder;
mod identity;
mod inventory;
mod layer;
mod resident;
mod snapshot;
mod stack;

pub use checked::CheckedLayers;
pub use contents::{Contents, Disk, Image};
pub use draft::{Draft, Sink, Space};
pub use error::Error;
pub use identity::FileId;
pub use inventory::Inventory;
pub use layer::{Extent, Layer};
pub use snapshot::{Snapshot, image_name};
pub use stack::{Piece, Stack};

/// Layers hold whole blocks of this size, which is also the page size.
pub const BLOCK: u64 = 4096;

/// Lossless, as layers are mapped on 64-bit hosts only.
#[expect(clippy::cast_possible_truncation)]
const fn to_usize(value: u64) -> usize {
    value as usize
}
