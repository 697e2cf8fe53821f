//! An image whose manifest has been read, and whose layers can be made into a disk.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Take};
use std::path::Path;

use crate::archive::Files;
use crate::digest::{Digest, sha256};
use crate::ext4::{Disk, MAX_CONTENT};
use crate::manifest::{self, Description, Manifest, Saved, choose_platform, choose_tagged, read_document};
use crate::registry::Registry;
use crate::source::Place;
use crate::tree::Tree;
use crate::{About, Access, Config, Result, Source, layer, refuse};

const MAX_LAYERS: usize = 1000;
const MAX_NESTED_INDEXES: usize = 8;

/// An image whose manifest has been read and checked. Its layers are fetched only for [`Self::write_disk`].
pub struct Image {
    store: Store,
    reserve: u64,
    id: [u8; 32],
    config: Config,
    /// Each with the digest of its decompressed bytes.
    layers: Vec<(Blob, Digest)>,
}

enum Store {
    Registry(Box<Registry>),
    Local(Files),
}

enum Blob {
    Addressed {
        digest: Digest,
        size: u64,
    },
    /// In `docker save`'s older form, layers have only names.
    Named(String),
}

impl Store {
    fn document(&self, kind: &str, digest: &Digest) -> Result<Vec<u8>> {
        let bytes = match self {
            Self::Registry(registry) => registry.document(kind, &digest.to_string())?,
            Self::Local(files) => read_document(files.read(&digest.path())?)?,
        };
        digest.checking(&bytes[..]).finish().map(|()| bytes)
    }

    /// Follows indexes down to our platform's config and layers.
    fn descend(&self, mut manifest: Manifest) -> Result<(Vec<u8>, Vec<Blob>)> {
        for _ in 0..MAX_NESTED_INDEXES {
            let Some(choices) = manifest.manifests else { break };
            let bytes = self.document("manifests", &choose_platform(choices)?.digest)?;
            manifest = manifest::parse("its manifest", &bytes)?;
        }
        let Some(config) = manifest.config else { return refuse("its manifest is of no known kind") };
        let layers = manifest.layers.into_iter().flatten();
        let layers = layers.map(|layer| Blob::Addressed { digest: layer.digest, size: layer.size });
        Ok((self.document("blobs", &config.digest)?, layers.collect()))
    }

    fn find(&self, place: &Place) -> Result<(Vec<u8>, Vec<Blob>)> {
        let tag = if let Place::Local(_, tag) = place { tag.as_deref() } else { None };
        match self {
            Self::Registry(registry) => {
                let bytes = match registry.reference.digest() {
                    Some(digest) => self.document("manifests", &digest.to_owned().try_into()?)?,
                    None => registry.document("manifests", registry.reference.tag().unwrap_or("latest"))?,
                };
                self.descend(manifest::parse("its manifest", &bytes)?)
            }
            Self::Local(files) if files.has("manifest.json") => {
                let all = manifest::parse("manifest.json", &read_document(files.read("manifest.json")?)?)?;
                let saved =
                    choose_tagged(all, tag, |it: &Saved| it.repo_tags.clone().unwrap_or_default())?.remove(0);
                let config = read_document(files.read(&saved.config)?)?;
                // Its name is its digest.
                let name =
                    saved.config.trim_end_matches(".json").rsplit(['/', ':']).next().unwrap_or_default();
                if let Ok(digest) = Digest::try_from(format!("sha256:{name}")) {
                    digest.checking(&config[..]).finish()?;
                }
                Ok((config, saved.layers.into_iter().flatten().map(Blob::Named).collect()))
            }
            Self::Local(files) => {
                let index =
                    files.read("index.json").about("it is neither an OCI layout nor from `docker save`")?;
                let index: Manifest = manifest::parse("index.json", &read_document(index)?)?;
                let tagged =
                    choose_tagged(index.manifests.unwrap_or_default(), tag, manifest::Descriptor::names)?;
                self.descend(Manifest { manifests: Some(tagged), ..index })
            }
        }
    }

