//! The names and tags of built templates. The file `names/NAME/TAG` holds a build's id.

use std::fs;
use std::path::{Path, PathBuf};
#[cfg(feature = "cli")]
use std::time::{Duration, SystemTime};

use super::Template;
#[cfg(feature = "cli")]
use super::builtin::Builtin;
#[cfg(feature = "cli")]
use crate::error::Doing;
#[cfg(feature = "cli")]
use crate::files::write_private;
use crate::text::check_name;
use crate::{Cache, Error};

pub(crate) const DEFAULT_TAG: &str = "default";
#[cfg(feature = "cli")]
const MAX_TAGS: usize = 1000;

/// A template's name and tag, in lower case as they are stored.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Name {
    pub name: String,
    pub tag: Option<String>,
}

impl Name {
    /// Parses `[TEAM/]NAME[:TAG]`, and ignores the team.
    pub(crate) fn parse(typed: &str) -> Result<Self, Error> {
        let typed = typed.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
        let mut parts = typed.splitn(2, ':');
        let name = parts.next().unwrap_or_default();
        let tag = match parts.next() {
            Some(tag) => Some(check_name("a tag", tag)?.to_owned()),
            None => None,
        };
        Ok(Self { name: check_name("a template or a snapshot", name)?.into(), tag })
    }

    /// Returns a new template's name and its tags: the tag in `typed` and those in `more`, or else the default.
    #[cfg(feature = "cli")]
    pub(crate) fn with_tags(typed: &str, more: &[String]) -> Result<(String, Vec<String>), Error> {
        let Self { name, tag } = Self::parse(typed)?;
        if Builtin::reserving(&name).is_some() {
            return Err(Error::Invalid(format!("{name} is the name of a built-in template")));
        }
        if more.len() > MAX_TAGS {
            return Err(too_many_tags());
        }
        let mut tags = Vec::from_iter(tag);
        for tag in more {
            tags.push(check_name("a tag", tag)?.to_ascii_lowercase());
        }
        if tags.is_empty() {
            tags.push(DEFAULT_TAG.into());
        }
        Ok((name, tags))
    }
}

/// One tag of a template, with the build that it points to.
#[cfg(feature = "cli")]
pub(crate) struct Tagged {
    pub name: String,
    pub tag: String,
    pub build: String,
    /// When the tag was set, in milliseconds since 1970.
    pub created: i64,
}

/// What another host has set a tag to.
#[cfg(feature = "cli")]
#[derive(Clone, Copy)]
pub(crate) struct TagTarget<'a> {
    pub build: &'a str,
    /// When the tag was set, in milliseconds since 1970.
    pub created: i64,
}

/// The sorted names in `dir`, without hidden ones. Empty if `dir` cannot be read.
pub(crate) fn names_in(dir: &Path) -> Vec<String> {
    let Ok(entries) = fs::read_dir(dir) else {
        return Vec::new();
    };
    let mut names: Vec<_> = entries
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|name| !name.starts_with('.'))
        .collect();
    names.sort();
    names
}

/// Finding a template.
impl Cache {
    fn tags_dir(&self, name: &str) -> PathBuf {
        self.catalog_dir.join("names").join(name)
    }

    /// The id of the build that `NAME[:TAG]` points to. A build's id also serves as a tag.
    pub(crate) fn build_called(&self, typed: &str) -> Option<String> {
        let Name { name, tag } = Name::parse(typed).ok()?;
        let tag = tag.as_deref().unwrap_or(DEFAULT_TAG);
        if let Ok(build) = fs::read_to_string(self.tags_dir(&name).join(tag)) {
            return Some(build);
        }
        let dir = self.tags_dir(&name);
        let mut builds =
            names_in(&dir).into_iter().filter_map(|other| fs::read_to_string(dir.join(other)).ok());
        builds.find(|build| build == tag)
    }

    /// Opens the build that `NAME[:TAG]` points to, if there is one.
    pub(crate) fn built(&self, typed: &str) -> Result<Option<Template>, Error> {
        if self.build_called(typed).is_none() {
            return Ok(None);
        }
        // The name is looked up again under the lock, since a rebuild removes the old build.
        let _names_guard = self.lock_names()?;
        self.build_called(typed).map(|id| self.open_build(&id)).transpose()
    }
}

/// Listing and changing tags.
#[cfg(feature = "cli")]
impl Cache {
    pub(crate) fn tags_of(&self, name: &str) -> Vec<Tagged> {
        names_in(&self.tags_dir(name)).into_iter().filter_map(|tag| self.read_tag(name, tag)).collect()
    }

