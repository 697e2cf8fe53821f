//! Tenants' secrets. A value comes in, and goes out only to the gateway.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::refusal::{Kind, Result};
use super::store::Record;
use super::{Daemon, check_labels, check_name, now};
use crate::{lock, random, text};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StoredSecret {
    pub id: String,
    pub tenant: String,
    pub name: String,
    pub(super) value: String,
    pub version: u64,
    pub metadata: BTreeMap<String, String>,
    pub created: i64,
    pub updated: i64,
}

impl Record for StoredSecret {
    const KIND: &'static str = "secret";
    const SEALED: bool = true;

    fn id(&self) -> &str {
        &self.id
    }
}

/// The gateway has the last word on what a header can carry.
fn check_value(value: &str) -> Result<()> {
    egressd::Secret::new("value", value, ["example.com".parse()?])?;
    Ok(())
}

impl Daemon {
    /// By its id, or by its name in any letter case.
    pub(crate) fn secret(&self, tenant: &str, wanted: &str) -> Result<Arc<StoredSecret>> {
        let is_it =
            |secret: &StoredSecret| secret.id == wanted || secret.name.eq_ignore_ascii_case(wanted.trim());
        let found = self.secrets.filter(|secret| secret.tenant == tenant && is_it(secret)).pop();
        found.ok_or_else(|| no_secret(wanted))
    }

    pub(crate) fn create_secret(
        &self,
        tenant: &str,
        name: &str,
        value: String,
        metadata: BTreeMap<String, String>,
    ) -> Result<Arc<StoredSecret>> {
        let (name, _alone) = (check_name("a secret", name)?.to_ascii_lowercase(), lock(&self.naming));
        check_value(&value).and(check_labels("metadata", &metadata))?;
        let exists = || Kind::Conflict.because(format!("the secret {name} already exists"));
        self.secret(tenant, &name).map_or(Ok(()), |_| Err(exists()))?;
        let (held, most) =
            (self.secrets.filter(|secret| secret.tenant == tenant).len(), self.quotas(tenant).secrets);
        Kind::Quota.unless((held as u64) < most, || format!("the quota of {most} secrets is used up"))?;
        // Two nodes that are given the same name at once then write the same entry, and one is refused.
        let unique =
            self.cluster().map_or_else(random::id, |_| text::hash(format!("{tenant}/{name}"))[..20].into());
        let (id, tenant, name, created) = (format!("sec_{unique}"), tenant.to_owned(), name.clone(), now());
        let secret =
            StoredSecret { id, tenant, name, value, version: 1, metadata, created, updated: created };
        self.keep(&secret.id, |old| old.map_or_else(|| Ok(secret.clone()), |_| Err(exists())))
    }

    /// Running sandboxes use the new value at once.
    pub(crate) fn update_secret(
        &self,
        tenant: &str,
        wanted: &str,
        value: String,
        metadata: Option<BTreeMap<String, String>>,
    ) -> Result<Arc<StoredSecret>> {
        let _alone = lock(&self.naming);
        let found = self.secret(tenant, wanted)?;
        check_value(&value).and(metadata.iter().try_for_each(|labels| check_labels("metadata", labels)))?;
        self.keep(&found.id, |old: Option<StoredSecret>| {
            let old = old.ok_or_else(|| no_secret(wanted))?;
            let metadata = metadata.clone().unwrap_or(old.metadata);
            Ok(StoredSecret {
                value: value.clone(),
                version: old.version + 1,
                updated: now(),
                metadata,
                ..old
            })
        })
    }

    pub(crate) fn remove_secret(&self, tenant: &str, wanted: &str) -> Result<()> {
        let _alone = lock(&self.naming);
        self.discard::<StoredSecret>(&self.secret(tenant, wanted)?.id)
    }
}

fn no_secret(wanted: &str) -> super::Refusal {
    Kind::NotFound.because(format!("the secret {wanted:?} was not found"))
}
