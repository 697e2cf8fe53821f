//! Turns an OCI or Docker image into an ext4 disk, without root.
//!
//! An image is hostile input. Its layers are merged in memory and its files' bytes go straight into the disk,
//! so none of its paths is ever made on the host. This crate serves `sandboxd`, and is no part of the API.
//!
//! ```no_run
//! use oci_disk::{Access, Image};
//!
//! let image = Image::open(&"registry.example.com/tools:3".parse()?, Access::of_this_user())?;
//! image.write_disk("tools.ext4".as_ref(), &|progress| eprintln!("{progress}"))?;
//! # Ok::<(), oci_disk::Error>(())
//! ```

mod archive;
mod digest;
mod entries;
mod ext4;
mod image;
mod layer;
mod manifest;
mod registry;
mod source;
mod store;
mod tree;

pub use entries::{decompress, each_entry, entry_path};
pub use image::{Image, Update, write_empty_disk};
pub use manifest::Config;
pub use registry::{Access, Credentials, MIRROR_VARIABLE, Mirror};
pub use source::{Source, with_absolute_path};

/// Why an image cannot be used, with all its causes.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

type Result<T> = std::result::Result<T, Error>;

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self(error.to_string())
    }
}

/// Puts what a failure was about in front of its message.
trait About<T> {
    fn about(self, what: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: std::fmt::Display> About<T> for std::result::Result<T, E> {
    fn about(self, what: impl std::fmt::Display) -> Result<T> {
        self.map_err(|error| Error(format!("{what}: {:.4000}", error.to_string())))
    }
}

/// The start of untrusted text, escaped and in quotes.
fn quoted(text: impl AsRef<[u8]>) -> String {
    let text = text.as_ref();
    let start = &text[..text.len().min(300)];
    format!("{:?}", String::from_utf8_lossy(start))
}

fn refuse<T>(why: impl Into<String>) -> Result<T> {
    Err(Error(why.into()))
}
