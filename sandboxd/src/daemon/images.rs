//! Copies of the disk images that lie on other file systems, so that the data directory needs nothing outside it.
//!
//! A snapshot has a symlink to an image that it cannot have a hard link to. Here it gets a hard link to the one copy.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use snapshot::{Disk, Image};

use super::layout::{self, children};
use crate::error::Doing;
use crate::{Error, Snapshot, lock, text};

pub(super) struct Images {
    data_dir: PathBuf,
    /// Held while a copy is made, linked to or removed.
    changing: Mutex<()>,
}

impl Images {
    pub(super) fn new(data_dir: &Path) -> Arc<Self> {
        Arc::new(Self { data_dir: data_dir.into(), changing: Mutex::default() })
    }

    fn dir(&self) -> PathBuf {
        self.data_dir.join(layout::IMAGES)
    }

    /// The image outside the data directory that the snapshot in `dir` needs, unless that image cannot be copied.
    pub(super) fn outside_image(dir: &Path) -> Option<PathBuf> {
        let target = dir.join(snapshot::image_name(0)).read_link().ok()?;
        // An image is mostly holes, all of which a copy would have to read.
        if File::open(&target).is_ok_and(|image| hides_holes(&image)) {
            return None;
        }
        Some(target)
    }

    /// A failure is only logged, as the snapshot works for as long as its image stays where it is.
    pub(super) fn try_to_bring_in(&self, dir: &Path) {
        if let Err(error) = self.bring_in(dir) {
            let error = text::explain(&error);
            tracing::warn!(snapshot = %dir.display(), error, "it needs an image outside the data directory");
        }
    }

    /// For the snapshots of an earlier release, and those for which it failed.
    pub(super) fn bring_in_all(&self) {
        for dir in layout::irreplaceable_snapshots(&self.data_dir) {
            self.try_to_bring_in(&dir);
        }
    }

    /// Replaces the symlink of the snapshot in `dir`, if it has one.
    pub(super) fn bring_in(&self, dir: &Path) -> Result<(), Error> {
        let Some(outside) = Self::outside_image(dir) else { return Ok(()) };
        // This refuses an image that has been replaced since the snapshot was taken.
        let snapshot = Snapshot::open(dir)?;
        let Some(Disk { image, .. }) = snapshot.contents().disks.first() else { return Ok(()) };
        let copy = self.dir().join(image.id());
        let draft = self.dir().join("draft");

        let _changing = lock(&self.changing);
        let _ = fs::remove_file(&draft);
        if !copy.exists() {
            self.copy(image, &draft, &copy)
                .inspect_err(|_| _ = fs::remove_file(&draft))
                .on("copy", &outside)?;
        }
        let link = || {
            fs::hard_link(&copy, &draft)?;
            fs::rename(&draft, dir.join(snapshot::image_name(0)))?;
            File::open(dir)?.sync_all()
        };
        link().on("link to", &copy)
    }

    fn copy(&self, image: &Arc<Image>, draft: &Path, copy: &Path) -> io::Result<()> {
        fs::create_dir_all(self.dir())?;
        Disk::blank(Arc::clone(image)).export(draft)?;
        File::open(draft)?.sync_all()?;
        fs::rename(draft, copy)
    }

    /// Removes the copies that no snapshot links to. Returns how many there were.
    pub(super) fn prune(&self) -> usize {
        let _changing = lock(&self.changing);
        let mut removed = 0;
        for copy in children(&self.dir()) {
            if copy.metadata().is_ok_and(|found| found.nlink() == 1) && fs::remove_file(copy).is_ok() {
                removed += 1;
            }
        }
        removed
    }
}

/// Whether the file is sparse, on a file system that cannot say where the holes are. The emulated host's shared
/// files are such.
fn hides_holes(file: &File) -> bool {
    let Ok(metadata) = file.metadata() else { return false };
    let is_sparse = metadata.blocks() * 512 < metadata.len() / 2;
    is_sparse
        && rustix::fs::seek(file, rustix::fs::SeekFrom::Hole(0)).is_ok_and(|hole| hole == metadata.len())
}
