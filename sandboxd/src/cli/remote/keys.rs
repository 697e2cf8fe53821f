//! `key`, which manages API keys, and `env`, which hands the CLI's key to E2B's SDKs.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::client::{Client, WithJson, escape};
use crate::cli::Failure;
use crate::cli::output::{Printer, printable};
use crate::error::Doing;
use crate::files::write_private;
use crate::sandbox::trust::HOST_BUNDLE;
use crate::schema::host::TlsAuthority;
use crate::schema::keys::{Key, NewKey};
use crate::{Cache, text};

/// Where Python, requests and Node look for authorities.
const TRUST_VARIABLES: [&str; 3] = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"];

#[derive(clap::Subcommand)]
pub(in crate::cli) enum Action {
    /// Make an API key and print it; the key cannot be shown again
    Create {
        /// The tenant that the key acts for; a new name makes a new tenant [default: your own tenant]
        #[arg(long)]
        tenant: Option<String>,
        /// Let the key manage keys and the host
        #[arg(long)]
        admin: bool,
        /// Replace the tenant's quotas: sandboxes, cpus, memory (in MiB), snapshots, secrets, storage (in MiB) or
        /// rate (each key's calls a second). A quota that is not named goes back to its default
        #[arg(long, value_name = "NAME=N", value_parser = parse_quota)]
        quota: Vec<Quota>,
    },
    /// List API keys by their ids
    Ls,
    /// Revoke an API key
    Rm {
        /// The key's id, as `sandboxd key ls` shows it
        id: String,
    },
}

/// One `--quota`. The daemon checks the name.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::cli) struct Quota {
    name: String,
    limit: u64,
}

fn parse_quota(text: &str) -> Result<Quota, &'static str> {
    let (name, number) = text.split_once('=').ok_or("write NAME=N, as in sandboxes=10")?;
    let mut name = name.trim().to_ascii_lowercase();
    if name == "memory" || name == "memorymb" {
        name = "memoryMB".into();
    } else if name == "storage" || name == "storagemb" {
        name = "storageMB".into();
    }
    let limit = number.trim().parse().map_err(|_| "a quota is a whole number")?;
    Ok(Quota { name, limit })
}

pub(super) fn perform(client: &Client, out: &Printer, action: Action) -> Result<(), Failure> {
    match action {
        Action::Create { tenant, admin, quota } => {
            let limits: BTreeMap<_, _> = quota.into_iter().map(|quota| (quota.name, quota.limit)).collect();
            // An empty map would put every quota back to its default.
            let quotas = if limits.is_empty() { None } else { Some(limits) };
            let created: WithJson<Key> = client.post("/keys", &NewKey { tenant, admin, quotas })?;
            out.either(&created, printable(created.key.as_deref().unwrap_or_default()))?;
        }
        Action::Ls => {
            let keys = client.list::<Key>("/keys")?;
            out.table(&keys, ["ID", "TENANT", "ADMIN", "CREATED"], |key| {
                [key.id.clone(), key.tenant.clone(), key.admin.to_string(), key.created_at.clone()]
            })?;
        }
        Action::Rm { id } => client.delete(&format!("/keys/{}", escape(&id)))?,
    }
    Ok(())
}

pub(super) fn print_sdk_variables(client: &Client, out: &Printer) -> Result<(), Failure> {
    let url = client.url.to_string();
    let url = url.trim_end_matches('/');
    // A sandbox's ports are reached by subdomains, which an IP address cannot have.
    let authority = client.url.authority().map_or("", |authority| authority.as_str());
    let mut variables = BTreeMap::from([
        ("E2B_API_URL", url.to_owned()),
        ("E2B_SANDBOX_URL", url.to_owned()),
        ("E2B_VOLUME_API_URL", url.to_owned()),
        ("E2B_DOMAIN", authority.replace("127.0.0.1", "localhost")),
        ("E2B_API_KEY", client.key.clone()),
    ]);
    // The variables above are of use even before the daemon serves.
    if let Ok(tls) = client.get::<TlsAuthority>("/tls") {
        let port = client.url.port().map(|port| format!(":{port}")).unwrap_or_default();
        let bundle = write_bundle(&tls.certificate)?.display().to_string();
        variables.insert("E2B_DOMAIN", format!("{}{port}", tls.domain));
        variables.extend(TRUST_VARIABLES.map(|name| (name, bundle.clone())));
    }
    let exports: Vec<_> =
        variables.iter().map(|(name, value)| format!("export {name}={}", shell_quoted(value))).collect();
    Ok(out.either(&variables, exports.join("\n"))?)
}

/// Stores the authorities that this host trusts, with the daemon's, in the cache.
fn write_bundle(certificate: &str) -> Result<PathBuf, Failure> {
    let dir = Cache::default().dir().join("daemon-authorities");
    std::fs::create_dir_all(&dir).on("create", &dir)?;
    let path = dir.join(format!("{:.16}.pem", text::hash(certificate)));
    // After an earlier `eval`, the host's authorities include the daemon's.
    write_private(&path, (HOST_BUNDLE.replace(certificate, "") + certificate).as_bytes())?;
    Ok(path)
}

fn shell_quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quota_in_another_unit_is_not_taken_for_mib() {
        assert_eq!(parse_quota(" Memory = 4"), Ok(Quota { name: "memoryMB".into(), limit: 4 }));
        assert_eq!(
            parse_quota("memory_gb=4"),
            Ok(Quota { name: "memory_gb".into(), limit: 4 }),
            "the daemon refuses it by name"
        );
    }
}
