//! Built templates, and the names that they go by.
//!
//! `builds/ID` is a snapshot of a disk, whose note is the spec. `names/NAME/TAG` holds an ID.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::builtin::Builtin;
use super::{Root, Spec, Template};
use crate::error::Doing;
use crate::files::{remove_all_but, write_private};
use crate::text::check_name;
use crate::{Cache, Error, Snapshot};

pub(crate) const DEFAULT_TAG: &str = "default";
const MAX_TAGS: usize = 1000;

/// `[TEAM/]NAME[:TAG]`, as it is stored.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Name {
    pub name: String,
    pub tag: Option<String>,
}

impl Name {
    pub(crate) fn parse(typed: &str) -> Result<Self, Error> {
        let typed = typed.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
        let (name, tag) = typed.split_once(':').map_or((&*typed, None), |(name, tag)| (name, Some(tag)));
        let tag = tag.map(|tag| check_name("a tag", tag).map(String::from)).transpose()?;
        Ok(Self { name: check_name("a template or a snapshot", name)?.into(), tag })
    }

    /// For a new template: its name, with each of `more` tags too.
    pub(crate) fn with_tags(typed: &str, more: &[String]) -> Result<(String, Vec<String>), Error> {
        let Self { name, tag } = Self::parse(typed)?;
        if Builtin::called(&name).is_some() {
            return Err(Error::Invalid(format!("{name} is the name of a built-in template")));
        }
        if more.len() > MAX_TAGS {
            return Err(Error::Invalid(format!("a template has at most {MAX_TAGS} tags")));
        }
        let more = more.iter().map(|tag| Ok(check_name("a tag", tag)?.to_ascii_lowercase()));
        let tags: Vec<_> = tag.map(Ok).into_iter().chain(more).collect::<Result<_, Error>>()?;
        Ok((name, if tags.is_empty() { vec![DEFAULT_TAG.into()] } else { tags }))
    }
}

pub(crate) struct Tagged {
    pub name: String,
    pub tag: String,
    pub build: String,
    /// In milliseconds since 1970.
    pub created: i64,
}

pub(crate) fn names_in(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries
        .filter_map(|it| it.file_name().into_string().ok())
        .filter(|it| !it.starts_with('.'))
        .collect();
    names.sort();
    names
}

impl Cache {
    pub(crate) fn build_dir(&self, id: &str) -> PathBuf {
        self.shelf.join("builds").join(id)
    }

    /// A file to lock: `names` to read or change those, and `work` for a build or a prune.
    pub(super) fn lock_file(&self, name: &str) -> Result<File, Error> {
        let path = self.shelf.join(format!("{name}.lock"));
        fs::create_dir_all(&self.shelf)
            .and_then(|()| File::create(&path))
            .or_else(|_| File::open(&path))
            .on("open", &path)
    }

    fn lock_names(&self) -> Result<File, Error> {
        let file = self.lock_file("names")?;
        file.lock().on("lock", &self.shelf).map(|()| file)
    }

    pub(crate) fn tags_of(&self, name: &str) -> Vec<Tagged> {
        let dir = self.shelf.join("names").join(name);
        let read = |tag: String| {
            let (build, file) = (fs::read_to_string(dir.join(&tag)).ok()?, dir.join(&tag).metadata().ok()?);
            let age = file.modified().ok()?.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            Some(Tagged { name: name.into(), tag, build, created: age.as_millis().try_into().ok()? })
        };
        names_in(&dir).into_iter().filter_map(read).collect()
    }

    pub(crate) fn all_tags(&self) -> Vec<Tagged> {
        names_in(&self.shelf.join("names")).iter().flat_map(|name| self.tags_of(name)).collect()
    }

    /// A build's id also serves as its tag.
    pub(crate) fn build_called(&self, typed: &str) -> Option<String> {
        let Name { name, tag } = Name::parse(typed).ok()?;
        let tag = tag.as_deref().unwrap_or(DEFAULT_TAG);
        let by_id = || self.tags_of(&name).into_iter().map(|it| it.build).find(|build| build == tag);
        fs::read_to_string(self.shelf.join("names").join(&name).join(tag)).ok().or_else(by_id)
    }

    pub(crate) fn built(&self, typed: &str) -> Result<Option<Template>, Error> {
        // Looked up again under the lock, as a rebuild removes the old build.
        let _alone = self.build_called(typed).map(|_| self.lock_names()).transpose()?;
        self.build_called(typed).map(|id| self.open_build(&id)).transpose()
    }

    pub(crate) fn open_build(&self, id: &str) -> Result<Template, Error> {
        let layers = Snapshot::open(self.build_dir(id))?;
        let spec = Spec::decode(layers.note())?;
        Template::new(self, id.into(), Root::Layers(layers), spec)
    }

