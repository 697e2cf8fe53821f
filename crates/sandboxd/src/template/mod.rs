//! What sandboxes are made from.

pub(crate) mod base;

use std::path::{Path, PathBuf};

use crate::error::Doing;
use crate::{Cache, Error};

/// A root disk and the kernel that boots it. No sandbox ever writes to it.
#[derive(Clone, Debug)]
pub struct Template {
    kernel: PathBuf,
    disk: PathBuf,
}

impl Template {
    pub(crate) fn find(cache: &Cache, name: &str) -> Result<Self, Error> {
        let disk = if name.contains('/') {
            Path::new(name).canonicalize().on("find the image", name.as_ref())?
        } else if name.trim().eq_ignore_ascii_case("base") {
            base::disk(cache)?
        } else {
            let advice = "use base, or the path of an ext4 image, such as ./root.ext4";
            return Err(Error::NotFound(format!("there is no template {name:?}; {advice}")));
        };
        Ok(Self { kernel: cache.kernel()?, disk })
    }

    /// The uncompressed kernel.
    pub fn kernel(&self) -> &Path {
        &self.kernel
    }

    /// The ext4 image.
    pub fn disk(&self) -> &Path {
        &self.disk
    }
}
