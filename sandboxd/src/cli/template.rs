//! `sandboxd template`: the templates of this machine's cache.

use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::io::{self, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use egressd::flags::{AccessFlags, OperatorFlags};
use serde::Serialize;

use super::accel::{self, Accel};
use super::flags::{SizeFlags, Strength, denial_reporter};
use super::output::Printer;
use super::{Failure, Progress, build_secrets, say};
use crate::error::Doing;
use crate::schema::timestamp;
use crate::template::build::{Origin, Recipe, dockerfile, new_id};
use crate::template::builtin::{self, Builtin};
use crate::template::names::Name;
use crate::{Cache, Error, Template, text};

/// The steps may fill the disk, since what they write is the template.
const BUILD_DISK_MIB: u32 = 60 << 10;

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// Make a template from a Dockerfile or an image, and print its name
    Build(Box<Build>),
    /// List templates
    Ls,
    /// Remove templates or single tags; sandboxes made from them keep running
    Rm {
        /// The templates or tags to remove
        #[arg(required = true, value_name = "NAME[:TAG]")]
        names: Vec<String>,
    },
    /// Write a template to one file, for a host that cannot build the template
    Export {
        /// The template to export
        #[arg(value_name = "NAME[:TAG]")]
        name: String,
        /// The file to write, or - for stdout
        file: PathBuf,
    },
    /// Import an exported template, and print its name; a template of that name is replaced
    Import {
        /// The file to read, or - for stdin
        file: PathBuf,
        /// The template's new name [default: the name it was exported under]
        #[arg(long, value_name = "NAME[:TAG]")]
        name: Option<String>,
    },
    /// Remove cached build steps, and the images that no template needs
    Prune,
}

/// One row of `template ls`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Listed {
    name: String,
    tag: String,
    #[serde(rename = "buildID")]
    build: String,
    /// Empty for a built-in template.
    created_at: String,
}

#[derive(Serialize)]
struct Imported<'a> {
    name: &'a str,
}

#[derive(Serialize)]
struct Pruned {
    /// How many cached steps and images.
    removed: usize,
}

pub(super) fn perform(action: Action, out: &Printer) -> Result<u8, Failure> {
    match action {
        Action::Build(build) => return build.perform(out),
        Action::Ls => list(out)?,
        Action::Rm { names } => remove(&names)?,
        Action::Export { name, file } => export(&name, &file)?,
        Action::Import { file, name } => import(&file, name.as_deref(), out)?,
        Action::Prune => prune(out)?,
    }
    Ok(0)
}

fn list(out: &Printer) -> io::Result<()> {
    let mut templates = Vec::new();
    for builtin in builtin::ALL {
        templates.push(Listed {
            name: builtin.name.into(),
            tag: "default".into(),
            build: "built in".into(),
            created_at: String::new(),
        });
    }
    for tagged in Cache::default().all_tags() {
        templates.push(Listed {
            name: tagged.name,
            tag: tagged.tag,
            build: tagged.build,
            created_at: timestamp(tagged.created),
        });
    }
    out.table(&templates, ["NAME", "TAG", "BUILD", "CREATED"], |template| {
        [template.name.clone(), template.tag.clone(), template.build.clone(), template.created_at.clone()]
    })
}

/// A name that does not exist is an error, but only after the other names have been removed.
fn remove(names: &[String]) -> Result<(), Failure> {
    let cache = Cache::default();
    let mut missing = Vec::new();
    for name in names {
        let existed = cache.remove_template(name)?;
        if !existed {
            missing.push(name);
        }
    }
    if let Some(name) = missing.first() {
        return Err(
            format!("there is no template {name:?} to remove; `sandboxd template ls` lists them").into()
        );
    }
    Ok(())
}

