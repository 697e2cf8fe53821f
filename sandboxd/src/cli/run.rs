//! `sandboxd run`: one command in one new sandbox.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::sync::Arc;

use egressd::flags::{AccessFlags, OperatorFlags};
use emulator::Published;

use super::accel::{self, Accel};
use super::docker_flags::{DockerFlags, PortFlag};
use super::flags::{CommandFlags, SizeFlags, StreamFlags, Strength, denial_reporter, mebibytes};
use super::{Failure, Progress, ports, remote, say, session};
use crate::error::Doing;
use crate::schema::sandboxes::Create;
use crate::template::Spec;
use crate::{Command, Error, Options, Sandbox, Template};

const EXPECTED_DESCRIPTORS: u32 = 1024;
const DEFAULT_DISK_MIB: u32 = 10_240;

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
    /// How much the sandbox may add to the template's disk, in MiB, from 16 to 61440 [default: 10240, or the daemon's]
    #[arg(long, value_name = "MIB", value_parser = mebibytes)]
    disk: Option<u32>,
    /// Boot the kernel, instead of restoring the template's snapshot
    #[arg(long)]
    cold: bool,
    /// Where the VM runs [default: thread, or process with a secret or a mount]
    #[arg(long, ignore_case = true)]
    isolation: Option<Strength>,
    #[command(flatten)]
    flags: CommandFlags,
    #[command(flatten)]
    streams: StreamFlags,
    #[command(flatten)]
    docker: DockerFlags,
    /// Remove the sandbox when the command ends, even with --detach or --name
    #[arg(long)]
    rm: bool,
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
    fn argv(&self, entrypoint: &[String], cmd: &[String]) -> Result<Vec<OsString>, Failure> {
        let mut argv = Vec::new();
        match &self.entrypoint {
            None => argv.extend(entrypoint.iter().map(OsString::from)),
            Some(program) if program.is_empty() => {}
            Some(program) => argv.push(program.clone()),
        }
        if !self.command.is_empty() {
            argv.extend_from_slice(&self.command);
        } else if self.entrypoint.is_none() {
            argv.extend(cmd.iter().map(OsString::from));
        }
        if argv.is_empty() {
            return Err("name a CMD to run, after --".into());
        }
        Ok(argv)
    }

    fn sized_options(&self, spec: &Spec) -> Result<Options, Error> {
        Ok(self.sizes.options(spec)?.disk_mib(self.disk.unwrap_or(DEFAULT_DISK_MIB)))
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
    let is_kept = arguments.streams.detach || arguments.docker.name.is_some();
    if is_kept || arguments.docker.has_volume() {
        run_in_daemon(arguments, is_kept && !arguments.rm)
    } else {
        run_here(arguments)
    }
}

fn run_in_daemon(arguments: &Arguments, is_kept: bool) -> Result<u8, Failure> {
    if arguments.isolation.is_some() || arguments.operator.is_given() {
        let why = "with -d, --name or a volume, the daemon runs the sandbox; give --isolation and the gateway's options to \
                   `sandboxd serve`";
        return Err(why.into());
    }
    let create = Create {
        template: Some(arguments.template.clone()),
        cpu_count: arguments.sizes.cpus,
        memory_mib: arguments.sizes.memory,
        disk_mib: arguments.disk,
        cold: Some(arguments.cold),
        ..remote::create::request(&arguments.flags, &arguments.access, &arguments.docker)?
    };
    remote::run::run(remote::run::Run {
        create,
        image: arguments.image.as_deref(),
        pull: arguments.pull,
        argv: &|sandbox| arguments.argv(&sandbox.entrypoint, &sandbox.cmd),
        flags: &arguments.flags,
        streams: arguments.streams,
        is_kept,
    })
}

fn run_here(arguments: &Arguments) -> Result<u8, Failure> {
    jailer::size_descriptor_table(EXPECTED_DESCRIPTORS);
    let tty = arguments.streams.tty;
    // Bad options are refused before anything slow starts.
    let mounts = arguments.docker.host_mounts(arguments.flags.user.as_ref())?;
    mounts.iter().cloned().fold(arguments.sized_options(&Spec::default())?, Options::mount).check()?;
    let access = arguments.access.access()?;
    let secret_names: Vec<_> = access.secrets.iter().map(egressd::Secret::name).collect();
    let command = arguments.flags.apply(Command::default(), tty, &secret_names)?;

    let named_template = arguments.image.is_none().then_some(arguments.template.as_str());
    let emulated_host = accel::emulated_host(arguments.accel, named_template.as_slice())?;
    let progress = Progress::new();
    // The template is built or pulled before the emulated host starts, since only sandboxes have a network there.
    let template = arguments.template(&progress)?;
    let command = command.args(arguments.argv(&template.spec().entrypoint, &template.spec().cmd)?);
    let options = arguments.sized_options(template.spec())?;
    if let Some(host) = emulated_host {
        drop(progress);
        let on_terminal = tty && std::io::stdin().is_terminal();
        return accel::run_again(&accel::for_guest(host, &options).terminal(on_terminal).publishing());
    }

    let listeners =
        arguments.docker.publish.iter().map(|&flag| listen(flag)).collect::<Result<Vec<_>, _>>()?;
    // A file server must not share an address space with a device model either.
    let default_strength = if mounts.is_empty() { Strength::default_for(&access) } else { Strength::Process };
    let isolation = arguments.isolation.unwrap_or(default_strength).isolation()?;
    let options = mounts.into_iter().fold(options, Options::mount);
    let gateway = progress.cache().gateway(arguments.operator.settings(denial_reporter(), say)?)?;
    let options = options.access(access).gateway(gateway).cold(arguments.cold).isolation(isolation);
    let sandbox = Arc::new(Sandbox::create(&template, &options)?);
    drop(progress);
    for protection in sandbox.missing_protections() {
        say(&format!("the jail works without {protection}, which this host lacks; see `sandboxd doctor`"));
    }
    for (published, &PortFlag { port, .. }) in listeners.into_iter().zip(&arguments.docker.publish) {
        let sandbox = Arc::clone(&sandbox);
        std::thread::spawn(move || {
            let Published { listener, lease: _lease, .. } = published;
            ports::forward(&listener, port, &|| Ok(sandbox.agent()?))
        });
    }
    let outcome = session::run_to_end(sandbox.clone(), command, tty, arguments.flags.timeout());
    sandbox.end();
    outcome
}

fn listen(PortFlag { address, port }: PortFlag) -> Result<Published, Error> {
    let published = Published::bind(address).doing(&format!("listen on {address}"))?;
    if address.port() == 0 {
        say(&format!("{} leads to port {port}", published.address));
    }
    Ok(published)
}
