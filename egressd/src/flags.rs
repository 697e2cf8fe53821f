//! The command-line flags that `egressd` and `sandboxd` share. They are no part of the API.

use std::error::Error;
use std::io::Read;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::audit::AuditLog;
use crate::{Access, AuditRecord, Cidr, HostPattern, Limits, Policy, Proxy, Rule, Secret, Settings};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const MAX_FILE_BYTES: u64 = 16 << 20;
const DEFAULT_NETWORK_RATE_MIB: u32 = 4096;

/// What one guest may do.
#[derive(clap::Args)]
#[command(next_help_heading = "Network")]
pub struct AccessFlags {
    /// Allow a host, such as example.com or 'GET *.example.com/v1'
    #[arg(long, value_name = "RULE")]
    allow: Vec<Rule>,
    /// Read network rules from a TOML file
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Let the guest use the environment variable NAME in requests to HOST, without seeing its value
    #[arg(long, value_name = "NAME@HOST[,HOST]")]
    secret: Vec<String>,
}

impl AccessFlags {
    /// `None` if no rule and no file was given.
    pub fn policy(&self) -> Result<Option<Policy>> {
        let policy = match &self.policy {
            Some(path) => read_policy(path)?,
            None if self.allow.is_empty() => return Ok(None),
            None => Policy::default(),
        };
        Ok(Some(self.allow.iter().cloned().fold(policy, Policy::allow)))
    }

    /// Each secret's name and hosts.
    pub fn secrets(&self) -> Result<Vec<(&str, Vec<HostPattern>)>> {
        let mut secrets: Vec<(&str, Vec<HostPattern>)> = Vec::new();
        for secret in &self.secret {
            // Someone may have put the value here, so the message does not quote it.
            let Some((name, hosts)) = secret.split_once('@').filter(|(name, _)| !name.contains('=')) else {
                return Err("write --secret NAME@HOST, and put the value in the variable NAME".into());
            };
            let hosts = hosts.split(',').map(str::parse).collect::<std::result::Result<Vec<_>, _>>()?;
            match secrets.iter_mut().find(|(known, _)| *known == name.trim()) {
                Some((_, known)) => known.extend(hosts),
                None => secrets.push((name.trim(), hosts)),
            }
        }
        Ok(secrets)
    }

    /// The policy and the secrets, whose values come from this process's environment.
    pub fn access(&self) -> Result<Access> {
        let secrets = self.secrets()?;
        let mut access = Access::new(self.policy()?.unwrap_or_default());
        for (name, hosts) in secrets {
            let value =
                env::var_os(name).ok_or_else(|| format!("the variable {name} is not set; export it"))?;
            access = access.secret(Secret::new(name, value.as_bytes(), hosts)?);
        }
        Ok(access)
    }
}

/// Settings that apply to every guest.
#[derive(clap::Args)]
#[command(next_help_heading = "Gateway")]
pub struct OperatorFlags {
    /// Append each network decision to this file, as a line of JSON
    #[arg(long, value_name = "FILE")]
    audit_log: Option<PathBuf>,
    /// Let network rules reach a private range of addresses
    #[arg(long, value_name = "CIDR")]
    allow_private: Vec<Cidr>,
    /// Resolve a host name to a fixed address
    #[arg(long, value_name = "NAME=IP", value_parser = name_and_address)]
    resolve: Vec<(String, IpAddr)>,
    /// Trust these PEM certificates for upstream servers, besides the system's
    #[arg(long, value_name = "FILE")]
    upstream_ca: Vec<PathBuf>,
    /// Connect through this HTTP proxy, whose URL may hold a login; or `env` for the one in HTTPS_PROXY
    #[arg(long, value_name = "URL")]
    upstream_proxy: Option<String>,
    /// Let the upstream proxy resolve names; only the proxy can then keep guests from private addresses
    #[arg(long, requires = "upstream_proxy")]
    proxy_resolves: bool,
    /// A policy file that limits every guest: what it does not allow is refused
    #[arg(long, value_name = "FILE")]
    ceiling: Option<PathBuf>,
    /// Bandwidth limit of each guest, for both directions together, in MiB a second
    #[arg(long, default_value_t = DEFAULT_NETWORK_RATE_MIB, value_name = "MIB", value_parser = clap::value_parser!(u32).range(1..))]
    network_rate: u32,
}

