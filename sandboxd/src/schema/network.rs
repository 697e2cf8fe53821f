//! A sandbox's network: its egress rules, its ports, and the gateway's decisions.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::UNIX_EPOCH;

use egressd::{AuditRecord, Policy};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{UnknownFields, precise_timestamp};

/// The network of a new sandbox.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Network {
    /// False makes the sandbox's ports need the header `E2B-Traffic-Access-Token`.
    pub allow_public_traffic: Option<bool>,
    /// The Host header that the sandbox's servers see. `${PORT}` stands for the port.
    pub mask_request_host: Option<String>,
    /// False keeps the sandbox's URLs from servers that listen only on its loopback.
    pub expose_localhost_ports: Option<bool>,
    /// Up to 128 ports whose servers speak HTTPS. Their certificates are not checked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub https_ports: Option<Vec<u16>>,
    #[serde(flatten)]
    pub egress: EgressRules,
}

/// A request to replace a sandbox's egress rules. A field that is left out is cleared, except `policy` and
/// `secrets`, which E2B's SDKs never send. An empty `secrets` removes all secrets. An empty `policy` allows nothing,
/// whatever the operator's default. A request with a `policy` also keeps `egressProxy` and `dnsServers`.
#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "struct Update")]
pub(crate) struct NetworkUpdate {
    /// False denies all that `allowOut` does not list.
    pub allow_internet_access: Option<bool>,
    #[serde(flatten)]
    pub egress: EgressRules,
}

/// What a sandbox may reach.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct EgressRules {
    /// Domains, addresses and CIDR ranges to allow. These win over `denyOut`.
    pub allow_out: Option<Vec<String>>,
    /// Addresses and CIDR ranges to deny.
    pub deny_out: Option<Vec<String>>,
    /// Headers to set on HTTPS requests, by host.
    pub rules: Option<BTreeMap<String, Vec<HostRule>>>,
    /// The gateway's policy, instead of the operator's default.
    #[schemars(with = "Option<PolicyRules>")]
    pub policy: Option<Policy>,
    /// Each secret becomes an environment variable that holds a placeholder.
    pub secrets: Option<Vec<SecretGrant>>,
    /// A SOCKS5 proxy for every connection that the rules allow.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress_proxy: Option<EgressProxy>,
    /// Up to 10 DNS servers. The gateway answers a query to any server itself, so this opens nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_servers: Option<Vec<Ipv4Addr>>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// A SOCKS5 proxy, which must have a public address within the operator's ceiling.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct EgressProxy {
    /// `HOST:PORT`.
    pub address: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub username: Option<String>,
    /// Never shown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub password: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<EgressProxyTls>,
}

/// TLS between the gateway and a proxy.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct EgressProxyTls {
    pub enabled: bool,
    /// The name in the proxy's certificate: by default the host in `address`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server_name: Option<String>,
    /// The authorities to trust in place of the system's, in PEM. Never shown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_cert: Option<String>,
}

/// What the gateway does to requests for one host.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct HostRule {
    pub transform: Option<Transform>,
}

/// Changes to a request.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Transform {
    /// Headers to set. A value may hold `${e2b.secrets.NAME}`.
    pub headers: Option<BTreeMap<String, String>>,
}

/// A secret that the gateway puts in place of its placeholder.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SecretGrant {
    /// The name of the environment variable.
    pub name: String,
    /// The hosts that may receive the value.
    pub hosts: Vec<String>,
    /// By default, the value of the stored secret of this name.
    pub value: Option<String>,
    /// Whether the placeholder is also replaced in a URL's query string.
    #[serde(default, rename = "inQuery", skip_serializing_if = "std::ops::Not::not")]
    pub in_query: bool,
}

/// A policy of the gateway, with each rule as text.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub(crate) struct PolicyRules {
    /// What may be reached.
    pub allow: Vec<String>,
    /// What may not be reached, even if `allow` covers it.
    pub deny: Vec<String>,
    /// What may be reached, even if `deny` covers it.
    pub always: Vec<String>,
}

/// The network of an existing sandbox. No secret's value is shown.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct NetworkInfo {
    /// Domains, addresses and CIDR ranges that are allowed, and win over `denyOut`. Then the policy's rules that
    /// allow, unless `denyOut` denies all.
    pub allow_out: Vec<String>,
    /// Addresses and CIDR ranges that are denied. Then the policy's rules that deny.
    pub deny_out: Vec<String>,
    /// Headers set on HTTPS requests, by host.
    pub rules: BTreeMap<String, Vec<HostRuleInfo>>,
    /// Null if the operator's default applies.
    pub policy: Option<PolicyRules>,
    /// The operator's default, if it applies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default_policy: Option<PolicyRules>,
    /// The secrets whose placeholders the sandbox has.
    pub secrets: Vec<SecretGrantInfo>,
    /// False if the sandbox's ports need the header `E2B-Traffic-Access-Token`.
    pub allow_public_traffic: bool,
    /// The Host header that the sandbox's servers see.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    /// False if servers that listen only on the sandbox's loopback are out of its URLs' reach.
    pub expose_localhost_ports: Option<bool>,
    /// The ports whose servers speak HTTPS.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub https_ports: Vec<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress_proxy: Option<EgressProxy>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_servers: Option<Vec<Ipv4Addr>>,
}

/// What the gateway does to requests for one host.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct HostRuleInfo {
    pub transform: TransformInfo,
}

/// Changes to a request.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct TransformInfo {
    /// The headers as they were given, so a stored secret appears only by name.
    pub headers: BTreeMap<String, String>,
}

/// A secret whose placeholder a sandbox has.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct SecretGrantInfo {
    /// The name of the environment variable.
    pub name: String,
    /// The hosts that may receive the value.
    pub hosts: Vec<String>,
    /// Whether the placeholder is also replaced in a URL's query string.
    #[serde(default, rename = "inQuery", skip_serializing_if = "std::ops::Not::not")]
    pub in_query: bool,
}

/// One decision of the gateway. It holds no header, query string or body.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct AuditEntry {
    /// In RFC 3339, with milliseconds.
    pub time: String,
    /// The sandbox's id.
    pub sandbox: String,
    /// `dns`, `connection`, `request` or `packet`.
    pub kind: String,
    pub allowed: bool,
    /// The name or bare address that the guest asked for.
    pub host: String,
    /// Absent for a DNS lookup.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// The address behind the host, once it is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    /// An HTTP request's method.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    /// An HTTP request's normalised path.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The rule that decided or is missing, or what else went wrong.
    pub reason: String,
    /// The names of the secrets that were put into the request.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<String>,
    /// How many earlier entries the rate limit dropped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub omitted: Option<u64>,
}

impl AuditEntry {
    pub(crate) fn of(record: &AuditRecord) -> Self {
        let milliseconds = record.time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        // A guest chooses the path, and a thousand long paths would add up.
        let path = record.path.as_ref().map(|path| path.chars().take(512).collect());
        Self {
            time: precise_timestamp(milliseconds.try_into().unwrap_or_default()),
            sandbox: record.sandbox.clone(),
            kind: format!("{:?}", record.kind).to_ascii_lowercase(),
            allowed: record.allowed,
            host: record.host.clone(),
            port: record.port,
            address: record.address,
            method: record.method.clone(),
            path,
            reason: record.reason.clone(),
            secrets: record.secrets.clone(),
            omitted: record.omitted,
        }
    }
}
