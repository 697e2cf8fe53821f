//! Templates: what sandboxes are made from.
//!
//! This module is built on `cache` and `sandbox`, and neither of those imports it. So the methods of [`Cache`] and
//! of `Sandbox` that deal with templates are here.

pub(crate) mod build;
pub(crate) mod builtin;
mod commands;
mod create;
mod images;
pub(crate) mod names;
mod reboot;
mod resident;
mod servers;
mod snapshots;
mod spec;
mod store;
#[cfg(feature = "cli")]
mod transfer;
mod warm_up;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[cfg(feature = "cli")]
use snapshot::{Contents, Image};

use self::builtin::Builtin;
use self::snapshots::OpenSnapshots;
pub(crate) use self::spec::{Limits, Spec};
use crate::error::Doing;
use crate::sandbox::{Boot, Metadata};
use crate::{Cache, Error, Options, Snapshot, text};

/// A root disk and the kernel that boots it. No sandbox ever writes to the disk.
///
/// Keep a `Template`, or a clone, for many creates, because it holds its snapshots open.
#[derive(Clone, Debug)]
pub struct Template {
    inner: Arc<Inner>,
}

#[derive(Debug)]
struct Inner {
    cache: Cache,
    /// The name of the directory of the template's snapshots.
    id: String,
    kernel: PathBuf,
    image: PathBuf,
    /// What a build's steps changed, as a snapshot of the disk alone.
    layers: Option<Snapshot>,
    spec: Spec,
    snapshots: OpenSnapshots,
}

/// Where a template's root disk is.
enum Root {
    Image(PathBuf),
    Layers(Snapshot),
}

impl Cache {
    /// Finds a template by its name. A name with a `/` is the path of an ext4 image.
    ///
    /// The kernel and the built-in templates, such as `base`, are built on first use, which takes minutes.
    pub fn template(&self, name: &str) -> Result<Template, Error> {
        if name.contains('/') {
            let path = Path::new(name).canonicalize().on("find the image", name.as_ref())?;
            let id = text::hash(path.as_os_str().as_encoded_bytes());
            return Template::new(self, id, Root::Image(path), Spec::default());
        }
        if let Some(builtin) = Builtin::reserving(name) {
            return builtin.template(self);
        }
        if let Some(built) = self.built(name)? {
            return Ok(built);
        }
        let advice = "`sandboxd template ls` lists them, and --image takes a container image";
        let unknown = || Error::NotFound(format!("there is no template {name:?}; {advice}"));
        Builtin::called(name).ok_or_else(unknown)?.template(self)
    }
}

impl Template {
    fn new(cache: &Cache, id: String, root: Root, spec: Spec) -> Result<Self, Error> {
        let image = match &root {
            Root::Image(path) => path.clone(),
            Root::Layers(layers) => layers.dir().join(snapshot::image_name(0)),
        };
        let layers = match root {
            Root::Image(_) => None,
            Root::Layers(layers) => Some(layers),
        };
        let inner = Inner {
            cache: cache.clone(),
            id,
            kernel: cache.kernel()?,
            image,
            layers,
            spec,
            snapshots: OpenSnapshots::default(),
        };
        Ok(Self { inner: Arc::new(inner) })
    }

    /// A template with the same disk and another spec.
    fn with_spec(&self, spec: Spec) -> Result<Self, Error> {
        let root = match self.layers() {
            Some(layers) => Root::Layers(layers.clone()),
            None => Root::Image(self.image().into()),
        };
        Self::new(self.cache(), self.id().into(), root, spec)
    }

    /// The uncompressed kernel.
    pub fn kernel(&self) -> &Path {
        &self.inner.kernel
    }

    /// The ext4 image of a built-in template or of a container image. `None` for a template that was built from
    /// steps, since its disk is a stack of layers.
    pub fn disk(&self) -> Option<&Path> {
        self.layers().is_none().then(|| self.image())
    }

    /// The ext4 image, without any layers that lie over it.
    pub(crate) fn image(&self) -> &Path {
        &self.inner.image
    }

    pub(crate) fn id(&self) -> &str {
        &self.inner.id
    }

    pub(crate) fn spec(&self) -> &Spec {
        &self.inner.spec
    }

    fn cache(&self) -> &Cache {
        &self.inner.cache
    }

    fn layers(&self) -> Option<&Snapshot> {
        self.inner.layers.as_ref()
    }

    fn prepare_boot(&self, options: &Options) -> Boot<'_> {
        let disk = match self.layers() {
            Some(layers) => vmm::Disk::stored(layers, &options.scratch_dir),
            None => vmm::Disk::copy_on_write(self.image(), &options.scratch_dir),
        };
        let metadata = Metadata {
            lists_hostname: self.spec().from_image,
            template_mib: self.layers_mib(),
            startup: self.spec().startup(),
            ..Metadata::new(options.size())
        };
        Boot { kernel: self.kernel(), disk, metadata, setup: self.spec().setup() }
    }

    /// How much data the build's steps added to the image.
    fn layers_mib(&self) -> u32 {
        let Some(layers) = self.layers() else {
            return 0;
        };
        let pieces = layers.contents().disks.iter().flat_map(|disk| disk.changes.pieces(0..u64::MAX));
        let with_data = pieces.filter(|piece| piece.data.is_some());
        let bytes: u64 = with_data.map(|piece| piece.range.end - piece.range.start).sum();
        bytes.div_ceil(1 << 20).try_into().unwrap_or(u32::MAX)
    }

    /// The template's disk, in the form that a snapshot can build on.
    #[cfg(feature = "cli")]
    fn contents(&self) -> Result<Contents, Error> {
        if let Some(layers) = self.layers() {
            return Ok(layers.contents().clone());
        }
        let file = fs::File::open(self.image()).on("read", self.image())?;
        let image = Image::new(file, self.image()).on("read", self.image())?;
        Ok(Contents::blank(0, vec![image.into()]))
    }

    /// A hash that changes whenever the template's disk or spec does.
    fn fingerprint(&self) -> Result<String, Error> {
        let disk = match self.layers() {
            Some(layers) => layers.id(),
            None => {
                let file = fs::metadata(self.image()).on("find the image", self.image())?;
                format!("({:?}, {}, {}, {})", self.image(), file.len(), file.mtime(), file.mtime_nsec())
            }
        };
        Ok(text::hash([disk.as_bytes(), &self.spec().encode()].concat()))
    }
}
