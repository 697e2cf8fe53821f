//! The routes for a sandbox's network, and the translation between E2B's network settings and the daemon's.

use std::collections::BTreeMap;

use axum::extract::{Path, State};
use axum::http::{HeaderValue, StatusCode};
use egressd::{Destination, Policy};

use super::ApiState;
use super::errors::refuse_unknown;
use super::extract::{Caller, Json};
use crate::daemon::{Daemon, Egress, Grant, Kind, Proxy, ProxyTls, Result, SandboxRecord};
use crate::schema::console::{AllowHost, AllowedHost};
use crate::schema::network::{
    EgressProxy, EgressProxyTls, EgressRules, HostRule, HostRuleInfo, Network, NetworkInfo, NetworkUpdate,
    PolicyRules, SecretGrantInfo, TransformInfo,
};

const ALL_ADDRESSES: &str = "0.0.0.0/0";
const MAX_HOST_BYTES: usize = 300;
const MAX_HTTPS_PORTS: usize = 128;
const MAX_DNS_SERVERS: usize = 10;
const MAX_POLICY_RULES: usize = 10_000;

/// Checks the settings that are about a new sandbox's ports.
pub(super) fn check_ingress(network: &Network) -> Result<()> {
    if network.https_ports.as_ref().is_some_and(|ports| ports.len() > MAX_HTTPS_PORTS || ports.contains(&0)) {
        return Err(
            Kind::Invalid.because(format!("httpsPorts takes up to {MAX_HTTPS_PORTS} ports, from 1 to 65535"))
        );
    }
    if let Some(host) = &network.mask_request_host
        && (host.len() > MAX_HOST_BYTES || HeaderValue::from_str(host).is_err())
    {
        return Err(Kind::Invalid.because("maskRequestHost is not a host's name"));
    }
    Ok(())
}

pub(super) fn to_egress(rules: EgressRules, allow_internet_access: Option<bool>) -> Result<Egress> {
    refuse_unknown(&rules.unknown)?;
    if rules.dns_servers.as_ref().is_some_and(|servers| servers.len() > MAX_DNS_SERVERS) {
        return Err(Kind::Invalid.because(format!("dnsServers takes up to {MAX_DNS_SERVERS} addresses")));
    }
    let mut deny_out = rules.deny_out.unwrap_or_default();
    if allow_internet_access == Some(false) && !deny_out.iter().any(|rule| rule == ALL_ADDRESSES) {
        deny_out.push(ALL_ADDRESSES.into());
    }
    let mut headers = BTreeMap::new();
    for (host, host_rules) in rules.rules.unwrap_or_default() {
        headers.insert(host, merge_headers(host_rules));
    }
    let mut secrets = Vec::new();
    for grant in rules.secrets.unwrap_or_default() {
        secrets.push(Grant {
            name: grant.name,
            hosts: grant.hosts,
            value: grant.value,
            in_query: grant.in_query,
        });
    }
    Ok(Egress {
        policy: rules.policy,
        allow_out: rules.allow_out.unwrap_or_default(),
        deny_out,
        internet: allow_internet_access,
        headers,
        secrets,
        proxy: rules.egress_proxy.map(to_proxy).transpose()?,
        dns_servers: rules.dns_servers,
    })
}

fn to_proxy(EgressProxy { address, username, password, tls }: EgressProxy) -> Result<Proxy> {
    let tls = match tls {
        Some(EgressProxyTls { enabled: true, server_name, ca_cert }) => {
            Some(ProxyTls { server_name, authorities: ca_cert })
        }
        None | Some(EgressProxyTls { server_name: None, ca_cert: None, .. }) => None,
        Some(_) => {
            return Err(Kind::Invalid.because("the egress proxy has TLS settings, but TLS is not enabled"));
        }
    };
    Ok(Proxy { address, user: username, password, tls })
}

fn describe_proxy(proxy: &Proxy) -> EgressProxy {
    let describe_tls = |tls: &ProxyTls| EgressProxyTls {
        enabled: true,
        server_name: tls.server_name.clone(),
        ca_cert: None,
    };
    EgressProxy {
        address: proxy.address.clone(),
        username: proxy.user.clone(),
        password: None,
        tls: proxy.tls.as_ref().map(describe_tls),
    }
}

/// If two rules set the same header, the later rule wins.
fn merge_headers(rules: Vec<HostRule>) -> BTreeMap<String, String> {
    let mut headers = BTreeMap::new();
    for rule in rules {
        if let Some(transform) = rule.transform {
            headers.extend(transform.headers.unwrap_or_default());
        }
    }
    headers
}

