//! The directory of things that are built once: the kernel and the templates.
//!
//! The methods that find, build and name templates are in `template/`.

use std::fmt;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::Error;
use crate::error::Doing;

/// The directory that holds the guest kernel and the templates. Any number of processes can share it.
#[derive(Clone)]
#[must_use]
pub struct Cache {
    dir: PathBuf,
    /// Where images, builds and their names are: `dir`, or a tenant's own directory.
    pub(crate) catalog_dir: PathBuf,
    /// A daemon's own directory for templates' snapshots. There they share a file system with the snapshots that
    /// link to them, and the daemon can remove outdated ones.
    pub(crate) own_snapshots: Option<PathBuf>,
    pub(crate) registries: oci_disk::Access,
    progress: Arc<dyn Fn(&str) + Send + Sync>,
}

/// `$SANDBOXD_CACHE_DIR`, else `$XDG_CACHE_HOME/sandboxd`, else `~/.cache/sandboxd`.
impl Default for Cache {
    fn default() -> Self {
        Self::new(emulator::default_cache_dir())
    }
}

impl Cache {
    /// A cache in `dir`, which is made when first needed.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        let dir = dir.into();
        let dir = std::path::absolute(&dir).unwrap_or(dir);
        Self {
            catalog_dir: dir.clone(),
            dir,
            own_snapshots: None,
            registries: oci_disk::Access::of_this_user(),
            progress: Arc::new(|_| {}),
        }
    }

    /// Sets a function that receives each line of a build's progress.
    pub fn on_progress(mut self, progress: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.progress = Arc::new(progress);
        self
    }

    pub(crate) fn snapshots_dir(&self) -> PathBuf {
        self.own_snapshots.clone().unwrap_or_else(|| self.dir.join("snapshots"))
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(crate) fn report(&self, line: &str) {
        (self.progress)(line);
    }

    /// The directory that has the kernel, or in which the kernel will be built.
    pub(crate) fn kernel_cache(&self) -> PathBuf {
        match packaged_cache() {
            Some(dir) if guest_kernel::kernel_path(&dir).exists() => dir,
            _ => self.dir.clone(),
        }
    }

    pub(crate) fn kernel(&self) -> Result<PathBuf, Error> {
        let progress = |step: &str| self.report(&format!("building the guest kernel: {step}"));
        Ok(guest_kernel::kernel(&self.kernel_cache(), &progress)?)
    }

    /// Returns `path`, after building it if it is missing.
    ///
    /// `build` gets an empty directory, and returns the file or directory that it made there. `path` appears whole
    /// or not at all, and only one process builds it.
    pub(crate) fn once(
        &self,
        path: PathBuf,
        build: impl FnOnce(&Path) -> Result<PathBuf, Error>,
    ) -> Result<PathBuf, Error> {
        if path.exists() {
            return Ok(path);
        }
        let parent = path.parent().unwrap_or(&self.dir);
        fs::create_dir_all(parent).on("create", parent)?;
        let lock_file = File::create(path.with_added_extension("lock")).on("write in", parent)?;
        if lock_file.try_lock().is_err() {
            self.report(&format!("waiting for another process that builds {}", path.display()));
            lock_file.lock().on("lock", &path)?;
        }
        if path.exists() {
            return Ok(path);
        }
        let work = path.with_added_extension("work");
        // An interrupted build may have left this directory.
        let _ = fs::remove_dir_all(&work);
        fs::create_dir(&work).on("create", &work)?;
        let outcome = build(&work).and_then(|built| sync_and_rename(&built, &path));
        let _ = fs::remove_dir_all(&work);
        outcome?;
        Ok(path)
    }
}

/// Where an installed package has its kernel: `../lib/sandboxd`, seen from the program's directory.
fn packaged_cache() -> Option<PathBuf> {
    let program = std::env::current_exe().ok()?;
    Some(program.parent()?.parent()?.join("lib/sandboxd"))
}

fn sync_and_rename(from: &Path, to: &Path) -> Result<(), Error> {
    File::open(from).and_then(|file| file.sync_all()).on("store", from)?;
    fs::rename(from, to).on("store", to)
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("dir", &self.dir).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_build_leaves_nothing_and_a_finished_one_is_not_repeated() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::new(dir.path());
        let path = dir.path().join("a/thing");
        let write = |work: &Path| {
            fs::write(work.join("x"), "made").doing("write")?;
            Ok(work.join("x"))
        };
        let write_and_fail = |work: &Path| {
            write(work)?;
            Err(Error::Build("no".into()))
        };

        assert!(cache.once(path.clone(), write_and_fail).is_err());
        assert!(!path.exists());
        assert!(!path.with_extension("work").exists());

        cache.once(path.clone(), write).unwrap();
        let found = cache.once(path, |_| unreachable!()).unwrap();
        assert_eq!(fs::read(found).unwrap(), b"made");
    }
}
