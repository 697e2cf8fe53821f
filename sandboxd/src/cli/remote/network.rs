//! `network`: shows and changes what a sandbox may reach.

use std::path::PathBuf;

use egressd::{Rule, flags};
use serde::Serialize;

use super::client::{Client, sandbox_path};
use crate::cli::Failure;
use crate::cli::output::{Printer, printable};
use crate::schema::network::{HostRuleInfo, NetworkInfo, PolicyRules};
use crate::schema::sandboxes::Sandbox;

const ALL_ADDRESSES: &str = "0.0.0.0/0";

#[derive(clap::Args)]
pub(in crate::cli) struct Changes {
    /// Add a rule that allows, such as example.com or 'GET *.example.com/v1'
    #[arg(long, value_name = "RULE")]
    allow: Vec<flags::Rules>,
    /// Add a rule that denies
    #[arg(long, value_name = "RULE")]
    deny: Vec<flags::Rules>,
    /// Remove a rule, whether it allows or denies
    #[arg(long, value_name = "RULE")]
    remove: Vec<flags::Rules>,
    /// First replace all rules with those of this TOML file
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// First remove all rules, so that nothing is allowed
    #[arg(long, conflicts_with = "policy")]
    clear: bool,
}

/// The body of `PUT /sandboxes/ID/network`. It leaves out the secrets, which keeps them.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Rules {
    allow_out: Vec<String>,
    deny_out: Vec<String>,
    policy: PolicyRules,
    rules: std::collections::BTreeMap<String, Vec<HostRuleInfo>>,
}

fn is_same(text: &str, rule: &Rule) -> bool {
    text.parse::<Rule>().is_ok_and(|other| other.to_string() == rule.to_string())
}

impl Rules {
    /// For E2B's SDKs, the daemon repeats the policy's rules in the two other lists.
    fn of(network: &NetworkInfo) -> Self {
        let own = network.policy.clone().unwrap_or_default();
        let without = |all: &[String], repeated: &[&Vec<String>]| {
            all.iter().filter(|rule| repeated.iter().all(|list| !list.contains(rule))).cloned().collect()
        };
        Self {
            allow_out: without(&network.allow_out, &[&own.allow, &own.always]),
            deny_out: without(&network.deny_out, &[&own.deny]),
            policy: network.default_policy.clone().unwrap_or(own),
            rules: network.rules.clone(),
        }
    }

    /// Returns whether there was such a rule.
    fn remove(&mut self, rule: &Rule) -> bool {
        let Self { allow_out, deny_out, policy: PolicyRules { allow, deny, always }, .. } = self;
        let removed = [allow_out, deny_out, allow, deny, always]
            .map(|list| list.extract_if(.., |text| is_same(text, rule)).count());
        removed != [0; 5]
    }

    fn change(&mut self, changes: &Changes) -> Result<(), Failure> {
        if changes.clear || changes.policy.is_some() {
            let policy = changes.policy.as_deref().map(flags::read_policy).transpose()?.unwrap_or_default();
            self.policy = serde_json::from_value(serde_json::to_value(policy)?)?;
            self.allow_out.clear();
            self.deny_out.clear();
        }
        for rule in flags::Rules::all(&changes.remove) {
            if !self.remove(rule) {
                return Err(format!("the sandbox has no rule {rule}; nothing was changed").into());
            }
        }
        for rule in flags::Rules::all(&changes.allow) {
            // Among the plain rules, it would lose to a denial that it now wins over.
            let wins = self.policy.always.iter().chain(&self.allow_out).any(|other| is_same(other, rule));
            if wins {
                continue;
            }
            self.remove(rule);
            // E2B's way to allow a few hosts is to deny all, and list them where they win over that.
            let denies_all = self.deny_out.iter().any(|rule| rule == ALL_ADDRESSES);
            if denies_all { &mut self.allow_out } else { &mut self.policy.allow }.push(rule.to_string());
        }
        for rule in flags::Rules::all(&changes.deny) {
            self.remove(rule);
            self.policy.deny.push(rule.to_string());
        }
        Ok(())
    }
}

/// Prints the rules that are in force afterwards.
pub(super) fn perform(client: &Client, out: &Printer, id: &str, changes: &Changes) -> Result<(), Failure> {
    let path = sandbox_path(id);
    let mut network = client.get::<Sandbox>(&path)?.network;
    let Changes { allow, deny, remove, policy, clear } = changes;
    if *clear || policy.is_some() || [allow, deny, remove].iter().any(|rules| !rules.is_empty()) {
        let mut rules = Rules::of(&network);
        rules.change(changes)?;
        client.put(&format!("{path}/network"), &rules)?;
        network = client.get::<Sandbox>(&path)?.network;
    }
    Ok(out.either(&network, describe(&network))?)
}

fn describe(network: &NetworkInfo) -> String {
    let Rules { allow_out, deny_out, policy, .. } = Rules::of(network);
    let mut lines = Vec::new();
    // In the order in which the gateway asks them.
    for (effect, rules) in [
        ("always", policy.always),
        ("always", allow_out),
        ("deny", policy.deny),
        ("deny", deny_out),
        ("allow", policy.allow),
    ] {
        lines.extend(rules.iter().map(|rule| format!("{effect:6}  {rule}")));
    }
    lines.push("deny    all else".into());
    for secret in &network.secrets {
        lines.push(format!("secret  {}@{}", secret.name, secret.hosts.join(",")));
    }
    for (host, rules) in &network.rules {
        let names = rules.iter().flat_map(|rule| rule.transform.headers.keys());
        lines.extend(names.map(|name| format!("header  {name}@{host}")));
    }
    lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allowing_a_host_that_is_always_allowed_leaves_it_so() {
        let policy =
            PolicyRules { allow: Vec::new(), deny: vec!["*.a.test".into()], always: vec!["b.a.test".into()] };
        let mut rules =
            Rules { allow_out: Vec::new(), deny_out: Vec::new(), policy, rules: Default::default() };
        let allow = vec!["B.a.test".parse().unwrap()];
        rules
            .change(&Changes { allow, deny: Vec::new(), remove: Vec::new(), policy: None, clear: false })
            .unwrap();
        assert_eq!(rules.policy.always, ["b.a.test"]);
    }
}
