//! What a sandbox was asked to be able to reach, and what that means to the gateway.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use egressd::{Access, Cidr, Destination, HeaderRule, HostPattern, Policy, Secret, Socks5, ValuePart};
use serde::{Deserialize, Serialize};

use crate::daemon::refusal::{Kind, Result, unsupported};
use crate::daemon::tenants::Tenants;

const SECRET_PREFIX: &str = "${e2b.secrets.";
const MAX_RULES: usize = 10_000;
/// A shorter word in a header is not taken for a secret.
const MIN_TOKEN_BYTES: usize = 8;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Egress {
    /// Replaces the operator's default policy.
    pub policy: Option<Policy>,
    /// These rules win over `deny_out`, as in E2B.
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
    /// Header values, by host and then by header name. A value may name stored secrets.
    pub headers: BTreeMap<String, BTreeMap<String, String>>,
    pub secrets: Vec<Grant>,
    /// The caller's `allow_internet_access`. `Some(false)` denies all that `allow_out` does not list.
    pub internet: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Proxy>,
    /// Only shown again: the gateway answers a query to any server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dns_servers: Option<Vec<Ipv4Addr>>,
}

/// The SOCKS5 proxy that all of a sandbox's connections go through.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Proxy {
    pub address: String,
    pub user: Option<String>,
    pub password: Option<String>,
    pub tls: Option<ProxyTls>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ProxyTls {
    pub server_name: Option<String>,
    /// In PEM.
    pub authorities: Option<String>,
}

impl Proxy {
    pub(in crate::daemon) fn to_socks(&self) -> Result<Socks5> {
        let mut socks = Socks5::new(&self.address)?;
        if self.user.is_some() || self.password.is_some() {
            let user = self.user.as_deref().unwrap_or_default();
            socks = socks.login(user, self.password.as_deref().unwrap_or_default())?;
        }
        if let Some(ProxyTls { server_name, authorities }) = &self.tls {
            socks = socks.tls(server_name.as_deref(), authorities.as_deref())?;
        }
        Ok(socks)
    }
}

impl Egress {
    pub(super) fn may_use_stored_secrets(&self) -> bool {
        !self.secrets.is_empty() || !self.headers.is_empty()
    }
}

/// A secret whose placeholder the guest gets.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub name: String,
    pub hosts: Vec<String>,
    /// Without a value, the tenant's stored secret of this name is used.
    pub value: Option<String>,
    /// Whether the placeholder is also replaced in a URL's query string.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub in_query: bool,
}

/// What to do about a rule whose secret does not exist, or no longer fits the rule.
#[derive(Clone, Copy)]
enum IfUnusable {
    Refuse,
    LeaveOut,
}

impl IfUnusable {
    fn apply<T>(self, built: Result<T>) -> Result<Option<T>> {
        match self {
            Self::Refuse => built.map(Some),
            Self::LeaveOut => Ok(built.ok()),
        }
    }
}

/// Turns an [`Egress`] into the gateway's [`Access`], with the tenant's secrets as they are at that moment.
pub(in crate::daemon) struct AccessResolver {
    pub tenants: Arc<Tenants>,
    pub is_public_by_default: bool,
}

impl AccessResolver {
    /// Refuses rules that would mislead, and rules that [`resolve`](Self::resolve) would leave out.
    pub(in crate::daemon) fn check(&self, tenant: &str, egress: &Egress) -> Result<()> {
        let count =
            egress.allow_out.len() + egress.deny_out.len() + egress.headers.len() + egress.secrets.len();
        if count > MAX_RULES {
            return Err(Kind::Invalid.because(format!("a sandbox has at most {MAX_RULES} network rules")));
        }
        let is_public = self.is_public_by_default && egress.policy.is_none();
        let allows_domains = egress.allow_out.iter().any(|rule| rule.parse::<Cidr>().is_err());
        let denies_the_rest = egress.deny_out.iter().any(|rule| rule.trim() == "0.0.0.0/0");
        if is_public && allows_domains && !denies_the_rest {
            let why = "domains in allowOut restrict nothing unless denyOut has 0.0.0.0/0";
            return Err(Kind::Invalid.because(why));
        }
        self.build(tenant, egress, IfUnusable::Refuse)?;
        Ok(())
    }

    /// Leaves out each rule that names a secret which has since been deleted, or has grown too long for the rule.
    pub(in crate::daemon) fn resolve(&self, tenant: &str, egress: &Egress) -> Result<Access> {
        self.build(tenant, egress, IfUnusable::LeaveOut)
    }

