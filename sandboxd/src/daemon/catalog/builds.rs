//! Tenants' template builds. A build is requested, given its files, started and watched. Its log is in memory.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use egressd::Access;
use oci_disk::Credentials;
use tokio::sync::Semaphore;

use super::CatalogSetup;
use super::tags::TaggedName;
use super::templates::Templates;
use crate::daemon::admission::{Admission, Claim, Ticket, Usage};
use crate::daemon::clock::now;
use crate::daemon::deployment::Deployment;
use crate::daemon::images::Images;
use crate::daemon::lifecycle::AccessResolver;
use crate::daemon::refusal::{Kind, Result};
use crate::daemon::sizes::{Sizes, TemplateSizes};
use crate::daemon::tasks::blocking;
use crate::daemon::tenants::{Lane, Tenants};
use crate::error::Doing;
use crate::files::remove_all_but;
use crate::template::Limits;
use crate::template::build::{Origin, Recipe, new_id};
use crate::template::names::Name;
use crate::{Options, lock, random, text};

// The first four limits are for each tenant. A build beyond those that may run waits its turn.
const MAX_RUNNING: usize = 20;
const MAX_UNFINISHED: usize = 1000;
const MAX_FINISHED: usize = 100;
const MAX_UPLOADS: usize = 2000;
const MAX_LOG_BYTES: usize = 2 << 20;
const UPLOADS_DIR: &str = "uploads";

#[derive(Clone, PartialEq)]
pub(crate) enum BuildStatus {
    /// For its start.
    Waiting,
    /// Started, and waiting for its turn.
    Queued,
    Building,
    Ready,
    Failed(String),
}

impl BuildStatus {
    fn is_under_way(&self) -> bool {
        matches!(self, Self::Queued | Self::Building)
    }

    fn is_finished(&self) -> bool {
        matches!(self, Self::Ready | Self::Failed(_))
    }
}

/// The sizes of the sandboxes that are made from a build.
#[derive(Clone, Copy)]
pub(crate) struct BuildShape {
    /// Of a sandbox that asks for none.
    pub sizes: Sizes,
    pub limits: Limits,
}

pub(crate) struct Build {
    pub id: String,
    pub template: TaggedName,
    pub created: i64,
    sizes: TemplateSizes,
    limits: Limits,
    progress: Mutex<Progress>,
}

pub(crate) struct Progress {
    pub status: BuildStatus,
    pub log: Vec<LogLine>,
    log_bytes: usize,
}

pub(crate) struct LogLine {
    pub time: i64,
    pub text: String,
}

impl Build {
    pub(crate) fn progress(&self) -> MutexGuard<'_, Progress> {
        lock(&self.progress)
    }

    pub(crate) fn status(&self) -> BuildStatus {
        self.progress().status.clone()
    }

    fn log(&self, line: &str) {
        let mut progress = self.progress();
        if progress.log_bytes >= MAX_LOG_BYTES {
            return;
        }
        progress.log_bytes += line.len() + size_of::<LogLine>();
        let is_full = progress.log_bytes >= MAX_LOG_BYTES;
        let text = if is_full { "the log ends here, at its limit of 2 MiB" } else { line };
        progress.log.push(LogLine { time: now(), text: text.into() });
    }
}

/// An upload that a client has been invited to make.
pub(crate) struct ExpectedUpload {
    token_hash: String,
    pub tenant: String,
    pub path: PathBuf,
}

/// The answer to a client that asks whether to upload an archive.
pub(crate) struct UploadOffer {
    pub is_present: bool,
    /// Lets anyone upload the archive, once.
    pub token: String,
}

struct TenantBuilds {
    /// The oldest first.
    builds: VecDeque<Arc<Build>>,
    uploads: VecDeque<ExpectedUpload>,
    turns: Arc<Semaphore>,
}

impl Default for TenantBuilds {
    fn default() -> Self {
        Self {
            builds: VecDeque::new(),
            uploads: VecDeque::new(),
            turns: Arc::new(Semaphore::new(MAX_RUNNING)),
        }
    }
}

impl TenantBuilds {
    fn running(&self) -> impl Iterator<Item = &Arc<Build>> {
        self.builds.iter().filter(|build| build.status().is_under_way())
    }

    fn has_unfinished_build(&self) -> bool {
        self.builds.iter().any(|build| !build.status().is_finished())
    }

    fn finished_count(&self) -> usize {
        self.builds.iter().filter(|build| build.status().is_finished()).count()
    }

    fn forget_old_builds(&mut self) {
        while self.finished_count() > MAX_FINISHED
            && let Some(oldest) = self.builds.iter().position(|build| build.status().is_finished())
        {
            self.builds.remove(oldest);
        }
    }

    /// If need be, forgets a build that was never started.
    fn make_room(&mut self) -> Result<()> {
        if self.builds.len() - self.finished_count() < MAX_UNFINISHED {
            return Ok(());
        }
        let Some(oldest) = self.builds.iter().position(|build| build.status() == BuildStatus::Waiting) else {
            return Err(Kind::Quota
                .because(format!("{MAX_UNFINISHED} builds are running or queued"))
                .in_e2b_words("you have reached the maximum number of concurrent template builds"));
        };
        self.builds.remove(oldest);
        Ok(())
    }
}

