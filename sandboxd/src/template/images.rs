//! Container images as templates. Each image is made into a disk once.
//!
//! `images/ID/` holds an image's disk and spec. `images/HASH.pulled` holds the ID that a registry last gave for the
//! name with that hash.

use std::fs;
use std::path::{Path, PathBuf};

use oci_disk::{Image, Source};

use super::{Root, Spec, Template};
use crate::error::Doing;
use crate::files::write_private;
use crate::{Cache, Error, text};

const DISK: &str = "disk.ext4";
const SPEC: &str = "spec.json";
const QUOTED_LINES: usize = 5;

impl Cache {
    /// Makes a template of a container image: a name in a registry, `oci:DIR[:TAG]`, or the path of a
    /// `docker save` archive. A name that has been pulled before is not looked up again.
    pub fn image(&self, reference: &str) -> Result<Template, Error> {
        self.pull(reference, false)
    }

    /// With `fresh`, the registry is asked even for a name that has been pulled before.
    pub(crate) fn pull(&self, reference: &str, fresh: bool) -> Result<Template, Error> {
        let source: Source = reference.parse().map_err(|error| unusable(reference, &error))?;
        if !fresh && let Some(id) = self.already_pulled(reference) {
            return self.open_image(id);
        }
        let image =
            Image::open(&source, self.registries.clone()).map_err(|error| unusable(reference, &error))?;
        self.once(self.images_dir().join(image.id()), |work| self.unpack_image(&image, reference, work))?;
        if let Some(path) = self.pull_record(&source) {
            write_private(&path, image.id().as_bytes())?;
        }
        self.open_image(image.id())
    }

    /// The image with no file, which a Dockerfile calls `scratch`.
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
