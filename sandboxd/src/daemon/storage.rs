//! Measures the files that count against a tenant's storage quota.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use snapshot::FileId;

use super::admission::StorageMeter;
use super::catalog::Catalog;
use super::layout::{self, children};
use super::lifecycle::Sandboxes;
use super::volumes::Volumes;
use crate::lock;
use crate::template::builtin;

/// A measurement that took longer than this is reused, for [`REUSE_FACTOR`] times as long as it took.
const SLOW: Duration = Duration::from_millis(100);
const REUSE_FACTOR: u32 = 10;

struct Measurement {
    bytes: u64,
    expires: Instant,
}

pub(super) struct Storage {
    data_dir: PathBuf,
    sandboxes: Sandboxes,
    catalog: Arc<Catalog>,
    volumes: Arc<Volumes>,
    /// By tenant.
    slow_measurements: Mutex<BTreeMap<String, Measurement>>,
}

impl Storage {
    pub(super) fn new(
        data_dir: &Path,
        sandboxes: Sandboxes,
        catalog: Arc<Catalog>,
        volumes: Arc<Volumes>,
    ) -> Arc<Self> {
        Arc::new(Self {
            data_dir: data_dir.into(),
            sandboxes,
            catalog,
            volumes,
            slow_measurements: Mutex::default(),
        })
    }

    fn measure(&self, tenant: &str) -> u64 {
        let template_snapshots = self.data_dir.join(layout::TEMPLATE_SNAPSHOTS);
        let mut files = Files::default();
        // All tenants share the layers of the built-in templates.
        for builtin in builtin::ALL {
            files.add(&template_snapshots.join(builtin.name));
        }
        let shared_bytes = files.bytes;

        let own = self.data_dir.join(layout::TENANTS).join(tenant);
        files.add(&own);
        for build in children(&own.join("builds")) {
            files.add(&template_snapshots.join(build.file_name().unwrap_or_default()));
        }
        for record in self.sandboxes.all().iter().filter(|record| record.tenant == tenant) {
            files.add(&self.data_dir.join(layout::SANDBOXES).join(&record.id));
        }
        for record in self.catalog.snapshots.of_tenant(tenant) {
            files.add(&self.catalog.snapshots.dir_of(&record.id));
        }
        (files.bytes - shared_bytes).saturating_add(self.volumes.bytes_of(tenant))
    }
}

impl StorageMeter for Storage {
    fn stored_mib(&self, tenant: &str) -> u64 {
        let start = Instant::now();
        if let Some(last) = lock(&self.slow_measurements).get(tenant).filter(|last| last.expires > start) {
            return last.bytes.div_ceil(1 << 20);
        }
        let bytes = self.measure(tenant);
        if start.elapsed() > SLOW {
            let expires = Instant::now() + start.elapsed() * REUSE_FACTOR;
            lock(&self.slow_measurements).insert(tenant.into(), Measurement { bytes, expires });
        }
        bytes.div_ceil(1 << 20)
    }

    fn count_as_stored(&self, tenant: &str, bytes: u64) {
        if let Some(last) = lock(&self.slow_measurements).get_mut(tenant) {
            last.bytes = last.bytes.saturating_add(bytes);
        }
    }
}

/// Adds up the space that files take. A file with several links counts once.
#[derive(Default)]
struct Files {
    seen: BTreeSet<FileId>,
    bytes: u64,
}

impl Files {
    fn add(&mut self, path: &Path) {
        let Ok(metadata) = path.symlink_metadata() else { return };
        if metadata.is_dir() {
            for child in children(path) {
                self.add(&child);
            }
            return;
        }
        // A snapshot's image is the operator's, or else counts in the tenant's own directory of images.
        if !path.ends_with(snapshot::image_name(0)) && self.seen.insert(FileId::from(&metadata)) {
            self.bytes += metadata.blocks() * 512;
        }
    }
}
