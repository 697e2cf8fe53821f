//! A host that a sandbox has tried to reach, and the rule that would let it.

use std::net::{IpAddr, SocketAddr};

use crate::policy::{Query, Use, typed_name};
use crate::{Error, Gateway, Policy, Rule};

/// The ports that a rule with no port allows.
const WEB_PORTS: [u16; 2] = [443, 80];

/// One name or one address. A guest chooses the text, so it never stands for a pattern, a range or `public`.
#[derive(Clone, Debug)]
pub struct Destination {
    rule: Rule,
    /// What the gateway would be asked. It is enough that one of these is allowed.
    queries: Vec<Query>,
}

impl Destination {
    /// Without a port, the web's two ports are meant. `is_tcp` is for a protocol other than HTTP.
    pub fn new(host: &str, port: Option<u16>, is_tcp: bool) -> Result<Self, Error> {
        let host = host.trim();
        let address: Option<IpAddr> = host.trim_start_matches('[').trim_end_matches(']').parse().ok();
        let name = typed_name(host);
        // With its final dot, no name can be taken for the keyword `public`.
        let rule = match (&name, address, port) {
            (_, Some(address), Some(port)) => SocketAddr::new(address, port).to_string(),
            (Some(name), None, Some(port)) if is_tcp => format!("tcp://{name}.:{port}"),
            (Some(name), None, Some(port)) if !WEB_PORTS.contains(&port) => format!("{name}.:{port}"),
            (Some(name), None, _) if !is_tcp => format!("{name}."),
            (None, None, _) => return Err(Error::invalid("host", host, "write one name or one address")),
            _ => return Err(Error::invalid("host", host, "give its port too")),
        };
        let usage = if is_tcp || address.is_some() { Use::Stream } else { Use::SomeRequests };
        let query = |port| Query { name: name.clone(), claimed: None, address, port, usage: usage.clone() };
        let queries = match port {
            Some(port) => vec![query(port)],
            None => WEB_PORTS.map(query).into(),
        };
        Ok(Self { rule: rule.parse()?, queries })
    }

    /// The rule that allows this destination, and no other host.
    pub fn rule(&self) -> &Rule {
        &self.rule
    }

    /// Whether a rule that denies would still win, once `policy` also allows this destination.
    pub fn stays_denied_by(&self, policy: Policy) -> bool {
        let policy = policy.allow(self.rule.clone());
        !self.queries.iter().any(|query| policy.decide(query).is_allowed())
    }

    /// Says why the operator's settings would refuse this destination, whatever a sandbox's rules are. Nothing is
    /// resolved, so the address behind a name may still be refused.
    pub fn check_operators_limits(&self, gateway: &Gateway) -> Result<(), String> {
        let settings = gateway.settings();
        let check = |query: &Query| {
            settings.check_ceiling(query)?;
            match query.address {
                Some(address) => settings.guard(SocketAddr::new(address, query.port), |_| false),
                None => Ok(()),
            }
        };
        self.queries.iter().map(check).reduce(Result::or).unwrap_or(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rule(host: &str, port: Option<u16>, is_tcp: bool) -> Option<String> {
        Some(Destination::new(host, port, is_tcp).ok()?.rule().to_string())
    }

    #[test]
    fn the_rule_names_one_host_whatever_a_guest_has_asked_for() {
        assert_eq!(rule(" Example.COM. ", None, false).unwrap(), "example.com");
        assert_eq!(rule("example.com", Some(443), false).unwrap(), "example.com");
        assert_eq!(rule("example.com", Some(8080), false).unwrap(), "example.com:8080");
        assert_eq!(rule("example.com", Some(22), true).unwrap(), "tcp://example.com:22");
        assert_eq!(rule("192.0.2.1", Some(22), false).unwrap(), "192.0.2.1:22");
        assert_eq!(rule("public", None, false).unwrap(), "public.");
        for host in ["", "*", "*.example.com", "0.0.0.0/0", "GET example.com", "example.com/path", "a:1"] {
            assert_eq!(rule(host, Some(443), false), None, "{host}");
        }
        assert_eq!(rule("192.0.2.1", None, false), None);
        assert_eq!(rule("example.com", None, true), None);
        assert_eq!(rule("example.com", Some(0), false), None);
    }

    #[test]
    fn only_a_denial_of_the_whole_host_needs_a_rule_that_wins_over_it() {
        let destination = Destination::new("a.example.com", None, false).unwrap();
        let denials = ["0.0.0.0/0", "*.example.com", "DELETE a.example.com", "b.example.com"];
        let stays_denied =
            |rule: &str| destination.stays_denied_by(Policy::default().deny(rule.parse().unwrap()));
        assert_eq!(denials.map(stays_denied), [true, true, false, false]);
    }
}
