//! `secret`, `key` and `env`.

use std::io::{self, IsTerminal, Read};

use rustix::termios::{self, LocalModes, OptionalActions};
use serde_json::json;

use super::client::{Client, escape};
use crate::cli::output::Printer;
use crate::cli::{Failure, say};

#[derive(clap::Subcommand)]
pub(in crate::cli) enum SecretAction {
    /// Store or replace a secret; its value is our variable NAME, or else stdin
    Set { name: String },
    /// List them, without their values
    Ls,
    /// Remove one
    Rm { name: String },
}

fn read_value(name: &str) -> io::Result<String> {
    let (stdin, mut value) = (io::stdin(), String::new());
    if stdin.is_terminal() {
        say(&format!("type the value of {name}, which will not be shown"));
        let shown = termios::tcgetattr(&stdin)?;
        let mut hidden = shown.clone();
        hidden.local_modes -= LocalModes::ECHO;
        termios::tcsetattr(&stdin, OptionalActions::Now, &hidden)?;
        let read = stdin.read_line(&mut value);
        termios::tcsetattr(&stdin, OptionalActions::Now, &shown)?;
        read?;
    } else {
        stdin.take(1 << 20).read_to_string(&mut value)?;
    }
    Ok(value.trim_start_matches('\u{feff}').trim().to_owned())
}

pub(super) fn secret(client: &Client, out: &Printer, action: SecretAction) -> Result<(), Failure> {
    match action {
        SecretAction::Set { name } => {
            // Someone may have put the value here, so the message does not quote it.
            if name.contains('=') {
                return Err(
                    "give only the name here, and the value on stdin or in a variable of that name".into()
                );
            }
            let (value, path) =
                (std::env::var(&name).or_else(|_| read_value(&name))?, format!("/secrets/{}", escape(&name)));
            let stored = match client.call(&format!("GET {path}"), None) {
                Ok(_) => client.call(&format!("POST {path}"), Some(json!({ "value": value })))?,
                Err(_) => client.call("POST /secrets", Some(json!({ "name": name, "value": value })))?,
            };
            out.field(&stored, "secretID")?;
        }
        SecretAction::Ls => {
            out.table(
                &client.list("/secrets?")?,
                &[("NAME", "name"), ("VERSION", "currentVersion"), ("UPDATED", "updatedAt")],
            )?;
        }
        SecretAction::Rm { name } => drop(client.call(&format!("DELETE /secrets/{}", escape(&name)), None)?),
    }
    Ok(())
}

#[derive(clap::Subcommand)]
pub(in crate::cli) enum KeyAction {
    /// Make a key, and print it for the only time
    Create {
        /// Whose it is; a new name makes a new tenant [default: ours]
        #[arg(long)]
        tenant: Option<String>,
        /// Let it manage keys and the host
        #[arg(long)]
        admin: bool,
        /// Replace the tenant's quotas: sandboxes, cpus, memory (in MiB), snapshots or secrets. Those not named
        /// go back to their defaults
        #[arg(long, value_name = "NAME=N", value_parser = quota)]
        quota: Vec<(String, u64)>,
    },
    /// List the keys' ids
    Ls,
    /// Revoke a key by its id
    Rm { id: String },
}

fn quota(text: &str) -> Result<(String, u64), &'static str> {
    let (name, number) = text.split_once('=').ok_or("write NAME=N, as in sandboxes=10")?;
    let name = name.trim().to_ascii_lowercase();
    let name = if ["memory", "memorymb"].contains(&name.as_str()) { "memoryMB".into() } else { name };
    Ok((name, number.trim().parse().map_err(|_| "a quota is a whole number")?))
}

pub(super) fn key(client: &Client, out: &Printer, action: KeyAction) -> Result<(), Failure> {
    match action {
        KeyAction::Create { tenant, admin, quota } => {
            let quotas = (!quota.is_empty()).then(|| serde_json::Value::from_iter(quota));
            out.field(
                &client.call(
                    "POST /keys",
                    Some(json!({ "tenant": tenant, "admin": admin, "quotas": quotas })),
                )?,
                "key",
            )?;
        }
        KeyAction::Ls => {
            out.table(
                &client.list("/keys?")?,
                &[("ID", "keyID"), ("TENANT", "tenant"), ("ADMIN", "admin"), ("CREATED", "createdAt")],
            )?;
        }
        KeyAction::Rm { id } => drop(client.call(&format!("DELETE /keys/{}", escape(&id)), None)?),
    }
    Ok(())
}

pub(super) fn print_variables(client: &Client, out: &Printer) -> io::Result<()> {
    let url = client.url.to_string();
    // Ports are reached by names under the domain, which an address cannot have.
    let domain =
        client.url.authority().map(ToString::to_string).unwrap_or_default().replace("127.0.0.1", "localhost");
    let urls = ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"]
        .map(|name| (name, url.trim_end_matches('/')));
    let variables = urls.into_iter().chain([("E2B_DOMAIN", domain.as_str()), ("E2B_API_KEY", &client.key)]);
    let exports =
        variables.clone().map(|(name, value)| format!("export {name}='{}'", value.replace('\'', r"'\''")));
    out.either(&variables.collect(), exports.collect::<Vec<_>>().join("\n"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_quota_in_another_unit_is_not_taken_for_mib() {
        assert_eq!(super::quota(" Memory = 4"), Ok(("memoryMB".into(), 4)));
        assert_eq!(super::quota("memory_gb=4"), Ok(("memory_gb".into(), 4)), "the daemon refuses it by name");
    }
}
