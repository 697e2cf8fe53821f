//! Reads what a client has chosen for its session in the URL's query. The model has no say in it.

use std::time::Duration;

use crate::daemon::{Kind, Result};
use crate::schema::network::{EgressRules, Network, PolicyRules};
use crate::schema::sandboxes::Create;

const DEFAULT_TEMPLATE: &str = "code-interpreter-v1";
const DEFAULT_TIMEOUT_SECONDS: u32 = 3600;
const MIN_TIMEOUT_SECONDS: u32 = 10;
const MAX_TIMEOUT_SECONDS: u32 = 24 * 3600;

pub(super) struct Options {
    /// The request for the main sandbox, which the API checks like any other. It never mounts or publishes anything.
    pub create: Create,
    /// How long the session may be idle, and how long its sandboxes last if nothing renews their timeout.
    pub timeout: Duration,
}

impl Options {
    pub(super) fn parse(query: &str) -> Result<Self> {
        let mut create = Create { template: Some(DEFAULT_TEMPLATE.into()), ..Create::default() };
        let mut rules: Option<PolicyRules> = None;
        let mut timeout = DEFAULT_TIMEOUT_SECONDS;
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            let value = value.trim();
            match &*name {
                "template" => create.template = Some(value.into()),
                "cpus" => create.cpu_count = Some(number(&name, value)?),
                "memory" => create.memory_mib = Some(number(&name, value)?),
                "disk" => create.disk_mib = Some(number(&name, value)?),
                "timeout" => timeout = number(&name, value)?,
                "allow" if value.is_empty() => rules = Some(rules.unwrap_or_default()),
                "allow" => rules.get_or_insert_default().allow.push(value.into()),
                "deny" => rules.get_or_insert_default().deny.push(value.into()),
                _ => {
                    let known = "template, cpus, memory, disk, allow, deny and timeout";
                    return Err(
                        Kind::Invalid.because(format!("/mcp has no option {name:?}, but has {known}"))
                    );
                }
            }
        }
        if !(MIN_TIMEOUT_SECONDS..=MAX_TIMEOUT_SECONDS).contains(&timeout) {
            let why = format!("timeout must be from {MIN_TIMEOUT_SECONDS} to {MAX_TIMEOUT_SECONDS} seconds");
            return Err(Kind::Invalid.because(why));
        }
        create.timeout = Some(timeout);
        create.network = rules.map(network).transpose()?;
        Ok(Self { create, timeout: Duration::from_secs(timeout.into()) })
    }
}

fn number(name: &str, value: &str) -> Result<u32> {
    value
        .parse()
        .map_err(|_| Kind::Invalid.because(format!("{name} must be a whole number, and not {value:?}")))
}

fn network(rules: PolicyRules) -> Result<Network> {
    // The rules are read exactly as they would be in a request to create a sandbox.
    let policy = serde_json::to_value(rules)
        .and_then(serde_json::from_value)
        .map_err(|error| Kind::Invalid.because(format!("cannot read the network rules: {error}")))?;
    let egress = EgressRules { policy: Some(policy), ..EgressRules::default() };
    Ok(Network { egress, ..Network::default() })
}
