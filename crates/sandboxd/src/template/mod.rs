//! What sandboxes are made from.

pub(crate) mod base;
mod snapshots;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use crate::error::Doing;
use crate::{Cache, Error, Snapshot};

/// A root disk and the kernel that boots it. No sandbox ever writes to it.
/// Keep it, or a clone, for many creates: it holds its snapshots open.
#[derive(Clone, Debug)]
pub struct Template(Arc<Files>);

#[derive(Debug)]
struct Files {
    cache: Cache,
    kernel: PathBuf,
    disk: PathBuf,
    /// A folder for its snapshots that is its alone, in place of the cache's.
    own_dir: Option<PathBuf>,
    /// By vCPUs and memory. Each has its own lock, so that making one holds up no other size.
    snapshots: Mutex<BTreeMap<(u32, u32), Slot>>,
}

type Slot = Arc<Mutex<Option<Snapshot>>>;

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
        Ok(Self(Arc::new(Files {
            cache: cache.clone(),
            kernel: cache.kernel()?,
            disk,
            own_dir: None,
            snapshots: Mutex::default(),
        })))
    }

    /// There they share a file system with the snapshots that link to them, and outdated ones can be removed.
    pub(crate) fn with_snapshots_in(&self, dir: PathBuf) -> Self {
        let (cache, kernel, disk) =
            (Cache::new(self.0.cache.dir()), self.kernel().into(), self.disk().into());
        Self(Arc::new(Files { cache, kernel, disk, own_dir: Some(dir), snapshots: Mutex::default() }))
    }

    /// The uncompressed kernel.
    pub fn kernel(&self) -> &Path {
        &self.0.kernel
    }

    /// The ext4 image.
    pub fn disk(&self) -> &Path {
        &self.0.disk
    }
}
