//! Builds a template by running steps in a sandbox. Each step that changes the disk is cached as a layer.

mod builder;
mod context;
mod copy;
#[cfg(feature = "cli")]
pub(crate) mod dockerfile;
mod download;
#[cfg(feature = "cli")]
mod here_documents;
mod mode;
mod mounting;
mod recipe;
mod run_mounts;
mod source;
mod stage_files;
mod unpacker;
mod words;

use std::collections::BTreeMap;

#[cfg(feature = "cli")]
use snapshot::Draft;

use self::builder::{Builder, Built};
pub(crate) use self::recipe::{
    BuildSecrets, CommandLine, CopyStep, Files, Origin, Recipe, Remote, Stage, Step,
};
#[cfg(feature = "cli")]
use super::Spec;
use super::Template;
use crate::{Cache, Error, Options, text};
#[cfg(feature = "cli")]
use crate::{Sandbox, random};

const MAX_STEPS: usize = 1000;

/// A random UUID, which is what E2B's SDKs expect of a build's id.
#[cfg(feature = "cli")]
pub(crate) fn new_id() -> String {
    let hex = text::hash(random::bytes::<32>());
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}

impl Cache {
    /// Builds `recipe` as the build `id`. The steps' sandbox runs with `options`, which also give the template's
    /// snapshot its size.
    ///
    /// `assign_tags` is called once the template's servers have started. If either fails, the build is removed.
    #[cfg(feature = "cli")]
    pub(crate) fn build<E: From<Error>>(
        &self,
        recipe: &Recipe,
        options: &Options,
        id: &str,
        assign_tags: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let _prune_guard = self.block_pruning()?;
        let built = self.run_steps(recipe, options)?;
        let spec = final_spec(built.spec(), recipe, options);
        let draft = Draft::new(self.build_dir(id), built.contents()?).map_err(Error::from)?;
        draft.publish(Vec::new(), spec.encode()).map_err(Error::from)?;
        let start_and_tag = || {
            if recipe.with_snapshot {
                let options = spec.sized(options.clone(), None, None);
                Sandbox::create(&self.open_build(id)?, &options)?;
            }
            assign_tags()
        };
        start_and_tag().inspect_err(|_| self.remove_build(id))
    }

    /// The template that a recipe starts from, through any stages. An image is pulled if need be.
    #[cfg(feature = "cli")]
    pub(crate) fn origin(&self, recipe: &Recipe) -> Result<Template, Error> {
        self.first_template(&recipe.origin, recipe)
    }

    fn first_template(&self, origin: &Origin, recipe: &Recipe) -> Result<Template, Error> {
        match origin {
            Origin::Image(reference) => self.pull(reference, recipe.pull),
            Origin::Template(template) => Ok(template.clone()),
            Origin::Stage(number) => self.first_template(&recipe.stages[number].origin, recipe),
        }
    }

    /// Returns a template with the disk and the spec that the last step leaves.
    pub(super) fn run_steps(&self, recipe: &Recipe, options: &Options) -> Result<Template, Error> {
        let count: usize = recipe.stages.values().map(|stage| stage.steps.len()).sum();
        if count + recipe.steps.len() > MAX_STEPS {
            return Err(Error::Invalid(format!("a template has at most {MAX_STEPS} steps")));
        }
        let mut built = BTreeMap::new();
        for (&number, Stage { name, origin, steps }) in &recipe.stages {
            let label = format!("{:.100} ", text::last_lines(name, 1));
            built.insert(number, self.run_stage(&label, origin, steps, recipe, &built, options)?);
        }
        Ok(self.run_stage("", &recipe.origin, &recipe.steps, recipe, &built, options)?.template)
    }

    /// `label` comes before each step's number in the log.
    fn run_stage(
        &self,
        label: &str,
        origin: &Origin,
        steps: &[Step],
        recipe: &Recipe,
        earlier: &BTreeMap<usize, Built>,
        options: &Options,
    ) -> Result<Built, Error> {
        let origin = match origin {
            Origin::Stage(number) => earlier[number].clone(),
            origin => Built { template: self.first_template(origin, recipe)?, arguments: BTreeMap::new() },
        };
        let options = origin.template.spec().sized(options.clone(), recipe.cpus, recipe.memory_mib);
        options.check()?;
        let mut builder = Builder::new(self, origin, earlier, &recipe.secrets, options)?;
        for (index, step) in steps.iter().enumerate() {
            if recipe.fresh_from == Some(index) {
                builder.stop_using_cache();
            }
            let summary = text::last_lines(&step.to_string(), 1);
            let title = format!("[{label}{}/{}] {summary}", index + 1, steps.len());
            builder.apply(step, &title).map_err(|error| match error {
                Error::Build(why) => Error::Build(format!("{title} {why}")),
                other => Error::Build(format!("{title}: {}", text::explain(&other))),
            })?;
        }
        builder.finish()
    }
}

/// The spec that the steps left, with the recipe's sizes and servers and the build's egress policy.
#[cfg(feature = "cli")]
fn final_spec(after_steps: &Spec, recipe: &Recipe, options: &Options) -> Spec {
    let mut spec = after_steps.clone();
    spec.policy = options.access.policy.clone();
    spec.cpus = recipe.cpus.or(spec.cpus);
    spec.memory_mib = recipe.memory_mib.or(spec.memory_mib);
    spec.limits = recipe.limits;
    if !recipe.start.is_empty() || !recipe.ready.is_empty() {
        spec.start = recipe.start.clone();
        spec.ready = recipe.ready.clone();
    }
    spec
}
