//! What a sandbox may reach, as a pure function.

mod host;
mod path;
mod rule;

use std::fmt;
use std::net::IpAddr;

pub use host::{Cidr, HostPattern, is_public, normal_name, split_port, typed_name};
pub use path::Path;
pub use rule::Rule;
use serde::{Deserialize, Serialize};

use crate::Error;

macro_rules! stored_as_text {
    ($($name:ty),*) => {$(
        impl TryFrom<String> for $name {
            type Error = Error;

            fn try_from(text: String) -> Result<Self, Error> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(value: $name) -> Self {
                value.to_string()
            }
        }
    )*};
}
stored_as_text!(Cidr, HostPattern, Rule);

/// What the guest wants of a destination.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Use {
    /// The destination's address, for any port.
    Lookup,
    /// A connection whose requests will each be checked.
    SomeRequests,
    /// A connection that is relayed without inspection.
    Stream,
    /// One HTTP request.
    Request { tls: bool, method: String, path: Path },
}

/// What a policy is asked to allow.
#[derive(Clone, Debug)]
pub struct Query {
    /// The name that the gateway dials.
    pub name: Option<String>,
    /// A name that the guest sends to a bare address. It can deny, but never grant.
    pub claimed: Option<String>,
    pub address: Option<IpAddr>,
    pub port: u16,
    pub usage: Use,
}

impl Query {
    pub fn with(&self, usage: Use) -> Self {
        Self { usage, ..self.clone() }
    }

    pub fn host(&self) -> String {
        match (&self.name, self.address) {
            (Some(name), _) => name.clone(),
            (None, Some(address)) => address.to_string(),
            (None, None) => String::new(),
        }
    }

    /// A rule that would allow this query, in backquotes.
    fn missing_rule(&self) -> String {
        let host = self.host();
        let port = self.port;
        if self.name.is_none() {
            let is_ipv6 = host.contains(':');
            return if is_ipv6 { format!("`[{host}]:{port}`") } else { format!("`{host}:{port}`") };
        }
        let suffix = if matches!(port, 0 | 80 | 443) { String::new() } else { format!(":{port}") };
        match &self.usage {
            Use::Stream => format!("`tcp://{host}:{port}`"),
            Use::SomeRequests if !suffix.is_empty() => format!("`{host}:{port}` or `tcp://{host}:{port}`"),
            Use::Request { method, path, .. } if !path.is_ambiguous() => {
                format!("`{method} {host}{suffix}{}`", path.as_str())
            }
            _ => format!("`{host}{suffix}`"),
        }
    }
}

/// Rules that say what may be reached. The default denies everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    allow: Vec<Rule>,
    deny: Vec<Rule>,
    always: Vec<Rule>,
}

impl Policy {
    /// Reads a file with the lists `allow`, `deny` and `always`, and optionally `version = 1`.
    pub fn from_toml(text: &str) -> Result<Self, Error> {
        let invalid = |advice: String| Error::Invalid { what: "policy".into(), advice };
        let table: toml::Table =
            text.trim_start_matches('\u{feff}').parse().map_err(|error| invalid(format!("{error}")))?;
        let mut policy = Self::default();
        if table
            .iter()
            .any(|(key, value)| key.eq_ignore_ascii_case("version") && value.as_integer() != Some(1))
        {
            return Err(invalid(
                "this release reads only `version = 1`; upgrade it, or change the file".into(),
            ));
        }
        for (key, value) in table {
            let list = match key.to_ascii_lowercase().as_str() {
                "version" => continue,
                "allow" => &mut policy.allow,
                "deny" => &mut policy.deny,
                "always" => &mut policy.always,
                _ => return Err(invalid(format!("unknown key `{key}`; use allow, deny, always or version"))),
            };
            let shape =
                || invalid(format!("`{key}` must be a list of strings, as in {key} = [\"example.com\"]"));
            for rule in value.as_array().ok_or_else(shape)? {
                list.push(rule.as_str().ok_or_else(shape)?.parse()?);
            }
        }
        Ok(policy)
    }

    /// Allows what `rule` matches, unless it is denied.
    #[must_use]
    pub fn allow(mut self, rule: Rule) -> Self {
        self.allow.push(rule);
        self
    }

    /// Denies what `rule` matches. Without a port, it covers every port.
    #[must_use]
    pub fn deny(mut self, rule: Rule) -> Self {
        self.deny.push(rule);
        self
    }

    /// Allows what `rule` matches, even if it is denied.
    #[must_use]
    pub fn always(mut self, rule: Rule) -> Self {
        self.always.push(rule);
        self
    }

    /// Like [`always`](Self::always) if the rule `wins` over denials, and else like [`allow`](Self::allow). No rule is
    /// listed twice.
    #[doc(hidden)]
    #[must_use]
    pub fn allow_once(mut self, rule: &Rule, wins: bool) -> Self {
        let list = if wins { &mut self.always } else { &mut self.allow };
        if !list.contains(rule) {
            list.push(rule.clone());
        }
        self
    }

