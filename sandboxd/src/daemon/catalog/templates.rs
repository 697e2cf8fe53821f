//! The templates that a tenant can use, and where the tenant's own templates are kept.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use super::{BuildShape, CatalogSetup, RegistrySettings, SharedTag};
use crate::daemon::layout;
use crate::daemon::lifecycle::SandboxRecord;
use crate::daemon::refusal::{Kind, Refusal, Result};
use crate::daemon::shared_table::SharedTable;
use crate::daemon::sizes::{Sizes, TemplateSizes};
use crate::daemon::tenants::OPERATOR_TENANT;
use crate::files::remove_all_but;
use crate::template::Limits;
use crate::template::builtin::{self, Builtin};
use crate::template::names::{Name, Tagged, names_in};
use crate::{Cache, Options, Sandbox, Template, lock};

/// In a tenant's folder, holds the snapshots of its booted images.
const IMAGE_SNAPSHOTS: &str = "image-snapshots";

pub(crate) struct Templates {
    /// Holds a folder for each tenant that has built a template.
    pub(super) tenants_dir: PathBuf,
    /// The operator's cache, with templates' snapshots kept in the data directory.
    cache: Cache,
    options: Options,
    pub(super) default_sizes: Sizes,
    reserve_disk_mib: u64,
    registries: RegistrySettings,
    /// Templates stay open, with their snapshots, for the next create. Keyed by the template's id, or an image's path.
    open: Mutex<BTreeMap<String, Template>>,
    /// With a store, this table decides what a tag means, and the tenants' folders follow it.
    pub(in crate::daemon) tags: SharedTable<SharedTag>,
    pub(super) has_store: bool,
}

pub(super) fn no_template(name: &str) -> Refusal {
    Kind::NotFound.because(format!("the template {name:?} was not found")).in_e2b_words(e2b_lacks(name))
}

pub(super) fn e2b_lacks(template: &str) -> String {
    match template.split_once(':') {
        Some((name, tag)) => format!("tag '{tag}' does not exist for template '{name}'"),
        None => format!("template '{template}' not found"),
    }
}

pub(super) fn own_sizes(template: &Template) -> TemplateSizes {
    TemplateSizes { cpus: template.spec().cpus, memory_mib: template.spec().memory_mib }
}

impl Templates {
    pub(super) fn load(setup: &CatalogSetup<'_>) -> Result<Self> {
        let mut cache = Cache::default().on_progress(|line| tracing::info!(line, "preparing a template"));
        cache.own_snapshots = Some(setup.data_dir.join(layout::TEMPLATE_SNAPSHOTS));
        if let Some(mirror) = &setup.registries.mirror {
            cache.registries = cache.registries.mirror(mirror.clone());
        }
        Ok(Self {
            tenants_dir: setup.data_dir.join(layout::TENANTS),
            cache,
            options: setup.options.clone(),
            default_sizes: setup.default_sizes,
            reserve_disk_mib: setup.reserve_disk_mib,
            registries: setup.registries.clone(),
            open: Mutex::default(),
            tags: SharedTable::load(setup.database, setup.deployment)?,
            has_store: setup.deployment.has_store(),
        })
    }

    /// Tenants share no image or build step, and their pulls reach only what the operator lets sandboxes reach.
    pub(crate) fn cache_of(&self, tenant: &str) -> Result<Cache> {
        let gateway = self.options.chosen_gateway()?;
        let mut cache = self.cache.clone();
        cache.catalog_dir = self.tenants_dir.join(tenant);
        cache.registries =
            self.registries.for_tenants(gateway).keeping_free(self.reserve_disk_mib.saturating_mul(1 << 20));
        Ok(cache)
    }

    /// The operator's tenant also has what `sandboxd template build` made on this host.
    fn caches(&self, tenant: &str) -> Result<Vec<Cache>> {
        let mut caches = vec![self.cache_of(tenant)?];
        if tenant == OPERATOR_TENANT {
            caches.push(self.cache.clone());
        }
        Ok(caches)
    }

    /// The tenants that have a folder of templates.
    pub(super) fn tenants(&self) -> Vec<String> {
        names_in(&self.tenants_dir)
    }

    /// The tags of all the tenant's templates.
    pub(crate) fn all_tags(&self, tenant: &str) -> Result<Vec<Tagged>> {
        Ok(self.caches(tenant)?.iter().flat_map(Cache::all_tags).collect())
    }

    pub(crate) fn tags_of(&self, tenant: &str, template: &str) -> Result<Vec<Tagged>> {
        let caches = self.caches(tenant)?;
        let name = Name::parse(template)?.name;
        let found = caches.iter().map(|cache| cache.tags_of(&name)).find(|tags| !tags.is_empty());
        found.ok_or_else(|| no_template(template))
    }

    /// Builds the template if this host lacks it.
    pub(super) fn builtin(&self, builtin: &Builtin) -> Result<Template> {
        match self.already_open(builtin.name) {
            Some(template) => Ok(template),
            None => Ok(self.keep_open(builtin.template(&self.cache)?)),
        }
    }

    /// The built-in template that reserves the name, or the tenant's, which is fetched from the store if need be.
    pub(super) fn get(&self, tenant: &str, name: &str) -> Result<Option<Template>> {
        if let Some(builtin) = Builtin::reserving(name) {
            return Ok(Some(self.builtin(&builtin)?));
        }
        for cache in self.caches(tenant)? {
            let Some(build) = cache.build_called(name) else { continue };
            if let Some(template) = self.already_open(&build) {
                return Ok(Some(template));
            }
            self.fetch_build(tenant, &build, &cache.build_dir(&build))?;
            return Ok(cache.built(name)?.map(|template| self.keep_open(template)));
        }
        Ok(None)
    }

