//! One rule: its grammar, and what it grants or denies.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::host::split_scheme;
use super::{Cidr, HostPattern, Path, Query, Use, split_port};
use crate::Error;

const MAX_LENGTH: usize = 4096;

/// A set of destinations, written as one of:
///
/// - `[METHOD,... ][http://|https://]HOST[:PORT][/PATH]`, where `HOST` is a [`HostPattern`];
/// - `tcp://HOST:PORT`;
/// - an address or range, with an optional `:PORT`;
/// - `public`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule(Kind);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Kind {
    Http(Http),
    Public,
    Tcp(HostPattern, u16),
    Range(Cidr, Option<u16>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Http {
    /// Empty for every method.
    methods: Vec<String>,
    /// `None` for a rule without a scheme, which matches with and without TLS.
    tls: Option<bool>,
    host: HostPattern,
    port: Option<u16>,
    prefix: Option<Path>,
}

impl Rule {
    /// Whether the gateway reads every request that this rule lets through.
    pub(crate) fn is_inspected(&self) -> bool {
        matches!(self.0, Kind::Http(_))
    }

    pub(crate) fn is_public(&self) -> bool {
        self.0 == Kind::Public
    }

    pub(super) fn is_by_name(&self) -> bool {
        matches!(self.0, Kind::Http(_) | Kind::Tcp(..))
    }

    pub(super) fn grants(&self, query: &Query) -> bool {
        let names_host = |host: &HostPattern| query.name.as_ref().is_some_and(|name| host.matches(name));
        let is_port = |port| query.usage == Use::Lookup || port == query.port;
        match &self.0 {
            Kind::Public => true,
            Kind::Tcp(host, port) => names_host(host) && is_port(*port),
            // Checking whether a name is in the range would leak that name to a resolver.
            Kind::Range(range, port) => {
                query.name.is_none()
                    && query.address.is_some_and(|address| range.contains(address))
                    && port.is_none_or(is_port)
            }
            Kind::Http(rule) => {
                let is_default_port =
                    (rule.tls != Some(true) && is_port(80)) || (rule.tls != Some(false) && is_port(443));
                names_host(&rule.host)
                    && rule.port.map_or(is_default_port, is_port)
                    && match &query.usage {
                        Use::Lookup | Use::SomeRequests => true,
                        Use::Stream => false,
                        Use::Request { tls, method, path } => {
                            rule.tls.is_none_or(|wanted| wanted == *tls)
                                && (rule.methods.is_empty() || rule.methods.contains(method))
                                && rule.prefix.as_ref().is_none_or(|prefix| path.is_surely_under(prefix))
                        }
                    }
            }
        }
    }

    pub(super) fn denies(&self, query: &Query) -> bool {
        let names_host =
            |host: &HostPattern| query.name.iter().chain(&query.claimed).any(|name| host.matches(name));
        let is_port = |port| query.usage != Use::Lookup && port == query.port;
        match &self.0 {
            Kind::Public => query.address.is_none_or(super::is_public),
            Kind::Tcp(host, port) => names_host(host) && is_port(*port),
            Kind::Range(range, port) => {
                (range.is_everything() || query.address.is_some_and(|address| range.contains(address)))
                    && port.is_none_or(is_port)
            }
            Kind::Http(rule) => {
                names_host(&rule.host)
                    && rule.port.is_none_or(is_port)
                    && match &query.usage {
                        Use::Lookup | Use::SomeRequests => {
                            rule.tls.is_none() && rule.methods.is_empty() && rule.prefix.is_none()
                        }
                        // A stream that is not read could hold the very request that is denied.
                        Use::Stream => true,
                        Use::Request { tls, method, path } => {
                            rule.tls.is_none_or(|wanted| wanted == *tls)
                                && (rule.methods.is_empty()
                                    || rule.methods.iter().any(|denied| denied.eq_ignore_ascii_case(method)))
                                && rule.prefix.as_ref().is_none_or(|prefix| path.may_be_under(prefix))
                        }
                    }
            }
        }
    }
}

fn parse(text: &str) -> Result<Kind, &'static str> {
    const SYNTAX: &str = "write [METHOD ]HOST[:PORT][/PATH], tcp://HOST:PORT, an address range or `public`, \
                        where HOST is like example.com or *.example.com and PORT is 1 to 65535";
    if text.len() > MAX_LENGTH {
        return Err("keep it within 4096 bytes");
    }
    if text.eq_ignore_ascii_case("public") {
        return Ok(Kind::Public);
    }
    if let Ok(range) = text.parse() {
        return Ok(Kind::Range(range, None));
    }
    if let Some((host, port)) = split_port(text)
        && let Ok(range) = host.parse()
    {
        return Ok(Kind::Range(range, port));
    }
    let (methods, target) = text.rsplit_once(char::is_whitespace).unwrap_or(("", text));
    let methods = methods.split(|c: char| c == ',' || c.is_whitespace()).filter(|method| !method.is_empty());
    let methods: Vec<_> = methods.map(str::to_ascii_uppercase).collect();
    if !methods.iter().flat_map(|method| method.bytes()).all(|byte| byte.is_ascii_uppercase() || byte == b'-')
    {
        return Err(
            "only methods may come before the host, as in `GET,HEAD example.com`; give one host a rule",
        );
    }
    let (scheme, target) = split_scheme(target).unwrap_or(("", target));
    let (authority, path) = target.split_at(target.find('/').unwrap_or(target.len()));
    let (host, port) = split_port(authority).ok_or(SYNTAX)?;
    if host.parse::<Cidr>().is_ok() {
        return Err("an address takes only a port, as in 192.0.2.1:443 or 10.0.0.0/8:443");
    }
    let host = host.parse().map_err(|_| SYNTAX)?;
    let tls = match (scheme.to_ascii_lowercase().as_str(), port) {
        ("", _) => None,
        ("http" | "ws", _) => Some(false),
        ("https" | "wss", _) => Some(true),
        ("tcp", Some(port)) if methods.is_empty() && path.is_empty() => return Ok(Kind::Tcp(host, port)),
        ("tcp", _) => return Err("write tcp://HOST:PORT, with a port and no method or path"),
        _ => return Err("the schemes are http://, https:// and, for any other protocol, tcp://"),
    };
    let path = path.strip_suffix("/*").unwrap_or(path).trim_end_matches('/');
    let prefix = (!path.is_empty()).then(|| Path::new(path));
    if path.bytes().any(|byte| !byte.is_ascii_graphic() || b"*?#".contains(&byte))
        || prefix.as_ref().is_some_and(|prefix| prefix.is_ambiguous() || prefix.rewritten().is_some())
    {
        return Err("a path is a prefix of whole segments, percent-encoded, with no wildcard, query or dots");
    }
    Ok(Kind::Http(Http { methods, tls, host, port, prefix }))
}

impl FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse(text.trim()).map(Self).map_err(|advice| Error::invalid("rule", text, advice))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Public => f.write_str("public"),
            Kind::Tcp(host, port) => write!(f, "tcp://{host}:{port}"),
            Kind::Range(range, None) => range.fmt(f),
            Kind::Range(range, Some(port)) if range.is_v6() => write!(f, "[{range}]:{port}"),
            Kind::Range(range, Some(port)) => write!(f, "{range}:{port}"),
            Kind::Http(Http { methods, tls, host, port, prefix }) => {
                let gap = if methods.is_empty() { "" } else { " " };
                let scheme = match tls {
                    Some(true) => "https://",
                    Some(false) => "http://",
                    None => "",
                };
                let port = port.map(|port| format!(":{port}")).unwrap_or_default();
                let path = prefix.as_ref().map_or("", Path::as_str);
                // A host of that name must not read back as the keyword.
                let dot = if host.to_string() == "public" { "." } else { "" };
                write!(f, "{}{gap}{scheme}{host}{dot}{port}{path}", methods.join(","))
            }
        }
    }
}
