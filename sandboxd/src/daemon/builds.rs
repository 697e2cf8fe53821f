//! Tenants' template builds: asked for, given their files, run, and watched. Their logs are in memory.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use oci_disk::Credentials;

use super::admission::Claim;
use super::refusal::{Kind, Result};
use super::templates::no_template;
use super::{Daemon, Egress, now};
use crate::error::Doing;
use crate::files::remove_all_but;
use crate::template::build::{Recipe, new_id};
use crate::template::names::Name;
use crate::{Options, lock, random, text};

/// For each tenant.
const MAX_RUNNING: usize = 20;
const REMEMBERED: usize = 100;
const MAX_UPLOADS: usize = 2000;
const MAX_LOG_BYTES: usize = 2 << 20;

#[derive(Clone, PartialEq)]
pub(crate) enum Status {
    Waiting,
    Building,
    Ready,
    Failed(String),
}

pub(crate) struct Build {
    pub id: String,
    /// With its tags.
    pub name: (String, Vec<String>),
    sizes: (Option<u32>, Option<u32>),
    pub progress: Mutex<Progress>,
}

pub(crate) struct Progress {
    pub status: Status,
    /// Each line with its time.
    pub log: Vec<(i64, String)>,
    bytes: usize,
}

impl Build {
    fn status(&self) -> Status {
        lock(&self.progress).status.clone()
    }

    fn log(&self, line: &str) {
        let mut progress = lock(&self.progress);
        if progress.bytes < MAX_LOG_BYTES {
            progress.bytes += line.len() + size_of::<(i64, String)>();
            let line = if progress.bytes < MAX_LOG_BYTES {
                line
            } else {
                "the log ends here, at its limit of 2 MiB"
            };
            progress.log.push((now(), line.into()));
        }
    }
}

#[derive(Default)]
struct Tenants {
    builds: VecDeque<Arc<Build>>,
    /// Each one's token, and where it goes.
    uploads: VecDeque<(String, PathBuf)>,
}

impl Tenants {
    fn running(&self) -> impl Iterator<Item = &Arc<Build>> {
        self.builds.iter().filter(|build| build.status() == Status::Building)
    }
}

#[derive(Default)]
pub(super) struct Builds(Mutex<BTreeMap<String, Tenants>>);

impl Builds {
    pub(super) fn is_unfinished(&self, id: &str) -> bool {
        lock(&self.0).values().flat_map(Tenants::running).any(|build| build.id == id)
    }

    /// A build that has been told its files are present must still find them.
    pub(super) fn prune_uploads(&self, shelves: &Path) -> usize {
        let all = lock(&self.0);
        let is_busy = |own: &Tenants| {
            own.builds.iter().any(|it| matches!(it.status(), Status::Waiting | Status::Building))
        };
        let shelves = std::fs::read_dir(shelves).into_iter().flatten().flatten();
        let idle =
            shelves.filter(|shelf| !all.get(&*shelf.file_name().to_string_lossy()).is_some_and(is_busy));
        idle.map(|shelf| remove_all_but(&shelf.path().join("uploads"), |_| false)).sum()
    }
}

impl Daemon {
    /// Those of running builds count too.
    pub(super) fn check_tag_quota(&self, tenant: &str, new: &(String, Vec<String>)) -> Result<()> {
        let mut all =
            BTreeSet::from_iter(self.cache_of(tenant)?.all_tags().into_iter().map(|it| (it.name, it.tag)));
        let (most, builds) = (self.quotas(tenant).snapshots, lock(&self.builds.0));
        let running = builds.get(tenant).into_iter().flat_map(Tenants::running);
        for (name, tags) in running.map(|build| &build.name).chain([new]) {
            all.extend(tags.iter().map(|tag| (name.clone(), tag.clone())));
        }
        Kind::Quota
            .unless(all.len() as u64 <= most, || format!("the quota of {most} template tags is used up"))
    }

    pub(crate) fn request_build(
        &self,
        tenant: &str,
        name: (String, Vec<String>),
        sizes: (Option<u32>, Option<u32>),
    ) -> Result<Arc<Build>> {
        crate::template::Spec::default().sized(Options::new(), sizes.0, sizes.1).check()?;
        self.check_tag_quota(tenant, &name)?;
        let progress = Mutex::new(Progress { status: Status::Waiting, log: Vec::new(), bytes: 0 });
        let (build, mut all) =
            (Arc::new(Build { id: new_id(), name, sizes, progress }), lock(&self.builds.0));
        let builds = &mut all.entry(tenant.into()).or_default().builds;
        let oldest = builds.iter().position(|old| old.status() != Status::Building);
        oldest.filter(|_| builds.len() >= REMEMBERED).map(|at| builds.remove(at));
        builds.push_back(Arc::clone(&build));
        Ok(build)
    }

