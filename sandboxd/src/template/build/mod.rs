//! Builds a template by running steps in a sandbox. Each step that changes the disk is cached as a layer.

mod context;
mod copy;
pub(crate) mod dockerfile;
mod recipe;
mod words;

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use guest_kernel::Setup;
use snapshot::Draft;

pub(crate) use self::recipe::{Files, Origin, Recipe, Step};
use super::servers::run_aloud;
use super::{Root, Spec, Template};
use crate::error::Doing;
use crate::{Cache, Command, Error, Options, Sandbox, Snapshot, random, text};

const MAX_STEPS: usize = 1000;
const STEP_PATIENCE: Duration = Duration::from_secs(3 * 3600);

/// A random UUID, which is what E2B's SDKs expect of a build's id.
pub(crate) fn new_id() -> String {
    let hex = text::hash(random::bytes::<32>());
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}

impl Cache {
    /// `options` are those of the steps' sandbox, and give the template its sizes. `name` is called to give
    /// it its names only once its servers have started.
    pub(crate) fn build<E: From<Error>>(
        &self,
        recipe: &Recipe,
        options: &Options,
        id: &str,
        name: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let no_pruning = self.lock_file("work")?;
        no_pruning.lock_shared().on("lock", &self.shelf)?;
        let last = self.run_steps(recipe, options)?;
        let mut spec = Spec { policy: options.access.policy.clone(), ..last.spec().clone() };
        let options = spec.sized(options.clone(), recipe.cpus, recipe.memory_mib);
        (spec.cpus, spec.memory_mib) = (recipe.cpus.or(spec.cpus), recipe.memory_mib.or(spec.memory_mib));
        if !recipe.start.is_empty() || !recipe.ready.is_empty() {
            (spec.start, spec.ready) = (recipe.start.clone(), recipe.ready.clone());
        }
        let draft = Draft::new(self.build_dir(id), last.contents()?);
        draft.and_then(|draft| draft.publish(Vec::new(), spec.encode())).map_err(Error::from)?;
        let finish = || {
            if recipe.with_snapshot {
                Sandbox::create(&self.open_build(id)?, &options)?;
            }
            name()
        };
        finish().inspect_err(|_| self.discard(id))
    }

    /// What a recipe starts from, which this fetches if need be.
    pub(crate) fn origin(&self, recipe: &Recipe) -> Result<Template, Error> {
        match &recipe.origin {
            Origin::Image(reference) => self.pull(reference, recipe.pull),
            Origin::Template(template) => Ok(template.clone()),
        }
    }

    pub(super) fn run_steps(&self, recipe: &Recipe, options: &Options) -> Result<Template, Error> {
        if recipe.steps.len() > MAX_STEPS {
            return Err(Error::Invalid(format!("a template has at most {MAX_STEPS} steps")));
        }
        let disk = self.origin(recipe)?;
        let (spec, options) =
            (disk.spec().clone(), disk.spec().sized(options.clone(), recipe.cpus, recipe.memory_mib));
        options.check()?;
        // Each step brings its own user and variables, and no server is to start.
        let workdir = spec.workdir.clone().filter(|dir| dir != "/");
        let disk = disk.with_spec(Spec { from_image: spec.from_image, workdir, ..Spec::default() })?;
        let mut builder = Builder {
            cache: self,
            options,
            disk,
            spec,
            arguments: BTreeMap::new(),
            sandbox: None,
            fresh: false,
        };
        for (index, step) in recipe.steps.iter().enumerate() {
            builder.fresh = recipe.fresh_from.is_some_and(|first| first <= index);
            let title =
                format!("[{}/{}] {}", index + 1, recipe.steps.len(), text::last_lines(&step.to_string(), 1));
            builder.take(step, &title).map_err(|error| match error {
                Error::Build(why) => Error::Build(format!("{title} {why}")),
                other => Error::Build(format!("{title}: {}", text::explain(&other))),
            })?;
        }
        builder.disk.with_spec(builder.spec)
    }
}

impl Template {
    fn with_spec(&self, spec: Spec) -> Result<Self, Error> {
        let root = self.0.layers.clone().map_or_else(|| Root::Image(self.image().into()), Root::Layers);
        Self::new(&self.0.cache, self.id().into(), root, spec)
    }
}

struct Builder<'a> {
    cache: &'a Cache,
    options: Options,
    /// As the steps so far have left it.
    disk: Template,
    spec: Spec,
    /// Variables that only the steps see.
    arguments: BTreeMap<String, String>,
    /// Booted for the first step that is not cached.
    sandbox: Option<Sandbox>,
    fresh: bool,
}

