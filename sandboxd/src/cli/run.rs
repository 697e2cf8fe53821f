//! `sandboxd run`: one command in one new sandbox.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::sync::Arc;

use egressd::flags::{AccessFlags, OperatorFlags};

use super::accel::{self, Accel};
use super::flags::{CommandFlags, SizeFlags, Strength, denial_reporter};
use super::{Failure, Progress, say, session};
use crate::template::Spec;
use crate::{Command, Sandbox};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A template's name, or the path of an ext4 image
    #[arg(long, default_value = "base", value_name = "T")]
    template: String,
    /// A container image: a name in a registry, oci:DIR[:TAG], or a `docker save` archive
    #[arg(long, value_name = "REF", conflicts_with = "template")]
    image: Option<String>,
    /// Ask the registry, even for an image that has been pulled before
    #[arg(long, requires = "image")]
    pull: bool,
    /// Run this in place of the image's ENTRYPOINT; '' means none
    #[arg(long, value_name = "PROGRAM")]
    entrypoint: Option<OsString>,
    #[command(flatten)]
    sizes: SizeFlags,
    /// How much it may add to the template's disk, from 16 to 61440
    #[arg(long, default_value_t = 10_240, value_name = "MIB")]
    disk: u32,
    /// Boot the kernel, in place of restoring the template's snapshot
    #[arg(long)]
    cold: bool,
    /// Where the VM runs [default: thread, or process with a secret]
    #[arg(long, ignore_case = true)]
    isolation: Option<Strength>,
    #[command(flatten)]
    flags: CommandFlags,
    /// Run on a terminal
    #[arg(short, long)]
    tty: bool,
    /// What runs the sandbox
    #[arg(long, env = "SANDBOXD_ACCEL", default_value = "auto", ignore_case = true)]
    accel: Accel,
    /// The program and its arguments; no shell reads them [default: the image's CMD]
    #[arg(trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
    #[command(flatten)]
    access: AccessFlags,
    #[command(flatten)]
    operator: OperatorFlags,
}

impl Arguments {
    /// As Docker has it.
    fn argv(&self, spec: &Spec) -> Result<Vec<OsString>, Failure> {
        let own = |words: &[String]| Vec::from_iter(words.iter().map(OsString::from));
        let (mut argv, cmd) = match &self.entrypoint {
            Some(program) => (Vec::from_iter(Some(program.clone()).filter(|it| !it.is_empty())), Vec::new()),
            None => (own(&spec.entrypoint), own(&spec.cmd)),
        };
        argv.extend(if self.command.is_empty() { cmd } else { self.command.clone() });
        if argv.is_empty() { Err("name a CMD to run, after --".into()) } else { Ok(argv) }
    }
}

pub(super) fn run(arguments: &Arguments) -> Result<u8, Failure> {
    // Before anything slow.
    arguments.sizes.of(&Spec::default())?.disk_mib(arguments.disk).check()?;
    let access = arguments.access.access()?;
    let secrets: Vec<_> = access.secrets.iter().map(egressd::Secret::name).collect();
    let command = arguments.flags.apply(Command::default(), arguments.tty, &secrets)?;
    let host = accel::emulated_host(arguments.accel)?;
    let progress = Progress::new();
    // Built out here, since the emulated host has no network.
    let template = match &arguments.image {
        Some(image) if arguments.pull && !crate::is_emulated() => progress.cache().pull(image, true)?,
        Some(image) => progress.cache().image(image)?,
        None => progress.cache().template(&arguments.template)?,
    };
    let command = command.args(arguments.argv(template.spec())?);
    let options = arguments.sizes.of(template.spec())?.disk_mib(arguments.disk);
    if let Some(host) = host {
        drop(progress);
        let on_terminal = arguments.tty && std::io::stdin().is_terminal();
        return accel::run_again(&accel::for_guest(host, &options).terminal(on_terminal));
    }
    let isolation = arguments.isolation.unwrap_or(Strength::fit_for(&access)).isolation()?;
    let gateway = progress.cache().gateway(arguments.operator.settings(denial_reporter(), say)?)?;
    let options = options.access(access).gateway(gateway);
    let sandbox = Sandbox::create(&template, &options.cold(arguments.cold).isolation(isolation))?;
    drop(progress);
    for protection in sandbox.missing_protections() {
        say(&format!("the jail works without {protection}, which this host lacks"));
    }
    let sandbox = Arc::new(sandbox);
    let code = session::attend(Arc::clone(&sandbox) as _, command, arguments.tty, arguments.flags.timeout());
    sandbox.end();
    code
}
