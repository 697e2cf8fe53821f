//! Templates as single files, for hosts that can reach nothing.

use std::fs;
use std::io::{BufRead, Write};

use parcel::{Bundle, Source};
use serde::{Deserialize, Serialize};

use super::build::new_id;
use super::builtin::Builtin;
use super::shelf::Name;
use crate::error::Doing;
use crate::{Cache, Error, Snapshot};

const DISK: &str = "disk";

/// A field that is added needs a default.
#[derive(Serialize, Deserialize)]
struct Note {
    /// `NAME[:TAG]`.
    template: String,
    /// Then it is one disk, and otherwise a build's folder.
    built_in: bool,
}

impl Cache {
    pub(crate) fn export(&self, typed: &str, out: &mut dyn Write) -> Result<(), Error> {
        let Name { name, tag } = Name::parse(typed)?;
        let name = tag.map_or(name.clone(), |tag| format!("{name}:{tag}"));
        let template = self.template(&name)?;
        let sources = match &template.0.layers {
            Some(build) => parcel::open_folder(build.dir()),
            None => Source::open(DISK, template.image()).map(|disk| vec![disk]),
        };
        let note = Note { template: name, built_in: template.0.layers.is_none() };
        sources.and_then(|sources| parcel::write_bundle(out, note, sources)).doing("export the template")
    }

    /// Replaces any template of its name, which it returns. Sandboxes made from the old one go on.
    pub(crate) fn import(&self, from: impl BufRead, rename: Option<&str>) -> Result<String, Error> {
        let bundle = Bundle::<_, Note>::open(from).doing("import the template")?;
        let Note { template, built_in } = bundle.note();
        let typed = rename.unwrap_or(template).trim().to_ascii_lowercase();
        if *built_in {
            let unknown = || {
                Error::Invalid(format!(
                    "the file holds the built-in template {template:?}, which must keep its name"
                ))
            };
            let builtin = Builtin::called(template)
                .filter(|it| typed.starts_with(it.name) && Builtin::called(&typed).is_some())
                .ok_or_else(unknown)?;
            let path = builtin.imported_path(self);
            let parent = path.parent().unwrap_or(self.dir());
            let work = fs::create_dir_all(parent)
                .and_then(|()| tempfile::tempdir_in(parent))
                .on("write in", parent)?;
            let dir = work.path().join("files");
            bundle
                .unpack(&dir)
                .and_then(|()| fs::rename(dir.join(DISK), &path))
                .doing("import the template")?;
            return Ok(builtin.name.into());
        }
        let ((name, tags), id, no_pruning) =
            (Name::with_tags(&typed, &[])?, new_id(), self.lock_file("work")?);
        no_pruning.lock_shared().on("lock", &self.shelf)?;
        bundle.unpack(&self.build_dir(&id)).doing("import the template")?;
        let finish = || {
            super::Spec::decode(Snapshot::open(self.build_dir(&id))?.note())?;
            self.retag(&name, &tags, Some(&id))
        };
        finish().inspect_err(|_| self.discard(&id)).map(|()| typed)
    }
}
