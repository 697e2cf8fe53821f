//! Remembers which layers are known to match their checksums.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use crate::envelope::Checksum;
use crate::error::{At, Error};
use crate::{Contents, FileId, Layer};

/// Beyond this many, all are forgotten and so checked again.
const MAX_REMEMBERED: usize = 100_000;

/// A layer's file as it was at one time. A new hard link changes the file's ctime, so that is left out.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Stamp {
    file: FileId,
    modified: SystemTime,
    layer: Checksum,
}

impl Stamp {
    fn of(layer: &Layer) -> Result<Self, Error> {
        let metadata = layer.file.metadata().at(&layer.path)?;
        let modified = metadata.modified().at(&layer.path)?;
        Ok(Self { file: FileId::from(&metadata), modified, layer: layer.id })
    }
}

/// Lets a long-lived process read each layer's data once, and not at each use.
#[doc(hidden)]
#[derive(Debug, Default)]
pub struct CheckedLayers {
    intact: Mutex<BTreeSet<Stamp>>,
}

impl CheckedLayers {
    /// Checks the data of each layer, unless the layer was checked or trusted and has not changed since.
    pub fn check(&self, contents: &Contents) -> Result<(), Error> {
        // A layer with no checksum has never been stored.
        for layer in contents.layers().filter(|layer| layer.has_checksum()) {
            let stamp = Stamp::of(layer)?;
            if !self.intact().contains(&stamp) {
                layer.verify()?;
                self.remember(stamp);
            }
        }
        Ok(())
    }

    /// Trusts the layers that this process has just written: those of `new` that `parent` lacks.
    pub fn trust_new(&self, new: &Contents, parent: &Contents) {
        for layer in new.layers() {
            if parent.layers().all(|old| old.id != layer.id)
                && let Ok(stamp) = Stamp::of(layer)
            {
                self.remember(stamp);
            }
        }
    }

    fn remember(&self, stamp: Stamp) {
        let mut intact = self.intact();
        if intact.len() >= MAX_REMEMBERED {
            intact.clear();
        }
        intact.insert(stamp);
    }

    fn intact(&self) -> MutexGuard<'_, BTreeSet<Stamp>> {
        self.intact.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
