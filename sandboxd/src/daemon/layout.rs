//! Where things are in the data directory.

use std::fs;
use std::path::{Path, PathBuf};

/// Holds a directory for each sandbox, and in that a directory for each checkpoint that it keeps.
pub(super) const SANDBOXES: &str = "sandboxes";
/// Holds a directory for each of the tenants' snapshots.
pub(super) const SNAPSHOTS: &str = "snapshots";
/// Holds a directory for each tenant, with its templates and uploads.
pub(super) const TENANTS: &str = "tenants";
/// Holds a directory for each template, and in that the snapshot of its booted guest for each size.
pub(super) const TEMPLATE_SNAPSHOTS: &str = "templates";
/// Holds a directory for each tenant, with its volumes.
pub(super) const VOLUMES: &str = "volumes";
pub(super) const IMAGES: &str = "images";
pub(super) const SCRATCH: &str = "scratch";
pub(crate) const WORKERS: &str = "workers";

/// What `dir` holds, in order. A directory that cannot be read holds nothing.
pub(super) fn children(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

pub(super) fn grandchildren(dir: &Path) -> Vec<PathBuf> {
    children(dir).iter().flat_map(|child| children(child)).collect()
}

/// The directories of the tenants' template builds.
pub(super) fn builds(data_dir: &Path) -> Vec<PathBuf> {
    children(&data_dir.join(TENANTS)).iter().flat_map(|tenant| children(&tenant.join("builds"))).collect()
}

/// The directory of each snapshot that cannot be made again: those of sandboxes, of tenants, and of builds.
pub(super) fn irreplaceable_snapshots(data_dir: &Path) -> Vec<PathBuf> {
    [grandchildren(&data_dir.join(SANDBOXES)), children(&data_dir.join(SNAPSHOTS)), builds(data_dir)].concat()
}
