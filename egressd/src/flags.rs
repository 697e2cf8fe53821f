//! The command-line flags that `egressd` and `sandboxd` share. They are no part of the API.

use std::env;
use std::error::Error;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::audit_log::AuditLog;
pub use crate::text_file::read_text;
use crate::{Access, AuditRecord, Cidr, HostPattern, Limits, Policy, Proxy, Rule, Secret, Settings};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const DEFAULT_NETWORK_RATE_MIB: u32 = 4096;

/// The value of a flag: one rule, or several with commas between them.
#[derive(Clone, Debug)]
pub struct Rules(Vec<Rule>);

impl Rules {
    /// The rules of a flag that was given any number of times.
    pub fn all(values: &[Self]) -> impl Iterator<Item = &Rule> {
        values.iter().flat_map(|rules| &rules.0)
    }
}

impl FromStr for Rules {
    type Err = crate::Error;

    fn from_str(text: &str) -> std::result::Result<Self, crate::Error> {
        let pieces = || text.split(',').map(str::trim).filter(|piece| !piece.is_empty());
        // It would be unclear which of a list's hosts the methods are for.
        let has_methods = pieces().any(|piece| piece.contains(char::is_whitespace));
        let is_destination = |piece: &str| piece.split('/').next().is_some_and(|host| host.contains('.'));
        let list: std::result::Result<Vec<Rule>, _> = pieces().map(str::parse).collect();
        match (text.parse(), list) {
            // A rule may have commas of its own, among its methods or in its path.
            (Ok(_), Ok(list)) if !has_methods && pieces().all(is_destination) => Ok(Self(list)),
            (Ok(rule), _) => Ok(Self(vec![rule])),
            (Err(error), _) if has_methods || pieces().next().is_none() => Err(error),
            (Err(_), list) => list.map(Self),
        }
    }
}

/// A secret that the flags name.
pub struct SecretFlag<'a> {
    /// The variable that has its value.
    pub name: &'a str,
    /// Who may receive it.
    pub hosts: Vec<HostPattern>,
    /// Whether it is also filled in in query strings.
    pub in_query: bool,
}

/// What one guest may do.
#[derive(clap::Args)]
#[command(next_help_heading = "Network")]
pub struct AccessFlags {
    /// Allow a host, such as example.com or 'GET *.example.com/v1'; or several, as in a.example,b.example
    #[arg(long, value_name = "RULE")]
    allow: Vec<Rules>,
    /// Read network rules from a TOML file
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Let the guest use the environment variable NAME in requests to HOST, without seeing its value
    #[arg(long, value_name = "NAME@HOST[,HOST]")]
    secret: Vec<String>,
    /// Also fill this secret in where the guest puts it in a URL's query string
    #[arg(long, value_name = "NAME")]
    secret_in_query: Vec<String>,
}

impl AccessFlags {
    /// `None` if no rule and no file was given.
    pub fn policy(&self) -> Result<Option<Policy>> {
        let policy = match &self.policy {
            Some(path) => read_policy(path)?,
            None if self.allow.is_empty() => return Ok(None),
            None => Policy::default(),
        };
        Ok(Some(Rules::all(&self.allow).cloned().fold(policy, Policy::allow)))
    }

    /// Takes out the values of `--secret` that mean something else to the caller.
    pub fn take_secrets(&mut self, is_taken: impl Fn(&str) -> bool) -> Vec<String> {
        self.secret.extract_if(.., |secret| is_taken(secret)).collect()
    }

    /// Each secret once, with all its hosts.
    pub fn secrets(&self) -> Result<Vec<SecretFlag<'_>>> {
        let mut secrets: Vec<SecretFlag<'_>> = Vec::new();
        for secret in &self.secret {
            // Someone may have put the value here, so the message does not quote it.
            let Some((name, hosts)) = secret.split_once('@').filter(|(name, _)| !name.contains('=')) else {
                return Err("write --secret NAME@HOST, and put the value in the variable NAME".into());
            };
            let hosts = hosts.split(',').map(str::parse).collect::<std::result::Result<Vec<_>, _>>()?;
            match secrets.iter_mut().find(|known| known.name == name.trim()) {
                Some(known) => known.hosts.extend(hosts),
                None => secrets.push(SecretFlag { name: name.trim(), hosts, in_query: false }),
            }
        }
        for name in &self.secret_in_query {
            let secret = secrets.iter_mut().find(|secret| secret.name == name.trim());
            secret.ok_or("--secret-in-query takes the NAME of a --secret")?.in_query = true;
        }
        Ok(secrets)
    }

    /// The policy and the secrets, whose values come from this process's environment.
    pub fn access(&self) -> Result<Access> {
        let secrets = self.secrets()?;
        let mut access = Access::new(self.policy()?.unwrap_or_default());
        for SecretFlag { name, hosts, in_query } in secrets {
            let value =
                env::var_os(name).ok_or_else(|| format!("the variable {name} is not set; export it"))?;
            access = access.secret(Secret::new(name, value.as_bytes(), hosts)?.in_query(in_query));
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

/// The TLS provider of both programs.
pub fn cryptography() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    crate::tls::provider()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(text: &str) -> Vec<String> {
        text.parse::<Rules>().map_or(Vec::new(), |rules| rules.0.iter().map(Rule::to_string).collect())
    }

    #[test]
    fn commas_make_a_list_unless_they_belong_to_one_rule() {
        assert_eq!(
            rules("a.test, tcp://B.test:22,192.0.2.0/24,"),
            ["a.test", "tcp://b.test:22", "192.0.2.0/24"]
        );
        assert_eq!(rules("GET,HEAD a.test/x,y"), ["GET,HEAD a.test/x,y"]);
        assert_eq!(rules("a.test/x,b.test"), ["a.test/x", "b.test"]);
        assert_eq!(rules("a.test/x,y"), ["a.test/x,y"]);
        for refused in ["GET a.test,b.test", "GET,HEAD a.test,b.test", ",", "a.test,b..test"] {
            assert!(rules(refused).is_empty(), "{refused}");
        }
    }

    #[test]
    fn an_international_name_means_its_ascii_form() {
        assert_eq!(rules("Bücher.example,*.例え.test"), ["xn--bcher-kva.example", "*.xn--r8jz45g.test"]);
        let policy = Policy::default().allow("bücher.example".parse().unwrap());
        for url in ["https://xn--bcher-kva.example/", "https://BÜCHER.example/"] {
            assert!(policy.explain(url, "GET").unwrap().is_allowed(), "{url}");
        }
    }
}
