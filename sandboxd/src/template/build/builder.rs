//! Applies a recipe's steps, one after another, to a disk and a spec.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use guest_kernel::Setup;
use snapshot::Draft;

use super::copy::Owner;
use super::mounting::{Mounts, Surroundings};
use super::run_mounts::RunMount;
use super::source::Source;
use super::unpacker::{TIMEOUT, make_dir};
use super::{BuildSecrets, CommandLine, CopyStep, Files, Remote, Step, context, copy, download, words};
use crate::template::commands::{Outcome, run_with_progress};
use crate::template::{Root, Spec, Template};
use crate::{Cache, Command, Error, Options, Sandbox, Snapshot, random, text};

const STEP_TIMEOUT: Duration = Duration::from_secs(3 * 3600);

const DEFAULT_SHELL: [&str; 2] = ["/bin/sh", "-c"];

/// What a stage leaves.
#[derive(Clone)]
pub(super) struct Built {
    pub template: Template,
    /// The values of its ARGs, which a stage that starts from it inherits.
    pub arguments: BTreeMap<String, String>,
}

pub(super) struct Builder<'a> {
    cache: &'a Cache,
    /// The earlier stages, by their numbers.
    stages: &'a BTreeMap<usize, Built>,
    secrets: &'a BuildSecrets,
    options: Options,
    /// The disk as the steps so far have left it.
    disk: Template,
    /// The spec as the steps so far have left it.
    spec: Spec,
    /// The values of ARGs: variables that only the steps see.
    arguments: BTreeMap<String, String>,
    /// Booted for the first step that is not cached.
    sandbox: Option<Sandbox>,
    /// Whether the next step may be taken from the cache.
    uses_cache: bool,
}

/// The template for a build's sandbox: each step brings its own user and variables, and no server starts.
fn bare(template: &Template) -> Result<Template, Error> {
    let spec = template.spec();
    let workdir = spec.workdir.clone().filter(|dir| dir != "/");
    template.with_spec(Spec { from_image: spec.from_image, workdir, ..Spec::default() })
}

impl<'a> Builder<'a> {
    pub(super) fn new(
        cache: &'a Cache,
        origin: Built,
        stages: &'a BTreeMap<usize, Built>,
        secrets: &'a BuildSecrets,
        options: Options,
    ) -> Result<Self, Error> {
        let Built { template, arguments } = origin;
        let spec = template.spec().clone();
        Ok(Self {
            cache,
            stages,
            secrets,
            options,
            disk: bare(&template)?,
            spec,
            arguments,
            sandbox: None,
            uses_cache: true,
        })
    }

    /// Makes all later steps run, even if they are cached.
    pub(super) fn stop_using_cache(&mut self) {
        self.uses_cache = false;
    }

    pub(super) fn finish(self) -> Result<Built, Error> {
        Ok(Built { template: self.disk.with_spec(self.spec)?, arguments: self.arguments })
    }

    /// `title` is the step's line in the build's log.
    pub(super) fn apply(&mut self, step: &Step, title: &str) -> Result<(), Error> {
        match step {
            Step::Run { command, user, mounts } => return self.run(command, user.as_ref(), mounts, title),
            Step::Copy(step) => return self.copy(step, title),
            Step::Workdir(dir) => {
                let dir = self.expand_path(dir)?;
                let owner = self.spec.user.clone();
                self.spec.workdir = Some(dir.clone());
                let inputs = format!("({dir:?}, {owner:?})");
                return self.add_layer(title, &inputs, |sandbox| make_dir(sandbox, &dir, owner));
            }
            Step::Env(variables) => {
                let expanded = self.expand_values(variables)?;
                self.spec.env.extend(expanded);
            }
            Step::Argument { name, value } => {
                let expanded = self.expand_values(&[(name.clone(), value.clone())])?;
                self.arguments.extend(expanded);
            }
            Step::User(user) => self.spec.user = Some(self.expand(user)?),
            Step::Entrypoint(command) => self.spec.entrypoint = self.argv(command),
            Step::Cmd(command) => self.spec.cmd = self.argv(command),
            Step::Shell(argv) => self.spec.shell = argv.clone(),
            Step::AsUserAtHome => {
                if matches!(self.spec.user.as_deref(), Some("root" | "0")) {
                    self.spec.user = None;
                }
                if self.spec.workdir.as_deref() == Some("/") {
                    self.spec.workdir = None;
                }
            }
        }
        self.cache.report(title);
        Ok(())
    }

