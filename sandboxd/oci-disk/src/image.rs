//! An image whose manifest has been read, and whose layers can be made into a disk.

use std::cell::Cell;
use std::fs::{File, Permissions};
use std::io::{self, BufReader, Read, Take};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::digest::{Digest, hex, sha256};
use crate::ext4::{Disk, MAX_CONTENT};
use crate::manifest::{self, ConfigFile};
use crate::store::{Blob, Parts, Store};
use crate::tree::Tree;
use crate::{About, Access, Config, Result, Source, decompress, layer, refuse};

const MAX_LAYERS: usize = 1000;
/// A layer up to this size shows its progress only when it is done.
const SMALL_LAYER: u64 = 8 << 20;

/// An image whose manifest has been read and checked. Its layers are fetched only for [`Self::write_disk`].
pub struct Image {
    store: Store,
    /// The bytes that must stay free on the host's disk.
    reserve: u64,
    id: [u8; 32],
    config: Config,
    layers: Vec<Layer>,
    manifest_digest: Option<String>,
}

/// What a registry says of a name that has been pulled before.
pub enum Update {
    /// The name means what it did.
    Unchanged,
    /// The registry's rate limit kept it from saying.
    RateLimited,
    /// What the name means now, which may be the same image.
    Found(Box<Image>),
}

struct Layer {
    blob: Blob,
    /// The digest of its decompressed bytes.
    diff_id: Digest,
}

/// Makes the disk of an image that has no layer.
pub fn write_empty_disk(file: &File) -> Result<()> {
    Disk::new(file)?.finish(&Tree::new(), Default::default()).about("cannot write the disk")
}

impl Image {
    /// Reads the manifest and the config for linux/amd64. Any thread may call it, and it blocks that thread.
    pub fn open(source: &Source, access: Access) -> Result<Self> {
        let reserve = access.reserve;
        let store = Store::open(&source.0, access)?;
        let parts = store.parts()?;
        Self::of_parts(store, parts, reserve)
    }

    /// Like [`Self::open`], but fetches no manifest if the name's still has `known_digest`.
    pub fn update(source: &Source, access: Access, known_digest: Option<&str>) -> Result<Update> {
        let reserve = access.reserve;
        let store = Store::open(&source.0, access)?;
        let registry = if let Store::Registry(registry) = &store { Some(registry) } else { None };
        // Whatever makes the HEAD fail, the GET will meet and report.
        if known_digest.is_some()
            && registry.and_then(|registry| registry.manifest_digest()).as_deref() == known_digest
        {
            return Ok(Update::Unchanged);
        }
        match store.parts() {
            Err(_) if registry.is_some_and(|registry| registry.is_rate_limited.get()) => {
                Ok(Update::RateLimited)
            }
            parts => Ok(Update::Found(Self::of_parts(store, parts?, reserve)?.into())),
        }
    }

    fn of_parts(store: Store, parts: Parts, reserve: u64) -> Result<Self> {
        let ConfigFile { platform, config, rootfs } = manifest::parse("its config", &parts.config)?;
        platform.check()?;
        let diff_ids = rootfs.diff_ids.unwrap_or_default();
        let listed = parts.layers.len();
        let expected = diff_ids.len();
        if listed != expected || listed > MAX_LAYERS {
            return refuse(format!(
                "it has {listed} layers and its config {expected}; the limit is {MAX_LAYERS}"
            ));
        }
        let mut layers = Vec::new();
        for (blob, diff_id) in parts.layers.into_iter().zip(diff_ids) {
            if matches!(blob, Blob::Addressed { size, .. } if size > MAX_CONTENT) {
                return refuse(format!("a layer is over the limit of {} GiB", MAX_CONTENT >> 30));
            }
            layers.push(Layer { blob, diff_id });
        }
        Ok(Self {
            store,
            reserve,
            id: sha256(&parts.config),
            config: config.unwrap_or_default(),
            layers,
            manifest_digest: parts.manifest_digest,
        })
    }

    /// What [`Self::update`] knows the image by; `None` unless it is from a registry.
    pub fn manifest_digest(&self) -> Option<&str> {
        self.manifest_digest.as_deref()
    }

    /// The digest of the image's config, in hex. It covers all of the image's content.
    pub fn id(&self) -> String {
        hex(&self.id)
    }

    /// How the image's commands run.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Makes a sparse 64 GiB ext4 image, which is the same for the same image. A failure leaves no file.
    pub fn write_disk(&self, path: &Path, progress: &dyn Fn(&str)) -> Result<()> {
        let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let draft = tempfile::NamedTempFile::new_in(dir).about(dir.display())?;
        let mut disk = Disk::new(draft.as_file())?;
        let mut tree = Tree::new();
        for (index, layer) in self.layers.iter().enumerate() {
            let monitor = Monitor {
                layer: format!("layer {} of {}", index + 1, self.layers.len()),
                progress,
                shown_tenths: Cell::new(None),
                output: draft.as_file(),
                reserve: self.reserve,
            };
            self.apply(layer, dir, &monitor, &mut tree, &mut disk).about(&monitor.layer)?;
        }
        disk.finish(&tree, self.id).about("cannot write the disk")?;
        draft.as_file().set_permissions(Permissions::from_mode(0o444))?;
        draft.as_file().sync_all().about(path.display())?;
        draft.persist(path).map_err(io::Error::from).about(path.display())?;
        Ok(())
    }

    fn apply(
        &self,
        layer: &Layer,
        scratch: &Path,
        monitor: &Monitor<'_>,
        tree: &mut Tree,
        disk: &mut Disk<'_>,
    ) -> Result<()> {
        let file =
            self.store.layer(&layer.blob, scratch, &|done, size| monitor.step("downloading", done, size))?;
        let size = file.limit();
        monitor.shown_tenths.set(None);
        let stored = BufReader::with_capacity(64 << 10, Unpacking { file, size, monitor });
        let mut archive = layer.diff_id.checking(decompress(stored, size)?);
        layer::apply(&mut archive, tree, disk)?;
        archive.finish()
    }
}

/// Shows one layer's progress, and stops the work when the host runs short of disk.
struct Monitor<'a> {
    layer: String,
    progress: &'a dyn Fn(&str),
    shown_tenths: Cell<Option<usize>>,
    output: &'a File,
    reserve: u64,
}

impl Monitor<'_> {
    fn step(&self, doing: &str, done: u64, size: u64) -> io::Result<()> {
        let tenths = usize::try_from(done.min(size) * 10 / size.max(1)).unwrap_or_default();
        let previous = self.shown_tenths.replace(Some(tenths));
        if previous != Some(tenths) && (size > SMALL_LAYER || tenths == 10) {
            let bar = "#".repeat(tenths);
            let megabytes = size.div_ceil(1_000_000);
            (self.progress)(&format!("{doing} {} [{bar:10}] {megabytes} MB", self.layer));
        }
        let stats = rustix::fs::fstatvfs(self.output)?;
        if stats.f_bavail.saturating_mul(stats.f_frsize) < self.reserve {
            return Err(io::Error::other("this host is short of disk"));
        }
        Ok(())
    }
}

/// Reads a layer's file, and tells the monitor of each read.
struct Unpacking<'a> {
    file: Take<File>,
    size: u64,
    monitor: &'a Monitor<'a>,
}

impl Read for Unpacking<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read(buffer)?;
        self.monitor.step("unpacking", self.size - self.file.limit(), self.size)?;
        Ok(length)
    }
}
