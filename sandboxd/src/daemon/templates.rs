//! The templates that a tenant can use, and where its own are kept.

use std::path::PathBuf;
use std::sync::Arc;

use super::accounts::FIRST_TENANT;
use super::refusal::{Kind, Result};
use super::{Daemon, SnapshotRecord};
use crate::files::remove_all_but;
use crate::template::builtin::{self, Builtin};
use crate::template::names::{Name, Tagged, names_in};
use crate::{Cache, Template, lock};

/// What a name for a new sandbox means.
pub(super) enum Source {
    Template(Template),
    Snapshot(Arc<SnapshotRecord>),
}

impl Daemon {
    fn shelf(&self, tenant: &str) -> PathBuf {
        self.dir.join("tenants").join(tenant)
    }

    /// Tenants share no image or step, and their pulls reach only what the operator lets sandboxes reach.
    pub(crate) fn cache_of(&self, tenant: &str) -> Result<Cache> {
        let (mut cache, gateway) = (self.cache.clone(), self.common_options.chosen_gateway()?);
        cache.catalog_dir = self.shelf(tenant);
        cache.registries = oci_disk::Access::default()
            .keeping_free(self.settings.reserve_disk_mib.saturating_mul(1 << 20))
            .vetted(move |host, port| gateway.vet(host, port));
        Ok(cache)
    }

    /// The first tenant is the operator, and so also has what `sandboxd template build` made on this host.
    fn caches(&self, tenant: &str) -> Result<Vec<Cache>> {
        Ok([self.cache_of(tenant)?]
            .into_iter()
            .chain((tenant == FIRST_TENANT).then(|| self.cache.clone()))
            .collect())
    }

    /// The tags of the tenant's templates, or of one.
    pub(crate) fn tags(&self, tenant: &str, of: Option<&str>) -> Result<Vec<Tagged>> {
        let caches = self.caches(tenant)?.into_iter();
        let Some(typed) = of else { return Ok(caches.flat_map(|cache| cache.all_tags()).collect()) };
        let name = Name::parse(typed)?.name;
        caches
            .map(|cache| cache.tags_of(&name))
            .find(|tags| !tags.is_empty())
            .ok_or_else(|| no_template(typed))
    }

    /// Templates stay open, with their snapshots, for the next create.
    pub(crate) fn template(&self, tenant: &str, name: &str) -> Result<Option<Template>> {
        let open = |id: &str| lock(&self.templates).get(id).cloned();
        let keep = |new: Template| lock(&self.templates).entry(new.id().into()).or_insert(new).clone();
        if let Some(Builtin { name, .. }) = Builtin::called(name) {
            return Ok(Some(open(name).map_or_else(|| self.cache.template(name).map(keep), Ok)?));
        }
        for cache in self.caches(tenant)? {
            if let Some(id) = cache.build_called(name) {
                if let Some(template) = open(&id) {
                    return Ok(Some(template));
                }
                self.fetch_build(tenant, &id, &cache.build_dir(&id))?;
                return Ok(cache.built(name)?.map(keep));
            }
        }
        Ok(None)
    }

    pub(super) fn source(&self, tenant: &str, name: &str) -> Result<Source> {
        match self.template(tenant, name)? {
            Some(template) => Ok(Source::Template(template)),
            None => self.snapshot_record(tenant, name).map(Source::Snapshot),
        }
    }

    /// Lets go of the files of builds that have been removed.
    pub(super) fn close_removed_templates(&self) {
        lock(&self.templates).retain(|_, template| template.image().exists());
    }

    /// Gives the build that `target` names these tags too, and returns its id.
    pub(crate) fn tag(&self, tenant: &str, target: &str, tags: &[String]) -> Result<(String, Vec<String>)> {
        let cache = self.cache_of(tenant)?;
        let build = cache.build_called(target).ok_or_else(|| no_template(target))?;
        let named = named(target, tags)?;
        self.check_tag_quota(tenant, &named)?;
        let (name, tags) = named;
        self.fetch_build(tenant, &build, &cache.build_dir(&build))?;
        self.retag(tenant, &name, &tags, Some(&build))?;
        Ok((build, tags))
    }

    pub(crate) fn untag(&self, tenant: &str, target: &str, tags: &[String]) -> Result<()> {
        let (cache, (name, tags)) = (self.cache_of(tenant)?, named(target, tags)?);
        let known = cache.tags_of(&name);
        if let Some(tag) = tags.iter().find(|tag| known.iter().all(|it| it.tag != **tag)) {
            return Err(no_template(&format!("{name}:{tag}")));
        }
        self.retag(tenant, &name, &tags, None)
    }

    /// A template, one of its tags, or a snapshot. Sandboxes made from it go on.
    pub(crate) fn remove_template(&self, tenant: &str, name: &str) -> Result<()> {
        match self.cache_of(tenant)?.tags_called(name) {
            Some((name, tags)) => self.retag(tenant, &name, &tags, None),
            None => self.remove_snapshot(tenant, name),
        }
    }

    /// The tenants that have a folder of templates.
    pub(super) fn shelved_tenants(&self) -> Vec<String> {
        names_in(&self.shelf(""))
    }

    /// Removes what only makes the next build quicker, and the snapshots of templates that are gone.
    pub(super) fn prune_templates(&self) -> Result<usize> {
        let mut known = Vec::from_iter(builtin::ALL.map(|builtin| builtin.name.to_owned()));
        let (mut removed, mut idle) = (0, true);
        for tenant in self.shelved_tenants() {
            let cache = self.cache_of(&tenant)?;
            let pruned = cache.prune()?;
            (removed, idle) = (removed + pruned.unwrap_or(0), idle && pruned.is_some());
            known.extend(cache.all_tags().into_iter().map(|tagged| tagged.build));
        }
        known.extend(self.cache.all_tags().into_iter().map(|tagged| tagged.build));
        self.close_removed_templates();
        let is_wanted = |id: &str| !idle || known.iter().any(|it| it == id) || self.builds.is_unfinished(id);
        Ok(removed
            + remove_all_but(&self.cache.snapshots_dir(), is_wanted)
            + self.builds.prune_uploads(&self.shelf("")))
    }
}

/// The template's name alone, and these tags, each of which may be written `NAME:TAG`.
fn named(target: &str, tags: &[String]) -> Result<(String, Vec<String>)> {
    Kind::Invalid.unless(!tags.is_empty(), || "name at least one tag".into())?;
    let tags = Vec::from_iter(tags.iter().map(|tag| tag.rsplit(':').next().unwrap_or_default().to_owned()));
    Ok(Name::with_tags(&Name::parse(target)?.name, &tags)?)
}

pub(super) fn no_template(name: &str) -> super::Refusal {
    Kind::NotFound.because(format!("the template {name:?} was not found"))
}
