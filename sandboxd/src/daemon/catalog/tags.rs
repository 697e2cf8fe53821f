//! Templates' tags. With a store each tag is a shared record, and a host fetches the tag's build when it needs it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::templates::{Templates, own_sizes};
use crate::daemon::clock::now;
use crate::daemon::database::{Record, Survive};
use crate::daemon::refusal::{Kind, Result};
use crate::daemon::sizes::TemplateSizes;
use crate::template::Limits;
use crate::template::names::{Name, TagTarget, Tagged};

/// A template's name, with one or more tags.
#[derive(Clone)]
pub(crate) struct TaggedName {
    pub name: String,
    pub tags: Vec<String>,
}

impl TaggedName {
    /// For a new build. `typed` may end in a tag, and with no tag at all the build gets the default tag.
    pub(crate) fn parse(typed: &str, more_tags: &[String]) -> Result<Self> {
        let (name, tags) = Name::with_tags(typed, more_tags)?;
        Ok(Self { name, tags })
    }

    /// The name in `target` without its tag, and `tags`, each of which may be written `NAME:TAG`.
    pub(super) fn of_existing(target: &str, tags: &[String]) -> Result<Self> {
        if tags.is_empty() {
            return Err(Kind::Invalid.because("name at least one tag"));
        }
        let bare_tags: Vec<_> =
            tags.iter().map(|tag| tag.rsplit(':').next().unwrap_or_default().to_owned()).collect();
        Self::parse(&Name::parse(target)?.name, &bare_tags)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(in crate::daemon) struct SharedTag {
    /// `TENANT/NAME:TAG`.
    id: String,
    tenant: String,
    name: String,
    tag: String,
    pub build: String,
    created: i64,
    pub sizes: TemplateSizes,
    #[serde(default, skip_serializing_if = "Limits::is_empty")]
    pub limits: Limits,
}

impl Record for SharedTag {
    const KIND: &'static str = "template";

    fn id(&self) -> &str {
        &self.id
    }
}

fn id_of(tenant: &str, name: &str, tag: &str) -> String {
    format!("{tenant}/{name}:{tag}")
}

impl Templates {
    pub(super) fn shared_tag(&self, tenant: &str, name: &str, tag: &str) -> Option<Arc<SharedTag>> {
        self.tags.local.get(&id_of(tenant, name, tag)).filter(|_| self.has_store)
    }

    /// Makes the tags mean `build`, or nothing, on every node. A tag for which that fails is as it was.
    pub(super) fn set_tags(&self, tenant: &str, tagged: &TaggedName, build: Option<&str>) -> Result<()> {
        let TaggedName { name, tags } = tagged;
        if !self.has_store {
            self.cache_of(tenant)?.retag(name, tags, build)?;
            self.close_removed();
            return Ok(());
        }
        for tag in tags {
            match build {
                Some(build) => {
                    let new =
                        Tagged { name: name.clone(), tag: tag.clone(), build: build.into(), created: now() };
                    let record = self.record_of(tenant, new)?;
                    self.tags.put(&record.id, |_| Ok(record.clone()))?;
                }
                None => self.tags.remove(&id_of(tenant, name, tag))?,
            }
            self.update_folder(tenant, name, tag)?;
        }
        Ok(())
    }

    fn record_of(&self, tenant: &str, tagged: Tagged) -> Result<SharedTag> {
        let Tagged { name, tag, build, created } = tagged;
        let template = self.cache_of(tenant)?.open_build(&build)?;
        Ok(SharedTag {
            id: id_of(tenant, &name, &tag),
            tenant: tenant.into(),
            name,
            tag,
            build,
            created,
            sizes: own_sizes(&template),
            limits: template.spec().limits,
        })
    }

    /// Makes `dir` with the files of a build that another host made.
    pub(super) fn fetch_build(&self, tenant: &str, build: &str, dir: &Path) -> Result<()> {
        match self.tags.local.filter(|tag| tag.tenant == tenant && tag.build == build).pop() {
            Some(tag) => self.tags.fetch_files(&tag, dir),
            None => Ok(()),
        }
    }

    /// Where this host keeps the tag's build, once it has needed the build.
    pub(in crate::daemon) fn build_dir(&self, tag: &SharedTag) -> Result<PathBuf> {
        Ok(self.cache_of(&tag.tenant)?.build_dir(&tag.build))
    }

    /// Call it after `tag` has been put in the table, or taken out.
    pub(in crate::daemon) fn follow_table(&self, tag: &SharedTag) -> Result<()> {
        self.update_folder(&tag.tenant, &tag.name, &tag.tag)
    }

    /// Makes the tenant's folder agree with the table about one tag.
    fn update_folder(&self, tenant: &str, name: &str, tag: &str) -> Result<()> {
        let shared = self.tags.local.get(&id_of(tenant, name, tag));
        let target =
            shared.as_ref().map(|shared| TagTarget { build: &shared.build, created: shared.created });
        self.cache_of(tenant)?.mirror_tag(name, tag, target)?;
        self.close_removed();
        Ok(())
    }

    /// Makes all folders agree with the table, as a crash may have come between the changes of the two.
    pub(in crate::daemon) fn update_folders_from_table(&self) -> Result<()> {
        for tenant in self.tenants() {
            for tagged in self.cache_of(&tenant)?.all_tags() {
                self.update_folder(&tenant, &tagged.name, &tagged.tag)?;
            }
        }
        for tag in self.tags.local.all() {
            self.follow_table(&tag)?;
        }
        Ok(())
    }

    /// Makes the table agree with the folders, as a host that has no store changes only the folders.
    pub(in crate::daemon) fn update_table_from_folders(&self) -> Result<()> {
        let mut in_folders = BTreeSet::new();
        for tenant in self.tenants() {
            let cache = self.cache_of(&tenant)?;
            for tagged in cache.all_tags() {
                in_folders.insert(id_of(&tenant, &tagged.name, &tagged.tag));
                if cache.build_dir(&tagged.build).exists() {
                    self.tags.local.put(self.record_of(&tenant, tagged)?, Survive::HostCrash)?;
                }
            }
        }
        for removed in self.tags.local.filter(|tag| !in_folders.contains(&tag.id)) {
            self.tags.local.remove(&removed.id, Survive::HostCrash)?;
        }
        Ok(())
    }
}
