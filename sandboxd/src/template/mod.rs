//! What sandboxes are made from.

pub(crate) mod build;
pub(crate) mod builtin;
mod images;
mod servers;
pub(crate) mod shelf;
mod snapshots;
mod spec;
mod transfer;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use guest_kernel::Setup;
use snapshot::{Contents, Image};

use self::builtin::Builtin;
pub(crate) use self::spec::Spec;
use crate::error::Doing;
use crate::sandbox::Note;
use crate::{Cache, Error, Options, Snapshot, text};

/// A root disk and the kernel that boots it. No sandbox ever writes to it.
/// Keep it, or a clone, for many creates: it holds its snapshots open.
#[derive(Clone, Debug)]
pub struct Template(Arc<Files>);

#[derive(Debug)]
struct Files {
    cache: Cache,
    /// Names the folder of its snapshots.
    id: String,
    kernel: PathBuf,
    image: PathBuf,
    /// What a build's steps changed, as a snapshot of the disk alone.
    layers: Option<Snapshot>,
    spec: Spec,
    /// By vCPUs and memory. Each has its own lock, so that making one holds up no other size.
    snapshots: Mutex<BTreeMap<(u32, u32), Slot>>,
}

/// With whether it has served more than once.
type Slot = Arc<Mutex<Option<(Snapshot, bool)>>>;

enum Root {
    Image(PathBuf),
    Layers(Snapshot),
}

impl Template {
    fn new(cache: &Cache, id: String, root: Root, spec: Spec) -> Result<Self, Error> {
        let (image, layers) = match root {
            Root::Image(path) => (path, None),
            Root::Layers(layers) => (layers.dir().join(snapshot::image_name(0)), Some(layers)),
        };
        let (kernel, cache, snapshots) = (cache.kernel()?, cache.clone(), Mutex::default());
        Ok(Self(Arc::new(Files { cache, id, kernel, image, layers, spec, snapshots })))
    }

    pub(crate) fn find(cache: &Cache, name: &str) -> Result<Self, Error> {
        if name.contains('/') {
            let path = Path::new(name).canonicalize().on("find the image", name.as_ref())?;
            let id = text::hash(path.as_os_str().as_encoded_bytes());
            return Self::new(cache, id, Root::Image(path), Spec::default());
        }
        if let Some(builtin) = Builtin::called(name) {
            return builtin.template(cache);
        }
        let advice = "`sandboxd template ls` lists them, and --image takes a container image";
        cache.built(name)?.ok_or_else(|| Error::NotFound(format!("there is no template {name:?}; {advice}")))
    }

    /// The uncompressed kernel.
    pub fn kernel(&self) -> &Path {
        &self.0.kernel
    }

    /// The ext4 image of a built-in template or a container image. One that was built has layers, and no such file.
    pub fn disk(&self) -> Option<&Path> {
        self.0.layers.is_none().then(|| self.image())
    }

    /// What lies under its layers.
    pub(crate) fn image(&self) -> &Path {
        &self.0.image
    }

    pub(crate) fn id(&self) -> &str {
        &self.0.id
    }

    pub(crate) fn spec(&self) -> &Spec {
        &self.0.spec
    }

    pub(crate) fn vm_disk(&self, scratch_dir: &Path) -> vmm::Disk {
        match &self.0.layers {
            Some(layers) => vmm::Disk::stored(layers, scratch_dir),
            None => vmm::Disk::copy_on_write(self.image(), scratch_dir),
        }
    }

    /// The note of a guest that is about to boot, and what that guest must be told.
    pub(crate) fn outset(&self, options: &Options) -> (Note, Setup) {
        let layers = self.0.layers.iter().flat_map(|layers| &layers.contents().disks);
        let pieces = layers.flat_map(|disk| disk.changes.pieces(0..u64::MAX)).filter(|it| it.data.is_some());
        let added: u64 = pieces.map(|piece| piece.range.end - piece.range.start).sum();
        let note = Note {
            lists_hostname: self.spec().from_image,
            template_mib: added.div_ceil(1 << 20).try_into().unwrap_or(u32::MAX),
            ..Note::new(options.cpus, options.memory_mib)
        };
        (note, self.spec().setup())
    }

    /// Its disk, as the parent of a snapshot.
    fn contents(&self) -> Result<Contents, Error> {
        if let Some(layers) = &self.0.layers {
            return Ok(layers.contents().clone());
        }
        let image = File::open(self.image()).and_then(|file| Image::new(file, self.image()));
        Ok(Contents::blank(0, vec![image.on("read", self.image())?.into()]))
    }

    /// Changes whenever its disk or its spec does.
    fn fingerprint(&self) -> Result<String, Error> {
        let disk = match &self.0.layers {
            Some(layers) => layers.id(),
            None => {
                let file = fs::metadata(self.image()).on("find the image", self.image())?;
                format!("{:?}", (self.image(), file.len(), file.mtime(), file.mtime_nsec()))
            }
        };
        Ok(text::hash([disk.as_bytes(), &self.spec().encode()].concat()))
    }
}
