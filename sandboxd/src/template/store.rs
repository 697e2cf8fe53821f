//! Stored builds, the locks that guard them, and pruning.
//!
//! `builds/ID` is a snapshot of a disk alone, whose metadata is the template's spec.

use std::fs::{self, File};
use std::path::PathBuf;

#[cfg(feature = "cli")]
use super::names::names_in;
use super::{Root, Spec, Template};
use crate::error::Doing;
#[cfg(feature = "cli")]
use crate::files::remove_all_but;
use crate::{Cache, Error, Snapshot};

/// Held to read or change tags.
const NAMES_LOCK: &str = "names.lock";
/// Shared by builds and imports, and held exclusively by a prune.
#[cfg(feature = "cli")]
const WORK_LOCK: &str = "work.lock";
/// Held by a daemon while it pulls the image of a new sandbox.
#[cfg(feature = "cli")]
const PULL_LOCK: &str = "pull.lock";

impl Cache {
    pub(crate) fn build_dir(&self, id: &str) -> PathBuf {
        self.catalog_dir.join("builds").join(id)
    }

    /// The directory of the layers that builds' steps have cached.
    pub(super) fn steps_dir(&self) -> PathBuf {
        self.catalog_dir.join("steps")
    }

    pub(crate) fn open_build(&self, id: &str) -> Result<Template, Error> {
        let layers = Snapshot::open(self.build_dir(id))?;
        let spec = Spec::decode(layers.note())?;
        Template::new(self, id.into(), Root::Layers(layers), spec)
    }

    /// No tag changes until the returned file is dropped.
    pub(super) fn lock_names(&self) -> Result<File, Error> {
        self.lock(NAMES_LOCK)
    }

    fn lock(&self, name: &str) -> Result<File, Error> {
        let file = self.open_lock_file(name)?;
        file.lock().on("lock", &self.catalog_dir)?;
        Ok(file)
    }

    fn open_lock_file(&self, name: &str) -> Result<File, Error> {
        let path = self.catalog_dir.join(name);
        let created = fs::create_dir_all(&self.catalog_dir).and_then(|()| File::create(&path));
        // The cache may be read-only, and a file that is open for reading can be locked too.
        created.or_else(|_| File::open(&path)).on("open", &path)
    }
}

/// Removing what is stored.
#[cfg(feature = "cli")]
impl Cache {
    /// Sandboxes and snapshots that were made from the build stay whole: they have their own links to its layers.
    pub(super) fn remove_build(&self, id: &str) {
        let _ = fs::remove_dir_all(self.build_dir(id));
        let _ = fs::remove_dir_all(self.snapshots_dir().join(id));
    }

    pub(crate) fn lock_pulls(&self) -> Result<File, Error> {
        self.lock(PULL_LOCK)
    }

    /// Nothing is pruned until the returned file is dropped.
    pub(crate) fn block_pruning(&self) -> Result<File, Error> {
        let file = self.open_lock_file(WORK_LOCK)?;
        file.lock_shared().on("lock", &self.catalog_dir)?;
        Ok(file)
    }

    /// Removes cached steps, untagged builds, and the images that no template starts from. Returns how many
    /// were removed, or `None` while a build runs.
    pub(crate) fn prune(&self) -> Result<Option<usize>, Error> {
        self.prune_but(&[])
    }

    /// Also keeps the images with these ids.
    pub(crate) fn prune_but(&self, kept_images: &[String]) -> Result<Option<usize>, Error> {
        let work_lock = self.open_lock_file(WORK_LOCK)?;
        if work_lock.try_lock().is_err() {
            return Ok(None);
        }
        let _names_guard = self.lock_names()?;
        let tagged_builds: Vec<_> = self.all_tags().into_iter().map(|tagged| tagged.build).collect();
        let mut removed = 0;
        for id in names_in(&self.catalog_dir.join("builds")) {
            if !tagged_builds.contains(&id) {
                self.remove_build(&id);
                removed += 1;
            }
        }
        removed += remove_all_but(&self.steps_dir(), |_| false);
        removed += self.prune_images(&tagged_builds, kept_images);
        Ok(Some(removed))
    }

    /// Removes the images that none of `builds` needs, and returns how many.
    fn prune_images(&self, builds: &[String], kept: &[String]) -> usize {
        // A build on another file system, or on the emulated host, has a symlink to its image and no hard link.
        let symlink_targets: Vec<_> = builds
            .iter()
            .filter_map(|id| self.build_dir(id).join(snapshot::image_name(0)).read_link().ok())
            .collect();
        let mut removed = 0;
        for id in names_in(&self.images_dir()) {
            let dir = self.images_dir().join(&id);
            // Names with a dot are locks, records of pulls and unfinished work.
            if id.contains('.')
                || kept.contains(&id)
                || symlink_targets.iter().any(|target| target.starts_with(&dir))
            {
                continue;
            }
            if fs::remove_dir_all(dir).is_ok() {
                removed += 1;
            }
            self.remove_build(&id);
        }
        removed
    }
}
