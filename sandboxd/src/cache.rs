//! The folder of things that are built once: the kernel and the templates.

use std::fmt;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::Doing;
use crate::{Error, Template};

/// The folder that holds the guest kernel and the templates. Any number of processes can share it.
#[derive(Clone)]
#[must_use]
pub struct Cache {
    dir: PathBuf,
    /// Where images, builds and their names are: `dir`, or a tenant's own folder.
    pub(crate) shelf: PathBuf,
    /// A daemon's folder for templates' snapshots. There they share a file system with the snapshots that
    /// link to them, and outdated ones can be removed.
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
        let registries = oci_disk::Access::of_this_user();
        Self { shelf: dir.clone(), dir, own_snapshots: None, registries, progress: Arc::new(|_| {}) }
    }

    /// Receives a line whenever a build moves on.
    pub fn on_progress(mut self, progress: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.progress = Arc::new(progress);
        self
    }

    /// Finds a template by its name, or by the path of an ext4 image if that has a `/`.
    /// The kernel, `base` and `code-interpreter-v1` are built on first use, which takes minutes.
    pub fn template(&self, name: &str) -> Result<Template, Error> {
        Template::find(self, name)
    }

    /// Makes a template of a container image: a name in a registry, `oci:DIR[:TAG]`, or the path of a
    /// `docker save` archive. A name that has been pulled before is not looked up again.
    pub fn image(&self, reference: &str) -> Result<Template, Error> {
        self.pull(reference, false)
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

    /// The cache that has the kernel, or will. A package brings one in `../lib/sandboxd`, seen from the program.
    pub(crate) fn kernel_cache(&self) -> PathBuf {
        let packaged =
            std::env::current_exe().ok().and_then(|it| Some(it.parent()?.parent()?.join("lib/sandboxd")));
        packaged.filter(|dir| guest_kernel::kernel_path(dir).exists()).unwrap_or_else(|| self.dir.clone())
    }

    pub(crate) fn kernel(&self) -> Result<PathBuf, Error> {
        Ok(guest_kernel::kernel(&self.kernel_cache(), &|step| {
            self.report(&format!("building the guest kernel: {step}"))
        })?)
    }

    /// Returns `path`, first having `build` make it in an empty folder if it is missing.
    /// It appears whole or not at all, and only one process builds it.
    pub(crate) fn once(
        &self,
        path: PathBuf,
        build: impl FnOnce(&Path) -> Result<PathBuf, Error>,
    ) -> Result<PathBuf, Error> {
        if path.exists() {
            return Ok(path);
        }
        let (parent, work) = (path.parent().unwrap_or(&self.dir), path.with_added_extension("work"));
        fs::create_dir_all(parent).on("create", parent)?;
        let lock = File::create(path.with_added_extension("lock")).on("write in", parent)?;
        if lock.try_lock().is_err() {
            self.report(&format!("waiting for another process that builds {}", path.display()));
            lock.lock().on("lock", &path)?;
        }
        if !path.exists() {
            // What an interrupted build left.
            let _ = fs::remove_dir_all(&work);
            fs::create_dir(&work).on("create", &work)?;
            let built = build(&work).and_then(|built| {
                File::open(&built).and_then(|file| file.sync_all()).on("store", &built)?;
                fs::rename(&built, &path).on("store", &path)
            });
            let _ = fs::remove_dir_all(&work);
            built?;
        }
        Ok(path)
    }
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
        let (cache, path) = (Cache::new(dir.path()), dir.path().join("a/thing"));
        let write = |work: &Path| fs::write(work.join("x"), "made").doing("write").map(|()| work.join("x"));
        assert!(cache.once(path.clone(), |work| write(work).and(Err(Error::Build("no".into())))).is_err());
        assert!(!path.exists() && !path.with_extension("work").exists());
        cache.once(path.clone(), write).unwrap();
        assert_eq!(fs::read(cache.once(path, |_| unreachable!()).unwrap()).unwrap(), b"made");
    }
}