    /// A download goes to a nameless file in `scratch`. Its digest is checked before anything parses it.
    fn layer(
        &self,
        blob: &Blob,
        scratch: &Path,
        progress: &dyn Fn(&str, u64, u64) -> io::Result<()>,
    ) -> Result<Take<File>> {
        let (digest, mut file) = match (self, blob) {
            (Self::Local(files), Blob::Named(name)) => return files.read(name),
            (Self::Local(files), Blob::Addressed { digest, .. }) => (digest, files.read(&digest.path())?),
            (Self::Registry(registry), &Blob::Addressed { ref digest, size }) => {
                let mut file = tempfile::tempfile_in(scratch)?;
                registry.download(digest, size, &file, &|done| progress("downloading", done, size))?;
                (digest, file.rewind().map(|()| file.take(size))?)
            }
            (Self::Registry(_), Blob::Named(_)) => return refuse("a registry's layers have digests"),
        };
        let (start, size) = (file.get_mut().stream_position()?, file.limit());
        digest.checking(&mut file).finish()?;
        file.get_mut().seek(io::SeekFrom::Start(start))?;
        Ok(file.into_inner().take(size))
    }
}

impl Image {
    /// Reads the manifest and the config for linux/amd64.
    pub fn open(source: &Source, access: Access) -> Result<Self> {
        let reserve = access.reserve;
        let store = match &source.0 {
            Place::Registry(reference) => Store::Registry(Registry::new(reference.clone(), access)?.into()),
            Place::Local(path, _) => Store::Local(Files::open(path)?),
        };
        let (bytes, blobs) = store.find(&source.0)?;
        let Description { platform, config, rootfs } = manifest::parse("its config", &bytes)?;
        platform.check()?;
        let contents = rootfs.diff_ids.unwrap_or_default();
        if blobs.len() != contents.len() || blobs.len() > MAX_LAYERS {
            let (listed, expected) = (blobs.len(), contents.len());
            return refuse(format!(
                "it has {listed} layers and its config {expected}; the limit is {MAX_LAYERS}"
            ));
        }
        if blobs.iter().any(|blob| matches!(blob, Blob::Addressed { size, .. } if *size > MAX_CONTENT)) {
            return refuse(format!("a layer is over the limit of {} GiB", MAX_CONTENT >> 30));
        }
        let layers = blobs.into_iter().zip(contents).collect();
        Ok(Self { store, reserve, id: sha256(&bytes), config: config.unwrap_or_default(), layers })
    }

    /// The digest of its config, in hex, which covers all that is in it.
    pub fn id(&self) -> String {
        self.id.iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// How its commands run.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Makes a sparse 64 GiB ext4 image, which is the same for the same image. A failure leaves no file.
    pub fn write_disk(&self, path: &Path, progress: &dyn Fn(&str)) -> Result<()> {
        let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let file = tempfile::NamedTempFile::new_in(dir).about(dir.display())?;
        let (mut disk, mut tree) = (Disk::new(file.as_file())?, Tree::new());
        for (number, (blob, content)) in (1..).zip(&self.layers) {
            let name = format!("layer {number} of {}", self.layers.len());
            let shown = Cell::new(None);
            let show = |doing: &str, done: u64, size: u64| {
                let tenths = usize::try_from(done.min(size) * 10 / size.max(1)).unwrap_or_default();
                if shown.replace(Some(tenths)) != Some(tenths) && (size > 8 << 20 || tenths == 10) {
                    let (bar, megabytes) = ("#".repeat(tenths), size.div_ceil(1_000_000));
                    progress(&format!("{doing} {name} [{bar:10}] {megabytes} MB"));
                }
                let room = rustix::fs::fstatvfs(file.as_file())?;
                let has_room = room.f_bavail.saturating_mul(room.f_frsize) >= self.reserve;
                has_room.then_some(()).ok_or_else(|| io::Error::other("this host is short of disk"))
            };
            let mut apply = || {
                let file = self.store.layer(blob, dir, &show)?;
                let size = file.limit();
                shown.set(None);
                let watched = Watched(file, |left| show("unpacking", size - left, size));
                let mut plain =
                    content.checking(crate::decompress(BufReader::with_capacity(64 << 10, watched), size)?);
                layer::apply(&mut plain, &mut tree, &mut disk)?;
                plain.finish()
            };
            apply().about(&name)?;
        }
        disk.finish(&tree, self.id).about("cannot write the disk")?;
        file.as_file().set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o444))?;
        file.as_file().sync_all().and_then(|()| Ok(file.persist(path).map(drop)?)).about(path.display())
    }
}

/// Tells how much is left after each read.
struct Watched<F>(Take<File>, F);

impl<F: Fn(u64) -> io::Result<()>> Read for Watched<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).and_then(|length| self.1(self.0.limit()).map(|()| length))
    }
}
