//! Container images as templates. Each is made into a disk once.

use std::fs;

use oci_disk::{Image, Source};

use super::{Root, Spec, Template};
use crate::error::Doing;
use crate::files::write_private;
use crate::{Cache, Error, text};

const DISK: &str = "disk.ext4";
const SPEC: &str = "spec.json";

impl Cache {
    /// With `fresh`, a registry is asked what the name means now.
    pub(crate) fn pull(&self, reference: &str, fresh: bool) -> Result<Template, Error> {
        let blame = |error: oci_disk::Error| {
            Error::Image(text::last_lines(&format!("cannot use the image {}: {error}", reference.trim()), 5))
        };
        let source: Source = reference.parse().map_err(blame)?;
        let images = self.shelf.join("images");
        let last_pull = source.remote_name().map(|name| images.join(text::hash(name) + ".pulled"));
        let known = last_pull.as_ref().filter(|_| !fresh).and_then(|path| fs::read_to_string(path).ok());
        let id = match known.filter(|id| images.join(id).join(DISK).exists()) {
            Some(id) => id,
            None => {
                let image = Image::open(&source, self.registries.clone()).map_err(blame)?;
                self.once(images.join(image.id()), |work| {
                    let (dir, spec) = (work.join("image"), Spec::from(image.config()));
                    fs::create_dir(&dir).on("create", &dir)?;
                    let progress = |line: &str| self.report(&format!("{}: {line}", reference.trim()));
                    image.write_disk(&dir.join(DISK), &progress).map_err(blame)?;
                    write_private(&dir.join(SPEC), &spec.encode()).map(|()| dir)
                })?;
                last_pull.map_or(Ok(()), |path| write_private(&path, image.id().as_bytes()))?;
                image.id()
            }
        };
        let dir = images.join(&id);
        let spec = Spec::decode(&fs::read(dir.join(SPEC)).on("read", &dir.join(SPEC))?)?;
        Template::new(self, id, Root::Image(dir.join(DISK)), spec)
    }
}