pub(crate) struct Builds {
    templates: Arc<Templates>,
    tenants: Arc<Tenants>,
    admission: Arc<Admission>,
    access: Arc<AccessResolver>,
    images: Arc<Images>,
    deployment: Deployment,
    options: Options,
    rules: Vec<egressd::Rule>,
    by_tenant: Mutex<BTreeMap<String, TenantBuilds>>,
    /// Held from the check of the tag quota until the build counts as running.
    starting: Mutex<()>,
}

impl Builds {
    pub(super) fn new(setup: &CatalogSetup<'_>, templates: Arc<Templates>) -> Self {
        Self {
            templates,
            tenants: Arc::clone(setup.tenants),
            admission: Arc::clone(setup.admission),
            access: Arc::clone(setup.access),
            images: Arc::clone(setup.images),
            deployment: setup.deployment.clone(),
            options: setup.options.clone(),
            rules: setup.build_rules.to_vec(),
            by_tenant: Mutex::default(),
            starting: Mutex::default(),
        }
    }

    fn running(&self, tenant: &str) -> Vec<Arc<Build>> {
        lock(&self.by_tenant).get(tenant).map(|own| own.running().cloned().collect()).unwrap_or_default()
    }

    pub(super) fn is_running(&self, id: &str) -> bool {
        lock(&self.by_tenant).values().flat_map(TenantBuilds::running).any(|build| build.id == id)
    }

    /// The tags that running builds will get count too.
    pub(super) fn check_tag_quota(&self, tenant: &str, new: &TaggedName) -> Result<()> {
        let existing = self.templates.cache_of(tenant)?.all_tags();
        let mut all: BTreeSet<_> =
            existing.iter().map(|tagged| format!("{}:{}", tagged.name, tagged.tag)).collect();
        let running = self.running(tenant);
        for TaggedName { name, tags } in running.iter().map(|build| &build.template).chain([new]) {
            all.extend(tags.iter().map(|tag| format!("{name}:{tag}")));
        }
        let quota = self.tenants.quotas.of(tenant).snapshots;
        if all.len() as u64 > quota {
            return Err(Kind::Quota.because(format!("the quota of {quota} template tags is used up")));
        }
        Ok(())
    }

    pub(crate) fn request(
        &self,
        tenant: &str,
        template: TaggedName,
        sizes: TemplateSizes,
        limits: Limits,
    ) -> Result<Arc<Build>> {
        let BuildShape { sizes: least, .. } = self.templates.shape(sizes, limits);
        least.apply_to(Options::new()).check()?;
        limits.check(least.cpus, least.memory_mib)?;
        self.check_tag_quota(tenant, &template)?;
        let progress = Mutex::new(Progress { status: BuildStatus::Waiting, log: Vec::new(), log_bytes: 0 });
        let build = Arc::new(Build { id: new_id(), template, created: now(), sizes, limits, progress });

        let mut by_tenant = lock(&self.by_tenant);
        let own = by_tenant.entry(tenant.into()).or_default();
        own.make_room()?;
        own.builds.push_back(Arc::clone(&build));
        Ok(build)
    }

    /// The template's builds that are remembered. Does not block.
    pub(crate) fn of_template(&self, tenant: &str, name: &str) -> Vec<Arc<Build>> {
        let by_tenant = lock(&self.by_tenant);
        let builds = by_tenant.get(tenant).into_iter().flat_map(|own| &own.builds);
        builds.filter(|build| build.template.name == name).cloned().collect()
    }

    pub(crate) fn shape_of(&self, build: &Build) -> BuildShape {
        self.templates.shape(build.sizes, build.limits)
    }

    /// What a build's steps may reach.
    pub(crate) fn policy(&self) -> egressd::Policy {
        self.rules.iter().cloned().fold(self.access.default_policy(), egressd::Policy::allow)
    }

    /// The template's newest build, unless `id` is given. Does not block.
    pub(crate) fn find(&self, tenant: &str, template: &str, id: Option<&str>) -> Result<Arc<Build>> {
        let name = Name::parse(template)?.name;
        let is_wanted =
            |build: &&Arc<Build>| build.template.name == name && id.is_none_or(|id| id == build.id);
        let found =
            lock(&self.by_tenant).get(tenant).and_then(|own| own.builds.iter().rfind(is_wanted).cloned());
        found.ok_or_else(|| Kind::NotFound.because(format!("that build of {name:?} was not found")))
    }

    /// Where the archive is kept that a client knows by `hash`.
    pub(crate) fn upload_path(&self, tenant: &str, hash: &str) -> PathBuf {
        self.templates.tenants_dir.join(tenant).join(UPLOADS_DIR).join(text::hash(hash))
    }