    fn copy(&mut self, step: &CopyStep, title: &str) -> Result<(), Error> {
        let CopyStep { files, source, destination, owner, mode } = step;
        let source = self.expand(source)?;
        let remote = match files {
            Files::Added(_, remote) if download::is_url(&source) => Some(remote),
            _ => None,
        };
        let may_hold_a_system = matches!(files, Files::Stage(_) | Files::Added(..));
        let owner = match owner {
            Some(owner) => Owner::Named(Some(self.expand(owner)?)),
            None if may_hold_a_system => Owner::Kept,
            None => Owner::Named(self.spec.user.clone()),
        };
        let mut destination = self.expand_path(destination)?;
        // Otherwise each file would go to the home of its own owner.
        if matches!(owner, Owner::Kept) && destination.starts_with('~') {
            destination.replace_range(..1, "/root");
        }
        let mode = mode.as_ref().map(|mode| self.expand(mode)?.parse()).transpose()?;
        let pattern = if remote.is_some() { download::DOWNLOADED } else { &source };
        let job = copy::Job::new(pattern.into(), destination, owner, mode)?;
        let source = match remote {
            Some(remote) => {
                let checksum = remote.checksum.as_ref().map(|text| self.expand(text)).transpose()?;
                download::fetch(self.cache, &self.options, &source, &Remote { checksum, ..*remote })?
            }
            None => self.find_source(files, &job)?,
        };
        let inputs = job.cache_key() + &source.cache_key()?;
        self.add_layer(title, &inputs, |sandbox| source.copy_to(sandbox, &job))?;
        // Only a boot sets up the resolver and the certificates of a system that has just come.
        if may_hold_a_system && job.may_write_in_etc() {
            self.sandbox = None;
        }
        Ok(())
    }

    fn find_source(&self, files: &Files, job: &copy::Job) -> Result<Source, Error> {
        let scratch_dir = &self.options.scratch_dir;
        let archive = match files {
            Files::Stage(number) => {
                return Ok(Source::of_stage(bare(&self.stages[number].template)?, &self.options));
            }
            Files::Upload(path) => context::uploaded(path)?,
            Files::Folder(folder) | Files::Added(folder, _) => context::of_folder(folder, job, scratch_dir)?,
            Files::Text { text, expands: true } => context::of_text(&self.expand(text)?, job, scratch_dir)?,
            Files::Text { text, expands: false } => context::of_text(text, job, scratch_dir)?,
        };
        let unpacks_in = matches!(files, Files::Added(..)).then(|| scratch_dir.clone());
        Ok(Source::Archive { archive, unpacks_in })
    }

    fn argv(&self, command: &CommandLine) -> Vec<String> {
        match command {
            CommandLine::Argv(argv) => argv.clone(),
            CommandLine::Script(script) => {
                let shell = if self.spec.shell.is_empty() {
                    DEFAULT_SHELL.map(String::from).into()
                } else {
                    self.spec.shell.clone()
                };
                [shell, vec![script.clone()]].concat()
            }
        }
    }

