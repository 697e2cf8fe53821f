//! The command-line flags that `egressd` and `sandboxd` share. They are no part of the API.

use std::error::Error;
use std::io::Read;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::audit::AuditLog;
use crate::{Access, AuditRecord, Cidr, HostPattern, Limits, Policy, Rule, Secret, Settings};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const MAX_FILE: u64 = 16 << 20;

/// What one guest may do.
#[derive(clap::Args)]
#[command(next_help_heading = "Network")]
pub struct AccessFlags {
    /// Allow a host, such as example.com or 'GET *.example.com/v1'
    #[arg(long, value_name = "RULE")]
    allow: Vec<Rule>,
    /// Read rules from a TOML file
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Let the guest use our variable NAME in requests to HOST, without seeing it
    #[arg(long, value_name = "NAME@HOST[,HOST]")]
    secret: Vec<String>,
}

impl AccessFlags {
    /// `None` if no rule and no file was given.
    pub fn policy(&self) -> Result<Option<Policy>> {
        let read = self.policy.as_deref().map(read_policy).transpose()?;
        let given = read.or_else(|| (!self.allow.is_empty()).then(Policy::default));
        Ok(given.map(|policy| self.allow.iter().cloned().fold(policy, Policy::allow)))
    }

    /// Each secret's name and hosts.
    pub fn secrets(&self) -> Result<Vec<(&str, Vec<HostPattern>)>> {
        let mut secrets: Vec<(&str, Vec<HostPattern>)> = Vec::new();
        for secret in &self.secret {
            // Someone may have put the value here, so the message does not quote it.
            let (name, hosts) = (secret.split_once('@').filter(|(name, _)| !name.contains('=')))
                .ok_or("write --secret NAME@HOST, and put the value in the variable NAME")?;
            let hosts = hosts.split(',').map(str::parse).collect::<std::result::Result<Vec<_>, _>>()?;
            match secrets.iter_mut().find(|(known, _)| *known == name.trim()) {
                Some((_, known)) => known.extend(hosts),
                None => secrets.push((name.trim(), hosts)),
            }
        }
        Ok(secrets)
    }

    /// With each secret's value from our environment.
    pub fn access(&self) -> Result<Access> {
        self.secrets()?.into_iter().try_fold(
            Access::new(self.policy()?.unwrap_or_default()),
            |access, (name, hosts)| {
                let value =
                    env::var_os(name).ok_or_else(|| format!("the variable {name} is not set; export it"))?;
                Ok(access.secret(Secret::new(name, value.as_bytes(), hosts)?))
            },
        )
    }
}

/// What holds for every guest.
#[derive(clap::Args)]
#[command(next_help_heading = "Gateway")]
pub struct OperatorFlags {
    /// Append each decision to this file, as a line of JSON
    #[arg(long, value_name = "FILE")]
    audit_log: Option<PathBuf>,
    /// Let rules reach a private range of addresses
    #[arg(long, value_name = "CIDR")]
    allow_private: Vec<Cidr>,
    /// Give a name a fixed address
    #[arg(long, value_name = "NAME=IP", value_parser = name_and_address)]
    resolve: Vec<(String, IpAddr)>,
    /// Also trust these PEM certificates for upstream servers
    #[arg(long, value_name = "FILE")]
    upstream_ca: Vec<PathBuf>,
    /// A policy file that must also allow all that a guest does
    #[arg(long, value_name = "FILE")]
    ceiling: Option<PathBuf>,
    /// The most that each guest may send and receive in a second
    #[arg(long, default_value_t = 4096, value_name = "MIB", value_parser = clap::value_parser!(u32).range(1..))]
    network_rate: u32,
}

impl OperatorFlags {
    /// `observer` sees each decision too. `warn` hears once if the audit log cannot be written.
    pub fn settings(
        &self,
        observer: impl Fn(&AuditRecord) + Send + Sync + 'static,
        warn: fn(&str),
    ) -> Result<Settings> {
        let limits = Limits { bytes_per_second: u64::from(self.network_rate) << 20, ..Limits::default() };
        let mut settings =
            self.allow_private.iter().copied().fold(Settings::new().limits(limits), Settings::allow_private);
        for (name, address) in &self.resolve {
            settings = settings.resolve(name, *address);
        }
        for path in &self.upstream_ca {
            settings = settings.upstream_ca_pem(read_text(path)?);
        }
        settings = self
            .ceiling
            .as_deref()
            .map(read_policy)
            .transpose()?
            .into_iter()
            .fold(settings, Settings::ceiling);
        let (log, warned) =
            (self.audit_log.as_ref().map(AuditLog::open).transpose()?, std::sync::Once::new());
        Ok(settings.on_audit(move |record| {
            observer(record);
            if let Some(Err(error)) = log.as_ref().map(|log| log.write(record)) {
                warned
                    .call_once(|| warn(&format!("cannot write the audit log, so records are lost: {error}")));
            }
        }))
    }
}

fn name_and_address(text: &str) -> std::result::Result<(String, IpAddr), &'static str> {
    let pair = text.split_once('=').and_then(|(name, ip)| Some((name.to_owned(), ip.trim().parse().ok()?)));
    pair.ok_or("write NAME=IP, as in example.com=192.0.2.1")
}

/// A policy file.
pub fn read_policy(path: &Path) -> Result<Policy> {
    Policy::from_toml(&read_text(path)?).map_err(|error| format!("{}: {error}", path.display()).into())
}

/// A text file of up to 16 MiB, as any editor saves it: UTF-8, or UTF-16 with a byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    (fs::File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes)))
        .map_err(|source| crate::Error::File { path: path.into(), source })?;
    if bytes.len() as u64 > MAX_FILE {
        return Err(format!("{} is over the limit of 16 MiB", path.display()).into());
    }
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    Ok(match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    })
}

/// What both programs use for TLS.
pub fn cryptography() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    crate::gateway::provider()
}