impl Builder<'_> {
    fn expand(&self, text: &str) -> Result<String, Error> {
        let known = |name: &str| self.spec.env.get(name).or(self.arguments.get(name)).cloned();
        words::expand(text, &|name| {
            known(name).or_else(|| (name == "PATH").then(|| guest_kernel::wire::PATH.into()))
        })
    }

    /// Each is expanded with the variables as they were before any of them.
    fn values(&self, pairs: &[(String, String)]) -> Result<Vec<(String, String)>, Error> {
        let known = self.spec.env.iter().chain(&self.arguments);
        let mut size: usize = known.map(|(name, value)| name.len() + value.len()).sum();
        let expand = |(name, value): &(String, String)| {
            let value = self.expand(value)?;
            size += name.len() + value.len() + 1;
            let too_large = || Error::Invalid("the variables are over the limit of 1 MiB in all".into());
            (size <= words::MAX_EXPANDED).then(|| (name.clone(), value)).ok_or_else(too_large)
        };
        pairs.iter().map(expand).collect()
    }

    /// A relative path starts from the working folder, or else from the user's home.
    fn path(&self, text: &str) -> Result<String, Error> {
        let (path, dir) = (self.expand(text)?, self.spec.workdir.as_deref().unwrap_or("~"));
        Ok(if path.starts_with(['/', '~']) { path } else { format!("{}/{path}", dir.trim_end_matches('/')) })
    }

    fn take(&mut self, step: &Step, title: &str) -> Result<(), Error> {
        match step {
            Step::Run { argv, user } => {
                let variables = self.arguments.iter().map(|(name, value)| (name.as_str(), value.as_str()));
                let variables = variables.chain(self.spec.variables());
                let mut command =
                    variables.fold(Command::default().args(argv), |it, (name, value)| it.env(name, value));
                command = user.as_ref().or(self.spec.user.as_ref()).into_iter().fold(command, Command::user);
                command = self.spec.workdir.iter().fold(command, Command::current_dir);
                let cache = self.cache;
                return self.layer(title, &format!("{command:?}"), |sandbox| {
                    run_aloud(cache, command, sandbox.agent()?, STEP_PATIENCE)?
                        .map_or(Ok(()), |ending| Err(Error::Build(ending)))
                });
            }
            Step::Copy { files, source, destination, owner, mode } => {
                let owner =
                    owner.as_deref().map(|owner| self.expand(owner)).transpose()?.or(self.spec.user.clone());
                let job = copy::Job::new(self.expand(source)?, self.path(destination)?, owner, *mode)?;
                let (archive, id) = context::archive(files, &job, &self.options.scratch_dir)?;
                return self.layer(title, &format!("{job:?}{id}"), |sandbox| job.perform(sandbox, archive));
            }
            Step::Workdir(dir) => {
                let (dir, owner) = (self.path(dir)?, self.spec.user.clone());
                self.spec.workdir = Some(dir.clone());
                return self.layer(title, &format!("{:?}", (&dir, &owner)), |sandbox| {
                    copy::make_dir(sandbox, &dir, owner)
                });
            }
            Step::Env(pairs) => {
                let values = self.values(pairs)?;
                self.spec.env.extend(values);
            }
            Step::Argument(name, value) => {
                let values = self.values(&[(name.clone(), value.clone())])?;
                self.arguments.extend(values);
            }
            Step::User(user) => self.spec.user = Some(self.expand(user)?),
            Step::Entrypoint(argv) => self.spec.entrypoint = argv.clone(),
            Step::Cmd(argv) => self.spec.cmd = argv.clone(),
            Step::AsUserAtHome => {
                self.spec.user.take_if(|user| ["root", "0"].contains(&user.as_str()));
                self.spec.workdir.take_if(|dir| dir == "/");
            }
        }
        self.cache.report(title);
        Ok(())
    }

    /// `inputs` are all that `work` depends on, beside the disk.
    fn layer(
        &mut self,
        title: &str,
        inputs: &str,
        work: impl FnOnce(&Sandbox) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let disk = self.disk.clone();
        let dir = self.cache.shelf.join("steps").join(text::hash(disk.fingerprint()? + inputs));
        let cached = (!self.fresh && self.sandbox.is_none()).then(|| Snapshot::open(&dir).ok()).flatten();
        self.cache.report(&if cached.is_some() { format!("{title} (cached)") } else { title.into() });
        let layers = match cached {
            Some(layers) => layers,
            None => {
                let options = self.options.clone().cold(true).hostname("build");
                let sandbox = self.sandbox.take().map_or_else(|| Sandbox::create(&disk, &options), Ok)?;
                work(&sandbox).map_err(|error| sandbox.explain(error))?;
                sandbox.call(Some(copy::PATIENCE), |agent| Setup::new().settle().apply(&agent))?;
                let draft = dir.with_extension(random::id());
                let layers = sandbox.seal(&draft, Draft::disks_only)?;
                // Another build may have just stored the same step. This one goes on with its own.
                let _ = fs::remove_dir_all(&dir);
                let _ = fs::rename(&draft, &dir).or_else(|_| fs::remove_dir_all(&draft));
                self.sandbox = Some(sandbox);
                layers
            }
        };
        self.disk = Template::new(self.cache, disk.id().into(), Root::Layers(layers), disk.spec().clone())?;
        Ok(())
    }
}