    /// `None` if the tag cannot be read, as when it has just been removed.
    fn read_tag(&self, name: &str, tag: String) -> Option<Tagged> {
        let path = self.tags_dir(name).join(&tag);
        let build = fs::read_to_string(&path).ok()?;
        let modified = path.metadata().ok()?.modified().ok()?;
        let since_1970 = modified.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Some(Tagged { name: name.into(), tag, build, created: since_1970.as_millis().try_into().ok()? })
    }

    pub(crate) fn all_tags(&self) -> Vec<Tagged> {
        names_in(&self.catalog_dir.join("names")).iter().flat_map(|name| self.tags_of(name)).collect()
    }

    /// Points each of `tags` to `build`, or with `None` removes them. A build is removed with its last tag.
    pub(crate) fn retag(&self, name: &str, tags: &[String], build: Option<&str>) -> Result<(), Error> {
        let _names_guard = self.lock_names()?;
        let dir = self.tags_dir(name);
        let before = self.tags_of(name);
        if let Some(build) = build {
            if !self.build_dir(build).exists() {
                return Err(Error::NotFound(format!("that build of {name} has just been removed")));
            }
            let other_tags = before.iter().filter(|old| !tags.contains(&old.tag)).count();
            if other_tags + tags.len() > MAX_TAGS {
                return Err(too_many_tags());
            }
            fs::create_dir_all(&dir).on("create", &dir)?;
            for tag in tags {
                write_private(&dir.join(tag), build.as_bytes())?;
            }
        } else {
            for old in before.iter().filter(|old| tags.contains(&old.tag)) {
                fs::remove_file(dir.join(&old.tag)).on("remove a tag in", &dir)?;
            }
            // This fails while other tags remain.
            let _ = fs::remove_dir(&dir);
        }
        self.remove_untagged_builds(name, &before);
        Ok(())
    }

    /// Sets a tag as another host has set it, or with `None` removes the tag. The build need not be on this host.
    pub(crate) fn mirror_tag(
        &self,
        name: &str,
        tag: &str,
        target: Option<TagTarget<'_>>,
    ) -> Result<(), Error> {
        let _names_guard = self.lock_names()?;
        let dir = self.tags_dir(name);
        let path = dir.join(tag);
        let before = self.tags_of(name);
        let current = before.iter().find(|old| old.tag == tag);
        if let Some(TagTarget { build, created }) = target {
            let is_current = current.is_some_and(|old| old.build == build && old.created == created);
            if !is_current {
                fs::create_dir_all(&dir).on("create", &dir)?;
                write_private(&path, build.as_bytes())?;
                let created = SystemTime::UNIX_EPOCH + Duration::from_millis(created.unsigned_abs());
                fs::File::open(&path).and_then(|file| file.set_modified(created)).on("write", &path)?;
            }
        } else if current.is_some() {
            fs::remove_file(&path).on("remove", &path)?;
            // This fails while other tags remain.
            let _ = fs::remove_dir(&dir);
        }
        self.remove_untagged_builds(name, &before);
        Ok(())
    }

    /// Removes the builds in `before` that no tag of `name` points to any more.
    fn remove_untagged_builds(&self, name: &str, before: &[Tagged]) {
        let after = self.tags_of(name);
        for old in before {
            if after.iter().all(|tagged| tagged.build != old.build) {
                self.remove_build(&old.build);
            }
        }
    }

    /// The name in `NAME[:TAG]` and its tags: the given tag, or else all. `None` if no such tag exists.
    pub(crate) fn tags_called(&self, typed: &str) -> Option<(String, Vec<String>)> {
        let Name { name, tag } = Name::parse(typed).ok()?;
        let mut tags: Vec<_> = self.tags_of(&name).into_iter().map(|tagged| tagged.tag).collect();
        if let Some(wanted) = tag {
            tags.retain(|tag| *tag == wanted);
        }
        if tags.is_empty() {
            return None;
        }
        Some((name, tags))
    }

    /// Removes the tags that [`tags_called`](Self::tags_called) finds, or an imported built-in template.
    /// Returns whether there was anything to remove.
    pub(crate) fn remove_template(&self, typed: &str) -> Result<bool, Error> {
        let Some((name, tags)) = self.tags_called(typed) else {
            return Ok(Builtin::called(typed)
                .is_some_and(|builtin| fs::remove_file(builtin.imported_path(self)).is_ok()));
        };
        self.retag(&name, &tags, None)?;
        Ok(true)
    }
}

#[cfg(feature = "cli")]
fn too_many_tags() -> Error {
    Error::Invalid(format!("a template has at most {MAX_TAGS} tags"))
}
