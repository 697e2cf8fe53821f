//! `sandboxd template`: the templates of this machine's cache.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Write};
use std::path::{Path, PathBuf};

use egressd::flags::{AccessFlags, OperatorFlags};
use serde_json::json;

use super::accel::{self, Accel};
use super::flags::{SizeFlags, Strength, denial_reporter};
use super::output::Printer;
use super::{Failure, Progress, say};
use crate::error::Doing;
use crate::template::build::{Origin, Recipe, dockerfile, new_id};
use crate::template::builtin::{self, Builtin};
use crate::template::shelf::Name;
use crate::{Cache, text};

/// Steps may fill the disk: they are the template.
const BUILD_DISK_MIB: u32 = 60 << 10;

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// Make a template from a Dockerfile or an image, and print its name
    Build(Box<Build>),
    /// List templates
    Ls,
    /// Remove templates, or single tags; sandboxes made from them go on
    Rm {
        #[arg(required = true, value_name = "NAME[:TAG]")]
        names: Vec<String>,
    },
    /// Write a template to one file, for a host that cannot build it
    Export {
        #[arg(value_name = "NAME[:TAG]")]
        name: String,
        /// Or - for stdout
        file: PathBuf,
    },
    /// Take in an exported template, and print its name; one of that name is replaced
    Import {
        /// Or - for stdin
        file: PathBuf,
        /// What to call it instead
        #[arg(long, value_name = "NAME[:TAG]")]
        name: Option<String>,
    },
    /// Remove cached steps, and the images that no template needs
    Prune,
}

#[derive(clap::Args)]
pub(super) struct Build {
    /// What to call it; a template of this name is replaced
    #[arg(value_name = "NAME[:TAG]")]
    name: String,
    /// The folder that COPY reads from
    #[arg(default_value = ".", value_name = "DIR", conflicts_with = "image")]
    folder: PathBuf,
    /// A single-stage Dockerfile [default: DIR/Dockerfile]
    #[arg(short, long, visible_alias = "dockerfile", value_name = "FILE", conflicts_with = "image")]
    file: Option<PathBuf>,
    /// Take this image as it is: a name in a registry, oci:DIR[:TAG], or a `docker save` archive
    #[arg(long, value_name = "REF")]
    image: Option<String>,
    /// Set an ARG; a name alone passes on our own value
    #[arg(long, value_name = "K=V")]
    build_arg: Vec<String>,
    /// A shell command that is already running in each new sandbox
    #[arg(long, value_name = "CMD")]
    start: Option<String>,
    /// A shell command that succeeds once the template is ready for its snapshot
    #[arg(long, value_name = "CMD")]
    ready: Option<String>,
    /// Run every step again
    #[arg(long)]
    no_cache: bool,
    /// Ask the registry, even for an image that has been pulled before
    #[arg(long)]
    pull: bool,
    #[command(flatten)]
    sizes: SizeFlags,
    /// What runs the steps
    #[arg(long, env = "SANDBOXD_ACCEL", default_value = "auto", ignore_case = true)]
    accel: Accel,
    #[command(flatten)]
    access: AccessFlags,
    #[command(flatten)]
    operator: OperatorFlags,
}

pub(super) fn perform(action: Action, out: &Printer) -> Result<u8, Failure> {
    let cache = Cache::default();
    match action {
        Action::Build(build) => return build.perform(out),
        Action::Ls => {
            let builtins = builtin::ALL.map(
                |it| json!({ "name": it.name, "tag": "default", "buildID": "built in", "createdAt": "" }),
            );
            let built = cache.all_tags().into_iter().map(|it| {
                json!({ "name": it.name, "tag": it.tag, "buildID": it.build, "createdAt": crate::api::timestamp(it.created) })
            });
            let columns = [("NAME", "name"), ("TAG", "tag"), ("BUILD", "buildID"), ("CREATED", "createdAt")];
            out.table(&Vec::from_iter(builtins.into_iter().chain(built)), &columns)?;
        }
        Action::Rm { names } => {
            let removed = names.iter().map(|name| Ok((!cache.remove_template(name)?).then_some(name)));
            if let Some(name) = removed.collect::<Result<Vec<_>, Failure>>()?.into_iter().flatten().next() {
                return Err(format!(
                    "there is no template {name:?} to remove; `sandboxd template ls` lists them"
                )
                .into());
            }
        }
        Action::Export { name, file } => export(&name, &file)?,
        Action::Import { file, name } => {
            let _progress = Progress::spinning("importing");
            let name = if file == Path::new("-") {
                cache.import(io::stdin().lock(), name.as_deref())
            } else {
                cache.import(BufReader::new(File::open(&file).on("read", &file)?), name.as_deref())
            }?;
            out.either(&json!({ "name": name }), &name)?;
        }
        Action::Prune => {
            let removed = cache.prune()?.ok_or("a build is running; try again when it has ended")?;
            out.either(&json!({ "removed": removed }), format!("removed {removed} steps and images"))?;
        }
    }
    Ok(0)
}

