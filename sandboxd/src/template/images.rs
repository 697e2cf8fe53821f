//! Container images as templates. Each image is made into a disk once.
//!
//! `images/ID/` holds an image's disk and spec. `images/HASH.pulled` holds the ID that a registry last gave for the
//! name with that hash, and `images/HASH.manifest` what the registry knew that image by.

use std::fs;
use std::path::{Path, PathBuf};

use oci_disk::{Image, Source, Update};
use serde::{Deserialize, Serialize};

use super::{Root, Spec, Template};
use crate::error::Doing;
use crate::files::write_private;
use crate::{Cache, Error, text};

const DISK: &str = "disk.ext4";
const SPEC: &str = "spec.json";
const QUOTED_LINES: usize = 5;
const MANIFEST_EXTENSION: &str = "manifest";
const MANIFEST_VERSION: u32 = 1;

/// Stored as JSON. One that cannot be used only costs a request.
#[derive(Serialize, Deserialize)]
struct KnownManifest {
    version: u32,
    digest: String,
    /// The id of the image that it led to.
    image: String,
}

impl Cache {
    /// Makes a template of a container image: a name in a registry, `oci:DIR[:TAG]`, or the path of a
    /// `docker save` archive. A name that has been pulled before is not looked up again.
    pub fn image(&self, reference: &str) -> Result<Template, Error> {
        self.pull(reference, false)
    }

    /// With `fresh`, the registry is asked even for a name that has been pulled before.
    pub(crate) fn pull(&self, reference: &str, fresh: bool) -> Result<Template, Error> {
        let source: Source = reference.parse().map_err(|error| unusable(reference, &error))?;
        let access = self.registries.clone();
        let Some(id) = self.already_pulled(reference) else {
            let image = Image::open(&source, access).map_err(|error| unusable(reference, &error))?;
            return self.store_image(&image, &source, reference);
        };
        if !fresh {
            return self.open_image(id);
        }
        let known_digest = self.known_digest(&source, &id);
        match Image::update(&source, access, known_digest.as_deref())
            .map_err(|error| unusable(reference, &error))?
        {
            Update::Found(image) => return self.store_image(&image, &source, reference),
            Update::RateLimited => {
                self.report(&format!(
                    "{}: the registry's rate limit is reached, so the image pulled before is used",
                    reference.trim()
                ));
            }
            Update::Unchanged => {}
        }
        self.open_image(id)
    }

    fn store_image(&self, image: &Image, source: &Source, reference: &str) -> Result<Template, Error> {
        // The kernel is built after the download.
        super::builtin::packages::check(self, &[], false)?;
        self.once(self.images_dir().join(image.id()), |work| self.unpack_image(image, reference, work))?;
        if let Some(path) = self.pull_record(source)
            && let Some(digest) = image.manifest_digest()
        {
            write_private(&path, image.id().as_bytes())?;
            let known = KnownManifest { version: MANIFEST_VERSION, digest: digest.into(), image: image.id() };
            let json = serde_json::to_vec(&known).expect("plain data always encodes");
            write_private(&path.with_extension(MANIFEST_EXTENSION), &json)?;
        }
        self.open_image(image.id())
    }

    /// The digest of the manifest by which `source` led to the image `id`.
    fn known_digest(&self, source: &Source, id: &str) -> Option<String> {
        let json = fs::read(self.pull_record(source)?.with_extension(MANIFEST_EXTENSION)).ok()?;
        let known: KnownManifest = serde_json::from_slice(&json).ok()?;
        (known.version == MANIFEST_VERSION && known.image == id).then_some(known.digest)
    }

    /// The image with no file, which a Dockerfile calls `scratch`.
    #[cfg(feature = "cli")]
    pub(crate) fn scratch(&self) -> Result<Template, Error> {
        const ID: &str = "scratch";
        self.once(self.images_dir().join(ID), |work| {
            let dir = work.join("image");
            fs::create_dir(&dir).on("create", &dir)?;
            let disk = fs::File::create(dir.join(DISK)).on("write in", &dir)?;
            oci_disk::write_empty_disk(&disk).map_err(|error| unusable(ID, &error))?;
            disk.sync_all().on("write in", &dir)?;
            write_private(&dir.join(SPEC), &Spec::from(&oci_disk::Config::default()).encode())?;
            Ok(dir)
        })?;
        self.open_image(ID.into())
    }

    /// The file that holds the id of a registry's image.
    fn pull_record(&self, source: &Source) -> Option<PathBuf> {
        Some(self.images_dir().join(text::hash(source.remote_name()?) + ".pulled"))
    }

    /// The id of a registry's image, if it is here.
    pub(crate) fn already_pulled(&self, reference: &str) -> Option<String> {
        let id = fs::read_to_string(self.pull_record(&reference.parse().ok()?)?).ok()?;
        self.images_dir().join(&id).join(DISK).exists().then_some(id)
    }

    pub(crate) fn images_dir(&self) -> PathBuf {
        self.catalog_dir.join("images")
    }

    /// Writes the image's disk and spec to a new directory in `work`, and returns that directory.
    fn unpack_image(&self, image: &Image, reference: &str, work: &Path) -> Result<PathBuf, Error> {
        let dir = work.join("image");
        fs::create_dir(&dir).on("create", &dir)?;
        let progress = |line: &str| self.report(&format!("{}: {line}", reference.trim()));
        image.write_disk(&dir.join(DISK), &progress).map_err(|error| unusable(reference, &error))?;
        write_private(&dir.join(SPEC), &Spec::from(image.config()).encode())?;
        Ok(dir)
    }

    pub(crate) fn open_image(&self, id: String) -> Result<Template, Error> {
        let dir = self.images_dir().join(&id);
        let spec_path = dir.join(SPEC);
        let spec = Spec::decode(&fs::read(&spec_path).on("read", &spec_path)?)?;
        Template::new(self, id, Root::Image(dir.join(DISK)), spec)
    }
}

fn unusable(reference: &str, error: &oci_disk::Error) -> Error {
    let message = format!("cannot use the image {}: {error}", reference.trim());
    Error::Image(text::last_lines(&message, QUOTED_LINES))
}
