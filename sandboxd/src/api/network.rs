//! A sandbox's network, in E2B's words and in ours.

use std::collections::BTreeMap;

use axum::extract::{Path, State as App};
use axum::http::{HeaderValue, StatusCode};
use egressd::{AuditRecord, Policy};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::exchange::{Caller, Json, Rest, only};
use super::lifecycle::act;
use crate::daemon::{Egress, Grant, Kind, Result, SandboxRecord};

const EVERYTHING: &str = "0.0.0.0/0";

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Rules {
    /// These beat `denyOut`.
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    /// By host: headers to set on HTTPS requests. A value may hold `${e2b.secrets.NAME}`.
    rules: Option<BTreeMap<String, Vec<HostRule>>>,
    /// Lists of rules under `allow`, `deny` and `always`, in place of the operator's default.
    #[schemars(with = "Option<BTreeMap<String, Vec<String>>>")]
    policy: Option<Policy>,
    /// Each becomes a variable that holds a placeholder.
    secrets: Option<Vec<SecretGrant>>,
    #[serde(flatten)]
    rest: Rest,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct HostRule {
    transform: Option<Transform>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Transform {
    headers: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SecretGrant {
    name: String,
    hosts: Vec<String>,
    /// Without one, the stored secret of this name.
    value: Option<String>,
}

impl Rules {
    fn into_egress(self, internet: Option<bool>) -> Result<Egress> {
        self.rest.refuse()?;
        let mut deny_out = self.deny_out.unwrap_or_default();
        if internet == Some(false) && !deny_out.iter().any(|rule| rule == EVERYTHING) {
            deny_out.push(EVERYTHING.into());
        }
        let merge = |rules: Vec<HostRule>| {
            rules.into_iter().filter_map(|rule| rule.transform?.headers).flatten().collect()
        };
        let grant = |SecretGrant { name, hosts, value }| Grant { name, hosts, value };
        Ok(Egress {
            policy: self.policy,
            allow_out: self.allow_out.unwrap_or_default(),
            deny_out,
            internet,
            headers: self.rules.into_iter().flatten().map(|(host, rules)| (host, merge(rules))).collect(),
            secrets: self.secrets.into_iter().flatten().map(grant).collect(),
        })
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Network {
    /// False makes its ports need the header `E2B-Traffic-Access-Token`.
    allow_public_traffic: Option<bool>,
    /// The Host header that its servers see. `${PORT}` stands for the port.
    mask_request_host: Option<String>,
    /// Its ports are always reached on its loopback.
    expose_localhost_ports: Option<bool>,
    #[serde(flatten)]
    rules: Rules,
}

impl Network {
    /// Also returns whether its ports are public, and their Host header.
    pub(super) fn into_parts(self, internet: Option<bool>) -> Result<(Egress, bool, Option<String>)> {
        only("exposeLocalhostPorts", self.expose_localhost_ports, true)?;
        let valid = self
            .mask_request_host
            .as_ref()
            .is_none_or(|host| host.len() <= 300 && HeaderValue::from_str(host).is_ok());
        Kind::Invalid.unless(valid, || "maskRequestHost is not a host's name".into())?;
        Ok((
            self.rules.into_egress(internet)?,
            self.allow_public_traffic.unwrap_or(true),
            self.mask_request_host,
        ))
    }
}

/// Headers are shown as they were given, so a secret in one shows only its name.
pub(super) fn describe(SandboxRecord { egress, ingress, .. }: &SandboxRecord) -> Value {
    let secrets = egress.secrets.iter().map(|grant| json!({ "name": grant.name, "hosts": grant.hosts }));
    let rules =
        egress.headers.iter().map(|(host, headers)| (host, json!([{ "transform": { "headers": headers } }])));
    let mut network = json!({
        "allowOut": egress.allow_out,
        "denyOut": egress.deny_out,
        "rules": rules.collect::<BTreeMap<_, _>>(),
        "policy": egress.policy,
        "secrets": secrets.collect::<Vec<_>>(),
        "allowPublicTraffic": ingress.token.is_none(),
    });
    ingress.host.iter().for_each(|host| network["maskRequestHost"] = json!(host));
    network
}

/// What is left out is cleared, but for `policy` and `secrets`, of which E2B's SDKs know nothing.
#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "NetworkUpdate")]
pub(super) struct Update {
    allow_internet_access: Option<bool>,
    #[serde(flatten)]
    rules: Rules,
}

pub(super) async fn update(
    app: super::App,
    caller: Caller,
    id: Path<String>,
    Json(asked): Json<Update>,
) -> Result<StatusCode> {
    let keep_secrets = asked.rules.secrets.is_none();
    let new = asked.rules.into_egress(asked.allow_internet_access)?;
    let change = move |old: &Egress| Egress {
        policy: new.policy.or_else(|| old.policy.clone()),
        secrets: if keep_secrets { old.secrets.clone() } else { new.secrets },
        ..new
    };
    act(app, caller, id, |daemon, tenant, id| daemon.set_egress(tenant, id, change)).await
}

pub(super) async fn audit(
    App(api): super::App,
    caller: Caller,
    Path(id): Path<String>,
) -> Result<Json<Vec<AuditRecord>>> {
    api.daemon.find(&caller.tenant, &id).map(|_| Json(api.daemon.audit.of(&id)))
}