/// A failure leaves an existing `file` as it was.
fn export(name: &str, file: &Path) -> Result<(), Failure> {
    let cache = Progress::new().cache();
    if file == Path::new("-") {
        cache.export(name, &mut io::stdout())?;
        io::stdout().flush().doing("write")?;
        return Ok(());
    }
    let path = std::path::absolute(file)?;
    let dir = path.with_file_name("");
    // The umask decides who may read the file; a temporary file would be private.
    let permissions = Permissions::from_mode(0o666);
    let mut draft = tempfile::Builder::new().permissions(permissions).tempfile_in(dir).on("write", file)?;
    cache.export(name, &mut draft)?;
    draft.as_file().sync_all().on("write", file)?;
    draft.persist(path).map_err(io::Error::from).on("write", file)?;
    Ok(())
}

fn import(file: &Path, new_name: Option<&str>, out: &Printer) -> Result<(), Failure> {
    let cache = Cache::default();
    let _progress = Progress::spinning("importing");
    let name = if file == Path::new("-") {
        cache.import(io::stdin().lock(), new_name)?
    } else {
        let reader = BufReader::new(File::open(file).on("read", file)?);
        cache.import(reader, new_name)?
    };
    Ok(out.either(&Imported { name: &name }, &name)?)
}

fn prune(out: &Printer) -> Result<(), Failure> {
    let Some(removed) = Cache::default().prune()? else {
        return Err("a build is running; try again when it has ended".into());
    };
    Ok(out.either(&Pruned { removed }, format!("removed {removed} steps and images"))?)
}

#[derive(clap::Args)]
#[command(
    after_help = "--secret also takes Docker's forms id=ID,src=FILE and id=ID,env=NAME, for RUN --mount=type=secret."
)]
pub(super) struct Build {
    /// The new template's name; a template of this name is replaced
    #[arg(value_name = "NAME[:TAG]")]
    name: String,
    /// The directory that COPY reads from
    #[arg(default_value = ".", value_name = "DIR", conflicts_with = "image")]
    context: PathBuf,
    /// The Dockerfile [default: DIR/Dockerfile]
    #[arg(short, long, visible_alias = "dockerfile", value_name = "FILE", conflicts_with = "image")]
    file: Option<PathBuf>,
    /// Use this image unchanged: a name in a registry, oci:DIR[:TAG], or a `docker save` archive
    #[arg(long, value_name = "REF")]
    image: Option<String>,
    /// Set a Dockerfile's ARG; a name alone copies the value from your environment
    #[arg(long, value_name = "K=V")]
    build_arg: Vec<String>,
    /// Build this stage of the Dockerfile [default: the last]
    #[arg(long, value_name = "STAGE", conflicts_with = "image")]
    target: Option<String>,
    /// A shell command that is already running in each new sandbox
    #[arg(long, value_name = "CMD")]
    start: Option<String>,
    /// A shell command that succeeds once the template is ready for its snapshot
    #[arg(long, value_name = "CMD")]
    ready: Option<String>,
    /// Run every step again, instead of using cached steps
    #[arg(long)]
    no_cache: bool,
    /// Ask the registry for the image, even if it has been pulled before
    #[arg(long)]
    pull: bool,
    #[command(flatten)]
    sizes: SizeFlags,
    /// What runs the build's steps
    #[arg(long, env = "SANDBOXD_ACCEL", default_value = "auto", ignore_case = true)]
    accel: Accel,
    #[command(flatten)]
    access: AccessFlags,
    #[command(flatten)]
    operator: OperatorFlags,
}

/// What `--json` prints.
#[derive(Serialize)]
struct Built {
    name: String,
    tags: Vec<String>,
    #[serde(rename = "buildID")]
    build: String,
}

