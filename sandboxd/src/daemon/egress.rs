//! What a sandbox was asked to be able to reach, and what that means to the gateway.

use std::collections::BTreeMap;

use egressd::{Access, HeaderRule, Policy, Rule, Secret, ValuePart};
use serde::{Deserialize, Serialize};

use super::Daemon;
use super::refusal::{Kind, Result, unsupported};
use super::store::Survive;

const SECRET_PREFIX: &str = "${e2b.secrets.";
const MAX_RULES: usize = 10_000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Egress {
    /// In place of the operator's default.
    pub policy: Option<Policy>,
    /// These beat `deny_out`, as in E2B.
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
    /// By host, then by header. A value may name stored secrets.
    pub headers: BTreeMap<String, BTreeMap<String, String>>,
    pub secrets: Vec<Grant>,
    /// As it was asked for. `Some(false)` denies all that `allow_out` does not list.
    pub internet: Option<bool>,
}

/// A secret whose placeholder the guest gets.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub name: String,
    pub hosts: Vec<String>,
    /// Without one, the stored secret of that name.
    pub value: Option<String>,
}

impl Daemon {
    /// Refuses what [`access`](Self::access) would quietly leave out or what would mislead.
    pub(super) fn check_egress(&self, tenant: &str, egress: &Egress) -> Result<()> {
        let count =
            egress.allow_out.len() + egress.deny_out.len() + egress.headers.len() + egress.secrets.len();
        Kind::Invalid
            .unless(count <= MAX_RULES, || format!("a sandbox has at most {MAX_RULES} network rules"))?;
        let names_allowed = egress.allow_out.iter().any(|rule| rule.parse::<egressd::Cidr>().is_err());
        let open = self.settings.public_by_default && egress.policy.is_none();
        let rest_denied = egress.deny_out.iter().any(|rule| rule.trim() == "0.0.0.0/0");
        let pointless = || "domains in allowOut restrict nothing unless denyOut has 0.0.0.0/0".into();
        Kind::Invalid.unless(!(open && names_allowed) || rest_denied, pointless)?;
        self.build_access(tenant, egress, |missing| Err(Kind::Invalid.because(missing))).map(drop)
    }

    /// Whatever names a secret that has since been deleted is left out.
    pub(super) fn access(&self, tenant: &str, egress: &Egress) -> Result<Access> {
        self.build_access(tenant, egress, |_| Ok(()))
    }

    fn build_access(
        &self,
        tenant: &str,
        egress: &Egress,
        on_missing: fn(String) -> Result<()>,
    ) -> Result<Access> {
        let rules = |texts: &[String]| {
            texts.iter().map(|text| text.parse()).collect::<std::result::Result<Vec<Rule>, _>>()
        };
        let mut policy = match &egress.policy {
            Some(policy) => policy.clone(),
            None if self.settings.public_by_default => Policy::default().allow("public".parse()?),
            None => Policy::default(),
        };
        policy = rules(&egress.deny_out)?.into_iter().fold(policy, Policy::deny);
        let mut access = Access::new(rules(&egress.allow_out)?.into_iter().fold(policy, Policy::always));
        let stored = |name: &str| match self.secret(tenant, name) {
            Ok(secret) => Ok(Some(secret.value.clone())),
            Err(missing) => on_missing(missing.message).map(|()| None),
        };
        for Grant { name, hosts, value } in &egress.secrets {
            if let Some(value) = value.clone().map_or_else(|| stored(name), |value| Ok(Some(value)))? {
                let hosts =
                    hosts.iter().map(|host| host.parse()).collect::<std::result::Result<Vec<_>, _>>()?;
                access = access.secret(Secret::new(name, value, hosts)?);
            }
        }
        for (host, headers) in &egress.headers {
            for (header, template) in headers {
                if let Some(parts) = expand(template, stored)? {
                    access = access.header_rule(HeaderRule::new(host.parse()?, header, parts)?);
                }
            }
        }
        Ok(access)
    }

    /// Flows that the new rules forbid end at once.
    pub(crate) fn set_egress(
        &self,
        tenant: &str,
        id: &str,
        change: impl FnOnce(&Egress) -> Egress,
    ) -> Result<()> {
        self.operate(tenant, id, |record, live| {
            let egress = change(&record.egress);
            self.check_egress(tenant, &egress)?;
            self.check_storable(&super::SandboxRecord { egress: egress.clone(), ..(*record).clone() })?;
            let record = self.sandboxes.update(id, Survive::HostCrash, |record| record.egress = egress)?;
            live.vm().map_or(Ok(()), |vm| Ok(vm.set_access(self.access(tenant, &record.egress)?)?))
        })
    }

    pub(super) fn refresh_access(&self, tenant: &str) {
        let uses_secrets = |egress: &Egress| !egress.secrets.is_empty() || !egress.headers.is_empty();
        for found in self.sandboxes.filter(|record| record.tenant == tenant && uses_secrets(&record.egress)) {
            // It may have ended meanwhile.
            let _ = self.operate(tenant, &found.id, |record, live| {
                live.vm().map_or(Ok(()), |vm| Ok(vm.set_access(self.access(tenant, &record.egress)?)?))
            });
        }
    }
}

/// `None` if it names a secret that does not exist.
fn expand(template: &str, stored: impl Fn(&str) -> Result<Option<String>>) -> Result<Option<Vec<ValuePart>>> {
    if template.contains("${e2b.identity.") {
        return Err(unsupported("iam identity tokens"));
    }
    let mut pieces = template.split(SECRET_PREFIX);
    let mut parts = vec![ValuePart::Text(pieces.next().unwrap_or_default().into())];
    for piece in pieces {
        let unclosed = || Kind::Invalid.because(format!("a header's {SECRET_PREFIX}NAME}} lacks its brace"));
        let (name, text) = piece.split_once('}').ok_or_else(unclosed)?;
        let Some(value) = stored(name)? else { return Ok(None) };
        parts.extend([ValuePart::Secret(value), ValuePart::Text(text.into())]);
    }
    Ok(Some(parts))
}