    /// Decides on a request for an `http`, `https`, `ws`, `wss` or `tcp` URL; `https` if it has no scheme.
    /// Nothing is resolved, so the address behind a name may still be refused.
    pub fn explain(&self, url: &str, method: &str) -> Result<Decision, Error> {
        let invalid = || Error::invalid("URL", url, "write https://HOST[:PORT][/PATH] or tcp://HOST:PORT");
        let (scheme, rest) = host::split_scheme(url.trim()).unwrap_or(("https", url.trim()));
        let rest = rest.split(['?', '#']).next().unwrap_or_default();
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let (host, port) = authority.rsplit('@').next().and_then(split_port).ok_or_else(invalid)?;
        let request =
            |tls| Use::Request { tls, method: method.trim().to_ascii_uppercase(), path: Path::new(path) };
        let (usage, port) = match scheme.to_ascii_lowercase().as_str() {
            "https" | "wss" => (request(true), port.unwrap_or(443)),
            "http" | "ws" => (request(false), port.unwrap_or(80)),
            "tcp" => (Use::Stream, port.ok_or_else(invalid)?),
            _ => return Err(invalid()),
        };
        let name = typed_name(host);
        let address = host.parse().ok();
        if name.is_none() && address.is_none() {
            return Err(invalid());
        }
        let mut decision = self.decide(&Query { name, claimed: None, address, port, usage });
        if let Some(warning) = decision.grant().and_then(warning_if_not_inspected) {
            decision.warnings.push(warning);
        }
        if let Some(address) = address
            && decision.is_allowed()
            && !is_public(address)
        {
            decision.warnings.push(format!("{address} is private: it also needs --allow-private {address}"));
        }
        Ok(decision)
    }

    pub(crate) fn decide(&self, query: &Query) -> Decision {
        // Of several grants, the one that can carry secrets counts.
        let grant = |rules: &[Rule]| {
            let granting = rules.iter().filter(|rule| rule.grants(query));
            granting.min_by_key(|rule| (!rule.is_inspected(), !rule.is_public())).cloned()
        };
        let verdict = if let Some(rule) = grant(&self.always) {
            Verdict::Allowed(rule)
        } else if let Some(rule) = self.deny.iter().find(|rule| rule.denies(query)) {
            Verdict::Denied(rule.clone())
        } else {
            match grant(&self.allow) {
                // Allowing `public` covers the private ranges that the operator has opened, and denying it does
                // not. A policy that does both must not be left with those ranges.
                Some(rule) if rule.is_public() && self.deny.contains(&rule) => {
                    Verdict::Missing(query.missing_rule())
                }
                Some(rule) => Verdict::Allowed(rule),
                None => Verdict::Missing(query.missing_rule()),
            }
        };
        Decision { verdict, by_ceiling: false, warnings: Vec::new() }
    }

    /// Both this policy and the operator's must agree.
    pub(crate) fn decide_under(&self, ceiling: Option<&Self>, query: &Query) -> Decision {
        let own = self.decide(query);
        if own.is_allowed()
            && let Some(ceiling) = ceiling
        {
            let operators = ceiling.decide(query);
            if !operators.is_allowed() {
                return Decision { by_ceiling: true, ..operators };
            }
        }
        own
    }

    pub(crate) fn denies_names(&self) -> bool {
        self.deny.iter().any(Rule::is_by_name)
    }
}

fn warning_if_not_inspected(rule: &Rule) -> Option<String> {
    if rule.is_inspected() {
        return None;
    }
    if rule.is_public() {
        let warning = "`public` is not inspected: the guest can send anything to any server, and can reach \
                       a denied name through another name on the same server";
        return Some(warning.into());
    }
    Some(format!(
        "`{rule}` is not inspected: it never carries secrets, and it can reach other sites that share the address"
    ))
}

#[derive(Clone, Debug)]
enum Verdict {
    Allowed(Rule),
    Denied(Rule),
    /// No rule matched. The text is a rule that would.
    Missing(String),
}

/// A policy's answer. It displays as the rule that decided or is missing, and a line for each warning.
#[derive(Clone, Debug)]
pub struct Decision {
    verdict: Verdict,
    by_ceiling: bool,
    warnings: Vec<String>,
}

impl Decision {
    /// Whether the request may go ahead.
    pub fn is_allowed(&self) -> bool {
        self.grant().is_some()
    }

    /// The rule that decided, unless none matched.
    pub fn rule(&self) -> Option<&Rule> {
        match &self.verdict {
            Verdict::Allowed(rule) | Verdict::Denied(rule) => Some(rule),
            Verdict::Missing(_) => None,
        }
    }

    /// The rule that allowed the query, if any did.
    pub(crate) fn grant(&self) -> Option<&Rule> {
        match &self.verdict {
            Verdict::Allowed(rule) => Some(rule),
            Verdict::Denied(_) | Verdict::Missing(_) => None,
        }
    }
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = if self.by_ceiling { " in the operator's ceiling" } else { "" };
        match &self.verdict {
            Verdict::Allowed(rule) => write!(f, "allowed by the rule `{rule}`"),
            Verdict::Denied(rule) => write!(f, "denied by the deny rule `{rule}`{place}"),
            Verdict::Missing(rule) => write!(f, "denied: no rule{place} allows it; add {rule}"),
        }?;
        for warning in &self.warnings {
            write!(f, "\nwarning: {warning}")?;
        }
        Ok(())
    }
}