    pub(crate) fn expect_upload(&self, tenant: &str, template: &str, hash: &str) -> Result<UploadOffer> {
        self.find(tenant, template, None)?;
        let path = self.upload_path(tenant, hash);
        let token = self.deployment.new_id() + &random::token();

        let mut by_tenant = lock(&self.by_tenant);
        let is_present = path.exists();
        let uploads = &mut by_tenant.entry(tenant.into()).or_default().uploads;
        if uploads.len() >= MAX_UPLOADS {
            uploads.pop_front();
        }
        uploads.push_back(ExpectedUpload { token_hash: text::hash(&token), tenant: tenant.into(), path });
        Ok(UploadOffer { is_present, token })
    }

    /// Uses up the token. The folder of the upload's path then exists.
    pub(crate) fn redeem_upload(&self, token: &str) -> Result<ExpectedUpload> {
        let token_hash = text::hash(token);
        let found = lock(&self.by_tenant).values_mut().find_map(|own| {
            let index = own.uploads.iter().position(|upload| upload.token_hash == token_hash)?;
            own.uploads.remove(index)
        });
        let Some(upload) = found else {
            return Err(Kind::Unauthenticated.because("this upload's URL is wrong, or has been used"));
        };
        if let Some(dir) = upload.path.parent() {
            fs::create_dir_all(dir).on("create", dir)?;
        }
        Ok(upload)
    }

    /// Returns how many archives it removed. A build that has been told its files are present must still find them.
    pub(super) fn prune_uploads(&self) -> usize {
        let by_tenant = lock(&self.by_tenant);
        let mut removed = 0;
        for tenant in self.templates.tenants() {
            if !by_tenant.get(&tenant).is_some_and(TenantBuilds::has_unfinished_build) {
                removed +=
                    remove_all_but(&self.templates.tenants_dir.join(tenant).join(UPLOADS_DIR), |_| false);
            }
        }
        removed
    }

    /// Returns at once. The build goes on even if its caller goes away.
    pub(crate) fn start(
        self: &Arc<Self>,
        tenant: &str,
        build: Arc<Build>,
        recipe: Recipe,
        credentials: Option<Credentials>,
    ) -> Result<()> {
        self.admission.check_storage(tenant)?;
        let _starting = lock(&self.starting);
        self.admission.check_disk()?;
        self.check_tag_quota(tenant, &build.template)?;
        if build.status() != BuildStatus::Waiting {
            return Err(Kind::Conflict.because("this build has been started already"));
        }
        build.progress().status = BuildStatus::Queued;
        let turns = Arc::clone(&lock(&self.by_tenant).entry(tenant.into()).or_default().turns);

        let run = {
            let builds = Arc::clone(self);
            let tenant = tenant.to_owned();
            let build = Arc::clone(&build);
            move || builds.run(&tenant, &build, recipe, credentials)
        };
        let builds = Arc::clone(self);
        let tenant = tenant.to_owned();
        tokio::spawn(async move {
            let _turn = turns.acquire().await;
            build.progress().status = BuildStatus::Building;
            let outcome = builds.tenants.turns.run(&tenant, Lane::Changes, blocking(run)).await;
            tracing::info!(
                template = build.template.name,
                build = build.id,
                ready = outcome.is_ok(),
                "built"
            );
            build.progress().status = match outcome {
                Ok(()) => BuildStatus::Ready,
                Err(refusal) => BuildStatus::Failed(format!("{:.8000}", refusal.message)),
            };
            lock(&builds.by_tenant).entry(tenant).or_default().forget_old_builds();
        });
        Ok(())
    }

    fn run(
        &self,
        tenant: &str,
        build: &Arc<Build>,
        mut recipe: Recipe,
        credentials: Option<Credentials>,
    ) -> Result<()> {
        let logged = Arc::clone(build);
        let mut cache = self.templates.cache_of(tenant)?.on_progress(move |line| logged.log(line));
        cache.registries = cache.registries.credentials(credentials);

        // A pull takes memory too, and counts as a sandbox of the default size.
        let pull_ticket = self.admit(tenant, build, &self.options)?;
        let origin = cache.origin(&recipe)?;
        drop(pull_ticket);

        let options = origin.spec().sized(self.options.clone(), build.sizes.cpus, build.sizes.memory_mib);
        let options = options.disk_mib(self.shape_of(build).sizes.disk_mib);
        build.limits.check(options.cpus, options.memory_mib)?;
        recipe.limits = build.limits;
        let _ticket = self.admit(tenant, build, &options)?;
        recipe.cpus = build.sizes.cpus;
        recipe.memory_mib = build.sizes.memory_mib;
        recipe.origin = Origin::Template(origin);
        let access = Access::new(self.policy());
        let set_tags = || {
            self.images.try_to_bring_in(&cache.build_dir(&build.id));
            self.templates.set_tags(tenant, &build.template, Some(&build.id))
        };
        cache.build(&recipe, &options.access(access), &build.id, set_tags)
    }

    fn admit(&self, tenant: &str, build: &Build, options: &Options) -> Result<Ticket<'_>> {
        let usage = Usage::of_one_vm(Sizes {
            cpus: options.cpus,
            memory_mib: options.memory_mib,
            disk_mib: options.disk_mib,
        });
        self.admission.admit(&build.id, Claim { tenant: tenant.into(), usage })
    }
}