    fn build(&self, tenant: &str, egress: &Egress, if_unusable: IfUnusable) -> Result<Access> {
        let mut access = Access::new(self.policy(egress)?);
        if let Some(proxy) = &egress.proxy {
            access = access.through(proxy.to_socks()?);
        }
        for grant in &egress.secrets {
            if let Some(secret) = if_unusable.apply(self.secret(tenant, grant))? {
                access = access.secret(secret);
            }
        }
        for (host, headers) in &egress.headers {
            for (header, template) in headers {
                if let Some(rule) = if_unusable.apply(self.header_rule(tenant, host, header, template))? {
                    access = access.header_rule(rule);
                }
            }
        }
        Ok(access)
    }

    fn secret(&self, tenant: &str, grant: &Grant) -> Result<Secret> {
        let value = match &grant.value {
            Some(value) => value.clone(),
            None => self.tenants.secrets.value_of(tenant, &grant.name)?,
        };
        Ok(Secret::new(&grant.name, value, parse_hosts(&grant.hosts)?)?.in_query(grant.in_query))
    }

    fn header_rule(&self, tenant: &str, host: &str, header: &str, template: &str) -> Result<HeaderRule> {
        let parts = expand(template, |name| self.tenants.secrets.value_of(tenant, name))?;
        Ok(HeaderRule::new(host.parse()?, header, parts)?)
    }

    /// The values that the gateway keeps from the sandbox's guest.
    pub(in crate::daemon) fn secret_values(&self, tenant: &str, egress: &Egress) -> Vec<String> {
        let stored_value = |name: &str| self.tenants.secrets.value_of(tenant, name);
        let mut values = Vec::new();
        for grant in &egress.secrets {
            values.extend(grant.value.clone().or_else(|| stored_value(&grant.name).ok()));
        }
        for template in egress.headers.values().flat_map(BTreeMap::values) {
            for part in expand(template, stored_value).unwrap_or_default() {
                if let ValuePart::Secret(value) = part {
                    values.push(value);
                }
            }
            // A caller may also write a token itself, as in `Bearer TOKEN`.
            let last_word = template.split_whitespace().last().unwrap_or_default();
            if last_word.len() >= MIN_TOKEN_BYTES {
                values.push(last_word.into());
            }
        }
        values.extend(egress.proxy.as_ref().and_then(|proxy| proxy.password.clone()));
        values
    }

    /// The policy of a sandbox that has none of its own.
    pub(in crate::daemon) fn default_policy(&self) -> Policy {
        if !self.is_public_by_default {
            return Policy::default();
        }
        Policy::default().allow("public".parse().expect("a valid rule"))
    }

    /// The same rules, and one that allows `destination`. The new rule wins over denials only if it has to.
    pub(in crate::daemon) fn allowing(&self, egress: &Egress, destination: &Destination) -> Egress {
        let mut new = egress.clone();
        let policy = egress.policy.clone().unwrap_or_else(|| self.default_policy());
        let denials = egress.deny_out.iter().filter_map(|rule| rule.parse().ok());
        let must_win = destination.stays_denied_by(denials.fold(policy.clone(), Policy::deny));
        if must_win && egress.deny_out.iter().any(|rule| rule.trim() == "0.0.0.0/0") {
            // This is E2B's way to allow a few hosts, and its SDKs can take back only what is in this list.
            let rule = destination.rule().to_string();
            new.allow_out.retain(|other| *other != rule);
            new.allow_out.push(rule);
        } else {
            new.policy = Some(policy.allow_once(destination.rule(), must_win));
        }
        new
    }

    fn policy(&self, egress: &Egress) -> Result<Policy> {
        let mut policy = egress.policy.clone().unwrap_or_else(|| self.default_policy());
        for rule in &egress.deny_out {
            policy = policy.deny(rule.parse()?);
        }
        for rule in &egress.allow_out {
            policy = policy.always(rule.parse()?);
        }
        Ok(policy)
    }
}

fn parse_hosts(hosts: &[String]) -> Result<Vec<HostPattern>> {
    hosts.iter().map(|host| Ok(host.parse()?)).collect()
}

/// Splits a header's value into text and secrets.
fn expand(template: &str, stored_value: impl Fn(&str) -> Result<String>) -> Result<Vec<ValuePart>> {
    if template.contains("${e2b.identity.") {
        return Err(unsupported("iam identity tokens"));
    }
    let mut pieces = template.split(SECRET_PREFIX);
    let mut parts = vec![ValuePart::Text(pieces.next().unwrap_or_default().into())];
    for piece in pieces {
        let Some((name, text)) = piece.split_once('}') else {
            return Err(Kind::Invalid.because(format!("a header's {SECRET_PREFIX}NAME}} lacks its brace")));
        };
        parts.push(ValuePart::Secret(stored_value(name)?));
        parts.push(ValuePart::Text(text.into()));
    }
    Ok(parts)
}
