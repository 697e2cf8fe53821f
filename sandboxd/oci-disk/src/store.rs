//! Fetches an image's manifest, config and layers, from a registry or from this machine's files.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Take};
use std::path::Path;

use crate::archive::Files;
use crate::digest::{Digest, hex, sha256};
use crate::manifest::{self, Descriptor, Manifest, Saved, choose_platform, choose_tagged, read_document};
use crate::registry::{Endpoint, Registry};
use crate::source::Place;
use crate::{About, Access, Result, refuse};

const MAX_NESTED_INDEXES: usize = 8;

pub(crate) enum Store {
    Registry(Box<Registry>),
    Local { files: Files, tag: Option<String> },
}

/// A layer as it is stored, perhaps compressed.
pub(crate) enum Blob {
    Addressed {
        digest: Digest,
        size: u64,
    },
    /// In `docker save`'s older form, layers have only names.
    Named(String),
}

/// What the manifest for linux/amd64 leads to.
pub(crate) struct Parts {
    pub config: Vec<u8>,
    pub layers: Vec<Blob>,
    /// The digest of the manifest that a registry has for the image's name.
    pub manifest_digest: Option<String>,
}

impl Store {
    pub(crate) fn open(place: &Place, access: Access) -> Result<Self> {
        match place {
            Place::Registry(reference) => Ok(Self::Registry(Registry::new(reference, access)?.into())),
            Place::Local { path, tag } => Ok(Self::Local { files: Files::open(path)?, tag: tag.clone() }),
        }
    }

    pub(crate) fn parts(&self) -> Result<Parts> {
        match self {
            Self::Registry(registry) => {
                let bytes = match registry.reference.digest() {
                    Some(digest) => self.document(Endpoint::Manifests, &digest.to_owned().try_into()?)?,
                    None => registry.document(Endpoint::Manifests, registry.manifest_name())?,
                };
                let parts = self.follow_indexes(manifest::parse("its manifest", &bytes)?)?;
                Ok(Parts { manifest_digest: Some(format!("sha256:{}", hex(&sha256(&bytes)))), ..parts })
            }
            Self::Local { files, tag } if files.has("manifest.json") => saved_parts(files, tag.as_deref()),
            Self::Local { files, tag } => {
                let file =
                    files.read("index.json").about("it is neither an OCI layout nor from `docker save`")?;
                let mut index: Manifest = manifest::parse("index.json", &read_document(file)?)?;
                let all = index.manifests.unwrap_or_default();
                index.manifests = Some(choose_tagged(all, tag.as_deref(), Descriptor::names)?);
                self.follow_indexes(index)
            }
        }
    }

    fn follow_indexes(&self, mut manifest: Manifest) -> Result<Parts> {
        for _ in 0..MAX_NESTED_INDEXES {
            let Some(choices) = &manifest.manifests else { break };
            let bytes = self.document(Endpoint::Manifests, &choose_platform(choices)?.digest)?;
            manifest = manifest::parse("its manifest", &bytes)?;
        }
        let Some(config) = manifest.config else { return refuse("its manifest is of no known kind") };
        let config = self.document(Endpoint::Blobs, &config.digest)?;
        let mut layers = Vec::new();
        for layer in manifest.layers.unwrap_or_default() {
            layers.push(Blob::Addressed { digest: layer.digest, size: layer.size });
        }
        Ok(Parts { config, layers, manifest_digest: None })
    }

    /// Fetches a manifest or a config, and checks its digest.
    fn document(&self, endpoint: Endpoint, digest: &Digest) -> Result<Vec<u8>> {
        let bytes = match self {
            Self::Registry(registry) => registry.document(endpoint, &digest.to_string())?,
            Self::Local { files, .. } => read_document(files.read(&digest.path())?)?,
        };
        digest.checking(&bytes[..]).finish()?;
        Ok(bytes)
    }

    /// Opens a layer, whose digest is checked before anything parses it.
    ///
    /// A download goes to a nameless file in `scratch`, and tells `progress` the bytes done and the total.
    pub(crate) fn layer(
        &self,
        blob: &Blob,
        scratch: &Path,
        progress: &dyn Fn(u64, u64) -> io::Result<()>,
    ) -> Result<Take<File>> {
        match (self, blob) {
            (Self::Local { files, .. }, Blob::Named(name)) => files.read(name),
            (Self::Local { files, .. }, Blob::Addressed { digest, .. }) => {
                check_and_rewind(files.read(&digest.path())?, digest)
            }
            (Self::Registry(registry), Blob::Addressed { digest, size }) => {
                let mut file = tempfile::tempfile_in(scratch)?;
                registry.download(digest, *size, &file, &|done| progress(done, *size))?;
                file.rewind()?;
                check_and_rewind(file.take(*size), digest)
            }
            (Self::Registry(_), Blob::Named(_)) => refuse("a registry's layers have digests"),
        }
    }
}

/// Reads the manifest.json that `docker save` writes.
fn saved_parts(files: &Files, tag: Option<&str>) -> Result<Parts> {
    let all = manifest::parse("manifest.json", &read_document(files.read("manifest.json")?)?)?;
    let mut tagged = choose_tagged(all, tag, |image: &Saved| image.repo_tags.clone().unwrap_or_default())?;
    let image = tagged.remove(0);
    let config = read_document(files.read(&image.config)?)?;
    // The config's file is named after its digest.
    let hex = image.config.trim_end_matches(".json").rsplit(['/', ':']).next().unwrap_or_default();
    if let Ok(digest) = Digest::try_from(format!("sha256:{hex}")) {
        digest.checking(&config[..]).finish()?;
    }
    let layers = image.layers.unwrap_or_default().into_iter().map(Blob::Named).collect();
    Ok(Parts { config, layers, manifest_digest: None })
}

fn check_and_rewind(mut file: Take<File>, digest: &Digest) -> Result<Take<File>> {
    let start = file.get_mut().stream_position()?;
    let size = file.limit();
    digest.checking(&mut file).finish()?;
    let mut file = file.into_inner();
    file.seek(SeekFrom::Start(start))?;
    Ok(file.take(size))
}