    /// Makes each tag mean `build`, or nothing. A build goes with its last tag.
    pub(crate) fn retag(&self, name: &str, tags: &[String], build: Option<&str>) -> Result<(), Error> {
        let (_alone, dir) = (self.lock_names()?, self.shelf.join("names").join(name));
        let before = self.tags_of(name);
        if let Some(build) = build {
            if !self.build_dir(build).exists() {
                return Err(Error::NotFound(format!("that build of {name} has just been removed")));
            }
            if before.iter().filter(|old| !tags.contains(&old.tag)).count() + tags.len() > MAX_TAGS {
                return Err(Error::Invalid(format!("a template has at most {MAX_TAGS} tags")));
            }
            fs::create_dir_all(&dir).on("create", &dir)?;
            tags.iter().try_for_each(|tag| write_private(&dir.join(tag), build.as_bytes()))?;
        } else {
            let mut named = before.iter().filter(|old| tags.contains(&old.tag));
            named.try_for_each(|old| fs::remove_file(dir.join(&old.tag))).on("remove a tag in", &dir)?;
            let _ = fs::remove_dir(&dir);
        }
        self.discard_unnamed(name, &before);
        Ok(())
    }

    /// Makes one tag mean what another host made it mean, and when. The build need not be here.
    pub(crate) fn point(&self, name: &str, tag: &str, build: Option<(&str, i64)>) -> Result<(), Error> {
        let (_alone, dir) = (self.lock_names()?, self.shelf.join("names").join(name));
        let (before, path) = (self.tags_of(name), dir.join(tag));
        match (before.iter().find(|old| old.tag == tag).map(|old| (&*old.build, old.created)), build) {
            (old, new) if old == new => {}
            (_, None) => fs::remove_file(&path).on("remove", &path).map(|()| drop(fs::remove_dir(&dir)))?,
            (_, Some((build, created))) => {
                fs::create_dir_all(&dir)
                    .on("create", &dir)
                    .and_then(|()| write_private(&path, build.as_bytes()))?;
                let created = SystemTime::UNIX_EPOCH + Duration::from_millis(created.unsigned_abs());
                File::open(&path).and_then(|file| file.set_modified(created)).on("write", &path)?;
            }
        }
        self.discard_unnamed(name, &before);
        Ok(())
    }

    fn discard_unnamed(&self, name: &str, before: &[Tagged]) {
        let after = self.tags_of(name);
        before
            .iter()
            .filter(|old| after.iter().all(|it| it.build != old.build))
            .for_each(|old| self.discard(&old.build));
    }

    /// Sandboxes and snapshots that were made from it have links of their own to its layers.
    pub(super) fn discard(&self, build: &str) {
        let _ =
            (fs::remove_dir_all(self.build_dir(build)), fs::remove_dir_all(self.snapshots_dir().join(build)));
    }

    /// The name and the one tag that `typed` means, or without a tag all of them. `None` if there are none.
    pub(crate) fn tags_called(&self, typed: &str) -> Option<(String, Vec<String>)> {
        let Name { name, tag } = Name::parse(typed).ok()?;
        let tags = self.tags_of(&name).into_iter().map(|it| it.tag);
        let tags: Vec<_> = tags.filter(|it| tag.as_ref().is_none_or(|tag| tag == it)).collect();
        (!tags.is_empty()).then_some((name, tags))
    }

    /// Removes those, or a built-in template that was imported. Returns whether there was any.
    pub(crate) fn remove_template(&self, typed: &str) -> Result<bool, Error> {
        if let Some(builtin) = Builtin::called(typed) {
            return Ok(fs::remove_file(builtin.imported_path(self)).is_ok());
        }
        self.tags_called(typed)
            .map_or(Ok(false), |(name, tags)| self.retag(&name, &tags, None).map(|()| true))
    }

    /// Removes cached steps, unnamed builds, and the images that no template starts from. Returns how many,
    /// or `None` while a build runs.
    pub(crate) fn prune(&self) -> Result<Option<usize>, Error> {
        let work = self.lock_file("work")?;
        if work.try_lock().is_err() {
            return Ok(None);
        }
        let (_alone, builds) =
            (self.lock_names()?, Vec::from_iter(self.all_tags().into_iter().map(|it| it.build)));
        let unnamed = names_in(&self.shelf.join("builds")).into_iter().filter(|id| !builds.contains(id));
        let mut removed = unnamed.map(|id| self.discard(&id)).count();
        removed += remove_all_but(&self.shelf.join("steps"), |_| false);
        // A build on another file system, or on the emulated host, points to its image by its path.
        let pointed_to: Vec<_> = builds
            .iter()
            .filter_map(|id| self.build_dir(id).join(snapshot::image_name(0)).read_link().ok())
            .collect();
        for id in names_in(&self.shelf.join("images")).iter().filter(|name| !name.contains('.')) {
            let dir = self.shelf.join("images").join(id);
            if !pointed_to.iter().any(|image| image.starts_with(&dir)) {
                removed += usize::from(fs::remove_dir_all(dir).is_ok());
                self.discard(id);
            }
        }
        Ok(Some(removed))
    }
}