impl Build {
    fn perform(mut self, out: &Printer) -> Result<u8, Failure> {
        let secret_flags = self.access.take_secrets(build_secrets::is_one);
        let (name, tags) = Name::with_tags(&self.name, &[])?;
        let access = self.access.access()?;

        let progress = Progress::new();
        // The origins are fetched before the emulated host starts, since only sandboxes have a network there.
        let mut recipe = self.recipe(&progress.cache())?;
        if recipe.may_download() {
            builtin::BASE.template(&progress.cache())?;
        }
        let origin = progress.cache().origin(&recipe)?;
        drop(progress);
        let options = self.sizes.options(origin.spec())?.disk_mib(BUILD_DISK_MIB);
        // A build without a snapshot starts no VM, so it needs no KVM.
        if recipe.with_snapshot
            && let Some(host) = accel::emulated_host(self.accel, &[])?
        {
            // A second sandbox may download for the steps' own.
            let options = options.clone().memory_mib(options.memory_mib.saturating_mul(2));
            return accel::run_again(&accel::for_guest(host, &options));
        }

        // Only now, as a pipe can be read only once.
        recipe.secrets = build_secrets::read(&secret_flags)?;
        let cache = Cache::default().on_progress(say);
        let gateway = cache.gateway(self.operator.settings(denial_reporter(), say)?)?;
        let isolation = Strength::default_for(&access).isolation()?;
        let options = options.isolation(isolation).access(access).gateway(gateway);
        let id = new_id();
        cache.build(&recipe, &options, &id, || cache.retag(&name, &tags, Some(&id)))?;
        out.either(&Built { name, tags, build: id }, self.name.trim().to_ascii_lowercase())?;
        Ok(0)
    }

    fn recipe(&self, cache: &Cache) -> Result<Recipe, Failure> {
        let mut recipe = match &self.image {
            Some(image) => Recipe::new(Origin::Template(cache.pull(image, self.pulls())?), Vec::new()),
            None => self.read_dockerfile(cache)?,
        };
        recipe.fresh_from = self.no_cache.then_some(0);
        recipe.start = shell_argv(self.start.as_deref());
        recipe.ready = shell_argv(self.ready.as_deref());
        recipe.cpus = self.sizes.cpus;
        recipe.memory_mib = self.sizes.memory;
        let has_steps = !recipe.steps.is_empty() || !recipe.stages.is_empty();
        recipe.with_snapshot = self.start.is_some() || self.ready.is_some() || has_steps;
        Ok(recipe)
    }

    fn pulls(&self) -> bool {
        self.pull && !crate::is_emulated()
    }

    fn read_dockerfile(&self, cache: &Cache) -> Result<Recipe, Failure> {
        let path = self.file.clone().unwrap_or_else(|| self.context.join("Dockerfile"));
        let text = egressd::flags::read_text(&path)?;
        let mut recipe =
            dockerfile::parse(&text, &self.context, &self.build_arguments(), self.target.as_deref())
                .map_err(|error| {
                    format!("{}: {}", path.display(), text::last_lines(&error.to_string(), 5))
                })?;
        for origin in recipe.stages.values_mut().map(|stage| &mut stage.origin).chain([&mut recipe.origin]) {
            if let Origin::Image(name) = origin {
                *origin = Origin::Template(find_origin(cache, name, self.pulls())?);
            }
        }
        Ok(recipe)
    }

    fn build_arguments(&self) -> BTreeMap<String, String> {
        let mut arguments = BTreeMap::new();
        for typed in &self.build_arg {
            if let Some((name, value)) = typed.split_once('=') {
                arguments.insert(name.trim().to_owned(), value.to_owned());
            } else if let Ok(value) = std::env::var(typed.trim()) {
                arguments.insert(typed.trim().to_owned(), value);
            }
        }
        arguments
    }
}

/// The arguments that run `script` in a shell; empty if there is no script.
fn shell_argv(script: Option<&str>) -> Vec<String> {
    match script {
        Some(script) => vec!["/bin/sh".into(), "-c".into(), script.into()],
        None => Vec::new(),
    }
}

/// What FROM names. A template wins over a registry's image of the same name, as a local image does in Docker.
fn find_origin(cache: &Cache, name: &str, pulls: bool) -> Result<Template, Error> {
    if name == "scratch" {
        return cache.scratch();
    }
    // `docker` alone is a registry's image, and `docker:default` is ours.
    let builtin = if name.contains(':') { Builtin::called(name) } else { Builtin::reserving(name) };
    let is_template = !name.contains('/') && (builtin.is_some() || cache.build_called(name).is_some());
    if is_template { cache.template(name) } else { cache.pull(name, pulls) }
}
