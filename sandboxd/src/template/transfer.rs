//! Exports and imports templates as single files, for hosts that have no network.

use std::fs;
use std::io::{BufRead, Write};

use parcel::{Bundle, SourceFile};
use serde::{Deserialize, Serialize};

use super::Spec;
use super::build::new_id;
use super::builtin::Builtin;
use super::names::Name;
use crate::error::Doing;
use crate::{Cache, Error, Snapshot};

/// The name of a built-in template's only file in a bundle.
const DISK: &str = "disk";

/// What a bundle says of its template. Stored as JSON. A field that is added needs a default.
#[derive(Serialize, Deserialize)]
struct Metadata {
    /// `NAME[:TAG]`.
    template: String,
    /// A built-in template's bundle holds one disk. Any other bundle holds a build's directory.
    built_in: bool,
}

impl Cache {
    pub(crate) fn export(&self, typed: &str, out: &mut dyn Write) -> Result<(), Error> {
        let name = match Name::parse(typed)? {
            Name { name, tag: Some(tag) } => format!("{name}:{tag}"),
            Name { name, tag: None } => name,
        };
        let template = self.template(&name)?;
        let sources = match template.layers() {
            Some(build) => parcel::open_folder(build.dir()),
            None => SourceFile::open(DISK, template.image()).map(|disk| vec![disk]),
        };
        let sources = sources.doing("export the template")?;
        let metadata = Metadata { template: name, built_in: template.layers().is_none() };
        parcel::write_bundle(out, metadata, sources).doing("export the template")
    }

    /// Returns the imported template's name. Any template of that name is replaced, and its sandboxes continue.
    pub(crate) fn import(&self, from: impl BufRead, rename: Option<&str>) -> Result<String, Error> {
        let bundle = Bundle::<_, Metadata>::open(from).doing("import the template")?;
        let typed = rename.unwrap_or(&bundle.metadata().template).trim().to_ascii_lowercase();
        if bundle.metadata().built_in {
            return self.import_builtin(bundle, &typed);
        }
        self.import_build(bundle, &typed)?;
        Ok(typed)
    }

    fn import_builtin(&self, bundle: Bundle<impl BufRead, Metadata>, typed: &str) -> Result<String, Error> {
        let exported = &bundle.metadata().template;
        let keeps_name =
            |builtin: &Builtin| Builtin::called(typed).is_some_and(|new| new.name == builtin.name);
        let Some(builtin) = Builtin::called(exported).filter(keeps_name) else {
            return Err(Error::Invalid(format!(
                "the file holds the built-in template {exported:?}, which must keep its name"
            )));
        };
        let path = builtin.imported_path(self);
        let parent = path.parent().unwrap_or(self.dir());
        fs::create_dir_all(parent).on("write in", parent)?;
        let work = tempfile::tempdir_in(parent).on("write in", parent)?;
        let unpacked = work.path().join("files");
        bundle.unpack(&unpacked).doing("import the template")?;
        fs::rename(unpacked.join(DISK), &path).doing("import the template")?;
        Ok(builtin.name.into())
    }

    fn import_build(&self, bundle: Bundle<impl BufRead, Metadata>, typed: &str) -> Result<(), Error> {
        let (name, tags) = Name::with_tags(typed, &[])?;
        let id = new_id();
        let _prune_guard = self.block_pruning()?;
        bundle.unpack(&self.build_dir(&id)).doing("import the template")?;
        let check_and_tag = || {
            Spec::decode(Snapshot::open(self.build_dir(&id))?.note())?;
            self.retag(&name, &tags, Some(&id))
        };
        check_and_tag().inspect_err(|_| self.remove_build(&id))
    }
}
