//! `create`, `exec`, `fork` and `rm`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use egressd::flags::AccessFlags;
use serde_json::{Value, json};

use super::FOREVER;
use super::client::{Client, escape};
use crate::cli::flags::CommandFlags;
use crate::cli::output::{Printer, line};
use crate::cli::session::{self, Guest};
use crate::cli::{Failure, OWN_FAILURE, say};
use crate::{Command, Error, text};

#[derive(clap::Args)]
pub(in crate::cli) struct Create {
    /// A template's name, or a snapshot's id or name
    #[arg(long, default_value = "base", value_name = "T")]
    template: String,
    /// Virtual CPUs [default: the template's, or the daemon's]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// Memory [default: the template's, or the daemon's]
    #[arg(long, value_name = "MIB")]
    memory: Option<u32>,
    /// How much it may add to the template's disk [default: the daemon's]
    #[arg(long, value_name = "MIB")]
    disk: Option<u32>,
    /// Boot the kernel, in place of restoring the template's snapshot
    #[arg(long)]
    cold: bool,
    /// Take a checkpoint this often, to come back to after a crash
    #[arg(long, value_name = "S")]
    checkpoint: Option<u32>,
    /// Suspend it at its time-out, and resume it on traffic
    #[arg(long)]
    auto_pause: bool,
    #[command(flatten)]
    defaults: CommandFlags,
    #[command(flatten)]
    access: AccessFlags,
}

impl Create {
    pub(super) fn body(&self) -> Result<Value, Failure> {
        let unicode = |text: OsString| text.into_string().map_err(|text| format!("{text:?} is not UTF-8"));
        let secrets = self.access.secrets()?;
        let variables =
            self.defaults.variables(&secrets.iter().map(|(name, _)| *name).collect::<Vec<_>>())?.into_iter();
        let variables = variables.map(|(name, value)| Ok((unicode(name)?, unicode(value)?)));
        // A secret that we do not have is one that the daemon keeps.
        let secrets = secrets
            .iter()
            .map(|(name, hosts)| json!({ "name": name, "hosts": hosts, "value": std::env::var(name).ok() }));
        let seconds =
            self.defaults.timeout().and_then(|limit| limit.as_millis().div_ceil(1000).try_into().ok());
        Ok(json!({
            "templateID": self.template,
            "cpuCount": self.cpus,
            "memoryMB": self.memory,
            "diskSizeMB": self.disk,
            "cold": self.cold,
            "checkpointSeconds": self.checkpoint,
            "autoPause": self.auto_pause,
            "autoResume": { "enabled": self.auto_pause },
            "timeout": seconds.unwrap_or(FOREVER),
            "envVars": variables.collect::<Result<BTreeMap<_, _>, String>>()?,
            "user": self.defaults.user,
            "workdir": self.defaults.workdir.clone().map(unicode).transpose()?,
            "network": { "policy": self.access.policy()?, "secrets": secrets.collect::<Vec<_>>() },
        }))
    }
}

struct Remote {
    client: Client,
    id: String,
}

impl Guest for Remote {
    fn agent(&self) -> Result<UnixStream, Error> {
        self.client.agent(&self.id).map_err(|error| Error::Vm(text::explain(&*error)))
    }

    fn explain(&self, error: Error) -> Error {
        match error {
            Error::Agent(guest_kernel::Error::Disconnected) => {
                Error::Vm("the sandbox was suspended, or has ended".into())
            }
            other => other,
        }
    }

    fn abandon(&self, pid: u32) {
        let _ = session::signal(self, pid, signal_hook::consts::SIGKILL);
    }
}

pub(super) fn exec(
    client: Client,
    id: String,
    flags: &CommandFlags,
    tty: bool,
    argv: &[OsString],
) -> Result<u8, Failure> {
    let info = client.call(&format!("GET /sandboxes/{}", escape(&id)), None)?;
    if info["state"] != "running" && info["lifecycle"]["autoResume"] != true {
        return Err(format!(
            "the sandbox is {}; `sandboxd resume` lets it go on",
            info["status"].as_str().unwrap_or_default()
        )
        .into());
    }
    let mut defaults = info["user"].as_str().into_iter().fold(Command::default(), Command::user);
    defaults = info["workdir"].as_str().into_iter().fold(defaults, Command::current_dir);
    let secrets = info["network"]["secrets"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|secret| secret["name"].as_str());
    let command = flags.apply(defaults.args(argv), tty, &secrets.collect::<Vec<_>>())?;
    session::attend(Arc::new(Remote { client, id }), command, tty, flags.timeout())
}

/// Those that were made are printed even if others failed.
pub(super) fn print_forks(out: &Printer, answer: &Value) -> Result<(), Failure> {
    let children = || answer.as_array().into_iter().flatten();
    if out.json {
        line(answer)?;
    } else {
        children().filter_map(|child| child["sandbox"]["sandboxID"].as_str()).try_for_each(line)?;
    }
    children().find_map(|child| child["error"]["message"].as_str()).map_or(Ok(()), |why| Err(why.into()))
}

/// Goes on past a failure.
pub(super) fn remove(client: &Client, ids: &[String]) -> u8 {
    let delete = |kind, id| client.call(&format!("DELETE /{kind}/{}", escape(id)), None);
    let failures = ids.iter().filter_map(|id| {
        delete("sandboxes", id).or_else(|error| delete("templates", id).or(Err(error))).err()
    });
    failures.fold(0, |_, error| {
        say(&text::explain(&*error));
        OWN_FAILURE
    })
}