    /// The newest one of this template, unless `id` is given.
    pub(crate) fn build(&self, tenant: &str, template: &str, id: Option<&str>) -> Result<Arc<Build>> {
        let (name, all) = (Name::parse(template)?.name, lock(&self.builds.0));
        let mut builds = all.get(tenant).into_iter().flat_map(|own| &own.builds);
        let found = builds.rfind(|build| build.name.0 == name && id.is_none_or(|id| id == build.id));
        found.cloned().ok_or_else(|| Kind::NotFound.because(format!("that build of {name:?} was not found")))
    }

    /// Where the archive is kept that a client knows by `hash`.
    pub(crate) fn upload_path(&self, tenant: &str, hash: &str) -> Result<PathBuf> {
        Ok(self.cache_of(tenant)?.catalog_dir.join("uploads").join(text::hash(hash)))
    }

    /// Returns whether it is there already, and a token that lets anyone put it there.
    pub(crate) fn expect_upload(&self, tenant: &str, template: &str, hash: &str) -> Result<(bool, String)> {
        self.build(tenant, template, None)?;
        let (path, token, mut all) =
            (self.upload_path(tenant, hash)?, self.new_id() + &random::token(), lock(&self.builds.0));
        let (present, uploads) = (path.exists(), &mut all.entry(tenant.into()).or_default().uploads);
        uploads.drain(..uploads.len().saturating_sub(MAX_UPLOADS - 1));
        uploads.push_back((text::hash(&token), path));
        Ok((present, token))
    }

    /// A token serves once. Its folder is made.
    pub(crate) fn redeem_upload(&self, token: &str) -> Result<PathBuf> {
        let hash = text::hash(token);
        let take =
            |own: &mut Tenants| own.uploads.remove(own.uploads.iter().position(|(known, _)| *known == hash)?);
        let found = lock(&self.builds.0).values_mut().find_map(take);
        let (_, path) = found
            .ok_or_else(|| Kind::Unauthenticated.because("this upload's URL is wrong, or has been used"))?;
        path.parent().map_or(Ok(()), std::fs::create_dir_all).on("make the folder of", &path)?;
        Ok(path)
    }

    pub(crate) fn origin_template(&self, tenant: &str, name: &str) -> Result<crate::Template> {
        self.template(tenant, name)?.ok_or_else(|| no_template(name))
    }

    /// Returns at once. The build goes on even if its caller goes away.
    pub(crate) fn start_build(
        &self,
        tenant: &str,
        build: Arc<Build>,
        recipe: Recipe,
        credentials: Option<Credentials>,
    ) -> Result<()> {
        let _alone = lock(&self.naming);
        self.check_disk().and(self.check_tag_quota(tenant, &build.name))?;
        {
            let all = lock(&self.builds.0);
            let running = all.get(tenant).into_iter().flat_map(Tenants::running);
            Kind::Quota.unless(running.count() < MAX_RUNNING, || {
                format!("{MAX_RUNNING} builds are running already")
            })?;
            Kind::Conflict
                .unless(build.status() == Status::Waiting, || "this build has been started already".into())?;
            lock(&build.progress).status = Status::Building;
        }
        let (Some(daemon), tenant) = (self.myself.upgrade(), tenant.to_owned()) else { return Ok(()) };
        self.runtime.spawn(async move {
            let running = Arc::clone(&build);
            let outcome =
                daemon.blocking(move |daemon| daemon.run_build(&tenant, &running, recipe, credentials)).await;
            tracing::info!(template = build.name.0, build = build.id, ready = outcome.is_ok(), "built");
            lock(&build.progress).status = outcome.map_or_else(
                |refusal| Status::Failed(format!("{:.8000}", refusal.message)),
                |()| Status::Ready,
            );
        });
        Ok(())
    }

    fn run_build(
        &self,
        tenant: &str,
        build: &Arc<Build>,
        mut recipe: Recipe,
        credentials: Option<Credentials>,
    ) -> Result<()> {
        let logged = Arc::clone(build);
        let mut cache = self.cache_of(tenant)?.on_progress(move |line| logged.log(line));
        cache.registries = cache.registries.credentials(credentials);
        // A pull takes memory too, and counts as a sandbox of the default size.
        let pull = self.admit_claim(&build.id, Claim::of_build(tenant, &self.common_options))?;
        let origin = cache.origin(&recipe)?;
        drop(pull);
        let options = origin.spec().sized(self.common_options.clone(), build.sizes.0, build.sizes.1);
        let _ticket = self.admit_claim(&build.id, Claim::of_build(tenant, &options))?;
        (recipe.cpus, recipe.memory_mib) = build.sizes;
        recipe.origin = crate::template::build::Origin::Template(origin);
        let mut access = self.access(tenant, &Egress::default())?;
        access.policy = self.settings.build_rules.iter().cloned().fold(access.policy, egressd::Policy::allow);
        let name = || self.retag(tenant, &build.name.0, &build.name.1, Some(&build.id));
        cache.build(&recipe, &options.access(access), &build.id, name)
    }
}