    fn prepare_mounts(&self, written: &[RunMount]) -> Result<Mounts<'a>, Error> {
        let surroundings = Surroundings {
            secrets: self.secrets,
            steps_dir: self.cache.steps_dir(),
            find_source: &|files, job| self.find_source(files, job),
        };
        let expand = |name: &str, value: &str| {
            if name == "target" { self.expand_path(value) } else { self.expand(value) }
        };
        let mut mounts = Mounts::default();
        for mount in written {
            mounts.add(&mount.expanded(expand)?, &surroundings)?;
        }
        Ok(mounts)
    }

    fn run(
        &mut self,
        line: &CommandLine,
        user: Option<&String>,
        mounts: &[RunMount],
        title: &str,
    ) -> Result<(), Error> {
        let mut command = Command::default().args(self.argv(line));
        for (name, value) in &self.arguments {
            command = command.env(name, value);
        }
        for (name, value) in self.spec.variables() {
            command = command.env(name, value);
        }
        let user = user.or(self.spec.user.as_ref()).cloned();
        if let Some(user) = &user {
            command = command.user(user);
        }
        if let Some(dir) = &self.spec.workdir {
            command = command.current_dir(dir);
        }
        let cache = self.cache;
        let mounts = self.prepare_mounts(mounts)?;
        let inputs = format!("{command:?}{}", mounts.cache_key);
        self.add_layer(title, &inputs, |sandbox| {
            mounts.around(sandbox, user.as_ref(), command, |command| {
                match run_with_progress(cache, command, sandbox.agent()?, STEP_TIMEOUT)? {
                    Outcome::Succeeded => Ok(()),
                    Outcome::Failed(how) => Err(Error::Build(how)),
                }
            })
        })
    }

    fn expand(&self, text: &str) -> Result<String, Error> {
        words::expand(text, &|name| self.variable(name))
    }

    fn variable(&self, name: &str) -> Option<String> {
        match self.spec.env.get(name).or(self.arguments.get(name)) {
            Some(value) => Some(value.clone()),
            None if name == "PATH" => Some(guest_kernel::wire::PATH.into()),
            None => None,
        }
    }

    /// Expands the value of each variable. No value sees another of `variables`.
    fn expand_values(&self, variables: &[(String, String)]) -> Result<Vec<(String, String)>, Error> {
        let known = self.spec.env.iter().chain(&self.arguments);
        let mut total_bytes: usize = known.map(|(name, value)| name.len() + value.len()).sum();
        let mut expanded = Vec::new();
        for (name, value) in variables {
            let value = self.expand(value)?;
            total_bytes += name.len() + value.len() + 1;
            if total_bytes > words::MAX_EXPANDED {
                return Err(Error::Invalid("the variables are over the limit of 1 MiB in all".into()));
            }
            expanded.push((name.clone(), value));
        }
        Ok(expanded)
    }

    /// A relative path starts from the working directory, or else from the user's home.
    fn expand_path(&self, text: &str) -> Result<String, Error> {
        let path = self.expand(text)?;
        if path.starts_with(['/', '~']) {
            return Ok(path);
        }
        let dir = self.spec.workdir.as_deref().unwrap_or("~");
        Ok(format!("{}/{path}", dir.trim_end_matches('/')))
    }

    /// Adds what `work` changes to the disk as a layer, or takes that layer from the cache.
    ///
    /// `inputs` must hold all that `work` depends on, other than the disk.
    fn add_layer(
        &mut self,
        title: &str,
        inputs: &str,
        work: impl FnOnce(&Sandbox) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let dir = self.cache.steps_dir().join(text::hash(self.disk.fingerprint()? + inputs));
        let layers = if self.uses_cache
            && let Ok(cached) = Snapshot::open(&dir)
        {
            self.cache.report(&format!("{title} (cached)"));
            cached
        } else {
            self.cache.report(title);
            // The sandbox would not see a later layer that came from the cache.
            self.stop_using_cache();
            self.make_layer(&dir, work)?
        };
        let spec = self.disk.spec().clone();
        self.disk = Template::new(self.cache, self.disk.id().into(), Root::Layers(layers), spec)?;
        Ok(())
    }

    /// Runs `work` in the build's sandbox, and stores the resulting disk in `dir`.
    fn make_layer(
        &mut self,
        dir: &Path,
        work: impl FnOnce(&Sandbox) -> Result<(), Error>,
    ) -> Result<Snapshot, Error> {
        let sandbox = match self.sandbox.take() {
            Some(sandbox) => sandbox,
            None => Sandbox::create(&self.disk, &self.options.clone().cold(true).hostname("build"))?,
        };
        work(&sandbox).map_err(|error| sandbox.explain(error))?;
        sandbox.call(Some(TIMEOUT), |agent| Setup::new().settle().apply(&agent))?;
        let draft = dir.with_extension(random::id());
        let layers = sandbox.snapshot_with(&draft, Draft::disks_only)?;
        // Another build may have just stored the same step. This build continues with its own layer.
        let _ = fs::remove_dir_all(dir);
        if fs::rename(&draft, dir).is_err() {
            let _ = fs::remove_dir_all(&draft);
        }
        self.sandbox = Some(sandbox);
        Ok(layers)
    }
}