    /// A container image as a template, which is pulled if need be. Only an administrator of the operator's tenant
    /// has the host's own images, files and logins.
    pub(in crate::daemon) fn image(
        &self,
        tenant: &str,
        is_admin: bool,
        reference: &str,
        fresh: bool,
        admit_pull: impl FnOnce() -> Result<()>,
    ) -> Result<Template> {
        let is_remote =
            reference.parse::<oci_disk::Source>().is_ok_and(|source| source.remote_name().is_some());
        let cache = match is_admin && tenant == OPERATOR_TENANT {
            true => self.cache.clone(),
            false if is_remote => {
                let mut cache = self.cache_of(tenant)?;
                cache.own_snapshots = Some(cache.catalog_dir.join(IMAGE_SNAPSHOTS));
                cache
            }
            false => {
                return Err(
                    Kind::Invalid.because(format!("{reference:?} is not the name of an image in a registry"))
                );
            }
        };
        let _no_pruning = cache.block_pruning()?;
        let template = match cache.already_pulled(reference).filter(|_| !fresh) {
            Some(id) => cache.open_image(id)?,
            None => {
                // One at a time, so that each is admitted by what the last has stored.
                let _pulling = cache.lock_pulls()?;
                admit_pull()?;
                cache.pull(reference, fresh)?
            }
        };
        // Tenants' copies of an image have the same id.
        let key = template.image().display().to_string();
        Ok(lock(&self.open).entry(key).or_insert(template).clone())
    }

    /// Like `get`, but also finds the other built-in templates, and refuses a name that means no template.
    pub(crate) fn find(&self, tenant: &str, name: &str) -> Result<Template> {
        match self.get(tenant, name)? {
            Some(template) => Ok(template),
            None => self.builtin(&Builtin::called(name).ok_or_else(|| no_template(name))?),
        }
    }

    fn already_open(&self, id: &str) -> Option<Template> {
        lock(&self.open).get(id).cloned()
    }

    fn keep_open(&self, template: Template) -> Template {
        lock(&self.open).entry(template.id().into()).or_insert(template).clone()
    }

    /// Lets go of the files of builds that have been removed.
    pub(super) fn close_removed(&self) {
        lock(&self.open).retain(|_, template| template.image().exists());
    }

    /// Takes a template's snapshot now, so that the first create need not wait for it.
    pub(in crate::daemon) fn prepare(&self, name: &str) -> Result<()> {
        let template = self.find(OPERATOR_TENANT, name)?;
        let options = template.spec().sized(self.options.clone(), None, None);
        Sandbox::create(&template, &options)?;
        // The second use of a snapshot makes its huge pages.
        template.with_snapshot(&options, |_| Ok(()))?;
        Ok(())
    }

    /// The sizes of a sandbox that is made from `template` and asks for none.
    pub(in crate::daemon) fn sizes_of(&self, template: &Template) -> Sizes {
        self.shape(own_sizes(template), template.spec().limits).sizes
    }

    pub(super) fn shape(&self, own: TemplateSizes, limits: Limits) -> BuildShape {
        let mut sizes = own.or(self.default_sizes);
        sizes.disk_mib = sizes.disk_mib.max(limits.min_disk_mib.unwrap_or(0));
        BuildShape { sizes, limits }
    }

    /// Does not fetch a build that is only in the store.
    pub(crate) fn shape_of_tag(&self, tenant: &str, name: &str, tag: &str) -> Result<BuildShape> {
        if let Some(shared) = self.shared_tag(tenant, name, tag) {
            return Ok(self.shape(shared.sizes, shared.limits));
        }
        let template = self.find(tenant, &format!("{name}:{tag}"))?;
        Ok(self.shape(own_sizes(&template), template.spec().limits))
    }

    /// Removes cached build steps and images, and the snapshots of templates that are gone. Returns how many.
    pub(super) fn prune(
        &self,
        sandboxes: &[Arc<SandboxRecord>],
        is_being_built: impl Fn(&str) -> bool,
    ) -> Result<usize> {
        let mut wanted: BTreeSet<String> = builtin::ALL.iter().map(|builtin| builtin.name.into()).collect();
        let mut removed = 0;
        let mut is_any_building = false;
        for tenant in self.tenants() {
            let cache = self.cache_of(&tenant)?;
            let own = sandboxes.iter().filter(|record| record.tenant == tenant);
            let used_images: Vec<_> =
                own.filter_map(|record| cache.already_pulled(&record.template)).collect();
            let is_pulled = |id: &str| cache.images_dir().join(id).exists();
            let pruned = cache.prune_but(&used_images)?;
            remove_all_but(&cache.catalog_dir.join(IMAGE_SNAPSHOTS), is_pulled);
            match pruned {
                Some(count) => removed += count,
                None => is_any_building = true,
            }
            wanted.extend(cache.all_tags().into_iter().map(|tagged| tagged.build));
        }
        wanted.extend(self.cache.all_tags().into_iter().map(|tagged| tagged.build));
        self.close_removed();
        if !is_any_building {
            let is_open = |id: &str| {
                lock(&self.open).values().any(|template| template.id() == id && template.disk().is_some())
            };
            let is_wanted = |id: &str| wanted.contains(id) || is_being_built(id) || is_open(id);
            removed += remove_all_but(&self.cache.snapshots_dir(), is_wanted);
        }
        Ok(removed)
    }
}
