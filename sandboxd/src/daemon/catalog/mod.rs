//! What sandboxes are made from: templates, the builds that make templates, and tenants' snapshots.

mod builds;
mod pulls;
mod snapshots;
mod tags;
mod templates;

use std::path::Path;
use std::sync::Arc;

use self::builds::Builds;
pub(crate) use self::builds::{BuildShape, BuildStatus, ExpectedUpload};
pub(crate) use self::pulls::RegistrySettings;
pub(crate) use self::snapshots::SnapshotRecord;
use self::snapshots::{Snapshots, full_name};
pub(super) use self::tags::SharedTag;
pub(crate) use self::tags::TaggedName;
use self::templates::{Templates, no_template};
use super::admission::Admission;
use super::database::Database;
use super::deployment::Deployment;
use super::images::Images;
use super::lifecycle::{AccessResolver, Checkpoint};
use super::refusal::{Kind, Result};
use super::sizes::Sizes;
use super::tenants::Tenants;
use crate::template::builtin::Builtin;
use crate::template::names::{DEFAULT_TAG, Name};
use crate::{Options, Template};

/// What the catalog needs of the rest of the daemon.
pub(super) struct CatalogSetup<'a> {
    pub data_dir: &'a Path,
    pub database: &'a Arc<Database>,
    pub deployment: &'a Deployment,
    pub tenants: &'a Arc<Tenants>,
    pub admission: &'a Arc<Admission>,
    pub access: &'a Arc<AccessResolver>,
    pub images: &'a Arc<Images>,
    /// The options that every sandbox starts from.
    pub options: &'a Options,
    pub default_sizes: Sizes,
    /// What builds may reach, beside what every sandbox may.
    pub build_rules: &'a [egressd::Rule],
    pub registries: &'a RegistrySettings,
    /// Image pulls leave this much of the disk free.
    pub reserve_disk_mib: u64,
}

/// Every call may block on files or on the object store, unless it says otherwise.
pub(crate) struct Catalog {
    pub templates: Arc<Templates>,
    pub builds: Arc<Builds>,
    pub snapshots: Snapshots,
}

/// What the name that a create gives turns out to mean.
pub(super) enum Source {
    Template(Template),
    Snapshot(Arc<SnapshotRecord>),
    /// A sandbox holds it, and not the catalog.
    Checkpoint(Checkpoint),
}

/// The outcome of [`Catalog::tag`].
pub(crate) struct NewTags {
    pub build: String,
    pub tags: Vec<String>,
}

impl Catalog {
    pub(super) fn load(setup: &CatalogSetup<'_>) -> Result<Arc<Self>> {
        let templates = Arc::new(Templates::load(setup)?);
        let builds = Arc::new(Builds::new(setup, Arc::clone(&templates)));
        Ok(Arc::new(Self { templates, builds, snapshots: Snapshots::load(setup)? }))
    }

    /// A template comes before a snapshot of the same name, unless it is built in and does not reserve its name.
    pub(super) fn source(&self, tenant: &str, name: &str) -> Result<Source> {
        if let Some(template) = self.templates.get(tenant, name)? {
            return Ok(Source::Template(template));
        }
        match (self.snapshots.find(tenant, name), Builtin::called(name)) {
            (Err(_), Some(builtin)) => Ok(Source::Template(self.templates.builtin(&builtin)?)),
            (snapshot, _) => Ok(Source::Snapshot(snapshot?)),
        }
    }

    /// The memory of a sandbox that is made from `name` and asks for no size. Does not block.
    pub(super) fn memory_mib_of(&self, tenant: &str, name: &str) -> u32 {
        let tag = Name::parse(name).ok().and_then(|Name { name, tag }| {
            self.templates.shared_tag(tenant, &name, tag.as_deref().unwrap_or(DEFAULT_TAG))
        });
        let own = match tag {
            Some(tag) => tag.sizes.memory_mib,
            None => self.snapshots.find(tenant, name).ok().map(|snapshot| snapshot.sizes.memory_mib),
        };
        own.or_else(|| Builtin::called(name)?.memory_mib()).unwrap_or(self.templates.default_sizes.memory_mib)
    }

    /// Returns the name as it is stored. Refuses a name that a template would hide.
    pub(super) fn check_snapshot_name(&self, tenant: &str, typed: &str) -> Result<String> {
        let name = full_name(typed)?;
        if Builtin::reserving(&name).is_some() || self.templates.get(tenant, &name)?.is_some() {
            return Err(Kind::Invalid.because(format!("{name} is the name of a template")));
        }
        Ok(name)
    }

    /// Gives the build that `target` names these tags too.
    pub(crate) fn tag(&self, tenant: &str, target: &str, tags: &[String]) -> Result<NewTags> {
        let cache = self.templates.cache_of(tenant)?;
        let build = cache.build_called(target).ok_or_else(|| no_template(target))?;
        let tagged = TaggedName::of_existing(target, tags)?;
        self.builds.check_tag_quota(tenant, &tagged)?;
        self.templates.fetch_build(tenant, &build, &cache.build_dir(&build))?;
        self.templates.set_tags(tenant, &tagged, Some(&build))?;
        Ok(NewTags { build, tags: tagged.tags })
    }

    pub(crate) fn untag(&self, tenant: &str, target: &str, tags: &[String]) -> Result<()> {
        let cache = self.templates.cache_of(tenant)?;
        let tagged = TaggedName::of_existing(target, tags)?;
        let known = cache.tags_of(&tagged.name);
        for tag in &tagged.tags {
            if known.iter().all(|other| other.tag != *tag) {
                return Err(no_template(&format!("{}:{tag}", tagged.name)));
            }
        }
        self.templates.set_tags(tenant, &tagged, None)
    }

    /// Removes a template, one of its tags, or a snapshot. Sandboxes that were made from it go on.
    pub(crate) fn remove(&self, tenant: &str, name: &str) -> Result<()> {
        match self.templates.cache_of(tenant)?.tags_called(name) {
            Some((name, tags)) => self.templates.set_tags(tenant, &TaggedName { name, tags }, None),
            None => self.snapshots.remove(tenant, name),
        }
    }

    /// Removes what only speeds up the next build, and what removed templates left. Returns how many items.
    pub(super) fn prune(&self, sandboxes: &[Arc<super::SandboxRecord>]) -> Result<usize> {
        let pruned = self.templates.prune(sandboxes, |id| self.builds.is_running(id))?;
        Ok(pruned + self.builds.prune_uploads())
    }
}
