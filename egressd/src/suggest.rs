//! Finds the narrowest policy that allows what an audit log shows. It is no part of the API.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::net::{IpAddr, SocketAddr};

use serde::Deserialize;

use crate::Rule;
use crate::audit::MAX_FIELD_BYTES;
use crate::policy::{Path, normal_name};

/// What a suggestion needs of an audit record. The guest chose its texts.
#[derive(Debug, Deserialize)]
pub struct Record {
    kind: String,
    allowed: bool,
    host: String,
    port: Option<u16>,
    method: Option<String>,
    path: Option<String>,
    reason: String,
    omitted: Option<u64>,
}

/// Gathers records.
#[derive(Debug, Default)]
pub struct Suggestion {
    /// The rules for connections that were not read.
    whole: BTreeSet<String>,
    /// By the start of a URL and then by method, the segments that all paths start with.
    requests: BTreeMap<String, BTreeMap<String, Vec<String>>>,
    /// How many records the gateway left out.
    pub omitted: u64,
    /// How many attempts were denied or failed.
    pub refused: u64,
}

impl Suggestion {
    /// A lookup alone needs no rule, as nothing was reached.
    pub fn add(&mut self, record: &Record) {
        self.omitted = self.omitted.saturating_add(record.omitted.unwrap_or(0));
        if !record.allowed {
            self.refused += 1;
            return;
        }
        let Some(port) = record.port.filter(|&port| port != 0) else { return };
        if let Ok(address) = record.host.parse::<IpAddr>() {
            self.whole.insert(SocketAddr::new(address, port).to_string());
            return;
        }
        let Some(name) = normal_name(&record.host) else { return };
        let site = match port {
            80 => format!("http://{name}"),
            443 => format!("https://{name}"),
            _ => format!("{name}:{port}"),
        };
        match (record.kind.as_str(), &record.method, &record.path) {
            ("request", Some(method), Some(path)) => self.add_request(site, method, path),
            // The web's ports are taken to carry the web's protocols, which a rule can then inspect.
            ("connection", ..) if matches!(port, 80 | 443) && !record.reason.contains("`tcp://") => {
                self.whole.insert(site);
            }
            ("connection", ..) => _ = self.whole.insert(format!("tcp://{name}:{port}")),
            _ => {}
        }
    }

    fn add_request(&mut self, site: String, method: &str, path: &str) {
        if method.is_empty() || !method.bytes().all(|byte| byte.is_ascii_uppercase()) || method.len() > 32 {
            self.whole.insert(site);
            return;
        }
        let segments = plain_segments(path);
        let common = self.requests.entry(site).or_default().entry(method.into()).or_insert(segments.clone());
        common.truncate(common.iter().zip(&segments).take_while(|(one, other)| one == other).count());
    }

    /// Each rule allows something that no other does.
    pub fn rules(&self) -> Vec<Rule> {
        let mut rules = Vec::from_iter(self.whole.iter().cloned());
        for (site, by_method) in &self.requests {
            let as_tcp = match site.split_once("://") {
                Some((scheme, name)) => format!("tcp://{name}:{}", if scheme == "http" { 80 } else { 443 }),
                None => format!("tcp://{site}"),
            };
            if self.whole.contains(site) || self.whole.contains(&as_tcp) {
                continue;
            }
            let mut by_prefix: BTreeMap<_, Vec<&str>> = BTreeMap::new();
            for (method, segments) in by_method {
                by_prefix.entry(segments.join("/")).or_default().push(method);
            }
            rules.extend(
                by_prefix.iter().map(|(prefix, methods)| format!("{} {site}/{prefix}", methods.join(","))),
            );
        }
        rules.iter().filter_map(|rule| rule.parse().ok()).collect()
    }

    /// A policy file.
    pub fn to_toml(&self) -> String {
        let mut text = String::from("version = 1\nallow = [\n");
        for rule in self.rules() {
            // A rule is printable ASCII, which JSON and TOML quote alike.
            let _ = writeln!(text, "    {},", serde_json::Value::from(rule.to_string()));
        }
        text + "]"
    }
}

/// The first segments of a path, for as long as a rule can name them.
fn plain_segments(path: &str) -> Vec<String> {
    // An ambiguous path matches no prefix, and the rest of one that the log has cut short may be so.
    if path.len() + 4 > MAX_FIELD_BYTES || Path::new(path).is_ambiguous() {
        return Vec::new();
    }
    let is_plain = |segment: &&str| {
        !matches!(*segment, "" | "." | "..")
            && segment.bytes().all(|byte| byte.is_ascii_graphic() && !b"*?#".contains(&byte))
    };
    path.split('/').skip(1).take_while(is_plain).map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::TestRunner;

    use super::*;
    use crate::Policy;

    fn record(host: &str, port: u16, request: &str) -> Record {
        let request = request.split_once(' ');
        Record {
            kind: if request.is_some() { "request" } else { "connection" }.into(),
            allowed: true,
            host: host.into(),
            port: Some(port),
            method: request.map(|(method, _)| method.into()),
            path: request.map(|(_, path)| Path::new(path).as_str().into()),
            reason: String::new(),
            omitted: None,
        }
    }

    #[test]
    fn each_site_gets_only_the_methods_and_the_paths_that_were_used() {
        let mut suggestion = Suggestion::default();
        for record in [
            record("a.test", 443, "GET /simple/one/"),
            record("a.test", 443, "GET /simple/two/"),
            record("a.test", 443, "HEAD /simple"),
            record("a.test", 443, "POST /upload"),
            record("b.test", 443, ""),
            record("b.test", 443, "GET /covered"),
            record("c.test", 22, ""),
            record("2001:db8::1", 53, ""),
            record("*", 443, ""),
            Record { allowed: false, ..record("denied.test", 443, "") },
        ] {
            suggestion.add(&record);
        }
        let rules: Vec<_> = suggestion.rules().iter().map(Rule::to_string).collect();
        let expected = [
            "[2001:db8::1/128]:53",
            "https://b.test",
            "tcp://c.test:22",
            "GET,HEAD https://a.test/simple",
            "POST https://a.test/upload",
        ];
        assert_eq!(rules, expected.map(|rule| rule.parse::<Rule>().unwrap().to_string()));
        assert_eq!(suggestion.refused, 1);
    }

    #[test]
    fn the_policy_allows_whatever_paths_a_guest_asked_for() {
        let paths =
            proptest::collection::vec(r#"(/(a|b|\.|\.\.|%2f|%2e|%41|\*|"|\\|;|é|@){0,2}){1,4}"#, 1..4);
        let check = |paths: Vec<String>| {
            let mut suggestion = Suggestion::default();
            for path in &paths {
                suggestion.add(&record("a.test", 8443, &format!("GET {path}")));
            }
            let policy = Policy::from_toml(&suggestion.to_toml()).unwrap();
            let allows = |method, path| {
                policy.explain(&format!("https://a.test:8443{path}"), method).unwrap().is_allowed()
            };
            prop_assert!(paths.iter().all(|path| allows("GET", path) && !allows("PUT", path)));
            Ok(())
        };
        TestRunner::deterministic().run(&paths, check).unwrap();
    }
}
