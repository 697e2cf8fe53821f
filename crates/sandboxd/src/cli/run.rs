//! `sandboxd run`: one command in one new sandbox.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io::IsTerminal;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use egressd::AuditRecord;
use egressd::flags::{AccessFlags, OperatorFlags};

use super::accel::{self, Accel};
use super::{Failure, Progress, say, session};
use crate::template::Spec;
use crate::{Command, Error, Isolation, Options, Sandbox, lock, text};

const MAX_DENIALS_TOLD: usize = 20;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Strength {
    /// On jailed threads of this process
    Thread,
    /// In a jailed process of its own
    Process,
}

impl Strength {
    /// A secret never shares an address space with a device model, unless that is asked for.
    pub(super) fn fit_for(access: &egressd::Access) -> Self {
        if access.secrets.is_empty() { Self::Thread } else { Self::Process }
    }

    pub(super) fn isolation(self) -> Result<Isolation, Error> {
        // This path outlives an upgrade of the program's file.
        if self == Self::Process { Isolation::process("/proc/self/exe") } else { Ok(Isolation::thread()) }
    }
}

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

#[derive(clap::Args)]
pub(super) struct SizeFlags {
    /// Virtual CPUs, from 1 to 32 [default: the template's, or 1]
    #[arg(long, value_name = "N")]
    pub cpus: Option<u32>,
    /// Memory, from 64 to 262144 [default: the template's, or 512]
    #[arg(long, value_name = "MIB")]
    pub memory: Option<u32>,
}

impl SizeFlags {
    pub(super) fn of(&self, spec: &Spec) -> Result<Options, Error> {
        let options = spec.sized(Options::new(), self.cpus, self.memory);
        options.check().map(|()| options)
    }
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

fn seconds(text: &str) -> Result<Duration, String> {
    let number = text.trim().trim_end_matches(['s', 'S']).parse().ok();
    number
        .and_then(|number| Duration::try_from_secs_f64(number).ok())
        .ok_or("it must be a number of seconds".into())
}

/// How commands run.
#[derive(clap::Args)]
pub(super) struct CommandFlags {
    /// End it after this many seconds, a command with exit code 124; 0 means never
    #[arg(long, value_name = "S", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Set a variable; a name alone passes on our own value
    #[arg(short, long, value_name = "K=V")]
    env: Vec<OsString>,
    /// Run as USER or USER:GROUP, by name or number [default: user]
    #[arg(short, long)]
    pub user: Option<String>,
    /// Run in this folder [default: the user's home]
    #[arg(short, long, value_name = "DIR")]
    pub workdir: Option<OsString>,
}

impl CommandFlags {
    pub(super) fn timeout(&self) -> Option<Duration> {
        self.timeout.filter(|limit| !limit.is_zero())
    }

    /// None may have a secret's name, which would hand its value to the guest.
    pub(super) fn variables(&self, secrets: &[&str]) -> Result<Vec<(OsString, OsString)>, Failure> {
        let mut variables = Vec::new();
        for variable in &self.env {
            let mut parts = variable.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
            let name = parts.next().filter(|name| !name.is_empty()).ok_or("-e takes NAME=VALUE or NAME")?;
            if secrets.iter().any(|secret| name == *secret) {
                return Err(format!("{} is a secret, so -e may not set it", name.display()).into());
            }
            let value = parts.next().map(OsString::from).or_else(|| std::env::var_os(name));
            variables.extend(value.map(|value| (name.to_owned(), value)));
        }
        Ok(variables)
    }

    pub(super) fn apply(
        &self,
        mut command: Command,
        tty: bool,
        secrets: &[&str],
    ) -> Result<Command, Failure> {
        command = self
            .variables(secrets)?
            .into_iter()
            .fold(command, |command, (name, value)| command.env(name, value));
        command = self.user.iter().fold(command, Command::user);
        command = self.workdir.iter().fold(command, Command::current_dir);
        Ok(if tty { command.terminal(session::window_size()) } else { command })
    }
}

/// Most programs can say only that a name was not found, so we say which rule is missing.
pub(super) fn denial_reporter() -> impl Fn(&AuditRecord) + Send + Sync {
    let told = Mutex::new(BTreeSet::new());
    move |record| {
        let mut told = lock(&told);
        if !record.allowed && told.len() < MAX_DENIALS_TOLD && told.insert(record.host.clone()) {
            say(&text::last_lines(&format!("{}: {}", record.host, record.reason), 1));
        }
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
        Some(image) => progress.cache().pull(image, arguments.pull && !crate::is_emulated())?,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_out_is_any_sane_number_of_seconds() {
        assert_eq!(seconds(" 1.5s "), Ok(Duration::from_millis(1500)));
        for bad in ["", "-1", "nan", "1e99", "soon"] {
            assert!(seconds(bad).is_err(), "{bad}");
        }
    }
}
