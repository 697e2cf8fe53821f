//! Templates in the store. Each tag is a shared record, and a node fetches its build when it first needs that.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Shared;
use crate::daemon::Daemon;
use crate::daemon::refusal::Result;
use crate::daemon::store::{Record, Survive, Table};
use crate::template::names::{TagTarget, Tagged};

#[derive(Clone, Serialize, Deserialize)]
pub(in crate::daemon) struct SharedTag {
    /// `TENANT/NAME:TAG`.
    id: String,
    tenant: String,
    name: String,
    tag: String,
    build: String,
    created: i64,
    /// The template's own vCPUs and MiB of memory.
    pub sizes: (Option<u32>, Option<u32>),
}

impl Record for SharedTag {
    const KIND: &'static str = "template";

    fn id(&self) -> &str {
        &self.id
    }
}

impl Shared for SharedTag {
    fn table(daemon: &Daemon) -> &Table<Self> {
        &daemon.shared_tags
    }

    fn folder(&self, daemon: &Daemon) -> Option<PathBuf> {
        Some(daemon.cache_of(&self.tenant).ok()?.build_dir(&self.build))
    }

    fn take_effect(&self, daemon: &Daemon, _: bool) -> Result<()> {
        daemon.align_tag(&self.tenant, &self.name, &self.tag)
    }
}

fn id_of(tenant: &str, name: &str, tag: &str) -> String {
    format!("{tenant}/{name}:{tag}")
}

impl Daemon {
    pub(in crate::daemon) fn shared_tag(
        &self,
        tenant: &str,
        name: &str,
        tag: &str,
    ) -> Option<std::sync::Arc<SharedTag>> {
        self.remote.as_ref().and_then(|_| self.shared_tags.get(&id_of(tenant, name, tag)))
    }

    fn describe_tag(&self, tenant: &str, Tagged { name, tag, build, created }: Tagged) -> Result<SharedTag> {
        let template = self.cache_of(tenant)?.open_build(&build)?;
        let sizes = (template.spec().cpus, template.spec().memory_mib);
        Ok(SharedTag {
            id: id_of(tenant, &name, &tag),
            tenant: tenant.into(),
            name,
            tag,
            build,
            created,
            sizes,
        })
    }

    /// Makes these tags mean `build`, or nothing, on every node. A tag for which that fails is as it was.
    pub(in crate::daemon) fn retag(
        &self,
        tenant: &str,
        name: &str,
        tags: &[String],
        build: Option<&str>,
    ) -> Result<()> {
        if self.remote.is_none() {
            self.cache_of(tenant)?.retag(name, tags, build)?;
            self.close_removed_templates();
            return Ok(());
        }
        tags.iter().try_for_each(|tag| {
            let Some(build) = build else { return self.discard::<SharedTag>(&id_of(tenant, name, tag)) };
            let tagged = Tagged {
                name: name.into(),
                tag: tag.clone(),
                build: build.into(),
                created: crate::daemon::now(),
            };
            let record = self.describe_tag(tenant, tagged)?;
            self.keep(&record.id, |_| Ok(record.clone())).map(drop)
        })
    }

    pub(in crate::daemon) fn fetch_build(
        &self,
        tenant: &str,
        build: &str,
        dir: &std::path::Path,
    ) -> Result<()> {
        let tag = self.shared_tags.filter(|tag| tag.tenant == tenant && tag.build == build).pop();
        tag.map_or(Ok(()), |tag| self.fetch(SharedTag::KIND, &tag.id, dir, |body| body["build"] == build))
    }

    /// Makes the tenant's folder say of a tag what the table does.
    fn align_tag(&self, tenant: &str, name: &str, tag: &str) -> Result<()> {
        let shared = self.shared_tags.get(&id_of(tenant, name, tag));
        let target = shared.as_ref().map(|it| TagTarget { build: &it.build, created: it.created });
        self.cache_of(tenant)?.mirror_tag(name, tag, target)?;
        self.close_removed_templates();
        Ok(())
    }

    fn own_tags(&self) -> Result<Vec<(String, Tagged)>> {
        let of = |tenant: String| {
            Ok(self.cache_of(&tenant)?.all_tags().into_iter().map(move |it| (tenant.clone(), it)))
        };
        Ok(self
            .shelved_tenants()
            .into_iter()
            .map(of)
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .flatten()
            .collect())
    }

    /// A crash may have come between the change of a folder and that of the table.
    pub(super) fn align_tags(&self) -> Result<()> {
        self.own_tags()?.iter().try_for_each(|(tenant, it)| self.align_tag(tenant, &it.name, &it.tag))?;
        self.shared_tags.filter(|_| true).iter().try_for_each(|it| it.take_effect(self, true))
    }

    /// Makes the table say what the folders do, as a host that has no store changes only those.
    pub(super) fn record_tags(&self) -> Result<()> {
        let own = self.own_tags()?;
        let ids = BTreeSet::from_iter(own.iter().map(|(tenant, it)| id_of(tenant, &it.name, &it.tag)));
        for removed in self.shared_tags.filter(|tag| !ids.contains(&tag.id)) {
            self.shared_tags.remove(&removed.id, Survive::HostCrash)?;
        }
        for (tenant, tagged) in own {
            if self.cache_of(&tenant)?.build_dir(&tagged.build).exists() {
                self.shared_tags.put(self.describe_tag(&tenant, tagged)?, Survive::HostCrash)?;
            }
        }
        Ok(())
    }
}