impl OperatorFlags {
    /// Whether any option differs from its default.
    pub fn is_given(&self) -> bool {
        let Self {
            audit_log,
            allow_private,
            resolve,
            upstream_ca,
            upstream_proxy,
            proxy_resolves: _,
            ceiling,
            network_rate,
        } = self;
        let has_lists = !allow_private.is_empty() || !resolve.is_empty() || !upstream_ca.is_empty();
        let has_values = audit_log.is_some() || upstream_proxy.is_some() || ceiling.is_some();
        has_lists || has_values || *network_rate != DEFAULT_NETWORK_RATE_MIB
    }

    /// `observer` sees each decision too. `warn` is called once if the audit log cannot be written.
    pub fn settings(
        &self,
        observer: impl Fn(&AuditRecord) + Send + Sync + 'static,
        warn: fn(&str),
    ) -> Result<Settings> {
        let limits = Limits { bytes_per_second: u64::from(self.network_rate) << 20, ..Limits::default() };
        let mut settings = Settings::new().limits(limits);
        for range in &self.allow_private {
            settings = settings.allow_private(*range);
        }
        for (name, address) in &self.resolve {
            settings = settings.resolve(name, *address);
        }
        for path in &self.upstream_ca {
            settings = settings.upstream_ca_pem(read_text(path)?);
        }
        if let Some(url) = &self.upstream_proxy {
            let proxy =
                if url.trim().eq_ignore_ascii_case("env") { Proxy::from_env()? } else { url.parse()? };
            settings =
                settings.upstream_proxy(if self.proxy_resolves { proxy.resolving_names() } else { proxy });
        }
        if let Ok(exit) = env::var(crate::exit::VARIABLE) {
            settings = settings.exit(exit.parse()?);
        }
        if let Some(path) = &self.ceiling {
            settings = settings.ceiling(read_policy(path)?);
        }
        let log = self.audit_log.as_ref().map(AuditLog::open).transpose()?;
        let warned = std::sync::Once::new();
        Ok(settings.on_audit(move |record| {
            observer(record);
            if let Some(log) = &log
                && let Err(error) = log.write(record)
            {
                warned
                    .call_once(|| warn(&format!("cannot write the audit log, so records are lost: {error}")));
            }
        }))
    }
}

fn name_and_address(text: &str) -> std::result::Result<(String, IpAddr), &'static str> {
    const ADVICE: &str = "write NAME=IP, as in example.com=192.0.2.1";
    let (name, address) = text.split_once('=').ok_or(ADVICE)?;
    let address = address.trim().parse().map_err(|_| ADVICE)?;
    Ok((name.to_owned(), address))
}

/// Reads a policy file.
pub fn read_policy(path: &Path) -> Result<Policy> {
    Policy::from_toml(&read_text(path)?).map_err(|error| format!("{}: {error}", path.display()).into())
}

/// Reads a text file of up to 16 MiB, as any editor saves it: UTF-8, or UTF-16 with a byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|source| crate::Error::File { path: path.into(), source })?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("{} is over the limit of 16 MiB", path.display()).into());
    }
    let decode_utf16 = |bytes: &[u8], to_unit: fn([u8; 2]) -> u16| {
        let (pairs, _odd_byte) = bytes.as_chunks();
        let units: Vec<_> = pairs.iter().copied().map(to_unit).collect();
        String::from_utf16_lossy(&units)
    };
    Ok(match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => decode_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => decode_utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    })
}

/// The TLS provider of both programs.
pub fn cryptography() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    crate::tls::provider()
}
