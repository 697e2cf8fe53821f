//! `create`, whose options `mcp` shares, and whose request `run` does.

use std::collections::BTreeMap;
use std::ffi::OsString;

use egressd::flags::AccessFlags;

use super::FOREVER;
use super::client::{Client, WithJson, is_daemon_local, sandbox_path};
use super::names;
use crate::cli::docker_flags::DockerFlags;
use crate::cli::flags::{CommandFlags, mebibytes};
use crate::cli::output::{Printer, printable};
use crate::cli::{Failure, Progress, say};
use crate::schema::network::{EgressRules, Network, SecretGrant};
use crate::schema::sandboxes::{Connection, Create, Sandbox, Switch};

const TIMEOUT_HELP: &str =
    "Kill the sandbox after this many seconds, or suspend it with --auto-pause; 0 means never";

#[derive(clap::Args)]
#[group(id = "create")]
#[command(mut_arg("timeout", |timeout| timeout.help(TIMEOUT_HELP)))]
pub(in crate::cli) struct Arguments {
    /// A template's name, a snapshot's id or name, or a kept checkpoint's id
    #[arg(long, default_value = "base", value_name = "T")]
    template: String,
    /// A container image: a name in a registry, oci:DIR[:TAG], or a `docker save` archive
    #[arg(long, value_name = "REF", conflicts_with = "template")]
    image: Option<String>,
    /// Ask the registry for the image, even if it has been pulled before
    #[arg(long, requires = "image")]
    pull: bool,
    /// Virtual CPUs [default: the template's, or the daemon's]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// Memory in MiB, or with a unit as in 2g [default: the template's, or the daemon's]
    #[arg(short, long, value_name = "MIB", value_parser = mebibytes)]
    memory: Option<u32>,
    /// How much the sandbox may add to the template's disk, in MiB [default: the daemon's]
    #[arg(long, value_name = "MIB", value_parser = mebibytes)]
    disk: Option<u32>,
    /// Boot the kernel, instead of restoring the template's snapshot
    #[arg(long)]
    cold: bool,
    /// Seconds between checkpoints; after a crash, the sandbox goes back to its last checkpoint
    #[arg(long, value_name = "S")]
    checkpoint: Option<u32>,
    /// Keep this many of the last checkpoints to roll back to, up to 100
    #[arg(long, value_name = "N")]
    keep_checkpoints: Option<u32>,
    /// Suspend the sandbox at its timeout, and resume it on traffic
    #[arg(long)]
    auto_pause: bool,
    #[command(flatten)]
    defaults: CommandFlags,
    #[command(flatten)]
    docker: DockerFlags,
    #[command(flatten)]
    access: AccessFlags,
}

impl Arguments {
    pub(super) fn request(&self) -> Result<Create, Failure> {
        let create = Create {
            template: Some(self.template.clone()),
            cpu_count: self.cpus,
            memory_mib: self.memory,
            disk_mib: self.disk,
            cold: Some(self.cold),
            checkpoint_seconds: self.checkpoint,
            keep_checkpoints: self.keep_checkpoints,
            auto_pause: Some(self.auto_pause),
            auto_resume: Some(Switch { enabled: self.auto_pause }),
            timeout: Some(self.timeout_seconds()),
            ..request(&self.defaults, &self.access, &self.docker)?
        };
        with_image(create, self.image.as_deref(), self.pull)
    }

    /// The API counts whole seconds, so a fraction is rounded up.
    fn timeout_seconds(&self) -> u32 {
        let Some(timeout) = self.defaults.timeout() else { return FOREVER };
        u32::try_from(timeout.as_millis().div_ceil(1000)).unwrap_or(FOREVER)
    }
}

/// A request for a sandbox that never times out.
pub(in crate::cli) fn request(
    defaults: &CommandFlags,
    access: &AccessFlags,
    docker: &DockerFlags,
) -> Result<Create, Failure> {
    let secrets = secret_grants(access)?;
    let secret_names: Vec<_> = secrets.iter().map(|secret| secret.name.as_str()).collect();
    let mut variables = BTreeMap::new();
    for variable in defaults.variables(&secret_names)? {
        variables.insert(utf8(variable.name)?, utf8(variable.value)?);
    }
    let egress = EgressRules { policy: access.policy()?, secrets: Some(secrets), ..Default::default() };
    docker.add_to(Create {
        timeout: Some(FOREVER),
        env_vars: Some(variables),
        user: defaults.user.clone(),
        workdir: defaults.workdir.clone().map(utf8).transpose()?,
        network: Some(Network { egress, ..Network::default() }),
        ..Create::default()
    })
}

fn secret_grants(access: &AccessFlags) -> Result<Vec<SecretGrant>, Failure> {
    let mut grants = Vec::new();
    for egressd::flags::SecretFlag { name, hosts, in_query } in access.secrets()? {
        grants.push(SecretGrant {
            name: name.to_owned(),
            hosts: hosts.iter().map(ToString::to_string).collect(),
            // Without a value, the daemon uses its stored secret of this name.
            value: std::env::var(name).ok(),
            in_query,
        });
    }
    Ok(grants)
}

/// For this machine's daemon, the image is pulled here, with this user's logins and with progress shown. The daemon
/// then finds it in the cache, even on the emulated host, where only sandboxes have a network.
pub(super) fn with_image(create: Create, image: Option<&str>, pull: bool) -> Result<Create, Failure> {
    let Some(image) = image else { return Ok(create) };
    let image = oci_disk::with_absolute_path(image)?;
    let pulls_here = is_daemon_local() && !crate::is_emulated();
    if pulls_here {
        Progress::new().cache().pull(&image, pull)?;
    }
    Ok(Create { template: None, image: Some(image), pull: (pull && !pulls_here).then_some(true), ..create })
}

fn utf8(text: OsString) -> Result<String, String> {
    text.into_string().map_err(|text| format!("{text:?} is not UTF-8"))
}

/// Also says which ports the daemon has picked.
pub(super) fn send(client: &Client, request: &Create) -> Result<WithJson<Connection>, Failure> {
    // Each node of a cluster knows only its own sandboxes' names.
    if let Some(name) = &request.name
        && let Some(other) = names::sandbox_named(client, name)?
    {
        return Err(format!("the name {} is taken by the sandbox {}", name.trim(), printable(&other)).into());
    }
    let progress = Progress::spinning("creating");
    let created: WithJson<Connection> = client.post("/v2/sandboxes", request).or_else(|refusal| {
        // A template's name comes before the start of a snapshot's id.
        let Some(typed) = &request.template else { return Err(refusal) };
        let is_unknown = refusal.to_string().contains(&format!("{typed:?} was not found"));
        let candidates = if is_unknown { names::snapshots_starting_with(client, typed)? } else { Vec::new() };
        if candidates.is_empty() {
            return Err(refusal);
        }
        client.post(
            "/v2/sandboxes",
            &Create { template: Some(names::only(typed, candidates)?), ..request.clone() },
        )
    })?;
    drop(progress);
    if request.ports.iter().flatten().any(|port| port.host_port == 0) {
        for port in client.get::<Sandbox>(&sandbox_path(&created.id))?.ports {
            say(&format!("{} leads to port {}", port.address(), port.port));
        }
    }
    Ok(created)
}

pub(super) fn create(client: &Client, out: &Printer, arguments: &Arguments) -> Result<(), Failure> {
    let sandbox = send(client, &arguments.request()?)?;
    Ok(out.either(&sandbox, printable(&sandbox.id))?)
}
