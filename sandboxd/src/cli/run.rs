//! `sandboxd run`: one command in one new sandbox.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::sync::Arc;

use egressd::flags::{AccessFlags, OperatorFlags};

use super::accel::{self, Accel};
use super::flags::{CommandFlags, SizeFlags, Strength, denial_reporter};
use super::{Failure, Progress, say, session};
use crate::template::Spec;
use crate::{Command, Error, Options, Sandbox, Template};

const EXPECTED_DESCRIPTORS: u32 = 1024;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A template's name, or the path of an ext4 image
    #[arg(long, default_value = "base", value_name = "T")]
    template: String,
    /// A container image: a name in a registry, oci:DIR[:TAG], or a `docker save` archive
    #[arg(long, value_name = "REF", conflicts_with = "template")]
    image: Option<String>,
    /// Ask the registry for the image, even if it has been pulled before
    #[arg(long, requires = "image")]
    pull: bool,
    /// Run this program instead of the image's ENTRYPOINT; '' means none
    #[arg(long, value_name = "PROGRAM")]
    entrypoint: Option<OsString>,
    #[command(flatten)]
    sizes: SizeFlags,
    /// How much the sandbox may add to the template's disk, in MiB, from 16 to 61440
    #[arg(long, default_value_t = 10_240, value_name = "MIB")]
    disk: u32,
    /// Boot the kernel, instead of restoring the template's snapshot
    #[arg(long)]
    cold: bool,
    /// Where the VM runs [default: thread, or process with a secret]
    #[arg(long, ignore_case = true)]
    isolation: Option<Strength>,
    #[command(flatten)]
    flags: CommandFlags,
    /// Run the command on a terminal
    #[arg(short, long)]
    tty: bool,
    /// What runs the sandbox
    #[arg(long, env = "SANDBOXD_ACCEL", default_value = "auto", ignore_case = true)]
    accel: Accel,
    /// The program and its arguments; no shell interprets them [default: the image's CMD]
    #[arg(trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
    #[command(flatten)]
    access: AccessFlags,
    #[command(flatten)]
    operator: OperatorFlags,
}

impl Arguments {
    /// Combines ENTRYPOINT and CMD as Docker does: `--entrypoint` also discards the image's CMD.
    fn argv(&self, spec: &Spec) -> Result<Vec<OsString>, Failure> {
        let mut argv = Vec::new();
        match &self.entrypoint {
            None => argv.extend(spec.entrypoint.iter().map(OsString::from)),
            Some(program) if program.is_empty() => {}
            Some(program) => argv.push(program.clone()),
        }
        if !self.command.is_empty() {
            argv.extend_from_slice(&self.command);
        } else if self.entrypoint.is_none() {
            argv.extend(spec.cmd.iter().map(OsString::from));
        }
        if argv.is_empty() {
            return Err("name a CMD to run, after --".into());
        }
        Ok(argv)
    }

    fn sized_options(&self, spec: &Spec) -> Result<Options, Error> {
        Ok(self.sizes.options(spec)?.disk_mib(self.disk))
    }

    fn template(&self, progress: &Progress) -> Result<Template, Error> {
        let cache = progress.cache();
        match &self.image {
            Some(image) if self.pull && !crate::is_emulated() => cache.pull(image, true),
            Some(image) => cache.image(image),
            None => cache.template(&self.template),
        }
    }
}

/// Returns the command's exit code.
pub(super) fn run(arguments: &Arguments) -> Result<u8, Failure> {
    jailer::size_descriptor_table(EXPECTED_DESCRIPTORS);
    // Bad options are refused before anything slow starts.
    arguments.sized_options(&Spec::default())?.check()?;
    let access = arguments.access.access()?;
    let secret_names: Vec<_> = access.secrets.iter().map(egressd::Secret::name).collect();
    let command = arguments.flags.apply(Command::default(), arguments.tty, &secret_names)?;

    let emulated_host = accel::emulated_host(arguments.accel)?;
    let progress = Progress::new();
    // The template is built or pulled before the emulated host starts, since that host has no network.
    let template = arguments.template(&progress)?;
    let command = command.args(arguments.argv(template.spec())?);
    let options = arguments.sized_options(template.spec())?;
    if let Some(host) = emulated_host {
        drop(progress);
        let on_terminal = arguments.tty && std::io::stdin().is_terminal();
        return accel::run_again(&accel::for_guest(host, &options).terminal(on_terminal));
    }

    let isolation = arguments.isolation.unwrap_or(Strength::default_for(&access)).isolation()?;
    let gateway = progress.cache().gateway(arguments.operator.settings(denial_reporter(), say)?)?;
    let options = options.access(access).gateway(gateway).cold(arguments.cold).isolation(isolation);
    let sandbox = Arc::new(Sandbox::create(&template, &options)?);
    drop(progress);
    for protection in sandbox.missing_protections() {
        say(&format!("the jail works without {protection}, which this host lacks"));
    }
    let outcome = session::run_to_end(sandbox.clone(), command, arguments.tty, arguments.flags.timeout());
    sandbox.end();
    outcome
}