/// A failure leaves an earlier file of that name as it was.
fn export(name: &str, file: &Path) -> Result<(), Failure> {
    let cache = Progress::new().cache();
    if file == Path::new("-") {
        return Ok(cache
            .export(name, &mut io::stdout())
            .and_then(|()| io::stdout().flush().doing("write"))?);
    }
    let path = std::path::absolute(file)?;
    let readable = std::os::unix::fs::PermissionsExt::from_mode(0o666);
    let mut draft = tempfile::Builder::new()
        .permissions(readable)
        .tempfile_in(path.with_file_name(""))
        .on("write", file)?;
    cache.export(name, &mut draft)?;
    Ok(draft.as_file().sync_all().and_then(|()| Ok(draft.persist(path)?)).map(drop).on("write", file)?)
}

impl Build {
    fn recipe(&self, cache: &Cache) -> Result<Recipe, Failure> {
        let (origin, steps) = match &self.image {
            Some(image) => (Origin::Image(image.clone()), Vec::new()),
            None => {
                let path = self.file.clone().unwrap_or_else(|| self.folder.join("Dockerfile"));
                let text = egressd::flags::read_text(&path)?;
                let (from, steps) =
                    dockerfile::parse(&text, &self.folder, &self.arguments()).map_err(|error| {
                        format!("{}: {}", path.display(), text::last_lines(&error.to_string(), 5))
                    })?;
                (origin(cache, from, &path)?, steps)
            }
        };
        let in_shell = |script: &Option<String>| {
            script.iter().flat_map(|it| ["/bin/sh", "-c", it].map(String::from)).collect()
        };
        Ok(Recipe {
            pull: self.pull && !crate::is_emulated(),
            fresh_from: self.no_cache.then_some(0),
            start: in_shell(&self.start),
            ready: in_shell(&self.ready),
            cpus: self.sizes.cpus,
            memory_mib: self.sizes.memory,
            with_snapshot: self.start.is_some() || self.ready.is_some() || !steps.is_empty(),
            ..Recipe::new(origin, steps)
        })
    }

    fn arguments(&self) -> BTreeMap<String, String> {
        let pairs = self.build_arg.iter().filter_map(|pair| match pair.split_once('=') {
            Some((name, value)) => Some((name.trim().into(), value.into())),
            None => Some((pair.trim().into(), std::env::var(pair.trim()).ok()?)),
        });
        pairs.collect()
    }

    fn perform(&self, out: &Printer) -> Result<u8, Failure> {
        let (name, access, progress) =
            (Name::with_tags(&self.name, &[])?, self.access.access()?, Progress::new());
        let mut recipe = self.recipe(&progress.cache())?;
        // Fetched out here, since the emulated host has no network.
        let origin = progress.cache().origin(&recipe)?;
        drop(progress);
        let options = self.sizes.of(origin.spec())?.disk_mib(BUILD_DISK_MIB);
        recipe.origin = Origin::Template(origin);
        if let Some(host) =
            recipe.with_snapshot.then(|| accel::emulated_host(self.accel)).transpose()?.flatten()
        {
            return accel::run_again(&accel::for_guest(host, &options));
        }
        let (cache, id) = (Cache::default().on_progress(say), new_id());
        let gateway = cache.gateway(self.operator.settings(denial_reporter(), say)?)?;
        let options =
            options.isolation(Strength::fit_for(&access).isolation()?).access(access).gateway(gateway);
        cache.build(&recipe, &options, &id, || cache.retag(&name.0, &name.1, Some(&id)))?;
        out.either(
            &json!({ "name": name.0, "tags": name.1, "buildID": id }),
            self.name.trim().to_ascii_lowercase(),
        )?;
        Ok(0)
    }
}

/// A template of that name comes before an image, as a local image does for Docker.
fn origin(cache: &Cache, from: String, dockerfile: &Path) -> Result<Origin, Failure> {
    if from == "scratch" {
        return Err(format!(
            "{}: FROM scratch is not supported; give a built image to --image",
            dockerfile.display()
        )
        .into());
    }
    let is_template =
        !from.contains('/') && (Builtin::called(&from).is_some() || cache.build_called(&from).is_some());
    Ok(if is_template { Origin::Template(cache.template(&from)?) } else { Origin::Image(from) })
}
