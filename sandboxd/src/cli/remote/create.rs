//! `create`, whose options `mcp` shares.

use std::collections::BTreeMap;
use std::ffi::OsString;

use egressd::flags::AccessFlags;

use super::FOREVER;
use super::client::{Client, WithJson};
use crate::cli::flags::CommandFlags;
use crate::cli::output::{Printer, printable};
use crate::cli::{Failure, Progress};
use crate::schema::network::{EgressRules, Network, SecretGrant};
use crate::schema::sandboxes::{Connection, Create, Switch};

const TIMEOUT_HELP: &str =
    "Kill the sandbox after this many seconds, or suspend it with --auto-pause; 0 means never";

#[derive(clap::Args)]
#[group(id = "create")]
#[command(mut_arg("timeout", |timeout| timeout.help(TIMEOUT_HELP)))]
pub(in crate::cli) struct Arguments {
    /// A template's name, or a snapshot's id or name
    #[arg(long, default_value = "base", value_name = "T")]
    template: String,
    /// Virtual CPUs [default: the template's, or the daemon's]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// Memory in MiB [default: the template's, or the daemon's]
    #[arg(long, value_name = "MIB")]
    memory: Option<u32>,
    /// How much the sandbox may add to the template's disk, in MiB [default: the daemon's]
    #[arg(long, value_name = "MIB")]
    disk: Option<u32>,
    /// Boot the kernel, instead of restoring the template's snapshot
    #[arg(long)]
    cold: bool,
    /// Seconds between checkpoints; after a crash, the sandbox goes back to its last checkpoint
    #[arg(long, value_name = "S")]
    checkpoint: Option<u32>,
    /// Suspend the sandbox at its timeout, and resume it on traffic
    #[arg(long)]
    auto_pause: bool,
    #[command(flatten)]
    defaults: CommandFlags,
    #[command(flatten)]
    access: AccessFlags,
}

impl Arguments {
    pub(super) fn request(&self) -> Result<Create, Failure> {
        let secrets = self.secrets()?;
        let secret_names: Vec<_> = secrets.iter().map(|secret| secret.name.as_str()).collect();
        let mut variables = BTreeMap::new();
        for variable in self.defaults.variables(&secret_names)? {
            variables.insert(utf8(variable.name)?, utf8(variable.value)?);
        }
        let workdir = self.defaults.workdir.clone().map(utf8).transpose()?;
        let egress =
            EgressRules { policy: self.access.policy()?, secrets: Some(secrets), ..Default::default() };
        Ok(Create {
            template: Some(self.template.clone()),
            cpu_count: self.cpus,
            memory_mib: self.memory,
            disk_mib: self.disk,
            cold: Some(self.cold),
            checkpoint_seconds: self.checkpoint,
            auto_pause: Some(self.auto_pause),
            auto_resume: Some(Switch { enabled: self.auto_pause }),
            timeout: Some(self.timeout_seconds()),
            env_vars: Some(variables),
            user: self.defaults.user.clone(),
            workdir,
            network: Some(Network { egress, ..Network::default() }),
            ..Create::default()
        })
    }

    fn secrets(&self) -> Result<Vec<SecretGrant>, Failure> {
        let mut grants = Vec::new();
        for (name, hosts) in self.access.secrets()? {
            grants.push(SecretGrant {
                name: name.to_owned(),
                hosts: hosts.iter().map(ToString::to_string).collect(),
                // Without a value, the daemon uses its stored secret of this name.
                value: std::env::var(name).ok(),
            });
        }
        Ok(grants)
    }

    /// The API counts whole seconds, so a fraction is rounded up.
    fn timeout_seconds(&self) -> u32 {
        let Some(timeout) = self.defaults.timeout() else { return FOREVER };
        u32::try_from(timeout.as_millis().div_ceil(1000)).unwrap_or(FOREVER)
    }
}

fn utf8(text: OsString) -> Result<String, String> {
    text.into_string().map_err(|text| format!("{text:?} is not UTF-8"))
}

pub(super) fn create(client: &Client, out: &Printer, arguments: &Arguments) -> Result<(), Failure> {
    let request = arguments.request()?;
    let progress = Progress::spinning("creating");
    let sandbox: WithJson<Connection> = client.post("/v2/sandboxes", &request)?;
    drop(progress);
    Ok(out.either(&sandbox, printable(&sandbox.id))?)
}
