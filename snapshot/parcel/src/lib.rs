//! Sends a snapshot's folder to another host: each file is compressed, and named by the hash of its content.
//!
//! This crate is an internal part of `sandboxd`, and its API may change. `docs/cluster.md` describes the formats.
//!
//! ```
//! # let dir = tempfile::tempdir()?;
//! # let from = dir.path().join("from");
//! # let to = dir.path().join("to");
//! # std::fs::create_dir(&from)?;
//! std::fs::write(from.join("layer"), "bytes")?;
//! let mut bundle = Vec::new();
//! parcel::write_bundle(&mut bundle, "some metadata", parcel::open_folder(&from)?)?;
//!
//! let bundle = parcel::Bundle::<_, String>::open(&bundle[..])?;
//! assert_eq!(bundle.metadata(), "some metadata");
//! bundle.unpack(&to)?;
//! assert_eq!(std::fs::read(to.join("layer"))?, b"bytes");
//! # Ok::<(), std::io::Error>(())
//! ```

mod aliases;
mod bundle;
mod folder;
mod layer_cache;
mod packing;

pub use aliases::{Label, Parcel, Shelf, Source};
pub use bundle::{Bundle, write_bundle};
pub use folder::{SourceFile, open_folder};
pub use layer_cache::LayerCache;
pub use packing::{FileDigest, HashedFile};