pub(super) fn describe(daemon: &Daemon, record: &SandboxRecord) -> NetworkInfo {
    let egress = &record.egress;
    let from_policy = policy_as_e2b_rules(egress);
    let mut rules = BTreeMap::new();
    for (host, headers) in &egress.headers {
        let transform = TransformInfo { headers: headers.clone() };
        rules.insert(host.clone(), vec![HostRuleInfo { transform }]);
    }
    let mut secrets = Vec::new();
    for grant in &egress.secrets {
        secrets.push(SecretGrantInfo {
            name: grant.name.clone(),
            hosts: grant.hosts.clone(),
            in_query: grant.in_query,
        });
    }
    NetworkInfo {
        allow_out: with_missing(&egress.allow_out, from_policy.allow_out),
        deny_out: with_missing(&egress.deny_out, from_policy.deny_out),
        default_policy: egress.policy.is_none().then(|| describe_policy(&daemon.default_policy())),
        rules,
        policy: egress.policy.as_ref().map(describe_policy),
        secrets,
        allow_public_traffic: record.ingress.token.is_none(),
        mask_request_host: record.ingress.host.clone(),
        expose_localhost_ports: Some(!record.ingress.hides_localhost),
        https_ports: record.ingress.https_ports.clone(),
        egress_proxy: egress.proxy.as_ref().map(describe_proxy),
        dns_servers: egress.dns_servers.clone(),
    }
}

#[derive(Default)]
struct E2bRules {
    allow_out: Vec<String>,
    deny_out: Vec<String>,
}

/// The policy's rules that are in force, for E2B's SDKs, which show no policy.
fn policy_as_e2b_rules(egress: &Egress) -> E2bRules {
    let Some(policy) = &egress.policy else { return E2bRules::default() };
    let PolicyRules { allow, deny, mut always } = describe_policy(policy);
    if !egress.deny_out.iter().chain(&deny).any(|rule| rule.trim() == ALL_ADDRESSES) {
        always.extend(allow);
    }
    E2bRules { allow_out: always, deny_out: deny }
}

fn with_missing(own: &[String], mut more: Vec<String>) -> Vec<String> {
    more.retain(|rule| !own.contains(rule));
    [own, &more].concat()
}

/// A `Policy` shows its rules only by being serialised.
fn describe_policy(policy: &Policy) -> PolicyRules {
    serde_json::to_value(policy).and_then(serde_json::from_value).expect("a policy is three lists of strings")
}

pub(super) async fn update(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
    Json(request): Json<NetworkUpdate>,
) -> Result<StatusCode> {
    let keeps_secrets = request.egress.secrets.is_none();
    // Only our own clients send a policy, and they cannot send back a password that is never shown.
    let keeps_proxy = request.egress.policy.is_some();
    let mut new = to_egress(request.egress, request.allow_internet_access)?;
    api.daemon.vet_proxy(&new).await?;
    let change = move |old: &Egress| {
        if new.policy.is_none() {
            new.policy = old.policy.clone();
            // A client may send back what it was shown. In `allowOut`, a policy's rule would win over every denial.
            let shown = policy_as_e2b_rules(&new);
            new.allow_out.retain(|rule| !shown.allow_out.contains(rule) || old.allow_out.contains(rule));
        }
        if keeps_proxy {
            new.proxy = new.proxy.or_else(|| old.proxy.clone());
            new.dns_servers = new.dns_servers.or_else(|| old.dns_servers.clone());
        }
        if keeps_secrets {
            new.secrets = old.secrets.clone();
        }
        new
    };
    api.daemon.sandboxes.set_egress(&caller.tenant, &id, change).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn allow(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
    Json(AllowHost { host, port, tcp }): Json<AllowHost>,
) -> Result<Json<AllowedHost>> {
    let record = api.daemon.sandboxes.find(&caller.tenant, &id)?;
    if host.len() > MAX_HOST_BYTES {
        return Err(Kind::Invalid.because(format!("a host has at most {MAX_HOST_BYTES} bytes")));
    }
    let policy = record.egress.policy.as_ref().map(describe_policy).unwrap_or_default();
    if policy.allow.len() + policy.always.len() >= MAX_POLICY_RULES {
        return Err(
            Kind::Invalid.because(format!("the sandbox has {MAX_POLICY_RULES} rules that allow already"))
        );
    }
    let destination = Destination::new(&host, port, tcp.unwrap_or(false))?;
    let rule = destination.rule().to_string();
    api.daemon.allow(&caller.tenant, &id, destination).await?;
    Ok(Json(AllowedHost { rule }))
}
